//! One node, which talks to its peers and does as the supervisor says.

use std::collections::{HashMap, HashSet};
use std::io::{BufRead, BufReader};
use std::os::unix::net::UnixStream;
use std::time::{Duration, Instant};

use btl::{Address, Event, Node, OpId, Peer};
use rustix::event::{PollFd, PollFlags, poll};

use crate::control::{How, Order, Report, Totals, tell};
use crate::conversation::Conversation;
use crate::{Result, Transport};
use btl_tests::Usage;

pub(crate) fn run(transport: Transport, socket: &UnixStream) {
    let report = serve(transport, socket).unwrap_or_else(|error| Report::Failed(error.to_string()));
    // With the supervisor gone there is nobody left to tell.
    let _ = tell(socket, &report);
}

fn serve(transport: Transport, socket: &UnixStream) -> Result<Report> {
    let mut node = transport.builder().open()?;
    tell(socket, &Report::Opened(node.address().as_bytes().into()))?;
    let (mut orders, mut worker) = (BufReader::new(socket), Worker::default());
    loop {
        worker.turn(&mut node, socket, transport.rest())?;
        if orders.buffer().is_empty() && !worker.sleep(&mut node, socket)? {
            continue;
        }
        match read_order(&mut orders)? {
            Order::Meet {
                slot,
                address,
                seed,
                brief,
            } => {
                let peer = node.add_procs(&[Address::from_bytes(&address)?])?[0];
                worker
                    .talks
                    .insert(peer, Conversation::new(peer, slot, seed, brief));
                // It starts the first round, so that even the shortest meeting has a message.
                worker.advance(&mut node, transport.rest())?;
            }
            Order::Part(slot) => {
                for talk in worker.talks.values_mut().filter(|talk| talk.slot == slot) {
                    talk.ending.get_or_insert(How::Deleted);
                    node.begin_del_procs(&[talk.peer])?;
                }
            }
            Order::Check(slots) => {
                let talks = worker.talks.values_mut();
                (talks.filter(|talk| slots.contains(&talk.slot)))
                    .for_each(Conversation::await_new_round);
                worker.checking = true;
            }
            Order::Measure if !worker.revokes.is_empty() => {
                return Err("a revoke never completed".into());
            }
            Order::Measure => {
                let usage = Usage::of_this_process(transport == Transport::OpenIb)?;
                tell(socket, &Report::Measured(usage))?;
            }
            Order::Pause => match read_order(&mut orders)? {
                Order::Resume => {}
                _ => die(),
            },
            Order::Resume => return Err("resumed without a pause".into()),
            Order::Die => die(),
            Order::Close => return worker.close(node, socket),
        }
    }
}

/// A node that is dropped by unwinding says no goodbye, as if its process had been killed.
fn die() -> ! {
    std::panic::resume_unwind(Box::new(()))
}

fn read_order(orders: &mut impl BufRead) -> Result<Order> {
    let mut line = String::new();
    orders.read_line(&mut line)?;
    Ok(serde_json::from_str(&line)?)
}

#[derive(Default)]
struct Worker {
    talks: HashMap<Peer, Conversation>,
    revokes: HashSet<OpId>,
    to_delete: Vec<Peer>,
    reports: Vec<Report>,
    totals: Totals,
    checking: bool,
}

impl Worker {
    /// Handles events, sends what is due and tells the supervisor the news.
    fn turn(&mut self, node: &mut Node, socket: &UnixStream, rest: Duration) -> Result<()> {
        let mut outcome = Ok(());
        node.progress(|event| self.handle(event, &mut outcome))?;
        outcome?;
        for peer in self.to_delete.drain(..) {
            node.begin_del_procs(&[peer])?;
        }
        self.advance(node, rest)?;
        if self.checking && !self.talks.values().any(Conversation::is_awaited) {
            self.checking = false;
            self.reports
                .push(Report::Checked(std::mem::take(&mut self.totals)));
        }
        Ok(self
            .reports
            .drain(..)
            .try_for_each(|report| tell(socket, &report))?)
    }

    fn advance(&mut self, node: &mut Node, rest: Duration) -> Result<()> {
        (self.talks.values_mut()).try_for_each(|talk| talk.advance(node, &mut self.revokes, rest))
    }

    /// Sleeps until there is work, and answers whether that is an order. No timer hides a lost
    /// wake-up: the only one is for the next round.
    fn sleep(&self, node: &mut Node, socket: &UnixStream) -> Result<bool> {
        let next_round = self
            .talks
            .values()
            .filter_map(Conversation::next_round)
            .min();
        let timeout = match node.arm() {
            true => next_round.map(|due| due.saturating_duration_since(Instant::now())),
            false => Some(Duration::ZERO),
        };
        let timeout = timeout.map(TryInto::try_into).transpose()?;
        let mut watched = [
            PollFd::new(socket, PollFlags::IN),
            PollFd::new(node, PollFlags::IN),
        ];
        rustix::io::retry_on_intr(|| poll(&mut watched, timeout.as_ref()))?;
        Ok(!watched[0].revents().is_empty())
    }

    fn close(mut self, node: Node, socket: &UnixStream) -> Result<Report> {
        let mut outcome = Ok(());
        node.close_with(|event| self.handle(event, &mut outcome))?;
        outcome?;
        for talk in self.talks.values() {
            if talk.has_operations() {
                return Err("close left an operation without its completion".into());
            }
            tell(socket, &Report::Ended(talk.slot, talk.end(How::Deleted)))?;
        }
        Ok(Report::Closed)
    }

    fn handle(&mut self, event: Event<'_>, outcome: &mut Result<()>) {
        if outcome.is_ok() {
            *outcome = self.check(event);
        }
    }

    fn check(&mut self, event: Event<'_>) -> Result<()> {
        let peer = match &event {
            Event::Message(message) => message.peer(),
            Event::Incoming(incoming) => incoming.peer(),
            Event::Completed(completion) => match completion.peer {
                Some(peer) => peer,
                None if self.revokes.remove(&completion.id) => {
                    return Ok(completion.result.clone()?);
                }
                None => return Err("a revoke completed twice".into()),
            },
            Event::Writable(peer)
            | Event::Left(peer)
            | Event::Lost { peer, .. }
            | Event::Dropped { peer, .. }
            | Event::Refused { peer, .. }
            | Event::Undelivered { peer, .. }
            | Event::Deleted { peer, .. } => *peer,
            _ => return Err(format!("unknown event {event:?}").into()),
        };
        let Some(talk) = self.talks.get_mut(&peer) else {
            return Err(format!("{event:?} came after the peer's Deleted event").into());
        };
        match event {
            Event::Left(_) | Event::Lost { .. } | Event::Deleted { .. }
                if talk.has_operations() =>
            {
                return Err(format!("{event:?} came before all completions").into());
            }
            Event::Message(message) => talk.receive(&message, &mut self.totals)?,
            Event::Incoming(incoming) if incoming.len().is_multiple_of(2) => {
                let buffer = Vec::with_capacity(incoming.len());
                incoming.land_in(buffer);
            }
            Event::Completed(completion) => talk.complete(completion, &mut self.totals)?,
            Event::Writable(_) => talk.unblock(),
            Event::Dropped { error, .. } => talk.miss(error)?,
            Event::Refused { error, .. } => talk.fail(error)?,
            Event::Left(_) => {
                talk.ending = Some(How::Left);
                self.to_delete.push(peer);
            }
            Event::Lost { error, .. } => {
                talk.ending = Some(How::Lost(error.to_string()));
                self.to_delete.push(peer);
            }
            Event::Deleted { result, .. } => {
                let how = match (talk.ending.take(), result) {
                    (Some(How::Deleted), Err(error)) => How::Lost(error.to_string()),
                    (how, _) => how.ok_or("a peer was deleted unasked")?,
                };
                self.reports.push(Report::Ended(talk.slot, talk.end(how)));
                self.talks.remove(&peer);
                self.to_delete.retain(|other| *other != peer);
            }
            _ => {}
        }
        Ok(())
    }
}
