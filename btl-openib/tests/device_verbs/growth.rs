//! Growing jobs on the device itself, and what the kernel counts as pinned for them.

use btl::params::Settings;
use btl::{Builder, Node, Peer, Tag};
use btl_openib::verbs::real::Real;
use btl_openib::{OpenIb, OpenIbModule, plan};
use rustix::process::{Resource, getrlimit, setrlimit};

use crate::station::Station;

type Host = Station<Real>;

fn builder() -> Builder {
    let builder = Node::builder().settings(Settings::new().without_environment());
    (builder.with(OpenIb)).param("openib.control_if_include", "lo")
}

fn exchange(hub: &mut Host, guest: &mut Host, peers: (Peer, Peer)) {
    let messages = [vec![1; 8], vec![2; 450]];
    for message in &messages {
        hub.node.send(peers.0, Tag::new(1), message).unwrap();
        guest.node.send(peers.1, Tag::new(1), message).unwrap();
    }
    guest.expect_from(hub, &messages);
    hub.expect_from(guest, &messages);
}

/// Dropping a node would wait for peers that this thread drives.
fn abandon(hosts: impl IntoIterator<Item = Host>) {
    hosts.into_iter().for_each(|host| host.node.abandon());
}

#[test]
fn three_hundred_peers_join_one_at_a_time() {
    let mut files = getrlimit(Resource::Nofile);
    files.current = files.maximum;
    setrlimit(Resource::Nofile, files).unwrap();
    let mut hub = Host::open(builder()).unwrap();
    let mut guests = Vec::new();
    for _ in 0..300 {
        let small = builder().param("openib.receive_queues", "P,256,4:P,300,4:P,400,4:P,500,4");
        let mut guest = Host::open(small.param("openib.cpc_include", "socket")).unwrap();
        let peers = hub.meet(&mut guest);
        exchange(&mut hub, &mut guest, peers);
        guests.push((guest, peers));
    }
    (guests.iter_mut()).for_each(|(guest, peers)| exchange(&mut hub, guest, *peers));
    let module = hub.node.module::<OpenIbModule>().unwrap();
    let sizes = module.queue_sizes().remove(0);
    println!("{sizes:?}");
    assert!(hub.lost.is_empty() && sizes.peers == 300);
    // Hardware holds them in one pair.
    assert!(sizes.pairs.len() == 2 || !sizes.device.starts_with("rxe"));
    abandon([hub].into_iter().chain(guests.into_iter().map(|it| it.0)));
}

fn pinned() -> f64 {
    let status = std::fs::read_to_string("/proc/self/status").unwrap();
    let line = status.lines().find_map(|it| it.strip_prefix("VmPin:"));
    let kib = line.unwrap().trim().trim_end_matches(" kB");
    1024.0 * kib.parse::<f64>().unwrap()
}

#[test]
fn plan_is_what_the_kernel_counts() {
    const NODES: usize = 4;
    let plan = plan(&builder().params().unwrap(), NODES as u64 - 1);
    let mut hosts = [(); NODES].map(|()| Host::open(builder()).unwrap());
    let pairs = (0..NODES).flat_map(|a| (0..a).map(move |b| [a, b]));
    let at_start = pinned();
    let mut compare = |what: &str, planned: u64, step: fn(&mut Host, &mut Host)| {
        for pair in pairs.clone() {
            let [a, b] = hosts.get_disjoint_mut(pair).unwrap();
            step(a, b);
        }
        let actual = (pinned() - at_start) / NODES as f64;
        println!("{what}: {planned} bytes planned, {actual} pinned");
        assert!((0.98..1.02).contains(&(planned as f64 / actual)), "{what}");
        actual
    };
    let connected = plan.pinned_bytes - plan.pool_bytes;
    let added = connected - (NODES as u64 - 1) * plan.pinned_per_peer;
    let before = compare("added", added, |a, b| _ = a.meet(b));
    let after = compare("connected", connected, |a, b| {
        let peers = a.meet(b);
        exchange(a, b, peers);
    });
    let each = (after - before) / (NODES - 1) as f64;
    // On hardware, a fifth of a peer's part is completion entries, which exist once it is added.
    assert!((0.75..1.1).contains(&(each / plan.pinned_per_peer as f64)));
    compare("with the pool", plan.pinned_bytes, |a, b| {
        let peers = a.meet(b);
        a.converse(b, peers);
    });
    abandon(hosts);
}
