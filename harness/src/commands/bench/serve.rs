//! Answers the benchmarks of any number of clients.

use std::collections::HashMap;
use std::net::SocketAddr;
use std::os::unix::ffi::OsStringExt;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use btl::service::Service;
use btl::shared::{AsyncNode, SharedNode};
use btl::{Access, Buffer, Event, Message, Node, Operations, Peer};
use signal_hook::consts::{SIGINT, SIGTERM};

use super::handle::{Executor, Handle};
use super::inbox::{DATA, PLAN, READY};
use super::session::{Answer, Session};
use crate::cli::{Api, Serve};
use crate::failure::{Failure, Result, tell};
use crate::report::{Report, Row};
use crate::setup::Setup;
use crate::text;

/// The key of the service, for both sides.
pub(super) fn key() -> Result<Vec<u8>> {
    let key = std::env::var_os("BTL_KEY").filter(|key| !key.is_empty());
    let missing = "set BTL_KEY to the same secret for the server and its clients, for instance to \
                   what `openssl rand -hex 16` prints";
    (key.map(OsStringExt::into_vec)).ok_or_else(|| Failure::Usage(missing.into()))
}

pub(crate) fn serve(setup: &Setup, args: &Serve) -> Result<()> {
    let (service, report) = (Service::new(key()?), setup.report);
    for signal in [SIGINT, SIGTERM] {
        let always = Arc::new(AtomicBool::new(true));
        signal_hook::flag::register_conditional_shutdown(signal, 0, always)
            .map_err(Failure::io("catch signals"))?;
    }
    let mut node = setup.builder().open()?;
    let address = node.listen(&args.listen, service)?;
    report.text(format_args!("listening at {address}"))?;
    report.json(Row::new("serve").with("address", address.to_string()))?;
    if args.api == Api::Node {
        return on_node(node, report);
    }
    let (handle, executor) = Handle::new(node, args.api)?;
    match &handle {
        Handle::Shared(node) => on_threads(node, report),
        Handle::Async(node) => executor.run(on_tasks(node, report)),
    }
}

fn note_client(report: Report, node: &Node, peer: Peer, from: SocketAddr) {
    let transport = node.route(peer).ok().and_then(|route| route.transport);
    // A log that nobody reads is no reason to stop serving.
    let _ = report.text(format_args!(
        "{from} has joined over {}",
        transport.unwrap_or("?")
    ));
    let _ = report.json(
        Row::new("client")
            .with("address", from.to_string())
            .with("btl", transport),
    );
}

fn note_failure(from: SocketAddr, failure: &Failure) {
    tell(format_args!(
        "btl-harness: {from}: {}",
        text::foreign(&failure.to_string())
    ));
}

fn on_threads(node: &SharedNode, report: Report) -> Result<()> {
    loop {
        let ((peer, newcomer), handle) = (node.accept_client()?, Handle::Shared(node.clone()));
        node.inspect(|node| note_client(report, node, peer, newcomer.address))?;
        let serve = move || {
            let served = Executor(None).run(handle.serve(peer));
            served.unwrap_or_else(|failure| note_failure(newcomer.address, &failure));
        };
        if let Err(error) = std::thread::Builder::new().spawn(serve) {
            note_failure(newcomer.address, &Failure::io("start a thread")(error));
            let _ = node.abort(peer);
        }
    }
}

async fn on_tasks(node: &AsyncNode, report: Report) -> Result<()> {
    loop {
        let ((peer, newcomer), handle) = (node.accept_client().await?, Handle::Async(node.clone()));
        node.inspect(|node| note_client(report, node, peer, newcomer.address))?;
        tokio::spawn(async move {
            let served = handle.serve(peer).await;
            served.unwrap_or_else(|failure| note_failure(newcomer.address, &failure));
        });
    }
}

/// A client of a plain node.
struct Served {
    from: SocketAddr,
    session: Session,
    /// The buffers that its long messages have landed in, for the next ones.
    landings: Vec<Buffer>,
    lent: usize,
}

impl Served {
    #[inline]
    fn hear(&mut self, node: &mut Operations<'_>, message: Message<'_>) -> Result<()> {
        let peer = message.peer();
        match self.session.hear(message.tag(), message.data())? {
            Answer::Nothing => {}
            Answer::Copied(tag, data) => node.send(peer, tag, data)?,
            Answer::Owned(data) => drop(node.send_owned(peer, DATA, data)?),
        }
        if self.lent > 0 {
            self.lent -= 1;
            self.landings.push(message.into_buffer());
        }
        Ok(())
    }
}

fn on_node(mut node: Node, report: Report) -> Result<()> {
    let mut clients: HashMap<Peer, Served> = HashMap::new();
    // What needs the node itself, and so waits for the handler to return.
    let (mut joined, mut asking, mut failed) = (Vec::new(), Vec::new(), Vec::new());
    loop {
        node.drive(None, |node, event| match event {
            Event::Joined { peer, newcomer, .. } => {
                let served = Served {
                    from: newcomer.address,
                    session: Session::default(),
                    landings: Vec::new(),
                    lent: 0,
                };
                clients.insert(peer, served);
                joined.push((peer, newcomer.address));
            }
            Event::Incoming(incoming) => {
                let client = clients.get_mut(&incoming.peer());
                match client.filter(|it| it.session.size() == Some(incoming.len())) {
                    Some(client) => {
                        client.lent += 1;
                        let spare = client.landings.pop();
                        let len = incoming.len();
                        incoming.land_in(spare.unwrap_or_else(|| vec![0; len].into()));
                    }
                    None => incoming.decline(),
                }
            }
            Event::Message(message) => {
                let peer = message.peer();
                let Some(client) = clients.get_mut(&peer) else {
                    return;
                };
                if message.tag() == PLAN {
                    client.landings.clear();
                    asking.push(peer);
                }
                if let Err(failure) = client.hear(node, message) {
                    failed.push((peer, failure));
                }
            }
            Event::Lost { peer, error, .. } | Event::Dropped { peer, error, .. } => {
                failed.push((peer, error.into()));
            }
            Event::Left(peer) => drop(clients.remove(&peer)),
            _ => {}
        })?;
        (joined.drain(..)).for_each(|(peer, from)| note_client(report, &node, peer, from));
        for peer in asking.drain(..) {
            let prepared = clients
                .get_mut(&peer)
                .map(|it| prepare(&mut node, peer, &mut it.session));
            failed.extend(
                prepared
                    .and_then(Result::err)
                    .map(|failure| (peer, failure)),
            );
        }
        for (peer, failure) in failed.drain(..) {
            clients
                .remove(&peer)
                .inspect(|client| note_failure(client.from, &failure));
            // It is stale if the client has gone.
            let _ = node.abort(peer);
        }
    }
}

/// Readies the session for a plan that has come, and says so.
fn prepare(node: &mut Node, peer: Peer, session: &mut Session) -> Result<()> {
    let note = session.prepare(|len| node.allocate_region(len, Access::ALL))?;
    Ok(node.send(peer, READY, &note)?)
}
