//! Counters, and the tracing event for work that stands still.

use std::sync::{Arc, Mutex};
use std::time::Duration;

use btl::transport::Clock;
use btl::{Access, Node, Peer};
use btl_loopback::Loopback;
use tracing::field::Field;
use tracing::{Level, Metadata, Subscriber, span};

use crate::TAG;

/// Keeps each warning as one line.
#[derive(Clone, Default)]
struct Warnings(Arc<Mutex<Vec<String>>>);

impl Subscriber for Warnings {
    fn enabled(&self, metadata: &Metadata<'_>) -> bool {
        *metadata.level() == Level::WARN
    }

    fn event(&self, event: &tracing::Event<'_>) {
        let mut line = String::new();
        event.record(&mut |field: &Field, value: &dyn std::fmt::Debug| {
            line += &format!("{field}={value:?} ");
        });
        self.0.lock().unwrap().push(line);
    }

    fn new_span(&self, _: &span::Attributes<'_>) -> span::Id {
        span::Id::from_u64(1)
    }

    fn record(&self, _: &span::Id, _: &span::Record<'_>) {}
    fn record_follows_from(&self, _: &span::Id, _: &span::Id) {}
    fn enter(&self, _: &span::Id) {}
    fn exit(&self, _: &span::Id) {}
}

fn connected(clock: &Clock, seed: u64) -> [(Node, Peer); 2] {
    let builder = |seed| {
        Node::builder()
            .with(Loopback)
            .simulated(clock.clone(), seed)
    };
    let [mut a, mut b] = [seed, seed + 1].map(|seed| builder(seed).open().unwrap());
    let to_b = a.add_procs(&[b.address().clone()]).unwrap()[0];
    let to_a = b.add_procs(&[a.address().clone()]).unwrap()[0];
    a.connect(to_b).unwrap();
    settle(&mut a, &mut b);
    [(a, to_b), (b, to_a)]
}

fn settle(a: &mut Node, b: &mut Node) {
    for _ in 0..10 {
        a.progress(|_| {}).unwrap();
        b.progress(|_| {}).unwrap();
    }
}

#[test]
fn work_that_stands_still_gets_one_event_and_slow_work_gets_none() {
    let (clock, warnings) = (Clock::manual(), Warnings::default());
    let _subscribed = tracing::subscriber::set_default(warnings.clone());
    let [(mut a, peer), (mut b, _)] = connected(&clock, 1200);
    let mut pass = |seconds: u64, mut other: Option<&mut Node>| {
        for _ in 0..seconds {
            clock.advance(Duration::from_secs(1));
            a.progress(|_| {}).unwrap();
            other.as_mut().map(|other| other.progress(|_| {}).unwrap());
        }
        if a.snapshot().peers[0].operations == 0 {
            a.send_owned(peer, TAG, vec![0; 256 << 20]).unwrap();
        }
        warnings.0.lock().unwrap().clone()
    };
    assert_eq!(pass(60, None), [""; 0], "an idle peer");
    assert_eq!(pass(40, Some(&mut b)), [""; 0], "a message that moves");
    assert_eq!(pass(9, None), [""; 0]);
    let [warning] = &pass(600, None)[..] else {
        panic!("not one warning");
    };
    let node = b.snapshot().node;
    for part in [&node, "operation=send", "bytes=268435456", "waits_for=room"] {
        assert!(warning.contains(part), "{warning}");
    }
    assert_eq!(pass(10, Some(&mut b)).len(), 1);
    assert_eq!(pass(20, None).len(), 2, "it has stopped again");
}

#[test]
fn the_owner_counts_the_operations_that_it_serves() {
    let [(mut a, owner), (mut b, user)] = connected(&Clock::manual(), 1300);
    let region = b.allocate_region(100, Access::ALL).unwrap();
    a.put(owner, &region.key(), 0, vec![0; 100]).unwrap();
    a.get(owner, &region.key(), 0, vec![0; 30]).unwrap();
    a.fetch_add(owner, &region.key(), 0, 1).unwrap();
    settle(&mut a, &mut b);
    let (asked, served) = (a.traffic(owner).unwrap(), b.traffic(user).unwrap());
    assert_eq!((asked.one_sided_completed, asked.one_sided_served), (3, 0));
    assert_eq!(
        (served.one_sided_served, served.one_sided_bytes_served),
        (3, 138)
    );
}
