//! A client that learns the remote key of memory that was offered to another cannot use it.

use std::os::fd::BorrowedFd;
use std::sync::{Arc, OnceLock};
use std::time::Instant;

use btl::help::Help;
use btl::params::Declaration;
use btl::service::{Client, Service};
use btl::shared::{Delivery, SharedNode};
use btl::transport::{
    Cause, Component, Context, Exclusivity, Import, Label, Module, OpenError, Proc, Reach,
    ServiceRoute, Sink, Ticket, Work,
};
use btl::{Access, Buffer, Node, OpId, Peer};
use btl_openib::OpenIb;

use crate::pair::TAG;

const KEY: &str = "the key of this test";
const LEN: usize = 1 << 20;

/// openib, but all its copies use the first ticket that any of them was given.
#[derive(Clone, Default)]
struct Colluding(Arc<OnceLock<Ticket>>);

impl Component for Colluding {
    fn name(&self) -> &'static str {
        OpenIb.name()
    }

    fn exclusivity(&self) -> Exclusivity {
        OpenIb.exclusivity()
    }

    fn params(&self) -> &'static [&'static dyn Declaration] {
        OpenIb.params()
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        Ok(Box::new(Colluder(OpenIb.open(context)?, self.clone())))
    }
}

struct Colluder(Box<dyn Module>, Colluding);

macro_rules! forward {
    ($($name:ident($($argument:ident: $kind:ty),*) $(-> $result:ty)?;)*) => {$(
        fn $name(&mut self, $($argument: $kind),*) $(-> $result)? {
            self.0.$name($($argument),*)
        }
    )*};
}

impl Module for Colluder {
    forward! {
        add_procs(procs: &[Proc<'_>]) -> Result<Vec<Reach>, Cause>;
        del_procs(peers: &[Peer]) -> Vec<(OpId, Buffer)>;
        connect(peer: Peer);
        send(peer: Peer, label: Label, payload: &[u8]) -> bool;
        flush(peer: Peer) -> bool;
        is_drained(peer: Peer) -> bool;
        poll_peer(peer: Peer, sink: &mut dyn Sink);
        progress(sink: &mut dyn Sink) -> bool;
        service(now: Instant, sink: &mut dyn Sink);
        arm() -> bool;
        import(peer: Peer, ticket: &Ticket, len: usize, access: Access) -> Import;
    }

    fn address(&self) -> Vec<u8> {
        self.0.address()
    }

    fn descriptor(&self) -> BorrowedFd<'_> {
        self.0.descriptor()
    }

    fn deadline(&self) -> Option<Instant> {
        self.0.deadline()
    }

    fn service_route(&self) -> ServiceRoute {
        self.0.service_route()
    }

    fn start(&mut self, to: Peer, id: OpId, own: &Ticket, at: u64, work: Work) -> Result<(), Work> {
        let is_first = self.1.0.set(*own).is_ok();
        // A fetch that never starts keeps the offer open.
        if is_first && matches!(&work, Work::Get(landing) if landing.len() == LEN) {
            return Ok(());
        }
        self.0.start(to, id, self.1.0.get().unwrap(), at, work)
    }
}

/// A node, and its handle for the server with the server's for it.
struct Guest(SharedNode, Peer, Peer);

/// A server, the guest whose ticket is known, and the guest that uses it.
fn meet(as_clients: bool, colluding: &Colluding) -> (SharedNode, [Guest; 2]) {
    let open = |builder| {
        let builder = crate::configured(builder, "socket").help(Help::callback(|_| {}));
        SharedNode::new(builder.open().unwrap()).unwrap()
    };
    let server = open(Node::builder().with(OpenIb));
    let address = server.listen("127.0.0.1:0", Service::new(KEY)).unwrap();
    let guests = [(); 2].map(|()| {
        let node = open(Node::builder().with(colluding.clone()));
        let (to_server, to_guest) = match as_clients {
            true => (
                node.connect_to(address, Client::new(KEY)).unwrap(),
                server.accept_client().unwrap().0,
            ),
            false => (
                node.add_procs(&[server.address().clone()]).unwrap()[0],
                server.add_procs(&[node.address().clone()]).unwrap()[0],
            ),
        };
        Guest(node, to_server, to_guest)
    });
    (server, guests)
}

/// Members of a job share a protection domain. That they succeed shows that the attempt is real.
#[test]
fn only_a_member_reaches_the_region_of_another() {
    for (as_clients, writes) in [(false, false), (false, true), (true, false), (true, true)] {
        let (server, [victim, thief]) = meet(as_clients, &Colluding::default());
        let regions = [(); 2].map(|()| server.allocate_region(64, Access::ALL).unwrap());
        let [theirs, own] = [&regions[0], &regions[1]].map(|it| it.key());
        victim.0.put(victim.1, &theirs, 0, vec![1; 64]).unwrap();
        let has_reached = if writes {
            let _may_fail = thief.0.put(thief.1, &own, 0, vec![2; 64]);
            victim.0.get(victim.1, &theirs, 0, vec![0; 64]).unwrap() != [1; 64]
        } else {
            let read = thief.0.get(thief.1, &own, 0, vec![0; 64]);
            read.is_ok_and(|bytes| bytes.contains(&1))
        };
        assert_eq!(has_reached, !as_clients, "writes: {writes}");
    }
}

#[test]
fn only_a_member_fetches_the_message_of_another() {
    for as_clients in [false, true] {
        let colluding = Colluding::default();
        let (server, [victim, thief]) = meet(as_clients, &colluding);
        let has_reached = std::thread::scope(|scope| {
            let send = |to: Peer, byte: u8| {
                let mut message = Buffer::allocate(LEN).unwrap();
                message.fill(byte);
                let server = &server;
                scope.spawn(move || server.send_owned(to, TAG, message).is_ok());
            };
            send(victim.2, 1);
            colluding.0.wait();
            send(thief.2, 2);
            let got = thief.0.recv().unwrap();
            victim.0.abandon();
            matches!(got, Delivery::Message { data, .. } if data.contains(&1))
        });
        assert_eq!(has_reached, !as_clients);
    }
}
