//! A sender and a receiver of offered messages in one process, which take turns at random.

use std::collections::VecDeque;
use std::os::unix::net::UnixStream;

use btl::transport::Label;

use super::*;
use crate::process::Token;
use crate::ring::{Duplex, Recipient, RingSize};

struct Receiver {
    copy: SingleCopy,
    may_leave: bool,
    frames: u32,
}

impl Recipient for Receiver {
    fn frame(&mut self, label: Label, _: &[u8]) {
        assert_eq!(label.0, self.frames);
        self.frames += 1;
    }

    fn piece(&mut self, piece: Piece<'_>) -> bool {
        self.copy.take(piece, self.may_leave)
    }
}

struct Pair {
    rings: [Duplex; 2],
    sender: SingleCopy,
    receiver: Receiver,
    /// The messages that have been offered and are not over.
    offered: VecDeque<(OpId, Offered, Vec<u8>)>,
    issued: u64,
    /// How each fetched message came.
    copied: Vec<Copied>,
    _token: Box<u64>,
}

impl Pair {
    fn new(ring: usize) -> Self {
        let token = Box::new(7);
        let process = Process::probe(UnixStream::pair().unwrap().0, Token::of(&token)).unwrap();
        let [one, other] = [(); 2].map(|()| Segment::for_tests(4096));
        Self {
            rings: Duplex::pair(RingSize::at_most(ring)),
            sender: SingleCopy::new(Some(process), one.clone(), other.clone()),
            receiver: Receiver {
                copy: SingleCopy::new(Some(process), other, one),
                may_leave: true,
                frames: 0,
            },
            offered: VecDeque::new(),
            issued: 0,
            copied: Vec::new(),
            _token: token,
        }
    }

    fn offer(&mut self, len: usize) {
        self.issued += 1;
        let (id, mut bytes) = (OpId::for_tests(self.issued), vec![0; len]);
        fastrand::Rng::with_seed(self.issued).fill(&mut bytes);
        let ticket = self.sender.offer(id, bytes.clone().into(), None).unwrap();
        let Ok(Remote::Offer(offered)) = Remote::from_ticket(&ticket) else {
            panic!("the ticket is not an offer's");
        };
        self.offered.push_back((id, offered, bytes));
    }

    fn push(&mut self) -> u64 {
        self.sender.push(&mut self.rings[0].writer)
    }

    fn read(&mut self) {
        self.rings[1].read_to(&mut self.receiver, || {}).unwrap();
    }

    fn start(&mut self) {
        if let Some((id, offered, bytes)) = self.offered.front() {
            let (landing, mappings) = (vec![0; bytes.len()].into(), Mappings::new(None));
            // It is refused while a fetch is under way.
            let _ = self.receiver.copy.start(*id, *offered, &mappings, landing);
        }
    }

    fn decline(&mut self) {
        if !self.receiver.copy.is_busy()
            && let Some((id, ..)) = self.offered.pop_front()
        {
            self.sender.withdraw(id);
        }
    }

    fn step(&mut self) {
        if let Fetched::Over(id, done, copied) = self.receiver.copy.fetch().unwrap() {
            let (expected_id, _, bytes) = self.offered.pop_front().unwrap();
            assert!(id == expected_id && matches!(done, Done::Get(landing) if *landing == bytes));
            self.sender.withdraw(id);
            self.copied.push(copied);
        }
    }
}

#[test]
fn every_message_is_whole_whoever_turns_up() {
    let mut copied = Vec::new();
    for seed in 0..12 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let (mut pair, mut frames) = (Pair::new(16 << 10 << (seed % 6)), 0);
        for _ in 0..3000 {
            match rng.u8(..40) {
                0..2 if pair.offered.len() < 8 => {
                    pair.offer(1 + (rng.usize(..1 << 20) >> rng.u32(..8)))
                }
                2 => pair.decline(),
                3 => pair.receiver.may_leave = rng.u8(..4) > 0,
                4..6 => frames += u32::from(pair.rings[0].write(Label(frames), &[0; 100])),
                6..16 => drop(pair.push()),
                16..28 => pair.read(),
                28..33 => pair.start(),
                _ => pair.step(),
            }
        }
        copied.append(&mut pair.copied);
    }
    for kind in [Copied::ThroughRing, Copied::ByKernel] {
        assert!(
            copied.iter().filter(|&&it| it == kind).count() > 20,
            "{kind:?}"
        );
    }
}

#[test]
fn the_kernel_copies_nothing_of_a_message_whose_sender_keeps_up() {
    let mut pair = Pair::new(64 << 10);
    pair.offer(3 << 20);
    pair.start();
    while pair.push() > 0 {
        pair.read();
        pair.step();
    }
    assert_eq!(pair.copied, [Copied::ThroughRing]);
}

#[test]
fn pieces_that_nobody_fetches_leave_room_for_a_frame_and_do_not_hold_it_up() {
    let mut pair = Pair::new(64 << 10);
    pair.offer(1 << 20);
    assert!(pair.push() > 0 && pair.push() == 0);
    assert!(pair.rings[0].write(Label(0), &[0; 16 << 10]));
    pair.read();
    assert_eq!(
        pair.receiver.frames, 0,
        "the node gets a turn to start the fetch"
    );
    pair.read();
    assert_eq!((pair.receiver.frames, pair.push()), (1, 0));
    pair.start();
    while pair.copied.is_empty() {
        pair.step();
    }
}
