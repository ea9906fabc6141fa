//! When the node gathers tiny messages, on a clock that moves only when told to.

use std::time::Duration;

use btl::transport::Clock;
use btl::{Event, Node, Peer, Tag};
use btl_sm::Sm;

struct Pair {
    clock: Clock,
    sender: Node,
    receiver: Node,
    peer: Peer,
    sent: u16,
    received: u16,
}

fn payload(number: u16) -> Vec<u8> {
    vec![number as u8; usize::from(number % 19)]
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
        let mut pair = Self {
            clock,
            sender,
            receiver,
            peer,
            sent: 0,
            received: 0,
        };
        pair.burst(1);
        pair.deliver();
        pair
    }

    fn send(&mut self) -> btl::Result<()> {
        self.sender
            .send(self.peer, Tag::new(self.sent), &payload(self.sent))?;
        self.sent += 1;
        Ok(())
    }

    fn burst(&mut self, count: usize) {
        (0..count).for_each(|_| self.send().unwrap());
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

    fn deliver(&mut self) {
        let arrived = (0..10_000).any(|_| {
            self.sender.progress(|_| {}).unwrap();
            self.missing() == 0
        });
        assert!(arrived);
    }

    /// A pair with the end of a burst held back.
    fn holding() -> Self {
        let mut pair = Self::new(256);
        pair.burst(100);
        assert!((1..64).contains(&pair.missing()));
        pair
    }
}

#[test]
fn messages_at_an_ordinary_pace_are_never_held() {
    for (batch_size, gap) in [(256, Duration::from_micros(1)), (0, Duration::ZERO)] {
        let mut pair = Pair::new(batch_size);
        for _ in 0..300 {
            pair.clock.advance(gap);
            pair.burst(1);
            assert_eq!(pair.missing(), 0);
        }
    }
}

#[test]
fn the_end_of_a_burst_leaves_with_any_call_that_it_must_not_outwait() {
    let calls: [fn(&mut Pair); 4] = [
        |pair| drop(pair.sender.progress(|_| {})),
        |pair| _ = pair.sender.arm(),
        |pair| drop(pair.sender.flush(pair.peer)),
        |pair| {
            pair.sender.begin_del_procs(&[pair.peer]).unwrap();
            assert!(pair.send().is_err());
        },
    ];
    for call in calls {
        let mut pair = Pair::holding();
        call(&mut pair);
        assert_eq!(pair.missing(), 0);
    }
}

#[test]
fn an_owned_message_does_not_overtake_a_burst() {
    let mut pair = Pair::holding();
    let (tag, data) = (Tag::new(pair.sent), payload(pair.sent));
    pair.sender.send_owned(pair.peer, tag, data).unwrap();
    pair.sent += 1;
    assert_eq!(pair.missing(), 0);
}

#[test]
fn holding_back_ends_with_the_burst() {
    let mut pair = Pair::holding();
    pair.deliver();
    pair.clock.advance(Duration::from_millis(1));
    for _ in 0..8 {
        pair.burst(1);
        assert_eq!(pair.missing(), 0);
    }

    // With no progress at all, it ends within a few batches.
    let mut pair = Pair::holding();
    for number in 0..200 {
        pair.clock.advance(Duration::from_millis(1));
        pair.burst(1);
        assert!(number < 100 || pair.missing() == 0);
    }
}

#[test]
fn a_burst_that_fills_the_ring_is_queued_in_order_and_counted_at_every_step() {
    let mut pair = Pair::new(256);
    let mut bytes = 0;
    for _ in 0..3 {
        let error = loop {
            let len = payload(pair.sent).len() as u64;
            match pair.send() {
                Ok(()) => bytes += len,
                Err(error) => break error,
            }
            let traffic = pair.sender.traffic(pair.peer).unwrap();
            assert_eq!(
                (traffic.messages_sent, traffic.bytes_sent),
                (pair.sent.into(), bytes)
            );
        };
        assert!(error.is_would_block(), "{error}");
        pair.deliver();
    }
    let traffic = pair.receiver.transports()[0].traffic;
    assert_eq!(
        (traffic.messages_received, traffic.bytes_received),
        (pair.sent.into(), bytes)
    );
}
