//! The key with which peers name a region.
//!
//! ```text
//! "BTK" version:u8 node:16 region:u64 secret:u64 length:u64 access:u8 crc32:u32
//! ```

use std::fmt;

use bytes::BufMut;

use super::Access;
use crate::transport::wire::{Reader, Truncated};
use crate::transport::{NodeId, RegionId};

const MAGIC: &[u8; 3] = b"BTK";
const VERSION: u8 = 1;

/// Lets whoever has it reach a [`Region`](super::Region), over any transport.
///
/// Send it to peers as [`RegionKey::to_bytes`] or, with the `serde` feature, inside your own
/// messages.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
pub struct RegionKey {
    pub(crate) owner: NodeId,
    pub(crate) region: RegionId,
    pub(crate) secret: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
}

/// Why bytes are not a [`RegionKey`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum KeyError {
    #[error("not a region key: it does not start with \"BTK\"")]
    NotAKey,
    #[error(
        "the region key has format version {found} and this build reads version {VERSION}; \
         run the same btl release on every node"
    )]
    Version { found: u8 },
    #[error(
        "the region key has {len} bytes and should have {}",
        RegionKey::ENCODED_LEN
    )]
    Length { len: usize },
    #[error("the region key was damaged on its way: its checksum does not match")]
    Checksum,
}

#[allow(
    clippy::len_without_is_empty,
    reason = "it is the region that has the length"
)]
impl RegionKey {
    const ENCODED_LEN: usize = 49;

    /// The length of the region in bytes.
    pub fn len(&self) -> u64 {
        self.len
    }

    /// What the key allows.
    pub fn access(&self) -> Access {
        self.access
    }

    /// The key as bytes, the same on every platform.
    pub fn to_bytes(&self) -> Vec<u8> {
        let mut bytes = Vec::with_capacity(Self::ENCODED_LEN);
        bytes.put_slice(MAGIC);
        bytes.put_u8(VERSION);
        bytes.put_slice(&self.owner.to_bytes());
        bytes.put_u64_le(self.region.0);
        bytes.put_u64_le(self.secret);
        bytes.put_u64_le(self.len);
        bytes.put_u8(self.access.to_bits());
        bytes.put_u32_le(crc32fast::hash(&bytes));
        bytes
    }

    /// The inverse of [`RegionKey::to_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, KeyError> {
        let wrong_length = KeyError::Length { len: bytes.len() };
        let fields = match bytes.strip_prefix(MAGIC) {
            None if MAGIC.starts_with(bytes) => return Err(wrong_length),
            None => return Err(KeyError::NotAKey),
            Some([VERSION, fields @ ..]) if bytes.len() == Self::ENCODED_LEN => fields,
            Some([] | [VERSION, ..]) => return Err(wrong_length),
            Some(&[found, ..]) => return Err(KeyError::Version { found }),
        };
        let (body, checksum) = bytes.split_at(Self::ENCODED_LEN - 4);
        if crc32fast::hash(body).to_le_bytes() != checksum {
            return Err(KeyError::Checksum);
        }
        Self::read(Reader::new(fields)).map_err(|_| wrong_length)
    }

    fn read(mut fields: Reader<'_>) -> Result<Self, Truncated> {
        Ok(Self {
            owner: NodeId::from_bytes(fields.array()?),
            region: RegionId(fields.u64()?),
            secret: fields.u64()?,
            len: fields.u64()?,
            access: Access::from_bits(fields.u8()?),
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
        secret: u64::MAX - 1,
        len: 1 << 33,
        access: Access::READ,
    };

    #[test]
    fn survives_bytes() {
        assert_eq!(RegionKey::from_bytes(&KEY.to_bytes()), Ok(KEY));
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
                3 => KeyError::Version { found: 3 },
                _ => KeyError::Checksum,
            };
            assert_eq!(RegionKey::from_bytes(&bytes), Err(expected));
        }
    }
}
