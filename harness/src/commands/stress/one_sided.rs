//! A cycle of one-sided operations on another rank's region, each checked by what follows it.
//!
//! A region has a counter that everyone adds to, then for each rank a word and a slot of its own.

use btl::{Completion, Node, OpId, Peer, RegionKey};

use super::wire::Direction;

pub(super) const COUNTER: usize = 0;
const WORD: usize = 8;
const SLOT: usize = 64 << 10;

pub(super) fn region_length(ranks: usize) -> usize {
    WORD + ranks * (WORD + SLOT)
}

#[derive(Clone, Copy)]
enum Step {
    Put,
    /// Reads back what was put.
    Get {
        offset: u64,
        length: usize,
    },
    FetchAdd,
    CompareSwap,
}

pub(super) struct Cycle {
    key: RegionKey,
    /// The offset of this rank's word, which its slot follows.
    word: u64,
    contents: Direction,
    next: Step,
    running: Option<(OpId, Step)>,
    completed: u64,
    additions: u64,
    /// The least that the counter can be.
    counter: u64,
}

impl Cycle {
    pub(super) fn new(key: RegionKey, id: usize, contents: Direction) -> Self {
        let word = region_length(id) as u64;
        Self {
            key,
            word,
            contents,
            next: Step::Put,
            running: None,
            completed: 0,
            additions: 0,
            counter: 0,
        }
    }

    pub(super) fn additions(&self) -> u64 {
        self.additions
    }

    pub(super) fn is_idle(&self) -> bool {
        self.running.is_none()
    }

    pub(super) fn start(
        &mut self,
        node: &mut Node,
        peer: Peer,
        random: &mut fastrand::Rng,
    ) -> btl::Result<()> {
        let key = &self.key;
        let (id, next) = match self.next {
            Step::Put => {
                let longest = SLOT >> random.u32(..SLOT.ilog2());
                let length = random.usize(..=longest);
                let offset = self.word + (WORD + random.usize(..=SLOT - length)) as u64;
                let mut data = vec![0; length];
                self.contents.pattern(self.completed).fill(&mut data);
                (
                    node.put(peer, key, offset, data)?,
                    Step::Get { offset, length },
                )
            }
            Step::Get { offset, length } => (
                node.get(peer, key, offset, vec![0; length])?,
                Step::FetchAdd,
            ),
            Step::FetchAdd => (
                node.fetch_add(peer, key, COUNTER as u64, 1)?,
                Step::CompareSwap,
            ),
            Step::CompareSwap => {
                let id =
                    node.compare_swap(peer, key, self.word, self.completed, self.completed + 1)?;
                (id, Step::Put)
            }
        };
        self.running = Some((id, std::mem::replace(&mut self.next, next)));
        Ok(())
    }

    /// If `completion` is that of this cycle's operation: whether it gave what it should.
    pub(super) fn finish(&mut self, completion: &Completion) -> Option<bool> {
        let (_, step) = self.running.take_if(|(id, _)| *id == completion.id)?;
        Some(match (step, &completion.buffer, completion.previous) {
            (Step::Put, ..) => true,
            (Step::Get { length, .. }, data, _) => {
                data.len() == length && self.contents.pattern(self.completed).check(data).is_ok()
            }
            (Step::FetchAdd, _, Some(previous)) => {
                self.additions += 1;
                previous >= std::mem::replace(&mut self.counter, previous.wrapping_add(1))
            }
            (Step::CompareSwap, _, Some(previous)) => {
                self.completed += 1;
                previous == self.completed - 1
            }
            _ => false,
        })
    }
}
