//! Tries messages and puts between pairs of ranks, each with a deadline.

use std::collections::{BTreeMap, HashMap, VecDeque};
use std::fmt;
use std::time::{Duration, Instant};

use btl::transport::connect::RetryPolicy;
use btl::{Access, Event, Node, Peer, RailState, Region, RegionKey, Status, Tag};

use crate::failure::{Failure, Result};
use crate::pattern::Pattern;
use crate::rank::{PACE, Rank};
use crate::text;

const PING: Tag = Tag::new(1);
const PONG: Tag = Tag::new(2);
const WANT_REGION: Tag = Tag::new(3);
const KEY: Tag = Tag::new(4);
const CHECK_REGION: Tag = Tag::new(5);
/// It holds what went wrong, or nothing.
const CHECKED: Tag = Tag::new(6);

const PUT_LEN: usize = 128 << 10;
/// How many pairs a rank tries at once, not counting those whose step has taken `STALLED`.
const AT_ONCE: usize = 8;
const STALLED: Duration = Duration::from_millis(500);

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(super) enum Step {
    /// A message of this length, there and back.
    Echo(usize),
    Put,
}

impl fmt::Display for Step {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match *self {
            Self::Echo(len) => write!(f, "a message of {}", text::size(len as u64)),
            Self::Put => write!(f, "a put of {}", text::size(PUT_LEN as u64)),
        }
    }
}

/// How far a pair got.
#[derive(Debug, Default)]
pub(super) struct Outcome {
    /// The last message that came back.
    pub(super) passed: Option<usize>,
    pub(super) failure: Option<(Step, Fault)>,
}

#[derive(Debug, thiserror::Error)]
pub(super) enum Fault {
    #[error("it got no answer within {0:?}")]
    Silence(Duration),
    #[error("no connection after {0:?}: {1}")]
    Unconnected(Duration, String),
    #[error(transparent)]
    Btl(#[from] btl::Error),
    #[error("{0}")]
    Wrong(String),
}

struct Trial {
    rank: usize,
    /// The first is under way.
    steps: VecDeque<Step>,
    since: Instant,
    /// Whether the pair was still connecting at the last look.
    was_connecting: bool,
    outcome: Outcome,
}

struct Trials<'a> {
    node: &'a mut Node,
    timeout: Duration,
    /// Time for each transport to use up its retries.
    connect_timeout: Duration,
    running: HashMap<Peer, Trial>,
    outcomes: BTreeMap<usize, Outcome>,
    /// Those that other ranks are putting into.
    regions: HashMap<Peer, Region>,
}

/// Takes each of the ranks in `plans` through its steps, up to the first that fails, and answers
/// the other ranks' trials. All ranks call it. It returns when every rail has been tested.
pub(super) fn run(
    rank: &mut Rank<'_>,
    plans: Vec<(usize, Vec<Step>)>,
    timeout: Duration,
) -> Result<BTreeMap<usize, Outcome>> {
    let retries = RetryPolicy::from_params(rank.node.params()).timeout;
    let mut trials = Trials {
        connect_timeout: retries * rank.node.transports().len() as u32 + timeout,
        node: &mut rank.node,
        timeout,
        running: HashMap::new(),
        outcomes: BTreeMap::new(),
        regions: HashMap::new(),
    };
    for (other, _) in &plans {
        // The first step gives the reason.
        let _ = trials.node.connect(rank.peers[*other]);
    }
    for (other, steps) in plans {
        while trials.active() >= AT_ONCE {
            trials.turn()?;
        }
        trials.begin(other, rank.peers[other], steps);
    }
    while !trials.running.is_empty() {
        trials.turn()?;
    }
    rank.job.barrier_with(|| trials.turn())?;
    let start = Instant::now();
    for &peer in &rank.peers {
        while trials.is_testing_a_rail(peer) && start.elapsed() < timeout {
            trials.turn()?;
        }
    }
    rank.job.barrier_with(|| trials.turn())?;
    Ok(trials.outcomes)
}

fn pattern(len: usize) -> Pattern {
    Pattern::new(0, len as u64)
}

fn filled(len: usize) -> Vec<u8> {
    let mut bytes = vec![0; len];
    pattern(len).fill(&mut bytes);
    bytes
}

fn check(bytes: &[u8], len: usize) -> Result<(), Fault> {
    let damage = match bytes.len() == len {
        true => pattern(len).check(bytes).map_err(|it| it.to_string()),
        false => Err(format!("it has {} bytes", bytes.len())),
    };
    damage.map_err(|damage| Fault::Wrong(format!("it arrived damaged: {damage}")))
}

impl Trials<'_> {
    fn active(&self) -> usize {
        let trials = self.running.values();
        trials.filter(|it| it.since.elapsed() < STALLED).count()
    }

    fn is_testing_a_rail(&self, peer: Peer) -> bool {
        let mut rails = self.node.route(peer).into_iter().flat_map(|it| it.rails);
        rails.any(|rail| matches!(rail.state, RailState::Testing))
    }

    fn begin(&mut self, rank: usize, peer: Peer, steps: Vec<Step>) {
        let trial = Trial {
            rank,
            steps: steps.into(),
            since: Instant::now(),
            was_connecting: false,
            outcome: Outcome::default(),
        };
        self.running.insert(peer, trial);
        self.start_step(peer);
    }

    fn start_step(&mut self, peer: Peer) {
        let step = self.running.get(&peer).and_then(|it| it.steps.front());
        let started = match step {
            Some(&Step::Echo(len)) => self.send(peer, PING, filled(len)),
            Some(Step::Put) => self.send(peer, WANT_REGION, Vec::new()),
            None => return self.end(peer, None),
        };
        started.unwrap_or_else(|fault| self.end(peer, Some(fault)));
    }

    fn send(&mut self, peer: Peer, tag: Tag, data: Vec<u8>) -> Result<(), Fault> {
        let sent = self.node.send_owned(peer, tag, data);
        Ok(sent.map(drop).map_err(|rejected| rejected.error)?)
    }

    fn end(&mut self, peer: Peer, fault: Option<Fault>) {
        if let Some(mut trial) = self.running.remove(&peer) {
            trial.outcome.failure = trial.steps.front().copied().zip(fault);
            self.outcomes.insert(trial.rank, trial.outcome);
        }
    }

    fn turn(&mut self) -> Result<(), Failure> {
        let mut heard = Vec::new();
        self.node.wait(PACE, |event| match event {
            Event::Message(it) => heard.push((it.peer(), Ok((it.tag(), it.into_vec())))),
            Event::Completed(it) => heard.extend(it.peer.zip(it.result.err().map(Err))),
            Event::Lost { peer, error, .. }
            | Event::Dropped { peer, error, .. }
            | Event::Refused { peer, error, .. } => heard.push((peer, Err(error))),
            _ => {}
        })?;
        for (peer, message) in heard {
            let handled = message.map_err(Fault::from);
            let handled = handled.and_then(|(tag, data)| self.hear(peer, tag, data));
            handled.unwrap_or_else(|fault| self.end(peer, Some(fault)));
        }
        let is_due = |it: &Trial| it.outcome.passed.is_none() || it.since.elapsed() >= self.timeout;
        let due = self.running.iter().filter(|(_, it)| is_due(it));
        for (peer, waited) in Vec::from_iter(due.map(|(&peer, it)| (peer, it.since.elapsed()))) {
            self.give_up_or_wait(peer, waited)?;
        }
        Ok(())
    }

    /// A step's time starts once there is a connection.
    fn give_up_or_wait(&mut self, peer: Peer, waited: Duration) -> Result<()> {
        let is_connecting = matches!(self.node.route(peer)?.status, Status::Connecting);
        let Some(trial) = self.running.get_mut(&peer) else {
            return Ok(());
        };
        match (
            is_connecting,
            std::mem::replace(&mut trial.was_connecting, is_connecting),
        ) {
            (true, _) if waited < self.connect_timeout => {}
            (true, _) => {
                let mut peers = self.node.snapshot().peers.into_iter();
                let state = peers.find(|it| it.peer == peer).and_then(|it| it.detail);
                let state = state.unwrap_or_else(|| "the transport is setting it up".into());
                self.end(peer, Some(Fault::Unconnected(self.connect_timeout, state)));
            }
            (false, true) => trial.since = Instant::now(),
            (false, false) if waited < self.timeout => {}
            (false, false) => self.end(peer, Some(Fault::Silence(self.timeout))),
        }
        Ok(())
    }

    fn hear(&mut self, peer: Peer, tag: Tag, data: Vec<u8>) -> Result<(), Fault> {
        let step = self.running.get(&peer).and_then(|it| it.steps.front());
        match (tag, step) {
            (PING, _) => self.send(peer, PONG, data),
            (WANT_REGION, _) => match self.node.allocate_region(PUT_LEN, Access::WRITE) {
                Ok(region) => {
                    let key = region.key().to_bytes();
                    self.regions.insert(peer, region);
                    self.send(peer, KEY, key)
                }
                Err(error) => self.send(peer, CHECKED, error.to_string().into()),
            },
            (CHECK_REGION, _) => {
                let mut bytes = vec![0; PUT_LEN];
                if let Some(region) = self.regions.remove(&peer) {
                    region.read(0, &mut bytes)?;
                }
                let damage = check(&bytes, PUT_LEN).err().map(|it| it.to_string());
                self.send(peer, CHECKED, damage.unwrap_or_default().into())
            }
            (PONG, Some(&Step::Echo(len))) => check(&data, len).map(|()| self.pass(peer)),
            (KEY, Some(Step::Put)) => {
                let key =
                    RegionKey::from_bytes(&data).map_err(|it| Fault::Wrong(it.to_string()))?;
                let put = self.node.put(peer, &key, 0, filled(PUT_LEN));
                put.map_err(|rejected| rejected.error)?;
                self.send(peer, CHECK_REGION, Vec::new())
            }
            (CHECKED, Some(Step::Put)) if data.is_empty() => {
                self.pass(peer);
                Ok(())
            }
            (CHECKED, Some(Step::Put)) => Err(Fault::Wrong(String::from_utf8_lossy(&data).into())),
            // The answer to a step that has been given up.
            _ => Ok(()),
        }
    }

    fn pass(&mut self, peer: Peer) {
        if let Some(trial) = self.running.get_mut(&peer) {
            if let Some(Step::Echo(len)) = trial.steps.pop_front() {
                trial.outcome.passed = Some(len);
            }
            trial.since = Instant::now();
        }
        self.start_step(peer);
    }
}
