//! Writing to a stream, and waiting for its credit or for the peer's queue.

use std::io::{self, IoSlice};
use std::task::Poll;

use super::{Pipes, held};
use crate::shared::pairing::{Pairing, lead};
use crate::shared::pipe::{DATA, PipeId};
use crate::shared::waiters::{WaitFor, Waiters};
use crate::snapshot::Awaited;
use crate::{Node, Peer, Result};

/// Shorter slices of a vectored write share frames.
const GATHER_BELOW: usize = 1024;

impl Pipes {
    pub(in crate::shared) fn write(
        &mut self,
        node: &mut Node,
        id: PipeId,
        slices: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        let pipe = held(&mut self.pipes, id);
        let wanted = slices
            .iter()
            .map(|it| it.len())
            .fold(0, usize::saturating_add);
        let len = pipe.room(id.peer)?.min(wanted);
        if wanted == 0 {
            return Poll::Ready(Ok(0));
        }
        let frame = node.segment_len(id.peer)?;
        let pairing = self.peers.entry(id.peer).or_default();
        if len == 0 {
            let waits_for = match lead(pairing.opened(id.channel).theirs, id.serial) {
                0 => Awaited::StreamEnd,
                _ => Awaited::StreamReader,
            };
            pipe.is_blocked = true;
            node.note_blocked_write(id.peer, id.number(), Some((wanted, waits_for)));
            return Poll::Pending;
        } else if !std::mem::take(&mut pipe.has_turn) && node.queued_segments(id.peer) > 0 {
            if !std::mem::replace(&mut pipe.is_stalled, true) {
                pairing.stalled.push_back(id);
            }
            node.await_segment_room(id.peer);
            return Poll::Pending;
        }
        if pairing.sending != Some(id) {
            self.select(node, id)?;
        }
        let sent = self.send(node, id.peer, slices, (len, frame));
        node.flush_segments();
        held(&mut self.pipes, id).spend(*sent.as_ref().unwrap_or(&0));
        Poll::Ready(Ok(sent?))
    }

    /// Sends at least a frame and at most `len` bytes, until one has found no room in the transport.
    /// The peer takes all of the frames or none, since nothing polls it in between.
    fn send(
        &mut self,
        node: &mut Node,
        peer: Peer,
        slices: &[IoSlice<'_>],
        (len, frame): (usize, usize),
    ) -> Result<usize> {
        let (gathered, mut taken) = (&mut self.gathered, 0);
        gathered.clear();
        for piece in slices.iter().flat_map(|slice| slice.chunks(frame)) {
            let piece = &piece[..piece.len().min(len - taken)];
            let is_gathered = slices.len() > 1 && piece.len() < GATHER_BELOW;
            if !gathered.is_empty() && (!is_gathered || gathered.len() + piece.len() > frame) {
                let has_left = node.send_segment(peer, DATA, gathered)?;
                gathered.clear();
                if !has_left {
                    break;
                }
            }
            taken += piece.len();
            if is_gathered {
                gathered.extend_from_slice(piece);
            }
            if (!is_gathered && !node.send_segment(peer, DATA, piece)?) || taken == len {
                break;
            }
        }
        if !gathered.is_empty() {
            node.send_segment(peer, DATA, gathered)?;
        }
        Ok(taken)
    }

    /// The peer's queue has room. The stream that has waited longest gets to write, and if that
    /// leaves room, so does the next.
    pub(in crate::shared) fn on_room(&mut self, peer: Peer, waiters: &mut Waiters) {
        let Some(Pairing { stalled, .. }) = self.peers.get_mut(&peer) else {
            return;
        };
        if let Some(id) = stalled.pop_front()
            && let Some(pipe) = self.pipes.get_mut(&id)
        {
            (pipe.is_stalled, pipe.has_turn) = (false, true);
            waiters.wake(WaitFor::Writable(id));
        }
        self.still_stalled
            .extend((!stalled.is_empty()).then_some(peer));
    }

    /// The peer takes no more writes.
    pub(in crate::shared) fn wake_writers(&mut self, peer: Peer, waiters: &mut Waiters) {
        for id in self.of_peer(peer) {
            self.unblock(id, waiters);
        }
    }

    pub(super) fn unblock(&mut self, id: PipeId, waiters: &mut Waiters) {
        if std::mem::take(&mut held(&mut self.pipes, id).is_blocked) {
            self.unblocked.push(id);
        }
        waiters.wake(WaitFor::Writable(id));
    }

    #[inline]
    pub(in crate::shared) fn follow_up(&mut self, node: &mut Node) {
        for peer in self.still_stalled.drain(..) {
            node.await_segment_room(peer);
        }
        for id in self.unblocked.drain(..) {
            node.note_blocked_write(id.peer, id.number(), None);
        }
    }
}
