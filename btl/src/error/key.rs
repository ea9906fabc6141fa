//! Why a region key cannot be read or narrowed, and the limits that the messages quote.

/// The version of the format in which keys travel.
pub(crate) const KEY_VERSION: u8 = 2;
/// How often a key can be narrowed. It has room for this many steps.
pub(crate) const MAX_NARROWINGS: usize = 4;

/// Why bytes are not a [`RegionKey`](crate::RegionKey).
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[allow(missing_docs, reason = "each message says what its fields are")]
pub enum KeyError {
    #[error("not a region key: it does not start with \"BTK\"")]
    NotAKey,
    #[error(
        "the region key has format version {found} and this build reads version {KEY_VERSION}; \
         run the same btl release on every node"
    )]
    Version { found: u8 },
    #[error(
        "the region key has {len} bytes, which is not its own length; pass all of it, and no more"
    )]
    Length { len: usize },
    #[error("the region key was damaged on its way: its checksum does not match")]
    Checksum,
    #[error(
        "the region key has been narrowed {MAX_NARROWINGS} times, which is the limit; narrow an earlier one"
    )]
    TooNarrow,
}
