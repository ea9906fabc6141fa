//! A server's side of one client's benchmarks: messages go in, and answers come out.

use btl::{Buffer, Region, Tag};

use super::WINDOW;
use super::inbox::{DATA, DONE, PLAN, READY, SIGNAL};
use super::one_sided::Slots;
use super::payload::{Contents, Spares};
use super::plan::Plan;
use crate::cli::Op;
use crate::failure::{Failure, Result};

/// Longer payloads are handed over, and shorter ones copied.
const COPY_UP_TO: usize = 16 << 10;

pub(super) enum Answer<'a> {
    Nothing,
    Copied(Tag, &'a [u8]),
    /// A long payload.
    Owned(Buffer),
}

/// Sends the payloads of a plan, and checks those that come.
pub(super) struct Payloads {
    plan: Plan,
    buffer: Buffer,
    sent: u64,
    pub(super) received: u64,
}

impl Payloads {
    pub(super) fn new(plan: Plan) -> Self {
        Self {
            plan,
            buffer: Buffer::default(),
            sent: 0,
            received: 0,
        }
    }

    #[inline]
    pub(super) fn next(&mut self) -> Result<Answer<'_>> {
        let Plan { size, contents, .. } = self.plan;
        if self.buffer.len() != size {
            self.buffer = Spares::new(size, self.plan.buffers, 1).make()?;
        }
        if contents != Contents::Ignored {
            contents.produce(&mut self.buffer, 0, self.sent);
            self.sent += 1;
        }
        Ok(match size {
            ..=COPY_UP_TO => Answer::Copied(DATA, &self.buffer),
            _ => Answer::Owned(self.buffer.share()),
        })
    }

    #[inline]
    pub(super) fn take(&mut self, data: &[u8]) -> Result<()> {
        if data.len() != self.plan.size {
            return Err(Failure::Unexpected(format!(
                "a message of {} bytes",
                data.len()
            )));
        } else if self.plan.contents != Contents::Ignored {
            self.plan.contents.consume(data, 0, self.received)?;
        }
        self.received += 1;
        Ok(())
    }
}

#[derive(Default)]
pub(super) struct Session {
    payloads: Option<Payloads>,
    slots: Option<Slots>,
}

impl Session {
    pub(super) fn size(&self) -> Option<usize> {
        Some(self.payloads.as_ref()?.plan.size)
    }

    /// Follows a `PLAN`, and gives the note for the `READY` that answers it.
    pub(super) fn prepare(
        &mut self,
        allocate: impl FnOnce(usize) -> btl::Result<Region>,
    ) -> Result<Vec<u8>> {
        let plan = self.payloads.as_ref().map(|it| it.plan);
        let Some(plan) = plan.filter(|it| matches!(it.stream, Some(Op::Put | Op::Get))) else {
            return Ok(Vec::new());
        };
        let slots = Slots::new(plan.size, plan.contents, allocate)?;
        Ok(self.slots.insert(slots).key())
    }

    #[inline]
    pub(super) fn hear(&mut self, tag: Tag, data: &[u8]) -> Result<Answer<'_>> {
        let unexpected = || Failure::Unexpected(format!("a message with {tag}"));
        if tag == PLAN || tag == DONE {
            *self = Self::default();
        }
        if tag == PLAN {
            self.payloads = Some(Payloads::new(
                Plan::from_bytes(data).ok_or_else(unexpected)?,
            ));
            return Ok(Answer::Nothing);
        }
        match (tag, &mut self.payloads, &mut self.slots) {
            (DONE, ..) => Ok(Answer::Copied(READY, &[])),
            (DATA, Some(payloads), None) => {
                payloads.take(data)?;
                match (payloads.plan.stream, payloads.received % WINDOW as u64) {
                    (None, _) => payloads.next(),
                    (_, 0) => Ok(Answer::Copied(SIGNAL, &[])),
                    _ => Ok(Answer::Nothing),
                }
            }
            (SIGNAL, Some(Payloads { plan, .. }), Some(slots)) => {
                slots.turn_over(plan.stream == Some(Op::Get), (0, 0))?;
                Ok(Answer::Copied(SIGNAL, &[]))
            }
            _ => Err(unexpected()),
        }
    }
}
