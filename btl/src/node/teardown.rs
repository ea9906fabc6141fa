//! Deleting peers and closing the node: deliver first, then say goodbye, then release.

use std::collections::HashSet;

use super::Node;
use crate::event::Pending;
use crate::help::show;
use crate::protocol::{Frame, Leaving, State};
use crate::{Error, Event, HELP, Peer, Result};

/// While a deletion blocks, other peers' messages are put aside. Past this many bytes of them,
/// each sender is throttled.
const ASIDE_LIMIT: usize = 4 << 20;

impl Node {
    /// Deletes peers: delivers what was accepted for them, tells them, and releases all they used.
    ///
    /// It blocks until that is done, for at most `btl.close_timeout`. Events that come up meanwhile,
    /// the completions of these peers' operations among them, are kept for the next `progress`,
    /// and long messages land in memory of the layer's, whatever `btl.allocation_limit` says. To
    /// handle them yourself use [`Node::begin_del_procs`], which does not block.
    ///
    /// A message from [`Node::send`] counts as delivered once the peer will get it without this
    /// node's help. To know that the peer has taken a long one, use [`Node::send_owned`].
    ///
    /// # Errors
    ///
    /// [`Error::StalePeer`], and nothing is deleted. Or the first reason why something was not
    /// delivered, such as [`Error::CloseTimeout`]; then all the peers are deleted nonetheless.
    pub fn del_procs(&mut self, peers: &[Peer]) -> Result<()> {
        self.begin_del_procs(peers)?;
        let (mut aside, mut aside_bytes, mut throttled) = (Vec::new(), 0, HashSet::new());
        // The caller has no chance to name buffers, and must not lose messages for that.
        let limit = std::mem::replace(&mut self.engine.shared.config.allocation_limit, usize::MAX);
        let result = self.await_deletions(peers, |event| {
            if let Event::Message(message) = &event {
                aside_bytes += message.data().len() + size_of::<Pending>();
                if aside_bytes > ASIDE_LIMIT && throttled.insert(message.peer()) {
                    message.throttle_sender_while_deleting();
                }
            }
            aside.extend(event.into_pending());
        });
        self.engine.shared.config.allocation_limit = limit;
        for event in aside.into_iter().rev() {
            self.engine.shared.ready.push_front(event);
        }
        for peer in throttled {
            self.engine.throttle(peer, |why| why.by_deletion = false);
        }
        result
    }

    /// Starts deleting peers, as [`Node::del_procs`] does, and returns at once.
    ///
    /// They take no new operations. Each gets an [`Event::Deleted`] when it is gone.
    ///
    /// # Errors
    ///
    /// [`Error::StalePeer`], and nothing is deleted.
    pub fn begin_del_procs(&mut self, peers: &[Peer]) -> Result<()> {
        peers
            .iter()
            .try_for_each(|&peer| self.engine.links.checked(peer).map(drop))?;
        self.end_batch();
        let shared = &mut self.engine.shared;
        let deadline = shared.clock.now() + shared.config.close_timeout;
        for &peer in peers {
            if let Some(link) = self
                .engine
                .links
                .get_mut(peer)
                .filter(|link| link.leaving.is_none())
            {
                link.leaving = Some(Leaving {
                    deadline,
                    said_goodbye: false,
                });
                link.direct_below = 0;
                if let Some(flow) = &mut link.flow {
                    flow.blocked = None;
                    flow.list(shared);
                }
                self.leaving.push(peer);
            }
        }
        shared.moved = true;
        Ok(())
    }

    /// Deletes all peers, as [`Node::del_procs`] does, and releases everything.
    ///
    /// Dropping the node does the same, but can only warn of what was not delivered.
    pub fn close(self) -> Result<()> {
        self.close_with(|_| {})
    }

    /// [`Node::close`] with a handler for the last events, among them the completion of every
    /// operation that is still in flight.
    pub fn close_with(mut self, handler: impl FnMut(Event<'_>)) -> Result<()> {
        self.delete_all(handler)
    }

    fn delete_all(&mut self, handler: impl FnMut(Event<'_>)) -> Result<()> {
        let peers: Vec<Peer> = self.engine.links.iter().map(|link| link.peer).collect();
        self.begin_del_procs(&peers)?;
        self.await_deletions(&peers, handler)
    }

    fn await_deletions(
        &mut self,
        peers: &[Peer],
        mut handler: impl FnMut(Event<'_>),
    ) -> Result<()> {
        let mut awaited: HashSet<Peer> = peers.iter().copied().collect();
        let mut outcome = Ok(());
        loop {
            let timeout = awaited.is_empty().then_some(std::time::Duration::ZERO);
            self.wait(timeout, |event| match event {
                Event::Deleted { peer, result } if awaited.remove(&peer) => {
                    outcome = outcome.clone().and(result);
                }
                event => handler(event),
            })?;
            if awaited.is_empty() {
                return outcome;
            }
        }
    }

    pub(super) fn advance_deletions(&mut self) {
        if self.leaving.is_empty() {
            return;
        }
        let mut over = Vec::new();
        for peer in std::mem::take(&mut self.leaving) {
            if self.engine.links.get(peer).is_some() {
                match self.advance_deletion(peer) {
                    Some(result) => over.push((peer, result)),
                    None => self.leaving.push(peer),
                }
            }
        }
        // Those that never had traffic have nothing to hand back, and go in one call.
        let unused = |peer: &Peer| {
            self.engine
                .links
                .get(*peer)
                .is_some_and(|link| link.flow.is_none())
        };
        let unused: Vec<Peer> = over.iter().map(|(peer, _)| *peer).filter(unused).collect();
        if !unused.is_empty() {
            self.release(&unused);
        }
        for (peer, result) in over {
            self.shut(peer, &Error::Cancelled { peer });
            self.forget(peer, result);
        }
    }

    /// Takes a deletion as far as it can go now, and gives its result once it is over.
    fn advance_deletion(&mut self, peer: Peer) -> Option<Result<()>> {
        let shared = &mut self.engine.shared;
        let link = self.engine.links.get_mut(peer)?;
        let leaving = link.leaving.as_mut()?;
        let module = &mut self.transports[link.transport.0].module;
        let connected = match link.state {
            State::Broken => return None,
            State::Greeting(_) | State::Up => true,
            State::Idle | State::Connecting | State::Ended(_) => false,
        };
        let unsent = link.flow.as_ref().map_or(0, |flow| flow.unsent());
        match &mut link.flow {
            _ if unsent > 0 => {}
            Some(flow) if connected && !leaving.said_goodbye => {
                flow.inbound.closed = true;
                if flow.inbound.is_idle() && flow.serving.is_empty() {
                    leaving.said_goodbye = true;
                    flow.control.push_frame(Frame::Goodbye);
                    flow.list(shared);
                    shared.moved = true;
                    return None;
                }
            }
            Some(flow) if connected && !(flow.control.is_empty() && module.is_drained(peer)) => {}
            _ => return Some(Ok(())),
        }
        if shared.clock.now() < leaving.deadline {
            return None;
        }
        let timeout = shared.config.close_timeout;
        Some(match unsent == 0 && module.is_drained(peer) {
            true => Ok(()),
            false => Err(Error::CloseTimeout {
                peer,
                timeout,
                unsent,
            }),
        })
    }

    /// Takes a peer that has been shut out of the table.
    pub(super) fn forget(&mut self, peer: Peer, result: Result<()>) {
        let link = self.link_mut(peer);
        let (transport, traffic) = (link.transport, link.traffic);
        self.transports[transport.0].past_traffic += traffic;
        self.engine.links.remove(peer);
        self.engine.shared.emit(Event::Deleted { peer, result });
    }
}

impl Drop for Node {
    fn drop(&mut self) {
        if self.pid != std::process::id() {
            // The parent of this forked child still uses the connections and the devices.
            std::mem::forget(std::mem::take(&mut self.transports));
            return;
        }
        self.end_batch();
        // After a panic the peers are better told of a loss than of an orderly leave.
        if !self.in_handler
            && !std::thread::panicking()
            && !self.engine.shared.clock.is_manual()
            && let Err(error) = self.delete_all(|_| {})
        {
            show!(
                &self.help,
                HELP,
                "node dropped with undelivered messages",
                error
            );
        }
        self.help.report_repeats();
    }
}
