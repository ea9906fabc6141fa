//! Puts and gets in a peer's published regions.
//!
//! The starter copies within its call. It opens a long get to the owner, who writes pieces from the
//! back if it is polling.

use std::time::Instant;

use btl::transport::{Done, Work};
use btl::{Access, Buffer, OpId};

use super::SingleCopy;
use super::job::{Job, Pieces, ReceiverStep, Wanted};
use super::published::{Record, Region};
use super::ticket::Reference;
use crate::error::SmError;
use crate::process::Process;

/// The kernel copies less than 2 GiB in one call.
const MAX_CALL: usize = 1 << 30;

/// What the starter has to know of the connection.
pub(crate) struct Starter<D, C> {
    /// The length from which a get is opened to the owner.
    pub(crate) long_from: usize,
    /// Whether the owner has deleted this node.
    pub(crate) has_deleted: D,
    /// Has the owner poll this connection.
    pub(crate) call_owner: C,
}

impl SingleCopy {
    pub(super) fn is_touching(&self, region: &Region) -> bool {
        self.incoming.touched() == Some(region.token)
    }

    /// Does a put or get in the peer's region. It hands the work back if the owner's record does
    /// not allow it, or the kernel does not.
    pub(crate) fn transfer(
        &mut self,
        id: OpId,
        (region, offset): (Reference, u64),
        mut work: Work,
        starter: Starter<impl FnOnce() -> bool, impl FnOnce()>,
    ) -> Result<(), Work> {
        self.settle_get();
        let is_free = self.get.is_none();
        let mut is_shared = false;
        let copied = self.outgoing.while_touching(region.token, || {
            let owner = self.process.filter(|_| !(starter.has_deleted)())?;
            let record = Record::read(owner, region)?;
            let places = |len: usize, access| {
                let start = record.locate(offset, len as u64, access)?;
                Some((start..start + len as u64).step_by(MAX_CALL))
            };
            match &mut work {
                // An owner that is paused in the middle of its write would prolong a borrow.
                Work::Get(landing)
                    if is_free && landing.len() >= starter.long_from && !landing.is_borrowed() =>
                {
                    let (token, len) = (region.token, landing.len() as u64);
                    let start = record.locate(offset, len, Access::READ)?;
                    let destination = landing.as_mut_ptr().expose_provenance() as u64;
                    let wanted = Wanted { token, offset, len };
                    (self.incoming).publish(wanted, destination, Pieces(landing.len()));
                    (starter.call_owner)();
                    is_shared = true;
                    read_from_front(&self.incoming, owner, start, landing)
                }
                Work::Get(landing) => places(landing.len(), Access::READ)?
                    .zip(landing.chunks_mut(MAX_CALL))
                    .try_for_each(|(at, part)| owner.read(at, part).ok()),
                Work::Put(data) => places(data.len(), Access::WRITE)?
                    .zip(data.chunks(MAX_CALL))
                    .try_for_each(|(at, part)| owner.write(at, part).ok()),
                Work::FetchAdd(_) | Work::CompareSwap { .. } => None,
            }
        });
        match (copied, work) {
            (_, Work::Get(landing)) if is_shared => {
                if copied.is_none() {
                    self.incoming.stop();
                }
                self.get = Some((id, landing));
            }
            (Some(()), Work::Get(landing)) => self.transferred.push((id, Done::Get(landing))),
            (Some(()), _) => self.transferred.push((id, Done::Put)),
            (None, work) => return Err(work),
        }
        Ok(())
    }

    /// Ends the get that was opened to the owner, unless the owner is still writing.
    pub(crate) fn settle_get(&mut self) {
        let outcome = self.get.as_ref().and_then(|_| self.incoming.end());
        if let Some(is_whole) = outcome
            && let Some((id, landing)) = self.get.take()
        {
            // The node then asks for the bytes in frames.
            let unread = || SmError::Unreadable(std::io::ErrorKind::Interrupted.into()).into();
            self.transferred.push(match is_whole {
                true => (id, Done::Get(landing)),
                false => (id, Done::Failed(unread(), Some(landing))),
            });
        }
    }
}

/// Reads every piece that the owner does not take.
///
/// It waits for the owner's last piece for as long as its own took, since the next get can be opened
/// to the owner only after that.
fn read_from_front(job: &Job, owner: Process, start: u64, landing: &mut Buffer) -> Option<()> {
    let (pieces, mut deadline) = (Pieces(landing.len()), Instant::now());
    loop {
        match job.next_turn(pieces) {
            ReceiverStep::Read(piece) => {
                let began = Instant::now();
                (owner.read(start + piece.start as u64, &mut landing[piece])).ok()?;
                deadline = began + 2 * began.elapsed();
            }
            ReceiverStep::Wait if job.is_with_sender() && Instant::now() >= deadline => {
                return Some(());
            }
            ReceiverStep::Wait => std::hint::spin_loop(),
            ReceiverStep::Done => return Some(()),
            ReceiverStep::Corrupt => return None,
        }
    }
}
