//! Little-endian fields, for addresses, handshakes and tickets.
//!
//! Write with [`bytes::BufMut`]'s `put_*_le` methods and read with [`Reader`], which never panics.

/// A field reaches past the end of the bytes that should hold it.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[error("truncated: a field needs {needed} bytes and {left} are left")]
#[non_exhaustive]
pub struct Truncated {
    /// The length of the field.
    pub needed: usize,
    /// The bytes that were left to read.
    pub left: usize,
}

/// Reads fields from the front of a byte string. Each method fails if too few bytes are left.
#[derive(Clone, Debug)]
pub struct Reader<'a>(&'a [u8]);

impl<'a> Reader<'a> {
    /// Starts at the first byte.
    #[inline]
    pub fn new(bytes: &'a [u8]) -> Self {
        Self(bytes)
    }

    /// The next `len` bytes.
    #[inline]
    pub fn bytes(&mut self, len: usize) -> Result<&'a [u8], Truncated> {
        let (field, rest) = self.0.split_at_checked(len).ok_or(Truncated {
            needed: len,
            left: self.0.len(),
        })?;
        self.0 = rest;
        Ok(field)
    }

    /// The next `N` bytes.
    #[inline]
    pub fn array<const N: usize>(&mut self) -> Result<[u8; N], Truncated> {
        let mut field = [0; N];
        field.copy_from_slice(self.bytes(N)?);
        Ok(field)
    }

    /// The next byte.
    #[inline]
    pub fn u8(&mut self) -> Result<u8, Truncated> {
        self.array().map(u8::from_le_bytes)
    }

    /// The next two bytes as a number.
    #[inline]
    pub fn u16(&mut self) -> Result<u16, Truncated> {
        self.array().map(u16::from_le_bytes)
    }

    /// The next four bytes as a number.
    #[inline]
    pub fn u32(&mut self) -> Result<u32, Truncated> {
        self.array().map(u32::from_le_bytes)
    }

    /// The next eight bytes as a number.
    #[inline]
    pub fn u64(&mut self) -> Result<u64, Truncated> {
        self.array().map(u64::from_le_bytes)
    }

    /// Everything not yet read.
    #[inline]
    pub fn rest(&self) -> &'a [u8] {
        self.0
    }
}
