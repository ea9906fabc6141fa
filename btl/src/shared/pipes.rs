//! All of a node's byte streams: opening and ending them, and moving their segments.

mod writing;

use std::collections::BTreeMap;
use std::io;
use std::net::Shutdown;
use std::task::{Poll, ready};

use super::node_state::NodeState;
use super::pairing::{MAX_UNOPENED, Opened, Pairing, lead};
use super::pipe::{Control, DATA, Pipe, PipeId, Reader, Violation};
use super::unread::{Chunk, Spares};
use super::waiters::{WaitFor, Waiters};
use crate::{Error, Node, Peer, Result, Tag};

pub(super) struct Pipes {
    window: usize,
    pipes: BTreeMap<PipeId, Pipe>,
    peers: BTreeMap<Peer, Pairing>,
    /// The streams that only the peer has opened, by channel and then in order of arrival.
    backlog: BTreeMap<(u16, u64), PipeId>,
    /// Their places in that order.
    arrivals: BTreeMap<PipeId, u64>,
    arrived: u64,
    /// Those whose writes no longer wait, which the node has yet to be told.
    unblocked: Vec<PipeId>,
    /// The peers whose queues more streams wait for, likewise.
    still_stalled: Vec<Peer>,
    spares: Spares,
    /// Where short slices of a write are joined.
    gathered: Vec<u8>,
}

/// The first stream to a peer.
fn first_of(peer: Peer) -> PipeId {
    let (channel, serial) = (0, 0);
    PipeId {
        peer,
        channel,
        serial,
    }
}

fn held(pipes: &mut BTreeMap<PipeId, Pipe>, id: PipeId) -> &mut Pipe {
    let pipe = pipes.get_mut(&id);
    pipe.expect("an open stream stays in the table until it is released")
}

impl Pipes {
    pub(super) fn new(window: usize) -> Self {
        Self {
            window,
            pipes: BTreeMap::new(),
            peers: BTreeMap::new(),
            backlog: BTreeMap::new(),
            arrivals: BTreeMap::new(),
            arrived: 0,
            unblocked: Vec::new(),
            still_stalled: Vec::new(),
            spares: Spares::default(),
            gathered: Vec::new(),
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
        pairing.open += 1;
        pairing.unopened -= usize::from(self.pipes.contains_key(&id));
        self.leave_backlog(id);
        self.pipes.entry(id).or_default().open(self.window);
        self.tell(node, id);
        Ok(id)
    }

    /// Opens this end of the stream on `channel` that has waited longest.
    pub(super) fn accept(
        &mut self,
        node_state: &mut NodeState,
        channel: u16,
    ) -> Result<Option<PipeId>> {
        node_state.check_running()?;
        while let Some((&(_, arrival), &id)) = self
            .backlog
            .range((channel, 0)..=(channel, u64::MAX))
            .next()
        {
            self.leave_backlog(id);
            let (node, pairing) = (node_state.node()?, self.peers.entry(id.peer).or_default());
            // Only a faulty client opens stream after stream and reads none of the answers.
            if id.peer.is_client() && node.queued_segments(id.peer) > 4 * MAX_UNOPENED {
                let _ = node.abort(id.peer);
            } else if id.peer.is_client() && pairing.holds_back(arrival) {
                pairing.held_back.insert(arrival, id);
            // If this fails the peer is leaving. No data is lost, since it has had no credit to
            // write with.
            } else if let Ok(id) = self.open(node, id.peer, channel) {
                return Ok(Some(id));
            }
        }
        Ok(None)
    }

    fn join_backlog(&mut self, arrival: u64, id: PipeId, waiters: &mut Waiters) {
        self.backlog.insert((id.channel, arrival), id);
        self.arrivals.insert(id, arrival);
        waiters.wake_one(WaitFor::Stream(id.channel));
    }

    fn leave_backlog(&mut self, id: PipeId) {
        if let Some(arrival) = self.arrivals.remove(&id) {
            self.backlog.remove(&(id.channel, arrival));
        }
    }

    /// Hands `reader` the bytes that have landed, and answers whether to look for more in the
    /// transport.
    #[inline]
    pub(super) fn read_landed(&mut self, reader: &mut Reader<'_>) -> bool {
        let pipe = held(&mut self.pipes, reader.id);
        reader.len += pipe.take(reader.room(), &mut self.spares, &mut *reader.sink);
        reader.room() > 0 && std::mem::take(&mut pipe.is_flowing)
    }

    /// Ends a read, and gives back its credit.
    #[inline]
    pub(super) fn finish_read(
        &mut self,
        node_state: &mut NodeState,
        reader: &Reader<'_>,
    ) -> Poll<io::Result<usize>> {
        let pipe = held(&mut self.pipes, reader.id);
        if reader.len == 0 && reader.room() > 0 {
            ready!(pipe.readable(reader.id.peer))?;
        } else if pipe.has_control_due()
            && let Ok(node) = node_state.node()
        {
            self.tell(node, reader.id);
        }
        Poll::Ready(Ok(reader.len))
    }

    /// The chunk with the next unread bytes, and where those start. `None` at the end.
    pub(super) fn peek(&mut self, id: PipeId) -> Poll<io::Result<Option<(Chunk, usize)>>> {
        let pipe = held(&mut self.pipes, id);
        ready!(pipe.readable(id.peer))?;
        Poll::Ready(Ok(pipe
            .unread
            .first()
            .map(|(chunk, at)| (chunk.clone(), at))))
    }

    /// With `resets`, the writing direction ends as a failure unless it has ended already.
    pub(super) fn shut_down(
        &mut self,
        node_state: &mut NodeState,
        id: PipeId,
        (how, resets): (Shutdown, bool),
        waiters: &mut Waiters,
    ) {
        let pipe = held(&mut self.pipes, id);
        if resets {
            pipe.reset();
        }
        pipe.shut_down(how);
        let has_control_due = pipe.has_control_due();
        if how != Shutdown::Read {
            self.unblock(id, waiters);
        }
        waiters.wake(WaitFor::Readable(id));
        if let Ok(node) = node_state.node_while_closing() {
            self.follow_up(node);
            if has_control_due {
                self.tell(node, id);
            }
        }
    }

    /// The stream's last handle is gone.
    pub(super) fn release(
        &mut self,
        node_state: &mut NodeState,
        id: PipeId,
        waiters: &mut Waiters,
    ) {
        self.shut_down(node_state, id, (Shutdown::Both, false), waiters);
        self.pipes.remove(&id);
        let Some(pairing) = self.peers.get_mut(&id.peer) else {
            return;
        };
        pairing.open = pairing.open.saturating_sub(1);
        let mut held_back = std::iter::from_fn(|| pairing.held_back.pop_first());
        let is_unopened = |id| self.pipes.get(&id).is_some_and(|pipe| !pipe.is_open());
        if let Some((arrival, id)) = held_back.find(|it| is_unopened(it.1)) {
            self.join_backlog(arrival, id, waiters);
        }
    }

    /// Sends the stream's credit and state.
    fn tell(&mut self, node: &mut Node, id: PipeId) {
        // An error means that the peer is going, and its last event ends the stream.
        let _ = self.select(node, id);
        node.flush_segments();
    }

    /// Sends a control segment, after which data is this stream's.
    fn select(&mut self, node: &mut Node, id: PipeId) -> Result<()> {
        let control = held(&mut self.pipes, id).tell(id);
        node.send_segment(id.peer, Tag::ADVISORY, &control)?;
        self.peers.entry(id.peer).or_default().sending = Some(id);
        Ok(())
    }

    /// Takes in a segment. Data for `reader` goes straight to it.
    pub(super) fn on_segment(
        &mut self,
        (peer, tag, bytes): (Peer, Tag, &[u8]),
        reader: Option<&mut Reader<'_>>,
        waiters: &mut Waiters,
    ) {
        let taken = match tag {
            DATA => self.on_data(peer, bytes, reader, waiters),
            _ => Control::decode(peer, bytes).and_then(|it| self.on_control(&it, waiters)),
        };
        if let Err(violation) = taken {
            let cause = violation.into();
            self.fail(peer, &Error::Transfer { peer, cause }, waiters);
        }
    }

    fn on_data(
        &mut self,
        peer: Peer,
        data: &[u8],
        reader: Option<&mut Reader<'_>>,
        waiters: &mut Waiters,
    ) -> Result<(), Violation> {
        let id = self.peers.get(&peer).and_then(|pairing| pairing.receiving);
        let id = id.ok_or(Violation::Overrun)?;
        // If it is not there, this end has been dropped.
        if let Some(pipe) = self.pipes.get_mut(&id) {
            let (was_empty, reader) = (pipe.unread.is_empty(), reader.filter(|it| it.id == id));
            pipe.on_data(data, &mut self.spares, |data| {
                reader.map_or(0, |it| it.take(data))
            })?;
            if was_empty && !pipe.unread.is_empty() {
                waiters.wake(WaitFor::Readable(id));
            }
        }
        Ok(())
    }

    fn on_control(&mut self, control: &Control, waiters: &mut Waiters) -> Result<(), Violation> {
        let id = control.id;
        let pairing = self.peers.entry(id.peer).or_default();
        pairing.receiving = Some(id);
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
            (pairing.unopened, self.arrived) = (pairing.unopened + 1, self.arrived + 1);
            self.join_backlog(self.arrived, id, waiters);
        }
        self.pipes.entry(id).or_default().on_control(control);
        if control.concerns_reader() {
            waiters.wake(WaitFor::Readable(id));
        }
        if control.concerns_writer() {
            self.unblock(id, waiters);
        }
        Ok(())
    }

    fn of_peer(&self, peer: Peer) -> Vec<PipeId> {
        let ids = self.pipes.range(first_of(peer)..).map(|(&id, _)| id);
        ids.take_while(|id| id.peer == peer).collect()
    }

    /// Ends every stream to the peer, and those that would be opened later.
    fn fail(&mut self, peer: Peer, error: &Error, waiters: &mut Waiters) {
        let failure = &mut self.peers.entry(peer).or_default().failure;
        failure.get_or_insert_with(|| error.clone());
        for id in self.of_peer(peer) {
            self.unblock(id, waiters);
            waiters.wake(WaitFor::Readable(id));
            let pipe = held(&mut self.pipes, id);
            pipe.fail(error);
            if !pipe.is_open() {
                self.pipes.remove(&id);
                self.leave_backlog(id);
            }
        }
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
            let opening = Pipe::default().tell(id);
            pipes.on_segment(
                (peer, Tag::ADVISORY, &opening),
                None,
                &mut Waiters::default(),
            );
            assert_eq!(pipes.backlog.len(), pipes.pipes.len());
            (pipes.pipes.len(), pipes.peers[&peer].failure.is_some())
        };
        for serial in 0..MAX_UNOPENED {
            assert_eq!(announce(serial), (serial + 1, false));
        }
        assert_eq!(announce(MAX_UNOPENED), (0, true));
    }
}
