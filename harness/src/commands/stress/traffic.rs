//! What a rank does next to another, at random.

use btl::{Bytes, Node};

use super::Shared;
use super::partner::{Partner, Phase};
use super::wire::{DATA, HEADER};
use crate::cli::Traffic;

const LONGEST_SMALL: usize = 256;
/// The longest message that is sent from a slice.
pub(super) const LONGEST_COPIED: usize = 64 << 10;
const LONGEST: usize = 4 << 20;
/// No long message starts while this much is in flight, so that a slow link soon drains.
const BYTES_IN_FLIGHT: usize = 1 << 20;
const LONGEST_BURST: u64 = 64;
/// One burst in this many asks for a deletion.
const BURSTS_PER_DELETION: u32 = 128;

impl Partner {
    /// Starts a few operations, and returns whether it could start any.
    pub(super) fn burst(
        &mut self,
        node: &mut Node,
        shared: &mut Shared,
        mix: &[Traffic],
    ) -> btl::Result<bool> {
        let room = shared.window - (self.sent - self.acknowledged);
        if !matches!(self.phase, Phase::Open | Phase::Asked) || room == 0 {
            return Ok(false);
        }
        let before = (self.sent, self.in_flight);
        let has = |kind| mix.contains(&kind);
        if let Some(cycle) = self.cycle.as_mut().filter(|cycle| cycle.is_idle()) {
            cycle.start(node, self.peer, &mut shared.random)?;
            self.in_flight += 1;
        }
        let count = shared.random.u64(1..=LONGEST_BURST).min(room);
        let long = has(Traffic::Large).then(|| shared.random.u64(..count));
        for index in 0..count {
            if Some(index) == long && shared.bytes_in_flight < BYTES_IN_FLIGHT {
                self.send_long(node, shared)?;
            } else if has(Traffic::Small) {
                let length = shared.random.usize(HEADER..=LONGEST_SMALL);
                self.send_copied(node, shared, length)?;
            }
        }
        let acted = before != (self.sent, self.in_flight);
        let may_ask = has(Traffic::Churn) && self.deletes && self.phase == Phase::Open;
        let is_all_there_is = mix.iter().all(|&kind| kind == Traffic::Churn);
        if may_ask && (is_all_there_is || acted && shared.random.u32(..BURSTS_PER_DELETION) == 0) {
            self.ask_to_pause(node)?;
        }
        Ok(acted)
    }

    #[inline]
    fn send_copied(
        &mut self,
        node: &mut Node,
        shared: &mut Shared,
        length: usize,
    ) -> btl::Result<()> {
        let message = &mut shared.scratch[..length];
        self.outward.write(self.sent, message);
        node.send(self.peer, DATA, message)?;
        self.sent += 1;
        Ok(())
    }

    fn send_long(&mut self, node: &mut Node, shared: &mut Shared) -> btl::Result<()> {
        let random = &mut shared.random;
        let ceiling = LONGEST >> random.u32(..(LONGEST / LONGEST_SMALL).ilog2());
        // Powers of two, and their neighbours, are where transports switch protocol.
        let length = match random.u8(..4) {
            0 => random.usize(ceiling / 2 - 1..=ceiling / 2 + 1),
            _ => random.usize(ceiling / 2..=ceiling),
        };
        let manner = random.u8(..3);
        if manner == 0 && length <= LONGEST_COPIED {
            return self.send_copied(node, shared, length);
        }
        let mut message = vec![0; length];
        self.outward.write(self.sent, &mut message);
        if manner == 1 {
            let (mut rest, mut pieces) = (Bytes::from(message), Vec::new());
            while !rest.is_empty() {
                pieces.push(rest.split_to(random.usize(..=length / 4).min(rest.len())));
            }
            node.send_vectored(self.peer, DATA, pieces)?;
        } else {
            node.send_owned(self.peer, DATA, message)?;
        }
        self.sent += 1;
        self.in_flight += 1;
        shared.bytes_in_flight += length;
        Ok(())
    }
}
