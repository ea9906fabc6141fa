//! One end of a stream, as both kinds of stream hold it.

use std::io::{self, IoSlice};
use std::net::Shutdown;
use std::task::Poll;

use super::handle::Owner;
use super::node_state::NodeState;
use super::panics::PanicWatch;
use super::pipe::{PipeId, Reader};
use super::state::{Core, State};
use super::unread::Chunk;
use super::waiters::WaitFor;
use crate::{Peer, Result};

/// Dropping it shuts down both directions.
pub(super) struct End {
    owner: Owner,
    pub(super) id: PipeId,
    panic_watch: Option<PanicWatch>,
}

/// The bytes that `fill_buf` has lent. They stay in the stream until they are consumed.
#[derive(Clone, Default)]
pub(super) struct Lent(pub(super) Option<(Chunk, usize)>);

impl Lent {
    pub(super) fn bytes(&self) -> &[u8] {
        self.0.as_ref().map_or(&[], |(chunk, at)| &chunk[*at..])
    }
}

impl End {
    pub(super) fn open(owner: &Owner, peer: Peer, channel: u16) -> Result<Self> {
        owner.core()?.with(
            |State {
                 node_state,
                 dispatcher,
                 ..
             }| {
                let id = dispatcher.pipes.open(node_state.node()?, peer, channel)?;
                Ok(Self::new(owner, id, node_state))
            },
        )
    }

    pub(super) async fn accept(owner: &Owner, channel: u16) -> Result<Self> {
        let attempt = |State {
                           node_state,
                           dispatcher,
                           ..
                       }: &mut State| {
            let id = dispatcher.pipes.accept(node_state, channel)?;
            id.map_or(Poll::Pending, |id| {
                Poll::Ready(Ok(Self::new(owner, id, node_state)))
            })
        };
        owner.core()?.until(WaitFor::Stream(channel), attempt).await
    }

    fn new(owner: &Owner, id: PipeId, node_state: &NodeState) -> Self {
        Self {
            owner: owner.clone(),
            id,
            panic_watch: node_state.panic_watch.as_ref().map(PanicWatch::renewed),
        }
    }

    /// It fails in a forked child.
    #[inline]
    pub(super) fn core(&self) -> Result<&Core> {
        self.owner.core()
    }

    #[inline]
    pub(super) fn read(
        &self,
        state: &mut State,
        room: usize,
        mut sink: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let (core, reader) = (self.core()?, &mut self.reader(room, &mut sink));
        while state.dispatcher.pipes.read_landed(reader) {
            state.in_passing(core, None).poll_once(Some(reader));
            // Release the lock, so that the waiters which this poll has woken can run.
            if reader.len > 0 && state.dispatcher.waiters.has_due() {
                break;
            }
        }
        state
            .dispatcher
            .pipes
            .finish_read(&mut state.node_state, reader)
    }

    fn reader<'a>(&self, wanted: usize, sink: &'a mut dyn FnMut(&[u8])) -> Reader<'a> {
        Reader {
            id: self.id,
            wanted,
            len: 0,
            sink,
        }
    }

    pub(super) fn lend(&self, state: &mut State) -> Poll<io::Result<Lent>> {
        state.dispatcher.pipes.peek(self.id).map_ok(Lent)
    }

    /// Ends a loan, of which `len` bytes have been used.
    pub(super) fn consume(&self, lent: &mut Lent, len: usize) {
        *lent = Lent::default();
        if let Ok(core) = self.core() {
            let sink = &mut |_: &[u8]| {};
            let reader = &mut self.reader(len, sink);
            let _ = core.with(
                |State {
                     node_state,
                     dispatcher,
                     ..
                 }| {
                    dispatcher.pipes.read_landed(reader);
                    dispatcher.pipes.finish_read(node_state, reader)
                },
            );
        }
    }

    #[inline]
    pub(super) fn write(&self, state: &mut State, data: &[IoSlice<'_>]) -> Poll<io::Result<usize>> {
        state
            .dispatcher
            .pipes
            .write(state.node_state.node()?, self.id, data)
    }

    /// It fails in a forked child.
    pub(super) fn shut_down(&self, how: Shutdown) -> io::Result<()> {
        Ok(self.end_direction(how, false)?)
    }

    pub(super) fn reset(&self) {
        let _ = self.end_direction(Shutdown::Write, true);
    }

    fn end_direction(&self, how: Shutdown, resets: bool) -> Result<()> {
        self.core()?.with(
            |State {
                 node_state,
                 dispatcher,
                 ..
             }| {
                (dispatcher.pipes).shut_down(
                    node_state,
                    self.id,
                    (how, resets),
                    &mut dispatcher.waiters,
                );
            },
        );
        Ok(())
    }

    /// Call it when any owner of the stream is dropped. It keeps data that a panic has cut short
    /// from looking complete.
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
        if let Ok(core) = self.core() {
            core.with(
                |State {
                     node_state,
                     dispatcher,
                     ..
                 }| {
                    dispatcher
                        .pipes
                        .release(node_state, self.id, &mut dispatcher.waiters);
                },
            );
        }
    }
}
