//! The frames that nodes exchange, over any transport.
//!
//! A frame's [`Label`] holds its kind in the top byte and, for a message, the tag below. Fields
//! are little-endian. [`VERSION`] travels in the first frame.

use bytes::{Buf, BufMut};

use super::Violation;
use super::lifecycle::Receipt;
use crate::region::{Name, Narrowing};
use crate::transport::{Label, RegionId, Round, Ticket};
use crate::{Access, OpId, Tag};

const VERSION: u8 = 3;

/// The most bytes that the fields of a frame take.
pub(crate) const MAX_FIELDS: usize = 160;

/// The longest header of a message.
pub(crate) const MAX_HEADER: usize = 4096;

mod kind {
    pub(super) const MESSAGE: u8 = 0;
    pub(super) const BODY: u8 = 1;
    pub(super) const DATA: u8 = 2;
    pub(super) const HELLO: u8 = 3;
    pub(super) const GOODBYE: u8 = 4;
    pub(super) const CREDIT: u8 = 5;
    pub(super) const ANNOUNCE: u8 = 6;
    pub(super) const OFFER: u8 = 7;
    pub(super) const ABORT: u8 = 8;
    pub(super) const OUTCOME: u8 = 9;
    pub(super) const ATTACH: u8 = 10;
    pub(super) const ATTACHED: u8 = 11;
    pub(super) const REVOKE: u8 = 12;
    pub(super) const DETACHED: u8 = 13;
    pub(super) const PUT: u8 = 14;
    pub(super) const GET: u8 = 15;
    pub(super) const ATOMIC: u8 = 16;
    pub(super) const BATCH: u8 = 17;
    pub(super) const DELETING: u8 = 18;
    pub(super) const RESEND: u8 = 19;
    pub(super) const RESUME: u8 = 20;
    pub(super) const HEADER: u8 = 21;
}

const fn label(kind: u8) -> Label {
    Label((kind as u32) << 24)
}

/// The next bytes of the message or put that was announced last.
pub(crate) const BODY: Label = label(kind::BODY);

/// The next bytes of the answer to the oldest unanswered [`Frame::Get`].
pub(crate) const DATA: Label = label(kind::DATA);

/// The next bytes of the header of the application's next message.
pub(crate) const HEADER: Label = label(kind::HEADER);

/// Several whole messages, from a [`Batch`](super::Batch).
pub(crate) const BATCH: Label = label(kind::BATCH);

/// The label of a whole message in one frame.
#[inline]
pub(crate) const fn message(tag: Tag) -> Label {
    Label(label(kind::MESSAGE).0 | tag.to_bits())
}

/// The tag, if the label is that of a whole message.
#[inline]
pub(crate) const fn message_tag(label: Label) -> Option<Tag> {
    if label.0 <= Tag::MASK {
        Some(Tag::from_bits(label.0))
    } else {
        None
    }
}

/// Whether the frame concerns only what this node sends or asks for, so that it needs no handler
/// and may pass the peer's messages and requests.
pub(super) fn is_answer(label: Label) -> bool {
    use kind::*;
    let kind = (label.0 >> 24) as u8;
    [HELLO, CREDIT, OUTCOME, RESEND, DATA, ATTACHED, REVOKE].contains(&kind)
}

/// Whether the frame says that the peer is leaving.
pub(super) fn is_goodbye(label: Label) -> bool {
    [kind::DELETING, kind::GOODBYE].contains(&((label.0 >> 24) as u8))
}

/// Every frame that has fields rather than the application's bytes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Frame {
    /// The first frame each way, with the first credit. No message is sent before the peer's has
    /// arrived, so up to then a connection can be given up for another with nothing lost.
    Hello(Round, u64),
    /// The sender is deleting the receiver, and still has something to send first.
    Deleting,
    /// No message follows.
    Goodbye(Receipt),
    /// Messages may start until their cost adds up to this.
    Credit(u64),
    /// A message follows in [`BODY`] frames.
    Announce(Envelope),
    /// A message is there to be fetched or, if the ticket is empty, to be asked for in frames.
    Offer(Envelope, Ticket),
    /// Asks for an offered message in frames, since it could not be fetched.
    Resend(OpId),
    /// That message follows in [`BODY`] frames.
    Resume(OpId),
    /// The rest of a refused message will not be sent.
    Abort,
    /// How the peer's operation ended.
    Outcome(OpId, Verdict),
    /// Asks to use what a key covers.
    Attach(Name, Narrowing),
    Attached(Name, Result<Grant, Denial>),
    /// Asks a peer to stop using a region.
    Revoke(Name),
    /// Says that it has, whether it was asked to or not.
    Detached(Name),
    /// This many bytes for the place follow in [`BODY`] frames.
    Put(OpId, Place, u64),
    /// Asks for this many bytes from the place, in [`DATA`] frames.
    Get(OpId, Place, u64),
    Atomic(OpId, Place, Atomic),
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Envelope {
    pub(crate) id: OpId,
    pub(crate) tag: Tag,
    pub(crate) len: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Place {
    pub(crate) name: Name,
    pub(crate) offset: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Atomic {
    FetchAdd(u64),
    CompareSwap { expected: u64, new: u64 },
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Verdict {
    /// With an atomic's previous value.
    Done(u64),
    NoBuffer,
    TooSmall {
        capacity: u64,
    },
    TooLarge {
        limit: u64,
    },
    /// The receiver is closing, and has no handler.
    Closing,
    /// The key of an operation that did not attach first is no good.
    Denied(Denial),
}

/// The terms on which a peer may use a region.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Grant {
    pub(crate) len: u64,
    pub(crate) access: Access,
    pub(crate) atomics: AtomicRoute,
    pub(crate) ticket: Option<Ticket>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AtomicRoute {
    /// Through frames, on the owner's processor.
    Frames,
    /// Through the ticket if the transport can use it, and else through frames.
    Either,
    /// Through the ticket or not at all.
    TicketOnly,
    Refused,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Denial {
    NotRegistered,
    Revoked,
}

impl Frame {
    /// Writes the fields to the front of `buffer`.
    pub(crate) fn encode<'a>(&self, buffer: &'a mut [u8; MAX_FIELDS]) -> (Label, &'a [u8]) {
        let mut out = &mut buffer[..];
        let mut words = |kind, words: &[u64], rest: &[u8]| {
            words.iter().for_each(|&word| out.put_u64_le(word));
            out.put_slice(rest);
            label(kind)
        };
        let tagged = |label: Label, envelope: Envelope| Label(label.0 | envelope.tag.to_bits());
        let label = match *self {
            Self::Hello(round, limit) => {
                let [a, b, c, d] = round.0.to_le_bytes();
                words(kind::HELLO, &[], &[VERSION, a, b, c, d]);
                words(kind::HELLO, &[limit], &[])
            }
            Self::Deleting => words(kind::DELETING, &[], &[]),
            Self::Goodbye(it) => words(kind::GOODBYE, &[it.received], &[it.is_final.into()]),
            Self::Credit(limit) => words(kind::CREDIT, &[limit], &[]),
            Self::Resend(id) => words(kind::RESEND, &[id.0], &[]),
            Self::Resume(id) => words(kind::RESUME, &[id.0], &[]),
            Self::Announce(h) => tagged(words(kind::ANNOUNCE, &[h.id.0, h.len], &[]), h),
            Self::Offer(h, ticket) => tagged(words(kind::OFFER, &[h.id.0, h.len], &ticket), h),
            Self::Abort => words(kind::ABORT, &[], &[]),
            Self::Outcome(id, verdict) => {
                let (code, value) = match verdict {
                    Verdict::Done(value) => (0, value),
                    Verdict::NoBuffer => (1, 0),
                    Verdict::TooSmall { capacity } => (2, capacity),
                    Verdict::TooLarge { limit } => (3, limit),
                    Verdict::Closing => (4, 0),
                    Verdict::Denied(denial) => (5, denial as u64),
                };
                words(kind::OUTCOME, &[id.0, value], &[code])
            }
            Self::Attach(name, narrowing) => {
                let label = words(kind::ATTACH, &name.words(), &[]);
                narrowing.write(&mut out);
                label
            }
            Self::Attached(name, Err(denial)) => {
                words(kind::ATTACHED, &name.words(), &[denial as u8])
            }
            Self::Attached(name, Ok(grant)) => {
                let code = 2 + u8::from(grant.ticket.is_some());
                let terms = [code, grant.access.to_bits(), grant.atomics as u8];
                words(kind::ATTACHED, &name.words(), &terms);
                words(
                    kind::ATTACHED,
                    &[grant.len],
                    grant.ticket.as_deref().unwrap_or(&[]),
                )
            }
            Self::Revoke(name) => words(kind::REVOKE, &name.words(), &[]),
            Self::Detached(name) => words(kind::DETACHED, &name.words(), &[]),
            Self::Put(id, at, len) => words(kind::PUT, &at.words(id, len), &[]),
            Self::Get(id, at, len) => words(kind::GET, &at.words(id, len), &[]),
            Self::Atomic(id, at, atomic) => {
                let (code, a, b) = match atomic {
                    Atomic::FetchAdd(amount) => (0, amount, 0),
                    Atomic::CompareSwap { expected, new } => (1, expected, new),
                };
                words(kind::ATOMIC, &at.words(id, a), &[]);
                words(kind::ATOMIC, &[b], &[code])
            }
        };
        let len = MAX_FIELDS - out.len();
        (label, &buffer[..len])
    }

    pub(crate) fn decode(label: Label, payload: &[u8]) -> Result<Self, Violation> {
        let from = &mut &*payload;
        Ok(match (label.0 >> 24) as u8 {
            kind::HELLO => match from.try_get_u8()? {
                VERSION => Self::Hello(Round(from.try_get_u32_le()?), from.try_get_u64_le()?),
                theirs => {
                    return Err(Violation::Version {
                        theirs,
                        ours: VERSION,
                    });
                }
            },
            kind::DELETING => Self::Deleting,
            kind::GOODBYE => Self::Goodbye(Receipt {
                received: from.try_get_u64_le()?,
                is_final: from.try_get_u8()? != 0,
            }),
            kind::CREDIT => Self::Credit(from.try_get_u64_le()?),
            kind::RESEND => Self::Resend(OpId(from.try_get_u64_le()?)),
            kind::RESUME => Self::Resume(OpId(from.try_get_u64_le()?)),
            kind::ANNOUNCE => Self::Announce(read_envelope(label, from)?),
            kind::OFFER => Self::Offer(read_envelope(label, from)?, read_ticket(from)?),
            kind::ABORT => Self::Abort,
            kind::OUTCOME => Self::Outcome(OpId(from.try_get_u64_le()?), read_verdict(from)?),
            kind::ATTACH => Self::Attach(
                read_name(from)?,
                Narrowing::read(from).ok_or(Violation::UnknownFrame)?,
            ),
            kind::ATTACHED => Self::Attached(read_name(from)?, read_grant(from)?),
            kind::REVOKE => Self::Revoke(read_name(from)?),
            kind::DETACHED => Self::Detached(read_name(from)?),
            kind::PUT => Self::Put(
                OpId(from.try_get_u64_le()?),
                read_place(from)?,
                from.try_get_u64_le()?,
            ),
            kind::GET => Self::Get(
                OpId(from.try_get_u64_le()?),
                read_place(from)?,
                from.try_get_u64_le()?,
            ),
            kind::ATOMIC => Self::Atomic(
                OpId(from.try_get_u64_le()?),
                read_place(from)?,
                read_atomic(from)?,
            ),
            _ => return Err(Violation::UnknownFrame),
        })
    }
}

fn read_envelope(label: Label, from: &mut &[u8]) -> Result<Envelope, Violation> {
    let (id, len) = (OpId(from.try_get_u64_le()?), from.try_get_u64_le()?);
    let tag = Tag::from_bits(label.0);
    (len > 0)
        .then_some(Envelope { id, tag, len })
        .ok_or(Violation::UnknownFrame)
}

impl Name {
    fn words(self) -> [u64; 3] {
        [
            self.region.0,
            self.secret as u64,
            (self.secret >> 64) as u64,
        ]
    }
}

impl Place {
    /// The fields of an operation at the place, with the first of its operands.
    fn words(self, id: OpId, operand: u64) -> [u64; 6] {
        let [region, low, high] = self.name.words();
        [id.0, region, low, high, self.offset, operand]
    }
}

fn read_name(from: &mut &[u8]) -> Result<Name, Violation> {
    Ok(Name {
        region: RegionId(from.try_get_u64_le()?),
        secret: from.try_get_u128_le()?,
    })
}

fn read_place(from: &mut &[u8]) -> Result<Place, Violation> {
    Ok(Place {
        name: read_name(from)?,
        offset: from.try_get_u64_le()?,
    })
}

fn read_ticket(from: &mut &[u8]) -> Result<Ticket, Violation> {
    Ticket::new(from).ok_or(Violation::UnknownFrame)
}

fn read_verdict(from: &mut &[u8]) -> Result<Verdict, Violation> {
    let value = from.try_get_u64_le()?;
    Ok(match from.try_get_u8()? {
        0 => Verdict::Done(value),
        1 => Verdict::NoBuffer,
        2 => Verdict::TooSmall { capacity: value },
        3 => Verdict::TooLarge { limit: value },
        4 => Verdict::Closing,
        5 if value == 0 => Verdict::Denied(Denial::NotRegistered),
        5 => Verdict::Denied(Denial::Revoked),
        _ => return Err(Violation::UnknownFrame),
    })
}

fn read_atomic(from: &mut &[u8]) -> Result<Atomic, Violation> {
    match (
        from.try_get_u64_le()?,
        from.try_get_u64_le()?,
        from.try_get_u8()?,
    ) {
        (amount, _, 0) => Ok(Atomic::FetchAdd(amount)),
        (expected, new, 1) => Ok(Atomic::CompareSwap { expected, new }),
        _ => Err(Violation::UnknownFrame),
    }
}

fn read_grant(from: &mut &[u8]) -> Result<Result<Grant, Denial>, Violation> {
    let has_ticket = match from.try_get_u8()? {
        0 => return Ok(Err(Denial::NotRegistered)),
        1 => return Ok(Err(Denial::Revoked)),
        2 => false,
        3 => true,
        _ => return Err(Violation::UnknownFrame),
    };
    Ok(Ok(Grant {
        access: Access::from_bits(from.try_get_u8()?),
        atomics: match from.try_get_u8()? {
            0 => AtomicRoute::Frames,
            1 => AtomicRoute::Either,
            2 => AtomicRoute::TicketOnly,
            _ => AtomicRoute::Refused,
        },
        len: from.try_get_u64_le()?,
        ticket: has_ticket.then(|| read_ticket(from)).transpose()?,
    }))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_frame_survives_the_wire() {
        let (id, secret) = (OpId(1 << 40), u128::MAX / 7);
        let region = Name {
            region: RegionId(9),
            secret,
        };
        let envelope = Envelope {
            id,
            tag: Tag::reserved(7),
            len: 1 << 33,
        };
        let place = Place {
            name: region,
            offset: 24,
        };
        let ticket = Ticket::new(&[5; Ticket::MAX_LEN]);
        let grant = |atomics, ticket| {
            Ok(Grant {
                len: 77,
                access: Access::WRITE,
                atomics,
                ticket,
            })
        };
        let frames = [
            Frame::Hello(Round(70_000), 1 << 35),
            Frame::Deleting,
            Frame::Goodbye(Receipt {
                received: 1 << 34,
                is_final: true,
            }),
            Frame::Credit(1 << 33),
            Frame::Resend(id),
            Frame::Resume(id),
            Frame::Announce(envelope),
            Frame::Offer(envelope, ticket.unwrap()),
            Frame::Abort,
            Frame::Outcome(id, Verdict::Done(4)),
            Frame::Outcome(id, Verdict::NoBuffer),
            Frame::Outcome(id, Verdict::TooSmall { capacity: 3 }),
            Frame::Outcome(id, Verdict::TooLarge { limit: 2 }),
            Frame::Outcome(id, Verdict::Closing),
            Frame::Outcome(id, Verdict::Denied(Denial::NotRegistered)),
            Frame::Outcome(id, Verdict::Denied(Denial::Revoked)),
            Frame::Attach(region, Narrowing::default()),
            Frame::Attach(
                region,
                Narrowing::read(&[1; 17 * crate::error::MAX_NARROWINGS]).unwrap(),
            ),
            Frame::Attached(region, Err(Denial::NotRegistered)),
            Frame::Attached(region, Err(Denial::Revoked)),
            Frame::Attached(region, grant(AtomicRoute::Frames, None)),
            Frame::Attached(region, grant(AtomicRoute::Either, Ticket::new(&[]))),
            Frame::Attached(region, grant(AtomicRoute::TicketOnly, ticket)),
            Frame::Attached(region, grant(AtomicRoute::Refused, ticket)),
            Frame::Revoke(region),
            Frame::Detached(region),
            Frame::Put(id, place, 5),
            Frame::Get(id, place, 6),
            Frame::Atomic(id, place, Atomic::FetchAdd(1)),
            Frame::Atomic(
                id,
                place,
                Atomic::CompareSwap {
                    expected: 1,
                    new: 2,
                },
            ),
        ];
        for frame in frames {
            let buffer = &mut [0; MAX_FIELDS];
            let (label, fields) = frame.encode(buffer);
            assert_eq!(message_tag(label), None);
            assert_eq!(Frame::decode(label, fields).unwrap(), frame);
        }
    }

    #[test]
    fn another_version_is_named() {
        let error = Frame::decode(label(kind::HELLO), &[9, 0, 0, 0, 0]).unwrap_err();
        assert!(matches!(error, Violation::Version { theirs: 9, ours: 3 }));
    }
}
