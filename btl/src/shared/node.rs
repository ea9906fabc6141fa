//! The handle for threads.

use std::fmt;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Context, Poll};
use std::time::{Duration, Instant};

use super::end::End;
use super::filter::Filter;
use super::handle::{Handle, Owner};
use super::{Delivery, Stream};
use crate::service::{Client, Listener, Newcomer, Service};
use crate::{
    Access, Address, Buffer, Error, IntoBuffer, Node, Peer, Region, RegionKey, Result, Snapshot,
    Tag, Waker,
};

/// A cloneable, thread-safe handle on a [`Node`], whose calls wait instead of answering
/// would-block.
///
/// Dropping the last clone and the last [`Stream`] closes the node, and returns when what was
/// accepted has been delivered. After [`close`](Self::close) calls fail with
/// [`Error::Closed`].
///
/// ```no_run
/// # use btl::shared::{Delivery, SharedNode};
/// # fn f(node: btl::Node) -> btl::Result<()> {
/// let node = SharedNode::new(node)?;
/// let echo = node.clone();
/// std::thread::spawn(move || -> btl::Result<()> {
///     loop {
///         if let Delivery::Message { peer, tag, data, .. } = echo.recv()? {
///             echo.send(peer, tag, &data)?;
///         }
///     }
/// });
/// # Ok(()) }
/// ```
#[derive(Clone)]
pub struct SharedNode {
    handle: Owner,
    timeout: Option<Duration>,
}

impl SharedNode {
    /// Takes over `node`, which may already have peers, regions and services. A thread of its own
    /// drives it whenever no caller is waiting.
    ///
    /// The node's [`Help`](crate::help::Help) sink runs under the handle's lock, and so must not
    /// call the handle.
    pub fn new(node: Node) -> Result<Self> {
        let (mut handle, driver) = Handle::new(node, None)?;
        handle.thread = Some(driver.spawn_thread()?);
        Ok(Self {
            handle: Owner::new(handle),
            timeout: None,
        })
    }

    /// A clone whose calls each wait at most `timeout`, and then fail with
    /// [`Error::TimedOut`]. An operation that had started goes on; [`abort`](Self::abort) ends it.
    ///
    /// In `del_procs` and `close` it takes the place of `btl.close_timeout`. Streams have
    /// timeouts of their own.
    #[must_use]
    pub fn with_timeout(&self, timeout: impl Into<Option<Duration>>) -> Self {
        Self {
            handle: self.handle.clone(),
            timeout: timeout.into(),
        }
    }

    /// See [`Node::address`].
    pub fn address(&self) -> &Address {
        &self.handle.address
    }

    /// See [`Node::add_procs`].
    pub fn add_procs(&self, addresses: &[Address]) -> Result<Vec<Peer>> {
        self.handle.call(|node| node.add_procs(addresses))
    }

    /// See [`Node::connect`].
    pub fn connect(&self, peer: Peer) -> Result<()> {
        self.handle.call(|node| node.connect(peer))
    }

    /// See [`Node::listen`]. Each client comes as a [`Delivery::Joined`], or from
    /// [`accept_client`](Self::accept_client).
    pub fn listen(&self, address: impl fmt::Display, service: Service) -> Result<SocketAddr> {
        let text = address.to_string();
        let resolved = Listener::resolve(&text);
        (self.handle).call(|node| node.listen_resolved(&text, resolved, service))
    }

    /// See [`Node::stop_listening`].
    pub fn stop_listening(&self) -> Result<()> {
        self.handle.call(Node::stop_listening)
    }

    /// [`recv`](Self::recv) for the next [`Delivery::Joined`].
    pub fn accept_client(&self) -> Result<(Peer, Newcomer)> {
        self.wait(self.handle.accept_client())
    }

    /// See [`Node::connect_to`]. Other threads go on meanwhile.
    pub fn connect_to(&self, server: impl fmt::Display, client: Client) -> Result<Peer> {
        self.wait(self.handle.connect_to(server.to_string(), client))
    }

    /// See [`Node::del_procs`]. Other threads go on meanwhile.
    pub fn del_procs(&self, peers: &[Peer]) -> Result<()> {
        self.handle
            .core()?
            .block_on(self.handle.del_procs(peers, self.timeout))
    }

    /// See [`Node::abort`]. The calls that wait for the peer fail.
    pub fn abort(&self, peer: Peer) -> Result<()> {
        self.handle.abort(peer)
    }

    /// [`Node::abandon`] for all clones. Calls that are waiting fail.
    pub fn abandon(&self) {
        self.handle.abandon();
    }

    /// A [`Waker`] that ends the calls which are waiting, or else the next that could, with
    /// [`Error::Woken`]. That leaves out streams, `del_procs` and `close`.
    pub fn waker(&self) -> Result<Waker> {
        self.handle.call(Node::waker)
    }

    /// See [`Node::snapshot`].
    pub fn snapshot(&self) -> Result<Snapshot> {
        self.handle.snapshot()
    }

    /// Asks the node something, such as [`Node::route`]. `look` must not call this handle.
    pub fn inspect<T>(&self, look: impl FnOnce(&Node) -> T) -> Result<T> {
        self.handle.inspect(look)
    }

    /// [`Node::send`], waiting for room in the peer's queue.
    pub fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        let mut outcome = Ok(());
        self.run(
            self.timeout,
            self.handle.send((peer, tag, data), &mut outcome),
        )?;
        outcome
    }

    /// [`Node::send`], which answers would-block if there is no room.
    pub fn try_send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.handle.call(|node| node.send(peer, tag, data))
    }

    /// [`send`](Self::send) that passes deliveries to `receive` for as long as it has to wait.
    ///
    /// With this, single threads that flood each other cannot deadlock.
    pub fn send_with(
        &self,
        peer: Peer,
        tag: Tag,
        data: &[u8],
        mut receive: impl FnMut(Delivery),
    ) -> Result<()> {
        let start = Instant::now();
        loop {
            let (mut sent, mut received) = (Ok(()), Err(Error::Closed));
            let mut is_sent = false;
            let either = async {
                let mut sending = self.handle.send((peer, tag, data), &mut sent);
                let mut receiving = self.handle.recv(Filter::Any, &mut received);
                std::future::poll_fn(|cx| {
                    is_sent = Pin::new(&mut sending).poll(cx).is_ready();
                    match is_sent {
                        true => Poll::Ready(()),
                        false => Pin::new(&mut receiving).poll(cx),
                    }
                })
                .await;
            };
            let left = self.timeout.map(|it| it.saturating_sub(start.elapsed()));
            self.run(left, either)?;
            if is_sent {
                return sent;
            }
            receive(received?);
            // Check on every delivery, or a peer that never stops sending would keep the call from
            // timing out.
            self.check_timeout(start)?;
        }
    }

    /// [`Node::send_owned`], waiting for its completion.
    ///
    /// A [`Buffer`] is returned. To use other bytes again, or a buffer after an error, keep a clone
    /// or a [share](Buffer::share).
    pub fn send_owned<B: IntoBuffer>(&self, peer: Peer, tag: Tag, data: B) -> Result<B::Done> {
        self.wait(self.handle.send_owned(peer, tag, &[], data))
    }

    /// [`Node::send_with_header`], waiting as [`send_owned`](Self::send_owned) does.
    pub fn send_with_header<B: IntoBuffer>(
        &self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: B,
    ) -> Result<B::Done> {
        self.wait(self.handle.send_owned(peer, tag, header, payload))
    }

    /// Gives the inbox a buffer for one long message, which then comes as [`Delivery::Landed`].
    ///
    /// A message takes the smallest that fits it. If none does, it comes as any other.
    pub fn provide(&self, buffer: Buffer) -> Result<()> {
        self.handle.provide(buffer)
    }

    /// Waits for the next delivery from any peer. Each goes to one caller.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`], once all that arrived before has been received.
    pub fn recv(&self) -> Result<Delivery> {
        self.receive(Filter::Any, self.timeout)
    }

    /// [`recv`](Self::recv) for what is from or about one peer, up to its `Left` or `Lost`.
    ///
    /// # Errors
    ///
    /// Why the peer is gone, once all of that has been received.
    pub fn recv_from(&self, peer: Peer) -> Result<Delivery> {
        self.receive(Filter::Peer(peer, None), self.timeout)
    }

    /// [`recv`](Self::recv) for the messages with one tag, and the `Dropped` in their place.
    pub fn recv_tagged(&self, tag: Tag) -> Result<Delivery> {
        self.receive(Filter::Tag(tag), self.timeout)
    }

    /// [`recv_tagged`](Self::recv_tagged) for one peer. It fails as
    /// [`recv_from`](Self::recv_from) does.
    pub fn recv_tagged_from(&self, peer: Peer, tag: Tag) -> Result<Delivery> {
        self.receive(Filter::Peer(peer, Some(tag)), self.timeout)
    }

    /// [`recv`](Self::recv) that gives `None` after `timeout`, which may be zero.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Delivery>> {
        match self.timeout {
            Some(own) if own < timeout => self.recv().map(Some),
            _ => match self.receive(Filter::Any, Some(timeout)) {
                Err(Error::TimedOut { .. }) => Ok(None),
                received => received.map(Some),
            },
        }
    }

    /// See [`Node::allocate_region`].
    pub fn allocate_region(&self, len: usize, access: Access) -> Result<Region> {
        self.handle.call(|node| node.allocate_region(len, access))
    }

    /// See [`Node::register_region`].
    pub fn register_region(&self, memory: impl Into<Buffer>, access: Access) -> Result<Region> {
        let memory: Buffer = memory.into();
        self.handle
            .call(|node| Ok(node.register_region(memory, access)?))
    }

    /// [`Node::revoke`], waiting for the memory as a vector; that of an allocated region is empty.
    /// To get a [`Buffer`] back as it was, use [`revoke_within`](Self::revoke_within).
    pub fn revoke(&self, region: Region) -> Result<Vec<u8>> {
        let memory = self.revoke_within(region, None)?;
        Ok(memory.into_vec())
    }

    /// [`Node::revoke_within`], waiting for the memory; that of an allocated region is empty.
    pub fn revoke_within(
        &self,
        region: Region,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Buffer> {
        self.wait(self.handle.revoke(region, timeout.into()))
    }

    /// [`Node::wait_for_change`]. It looks at the word once a millisecond.
    pub fn wait_for_change(&self, region: &Region, offset: usize, old: u64) -> Result<u64> {
        let (start, wakes) = (Instant::now(), self.handle.core()?.wakes());
        let taken = wakes.taken();
        loop {
            if wakes.take_since(taken) {
                return Err(Error::Woken);
            }
            match self.handle.changed_word(region, offset, old)? {
                Some(value) => return Ok(value),
                None => self.check_timeout(start)?,
            }
            std::thread::sleep(Region::LOOK_INTERVAL);
        }
    }

    /// [`Node::put`], waiting until the bytes are in the region. A [`Buffer`] is returned.
    pub fn put<B: IntoBuffer>(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: B,
    ) -> Result<B::Done> {
        self.wait(self.handle.put(peer, key, offset, data))
    }

    /// [`Node::get`], waiting until all of `buffer` is filled.
    pub fn get<B: Into<Buffer> + From<Buffer>>(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: B,
    ) -> Result<B> {
        self.wait(self.handle.get(peer, key, offset, buffer))
    }

    /// [`Node::fetch_add`], waiting for the value from before.
    pub fn fetch_add(&self, peer: Peer, key: &RegionKey, offset: u64, amount: u64) -> Result<u64> {
        self.wait(
            self.handle
                .atomic(peer, |node| node.fetch_add(peer, key, offset, amount)),
        )
    }

    /// [`Node::compare_swap`], waiting for the value from before.
    pub fn compare_swap(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.wait(self.handle.atomic(peer, |node| {
            node.compare_swap(peer, key, offset, expected, new)
        }))
    }

    /// Opens this end of a byte stream, without waiting for the other.
    ///
    /// The n-th stream that this node opens to the peer on `channel` is joined to the n-th that
    /// the peer opens to it there. Channels have nothing to do with tags. A node's stream to
    /// itself reads what it writes.
    pub fn stream(&self, peer: Peer, channel: u16) -> Result<Stream> {
        End::open(&self.handle, peer, channel).map(Stream::new)
    }

    /// Waits until any peer opens a stream on `channel`, and opens this end of it.
    ///
    /// A channel that one side accepts on should be opened by the other side only.
    pub fn accept_stream(&self, channel: u16) -> Result<Stream> {
        self.wait(End::accept(&self.handle, channel))
            .map(Stream::new)
    }

    /// [`Node::close`] for all clones. Calls that are waiting end with a completion or an error.
    ///
    /// The messages in the inbox, and those that still arrive, can be received afterwards.
    pub fn close(&self) -> Result<()> {
        self.handle
            .core()?
            .block_on(self.handle.close(self.timeout))
    }

    fn check_timeout(&self, start: Instant) -> Result<()> {
        let passed = self.timeout.filter(|&timeout| start.elapsed() > timeout);
        passed.map_or(Ok(()), |timeout| Err(Error::TimedOut { timeout }))
    }

    #[inline(always)]
    fn receive(&self, filter: Filter, timeout: Option<Duration>) -> Result<Delivery> {
        let mut outcome = Err(Error::Closed);
        self.run(timeout, self.handle.recv(filter, &mut outcome))?;
        outcome
    }

    fn wait<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut outcome = Err(Error::Closed);
        self.run(self.timeout, async { outcome = call.await })?;
        outcome
    }

    /// Runs a call to its end, unless the waker or `timeout` comes first.
    #[inline(always)]
    fn run(&self, timeout: Option<Duration>, call: impl Future<Output = ()>) -> Result<()> {
        let (core, mut call) = (self.handle.core()?, pin!(call));
        let (wakes, taken) = (core.wakes(), core.wakes().taken());
        if wakes.take_since(taken) {
            return Err(Error::Woken);
        }
        let mut is_woken = false;
        // The waker wakes every waiter, so a call that is registered as one cannot miss it.
        let poll = |cx: &mut Context<'_>| {
            call.as_mut().poll(cx).is_ready() || {
                is_woken = wakes.take_since(taken);
                is_woken
            }
        };
        match core.block(timeout, poll) {
            _ if is_woken => Err(Error::Woken),
            true => Ok(()),
            false => Err(Error::TimedOut {
                timeout: self.timeout.unwrap_or_default(),
            }),
        }
    }
}

impl fmt::Debug for SharedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedNode")
            .field(&self.address().identity().node())
            .finish()
    }
}
