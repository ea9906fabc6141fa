//! A node's address: who it is, and how each of its transports is reached.
//!
//! ```text
//! "BTL" version:u8 length:u16 identity count:u8 (name-length:u8 name length:u16 bytes)* crc32:u32
//! ```

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;

use bytes::{Buf, BufMut};

use crate::identity::{Identity, NodeId, Secret};

const MAGIC: &[u8; 3] = b"BTL";
const VERSION: u8 = 1;
const HEADER_LEN: usize = 6;
const CHECKSUM_LEN: usize = 4;

/// What other nodes need in order to reach a node.
///
/// Pass it around as bytes ([`Address::as_bytes`]), as hexadecimal text (`Display` and `FromStr`)
/// or, with the `serde` feature, inside your own messages. It contains the secret that admits
/// connections, so give it only to the members of the job. Cloning is cheap.
#[derive(Clone)]
pub struct Address(Arc<Parsed>);

struct Parsed {
    bytes: Box<[u8]>,
    identity: Identity,
    /// Where the transports' entries start in `bytes`.
    entries: usize,
}

/// Why bytes or text are not an [`Address`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum AddressError {
    #[error("not a btl address: it does not start with \"BTL\"")]
    NotAnAddress,
    #[error(
        "the address has format version {found} and this build reads version {VERSION}; \
         run the same btl release on every node"
    )]
    Version { found: u8 },
    #[error("the address is truncated: it has {len} of {expected} bytes")]
    Truncated { len: usize, expected: usize },
    #[error("the address has {len} bytes, but ends after {expected}")]
    TrailingBytes { len: usize, expected: usize },
    #[error("the address has {len} bytes and the limit is {}", Address::MAX_LEN)]
    TooLong { len: usize },
    #[error("the address was damaged on its way: its checksum does not match")]
    Checksum,
    #[error("the address is malformed: one of its fields is impossible or reaches past its end")]
    Malformed,
    #[error("the address is not hexadecimal text: see byte {position}")]
    NotHexadecimal { position: usize },
}

impl Address {
    /// The most bytes an address can have.
    pub const MAX_LEN: usize = 4096;

    pub(crate) fn new(
        identity: &Identity,
        entries: &[(&str, Vec<u8>)],
    ) -> Result<Self, AddressError> {
        let mut bytes = vec![0; HEADER_LEN];
        identity.write(&mut bytes);
        bytes.put_u8(entries.len() as u8);
        for (name, entry) in entries {
            bytes.put_u8(name.len() as u8);
            bytes.put_slice(name.as_bytes());
            bytes.put_u16_le(entry.len() as u16);
            bytes.put_slice(entry);
        }
        let len = bytes.len() + CHECKSUM_LEN;
        let mut header = &mut bytes[..HEADER_LEN];
        header.put_slice(MAGIC);
        header.put_u8(VERSION);
        header.put_u16_le(len as u16);
        bytes.put_u32_le(crc32fast::hash(&bytes));
        Self::from_bytes(&bytes)
    }

    /// The address as bytes, the same on every platform.
    pub fn as_bytes(&self) -> &[u8] {
        &self.0.bytes
    }

    /// The inverse of [`Address::as_bytes`].
    pub fn from_bytes(bytes: &[u8]) -> Result<Self, AddressError> {
        let address = Self::in_any_role(bytes)?;
        let is_member = address.identity().node().is_member();
        is_member.then_some(address).ok_or(AddressError::Malformed)
    }

    /// Also reads the addresses under which a service and its client know each other.
    pub(crate) fn in_any_role(bytes: &[u8]) -> Result<Self, AddressError> {
        let len = bytes.len();
        if len > Self::MAX_LEN {
            return Err(AddressError::TooLong { len });
        }
        if !MAGIC.starts_with(&bytes[..len.min(MAGIC.len())]) {
            return Err(AddressError::NotAnAddress);
        }
        let &[_, _, _, version, low, high, ..] = bytes else {
            let expected = HEADER_LEN;
            return Err(AddressError::Truncated { len, expected });
        };
        if version != VERSION {
            return Err(AddressError::Version { found: version });
        }
        let expected = usize::from(u16::from_le_bytes([low, high])).max(HEADER_LEN + CHECKSUM_LEN);
        if len < expected {
            return Err(AddressError::Truncated { len, expected });
        } else if len > expected {
            return Err(AddressError::TrailingBytes { len, expected });
        }
        let (body, checksum) = bytes.split_at(len - CHECKSUM_LEN);
        if crc32fast::hash(body).to_le_bytes() != checksum {
            return Err(AddressError::Checksum);
        }

        let mut reader = &body[HEADER_LEN..];
        let identity = Identity::read(&mut reader).map_err(|_| AddressError::Malformed)?;
        let entries = body.len() - reader.len();
        for _ in 0..reader.try_get_u8().map_err(|_| AddressError::Malformed)? {
            read_entry(&mut reader).ok_or(AddressError::Malformed)?;
        }
        Ok(Self(Arc::new(Parsed {
            bytes: bytes.into(),
            identity,
            entries,
        })))
    }

    pub(crate) fn identity(&self) -> &Identity {
        &self.0.identity
    }

    /// The same address under another id and secret.
    pub(crate) fn with_identity(&self, node: NodeId, secret: Secret) -> Self {
        let mut bytes = self.as_bytes()[..self.0.bytes.len() - CHECKSUM_LEN].to_vec();
        let mut identity = &mut bytes[HEADER_LEN..];
        identity.put_slice(&node.to_bytes());
        identity.put_slice(&secret.to_bytes());
        bytes.put_u32_le(crc32fast::hash(&bytes));
        Self::in_any_role(&bytes).expect("any id and secret are valid")
    }

    /// Hides the secret from whoever lacks `mask`, or reveals it again.
    pub(crate) fn masked(&self, mask: [u8; 16]) -> Self {
        let identity = self.identity();
        self.with_identity(identity.node(), identity.secret().masked(mask))
    }

    /// What the node's transport of this name published, if the node has that transport.
    pub(crate) fn entry(&self, transport: &str) -> Option<&[u8]> {
        let mut reader = &self.0.bytes[self.0.entries..];
        (0..reader.try_get_u8().ok()?)
            .map_while(|_| read_entry(&mut reader))
            .find_map(|(name, entry)| (name == transport.as_bytes()).then_some(entry))
    }
}

fn read_entry<'a>(reader: &mut &'a [u8]) -> Option<(&'a [u8], &'a [u8])> {
    let len = reader.try_get_u8().ok()?;
    let name = reader.split_off(..len.into())?;
    let len = reader.try_get_u16_le().ok()?;
    Some((name, reader.split_off(..len.into())?))
}

impl PartialEq for Address {
    fn eq(&self, other: &Self) -> bool {
        self.as_bytes() == other.as_bytes()
    }
}

impl Eq for Address {}

impl std::hash::Hash for Address {
    fn hash<H: std::hash::Hasher>(&self, state: &mut H) {
        self.as_bytes().hash(state);
    }
}

/// Names the node and leaves its secret out.
impl fmt::Debug for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Address of {}", self.identity())
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&hex::encode(self.as_bytes()))
    }
}

impl FromStr for Address {
    type Err = AddressError;

    fn from_str(text: &str) -> Result<Self, AddressError> {
        let text = text.trim().as_bytes();
        if text.len() > 2 * Self::MAX_LEN {
            let len = text.len().div_ceil(2);
            return Err(AddressError::TooLong { len });
        }
        let bytes = hex::decode(text).map_err(|_| {
            let position = text.iter().take_while(|it| it.is_ascii_hexdigit()).count();
            AddressError::NotHexadecimal { position }
        });
        Self::from_bytes(&bytes?)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn sample() -> Address {
        let entries = [("sm", vec![]), ("tcp", vec![1, 2, 3])];
        Address::new(&Identity::for_tests(1), &entries).unwrap()
    }

    #[test]
    fn survives_bytes_and_text() {
        let address = sample();
        let copy: Address = format!(" {address}\n").parse().unwrap();
        assert_eq!(copy, Address::from_bytes(address.as_bytes()).unwrap());
        assert_eq!(copy.entry("sm"), Some(&[][..]));
        assert_eq!(copy.entry("tcp"), Some(&[1, 2, 3][..]));
        assert_eq!(copy.entry("openib"), None);
        assert_eq!(copy.identity().node(), Identity::for_tests(1).node());
    }

    #[test]
    fn every_prefix_is_truncated() {
        let address = sample();
        for len in 0..address.as_bytes().len() {
            let error = Address::from_bytes(&address.as_bytes()[..len]).unwrap_err();
            assert!(matches!(error, AddressError::Truncated { .. }), "{error}");
        }
    }

    #[test]
    fn every_flipped_bit_is_noticed() {
        let address = sample();
        for bit in 0..address.as_bytes().len() * 8 {
            let mut bytes = address.as_bytes().to_vec();
            bytes[bit / 8] ^= 1 << (bit % 8);
            assert!(Address::from_bytes(&bytes).is_err(), "bit {bit}");
        }
    }

    #[test]
    fn an_id_that_only_a_service_gives_out_is_refused() {
        let own = sample().identity().node();
        let client = own.as_new_client([7; 8]);
        for id in [client, own.as_known_to(client)] {
            let forged = sample().with_identity(id, Secret::NONE);
            let read = Address::from_bytes(forged.as_bytes());
            assert_eq!(read, Err(AddressError::Malformed));
        }
    }

    #[test]
    fn each_fault_has_its_own_error() {
        let good = sample().as_bytes().to_vec();
        let error = |bytes: &[u8]| Address::from_bytes(bytes).unwrap_err();
        assert_eq!(error(b"10.0.0.1:80"), AddressError::NotAnAddress);
        assert_eq!(error(&[0; 4097]), AddressError::TooLong { len: 4097 });
        let newer = [b"BTL\x02", &good[4..]].concat();
        assert_eq!(error(&newer), AddressError::Version { found: 2 });
        let longer = [&good[..], b"\n"].concat();
        assert!(matches!(error(&longer), AddressError::TrailingBytes { .. }));
        let position = 3;
        assert_eq!(
            "425x".parse::<Address>(),
            Err(AddressError::NotHexadecimal { position })
        );
    }
}
