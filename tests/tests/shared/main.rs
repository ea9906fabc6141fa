//! Shared and async nodes and their streams, with both ends in this process.

#[cfg(feature = "tokio")]
mod scheduling;
#[cfg(feature = "tokio")]
mod tasks;

mod buffers;
mod driving;
mod stopping;
mod streams;
mod threads;

use btl::shared::{Delivery, SharedNode};
use btl::{Builder, Node, Peer, Tag};

const TAG: Tag = Tag::new(7);

/// Makes a test of each named function for each transport.
macro_rules! on_each_transport {
    ($($test:ident),* $(,)?) => {$(
        mod $test {
            $crate::on_each_transport!(@ $test, loopback, sm, tcp);
        }
    )*};
    (@ $test:ident, $($transport:ident),*) => {$(
        #[test]
        fn $transport() {
            let _watchdog = btl_tests::Watchdog::start();
            super::$test(stringify!($transport));
        }
    )*};
}
use on_each_transport;

/// Limits are small, so that short tests run into all of them.
fn builder(transport: &str) -> Builder {
    Node::builder()
        .with(btl_loopback::Loopback)
        .with(btl_sm::Sm)
        .with(btl_tcp::Tcp)
        .param("btl.transports", transport)
        .param("tcp.if_include", "lo")
        .param("btl.close_timeout", "120s")
        .param("btl.inbox_limit", "32k")
        .param("btl.queue_limit", "32k")
        .param("btl.max_operations", 8)
        .param("btl.stream_window", "300k")
}

/// Two nodes, each with its handle for the other.
fn plain_pair(a: Builder, b: Builder) -> [(Node, Peer); 2] {
    let [mut a, mut b] = [a, b].map(|builder| builder.open().unwrap());
    let to_b = a.add_procs(&[b.address().clone()]).unwrap()[0];
    let to_a = b.add_procs(&[a.address().clone()]).unwrap()[0];
    [(a, to_b), (b, to_a)]
}

fn pair(transport: &str) -> [(SharedNode, Peer); 2] {
    plain_pair(builder(transport), builder(transport)).map(share)
}

fn share((node, peer): (Node, Peer)) -> (SharedNode, Peer) {
    (SharedNode::new(node).unwrap(), peer)
}

#[track_caller]
fn data(delivery: Delivery) -> Vec<u8> {
    match delivery {
        Delivery::Message { data, .. } => data,
        other => panic!("expected a message, got {other:?}"),
    }
}

fn pattern(seed: usize, len: usize) -> Vec<u8> {
    (0..len)
        .map(|at| (at % 251 + at / 251 + seed) as u8)
        .collect()
}

/// The `index`th of a run of messages whose sizes cross every protocol.
fn mixed(index: usize) -> Vec<u8> {
    pattern(index, [0, 8, 100, 3000, 20_000, 300_000][index % 6])
}

/// How often the threads whose names start with `prefix` have been put on a core.
fn times_scheduled(prefix: &str) -> u64 {
    let tasks = std::fs::read_dir("/proc/self/task").unwrap();
    let statuses =
        tasks.filter_map(|task| std::fs::read_to_string(task.ok()?.path().join("status")).ok());
    let mut counts = Vec::new();
    for status in statuses.filter(|status| status.starts_with(&format!("Name:\t{prefix}"))) {
        let lines = status.lines().filter(|line| line.contains("ctxt_switches"));
        counts.extend(lines.map(|line| line.rsplit('\t').next().unwrap().parse::<u64>().unwrap()));
        // A thread that spins undisturbed is never switched, but neither is it asleep.
        if !status.contains("State:\tS") {
            return u64::MAX;
        }
    }
    assert!(!counts.is_empty(), "no thread is named {prefix}");
    counts.iter().sum()
}

/// Waits until the threads whose names start with `prefix` sleep for 100 ms on end.
fn await_sleep(prefix: &str) {
    btl_tests::eventually("the driver sleeps", || {
        let before = times_scheduled(prefix);
        std::thread::sleep(std::time::Duration::from_millis(100));
        before != u64::MAX && times_scheduled(prefix) == before
    });
}
