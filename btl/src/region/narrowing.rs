//! How a key was narrowed, and the secret that proves it.
//!
//! Each step replaces the secret by an HMAC of the step under the secret before. So whoever holds
//! a key can narrow it, nobody can undo that, and the owner can check it with no record of its own.

use bytes::{Buf, BufMut};
use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;

use super::Span;
use crate::error::MAX_NARROWINGS;
use crate::{Access, Result};

/// One narrowing: a part of what the key before it covered, and the rights that are left.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub(crate) struct Step {
    pub(crate) offset: u64,
    pub(crate) len: u64,
    pub(crate) access: Access,
}

/// The steps from a region's own key to a narrowed one. There are none for that key itself.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
pub(crate) struct Narrowing([Option<Step>; MAX_NARROWINGS]);

impl Step {
    /// Whether it asks for no more than `len` bytes and `access`.
    pub(super) fn check(self, len: u64, access: Access) -> Result<()> {
        let span = Span {
            offset: self.offset,
            len: self.len,
            needs: self.access,
        };
        span.check(len, access)
    }

    pub(super) fn secret_from(self, secret: u128) -> u128 {
        let mac = Hmac::<Sha256>::new_from_slice(&secret.to_le_bytes());
        let mut fields = Vec::new();
        self.write(&mut fields);
        let mac = mac
            .expect("HMAC takes a key of any length")
            .chain_update(fields);
        let tag = mac.finalize().into_bytes();
        u128::from_le_bytes(std::array::from_fn(|at| tag[at]))
    }

    fn write(self, out: &mut impl BufMut) {
        out.put_u64_le(self.offset);
        out.put_u64_le(self.len);
        out.put_u8(self.access.to_bits());
    }
}

impl Narrowing {
    pub(crate) fn is_empty(&self) -> bool {
        self.0[0].is_none()
    }

    /// `None` if it has all the steps that it can hold.
    pub(crate) fn then(mut self, step: Step) -> Option<Self> {
        *self.0.iter_mut().find(|it| it.is_none())? = Some(step);
        Some(self)
    }

    /// What the steps leave of a region of `len` bytes, as one step, and the secret of the key to
    /// that. `None` if one of them widens.
    pub(crate) fn apply(&self, len: u64, access: Access, secret: u128) -> Option<(Step, u128)> {
        let whole = Step {
            offset: 0,
            len,
            access,
        };
        let mut steps = self.0.iter().flatten();
        steps.try_fold((whole, secret), |(so_far, secret), &step| {
            step.check(so_far.len, so_far.access).ok()?;
            let offset = so_far.offset + step.offset;
            Some((Step { offset, ..step }, step.secret_from(secret)))
        })
    }

    pub(crate) fn write(&self, out: &mut impl BufMut) {
        self.0.iter().flatten().for_each(|step| step.write(out));
    }

    /// Reads all of `bytes`.
    pub(crate) fn read(bytes: &[u8]) -> Option<Self> {
        let (mut from, mut narrowing) = (bytes, Self::default());
        while !from.is_empty() {
            narrowing = narrowing.then(Step {
                offset: from.try_get_u64_le().ok()?,
                len: from.try_get_u64_le().ok()?,
                access: Access::from_bits(from.try_get_u8().ok()?),
            })?;
        }
        Some(narrowing)
    }
}
