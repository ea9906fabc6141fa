//! How a peer is told where to copy from or to.

use btl::transport::Ticket;
use bytes::{Buf, TryGetError};

use super::mappings::Place;

const OFFER: u64 = 0;
const MAPPED_OFFER: u64 = 1;
const REGION: u64 = 2;

#[derive(Clone, Copy)]
pub(crate) enum Remote {
    Offer(Offered),
    Region(Reference),
}

#[derive(Clone, Copy)]
pub(crate) struct Offered {
    /// Where the message starts among all that the connection has offered.
    pub(super) position: u64,
    pub(super) address: u64,
    /// `Some` if the message is in a buffer that the receiver has been shown.
    pub(crate) place: Option<Place>,
}

/// Where the owner of a published region keeps its record of it, and the token in that.
#[derive(Clone, Copy)]
pub(crate) struct Reference {
    pub(super) record: u64,
    pub(super) token: u64,
}

impl Remote {
    pub(crate) fn to_ticket(self) -> Option<Ticket> {
        let ticket = |words: &[[u8; 8]]| Ticket::new(words.as_flattened());
        match self {
            Self::Offer(Offered {
                position,
                address,
                place: None,
            }) => ticket(&[OFFER, address, position].map(u64::to_le_bytes)),
            Self::Offer(Offered {
                position,
                address,
                place: Some(at),
            }) => ticket(
                &[MAPPED_OFFER, address, position, at.buffer, at.offset].map(u64::to_le_bytes),
            ),
            Self::Region(it) => ticket(&[REGION, it.record, it.token].map(u64::to_le_bytes)),
        }
    }

    pub(crate) fn from_ticket(ticket: &Ticket) -> Result<Self, TryGetError> {
        let mut from = &ticket[..];
        let (kind, address, third) = (
            from.try_get_u64_le()?,
            from.try_get_u64_le()?,
            from.try_get_u64_le()?,
        );
        let place = match kind {
            OFFER => None,
            MAPPED_OFFER => Some(Place {
                buffer: from.try_get_u64_le()?,
                offset: from.try_get_u64_le()?,
            }),
            _ => {
                return Ok(Self::Region(Reference {
                    record: address,
                    token: third,
                }));
            }
        };
        Ok(Self::Offer(Offered {
            position: third,
            address,
            place,
        }))
    }
}
