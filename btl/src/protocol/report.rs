//! The one place that decides what the caller is told when a peer ends.
//!
//! Every accepted message is by then in one of three classes: the peer has it, a completion of
//! its own carries the error, or it is covered by the [`Report`].

use super::lifecycle::End;

/// What was accepted for a peer, as of its end.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(super) struct Accepted {
    /// All the messages.
    pub(super) accepted: u64,
    /// Those of them that now complete with an error.
    pub(super) failed_messages: u64,
    /// The one-sided operations that do.
    pub(super) failed_operations: u64,
    /// The peer's messages that a `close` had no handler for.
    pub(super) discarded: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Report {
    /// The caller has not used the peer. `route`, or the first use, says why it is unreachable.
    Nothing,
    /// `Left`, after an `Undelivered` for the lost messages that have no completion to report them.
    Left {
        undelivered: u64,
    },
    Lost,
    Deleted(Result<(), Shortfall>),
}

/// Why a deletion did not deliver everything.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Shortfall {
    /// The peer left without this many messages.
    Undelivered(u64),
    /// This many of the peer's were discarded, and it may have left without learning of that.
    Unreceived(u64),
    /// The error with which the operations in flight failed.
    Ended,
    TimedOut,
}

impl Accepted {
    /// The messages that a peer which left has not confirmed.
    pub(super) fn unconfirmed(self, end: End) -> u64 {
        match end {
            End::Goodbye(receipt) => self.accepted.saturating_sub(receipt.received),
            _ => self.accepted,
        }
    }

    /// `earlier` is the report of a peer that had ended before it was deleted.
    pub(super) fn report(self, end: End, deleted: bool, earlier: Report) -> Report {
        let unconfirmed = self.unconfirmed(end);
        if !deleted {
            return match end {
                End::Goodbye(_) | End::Refused => Report::Left {
                    undelivered: unconfirmed.saturating_sub(self.failed_messages),
                },
                End::Unreachable { wanted: false } => Report::Nothing,
                _ => Report::Lost,
            };
        }
        Report::Deleted(match (end, earlier) {
            // `Left` alone does not say that something was lost, so the deletion says it too.
            (End::Reported, Report::Left { undelivered }) if undelivered > 0 => {
                Err(Shortfall::Undelivered(undelivered))
            }
            (End::Unused | End::Held | End::Reported, _) => Ok(()),
            (End::TimedOut, _) => Err(Shortfall::TimedOut),
            // Even if nothing was sent to it, it may have had messages on their way here.
            (End::Broken | End::Aborted, _) => Err(Shortfall::Ended),
            (End::Goodbye(_) | End::Refused, _) if unconfirmed > 0 => {
                Err(Shortfall::Undelivered(unconfirmed))
            }
            _ if unconfirmed > 0 || self.failed_operations > 0 => Err(Shortfall::Ended),
            (End::Goodbye(receipt), _) if self.discarded > 0 && !receipt.is_final => {
                Err(Shortfall::Unreceived(self.discarded))
            }
            _ => Ok(()),
        })
    }
}
