//! The tickets in the key of a published region, one for each transport that gave one.
//!
//! ```text
//! (crc32 of the transport's name:u32 length:u8 ticket)*
//! ```

use bytes::Buf;

use crate::transport::Ticket;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Tickets {
    len: u8,
    bytes: [u8; Self::MAX_LEN],
}

impl Tickets {
    pub(super) const MAX_LEN: usize = 160;
    pub(crate) const NONE: Self = Self {
        len: 0,
        bytes: [0; Self::MAX_LEN],
    };

    pub(super) fn from_bytes(bytes: &[u8]) -> Option<Self> {
        let mut tickets = Self::NONE;
        tickets.extend(&[bytes]).then_some(tickets)
    }

    pub(super) fn as_bytes(&self) -> &[u8] {
        &self.bytes[..self.len.into()]
    }

    /// A ticket that finds no room is left out, and its transport's peers use frames.
    pub(crate) fn push(&mut self, transport: &str, ticket: &Ticket) {
        self.extend(&[&label(transport), &[ticket.len() as u8], ticket]);
    }

    pub(crate) fn find(&self, transport: &str) -> Option<Ticket> {
        let (mut from, wanted) = (self.as_bytes(), label(transport));
        loop {
            let (label, len) = (from.split_off(..wanted.len())?, from.try_get_u8().ok()?);
            let ticket = from.split_off(..len.into())?;
            if label == wanted {
                return Ticket::new(ticket);
            }
        }
    }

    /// Adds all the parts, or none.
    fn extend(&mut self, parts: &[&[u8]]) -> bool {
        let needed: usize = parts.iter().map(|part| part.len()).sum();
        let fits = needed <= Self::MAX_LEN - usize::from(self.len);
        for part in parts.iter().filter(|_| fits) {
            self.bytes[self.len.into()..][..part.len()].copy_from_slice(part);
            self.len += part.len() as u8;
        }
        fits
    }
}

fn label(transport: &str) -> [u8; 4] {
    crc32fast::hash(transport.as_bytes()).to_le_bytes()
}
