//! Has clients come and go at one server, a tenth of them killed, and checks that it keeps nothing.
//!
//! `btl-churn TRANSPORTS CLIENTS`
//!
//! Each client takes the next of the transports. One more stays throughout, and must see no error.

use std::io::{BufRead, BufReader};
use std::os::unix::process::ExitStatusExt;
use std::process::{Command, Stdio};
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use btl::service::{Client, Service};
use btl::shared::{Delivery, SharedNode};
use btl::{Event, Node, Peer, Tag};
use btl_tests::{Usage, eventually};
use rustix::process::{Signal, getpid, kill_process, set_parent_process_death_signal};

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

const KEY: &str = "the key of this test";
/// The answer is the first bytes of the request.
const ECHO: Tag = Tag::new(1);
/// The answer is the number of peers, and the server's usage.
const REPORT: Tag = Tag::new(2);
const LONG: usize = 300_000;
/// Far below what 100 bytes for each of 10,000 clients would come to.
const HEAP_SLACK_KIB: usize = 256;

fn open(transports: &str) -> Result<Node> {
    let builder = Node::builder()
        .with(btl_sm::Sm)
        .with(btl_openib::OpenIb)
        .with(btl_tcp::Tcp);
    let builder = builder
        .param("btl.transports", transports)
        .param("btl.close_timeout", "120s");
    let builder = builder.param("openib.control_if_include", "lo");
    Ok(builder.param("tcp.if_include", "lo").open()?)
}

fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    match &arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["server", transports] => serve(transports),
        ["victim", transport, server, steps] => die(transport, server, steps.parse()?),
        [transports, clients] => churn(transports, clients.parse()?),
        _ => Err("usage: btl-churn TRANSPORTS CLIENTS".into()),
    }
}

fn serve(transports: &str) -> Result<()> {
    set_parent_process_death_signal(Some(Signal::KILL))?;
    let node = SharedNode::new(open(transports)?)?;
    println!("{}", node.listen("127.0.0.1:0", Service::new(KEY))?);
    loop {
        if let Delivery::Message {
            peer,
            tag,
            mut data,
            ..
        } = node.recv()?
        {
            data.truncate(8);
            if tag == REPORT {
                let peers = node.inspect(|node| node.peers().count())?;
                let usage = Usage::of_this_process(transports.contains("openib")).unwrap();
                data = serde_json::to_vec(&(peers, usage))?;
            }
            // The client may have been killed.
            let _ = node.try_send(peer, tag, &data);
        }
    }
}

/// Connects and sends, and is killed after so many turns.
fn die(transport: &str, server: &str, steps: u32) -> Result<()> {
    let (mut node, mut connected) = (open(transport)?, None);
    node.begin_connect_to(server, Client::new(KEY))?;
    for _ in 0..steps {
        node.progress(|event| {
            if let Event::Completed(completion) = event {
                connected = connected.or(completion.peer);
            }
        })?;
        if let Some(peer) = connected {
            node.send_owned(peer, ECHO, vec![1; LONG])?;
        } else if node.arm() {
            let mut watched = [rustix::event::PollFd::new(
                &node,
                rustix::event::PollFlags::IN,
            )];
            rustix::event::poll(&mut watched, None)?;
        }
    }
    Ok(kill_process(getpid(), Signal::KILL)?)
}

fn visit(transport: &str, server: &str, number: u64) -> Result<()> {
    let mut node = open(transport)?;
    let peer = node.connect_to(server, Client::new(KEY), |_| {})?;
    assert_eq!(node.route(peer)?.transport, Some(transport));
    let mut request = number.to_le_bytes().to_vec();
    request.resize(if number.is_multiple_of(7) { LONG } else { 8 }, 0);
    node.send_owned(peer, ECHO, request)?;
    let mut answer = None;
    while answer.is_none() {
        node.wait(None, |event| match event {
            Event::Message(message) => answer = Some(Ok(message.into_vec())),
            Event::Lost { error, .. } => answer = Some(Err(error)),
            _ => {}
        })?;
    }
    assert_eq!(answer.transpose()?, Some(number.to_le_bytes().to_vec()));
    Ok(node.close()?)
}

fn ask(node: &SharedNode, server: Peer, tag: Tag, request: &[u8]) -> Result<Vec<u8>> {
    node.send(server, tag, request)?;
    match node.recv_tagged_from(server, tag)? {
        Delivery::Message { data, .. } => Ok(data),
        other => Err(format!("{other:?}").into()),
    }
}

/// Returns the number of its requests.
fn stay(node: &SharedNode, server: Peer, is_over: &AtomicBool) -> Result<u64> {
    let mut requests = 0u64;
    while !is_over.load(Ordering::Relaxed) {
        let request = requests.to_le_bytes();
        assert_eq!(ask(node, server, ECHO, &request)?, request);
        requests += 1;
        std::thread::sleep(Duration::from_millis(2));
    }
    Ok(requests)
}

fn churn(transports: &str, clients: u64) -> Result<()> {
    let program = std::env::current_exe()?;
    let mut server = Command::new(&program)
        .args(["server", transports])
        .stdout(Stdio::piped())
        .spawn()?;
    let output = BufReader::new(server.stdout.take().ok_or("no output")?);
    let address = output.lines().next().ok_or("the server has ended")??;
    let steady = SharedNode::new(open(transports)?)?;
    let peer = steady.connect_to(&address, Client::new(KEY))?;
    // Once the server has only the steady client, and has let go of what the others had.
    let usage = |is_settled: &dyn Fn(&Usage) -> bool| {
        let mut last = None;
        eventually("the server settles", || {
            let report = ask(&steady, peer, REPORT, &[]).unwrap();
            let (peers, usage): (usize, Usage) = serde_json::from_slice(&report).unwrap();
            peers == 1 && is_settled(last.insert(usage))
        });
        last.expect("it has reported")
    };
    let names: Vec<_> = transports.split(',').collect();
    let mut random = fastrand::Rng::with_seed(1);
    let mut come_and_go = |numbers: std::ops::Range<u64>| -> Result<()> {
        for number in numbers {
            let transport = names[random.usize(..names.len())];
            if !number.is_multiple_of(10) {
                visit(transport, &address, number)?;
                continue;
            }
            let steps = random.u32(1..16).to_string();
            let ended = Command::new(&program)
                .args(["victim", transport, &address, &steps])
                .status()?;
            assert_eq!(ended.signal(), Some(Signal::KILL.as_raw()));
        }
        Ok(())
    };
    let is_over = AtomicBool::new(false);
    std::thread::scope(|scope| {
        let staying = scope.spawn(|| stay(&steady, peer, &is_over));
        let measured = come_and_go(0..clients / 10).and_then(|()| {
            let before = usage(&|_| true);
            println!("after {} clients: {before}", clients / 10);
            come_and_go(clients / 10..clients)?;
            Ok(usage(&|now| {
                !now.has_outgrown(&before, (1, HEAP_SLACK_KIB))
            }))
        });
        is_over.store(true, Ordering::Relaxed);
        let requests = staying.join().expect("the steady client has panicked")?;
        println!("after {clients} clients: {}", measured?);
        println!("the steady client made {requests} requests");
        Result::Ok(())
    })?;
    steady.close()?;
    server.kill()?;
    Ok(server.wait().map(drop)?)
}
