//! One-sided operations on a peer's region, checked against a copy of what it must hold.

use btl::{Bytes, Completion, Error, Node, OpId, Peer, RegionKey};
use fastrand::Rng;

use crate::Result;
use crate::script::noise;

/// A region that only this side writes: one atomic word, then plain bytes.
pub(crate) struct Mirror {
    key: RegionKey,
    word: u64,
    bytes: Vec<u8>,
    in_flight: Option<(OpId, Step)>,
    revoked: bool,
}

enum Step {
    Put(usize, Bytes),
    Get(usize),
    /// With the word's value afterwards.
    Atomic(u64),
    Flush,
}

impl Mirror {
    pub(crate) fn new(key: RegionKey) -> Self {
        Self {
            key,
            word: 0,
            bytes: vec![0; key.len() as usize],
            in_flight: None,
            revoked: false,
        }
    }

    pub(crate) fn is_busy(&self) -> bool {
        self.in_flight.is_some()
    }

    pub(crate) fn is_revoked(&self) -> bool {
        self.revoked
    }

    pub(crate) fn start(&mut self, node: &mut Node, peer: Peer, rng: &mut Rng) -> btl::Result<()> {
        let (key, word, value) = (&self.key, self.word, rng.u64(..));
        let at = rng.usize(8..self.bytes.len());
        let len = rng.usize(..=self.bytes.len() - at) >> (4 * rng.u32(..3));
        self.in_flight = Some(match rng.u32(..10) {
            0..3 => {
                let data = noise(rng, len);
                let id = node.put(peer, key, at as u64, data.clone())?;
                (id, Step::Put(at, data))
            }
            3..6 => (
                node.get(peer, key, at as u64, vec![0xa5; len])?,
                Step::Get(at),
            ),
            6 => (
                node.fetch_add(peer, key, 0, value)?,
                Step::Atomic(word.wrapping_add(value)),
            ),
            7 => (
                node.compare_swap(peer, key, 0, word, value)?,
                Step::Atomic(value),
            ),
            8 => (
                node.compare_swap(peer, key, 0, !word, value)?,
                Step::Atomic(word),
            ),
            _ => (node.flush(peer)?, Step::Flush),
        });
        Ok(())
    }

    pub(crate) fn awaits(&self, id: OpId) -> bool {
        self.in_flight.as_ref().is_some_and(|(ours, _)| *ours == id)
    }

    /// Checks the end of the operation in flight, and answers whether there was anything to check.
    pub(crate) fn finish(&mut self, completion: Completion) -> Result<bool> {
        let (_, step) = self.in_flight.take().ok_or("nothing was in flight")?;
        if let Err(error) = completion.result {
            self.revoked |= matches!(error, Error::RegionRevoked { .. });
            return Ok(false);
        }
        match step {
            Step::Put(at, data) => self.bytes[at..at + data.len()].copy_from_slice(&data),
            Step::Get(at) => {
                let got = completion.buffer.into_vec();
                if !self.bytes[at..].starts_with(&got) {
                    return Err(format!("a get of {} bytes at {at} is corrupt", got.len()).into());
                }
            }
            Step::Atomic(after) if completion.previous == Some(self.word) => self.word = after,
            Step::Atomic(_) => {
                let (saw, word) = (completion.previous, self.word);
                return Err(format!("an atomic saw {saw:?} in a word that held {word}").into());
            }
            Step::Flush => return Ok(false),
        }
        Ok(true)
    }
}
