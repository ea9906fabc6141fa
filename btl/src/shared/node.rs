//! The handle for threads.

use std::fmt;
use std::pin::pin;
use std::sync::Arc;
use std::task::{Poll, ready};
use std::time::Duration;

use bytes::Bytes;

use super::block::{block_for, block_on};
use super::driver;
use super::handle::{End, Handle};
use super::{Delivery, Stream};
use crate::{Access, Address, Node, Peer, Region, RegionKey, Result, Tag};

/// A cloneable, thread-safe handle on a [`Node`], whose calls wait instead of answering
/// would-block.
///
/// Dropping the last clone and the last [`Stream`] closes the node, and returns when what was
/// accepted has been delivered. After [`close`](Self::close) calls fail with
/// [`Error::Closed`](crate::Error::Closed).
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
pub struct SharedNode(Arc<Handle>);

impl SharedNode {
    /// Starts a thread that drives `node`, which may already have peers and regions.
    ///
    /// If a peer may open a stream, call this before any `progress` or `wait`: a plain node takes
    /// the opening for a message, and this end of that stream could never write.
    ///
    /// The node's [`Help`](crate::help::Help) sink runs under the handle's lock, and so must not
    /// call the handle.
    pub fn new(node: Node) -> Result<Self> {
        let descriptor = driver::descriptor(&node)?;
        let (mut handle, driver) = Handle::new(node);
        handle.thread = Some(driver.spawn_thread(descriptor)?);
        Ok(Self(Arc::new(handle)))
    }

    /// See [`Node::address`].
    pub fn address(&self) -> &Address {
        &self.0.address
    }

    /// See [`Node::add_procs`].
    pub fn add_procs(&self, addresses: &[Address]) -> Result<Vec<Peer>> {
        self.0.call(|node| node.add_procs(addresses))
    }

    /// See [`Node::connect`].
    pub fn connect(&self, peer: Peer) -> Result<()> {
        self.0.call(|node| node.connect(peer))
    }

    /// See [`Node::del_procs`]. Other threads go on meanwhile.
    pub fn del_procs(&self, peers: &[Peer]) -> Result<()> {
        block_on(self.0.del_procs(peers))
    }

    /// Asks the node something, such as [`Node::route`]. `look` must not call this handle.
    pub fn inspect<T>(&self, look: impl FnOnce(&Node) -> T) -> Result<T> {
        self.0.inspect(look)
    }

    /// [`Node::send`], waiting for room in the peer's queue.
    pub fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        block_on(self.0.send(peer, tag, data))
    }

    /// [`Node::send`], which answers would-block if there is no room.
    pub fn try_send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.0.call(|node| node.send(peer, tag, data))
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
        let mut sending = pin!(self.0.send(peer, tag, data));
        loop {
            let mut receiving = pin!(self.0.recv());
            let either = std::future::poll_fn(|cx| match sending.as_mut().poll(cx) {
                Poll::Ready(sent) => Poll::Ready(sent.map(|()| None)),
                Poll::Pending => Poll::Ready(ready!(receiving.as_mut().poll(cx)).map(Some)),
            });
            match block_on(either)? {
                Some(delivery) => receive(delivery),
                None => return Ok(()),
            }
        }
    }

    /// [`Node::send_owned`], waiting for its completion. Keep a clone to use the bytes again.
    pub fn send_owned(&self, peer: Peer, tag: Tag, data: impl Into<Bytes>) -> Result<()> {
        block_on(self.0.send_owned(peer, tag, data.into()))
    }

    /// Waits for the next delivery from any peer. Each goes to one caller.
    ///
    /// # Errors
    ///
    /// [`Error::Closed`](crate::Error::Closed), once all that arrived before has been received.
    pub fn recv(&self) -> Result<Delivery> {
        block_on(self.0.recv())
    }

    /// [`recv`](Self::recv) that gives `None` after `timeout`, which may be zero.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Option<Delivery>> {
        block_for(Some(timeout), self.0.recv()).transpose()
    }

    /// See [`Node::allocate_region`]. Dropping a region does not wake the driver, so an idle node
    /// keeps the memory until its next turn; [`revoke`](Self::revoke) frees it at once.
    pub fn allocate_region(&self, len: usize, access: Access) -> Result<Region> {
        self.0.call(|node| node.allocate_region(len, access))
    }

    /// See [`Node::register_region`].
    pub fn register_region(&self, memory: Vec<u8>, access: Access) -> Result<Region> {
        self.0
            .call(|node| Ok(node.register_region(memory, access)?))
    }

    /// [`Node::revoke`], waiting for the memory; that of an allocated region comes back empty.
    pub fn revoke(&self, region: Region) -> Result<Vec<u8>> {
        block_on(self.0.revoke(region))
    }

    /// [`Node::put`], waiting until the bytes are in the region.
    pub fn put(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: impl Into<Bytes>,
    ) -> Result<()> {
        block_on(self.0.put(peer, key, offset, data.into()))
    }

    /// [`Node::get`], waiting until all of `buffer` is filled.
    pub fn get(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: Vec<u8>,
    ) -> Result<Vec<u8>> {
        block_on(self.0.get(peer, key, offset, buffer))
    }

    /// [`Node::fetch_add`], waiting for the value from before.
    pub fn fetch_add(&self, peer: Peer, key: &RegionKey, offset: u64, amount: u64) -> Result<u64> {
        block_on(
            self.0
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
        block_on(self.0.atomic(peer, |node| {
            node.compare_swap(peer, key, offset, expected, new)
        }))
    }

    /// Opens this end of a byte stream, without waiting for the other.
    ///
    /// The n-th stream that this node opens to the peer on `channel` is joined to the n-th that
    /// the peer opens to it there. Channels have nothing to do with tags. A node's stream to
    /// itself reads what it writes.
    pub fn stream(&self, peer: Peer, channel: u16) -> Result<Stream> {
        End::open(&self.0, peer, channel).map(Stream::new)
    }

    /// [`Node::close`] for all clones. Calls that are waiting end with a completion or an error.
    ///
    /// The messages in the inbox, and those that still arrive, can be received afterwards.
    pub fn close(&self) -> Result<()> {
        block_on(self.0.close())
    }
}

impl fmt::Debug for SharedNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("SharedNode")
            .field(&self.address().identity().node())
            .finish()
    }
}
