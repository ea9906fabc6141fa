//! The operations of a shared node, written once as futures that need no particular runtime.

use std::ops::Deref;
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use super::driver::{Driver, is_readable};
use super::inbox::Delivery;
use super::panics::PanicWatch;
use super::state::{Core, Phase, State, Wait};
use super::waiters::Interest;
use crate::{
    Address, Buffer, Completion, Error, IntoBuffer, Node, OpId, Peer, Region, RegionKey, Rejected,
    Result, Snapshot, Tag,
};

/// What all clones of a handle, and its streams, share. Dropping it stops the driver.
pub(super) struct Handle {
    core: Core,
    pub(super) address: Address,
    /// The driver, if it is a thread.
    pub(super) thread: Option<JoinHandle<()>>,
}

/// One owner of a [`Handle`]. If a panic drops it, the node says goodbye only when it is closed.
#[derive(Clone)]
pub(super) struct Owner(Arc<Handle>);

impl Owner {
    pub(super) fn new(handle: Handle) -> Self {
        Self(Arc::new(handle))
    }
}

impl Deref for Owner {
    type Target = Handle;

    fn deref(&self) -> &Handle {
        &self.0
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        if std::thread::panicking() {
            self.note_panic();
        }
    }
}

impl Handle {
    /// The caller must set the driver going.
    pub(super) fn new(node: Node, panic_watch: Option<PanicWatch>) -> Result<(Self, Driver)> {
        node.check_usable()?;
        let handle = Self {
            address: node.address().clone(),
            core: Core::new(node, panic_watch),
            thread: None,
        };
        let core = handle.core.clone();
        Ok((handle, Driver { core }))
    }

    /// It fails in a forked child.
    pub(super) fn core(&self) -> Result<&Core> {
        self.core.checked()
    }

    pub(super) fn note_panic(&self) {
        if let Ok(core) = self.core() {
            core.with(|state| state.engine.has_seen_panic = true);
        }
    }

    /// A call that never waits.
    pub(super) fn call<T>(&self, call: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
        self.core()?.with(|state| call(state.engine.node()?))
    }

    pub(super) fn inspect<T>(&self, look: impl FnOnce(&Node) -> T) -> Result<T> {
        self.core()?
            .with(|state| state.engine.node.as_ref().map(look).ok_or(Error::Closed))
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        self.core()?.with(|State { engine, .. }| {
            let node = engine.node.as_ref().ok_or(Error::Closed)?;
            let mut snapshot = node.snapshot();
            // A driver that sleeps with nothing to wake it is as good as polling.
            if engine.driver.is_some() && !is_readable(node) {
                snapshot.last_polled = Some(Duration::ZERO);
            }
            Ok(snapshot)
        })
    }

    pub(super) fn abort(&self, peer: Peer) -> Result<()> {
        self.core()?
            .with(|state| state.engine.node_while_closing()?.abort(peer))
    }

    /// Fails if the node was woken, and no call has ended for that.
    pub(super) fn take_wake(&self) -> Result<()> {
        self.core()?.with(|State { mail, .. }| {
            match std::mem::replace(&mut mail.wakes_taken, mail.wakes) == mail.wakes {
                true => Ok(()),
                false => Err(Error::Woken),
            }
        })
    }

    pub(super) fn abandon(&self) {
        let take = |State { engine, .. }: &mut State| {
            engine.stop(Phase::Dropped);
            engine.disturb();
            engine.node.take()
        };
        if let Ok(Some(node)) = self.core().map(|core| core.with(take)) {
            node.abandon();
        }
    }

    /// Is ready after a wake-up that no call had taken when this was first polled.
    pub(super) async fn woken(&self) {
        let mut taken_before = None;
        let attempt = |State { mail, .. }: &mut State| {
            if mail.wakes == *taken_before.get_or_insert(mail.wakes_taken) {
                return Poll::Pending;
            }
            mail.wakes_taken = mail.wakes;
            Poll::Ready(())
        };
        Wait::new(&self.core, Interest::Woken).until(attempt).await;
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
        Wait::new(self.core()?, Interest::Room(peer))
            .until(attempt)
            .await
    }

    pub(super) async fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.with_room(peer, |state| state.engine.node()?.send(peer, tag, data))
            .await
    }

    pub(super) async fn send_owned<B: IntoBuffer>(
        &self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: B,
    ) -> Result<B::Done> {
        let start = |node: &mut Node, payload| node.send_with_header(peer, tag, header, payload);
        self.transfer(peer, payload.into_buffer(), start)
            .await
            .map(B::done)
    }

    pub(super) async fn put<B: IntoBuffer>(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: B,
    ) -> Result<B::Done> {
        let start = |node: &mut Node, data| node.put(peer, key, offset, data);
        self.transfer(peer, data.into_buffer(), start)
            .await
            .map(B::done)
    }

    pub(super) async fn get<B: Into<Buffer> + From<Buffer>>(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: B,
    ) -> Result<B> {
        let start = |node: &mut Node, buffer| node.get(peer, key, offset, buffer);
        self.transfer(peer, buffer.into(), start).await.map(B::from)
    }

    /// [`Handle::complete`] for an operation on a buffer, which it gives back.
    async fn transfer(
        &self,
        peer: Peer,
        mut buffer: Buffer,
        start: impl Fn(&mut Node, Buffer) -> Result<OpId, Rejected<Buffer>>,
    ) -> Result<Buffer> {
        let start = move |node: &mut Node| {
            start(node, std::mem::take(&mut buffer)).map_err(|rejected| {
                buffer = rejected.buffer;
                rejected.error
            })
        };
        Ok(self.complete(peer, start).await?.buffer)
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

    pub(super) async fn revoke(&self, region: Region, timeout: Option<Duration>) -> Result<Buffer> {
        let revoke = |node: &mut Node| Ok(node.revoke_within(region, timeout)?);
        let started = self.core()?.with(|state| Started::new(state, revoke))?;
        Ok(started.finish(&self.core).await?.buffer)
    }

    /// The word, unless it is still `old`. It fails once the node can serve no more writes.
    pub(super) fn changed_word(
        &self,
        region: &Region,
        offset: usize,
        old: u64,
    ) -> Result<Option<u64>> {
        match region.load(offset)? {
            value if value == old => self.inspect(|_| None),
            value => Ok(Some(value)),
        }
    }

    pub(super) fn provide(&self, buffer: Buffer) -> Result<()> {
        let is_writable = buffer.is_writable();
        is_writable.then_some(()).ok_or(Error::ReadOnly)?;
        self.core()?.with(|state| state.mail.inbox.provide(buffer));
        Ok(())
    }

    pub(super) async fn recv(&self) -> Result<Delivery> {
        let attempt = |state: &mut State| {
            let State { engine, mail } = state;
            let delivery = mail.inbox.pop(|peer, len| engine.release(peer, len));
            state.unless_closed(delivery)
        };
        Wait::new(self.core()?, Interest::Inbox)
            .until(attempt)
            .await
    }

    pub(super) async fn del_procs(&self, peers: &[Peer], timeout: Option<Duration>) -> Result<()> {
        let slots = self
            .core()?
            .with(|State { engine, mail }| mail.begin_del_procs(engine.node()?, peers, timeout))?;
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

    pub(super) async fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.core()?.with(|state| state.begin_close(timeout))?;
        let attempt = |state: &mut State| match &state.engine.phase {
            Phase::Closed(result) => Poll::Ready(result.clone()),
            _ => Poll::Pending,
        };
        Wait::new(&self.core, Interest::Closed).until(attempt).await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.core().is_err() {
            return std::mem::forget(self.thread.take());
        }
        // The driver of an async node may get no further turn before the process ends.
        let failed = self.core.with(|State { engine, .. }| {
            engine.stop(Phase::Dropped);
            engine.take_if_failed()
        });
        failed.into_iter().for_each(Node::abandon);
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
