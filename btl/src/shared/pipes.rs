//! All of a node's byte streams: pairing their ends, and moving their segments.

use std::collections::{BTreeMap, BTreeSet, HashMap, HashSet};
use std::io;
use std::net::Shutdown;
use std::task::{Poll, ready};

use super::pipe::{Pipe, PipeId, Segment, TAG, Violation};
use super::waiters::{Interest, Waiters};
use crate::snapshot::Awaited;
use crate::{Completion, Error, Node, OpId, Peer, Result, Tag};

/// How many streams a peer may open ahead of this node.
const MAX_UNOPENED: usize = 1 << 16;

pub(super) struct Pipes {
    window: usize,
    pipes: BTreeMap<PipeId, Pipe>,
    peers: HashMap<Peer, Pairing>,
    /// Those with credit or a shutdown to announce. The driver does it, so that neither reading
    /// nor dropping a stream ever waits for room.
    with_news: BTreeSet<PipeId>,
    /// Those whose handles are gone, kept until the peer has been told.
    released: BTreeSet<PipeId>,
    in_flight: HashSet<OpId>,
    /// Those whose last write found no credit, as the node has been told.
    blocked: HashSet<PipeId>,
    /// Those of them that are no longer blocked, which it has not.
    unblocked: Vec<PipeId>,
}

#[derive(Default)]
struct Pairing {
    channels: HashMap<u16, Opened>,
    /// The streams that only the peer has opened.
    unopened: usize,
    /// Those that only this node has, as far as it knows.
    ahead: usize,
    /// A lost segment may have belonged to any stream, so none can be trusted again.
    failure: Option<Error>,
}

/// How many streams each side has opened on one channel.
#[derive(Clone, Copy, Default)]
struct Opened {
    ours: u32,
    theirs: u32,
}

/// How far `count` is past `other`, or 0. Both wrap.
fn lead(count: u32, other: u32) -> usize {
    (count.wrapping_sub(other) as i32).max(0) as usize
}

impl Pairing {
    /// Changes a channel's counts, and keeps `ahead` in step.
    fn count(&mut self, channel: u16, change: impl FnOnce(&mut Opened)) {
        let opened = self.channels.entry(channel).or_default();
        self.ahead -= lead(opened.ours, opened.theirs);
        change(opened);
        self.ahead += lead(opened.ours, opened.theirs);
    }

    fn opened(&self, channel: u16) -> Opened {
        self.channels.get(&channel).copied().unwrap_or_default()
    }
}

impl Pipes {
    pub(super) fn new(window: usize) -> Self {
        Self {
            window,
            pipes: BTreeMap::new(),
            peers: HashMap::new(),
            with_news: BTreeSet::new(),
            released: BTreeSet::new(),
            in_flight: HashSet::new(),
            blocked: HashSet::new(),
            unblocked: Vec::new(),
        }
    }

    pub(super) fn open(&mut self, node: &mut Node, peer: Peer, channel: u16) -> Result<PipeId> {
        node.connect(peer)?;
        let pairing = self.peers.entry(peer).or_default();
        if let Some(error) = &pairing.failure {
            return Err(error.clone());
        }
        let Opened { ours, theirs } = pairing.opened(channel);
        if pairing.ahead == MAX_UNOPENED && lead(theirs, ours) == 0 {
            let limit = MAX_UNOPENED;
            return Err(Error::TooManyStreams { peer, limit });
        }
        let id = PipeId {
            peer,
            channel,
            serial: ours,
        };
        pairing.count(channel, |opened| opened.ours = ours.wrapping_add(1));
        pairing.unopened -= usize::from(self.pipes.contains_key(&id));
        self.pipes.entry(id).or_default().open(self.window);
        self.with_news.insert(id);
        Ok(id)
    }

    pub(super) fn read(
        &mut self,
        id: PipeId,
        room: usize,
        sink: impl FnMut(&[u8]),
    ) -> Poll<io::Result<usize>> {
        let pipe = self.held(id);
        let result = ready!(pipe.read(id.peer, room, sink));
        if pipe.has_news() {
            self.with_news.insert(id);
        }
        Poll::Ready(result)
    }

    pub(super) fn write(
        &mut self,
        node: &mut Node,
        id: PipeId,
        data: &[u8],
    ) -> Poll<io::Result<usize>> {
        match self.held(id).room(id.peer)?.min(data.len()) {
            0 if data.is_empty() => Poll::Ready(Ok(0)),
            0 => {
                let opened = self.peers.get(&id.peer).map(|it| it.opened(id.channel));
                let waits_for = match opened.is_some_and(|it| lead(it.theirs, id.serial) > 0) {
                    true => Awaited::StreamReader,
                    false => Awaited::StreamEnd,
                };
                self.report_unblocked(node);
                self.blocked.insert(id);
                node.note_blocked_write(id.peer, id.number(), Some((data.len(), waits_for)));
                Poll::Pending
            }
            len => match self.send(node, id, &data[..len]) {
                Err(error) if error.is_would_block() => Poll::Pending,
                result => Poll::Ready(result.map(|()| len).map_err(io::Error::from)),
            },
        }
    }

    pub(super) fn shut_down(&mut self, id: PipeId, how: Shutdown, waiters: &mut Waiters) {
        self.held(id).shut_down(how);
        if how != Shutdown::Read {
            self.unblock(id);
        }
        self.with_news.insert(id);
        waiters.wake(Interest::Readable(id));
        waiters.wake(Interest::Room(id.peer));
    }

    pub(super) fn reset(&mut self, id: PipeId, waiters: &mut Waiters) {
        self.held(id).reset();
        self.shut_down(id, Shutdown::Write, waiters);
    }

    /// The peers that have not been sent the reset of some stream.
    pub(super) fn with_untold_resets(&self) -> impl Iterator<Item = Peer> {
        let untold = |id: &&PipeId| self.pipes[id].has_untold_reset();
        self.with_news.iter().filter(untold).map(|id| id.peer)
    }

    /// The stream's last handle is gone.
    pub(super) fn release(&mut self, id: PipeId) {
        self.held(id).shut_down(Shutdown::Both);
        self.with_news.insert(id);
        self.released.insert(id);
        self.unblock(id);
    }

    fn unblock(&mut self, id: PipeId) {
        self.unblocked.extend(self.blocked.take(&id));
    }

    fn report_unblocked(&mut self, node: &mut Node) {
        for id in self.unblocked.drain(..) {
            node.note_blocked_write(id.peer, id.number(), None);
        }
    }

    pub(super) fn has_news(&self) -> bool {
        !self.with_news.is_empty()
    }

    /// Sends the news that there is room for. The rest stays for after the `Writable` event.
    pub(super) fn announce(&mut self, node: &mut Node) {
        self.report_unblocked(node);
        let mut full = None;
        for id in std::mem::take(&mut self.with_news) {
            // Any other error means that the peer is going, and its last event ends the stream.
            if self.held(id).has_news()
                && (full == Some(id.peer)
                    || self.send(node, id, &[]).is_err_and(|e| e.is_would_block()))
            {
                full = Some(id.peer);
                self.with_news.insert(id);
            } else if self.released.remove(&id) {
                self.pipes.remove(&id);
            }
        }
    }

    fn send(&mut self, node: &mut Node, id: PipeId, data: &[u8]) -> Result<()> {
        let pipe = self.held(id);
        let tag = if data.is_empty() { Tag::ADVISORY } else { TAG };
        let operation = node.send_owned(id.peer, tag, pipe.encode(id, data))?;
        pipe.sent(data.len());
        self.in_flight.insert(operation);
        Ok(())
    }

    fn held(&mut self, id: PipeId) -> &mut Pipe {
        self.pipes
            .get_mut(&id)
            .expect("an open stream stays in the table until it is released")
    }

    pub(super) fn on_segment(&mut self, peer: Peer, bytes: &[u8], waiters: &mut Waiters) {
        if let Err(violation) = self.accept(peer, bytes, waiters) {
            self.fail(
                peer,
                &Error::Transfer {
                    peer,
                    cause: violation.into(),
                },
                waiters,
            );
        }
    }

    fn accept(&mut self, peer: Peer, bytes: &[u8], waiters: &mut Waiters) -> Result<(), Violation> {
        let segment = Segment::decode(peer, bytes)?;
        let id = segment.id;
        let pairing = self.peers.entry(peer).or_default();
        pairing.count(id.channel, |opened| {
            let further = lead(id.serial.wrapping_add(1), opened.theirs);
            opened.theirs = opened.theirs.wrapping_add(further as u32);
        });
        if !self.pipes.contains_key(&id) {
            let was_released = lead(pairing.opened(id.channel).ours, id.serial) > 0;
            if was_released || pairing.failure.is_some() {
                return Ok(());
            }
            if pairing.unopened == MAX_UNOPENED {
                return Err(Violation::TooManyUnopened(MAX_UNOPENED));
            }
            pairing.unopened += 1;
        }
        self.pipes.entry(id).or_default().accept(&segment)?;
        waiters.wake(Interest::Readable(id));
        if segment.concerns_writer() {
            self.unblock(id);
            waiters.wake(Interest::Room(peer));
        }
        Ok(())
    }

    pub(super) fn on_completion(&mut self, completion: &Completion, waiters: &mut Waiters) {
        if self.in_flight.remove(&completion.id)
            && let (Some(peer), Err(error)) = (completion.peer, &completion.result)
            // A peer that is leaving may still have data on its way here.
            && !matches!(error, Error::PeerLeft { .. })
        {
            self.fail(peer, error, waiters);
        }
    }

    /// Ends every stream to the peer, and those that would be opened later.
    pub(super) fn fail(&mut self, peer: Peer, error: &Error, waiters: &mut Waiters) {
        self.peers
            .entry(peer)
            .or_default()
            .failure
            .get_or_insert_with(|| error.clone());
        let first = PipeId {
            peer,
            channel: 0,
            serial: 0,
        };
        let mut unopened = Vec::new();
        for (&id, pipe) in self
            .pipes
            .range_mut(first..)
            .take_while(|(id, _)| id.peer == peer)
        {
            pipe.fail(error);
            waiters.wake(Interest::Readable(id));
            unopened.extend((!pipe.is_open()).then_some(id));
        }
        for id in unopened {
            self.pipes.remove(&id);
        }
        waiters.wake(Interest::Room(peer));
    }

    /// As [`Pipes::fail`], for a peer of which nothing more will be heard.
    pub(super) fn forget(&mut self, peer: Peer, error: &Error, waiters: &mut Waiters) {
        self.fail(peer, error, waiters);
        self.peers.remove(&peer);
    }

    pub(super) fn fail_all(&mut self, error: &Error) {
        self.pipes.values_mut().for_each(|pipe| pipe.fail(error));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_peer_may_open_only_so_many_streams_ahead() {
        let (peer, mut pipes) = (Peer::for_tests(0), Pipes::new(1));
        let mut announce = |serial| {
            let id = PipeId {
                peer,
                channel: 0,
                serial: serial as u32,
            };
            let opening = Pipe::default().encode(id, &[]);
            pipes.on_segment(peer, &opening, &mut Waiters::default());
            (pipes.pipes.len(), pipes.peers[&peer].failure.is_some())
        };
        for serial in 0..MAX_UNOPENED {
            assert_eq!(announce(serial), (serial + 1, false));
        }
        assert_eq!(announce(MAX_UNOPENED), (0, true));
    }
}
