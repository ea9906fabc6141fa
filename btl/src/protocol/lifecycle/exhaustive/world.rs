//! Two nodes around real [`Lifecycle`]s and [`Accepted`]s, a network between them, and the promises.

use std::cmp::Ordering;
use std::collections::VecDeque;
use std::sync::LazyLock;
use std::time::{Duration, Instant};

use crate::protocol::lifecycle::{
    Action, End, Failure, Input, Lifecycle, Reroute, Sending, Signal, Standing, Turn,
};
use crate::protocol::links::Rounds;
use crate::protocol::report::{Accepted, Report};
use crate::transport::Round;

static START: LazyLock<Instant> = LazyLock::new(Instant::now);
const HOUR: Duration = Duration::from_secs(3600);

/// An error says which promise is broken.
type Verdict = Result<(), String>;

fn promise(holds: bool, what: &str) -> Verdict {
    holds.then_some(()).ok_or_else(|| what.to_owned())
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Call {
    Add,
    /// A message with no completion.
    Send,
    /// One that completes when the receiver has answered.
    SendOwned,
    Delete,
    /// `close_with`.
    Close,
    /// `close`, which has no handler for the messages that still arrive.
    CloseUnread,
    Die,
    /// `btl.close_timeout` runs out.
    TimeOut,
}

/// What one of the two sides does next.
#[derive(Clone, Copy, Debug)]
pub(super) enum Move {
    Call(usize, Call),
    /// Answers the other side's call.
    Answer(usize),
    /// Takes the next thing that its transport reports.
    Poll(usize),
    /// Sends what is queued and takes a turn, before or after `btl.linger` has run out.
    Turn(usize, bool),
    /// Goes on with the last read or the release that a turn has asked for.
    Continue(usize),
    /// The network brings it a frame.
    Arrive(usize),
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Frame {
    Signal(Signal),
    Hello(Round),
    Message(usize),
    Outcome(usize),
}

#[derive(Clone, Copy, Default, PartialEq, Eq, Hash)]
struct Message {
    sender: usize,
    is_owned: bool,
    /// Whether the two were connected when it was accepted.
    was_connected: bool,
    delivered: bool,
    completed: bool,
    /// Whether one of the two sides has been told that it may be lost.
    reported: bool,
    /// Whether its sender's deletion has answered `Ok`.
    vouched_for: bool,
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Phase {
    Calling { caller: usize, round: Round },
    Accepted,
    Refused,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Connection {
    phase: Phase,
    is_open: [bool; 2],
    /// The frames on their way to each side. They are lost if their sender lets go.
    in_flight: [VecDeque<Frame>; 2],
    /// The frames that each side's host holds.
    held: [VecDeque<Frame>; 2],
}

#[derive(Clone, Copy, PartialEq, Eq, Hash)]
enum Pending {
    AskIfAlive,
    Read { is_alive: bool },
    TurnAgain,
    Release,
}

#[derive(Clone, PartialEq, Eq, Hash)]
struct Handle {
    lifecycle: Lifecycle,
    rounds: Rounds,
    connection: Option<usize>,
    /// The messages accepted, of which the first `sent` have left.
    accepted: Vec<usize>,
    sent: usize,
    received: u64,
    discarded: u64,
    report: Report,
    pending: Option<Pending>,
    is_late: bool,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
struct Node {
    /// Oldest first. Only the first has a transport.
    handles: Vec<Handle>,
    tombstone: Option<Rounds>,
    is_closing: bool,
    discards: bool,
    is_dead: bool,
    /// Whether it has called `add_procs` since the last deletion by either side was over.
    expects_peer: bool,
    /// Whether it has been told that it may have missed messages.
    was_warned: bool,
}

#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct World {
    nodes: [Node; 2],
    connections: Vec<Option<Connection>>,
    messages: Vec<Message>,
    calls_left: u8,
    has_deleted: bool,
    /// Whether a node has died or timed out.
    had_mishap: bool,
    /// Whether a node has left without waiting for the other's answer.
    has_lingered_out: bool,
}

impl Node {
    fn is_gone(&self) -> bool {
        self.is_dead || (self.is_closing && self.handles.is_empty())
    }
}

impl World {
    /// The world at rest after these moves.
    pub(super) fn after(prelude: &[Move], calls: u8) -> Self {
        let mut world = Self::default();
        for &call in prelude {
            world.calls_left = 1;
            world.make(call).unwrap();
            for _ in 0..20 {
                (world.moves().into_iter()).for_each(|next| world.make(next).unwrap());
            }
        }
        world.calls_left = calls;
        world
    }

    pub(super) fn moves(&self) -> Vec<Move> {
        use Call::*;
        let mut moves = Vec::new();
        for (side, node) in self.nodes.iter().enumerate() {
            moves.extend([Move::Answer(side), Move::Arrive(side)]);
            if node.handles.iter().any(|handle| handle.pending.is_some()) {
                moves.push(Move::Continue(side));
                moves.extend((self.calls_left > 0).then_some(Move::Call(side, Die)));
            } else if !node.is_gone() {
                moves.extend([
                    Move::Poll(side),
                    Move::Turn(side, false),
                    Move::Turn(side, true),
                ]);
                let calls = match (self.calls_left, node.is_closing) {
                    (0, _) => &[][..],
                    (_, true) => &[Die, TimeOut],
                    _ => &[
                        Add,
                        Send,
                        SendOwned,
                        Delete,
                        Close,
                        CloseUnread,
                        Die,
                        TimeOut,
                    ],
                };
                moves.extend(calls.iter().map(|&call| Move::Call(side, call)));
            }
        }
        moves
    }

    pub(super) fn make(&mut self, next: Move) -> Verdict {
        match next {
            Move::Call(side, call) => {
                let before = self.clone();
                self.call(side, call)?;
                self.calls_left -= u8::from(*self != before);
            }
            Move::Answer(side) => self.answer(side)?,
            Move::Poll(side) => drop(self.poll(side)?),
            Move::Turn(side, lingered) => {
                for at in (0..self.nodes[side].handles.len()).rev() {
                    self.turn(side, at, lingered, false)?;
                }
            }
            Move::Continue(side) => self.go_on(side)?,
            Move::Arrive(side) => {
                let mut connections = self.connections.iter_mut().flatten();
                if let Some(it) = connections.find(|it| !it.in_flight[side].is_empty()) {
                    it.held[side].extend(it.in_flight[side].pop_front());
                }
            }
        }
        Ok(())
    }

    fn call(&mut self, side: usize, call: Call) -> Verdict {
        let count = self.nodes[side].handles.len();
        match (call, count.checked_sub(1)) {
            (Call::Add, _) => return self.add(side),
            (Call::Send | Call::SendOwned, Some(at)) => {
                let handle = &mut self.nodes[side].handles[at];
                if handle.lifecycle.standing() == Standing::Open {
                    handle.accepted.push(self.messages.len());
                    self.messages.push(Message {
                        sender: side,
                        is_owned: matches!(call, Call::SendOwned),
                        was_connected: handle.lifecycle.is_open(),
                        ..Message::default()
                    });
                    return self.step(side, at, Input::Wanted);
                }
            }
            (Call::Delete, Some(at)) => return self.delete(side, at),
            (Call::Close | Call::CloseUnread, _) => {
                self.nodes[side].discards = matches!(call, Call::CloseUnread);
                self.nodes[side].is_closing = true;
                return (0..count).try_for_each(|at| self.delete(side, at));
            }
            (Call::Die, _) => {
                (0..count).for_each(|at| self.let_go(side, at));
                self.nodes[side] = Node::default();
                (self.nodes[side].is_dead, self.had_mishap) = (true, true);
            }
            (Call::TimeOut, Some(_)) if self.nodes[side].handles[0].lifecycle.is_deleted() => {
                (self.nodes[side].handles[0].is_late, self.had_mishap) = (true, true);
            }
            _ => {}
        }
        Ok(())
    }

    fn delete(&mut self, side: usize, at: usize) -> Verdict {
        self.has_deleted = true;
        self.nodes.iter_mut().for_each(|it| it.expects_peer = false);
        let deadline = *START + HOUR;
        self.step(side, at, Input::Delete { deadline })
    }

    /// As `Node::add_procs` does it.
    fn add(&mut self, side: usize) -> Verdict {
        let mut others = self.nodes[1 - side].handles.iter();
        self.nodes[side].expects_peer = !others.any(|it| it.lifecycle.is_deleted());
        let is_half_made = |it: &Handle| it.lifecycle.is_connected() && !it.lifecycle.is_open();
        while let [handle] = &self.nodes[side].handles[..]
            && (handle.lifecycle.is_connecting() || is_half_made(handle))
            && self
                .connection(side, 0)
                .is_some_and(|it| !it.held[side].is_empty())
        {
            self.poll(side)?;
        }
        let is_goodbye = |frame: &Frame| matches!(frame, Frame::Signal(_));
        let count = self.nodes[side].handles.len();
        let mut rounds = self.nodes[side].tombstone.map(Rounds::next);
        if let Some(at) = count.checked_sub(1) {
            let Handle { lifecycle, .. } = self.nodes[side].handles[at];
            let has_ended = self.connection(side, at).is_some_and(|it| {
                lifecycle.is_open()
                    && (it.held[side].iter().any(is_goodbye) || !it.is_open[1 - side])
            });
            if !(lifecycle.is_departing() || has_ended) {
                return self.step(side, at, Input::AddedAgain);
            }
            rounds = Some(self.nodes[side].handles[at].rounds.next());
            if lifecycle.standing() == Standing::Ended {
                self.nodes[side].handles.clear();
            }
        }
        self.nodes[side].handles.push(Handle {
            lifecycle: Lifecycle::NEW,
            rounds: rounds.unwrap_or_default(),
            connection: None,
            accepted: Vec::new(),
            sent: 0,
            received: 0,
            discarded: 0,
            report: Report::Nothing,
            pending: None,
            is_late: false,
        });
        match self.nodes[side].handles.len() {
            1 => self.step(side, 0, Input::Routed),
            _ => Ok(()),
        }
    }

    fn connection(&mut self, side: usize, at: usize) -> Option<&mut Connection> {
        self.connections[self.nodes[side].handles.get(at)?.connection?].as_mut()
    }

    fn write(&mut self, side: usize, frame: Frame) {
        if let Some(it) = self.connection(side, 0).filter(|it| it.is_open[1 - side]) {
            it.in_flight[1 - side].push_back(frame);
        }
    }

    fn let_go(&mut self, side: usize, at: usize) {
        let Some(id) = self.nodes[side].handles[at].connection.take() else {
            return;
        };
        let slot = &mut self.connections[id];
        if let Some(it) = slot {
            it.is_open[side] = false;
            (it.in_flight, it.held[side]) = Default::default();
        }
        slot.take_if(|it| it.is_open == [false; 2] || matches!(it.phase, Phase::Calling { .. }));
    }

    fn step(&mut self, side: usize, at: usize, input: Input) -> Verdict {
        let handle = &mut self.nodes[side].handles[at];
        let round = handle.rounds.ours;
        match handle.lifecycle.step(input) {
            Some(Action::Connect) => {
                let free = self.connections.iter().position(Option::is_none);
                let id = free.unwrap_or(self.connections.len());
                self.connections
                    .resize(self.connections.len().max(id + 1), None);
                self.connections[id] = Some(Connection {
                    phase: Phase::Calling {
                        caller: side,
                        round,
                    },
                    is_open: [true; 2],
                    in_flight: Default::default(),
                    held: Default::default(),
                });
                handle.connection = Some(id);
            }
            Some(Action::Reroute(how)) => {
                if how == Reroute::NextRound {
                    handle.rounds = handle.rounds.next();
                }
                self.let_go(side, at);
                let routed = matches!(how, Reroute::Same | Reroute::NextRound);
                return self.step(
                    side,
                    at,
                    if routed {
                        Input::Routed
                    } else {
                        Input::Unroutable
                    },
                );
            }
            Some(Action::Send(Signal::Hello)) => self.write(side, Frame::Hello(round)),
            Some(Action::Send(signal)) => self.write(side, Frame::Signal(signal)),
            Some(Action::LastRead) => handle.pending = Some(Pending::AskIfAlive),
            Some(Action::Release(_)) => handle.pending = Some(Pending::Release),
            Some(Action::Report { end, deleted }) => return self.report(side, at, end, deleted),
            Some(Action::Reject(signal)) => return Err(format!("{signal:?} came out of turn")),
            Some(Action::Accept | Action::Refuse | Action::Open) | None => {}
        }
        Ok(())
    }

    /// As `Engine::admit` does it. Of two calls that cross, side 1's is answered.
    fn answer(&mut self, side: usize) -> Verdict {
        let call = self
            .connections
            .iter()
            .enumerate()
            .find_map(|(id, it)| match it {
                Some(Connection {
                    phase: Phase::Calling { caller, round },
                    is_open,
                    ..
                }) if *caller != side && is_open[side] => Some((id, *round)),
                _ => None,
            });
        let Some((id, round)) = call else {
            return Ok(());
        };
        let node = &mut self.nodes[side];
        let is_gone = node.is_gone();
        let past = match node.handles.first_mut() {
            None => node.tombstone,
            Some(it) if it.lifecycle.standing() == Standing::Ended => Some(it.rounds),
            Some(it) if it.connection.is_some() && side == 1 => return Ok(()),
            Some(it) => {
                let own = it.connection.and_then(|own| self.connections[own].as_ref());
                if own.is_none_or(|own| matches!(own.phase, Phase::Calling { .. }))
                    && it.lifecycle.step(Input::Called(Ordering::Equal)) == Some(Action::Accept)
                {
                    self.let_go(side, 0);
                    self.nodes[side].handles[0].connection = Some(id);
                    self.connections[id].as_mut().unwrap().phase = Phase::Accepted;
                }
                return Ok(());
            }
        };
        let connection = self.connections[id].as_mut().unwrap();
        if is_gone {
            connection.is_open[side] = false;
        } else if past.is_some_and(|past| past.covers(round)) {
            (connection.phase, connection.is_open[side]) = (Phase::Refused, false);
        }
        Ok(())
    }

    /// Answers whether there was a frame.
    fn poll(&mut self, side: usize) -> Result<bool, String> {
        let lifecycle = self.nodes[side].handles.first().map(|it| it.lifecycle);
        let (Some(lifecycle), Some(it)) = (lifecycle, self.connection(side, 0)) else {
            return Ok(false);
        };
        let has_ended = !it.is_open[1 - side] && it.held[side].is_empty();
        let input = match it.phase {
            Phase::Refused => Input::Failed(Failure::Refused),
            Phase::Accepted if has_ended => Input::Failed(Failure::HungUp),
            Phase::Calling { .. } if has_ended => Input::Failed(Failure::Broken),
            Phase::Accepted if lifecycle.is_connecting() => Input::Connected,
            _ => match it.held[side].pop_front() {
                Some(frame) => return self.receive(side, frame).map(|()| true),
                None => return Ok(false),
            },
        };
        self.step(side, 0, input).map(|()| false)
    }

    fn receive(&mut self, side: usize, frame: Frame) -> Verdict {
        let discards = self.nodes[side].discards;
        let handle = &mut self.nodes[side].handles[0];
        match frame {
            Frame::Hello(round) => {
                handle.rounds.theirs = round;
                self.step(side, 0, Input::Received(Signal::Hello))
            }
            Frame::Signal(signal) => self.step(side, 0, Input::Received(signal)),
            Frame::Message(id) => {
                promise(
                    handle.lifecycle.is_open(),
                    "a message came before the hello",
                )?;
                *if discards {
                    &mut handle.discarded
                } else {
                    &mut handle.received
                } += 1;
                if self.messages[id].is_owned {
                    self.write(side, Frame::Outcome(id));
                }
                let again = std::mem::replace(&mut self.messages[id].delivered, !discards);
                promise(!again, "a message arrived twice")
            }
            Frame::Outcome(id) => {
                self.messages[id].reported |= !self.messages[id].delivered;
                self.complete(id)
            }
        }
    }

    fn complete(&mut self, id: usize) -> Verdict {
        let again = std::mem::replace(&mut self.messages[id].completed, true);
        promise(!again, "an operation completed twice")
    }

    fn in_flight(&self, handle: &Handle) -> Vec<usize> {
        let is_in_flight = |&id: &usize| self.messages[id].is_owned && !self.messages[id].completed;
        handle
            .accepted
            .iter()
            .copied()
            .filter(is_in_flight)
            .collect()
    }

    fn turn(&mut self, side: usize, at: usize, lingered: bool, after_last_read: bool) -> Verdict {
        while let handle = &mut self.nodes[side].handles[at]
            && handle.lifecycle.is_open()
            && let Some(&id) = handle.accepted.get(handle.sent)
        {
            handle.sent += 1;
            self.write(side, Frame::Message(id));
        }
        let connection = self.connection(side, at);
        let drained = connection.is_some_and(|it| it.in_flight[1 - side].is_empty());
        let handle = &self.nodes[side].handles[at];
        let is_busy = handle.sent < handle.accepted.len() || !self.in_flight(handle).is_empty();
        let turn = Turn {
            now: *START + HOUR * u32::from(handle.is_late),
            linger: HOUR * u32::from(!lingered),
            sending: if is_busy {
                Sending::Busy
            } else {
                Sending::Done
            },
            receiving: false,
            accepted: handle.accepted.len() as u64,
            received: handle.received,
            has_discarded: handle.discarded > 0,
            drained: drained && handle.lifecycle.has_said_goodbye(),
            after_last_read,
        };
        match handle.lifecycle.is_leaving() {
            true => self.step(side, at, Input::Turn(turn)),
            false => Ok(()),
        }
    }

    fn go_on(&mut self, side: usize) -> Verdict {
        let mut handles = self.nodes[side].handles.iter_mut().enumerate();
        let Some((at, pending)) = handles.find_map(|(at, it)| Some((at, it.pending.take()?)))
        else {
            return Ok(());
        };
        let next = match pending {
            Pending::AskIfAlive => {
                let is_alive = self
                    .connection(side, at)
                    .is_some_and(|it| it.is_open[1 - side]);
                Pending::Read { is_alive }
            }
            Pending::Read { is_alive } => {
                while self.poll(side)? {}
                match (self.nodes[side].handles[at].pending, is_alive) {
                    (None, true) => Pending::TurnAgain,
                    _ => return Ok(()),
                }
            }
            Pending::TurnAgain => return self.turn(side, at, true, true),
            Pending::Release => {
                self.let_go(side, at);
                return self.step(side, at, Input::Released);
            }
        };
        self.nodes[side].handles[at].pending = Some(next);
        Ok(())
    }

    fn report(&mut self, side: usize, at: usize, end: End, deleted: bool) -> Verdict {
        let handle = self.nodes[side].handles[at].clone();
        let failed = self.in_flight(&handle);
        let ledger = Accepted {
            accepted: handle.accepted.len() as u64,
            failed_messages: failed.len() as u64,
            failed_operations: 0,
            discarded: handle.discarded,
        };
        let report = ledger.report(end, deleted, handle.report);
        for id in failed {
            self.complete(id)?;
            self.messages[id].reported = true;
        }
        let is_bad_news = match report {
            Report::Nothing | Report::Deleted(Ok(())) => false,
            Report::Left { undelivered } => undelivered > 0,
            Report::Lost | Report::Deleted(Err(_)) => true,
        };
        for id in handle.accepted {
            self.messages[id].reported |= is_bad_news;
            self.messages[id].vouched_for = report == Report::Deleted(Ok(()));
        }
        self.has_lingered_out |= end == End::Held;
        self.nodes[side].was_warned |=
            is_bad_news && (matches!(end, End::Broken | End::TimedOut) || handle.discarded > 0);
        let has_left = matches!(report, Report::Left { .. });
        promise(
            !has_left || self.has_deleted,
            "a crash looked like a goodbye",
        )?;
        promise(
            end != End::Broken || self.had_mishap,
            "a goodbye looked like a crash",
        )?;

        let node = &mut self.nodes[side];
        if !deleted && at + 1 == node.handles.len() {
            (node.handles[at].accepted, node.handles[at].sent) = (Vec::new(), 0);
            node.handles[at].report = report;
            return Ok(());
        }
        node.handles.remove(at);
        match node.handles.first_mut() {
            _ if at > 0 => {}
            Some(next) => {
                next.rounds = handle.rounds.next();
                return self.step(side, 0, Input::Routed);
            }
            None => node.tombstone = Some(handle.rounds),
        }
        Ok(())
    }

    /// The promises that hold once nothing more happens without a call.
    pub(super) fn check_at_rest(&self) -> Verdict {
        let mut waiting = Vec::new();
        for (side, node) in self.nodes.iter().enumerate() {
            let other = &self.nodes[1 - side];
            let has_added = other.handles.iter().any(|it| !it.lifecycle.is_departing());
            // The one wait that has no end is that for the peer's `add_procs`.
            let may_wait = !(other.is_gone() || has_added || other.expects_peer);
            for handle in &node.handles {
                let lifecycle = handle.lifecycle;
                let waits = lifecycle.is_connecting() || lifecycle.is_unrouted();
                promise(!waits || may_wait, "a connection hangs")?;
                promise(waits || !lifecycle.is_leaving(), "a goodbye hangs")?;
                waiting.extend(handle.accepted.iter().copied().filter(|_| waits));
            }
        }
        for (id, message) in self.messages.iter().enumerate() {
            let (sender, receiver) = (&self.nodes[message.sender], &self.nodes[1 - message.sender]);
            if waiting.contains(&id) || (sender.is_dead && !message.vouched_for) {
                continue;
            }
            promise(
                message.completed == message.is_owned,
                "an operation never completed",
            )?;
            let died_holding_it = message.vouched_for && receiver.is_dead;
            let is_told = message.reported || receiver.was_warned;
            promise(
                message.delivered || is_told || died_holding_it,
                "a message was lost in silence",
            )?;
            let is_owed = message.was_connected
                && !self.had_mishap
                && !self.has_lingered_out
                && !receiver.discards;
            promise(
                message.delivered || !is_owed,
                "two live nodes lost a message",
            )?;
        }
        Ok(())
    }
}
