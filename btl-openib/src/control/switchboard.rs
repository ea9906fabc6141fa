//! The control channel in memory, so that simulated jobs need no sockets and repeat exactly.

use std::collections::{BTreeMap, VecDeque};
use std::os::fd::{AsFd, BorrowedFd, OwnedFd};
use std::sync::Arc;
use std::time::Instant;

use btl::Peer;
use btl::transport::connect::ConnectError;
use btl::transport::{Admission, Cause, NodeId, PeerMap, Proc, Reach, Refusal, Round, Sink};
use parking_lot::Mutex;
use rustix::event::EventfdFlags;

use super::{Control, Signal};
use crate::error::Failure;

/// Joins the nodes of one simulated job. Clones are the same switchboard.
#[doc(hidden)]
#[derive(Clone, Debug, Default)]
pub struct Switchboard(Arc<Mutex<Board>>);

#[derive(Debug, Default)]
struct Board {
    phones: BTreeMap<NodeId, Phone>,
    next_line: u64,
}

#[derive(Debug)]
struct Phone {
    bell: Arc<OwnedFd>,
    inbox: VecDeque<(NodeId, Line, Post)>,
}

/// One call, which tells its posts from those of earlier calls between the same nodes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
struct Line(u64);

#[derive(Debug)]
enum Post {
    Call(Round),
    Answer,
    Refuse(Refusal),
    Message(Vec<u8>),
    HangUp,
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum State {
    Idle,
    Calling(Line),
    Open(Line),
    Closed,
}

struct Contact {
    node: NodeId,
    round: Round,
    state: State,
}

/// One node's end of a [`Switchboard`].
struct Extension {
    board: Switchboard,
    node: NodeId,
    bell: Arc<OwnedFd>,
    contacts: PeerMap<Contact>,
    peers: BTreeMap<NodeId, Peer>,
    /// Calls that the node has not admitted yet.
    waiting: Vec<(NodeId, Line, Round)>,
}

impl Switchboard {
    pub(crate) fn plug_in(&self, node: NodeId) -> Result<Box<dyn Control>, Cause> {
        let bell = rustix::event::eventfd(0, EventfdFlags::CLOEXEC | EventfdFlags::NONBLOCK);
        let bell = Arc::new(bell.map_err(|error| ConnectError::system("create a bell", error))?);
        let phone = Phone {
            bell: Arc::clone(&bell),
            inbox: VecDeque::new(),
        };
        self.0.lock().phones.insert(node, phone);
        Ok(Box::new(Extension {
            board: self.clone(),
            node,
            bell,
            contacts: PeerMap::default(),
            peers: BTreeMap::new(),
            waiting: Vec::new(),
        }))
    }
}

impl Phone {
    fn ring(&mut self, from: NodeId, line: Line, post: Post) {
        if self.inbox.is_empty() {
            let _ = rustix::io::write(&self.bell, &1u64.to_ne_bytes());
        }
        self.inbox.push_back((from, line, post));
    }
}

impl Extension {
    /// A node that is gone hangs up on whatever is sent to it.
    fn post(&self, to: NodeId, line: Line, post: Post) {
        let phones = &mut self.board.0.lock().phones;
        if let Some(phone) = phones.get_mut(&to) {
            phone.ring(self.node, line, post);
        } else if let Some(own) = phones.get_mut(&self.node) {
            own.ring(to, line, Post::HangUp);
        }
    }

    fn take_inbox(&self) -> VecDeque<(NodeId, Line, Post)> {
        match self.board.0.lock().phones.get_mut(&self.node) {
            Some(phone) if !phone.inbox.is_empty() => {
                let _ = rustix::io::read(&self.bell, &mut [0; 8]);
                std::mem::take(&mut phone.inbox)
            }
            _ => VecDeque::new(),
        }
    }

    fn receive(&mut self, from: NodeId, line: Line, post: Post) -> Option<(Peer, Signal)> {
        match post {
            Post::Call(round) => self.waiting.push((from, line, round)),
            Post::HangUp => self.waiting.retain(|call| call.1 != line),
            _ => {}
        }
        let peer = *self.peers.get(&from)?;
        let contact = self.contacts.get_mut(peer)?;
        if ![State::Calling(line), State::Open(line)].contains(&contact.state) {
            return None;
        }
        let (state, signal) = match post {
            Post::Call(_) => return None,
            Post::Answer => (State::Open(line), Signal::Opened),
            Post::Message(message) => (contact.state, Signal::Message(message)),
            Post::Refuse(refusal) => (State::Closed, Signal::Closed(refusal.into())),
            Post::HangUp => (State::Closed, Signal::Closed(Failure::HungUp.into())),
        };
        contact.state = state;
        Some((peer, signal))
    }

    /// Of two calls that cross, the one from the higher id is answered.
    fn answer(&mut self, peer: Peer, from: NodeId, line: Line) -> bool {
        match self.contacts.get(peer).map(|contact| contact.state) {
            Some(State::Idle) => {}
            Some(State::Calling(own)) if self.node < from => self.post(from, own, Post::HangUp),
            _ => return false,
        }
        if let Some(contact) = self.contacts.get_mut(peer) {
            contact.state = State::Open(line);
        }
        self.post(from, line, Post::Answer);
        true
    }
}

impl Control for Extension {
    fn address(&self) -> Vec<u8> {
        Vec::new()
    }

    fn add(&mut self, proc: &Proc<'_>, _: &[u8]) -> Reach {
        let (node, round, state) = (proc.identity.node(), proc.round, State::Idle);
        self.peers.insert(node, proc.peer);
        (self.contacts).insert(proc.peer, Contact { node, round, state });
        Ok(())
    }

    fn forget(&mut self, peer: Peer) {
        if let Some(contact) = self.contacts.remove(peer) {
            self.peers.remove(&contact.node);
            if let State::Calling(line) | State::Open(line) = contact.state {
                self.post(contact.node, line, Post::HangUp);
            }
        }
    }

    fn connect(&mut self, peer: Peer) {
        let idle = |contact: &&mut Contact| contact.state == State::Idle;
        let Some(contact) = self.contacts.get_mut(peer).filter(idle) else {
            return;
        };
        let line = {
            let mut board = self.board.0.lock();
            board.next_line += 1;
            Line(board.next_line)
        };
        contact.state = State::Calling(line);
        let (node, round) = (contact.node, contact.round);
        self.post(node, line, Post::Call(round));
    }

    fn send(&mut self, peer: Peer, message: &[u8]) {
        let mut message = message.to_vec();
        crate::fuzz::in_transit(&mut message);
        if let Some(contact) = self.contacts.get(peer)
            && let State::Open(line) = contact.state
        {
            self.post(contact.node, line, Post::Message(message));
        }
    }

    fn is_open(&self, peer: Peer) -> bool {
        let Some(State::Open(line)) = self.contacts.get(peer).map(|contact| contact.state) else {
            return false;
        };
        let board = self.board.0.lock();
        let mut unread = board
            .phones
            .get(&self.node)
            .into_iter()
            .flat_map(|it| &it.inbox);
        !unread.any(|(_, on, post)| *on == line && matches!(post, Post::HangUp))
    }

    fn service(&mut self, _: Instant, sink: &mut dyn Sink) -> Vec<(Peer, Signal)> {
        let inbox = self.take_inbox().into_iter();
        let mut signals: Vec<_> = inbox
            .filter_map(|(from, line, post)| self.receive(from, line, post))
            .collect();
        for (from, line, round) in std::mem::take(&mut self.waiting) {
            match sink.admit(from, round) {
                Admission::Refuse(refusal) => self.post(from, line, Post::Refuse(refusal)),
                Admission::Accept(peer) if self.answer(peer, from, line) => {
                    signals.push((peer, Signal::Opened));
                }
                _ => self.waiting.push((from, line, round)),
            }
        }
        signals
    }

    fn descriptors(&self) -> Vec<BorrowedFd<'_>> {
        vec![self.bell.as_fd()]
    }
}

impl Drop for Extension {
    fn drop(&mut self) {
        let phone = self.board.0.lock().phones.remove(&self.node);
        let unread = phone.into_iter().flat_map(|phone| phone.inbox);
        let unread = unread.map(|(from, line, _)| (from, line));
        let waiting = self.waiting.iter().map(|&(from, line, _)| (from, line));
        for (from, line) in unread.chain(waiting) {
            self.post(from, line, Post::HangUp);
        }
        for peer in std::mem::take(&mut self.peers).into_values() {
            self.forget(peer);
        }
    }
}
