//! Starting operations, from a call on the node or from inside its handler.

use std::cell::{RefCell, RefMut};
use std::fmt;

use bytes::Bytes;

use super::Node;
use crate::protocol::{Atomic, Detail, Engine, Extras, Target, Task};
use crate::region::{Approach, Span};
use crate::{Access, Buffer, Error, IntoBuffer, OpId, Peer, RegionKey, Rejected, Result, Tag};

/// The calls of a [`Node`] that start something, for where the node itself is out of reach.
///
/// A handler gets one from [`Node::drive`] or [`Message::operations`](crate::Message::operations).
/// What it starts is on its way before the call that runs the handler returns.
/// [`Node::with_context`] gives one whose operations carry a word of the caller's.
pub struct Operations<'a> {
    via: Via<'a>,
    context: u64,
}

enum Via<'a> {
    Node(&'a mut Node),
    /// No transport can be called, so operations wait for their peer's turn.
    Handler(&'a dyn LendEngine),
}

/// The engine, as a handler's [`Operations`] and its message share it. It is a trait so that those
/// need only one lifetime.
pub(super) trait LendEngine {
    fn engine(&self) -> RefMut<'_, Engine>;
}

impl LendEngine for RefCell<&mut Engine> {
    fn engine(&self) -> RefMut<'_, Engine> {
        RefMut::map(self.borrow_mut(), |engine| &mut **engine)
    }
}

impl Node {
    /// Has the completions of the operations that are started through the result return `context`,
    /// which can index the caller's own table of requests.
    ///
    /// ```
    /// # fn f(node: &mut btl::Node, peer: btl::Peer, key: &btl::RegionKey) -> btl::Result<()> {
    /// node.with_context(7).get(peer, key, 0, vec![0; 4096])?;
    /// # Ok(()) }
    /// ```
    #[inline]
    pub fn with_context(&mut self, context: u64) -> Operations<'_> {
        let via = Via::Node(self);
        Operations { via, context }
    }
}

impl<'a> Operations<'a> {
    #[inline(always)]
    pub(super) fn in_handler(engine: &'a dyn LendEngine) -> Self {
        let via = Via::Handler(engine);
        Self { via, context: 0 }
    }

    /// See [`Node::with_context`].
    pub fn with_context(&mut self, context: u64) -> Operations<'_> {
        let via = match &mut self.via {
            Via::Node(node) => Via::Node(node),
            Via::Handler(engine) => Via::Handler(*engine),
        };
        Operations { via, context }
    }

    /// See [`Node::send`].
    pub fn send(&mut self, peer: Peer, tag: Tag, data: &[u8]) -> Result<()> {
        match &mut self.via {
            Via::Node(node) => node.send(peer, tag, data),
            Via::Handler(engine) => engine.engine().send_later(peer, tag, data),
        }
    }

    /// See [`Node::send_owned`].
    pub fn send_owned<B: IntoBuffer>(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: B,
    ) -> Result<OpId, Rejected<B::Rejected>> {
        self.send_with_header(peer, tag, &[], data)
    }

    /// See [`Node::send_with_header`].
    pub fn send_with_header<B: IntoBuffer>(
        &mut self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        payload: B,
    ) -> Result<OpId, Rejected<B::Rejected>> {
        let started = self.send_buffer(peer, tag, header, payload.into_buffer());
        started.map_err(|rejected| rejected.map(B::rejected))
    }

    /// See [`Node::send_vectored`].
    pub fn send_vectored(
        &mut self,
        peer: Peer,
        tag: Tag,
        pieces: Vec<Bytes>,
    ) -> Result<OpId, Rejected<Vec<Bytes>>> {
        let started = self.send_buffer(peer, tag, &[], Buffer::of_pieces(pieces));
        started.map_err(|rejected| rejected.map(Buffer::into_pieces))
    }

    /// See [`Node::put`].
    pub fn put<B: IntoBuffer>(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        data: B,
    ) -> Result<OpId, Rejected<B::Rejected>> {
        let data = data.into_buffer();
        let span = Span::new(offset, data.len(), Access::WRITE);
        let task = |target, data| Task::Put { target, data };
        let started = self.start_at(peer, key, span, data, task);
        started.map_err(|rejected| rejected.map(B::rejected))
    }

    /// See [`Node::get`].
    pub fn get<B: Into<Buffer> + From<Buffer>>(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        buffer: B,
    ) -> Result<OpId, Rejected<B>> {
        let mut buffer: Buffer = buffer.into();
        buffer.settle();
        let span = Span::new(offset, buffer.len(), Access::READ);
        let task = |target, buffer| Task::Get { target, buffer };
        let error = Error::ReadOnly;
        let started = match buffer.is_writable() {
            true => self.start_at(peer, key, span, buffer, task),
            false => Err(Rejected { error, buffer }),
        };
        started.map_err(|rejected| rejected.map(B::from))
    }

    /// See [`Node::fetch_add`].
    pub fn fetch_add(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        amount: u64,
    ) -> Result<OpId> {
        self.atomic(peer, key, offset, Atomic::FetchAdd(amount))
    }

    /// See [`Node::compare_swap`].
    pub fn compare_swap(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        offset: u64,
        expected: u64,
        new: u64,
    ) -> Result<OpId> {
        self.atomic(peer, key, offset, Atomic::CompareSwap { expected, new })
    }

    /// See [`Node::flush`].
    pub fn flush(&mut self, peer: Peer) -> Result<OpId> {
        self.admit(|engine| engine.claim_room(peer, None))?;
        Ok(self.start(peer, Task::Flush, None))
    }

    fn send_buffer(
        &mut self,
        peer: Peer,
        tag: Tag,
        header: &[u8],
        buffer: Buffer,
    ) -> Result<OpId, Rejected<Buffer>> {
        let len = buffer.len();
        let admitted = self.admit(|engine| {
            engine.check_header(header.len())?;
            engine.check_length(peer, len)?;
            engine.claim_room(peer, Some(tag))
        });
        if let Err(error) = admitted {
            return Err(Rejected { error, buffer });
        }
        let detail = (!header.is_empty()).then(|| Detail::Header(header.to_vec()).into());
        let source = buffer.into();
        Ok(self.start(peer, Task::Send { tag, len, source }, detail))
    }

    fn atomic(&mut self, peer: Peer, key: &RegionKey, offset: u64, atomic: Atomic) -> Result<OpId> {
        let span = Span::new(offset, 8, Access::ATOMIC);
        let task = |target, ()| Task::Atomic { target, atomic };
        Ok(self.start_at(peer, key, span, (), task)?)
    }

    /// Starts a one-sided operation on `buffer`, or hands that back.
    fn start_at<B>(
        &mut self,
        peer: Peer,
        key: &RegionKey,
        span: Span,
        buffer: B,
        task: impl FnOnce(Target, B) -> Task,
    ) -> Result<OpId, Rejected<B>> {
        let admitted = self.admit(|engine| {
            engine.check_key(peer, key, span)?;
            engine.claim_room(peer, None)
        });
        if let Err(error) = admitted {
            return Err(Rejected { error, buffer });
        }
        let is_plain = matches!(&key.approach, Approach::Attach(steps) if steps.is_empty());
        let detail = (!is_plain).then(|| Detail::Approach(key.approach).into());
        Ok(self.start(peer, task(Target::new(key, span), buffer), detail))
    }

    #[inline]
    fn admit(&mut self, check: impl FnOnce(&mut Engine) -> Result<()>) -> Result<()> {
        match &mut self.via {
            Via::Node(node) => node.begin_call().and_then(|()| check(&mut node.engine)),
            Via::Handler(engine) => {
                let engine = &mut *engine.engine();
                engine.process().check()?;
                check(engine)
            }
        }
    }

    #[inline]
    fn start(&mut self, peer: Peer, task: Task, detail: Option<Box<Detail>>) -> OpId {
        let context = self.context;
        let extras = Extras { context, detail };
        match &mut self.via {
            Via::Node(node) => node.start(peer, task, extras),
            Via::Handler(engine) => engine.engine().submit(peer, task, extras),
        }
    }
}

impl fmt::Debug for Operations<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Operations(context {})", self.context)
    }
}
