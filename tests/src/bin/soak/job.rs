//! The supervisor's view of the workers: who talks to whom, and what each has reported.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::mpsc::{self, Receiver, Sender};
use std::time::{Duration, Instant};

use fastrand::Rng;

use crate::control::{End, How, Order, Report, Slot, Totals};
use crate::member::{Member, News};
use crate::network::Network;
use crate::{Result, Transport};
use btl_tests::Usage;

pub(crate) const SIZE: usize = 4;

/// Whatever takes longer than this is a hang.
const PATIENCE: Duration = Duration::from_secs(120);

pub(crate) struct Job {
    pub(crate) transport: Transport,
    pub(crate) rng: Rng,
    pub(crate) members: BTreeMap<Slot, Member>,
    pub(crate) network: Option<Network>,
    pub(crate) totals: Totals,
    /// Workers that were killed or cut off. Any other loss is a failure.
    pub(crate) may_be_lost: BTreeSet<Slot>,
    /// The addresses of the workers that are running.
    addresses: BTreeMap<Slot, Vec<u8>>,
    may_exit: Option<Slot>,
    /// Who holds whom as a peer.
    holds: BTreeSet<(Slot, Slot)>,
    /// Ends that wait to be compared with the other side's.
    ends: BTreeMap<(Slot, Slot), End>,
    checking: BTreeSet<Slot>,
    measured: Option<Usage>,
    news: (Sender<News>, Receiver<News>),
}

pub(crate) fn others(slot: Slot) -> impl Iterator<Item = Slot> {
    (0..SIZE).filter(move |other| *other != slot)
}

fn pairs() -> impl Iterator<Item = (Slot, Slot)> {
    (0..SIZE).flat_map(|a| (a + 1..SIZE).map(move |b| (a, b)))
}

impl Job {
    pub(crate) fn new(transport: Transport, seed: u64) -> Result<Self> {
        let mut job = Self {
            transport,
            rng: Rng::with_seed(seed),
            members: BTreeMap::new(),
            network: (transport == Transport::Tcp)
                .then(|| Network::new(SIZE))
                .transpose()?,
            totals: Totals::default(),
            may_be_lost: BTreeSet::new(),
            addresses: BTreeMap::new(),
            may_exit: None,
            holds: BTreeSet::new(),
            ends: BTreeMap::new(),
            checking: BTreeSet::new(),
            measured: None,
            news: mpsc::channel(),
        };
        (0..SIZE).try_for_each(|slot| job.start(slot))?;
        Ok(job)
    }

    pub(crate) fn start(&mut self, slot: Slot) -> Result<()> {
        let (network, news) = (self.network.as_ref(), self.news.0.clone());
        self.members
            .insert(slot, Member::start(self.transport, slot, network, news)?);
        self.until("a worker to start", |job| job.addresses.contains_key(&slot))
    }

    /// Ends a worker by `how`, and waits until it is gone.
    pub(crate) fn stop(&mut self, slot: Slot, how: fn(&Member) -> Result<()>) -> Result<()> {
        self.may_exit = Some(slot);
        how(&self.members[&slot])?;
        self.until("a worker to end", |job| !job.addresses.contains_key(&slot))
    }

    pub(crate) fn meet(&mut self, a: Slot, b: Slot, brief: bool) -> Result<()> {
        let seed = self.rng.u64(..);
        for (who, slot) in [(a, b), (b, a)] {
            let address = self.addresses[&slot].clone();
            self.members[&who].order(&Order::Meet {
                slot,
                address,
                seed,
                brief,
            })?;
            self.holds.insert((who, slot));
            self.ends.remove(&(who, slot));
        }
        Ok(())
    }

    pub(crate) fn part(&mut self, a: Slot, b: Slot) -> Result<()> {
        self.members[&a].order(&Order::Part(b))?;
        self.until("a deletion", |job| job.are_apart(a, b))
    }

    pub(crate) fn part_all(&mut self) -> Result<()> {
        pairs().try_for_each(|(a, b)| self.part(a, b))
    }

    pub(crate) fn are_apart(&self, a: Slot, b: Slot) -> bool {
        !self.holds.contains(&(a, b)) && !self.holds.contains(&(b, a))
    }

    /// Waits until no pair is held by one side only, and introduces all that are apart.
    pub(crate) fn mend(&mut self) -> Result<()> {
        self.until("both sides to see a loss", |job| {
            job.holds.iter().all(|&(a, b)| job.holds.contains(&(b, a)))
        })?;
        self.may_be_lost.clear();
        let apart: Vec<_> = pairs().filter(|&(a, b)| self.are_apart(a, b)).collect();
        apart
            .into_iter()
            .try_for_each(|(a, b)| self.meet(a, b, false))
    }

    /// Waits until these workers have finished a new round with each other.
    pub(crate) fn check(&mut self, slots: impl IntoIterator<Item = Slot>) -> Result<()> {
        let slots: Vec<Slot> = slots.into_iter().collect();
        for slot in &slots {
            self.members[slot].order(&Order::Check(slots.clone()))?;
        }
        self.checking.extend(slots);
        self.until("a round of traffic", |job| job.checking.is_empty())
    }

    pub(crate) fn measure(&mut self, slot: Slot) -> Result<Usage> {
        self.members[&slot].order(&Order::Measure)?;
        self.until("a measurement", |job| job.measured.is_some())?;
        Ok(self.measured.take().ok_or("no measurement")?)
    }

    pub(crate) fn let_run(&mut self, time: Duration) -> Result<()> {
        self.listen(time, |_| false).map(drop)
    }

    pub(crate) fn until(&mut self, what: &str, done: impl Fn(&Self) -> bool) -> Result<()> {
        if self.listen(PATIENCE, done)? {
            return Ok(());
        }
        let Self {
            holds, checking, ..
        } = self;
        Err(
            format!("a hang, waiting for {what}; peers held: {holds:?}; in a round: {checking:?}")
                .into(),
        )
    }

    fn listen(&mut self, time: Duration, done: impl Fn(&Self) -> bool) -> Result<bool> {
        let deadline = Instant::now() + time;
        while !done(self) {
            let left = deadline.saturating_duration_since(Instant::now());
            let Ok((slot, report)) = self.news.1.recv_timeout(left) else {
                return Ok(false);
            };
            self.note(slot, report)
                .map_err(|error| format!("worker {slot}: {error}"))?;
        }
        Ok(true)
    }

    fn note(&mut self, slot: Slot, report: Option<Report>) -> Result<()> {
        match report {
            Some(Report::Opened(address)) => drop(self.addresses.insert(slot, address)),
            Some(Report::Ended(other, end)) => self.judge(slot, other, end)?,
            Some(Report::Checked(totals)) => {
                self.totals += totals;
                self.checking.remove(&slot);
            }
            Some(Report::Measured(usage)) => self.measured = Some(usage),
            Some(Report::Closed) => {}
            Some(Report::Failed(why)) => return Err(why.into()),
            None if self.may_exit.take() == Some(slot) => {
                self.addresses.remove(&slot);
                self.members.remove(&slot);
                self.holds.retain(|(holder, _)| *holder != slot);
            }
            None => return Err("it ended unasked".into()),
        }
        Ok(())
    }

    fn judge(&mut self, slot: Slot, other: Slot, end: End) -> Result<()> {
        self.holds.remove(&(slot, other));
        if self.may_be_lost.contains(&slot) || self.may_be_lost.contains(&other) {
            return Ok(());
        }
        if let How::Lost(why) = &end.how {
            return Err(format!("it gave up worker {other}, which is alive: {why}").into());
        }
        let Some(theirs) = self.ends.remove(&(other, slot)) else {
            self.ends.insert((slot, other), end);
            return Ok(());
        };
        let delivered = |from: &End, to: &End| {
            (&from.how, &to.how) == (&How::Deleted, &How::Left) && from.sent == to.received
        };
        match delivered(&end, &theirs) || delivered(&theirs, &end) {
            true => Ok(()),
            false => Err(format!("its {end:?} does not match worker {other}'s {theirs:?}").into()),
        }
    }
}
