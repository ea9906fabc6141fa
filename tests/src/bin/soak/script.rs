//! The messages of a conversation. Both ends work them out from its seed, so none has a header.

use std::sync::LazyLock;

use btl::{Bytes, Tag};
use fastrand::Rng;

/// Tags from here on are not those of numbered messages.
const NUMBERED: u64 = 0xff00;
/// Carries the key of a new region.
pub(crate) const KEY: Tag = Tag::new(0xff00);
/// Ends a round, with the count of messages so far.
pub(crate) const COUNT: Tag = Tag::new(0xff01);
/// Says that the count was right.
pub(crate) const AGREED: Tag = Tag::new(0xff02);

const LONGEST: usize = 2 << 20;

static NOISE: LazyLock<Bytes> = LazyLock::new(|| {
    let mut noise = vec![0; LONGEST + (1 << 20)];
    Rng::with_seed(0).fill(&mut noise);
    noise.into()
});

/// Any `len` bytes of the noise, so that checking them is one comparison.
pub(crate) fn noise(rng: &mut Rng, len: usize) -> Bytes {
    let start = rng.usize(..=NOISE.len() - len);
    NOISE.slice(start..start + len)
}

pub(crate) fn message(seed: u64, number: u64, brief: bool) -> (Tag, Bytes) {
    let rng = &mut Rng::with_seed(Rng::with_seed(seed ^ number).u64(..));
    let len = match rng.u32(..1000) {
        0..850 => rng.usize(..=256),
        // Limits between protocols lie at and just below powers of two.
        850..950 => (1 << rng.u32(6..=16)) + 1 - rng.usize(..40),
        _ if brief => 0,
        950..997 => rng.usize(..128 << 10),
        _ => rng.usize(..=LONGEST),
    };
    (Tag::new((number % NUMBERED) as u16), noise(rng, len))
}
