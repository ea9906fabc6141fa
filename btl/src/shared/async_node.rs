//! The handle for tokio's tasks.

use std::fmt;
use std::net::SocketAddr;
use std::pin::{Pin, pin};
use std::task::{Poll, ready};
use std::time::Duration;

use tokio::task::coop::poll_proceed;

use super::end::End;
use super::filter::Filter;
use super::handle::{Handle, Owner};
use super::panics::PanicWatch;
use super::{AsyncStream, Delivery};
use crate::service::{Client, Newcomer, Service};
use crate::transport::connect::HostPort;
use crate::{
    Access, Address, Buffer, Error, IntoBuffer, Node, Peer, Region, RegionKey, Result, Snapshot,
    Tag,
};

/// A cloneable handle on a [`Node`] for tokio, with the calls of
/// [`SharedNode`](super::SharedNode) as futures.
///
/// # Cancellation
///
/// Every future may be dropped at any point, and no memory is touched after it is freed.
///
/// | Dropped before it is ready | Effect |
/// |---|---|
/// | any `recv` or `accept` | no delivery, client or stream is lost |
/// | `send` | nothing was sent |
/// | `connect_to` | no peer is left behind |
/// | any other | it did not start, or it runs to its end and the result is discarded |
///
/// ```no_run
/// # use btl::shared::{AsyncNode, Delivery};
/// # async fn f(node: btl::Node) -> btl::Result<()> {
/// let node = AsyncNode::new(node)?;
/// while let Delivery::Message { peer, tag, data, .. } = node.recv().await? {
///     node.send(peer, tag, &data).await?;
/// }
/// node.close().await
/// # }
/// ```
#[derive(Clone)]
pub struct AsyncNode {
    handle: Owner,
    timeout: Option<Duration>,
}

impl AsyncNode {
    /// Takes over `node`, and spawns a task that drives it between the calls. That ends when the
    /// node is closed, or the last handle and stream are gone.
    ///
    /// The notes on [`SharedNode::new`](super::SharedNode::new) hold here too.
    ///
    /// # Errors
    ///
    /// [`Error::System`] outside a tokio runtime.
    ///
    /// # Panics
    ///
    /// As tokio does, if the runtime was built without `enable_io`.
    pub fn new(node: Node) -> Result<Self> {
        let runtime = tokio::runtime::Handle::try_current().map_err(|error| {
            Error::system("spawn the driver task", std::io::Error::other(error))
        })?;
        let (handle, driver) = Handle::new(node, Some(PanicWatch::new(runtime.id())))?;
        driver.spawn_task(&runtime)?;
        Ok(Self {
            handle: Owner::new(handle),
            timeout: None,
        })
    }

    /// A clone whose calls each wait at most `timeout`, and then fail with
    /// [`Error::TimedOut`]. An operation that had started goes on; [`abort`](Self::abort) ends it.
    ///
    /// In `del_procs` and `close` it takes the place of `btl.close_timeout`. The runtime needs
    /// `enable_time`.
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

    /// See [`SharedNode::listen`](super::SharedNode::listen).
    pub fn listen(
        &self,
        address: impl fmt::Display,
        service: Service,
    ) -> impl Future<Output = Result<SocketAddr>> + Send {
        let text = address.to_string();
        async move {
            let resolved = match HostPort::parse(&text) {
                Ok(place) => {
                    let found = tokio::net::lookup_host((place.host(), place.port())).await;
                    found.map(Vec::from_iter)
                }
                Err(_) => Err(std::io::ErrorKind::InvalidInput.into()),
            };
            (self.handle).call(|node| node.listen_resolved(&text, resolved, service))
        }
    }

    /// See [`Node::stop_listening`].
    pub fn stop_listening(&self) -> Result<()> {
        self.handle.call(Node::stop_listening)
    }

    /// See [`SharedNode::accept_client`](super::SharedNode::accept_client).
    pub async fn accept_client(&self) -> Result<(Peer, Newcomer)> {
        self.limit(self.handle.accept_client()).await
    }

    /// See [`Node::connect_to`].
    pub fn connect_to(
        &self,
        server: impl fmt::Display,
        client: Client,
    ) -> impl Future<Output = Result<Peer>> + Send {
        self.limit(self.handle.connect_to(server.to_string(), client))
    }

    /// See [`Node::del_procs`].
    pub async fn del_procs(&self, peers: &[Peer]) -> Result<()> {
        self.handle.del_procs(peers, self.timeout).await
    }

    /// See [`Node::abort`]. The calls that wait for the peer fail.
    pub fn abort(&self, peer: Peer) -> Result<()> {
        self.handle.abort(peer)
    }

    /// [`Node::abandon`] for all clones. Calls that are waiting fail.
    pub fn abandon(&self) {
        self.handle.abandon();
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
    pub async fn send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        let mut outcome = Ok(());
        self.handle.core()?;
        match self
            .run(self.handle.send((peer, tag, data), &mut outcome))
            .await
        {
            true => outcome,
            false => Err(self.timed_out()),
        }
    }

    /// [`Node::send`], which answers would-block if there is no room.
    pub fn try_send(&self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        self.handle.call(|node| node.send(peer, tag, data))
    }

    /// [`Node::send_owned`], waiting for its completion.
    ///
    /// A [`Buffer`] is returned. To use other bytes again, or a buffer after an error, keep a clone
    /// or a [share](Buffer::share).
    pub async fn send_owned<B: IntoBuffer>(
        &self,
        peer: Peer,
        tag: Tag,
        data: B,
    ) -> Result<B::Done> {
        self.limit(self.handle.send_owned(peer, tag, &[], data))
            .await
    }

    /// [`Node::send_with_header`], waiting as [`send_owned`](Self::send_owned) does.
    pub async fn send_with_header<B: IntoBuffer>(
        &self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: B,
    ) -> Result<B::Done> {
        self.limit(self.handle.send_owned(peer, tag, header, payload))
            .await
    }

    /// Gives the inbox a buffer for one long message, which then comes as [`Delivery::Landed`].
    ///
    /// A message takes the smallest that fits it. If none does, it comes as any other.
    pub fn provide(&self, buffer: Buffer) -> Result<()> {
        self.handle.provide(buffer)
    }

    /// See [`SharedNode::recv`](super::SharedNode::recv).
    pub fn recv(&self) -> impl Future<Output = Result<Delivery>> + Send {
        self.receive(Filter::Any)
    }

    /// See [`SharedNode::recv_from`](super::SharedNode::recv_from).
    pub fn recv_from(&self, peer: Peer) -> impl Future<Output = Result<Delivery>> + Send {
        self.receive(Filter::Peer(peer, None))
    }

    /// See [`SharedNode::recv_tagged`](super::SharedNode::recv_tagged).
    pub fn recv_tagged(&self, tag: Tag) -> impl Future<Output = Result<Delivery>> + Send {
        self.receive(Filter::Tag(tag))
    }

    /// See [`SharedNode::recv_tagged_from`](super::SharedNode::recv_tagged_from).
    pub fn recv_tagged_from(
        &self,
        peer: Peer,
        tag: Tag,
    ) -> impl Future<Output = Result<Delivery>> + Send {
        self.receive(Filter::Peer(peer, Some(tag)))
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
    pub async fn revoke(&self, region: Region) -> Result<Vec<u8>> {
        let memory = self.revoke_within(region, None).await?;
        Ok(memory.into_vec())
    }

    /// [`Node::revoke_within`], waiting for the memory; that of an allocated region is empty.
    pub async fn revoke_within(
        &self,
        region: Region,
        timeout: impl Into<Option<Duration>>,
    ) -> Result<Buffer> {
        self.limit(self.handle.revoke(region, timeout.into())).await
    }

    /// [`Node::wait_for_change`]. It looks at the word once a millisecond. The runtime needs
    /// `enable_time`.
    pub async fn wait_for_change(&self, region: &Region, offset: usize, old: u64) -> Result<u64> {
        self.limit(async {
            loop {
                match self.handle.changed_word(region, offset, old)? {
                    Some(value) => return Ok(value),
                    None => tokio::time::sleep(Region::LOOK_INTERVAL).await,
                }
            }
        })
        .await
    }

    /// [`Node::put`], waiting until the bytes are in the region. A [`Buffer`] is returned.
    pub async fn put<B: IntoBuffer>(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: B,
    ) -> Result<B::Done> {
        self.limit(self.handle.put(peer, key, offset, data)).await
    }

    /// [`Node::get`], waiting until all of `buffer` is filled.
    pub async fn get<B: Into<Buffer> + From<Buffer>>(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: B,
    ) -> Result<B> {
        self.limit(self.handle.get(peer, key, offset, buffer)).await
    }

    /// [`Node::fetch_add`], waiting for the value from before.
    pub async fn fetch_add(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        amount: u64,
    ) -> Result<u64> {
        self.limit(
            self.handle
                .atomic(peer, |node| node.fetch_add(peer, key, offset, amount)),
        )
        .await
    }

    /// [`Node::compare_swap`], waiting for the value from before.
    pub async fn compare_swap(
        &self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Result<u64> {
        self.limit(self.handle.atomic(peer, |node| {
            node.compare_swap(peer, key, offset, expected, new)
        }))
        .await
    }

    /// See [`SharedNode::stream`](super::SharedNode::stream).
    pub fn stream(&self, peer: Peer, channel: u16) -> Result<AsyncStream> {
        End::open(&self.handle, peer, channel).map(AsyncStream::new)
    }

    /// See [`SharedNode::accept_stream`](super::SharedNode::accept_stream).
    pub async fn accept_stream(&self, channel: u16) -> Result<AsyncStream> {
        let end = self.limit(End::accept(&self.handle, channel)).await;
        end.map(AsyncStream::new)
    }

    /// [`Node::close`] for all clones. Calls that are waiting end with a completion or an error.
    pub async fn close(&self) -> Result<()> {
        self.handle.close(self.timeout).await
    }

    #[inline(always)]
    async fn receive(&self, filter: Filter) -> Result<Delivery> {
        let mut outcome = Err(Error::Closed);
        self.handle.core()?;
        match self.run(self.handle.recv(filter, &mut outcome)).await {
            true => outcome,
            false => Err(self.timed_out()),
        }
    }

    async fn limit<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let mut outcome = Err(self.timed_out());
        self.run(pin!(async { outcome = call.await })).await;
        outcome
    }

    /// Runs a call to its end, and answers `false` if the timeout came first.
    #[inline(always)]
    fn run(&self, mut call: impl Future<Output = ()> + Unpin) -> impl Future<Output = bool> {
        let (timeout, mut timer) = (self.timeout, None);
        std::future::poll_fn(move |cx| {
            // A fast peer never makes a call wait, and the loop around it would starve other tasks.
            let budget = ready!(poll_proceed(cx));
            if Pin::new(&mut call).poll(cx).is_ready() {
                budget.made_progress();
                return Poll::Ready(true);
            }
            let Some(timeout) = timeout else {
                return Poll::Pending;
            };
            let timer = timer.get_or_insert_with(|| Box::pin(tokio::time::sleep(timeout)));
            timer.as_mut().poll(cx).map(|()| false)
        })
    }

    fn timed_out(&self) -> Error {
        let timeout = self.timeout.unwrap_or_default();
        Error::TimedOut { timeout }
    }
}

impl fmt::Debug for AsyncNode {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("AsyncNode")
            .field(&self.address().identity().node())
            .finish()
    }
}
