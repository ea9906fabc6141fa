//! Sizing and rollback as a node's user sees them.

use btl::transport::{Clock, Component, Context, Exclusivity, Module, OpenError};
use btl::{Address, Builder, Error};
use btl_openib::verbs::Call;
use btl_openib::verbs::sim::{Fabric, Profile, Sim};
use btl_openib::{OpenIbOver, SimSockets};

use crate::station::{Station, builder_with};

/// Hands out hosts and nodes that share a fabric and a clock that stands still.
pub struct Cluster {
    pub fabric: Fabric,
    pub profile: Profile,
    pub sim_sockets: Option<SimSockets>,
    pub clock: Clock,
    nodes: u64,
}

impl Cluster {
    pub fn new(profile: Profile) -> Self {
        Self {
            fabric: Fabric::new(1),
            profile,
            sim_sockets: Some(SimSockets::default()),
            clock: Clock::manual(),
            nodes: 0,
        }
    }

    pub fn host(&mut self) -> (Sim, Builder) {
        let sim = self.fabric.host(self.profile.clone());
        self.nodes += 1;
        let builder =
            builder_with(&sim, self.sim_sockets.clone()).simulated(self.clock.clone(), self.nodes);
        (sim, builder)
    }

    pub fn station(&mut self) -> (Sim, Station<Sim>) {
        let (sim, builder) = self.host();
        (sim, Station::open(builder).unwrap())
    }

    /// Addresses of nodes that are never called.
    pub fn absent(&mut self, count: usize) -> Vec<Address> {
        (0..count)
            .map(|_| self.station().1.node.address().clone())
            .collect()
    }
}

#[test]
fn three_calls_pass_the_limit_of_soft_roce() {
    let mut cluster = Cluster::new(Profile::soft_roce());
    let ((_, mut node), (_, mut first)) = (cluster.station(), cluster.station());
    let peers = node.meet(&mut first);
    for (count, sizes, warnings) in [
        (1, (2, [(1032, 2047), (1000, 1023)]), 0),
        (62, (64, [(17152, 32767), (16992, 32767)]), 0),
        (61, (125, [(33012, 32767), (32852, 32767)]), 2),
    ] {
        node.node.add_procs(&cluster.absent(count)).unwrap();
        assert_eq!((node.sizes(), node.resized_lower()), (sizes, warnings));
        node.converse(&mut first, peers);
    }
    let (_, mut last) = cluster.station();
    let peers = node.meet(&mut last);
    node.converse(&mut last, peers);
    assert_eq!(cluster.fabric.violations(), [""; 0]);
}

#[test]
fn only_peers_that_are_held_count() {
    let mut cluster = Cluster::new(Profile::infiniband());
    let (_, mut node) = cluster.station();
    let mut addresses = cluster.absent(10);
    addresses.extend([node.node.address().clone(), addresses[0].clone()]);
    cluster.profile = Profile::soft_roce();
    addresses.extend(cluster.absent(5));
    let peers = node.node.add_procs(&addresses).unwrap();
    assert_eq!(node.sizes(), (10, [(3112, 3112), (2952, 2952)]));
    node.node.del_procs(&peers[6..]).unwrap();
    assert_eq!(node.sizes(), (5, [(1812, 3112), (1652, 2952)]));
}

#[test]
fn peers_count_once_for_each_port() {
    let mut profile = Profile::infiniband();
    profile.ports.push(profile.ports[0].clone());
    let mut cluster = Cluster::new(profile);
    let (_, mut node) = cluster.station();
    node.node.add_procs(&cluster.absent(32)).unwrap();
    assert_eq!(node.sizes(), (64, [(17152, 17152), (16992, 16992)]));
}

#[test]
fn queues_too_small_for_one_peer_fail_the_call_and_leave_nothing() {
    let mut profile = Profile::infiniband();
    profile.limits.max_cqe = 3;
    let mut cluster = Cluster::new(profile);
    let ((sim, mut node), late) = (cluster.station(), cluster.absent(100));
    let before = (sim.live(), node.pairs());
    let error = node.node.add_procs(&late).unwrap_err();
    assert!(
        matches!(error, Error::AddProcs { .. }) && error.to_string().contains("smallest windows"),
        "{error}"
    );
    assert_eq!((sim.live(), node.pairs()), before);
}

/// A second, worse transport: openib under another name, on a device of its own.
struct Spare(OpenIbOver<Sim>);

impl Component for Spare {
    fn name(&self) -> &'static str {
        "spare"
    }

    fn exclusivity(&self) -> Exclusivity {
        Exclusivity::NETWORK
    }

    fn open(&self, context: &Context<'_>) -> Result<Box<dyn Module>, OpenError> {
        self.0.open(context)
    }
}

#[test]
fn after_a_rollback_the_new_peers_fall_to_the_next_transport() {
    let (mut cluster, sim_sockets) = (Cluster::new(Profile::infiniband()), SimSockets::default());
    let mut open = || {
        let (sim, builder) = cluster.host();
        let spare = OpenIbOver {
            verbs: cluster.fabric.host(Profile::infiniband()),
            sim_sockets: Some(sim_sockets.clone()),
        };
        (
            sim,
            Station::<Sim>::open(builder.with(Spare(spare))).unwrap(),
        )
    };
    let ((sim, mut node), (_, mut first), (_, mut second)) = (open(), open(), open());
    let early = node.meet(&mut first);
    sim.faults().always(Call::ResizeCq, libc::EIO);
    let late = node.meet(&mut second);
    assert_eq!(
        node.help.count(&btl::HELP, "transport could not add peers"),
        1
    );
    assert_eq!(node.sizes(), (1, [(1000, 1000); 2]));
    for (other, peers, transport) in [(&mut first, early, "openib"), (&mut second, late, "spare")] {
        node.converse(other, peers);
        assert_eq!(node.node.route(peers.0).unwrap().transport, Some(transport));
    }
}

#[test]
fn a_peer_deleted_while_half_connected_can_be_added_again() {
    for polls in 0..8 {
        let mut cluster = Cluster::new(Profile::infiniband());
        let ((sim, mut node), (_, mut other)) = (cluster.station(), cluster.station());
        let (nothing, peers) = (sim.live(), node.meet(&mut other));
        let run = |a: &mut Station<Sim>, b: &mut Station<Sim>, polls| {
            (0..polls).for_each(|_| [&mut *a, &mut *b].into_iter().for_each(Station::progress));
        };
        other.node.connect(peers.1).unwrap();
        run(&mut node, &mut other, polls);
        node.node.begin_del_procs(&[peers.0]).unwrap();
        run(&mut node, &mut other, 50);
        assert_eq!((&node.deleted[..], node.sizes().0), (&[peers.0][..], 0));
        assert_eq!(
            sim.live(),
            btl_openib::verbs::sim::Live { cqs: 2, ..nothing }
        );

        // It calls before the other has added it again.
        let again = node
            .node
            .add_procs(std::slice::from_ref(other.node.address()))
            .unwrap()[0];
        let messages = node.burst(again);
        run(&mut node, &mut other, 50);
        assert!(node.lost.is_empty(), "after {polls} polls: {:?}", node.lost);
        other
            .node
            .add_procs(std::slice::from_ref(node.node.address()))
            .unwrap();
        other.expect_from(&mut node, &messages);
    }
}
