//! What a batching scope holds back, and until when.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};

use btl::transport::Clock;
use btl::{Event, Node, Peer, Tag};
use btl_sm::Sm;

struct Pair {
    sender: Node,
    stream: Stream,
}

/// Numbered messages, and the node that receives them.
struct Stream {
    receiver: Node,
    peer: Peer,
    sent: u16,
    received: u16,
}

fn payload(number: u16) -> Vec<u8> {
    vec![number as u8; usize::from(number % 19)]
}

impl Stream {
    fn send(&mut self, sender: &mut Node) -> btl::Result<()> {
        sender.send(self.peer, Tag::new(self.sent), &payload(self.sent))?;
        self.sent += 1;
        Ok(())
    }

    fn burst(&mut self, sender: &mut Node, count: usize) {
        (0..count).for_each(|_| self.send(sender).unwrap());
    }

    /// Drives only the receiver, and answers how many messages it still lacks.
    fn missing(&mut self) -> u16 {
        let mut check = |event: Event<'_>| {
            if let Event::Message(message) = event {
                assert_eq!(message.tag(), Tag::new(self.received));
                assert_eq!(message.data(), payload(self.received));
                self.received += 1;
            }
        };
        while self.receiver.progress(&mut check).unwrap() > 0 {}
        self.sent - self.received
    }
}

impl Pair {
    fn new(batch_size: usize) -> Self {
        let clock = Clock::manual();
        let [mut sender, mut receiver] = [1, 2].map(|seed| {
            let builder = Node::builder().with(Sm).simulated(clock.clone(), seed);
            let builder = builder
                .param("sm.ring_size", "16k")
                .param("btl.queue_limit", "8k");
            builder.param("sm.batch_size", batch_size).open().unwrap()
        });
        let peer = sender.add_procs(&[receiver.address().clone()]).unwrap()[0];
        receiver.add_procs(&[sender.address().clone()]).unwrap();
        let mut stream = Stream {
            receiver,
            peer,
            sent: 0,
            received: 0,
        };
        stream.burst(&mut sender, 1);
        let mut pair = Self { sender, stream };
        pair.deliver();
        pair
    }

    fn deliver(&mut self) {
        let arrived = (0..10_000).any(|_| {
            self.sender.progress(|_| {}).unwrap();
            self.stream.missing() == 0
        });
        assert!(arrived);
    }

    /// Runs `scope` on the sender inside a batching scope, after a burst whose end is held back.
    fn holding(scope: impl FnOnce(&mut Node, &mut Stream)) -> Self {
        let mut pair = Self::new(256);
        pair.sender.batch(|sender| {
            pair.stream.burst(sender, 100);
            assert!((1..32).contains(&pair.stream.missing()));
            scope(sender, &mut pair.stream);
        });
        pair
    }
}

#[test]
fn outside_a_scope_nothing_is_held_at_any_pace() {
    let mut pair = Pair::new(256);
    for count in [1, 300] {
        pair.stream.burst(&mut pair.sender, count);
        assert_eq!(pair.stream.missing(), 0);
    }
}

#[test]
fn the_end_of_a_scope_sends_what_it_held() {
    assert_eq!(Pair::holding(|_, _| {}).stream.missing(), 0);

    let Pair { sender, stream } = &mut Pair::new(256);
    let unwinding = AssertUnwindSafe(|| {
        sender.batch(|sender| {
            stream.burst(sender, 3);
            resume_unwind(Box::new(()))
        })
    });
    assert!(catch_unwind(unwinding).is_err());
    assert_eq!(stream.missing(), 0);
}

#[test]
fn a_call_that_waits_inside_a_scope_sends_what_is_held() {
    let calls: [fn(&mut Node, Peer); 3] = [
        |node, _| drop(node.progress(|_| {})),
        |node, _| _ = node.arm(),
        |node, peer| drop(node.wait_sent(peer, None, |_| {})),
    ];
    for call in calls {
        Pair::holding(|sender, stream| {
            call(sender, stream.peer);
            assert_eq!(stream.missing(), 0);
        });
    }
}

#[test]
fn no_call_inside_a_scope_overtakes_what_is_held() {
    let mut pair = Pair::holding(|sender, stream| {
        let (tag, data) = (Tag::new(stream.sent), payload(stream.sent));
        sender.send_owned(stream.peer, tag, data).unwrap();
        stream.sent += 1;
        stream.burst(sender, 5);
        sender.begin_del_procs(&[stream.peer]).unwrap();
        assert!(stream.send(sender).is_err());
    });
    assert_eq!(pair.stream.missing(), 0);
}

#[test]
fn a_burst_that_fills_the_ring_is_queued_in_order_and_counted_at_every_step() {
    let mut pair = Pair::new(256);
    let mut bytes = 0;
    for _ in 0..3 {
        let stream = &mut pair.stream;
        let error = pair.sender.batch(|sender| {
            loop {
                let len = payload(stream.sent).len() as u64;
                match stream.send(sender) {
                    Ok(()) => bytes += len,
                    Err(error) => break error,
                }
                let traffic = sender.traffic(stream.peer).unwrap();
                assert_eq!(
                    (traffic.messages_accepted, traffic.bytes_accepted),
                    (stream.sent.into(), bytes)
                );
            }
        });
        assert!(error.is_would_block(), "{error}");
        pair.deliver();
    }
    let traffic = pair.stream.receiver.transports()[0].traffic;
    assert_eq!(
        (traffic.messages_received, traffic.bytes_received),
        (pair.stream.sent.into(), bytes)
    );
}

#[test]
fn streamed_messages_find_their_credit_without_a_poll() {
    let Pair { sender, stream } = &mut Pair::new(256);
    // Above the eager limit of these rings, and twice the receiver's credit in all.
    for number in 0..400 {
        (sender.send_owned(stream.peer, Tag::new(0), vec![0; 5000])).unwrap();
        let mut has_come = false;
        let note = |event: Event<'_>| has_come |= matches!(event, Event::Message(_));
        stream.receiver.progress(note).unwrap();
        assert!(has_come, "message {number} has not left");
    }
}
