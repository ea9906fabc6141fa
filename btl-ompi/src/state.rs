//! All that the module holds.

use std::collections::VecDeque;

use btl::help::{Help, message};
use btl::transport::PeerMap;
use btl::{Error, Node, Peer};

use crate::HELP;
use crate::fragment::Fragment;
use crate::host::{self, Code, EndpointId, Proc};
use crate::inbox::Inbox;
use crate::lock::Lock;
use crate::operation::{Completion, Operation, Serial, Transfers};

pub(crate) static STATE: Lock<State> = Lock::empty();

pub(crate) struct State {
    pub(crate) node: Node,
    pub(crate) tables: Tables,
    pub(crate) help: Help,
    /// Whether Open MPI has called `add_procs` before.
    pub(crate) has_added: bool,
    /// Whether any peer is on openib.
    pub(crate) uses_device: bool,
}

/// The part that the node's handler writes to.
#[derive(Default)]
pub(crate) struct Tables {
    pub(crate) endpoints: PeerMap<Endpoint>,
    /// The endpoints that have something waiting or leaving.
    pub(crate) busy: Vec<Peer>,
    pub(crate) inbox: Inbox,
    pub(crate) transfers: Transfers,
    pub(crate) callbacks: VecDeque<Callback>,
}

#[derive(Default)]
pub(crate) struct Endpoint {
    /// `None` for a caller that Open MPI has not added.
    pub(crate) proc: Option<Proc>,
    /// What the node has not accepted yet, in order.
    pub(crate) waiting: VecDeque<Work>,
    /// A fragment that the node has queued. It completes once it has left, because the program may
    /// then compute for hours with no call into MPI. Nothing follows it until then, or the node's
    /// queue might never be seen empty.
    pub(crate) leaving: Option<Fragment>,
    /// Known once the peer is connected.
    pub(crate) sizes: Option<Sizes>,
    is_busy: bool,
    has_failed: bool,
}

impl Endpoint {
    /// Whether new work may go straight to the node.
    #[inline(always)]
    pub(crate) fn is_clear(&self) -> bool {
        self.waiting.is_empty() && self.leaving.is_none()
    }
}

/// The size thresholds of a peer's connection.
#[derive(Clone, Copy)]
pub(crate) struct Sizes {
    /// The longest message that is one frame.
    pub(crate) frame: usize,
    /// The length from which the transport reads this process's memory faster than it carries a
    /// message.
    pub(crate) read_from: usize,
    pub(crate) is_device: bool,
}

pub(crate) enum Work {
    Send(Fragment, u8),
    Transfer(Operation),
}

/// A call into Open MPI that is due.
pub(crate) enum Callback {
    Sent(Fragment, EndpointId, Code),
    Transferred(Serial, Completion, Code),
    Failed(Option<Proc>, Box<btl::help::Message>),
}

impl State {
    pub(crate) fn new(node: Node, help: Help) -> Self {
        Self {
            node,
            tables: Tables::default(),
            help,
            has_added: false,
            uses_device: false,
        }
    }

    /// `None` unless it names a peer that has been connected.
    pub(crate) fn sizes(&mut self, id: EndpointId) -> Option<Sizes> {
        let (peer, endpoint) = self.tables.endpoint(id)?;
        if endpoint.sizes.is_none()
            && let Ok(route) = self.node.route(peer)
            && let btl::Status::Connected {
                eager_limit,
                fetch_from,
                ..
            } = route.status
        {
            endpoint.sizes = Some(Sizes {
                frame: eager_limit,
                read_from: match route.transport {
                    Some("openib") => 0,
                    Some("sm") => fetch_from.unwrap_or(usize::MAX),
                    _ => usize::MAX,
                },
                is_device: route.transport == Some("openib"),
            });
        }
        endpoint.sizes
    }
}

impl Tables {
    #[inline(always)]
    pub(crate) fn endpoint(&mut self, id: EndpointId) -> Option<(Peer, &mut Endpoint)> {
        let peer = self.endpoints.peer_at(id.index())?;
        Some((peer, self.endpoints.get_mut(peer)?))
    }

    /// The peer's endpoint, which the next polls will look at.
    pub(crate) fn busy_endpoint(&mut self, peer: Peer) -> Option<&mut Endpoint> {
        let endpoint = self.endpoints.get_mut(peer)?;
        if !std::mem::replace(&mut endpoint.is_busy, true) {
            self.busy.push(peer);
        }
        Some(endpoint)
    }

    pub(crate) fn enqueue(&mut self, peer: Peer, work: Work) {
        if let Some(endpoint) = self.busy_endpoint(peer) {
            endpoint.waiting.push_back(work);
        }
    }

    /// For work that the node had no room for.
    pub(crate) fn put_back(&mut self, peer: Peer, work: Work) {
        if let Some(endpoint) = self.busy_endpoint(peer) {
            endpoint.waiting.push_front(work);
        }
    }

    /// Takes the endpoints that have nothing left off the list.
    pub(crate) fn drop_idle(&mut self) {
        self.busy.retain(|&peer| {
            self.endpoints.get_mut(peer).is_some_and(|it| {
                it.is_busy = !it.is_clear();
                it.is_busy
            })
        });
    }

    /// Queues the error callback, once for each peer, ahead of the operations that fail with it.
    #[cold]
    pub(crate) fn fail(&mut self, peer: Peer, error: &Error) {
        if let Some(endpoint) = self.endpoints.get_mut(peer)
            && !std::mem::replace(&mut endpoint.has_failed, true)
        {
            let name =
                (endpoint.proc).map_or("a rank that has sent to it".into(), |it| it.to_string());
            let text = message!(HELP, "peer failed", own = Proc::own(), peer = name, error);
            (self.callbacks).push_back(Callback::Failed(endpoint.proc, text.into()));
        }
    }
}

impl Callback {
    /// The lock must not be held, since Open MPI's callbacks call back into the module.
    pub(crate) fn run(self) {
        match self {
            Self::Sent(fragment, to, code) => fragment.complete(to, Some(code)),
            Self::Transferred(serial, completion, code) => {
                completion.report(code);
                STATE.lock().tables.transfers.remove(serial);
            }
            Self::Failed(proc, text) => {
                let help = STATE.lock().help.clone();
                help.show(&text);
                host::rs_host_fail(proc);
            }
        }
    }
}
