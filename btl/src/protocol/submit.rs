//! Accepting messages and operations into a peer's queue, within its bounds.

use super::flow::{Flow, Item, Throttling};
use super::frame::{self, Frame, Header};
use super::link::{Link, State};
use super::op::{Source, Stage, Task};
use super::outbound::Wire;
use super::{Engine, Shared, batch};
use crate::transport::Module;
use crate::{Error, OpId, Peer, Result, Tag};

/// Operations that finish on the spot would pile up completions without end for a caller that
/// never collects them.
const MAX_UNCOLLECTED: usize = 16_384;

impl Flow {
    fn queued_bytes(&self) -> usize {
        self.messages.size() + self.copied
    }

    fn has_room(&self, shared: &Shared, bytes: usize) -> bool {
        let queued = self.queued_bytes();
        (bytes == 0 || queued == 0 || queued + bytes <= shared.config.queue_limit)
            && self.ops.len() < shared.config.max_operations
            && shared.ready.len() < MAX_UNCOLLECTED
    }

    /// Whether a caller that got would-block should hear that it may retry. Waiting until the
    /// queue is half empty lets each retry send a run of messages rather than one.
    pub(crate) fn is_writable_again(&self, shared: &Shared) -> bool {
        self.blocked.is_some_and(|bytes| {
            self.has_room(shared, bytes)
                && (bytes == 0 || self.queued_bytes() <= shared.config.queue_limit / 2)
        })
    }

    fn enqueue(&mut self, shared: &mut Shared, task: Task) -> OpId {
        let id = self.ops.insert(&mut shared.serial, task);
        self.queue.push_back(Item::Op(id));
        self.queued_ops += 1;
        id
    }

    fn enqueue_short(&mut self, tag: Tag, data: &[u8]) {
        self.messages.push(frame::message(tag), data);
        match self.queue.back_mut() {
            Some(Item::Messages(count)) => *count += 1,
            _ => self.queue.push_back(Item::Messages(1)),
        }
    }

    /// Sends what the transport takes of a long message straight from the caller's slice, and
    /// queues a copy of the rest.
    fn enqueue_long(&mut self, shared: &mut Shared, tag: Tag, data: &[u8], wire: Option<Wire<'_>>) {
        let (len, source) = (data.len(), Source::Copied(Vec::new()));
        let id = self.enqueue(shared, Task::Send { tag, len, source });
        let (mut stage, mut rest) = (Stage::Queued, data);
        let header = Header {
            id,
            tag,
            len: len as u64,
        };
        if let Some(mut wire) = wire
            && wire.send_ahead(Frame::Announce(header))
        {
            for chunk in data.chunks(self.limits.max_frame) {
                if !wire.send(frame::BODY, chunk) {
                    break;
                }
                rest = &rest[chunk.len()..];
            }
            wire.module.flush();
            stage = Stage::Streaming(len - rest.len());
        }
        if rest.is_empty() {
            stage = Stage::Sent;
            self.dequeue_op();
        }
        if let Some(op) = self.ops.get_mut(id) {
            self.copied += rest.len();
            op.stage = stage;
            op.task = Task::Send {
                tag,
                len,
                source: Source::Copied(rest.to_vec()),
            };
        }
    }
}

impl Link {
    /// Answers would-block unless there is room for one more operation with `bytes` to copy.
    fn claim_room(&mut self, shared: &mut Shared, bytes: usize) -> Result<()> {
        let flow = self.flow();
        flow.list(shared);
        if flow.has_room(shared, bytes) {
            return Ok(());
        }
        flow.blocked = Some(bytes.max(flow.blocked.unwrap_or(0)));
        self.traffic.stalls += 1;
        Err(Error::WouldBlock { peer: self.peer })
    }
}

impl Engine {
    pub(crate) fn check_length(&self, peer: Peer, len: usize) -> Result<()> {
        let limit = self.shared.config.message_limit;
        if len <= limit {
            return Ok(());
        }
        Err(Error::MessageTooLarge {
            peer,
            len: len as u64,
            limit: limit as u64,
        })
    }

    /// Accepts a message by copying what cannot go out now. A handler has no `module` to offer,
    /// because the module is running it.
    pub(crate) fn send(
        &mut self,
        peer: Peer,
        tag: Tag,
        data: &[u8],
        module: Option<&mut dyn Module>,
    ) -> Result<()> {
        self.check_length(peer, data.len())?;
        let link = self.links.open(peer)?;
        let mut wire = module
            .filter(|_| link.direct_below > 0)
            .map(|module| Wire::new(module, peer));
        let short = data.len() <= link.flow().limits.eager_limit;
        if !(short
            && wire
                .as_mut()
                .is_some_and(|wire| wire.send(frame::message(tag), data)))
        {
            link.claim_room(&mut self.shared, data.len().max(1))?;
            // Before the connection is up the eager limit is unknown, and may well be higher.
            match short {
                true => link.flow().enqueue_short(tag, data),
                false => link.flow().enqueue_long(&mut self.shared, tag, data, wire),
            }
            link.refresh();
        }
        link.traffic.count_sent(data.len());
        Ok(())
    }

    /// Passes on the frame of a batch. Its messages have been accepted, so they join the queue if
    /// the transport has no room, whatever the queue's limit.
    pub(crate) fn send_batch(&mut self, peer: Peer, frame: &[u8], module: &mut dyn Module) {
        if let Some(link) = self.links.get_mut(peer)
            && !(link.direct_below > 0 && module.send(peer, frame::BATCH, frame))
        {
            let flow = link.flow();
            batch::unpack(frame, |tag, data| flow.enqueue_short(tag, data))
                .expect("this node packed the batch");
            flow.list(&mut self.shared);
            link.refresh();
        }
    }

    /// Whether [`Engine::submit`] may be called. It is apart so that a caller who is turned away
    /// keeps the buffer.
    pub(crate) fn claim_room(&mut self, peer: Peer) -> Result<()> {
        self.links.open(peer)?.claim_room(&mut self.shared, 0)
    }

    pub(crate) fn submit(&mut self, peer: Peer, task: Task) -> OpId {
        let link = self.links.get_mut(peer).expect("claim_room found the peer");
        match &task {
            Task::Send { len, .. } => link.traffic.count_sent(*len),
            task => link
                .traffic
                .count_one_sided(task.target().map(|(target, _)| target.len)),
        }
        link.direct_below = 0;
        link.flow().enqueue(&mut self.shared, task)
    }

    /// Changes why new messages from the peer are unwanted; the peer hears if that changes whether.
    pub(crate) fn throttle(&mut self, peer: Peer, change: impl FnOnce(&mut Throttling)) {
        if let Some(link) = self.links.get_mut(peer)
            && !matches!(link.state, State::Ended(_))
        {
            let flow = link.flow();
            change(&mut flow.throttling);
            flow.list(&mut self.shared);
        }
    }
}
