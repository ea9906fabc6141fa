//! One end of a stream, as both kinds of stream hold it.

use std::io;
use std::net::Shutdown;
use std::task::Poll;

use super::handle::Owner;
use super::panics::PanicWatch;
use super::pipe::PipeId;
use super::state::{Core, Mail, State, Wait};
use super::waiters::Interest;
use crate::{Peer, Result};

/// Dropping it shuts down both directions.
pub(super) struct End {
    owner: Owner,
    pub(super) id: PipeId,
    panic_watch: Option<PanicWatch>,
}

impl End {
    pub(super) fn open(owner: &Owner, peer: Peer, channel: u16) -> Result<Self> {
        owner.core()?.with(|State { engine, mail }| {
            Ok(Self {
                id: mail.pipes.open(engine.node()?, peer, channel)?,
                panic_watch: engine.panic_watch.as_ref().map(PanicWatch::renewed),
                owner: owner.clone(),
            })
        })
    }

    /// It fails in a forked child.
    pub(super) fn core(&self) -> Result<&Core> {
        self.owner.core()
    }

    pub(super) fn readable(&self) -> Result<Wait> {
        Ok(Wait::new(self.core()?, Interest::Readable(self.id)))
    }

    pub(super) fn writable(&self) -> Result<Wait> {
        Ok(Wait::new(self.core()?, Interest::Room(self.id.peer)))
    }

    pub(super) fn read(
        &self,
        state: &mut State,
        room: usize,
        sink: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let outcome = state.mail.pipes.read(self.id, room, sink);
        if outcome.is_ready() && state.mail.pipes.has_news() {
            state.engine.disturb();
        }
        outcome
    }

    pub(super) fn write(&self, state: &mut State, data: &[u8]) -> Poll<io::Result<usize>> {
        state.mail.pipes.write(state.engine.node()?, self.id, data)
    }

    pub(super) fn shut_down(&self, how: Shutdown) -> io::Result<()> {
        Ok(self.change(|mail| mail.pipes.shut_down(self.id, how, &mut mail.waiters))?)
    }

    pub(super) fn reset(&self) {
        let _ = self.change(|mail| mail.pipes.reset(self.id, &mut mail.waiters));
    }

    /// Changes this end, and has the driver tell the peer. It fails in a forked child.
    fn change(&self, change: impl FnOnce(&mut Mail)) -> Result<()> {
        self.core()?.with(|State { engine, mail }| {
            change(mail);
            engine.disturb();
        });
        Ok(())
    }

    /// Call it when any owner of the stream is dropped. What a panic cuts short must not look
    /// whole.
    pub(super) fn reset_if_panicking(&self) {
        let has_fired = || self.panic_watch.as_ref().is_some_and(PanicWatch::has_fired);
        if self.core().is_ok() && (std::thread::panicking() || has_fired()) {
            self.owner.note_panic();
            self.reset();
        }
    }
}

impl Drop for End {
    fn drop(&mut self) {
        self.reset_if_panicking();
        let _ = self.change(|mail| mail.pipes.release(self.id));
    }
}
