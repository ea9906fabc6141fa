//! The operations of a shared node, written once as futures that need no particular runtime.

use std::io;
use std::net::Shutdown;
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;

use bytes::Bytes;

use super::driver::Driver;
use super::inbox::Delivery;
use super::pipe::PipeId;
use super::state::{Core, Phase, State, Wait};
use super::waiters::Interest;
use crate::{Address, Completion, Error, Node, OpId, Peer, Region, RegionKey, Result, Tag};

/// What all clones of a handle, and its streams, share. Dropping it stops the driver.
pub(super) struct Handle {
    pub(super) core: Core,
    pub(super) address: Address,
    /// The driver, if it is a thread.
    pub(super) thread: Option<JoinHandle<()>>,
    process: u32,
}

impl Handle {
    /// The caller must set the driver going.
    pub(super) fn new(node: Node) -> (Self, Driver) {
        let handle = Self {
            address: node.address().clone(),
            core: Core::new(node),
            thread: None,
            process: std::process::id(),
        };
        let core = handle.core.clone();
        (handle, Driver { core })
    }

    /// Whether this is a forked child's copy. The child has no driver, and may have inherited the
    /// lock while the driver held it.
    fn is_inherited(&self) -> bool {
        self.process != std::process::id()
    }

    /// A call that never waits.
    pub(super) fn call<T>(&self, call: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
        self.core.with(|state| call(state.engine.node()?))
    }

    pub(super) fn inspect<T>(&self, look: impl FnOnce(&Node) -> T) -> Result<T> {
        self.core
            .with(|state| state.engine.node.as_ref().map(look).ok_or(Error::Closed))
    }

    /// Repeats a call until it no longer answers would-block.
    async fn with_room<T>(
        &self,
        peer: Peer,
        mut call: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let attempt = |state: &mut State| match call(state) {
            Err(error) if error.is_would_block() => Poll::Pending,
            result => Poll::Ready(result),
        };
        Wait::new(&self.core, Interest::Room(peer))
            .until(attempt)
            .await
    }

    pub(super) async fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.with_room(peer, |state| state.engine.node()?.send(peer, tag, data))
            .await
    }

    pub(super) async fn send_owned(&self, peer: Peer, tag: Tag, data: Bytes) -> Result<()> {
        let start = |node: &mut Node| Ok(node.send_owned(peer, tag, data.clone())?);
        self.complete(peer, start).await.map(drop)
    }

    pub(super) async fn put(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: Bytes,
    ) -> Result<()> {
        let start = |node: &mut Node| Ok(node.put(peer, key, offset, data.clone())?);
        self.complete(peer, start).await.map(drop)
    }

    /// Starts an operation as soon as there is room for it, and waits for it to succeed.
    async fn complete(
        &self,
        peer: Peer,
        mut start: impl FnMut(&mut Node) -> Result<OpId>,
    ) -> Result<Completion> {
        let started = self
            .with_room(peer, |state| Started::new(state, &mut start))
            .await?;
        started.finish(&self.core).await
    }

    pub(super) async fn get(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        mut buffer: Vec<u8>,
    ) -> Result<Vec<u8>> {
        let start = |node: &mut Node| {
            node.get(peer, key, offset, std::mem::take(&mut buffer))
                .map_err(|rejected| {
                    buffer = rejected.buffer;
                    rejected.error
                })
        };
        Ok(self.complete(peer, start).await?.buffer.into_vec())
    }

    pub(super) async fn atomic(
        &self,
        peer: Peer,
        start: impl FnMut(&mut Node) -> Result<OpId>,
    ) -> Result<u64> {
        let completion = self.complete(peer, start).await?;
        Ok(completion
            .previous
            .expect("an atomic that succeeded has the previous value"))
    }

    pub(super) async fn revoke(&self, region: Region) -> Result<Vec<u8>> {
        let started = self
            .core
            .with(|state| Started::new(state, |node| Ok(node.revoke(region)?)))?;
        Ok(started.finish(&self.core).await?.buffer.into_vec())
    }

    pub(super) async fn recv(&self) -> Result<Delivery> {
        let attempt = |state: &mut State| {
            let State { engine, mail } = state;
            let delivery = mail.inbox.pop(|peer, len| engine.release(peer, len));
            state.unless_closed(delivery)
        };
        Wait::new(&self.core, Interest::Inbox).until(attempt).await
    }

    pub(super) async fn del_procs(&self, peers: &[Peer]) -> Result<()> {
        let slots = self.core.with(|State { engine, mail }| -> Result<Vec<_>> {
            engine.node()?.begin_del_procs(peers)?;
            let slots = peers.iter().map(|&peer| {
                mail.waiters.wake(Interest::Room(peer));
                Arc::clone(mail.deletions.entry(peer).or_default())
            });
            Ok(slots.collect())
        })?;
        let mut outcome = Ok(());
        for (&peer, slot) in peers.iter().zip(slots) {
            let wait = Wait::new(&self.core, Interest::Deleted(peer));
            outcome = outcome.and(
                wait.until(|state| state.unless_closed(slot.get().cloned()))
                    .await?,
            );
        }
        outcome
    }

    pub(super) async fn close(&self) -> Result<()> {
        let attempt = |state: &mut State| {
            state.engine.stop(Phase::Closing);
            match &state.engine.phase {
                Phase::Closed(result) => Poll::Ready(result.clone()),
                _ => Poll::Pending,
            }
        };
        Wait::new(&self.core, Interest::Closed).until(attempt).await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.is_inherited() {
            return std::mem::forget(self.thread.take());
        }
        // A node that a panicking thread drops says no goodbye, so this one is not left to the driver.
        let crashed = self.core.with(|State { engine, .. }| {
            engine.stop(Phase::Abandoned);
            engine.node.take_if(|_| std::thread::panicking())
        });
        drop(crashed);
        // Without the join, a `main` that returns would cut off what is still being delivered.
        if let Some(driver) = self.thread.take()
            && driver.thread().id() != std::thread::current().id()
        {
            let _ = driver.join();
        }
    }
}

/// An operation in flight, and where its completion will be put.
struct Started {
    id: OpId,
    slot: Arc<parking_lot::Mutex<Option<Completion>>>,
}

impl Started {
    fn new(state: &mut State, start: impl FnOnce(&mut Node) -> Result<OpId>) -> Result<Self> {
        let id = start(state.engine.node()?)?;
        Ok(Self {
            id,
            slot: Arc::clone(state.mail.operations.entry(id).or_default()),
        })
    }

    async fn finish(self, core: &Core) -> Result<Completion> {
        let wait = Wait::new(core, Interest::Completed(self.id));
        let completion = wait
            .until(|state| state.unless_closed(self.slot.lock().take()))
            .await?;
        completion.result.clone().map(|()| completion)
    }
}

/// One end of a stream. Dropping it shuts down both directions.
pub(super) struct End {
    handle: Arc<Handle>,
    pub(super) id: PipeId,
}

impl End {
    pub(super) fn open(handle: &Arc<Handle>, peer: Peer, channel: u16) -> Result<Self> {
        let id = handle
            .core
            .with(|State { engine, mail }| mail.pipes.open(engine.node()?, peer, channel))?;
        Ok(Self {
            handle: Arc::clone(handle),
            id,
        })
    }

    pub(super) fn readable(&self) -> Wait {
        Wait::new(&self.handle.core, Interest::Readable(self.id))
    }

    pub(super) fn writable(&self) -> Wait {
        Wait::new(&self.handle.core, Interest::Room(self.id.peer))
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

    pub(super) fn shut_down(&self, how: Shutdown) {
        self.handle.core.with(|State { engine, mail }| {
            mail.pipes.shut_down(self.id, how, &mut mail.waiters);
            engine.disturb();
        });
    }
}

impl Drop for End {
    fn drop(&mut self) {
        if self.handle.is_inherited() {
            return;
        }
        self.handle.core.with(|State { engine, mail }| {
            mail.pipes.release(self.id);
            engine.disturb();
        });
    }
}
