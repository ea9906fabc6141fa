//! Loopback under other names and with faults, and nodes driven from one thread.

use std::os::fd::BorrowedFd;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::{Duration, Instant};

use btl::help::Help;
use btl::transport::{
    Cause, Component, Context, Exclusivity, Label, Module, OpenError, Proc, Reach, Sink,
};
use btl::{Builder, Error, Event, Node, OpId, Peer};
use btl_loopback::Loopback;

#[derive(Debug, thiserror::Error)]
#[error("injected fault")]
pub(crate) struct Injected;

#[derive(Default)]
pub(crate) struct Faults {
    pub(crate) absent: AtomicBool,
    pub(crate) open: AtomicBool,
    pub(crate) add_procs: AtomicBool,
    pub(crate) connect: AtomicBool,
    /// How many peers the module holds.
    pub(crate) held: AtomicUsize,
}

/// A transport of this name and rank that carries frames as `inner` does.
pub(crate) struct Faulty<C> {
    name: &'static str,
    exclusivity: u32,
    inner: C,
    faults: Arc<Faults>,
}

/// Loopback as `fast`, and shared memory as `slow`.
pub(crate) fn fast_and_slow() -> (Builder, Arc<Faults>, Arc<Faults>) {
    let (fast, slow) = (Arc::<Faults>::default(), Arc::<Faults>::default());
    let builder = Node::builder()
        .with(Faulty {
            name: "slow",
            exclusivity: 1,
            inner: btl_sm::Sm,
            faults: slow.clone(),
        })
        .with(Faulty {
            name: "fast",
            exclusivity: 2,
            inner: Loopback,
            faults: fast.clone(),
        });
    (builder, fast, slow)
}

impl<C: Component> Component for Faulty<C> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity(self.exclusivity)
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        if self.faults.absent.load(SeqCst) {
            return Err(OpenError::Absent(Injected.into()));
        } else if self.faults.open.load(SeqCst) {
            return Err(OpenError::Failed(Injected.into()));
        }
        let (inner, faults) = (self.inner.open(context)?, self.faults.clone());
        Ok(Box::new(FaultyModule {
            inner,
            faults,
            doomed: Vec::new(),
        }))
    }
}

struct FaultyModule {
    inner: Box<dyn Module>,
    faults: Arc<Faults>,
    doomed: Vec<Peer>,
}

impl Module for FaultyModule {
    fn address(&self) -> Vec<u8> {
        self.inner.address()
    }

    fn add_procs(&mut self, procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause> {
        if self.faults.add_procs.load(SeqCst) {
            return Err(Injected.into());
        }
        let reaches = self.inner.add_procs(procs)?;
        self.faults
            .held
            .fetch_add(reaches.iter().flatten().count(), SeqCst);
        Ok(reaches)
    }

    fn del_procs(&mut self, peers: &[Peer]) -> Vec<(OpId, btl::Buffer)> {
        self.faults.held.fetch_sub(peers.len(), SeqCst);
        self.inner.del_procs(peers)
    }

    fn connect(&mut self, peer: Peer) {
        match self.faults.connect.load(SeqCst) {
            true => self.doomed.push(peer),
            false => self.inner.connect(peer),
        }
    }

    fn send(&mut self, peer: Peer, label: Label, payload: &[u8]) -> bool {
        self.inner.send(peer, label, payload)
    }

    fn is_drained(&mut self, peer: Peer) -> bool {
        self.inner.is_drained(peer)
    }

    fn flush(&mut self, peer: Peer) -> bool {
        self.inner.flush(peer)
    }

    fn poll_peer(&mut self, peer: Peer, sink: &mut dyn Sink) {
        self.inner.poll_peer(peer, sink);
    }

    fn is_alive(&mut self, peer: Peer) -> bool {
        self.inner.is_alive(peer)
    }

    fn progress(&mut self, sink: &mut dyn Sink) -> bool {
        self.inner.progress(sink)
    }

    fn service(&mut self, now: Instant, sink: &mut dyn Sink) {
        self.doomed
            .drain(..)
            .for_each(|peer| sink.failed(peer, Injected.into()));
        self.inner.service(now, sink);
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.inner.descriptor()
    }

    fn arm(&mut self) -> bool {
        self.inner.arm()
    }
}

/// A node with what it has heard.
pub(crate) struct Probe {
    pub(crate) node: Node,
    pub(crate) messages: Vec<Vec<u8>>,
    pub(crate) lost: Vec<Error>,
    help: Help,
}

impl Probe {
    pub(crate) fn new(builder: Builder) -> Self {
        let help = Help::callback(|_| {});
        let node = builder.help(help.clone()).open().unwrap();
        Self {
            node,
            messages: Vec::new(),
            lost: Vec::new(),
            help,
        }
    }

    pub(crate) fn add(&mut self, other: &Self) -> Peer {
        self.node
            .add_procs(&[other.node.address().clone()])
            .unwrap()[0]
    }

    pub(crate) fn warnings(&self, topic: &str) -> u64 {
        self.help.count(&btl::HELP, topic)
    }

    pub(crate) fn transport(&self, peer: Peer) -> Option<&'static str> {
        self.node.route(peer).unwrap().transport
    }
}

/// Drives the nodes until `done`.
#[track_caller]
pub(crate) fn drive<const N: usize>(
    mut probes: [&mut Probe; N],
    done: impl Fn(&[&mut Probe; N]) -> bool,
) {
    let deadline = Instant::now() + Duration::from_secs(60);
    while !done(&probes) {
        assert!(Instant::now() < deadline, "hung");
        for Probe {
            node,
            messages,
            lost,
            ..
        } in probes.iter_mut().map(|probe| &mut **probe)
        {
            let record = |event: Event<'_>| match event {
                Event::Message(message) => messages.push(message.into_vec()),
                Event::Lost { error, .. } => lost.push(error),
                _ => {}
            };
            node.wait(Duration::from_micros(50), record).unwrap();
        }
    }
}
