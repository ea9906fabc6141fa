//! The key with which peers name a region.
//!
//! ```text
//! "BTK" version:u8 node:16 region:u64 secret:u128 length:u64 access:u8 kind:u8 count:u8 rest crc32:u32
//! ```
//!
//! `rest` has `count` bytes: the steps of a narrowed key, or a published region's tickets.

use std::fmt;
use std::ops::Range;

use bytes::{Buf, BufMut};

use super::narrowing::Step;
use super::{Narrowing, Tickets};
use crate::error::{KEY_VERSION, KeyError};
use crate::transport::{NodeId, RegionId};
use crate::{Access, Result};

const MAGIC: &[u8; 3] = b"BTK";

/// Lets whoever has it reach a [`Region`](super::Region), over any transport.
///
/// Send it to peers as [`RegionKey::to_bytes`] or, with the `serde` feature, inside your own
/// messages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RegionKey {
    pub(crate) owner: NodeId,
    pub(crate) region: RegionId,
    pub(crate) secret: u128,
    pub(crate) len: u64,
    pub(crate) access: Access,
    pub(crate) approach: Approach,
}

/// How a key's holder begins to use the region.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) enum Approach {
    /// It attaches, and the owner answers with the terms.
    Attach(Narrowing),
    /// It starts at once, with its transport's ticket or else in frames.
    Published(Tickets),
}

/// A key, as the owner of its region and its holder name it to each other.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
// A `u128` would align, and so pad, every operation to 16 bytes.
#[repr(Rust, packed(8))]
pub(crate) struct Name {
    pub(crate) region: RegionId,
    pub(crate) secret: u128,
}

#[allow(
    clippy::len_without_is_empty,
    reason = "it is the region that has the length"
)]
impl RegionKey {
    /// No key takes more bytes than this.
    pub const MAX_LEN: usize = 256;
    /// The bytes before `rest`.
    const HEAD: usize = 55;

    /// The length in bytes of what it covers.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// What the key allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// A key to only these bytes, with only these rights. Its offsets count from `range.start`.
    ///
    /// The region's owner or its device holds the key's users to it, and they cannot work out the
    /// wider key. Any holder can narrow a key, up to four times in a row. Revoking the region ends
    /// them all.
    ///
    /// # Errors
    ///
    /// [`Error::OutsideRegion`](crate::Error::OutsideRegion) or
    /// [`Error::AccessDenied`](crate::Error::AccessDenied) if it would widen this key, and
    /// [`Error::Misaligned`](crate::Error::Misaligned) if it allows atomics and does not start at a
    /// multiple of 8.
    pub fn narrow(&self, range: Range<u64>, access: Access) -> Result<Self> {
        let step = Step {
            offset: range.start,
            len: range.end.saturating_sub(range.start),
            access,
        };
        step.check(self.len, self.access)?;
        let so_far = match self.approach {
            Approach::Attach(narrowing) => narrowing,
            // A narrowed key must attach, since the tickets would open the whole region.
            Approach::Published(_) => Narrowing::default(),
        };
        Ok(Self {
            secret: step.secret_from(self.secret),
            len: step.len,
            access,
            approach: Approach::Attach(so_far.then(step).ok_or(KeyError::TooNarrow)?),
            ..*self
        })
    }

    pub(crate) fn name(&self) -> Name {
        let (region, secret) = (self.region, self.secret);
        Name { region, secret }
    }

    /// The key as bytes, the same on every platform.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::MAX_LEN);
        bytes.put_slice(MAGIC);
        bytes.put_u8(KEY_VERSION);
        bytes.put_slice(&self.owner.to_bytes());
        bytes.put_u64_le(self.region.0);
        bytes.put_u128_le(self.secret);
        bytes.put_u64_le(self.len);
        bytes.put_u8(self.access.to_bits());
        bytes.put_slice(&[matches!(self.approach, Approach::Published(_)).into(), 0]);
        match &self.approach {
            Approach::Attach(narrowing) => narrowing.write(&mut bytes),
            Approach::Published(tickets) => bytes.put_slice(tickets.as_bytes()),
        }
        bytes[Self::HEAD - 1] = (bytes.len() - Self::HEAD) as u8;
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// The inverse of [`RegionKey::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        let wrong_length = KeyError::Length { len: bytes.len() };
        let len = (bytes.get(Self::HEAD - 1)).map(|&count| Self::HEAD + usize::from(count) + 4);
        match bytes.strip_prefix(MAGIC) {
            None if MAGIC.starts_with(bytes) => return Err(wrong_length),
            None => return Err(KeyError::NotAKey),
            Some([KEY_VERSION, ..]) if len == Some(bytes.len()) => {}
            Some([] | [KEY_VERSION, ..]) => return Err(wrong_length),
            Some(&[found, ..]) => return Err(KeyError::Version { found }),
        }
        let (body, checksum) = bytes.split_at(bytes.len() - 4);
        if crc32fast::hash(body).to_le_bytes() != checksum {
            return Err(KeyError::Checksum);
        }
        Self::read(&body[MAGIC.len() + 1..]).ok_or(wrong_length)
    }

    fn read(mut fields: &[u8]) -> Option<Self> {
        Some(Self {
            owner: NodeId::from_bytes(fields.try_get_u128_le().ok()?.to_le_bytes()),
            region: RegionId(fields.try_get_u64_le().ok()?),
            secret: fields.try_get_u128_le().ok()?,
            len: fields.try_get_u64_le().ok()?,
            access: Access::from_bits(fields.try_get_u8().ok()?),
            approach: match fields.try_get_u16_le().ok()?.to_le_bytes() {
                [0, _] => Approach::Attach(Narrowing::read(fields)?),
                [_, _] => Approach::Published(Tickets::from_bytes(fields)?),
            },
        })
    }
}

/// Leaves the key's secret out.
impl fmt::Debug for RegionKey {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            owner, len, access, ..
        } = self;
        write!(f, "RegionKey({len} bytes of node {owner}, {access} access)")
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const KEY: RegionKey = RegionKey {
        owner: NodeId::from_bytes([7; 16]),
        region: RegionId(3),
        secret: u128::MAX - 1,
        len: 1 << 33,
        access: Access::READ,
        approach: Approach::Published(Tickets::NONE),
    };

    #[test]
    fn survives_bytes() {
        assert_eq!(RegionKey::from_bytes(&KEY.to_bytes()), Ok(KEY));
    }

    #[test]
    fn the_longest_keys_survive_bytes_and_fit_the_limit() {
        let tickets = Tickets::from_bytes(&[9; Tickets::MAX_LEN]).unwrap();
        let approach = Approach::Published(tickets);
        let narrow = |key: RegionKey, _| key.narrow(1..key.len(), Access::READ).unwrap();
        let narrowest = (0..crate::error::MAX_NARROWINGS).fold(KEY, narrow);
        for key in [RegionKey { approach, ..KEY }, narrowest] {
            assert!(key.to_bytes().len() <= RegionKey::MAX_LEN);
            assert_eq!(RegionKey::from_bytes(&key.to_bytes()), Ok(key));
        }
        let error = narrowest.narrow(0..1, Access::READ).unwrap_err();
        assert!(matches!(error, crate::Error::Key(KeyError::TooNarrow)));
    }

    #[test]
    fn each_fault_has_its_own_error() {
        let good = KEY.to_bytes();
        for len in 0..good.len() {
            assert_eq!(
                RegionKey::from_bytes(&good[..len]),
                Err(KeyError::Length { len })
            );
        }
        for at in 0..good.len() {
            let mut bytes = good.clone();
            bytes[at] ^= 2;
            let expected = match at {
                0..3 => KeyError::NotAKey,
                3 => KeyError::Version { found: 0 },
                54 => KeyError::Length { len: good.len() },
                _ => KeyError::Checksum,
            };
            assert_eq!(RegionKey::from_bytes(&bytes), Err(expected));
        }
    }
}
