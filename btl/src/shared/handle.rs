//! The operations of a shared node, written once as futures that need no particular runtime.

use std::ops::Deref;
use std::sync::Arc;
use std::task::Poll;
use std::thread::JoinHandle;
use std::time::Duration;

use super::Delivery;
use super::driver::{Driver, is_readable};
use super::duty::Driven;
use super::filter::Filter;
use super::node_state::Phase;
use super::panics::PanicWatch;
use super::state::{Core, State};
use super::waiters::{Queue, WaitFor};
use crate::service::{Client, Newcomer};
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
            core: Core::new(node, panic_watch)?,
            thread: None,
        };
        let core = handle.core.clone();
        Ok((handle, Driver { core }))
    }

    /// It fails in a forked child.
    #[inline]
    pub(super) fn core(&self) -> Result<&Core> {
        self.core.checked()
    }

    pub(super) fn note_panic(&self) {
        if let Ok(core) = self.core() {
            core.with(|state| state.node_state.has_seen_panic = true);
        }
    }

    /// A call that never waits.
    pub(super) fn call<T>(&self, call: impl FnOnce(&mut Node) -> Result<T>) -> Result<T> {
        self.core()?.with(|state| call(state.node_state.node()?))
    }

    pub(super) fn inspect<T>(&self, look: impl FnOnce(&Node) -> T) -> Result<T> {
        self.core()?.with(|state| {
            state
                .node_state
                .node
                .as_ref()
                .map(look)
                .ok_or(Error::Closed)
        })
    }

    pub(super) fn snapshot(&self) -> Result<Snapshot> {
        self.core()?.with(
            |State {
                 node_state, duty, ..
             }| {
                let node = node_state.node.as_ref().ok_or(Error::Closed)?;
                let mut snapshot = node.snapshot();
                // A driver that sleeps on an unreadable descriptor has missed nothing, so it counts
                // as polling.
                if duty.is_watched() && !is_readable(node) {
                    snapshot.last_polled = Some(Duration::ZERO);
                }
                Ok(snapshot)
            },
        )
    }

    pub(super) fn abort(&self, peer: Peer) -> Result<()> {
        self.core()?
            .with(|state| state.node_state.node_while_closing()?.abort(peer))
    }

    pub(super) fn abandon(&self) {
        let take = |State { node_state, .. }: &mut State| {
            node_state.stop(Phase::Dropped);
            node_state.node.take()
        };
        if let Ok(Some(node)) = self.core().map(|core| core.with(take)) {
            node.abandon();
        }
    }

    /// Repeats a call until it no longer answers would-block.
    #[inline]
    async fn with_room<T>(
        &self,
        (peer, queue): (Peer, Queue),
        mut call: impl FnMut(&mut State) -> Result<T>,
    ) -> Result<T> {
        let attempt = |state: &mut State| match call(state) {
            Err(error) if error.is_would_block() => Poll::Pending,
            result => Poll::Ready(result),
        };
        (self.core()?.until(WaitFor::Room(peer, queue), attempt)).await
    }

    /// It leaves `outcome` alone unless it fails. The caller has checked [`Handle::core`].
    #[inline(always)]
    pub(super) fn send<'a>(
        &'a self,
        (peer, tag, data): (Peer, Tag, &'a [u8]),
        outcome: &'a mut Result<()>,
    ) -> impl Future<Output = ()> + Unpin {
        let interest = WaitFor::Room(peer, Queue::Messages);
        self.core.wait(interest, move |state: &mut State| {
            let error = match state.node_state.node() {
                Ok(node) => match node.send(peer, tag, data) {
                    Ok(()) => return true,
                    Err(error) if error.is_would_block() => return false,
                    Err(error) => error,
                },
                Err(error) => error,
            };
            *outcome = Err(error);
            true
        })
    }

    pub(super) async fn send_owned<B: IntoBuffer>(
        &self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: B,
    ) -> Result<B::Done> {
        let start = |node: &mut Node, payload| node.send_with_header(peer, tag, header, payload);
        self.transfer((peer, Queue::Messages), payload.into_buffer(), start)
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
        self.transfer((peer, Queue::OneSided), data.into_buffer(), start)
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
        self.transfer((peer, Queue::OneSided), buffer.into(), start)
            .await
            .map(B::from)
    }

    /// [`Handle::complete`] for an operation on a buffer, which it gives back.
    async fn transfer(
        &self,
        queue: (Peer, Queue),
        mut buffer: Buffer,
        start: impl Fn(&mut Node, Buffer) -> Result<OpId, Rejected<Buffer>>,
    ) -> Result<Buffer> {
        let start = move |node: &mut Node| {
            start(node, std::mem::take(&mut buffer)).map_err(|rejected| {
                buffer = rejected.buffer;
                rejected.error
            })
        };
        Ok(self.complete(queue, start).await?.buffer)
    }

    /// Starts an operation as soon as there is room for it, and waits for it to succeed.
    async fn complete(
        &self,
        queue: (Peer, Queue),
        mut start: impl FnMut(&mut Node) -> Result<OpId>,
    ) -> Result<Completion> {
        let start = |state: &mut State| Started::new(&self.core, state, &mut start);
        self.with_room(queue, start).await?.finish().await
    }

    pub(super) async fn atomic(
        &self,
        peer: Peer,
        start: impl FnMut(&mut Node) -> Result<OpId>,
    ) -> Result<u64> {
        let completion = self.complete((peer, Queue::OneSided), start).await?;
        Ok(completion
            .previous
            .expect("an atomic that succeeded has the previous value"))
    }

    pub(super) async fn revoke(&self, region: Region, timeout: Option<Duration>) -> Result<Buffer> {
        let revoke = |node: &mut Node| Ok(node.revoke_within(region, timeout)?);
        let started = self
            .core()?
            .with(|state| Started::new(&self.core, state, revoke))?;
        Ok(started.finish().await?.buffer)
    }

    pub(super) async fn connect_to(&self, server: String, client: Client) -> Result<Peer> {
        let call = |node: &mut Node| node.begin_connect_to(server, client);
        let mut started = self
            .core()?
            .with(|state| Started::new(&self.core, state, call))?;
        started.is_call = true;
        let peer = started.finish().await?.peer;
        Ok(peer.expect("a call that succeeded has its peer"))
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
        self.core()?
            .with(|state| state.dispatcher.inbox.landings.provide(buffer));
        Ok(())
    }

    /// It writes `outcome` when it is ready. The caller has checked [`Handle::core`].
    #[inline(always)]
    pub(super) fn recv<'a>(
        &'a self,
        filter: Filter,
        outcome: &'a mut Result<Delivery>,
    ) -> impl Future<Output = ()> + Unpin {
        self.core
            .wait(WaitFor::Inbox(filter), move |state: &mut State| {
                if take(state, filter, outcome) {
                    return true;
                }
                let ended = match filter {
                    Filter::Peer(peer, _) => self.end_of(state, peer),
                    _ if matches!(state.node_state.phase, Phase::Closed(_)) => {
                        Poll::Ready(Error::Closed)
                    }
                    _ => return false,
                };
                let Poll::Ready(error) = ended else {
                    return false;
                };
                *outcome = Err(error);
                take(state, filter, outcome);
                true
            })
    }

    /// Is ready, with the reason, once nothing more from the peer will join the inbox.
    fn end_of(&self, state: &mut State, peer: Peer) -> Poll<Error> {
        match state.node_state.node.as_mut().map(|node| node.watch(peer)) {
            None if matches!(state.node_state.phase, Phase::Closed(_)) => {
                Poll::Ready(Error::Closed)
            }
            None | Some(Ok(false)) => Poll::Pending,
            Some(Ok(true)) => {
                state.node_state.disturb();
                Poll::Pending
            }
            // The peer's last messages and its end may not have reached the inbox yet.
            Some(Err(error)) => {
                state.in_passing(&self.core, None).poll();
                Poll::Ready(state.node_state.check_running().err().unwrap_or(error))
            }
        }
    }

    pub(super) async fn accept_client(&self) -> Result<(Peer, Newcomer)> {
        let mut outcome = Err(Error::Closed);
        self.core()?;
        self.recv(Filter::Joined, &mut outcome).await;
        match outcome? {
            Delivery::Joined { peer, newcomer } => Ok((peer, newcomer)),
            _ => unreachable!("nothing else passes the filter"),
        }
    }

    pub(super) async fn del_procs(&self, peers: &[Peer], timeout: Option<Duration>) -> Result<()> {
        let slots = self.core()?.with(
            |State {
                 node_state,
                 dispatcher,
                 ..
             }| { dispatcher.begin_del_procs(node_state.node()?, peers, timeout) },
        )?;
        let mut outcome = Ok(());
        for (&peer, slot) in peers.iter().zip(slots) {
            let attempt = |state: &mut State| state.unless_closed(slot.get().cloned());
            outcome = outcome.and(self.core.until(WaitFor::Deleted(peer), attempt).await?);
        }
        outcome
    }

    pub(super) async fn close(&self, timeout: Option<Duration>) -> Result<()> {
        self.core()?.with(|state| state.begin_close(timeout))?;
        let attempt = |state: &mut State| match &state.node_state.phase {
            Phase::Closed(result) => Poll::Ready(result.clone()),
            _ => Poll::Pending,
        };
        self.core.until(WaitFor::Closed, attempt).await
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        if self.core().is_err() {
            return std::mem::forget(self.thread.take());
        }
        // The driver of an async node may get no further turn before the process ends.
        let failed = self.core.with(|State { node_state, .. }| {
            node_state.stop(Phase::Dropped);
            node_state.take_if_failed()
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

/// Takes the oldest delivery that passes, and answers whether there was one.
#[inline(always)]
fn take(
    State {
        node_state,
        dispatcher,
        ..
    }: &mut State,
    filter: Filter,
    into: &mut Result<Delivery>,
) -> bool {
    let had_departed = dispatcher.inbox.has_departed();
    let release = |peer, len| node_state.release(peer, len);
    let is_taken = dispatcher.inbox.pop(filter, release, into).is_some();
    if let Some(node) = node_state.node.as_mut().filter(|_| had_departed) {
        dispatcher.inbox.report_departed(node);
    }
    is_taken
}

/// An operation in flight. If this is dropped, its completion is discarded.
struct Started<'a> {
    core: &'a Core,
    /// `None` once the completion has been taken.
    id: Option<OpId>,
    /// Whether it is a call to a service. That must be cancelled too, or it would add a peer that
    /// the caller never learns of.
    is_call: bool,
}

impl<'a> Started<'a> {
    fn new(
        core: &'a Core,
        state: &mut State,
        start: impl FnOnce(&mut Node) -> Result<OpId>,
    ) -> Result<Self> {
        let id = start(state.node_state.node()?)?;
        state.dispatcher.operations.insert(id, None);
        let (id, is_call) = (Some(id), false);
        Ok(Self { core, id, is_call })
    }

    async fn finish(mut self) -> Result<Completion> {
        let id = self.id.expect("only this call takes it");
        let attempt = |state: &mut State| {
            let operations = &mut state.dispatcher.operations;
            let completion = operations.get_mut(&id).and_then(Option::take);
            let completion = completion.inspect(|_| drop(operations.remove(&id)));
            state.unless_closed(completion)
        };
        let completion = self.core.until(WaitFor::Completed(id), attempt).await?;
        self.id = None;
        completion.result.clone().map(|()| completion)
    }
}

impl Drop for Started<'_> {
    fn drop(&mut self) {
        let (Some(id), Ok(core)) = (self.id, self.core.checked()) else {
            return;
        };
        // The completion has the caller's memory, whose owner may run any code when it is dropped.
        let _completion = core.with(|state| {
            let completion = state.dispatcher.operations.remove(&id).flatten();
            if let Some(node) = self.is_call.then(|| state.node_state.node().ok()).flatten() {
                node.cancel_connect_to(id);
                let peers = Vec::from_iter(completion.as_ref().and_then(|it| it.peer));
                let _ = state.dispatcher.begin_del_procs(node, &peers, None);
            }
            completion
        });
    }
}
