//! The goodbye between two connected nodes.
//!
//! # Why leaving loses nothing
//!
//! A node may leave while its peer computes, so it cannot always wait for an answer. Each side
//! therefore sends its goodbye, waits until the other host holds it, and only then reads for the
//! last time. Of two nodes that do so, at least one finds the other's goodbye:
//!
//! - A node that does not find one knows that the peer's last read is still to come, and that the
//!   read will find all of this node's messages.
//! - A node that finds one relies on nothing but the peer's count of the messages it received.

use std::time::Instant;

use super::{Action, End, Receipt, Sending, Signal, Turn};

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Leaving {
    /// The caller is deleting the peer.
    Deleting {
        deadline: Instant,
        ours: Ours,
        theirs: Theirs,
    },
    /// The peer has said goodbye, and may still be listening for what was accepted for it.
    Answering { ours: Ours, receipt: Receipt },
}

/// How far this node's goodbye has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Ours {
    /// The peer does not know of the deletion.
    Unannounced,
    /// What was accepted is still going out.
    Sending,
    /// The peer was last sent `receipt`, and has held the goodbye since `held`.
    Said {
        receipt: Receipt,
        held: Option<Instant>,
    },
}

/// How far the peer's goodbye has come.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(super) enum Theirs {
    HelloDue,
    Open,
    Deleting,
    /// It has sent its last message.
    Said(Receipt),
}

impl Leaving {
    pub(super) fn ours(self) -> Ours {
        let (Self::Deleting { ours, .. } | Self::Answering { ours, .. }) = self;
        ours
    }

    pub(super) fn theirs(self) -> Theirs {
        match self {
            Self::Deleting { theirs, .. } => theirs,
            Self::Answering { receipt, .. } => Theirs::Said(receipt),
        }
    }

    /// `None` if the signal is out of turn.
    pub(super) fn received(mut self, signal: Signal) -> Option<Self> {
        match (&mut self, signal) {
            (Self::Answering { receipt, .. }, Signal::Goodbye(later)) => *receipt = later,
            (Self::Answering { .. }, _) => return None,
            (Self::Deleting { theirs, .. }, _) => {
                *theirs = match (*theirs, signal) {
                    (Theirs::HelloDue, Signal::Hello) => Theirs::Open,
                    (Theirs::HelloDue, _) | (_, Signal::Hello) => return None,
                    (Theirs::Open, Signal::Deleting) => Theirs::Deleting,
                    (_, Signal::Deleting) => return None,
                    (_, Signal::Goodbye(receipt)) => Theirs::Said(receipt),
                }
            }
        }
        Some(self)
    }

    pub(super) fn turn(&mut self, turn: &Turn) -> Option<Action> {
        let theirs = self.theirs();
        let (ours, is_late) = match self {
            Self::Deleting { deadline, ours, .. } => (ours, turn.now >= *deadline),
            Self::Answering { ours, .. } => (ours, false),
        };
        // Past the deadline, stop sending receipts, or a peer that never stops sending would keep
        // the deletion from ending.
        if !(is_late && turn.after_last_read)
            && let Some(signal) = ours.advance(turn, matches!(theirs, Theirs::Said(_)))
        {
            return Some(Action::Send(signal));
        }
        let held = match *ours {
            Ours::Said { held, .. } => held,
            Ours::Unannounced | Ours::Sending => None,
        };
        let is_quiet = turn.sending == Sending::Done && !turn.receiving;
        let end = match (theirs, held) {
            (Theirs::Said(receipt), Some(_))
                if is_quiet
                    && turn.drained
                    && (receipt.is_final || receipt.received >= turn.accepted) =>
            {
                return Some(Action::Release(End::Goodbye(receipt)));
            }
            (Theirs::HelloDue | Theirs::Open, Some(since))
                if is_quiet && turn.now >= since + turn.linger =>
            {
                End::Held
            }
            _ if !is_late => return None,
            (Theirs::Said(receipt), _) => End::Goodbye(receipt),
            (_, Some(_)) => End::Held,
            (_, None) => End::TimedOut,
        };
        Some(match turn.after_last_read {
            true => Action::Release(end),
            false => Action::LastRead,
        })
    }
}

impl Ours {
    /// Moves the goodbye on, and gives the signal that is due.
    fn advance(&mut self, turn: &Turn, is_final: bool) -> Option<Signal> {
        let received = turn.received;
        let due = Receipt { received, is_final };
        match self {
            Self::Unannounced if turn.sending == Sending::Busy => {
                *self = Self::Sending;
                return Some(Signal::Deleting);
            }
            Self::Sending if turn.sending == Sending::Busy => return None,
            Self::Unannounced | Self::Sending => {
                *self = Self::Said {
                    receipt: due,
                    held: None,
                };
            }
            // A peer whose messages were discarded would wait for a receipt that covers them.
            Self::Said { receipt, .. }
                if receipt.received != received || (turn.has_discarded && *receipt != due) =>
            {
                *receipt = due;
            }
            Self::Said { held, .. } => {
                // A read that came before the peer held the goodbye does not count as the last.
                if turn.drained && !turn.after_last_read {
                    held.get_or_insert(turn.now);
                }
                return None;
            }
        }
        Some(Signal::Goodbye(due))
    }
}
