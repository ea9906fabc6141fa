//! Copying bytes that another core has just written.

/// Above about this length glibc's `memcpy` changes from vector moves to `rep movsb`.
const PIECE: usize = 2 << 10;

/// `into.copy_from_slice(from)`, for bytes that may still be in another core's cache.
///
/// It copies in pieces, because on AMD's Zen 3 `rep movsb` fetches such bytes at under half the
/// speed of vector moves.
///
/// # Panics
///
/// If the two lengths differ.
#[inline]
pub fn copy_incoming(into: &mut [u8], from: &[u8]) {
    assert_eq!(into.len(), from.len());
    for (into, from) in into.chunks_mut(PIECE).zip(from.chunks(PIECE)) {
        into.copy_from_slice(from);
    }
}
