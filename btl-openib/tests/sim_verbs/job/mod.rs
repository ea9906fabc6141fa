//! Whole jobs on a virtual clock: random devices, traffic, additions, deletions and mishaps.
//!
//! `BTL_TEST_SEEDS=FIRST..END` chooses the seeds; a failure names its own.
//! `BTL_TEST_TRACE=1` prints every step.

macro_rules! trace {
    ($($text:tt)*) => {
        if *$crate::job::TRACING {
            println!($($text)*);
        }
    };
}

mod books;
mod member;
mod model;
mod setup;
mod streams;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::Duration;

use btl::transport::Clock;
use btl_openib::verbs::sim::{Fabric, Live, Outage, Profile};
use btl_openib::verbs::{AsyncEvent, PortNumber, PortState};
use fastrand::Rng;

use member::Member;
use model::{Model, Totals};
use setup::Setup;

static TRACING: LazyLock<bool> = LazyLock::new(|| std::env::var_os("BTL_TEST_TRACE").is_some());

struct Job {
    rng: Rng,
    clock: Clock,
    fabric: Fabric,
    members: Vec<Member>,
    model: Model,
    mishaps: bool,
    /// The device and port of each host's second rail, if it has one.
    spare: Option<(usize, PortNumber)>,
    /// Whether a transfer may be waiting for a rail that was cut to time out.
    has_fresh_cut: bool,
}

impl Job {
    fn new(seed: u64, setup: &Setup) -> Self {
        let (mut rng, clock) = (Rng::with_seed(seed), Clock::manual());
        let fabric = if setup.reordering {
            Fabric::new(seed).with_reordering()
        } else {
            Fabric::new(seed)
        };
        let members: Vec<_> = (0..setup.nodes)
            .map(|rank| setup.member(rank, &fabric, &clock, &mut rng))
            .collect();
        let model = Model::new(
            clock.clone(),
            members.iter().map(Member::card).collect(),
            setup.atomics.is_none(),
        );
        Self {
            rng,
            clock,
            fabric,
            members,
            model,
            mishaps: setup.mishaps,
            spare: setup.spare(),
            has_fresh_cut: false,
        }
    }

    fn step(&mut self) {
        let (rng, model, count) = (&mut self.rng, &mut self.model, self.members.len());
        let rank = rng.usize(..count);
        let other = (rank + rng.usize(1..count)) % count;
        let member = &mut self.members[rank];
        match rng.u32(..1000) {
            0..548 => member.progress(model),
            548..552 => member.start_hoarding(),
            552..556 => member.empty_inbox(),
            556..559 => self.send_then_compute(rank, other),
            559 => {
                model.totals.early_closes += 1;
                member.begin_close(model);
            }
            560..580 => member.arm(),
            580..600 => self.clock.advance(Duration::from_millis(rng.u64(1..20))),
            600..780 => member.send(other, rng, model),
            780..800 => member.burst(other, rng.usize(..400), rng, model),
            800..890 => member.one_sided(other, rng, model),
            890..980 => member.add(&[other, (other + rng.usize(..2)) % count], model),
            980..990 => member.delete(other, model),
            990..992 => self.keep_busy(rank),
            992 => self.cut_spare_rail(rank),
            993.. if self.mishaps => self.mishap(rank, other),
            _ => {}
        }
    }

    /// One member calls nothing for two minutes, which must not count against it.
    fn keep_busy(&mut self, rank: usize) {
        trace!("{rank} is busy");
        for pass in 0..600 {
            if pass % 10 == 9 {
                self.clock.advance(Duration::from_secs(2));
            }
            let others = self
                .members
                .iter_mut()
                .enumerate()
                .filter(|(other, _)| *other != rank);
            others.for_each(|(_, member)| member.progress(&mut self.model));
        }
    }

    /// Short messages to a connected peer with room arrive though their sender calls nothing more.
    fn send_then_compute(&mut self, rank: usize, other: usize) {
        if std::mem::take(&mut self.has_fresh_cut) {
            let until = self.clock.now() + Duration::from_secs(25);
            self.settle("rails time out", |job| {
                (job.clock.now() < until).then(String::new)
            });
        }
        let mut quiet = 0;
        while quiet < 200 {
            quiet = if self.pass() { 0 } else { quiet + 1 };
        }
        let (Some(stream), Some(_)) = (
            self.members[rank].open_stream(other),
            self.members[other].open_stream(rank),
        ) else {
            return;
        };
        if self.model.is_afflicted(rank, other) {
            return;
        }
        // An idle connection has room for one message. For more, the sender waits as the manual says.
        for count in [1, self.rng.usize(..400)] {
            self.members[rank].burst(other, count, &mut self.rng, &mut self.model);
            while count > 1 && !self.members[rank].has_sent(other, &mut self.model) {
                self.members[other].progress(&mut self.model);
            }
            self.model.totals.unpolled_sends += self.model.streams.in_flight(stream) as u64;
            let arrived = (0..10_000).any(|_| {
                self.members[other].progress(&mut self.model);
                self.model.streams.in_flight(stream) == 0
            });
            assert!(
                arrived,
                "messages from {rank} to {other} wait for their sender"
            );
        }
    }

    /// No mishap: it excuses nothing.
    fn cut_spare_rail(&mut self, rank: usize) {
        if let Some((device, port)) = self.spare {
            trace!("{rank} loses its spare rail");
            self.has_fresh_cut = true;
            (self.members[rank].sim).set_port_state(device, port, PortState::Down);
        }
    }

    fn mishap(&mut self, rank: usize, other: usize) {
        let (rng, sim) = (&mut self.rng, self.members[rank].sim.clone());
        self.model.totals.mishaps += 1;
        let kind = rng.u32(..8);
        trace!("mishap {kind} on {rank}, with {other}");
        match kind {
            0 => {
                let outage = if rng.bool() {
                    Outage::Silent
                } else {
                    Outage::Reported
                };
                self.fabric.cut(&sim, &self.members[other].sim, outage);
                return self.model.afflict_pair(rank, other);
            }
            1 => self.members[rank].die(&mut self.model),
            2 => {
                if let Some(qp) = rng.choice(sim.queue_pairs(0)) {
                    sim.inject_async(0, AsyncEvent::QpFatal(qp));
                }
            }
            _ => {
                let code = rng
                    .choice([libc::EIO, libc::ENOMEM, -libc::EINVAL])
                    .unwrap();
                sim.faults().once_any(rng.u64(..60), code);
            }
        }
        self.model.afflict(rank);
    }

    /// Drives everyone until `done`. Time passes only when nothing else happens, so that nothing
    /// but a real stall can run into a timeout.
    fn settle(&mut self, what: &str, done: impl Fn(&mut Self) -> Option<String>) {
        let (start, mut quiet, mut passes) = (self.clock.now(), 0, 0);
        while let Some(missing) = done(self) {
            quiet = if self.pass() { 0 } else { quiet + 1 };
            if quiet > 20 {
                self.clock
                    .advance(Duration::from_millis(10 * quiet).min(Duration::from_secs(1)));
            }
            passes += 1;
            assert!(
                self.clock.now() - start < Duration::from_secs(1200) && passes < 1_000_000,
                "stuck while {what}: {missing}"
            );
        }
    }

    /// Gives everyone a turn, and answers whether anything happened.
    fn pass(&mut self) -> bool {
        let before = self.activity();
        for member in &mut self.members {
            member.progress(&mut self.model);
        }
        self.activity() != before
    }

    fn activity(&self) -> u64 {
        self.model.totals.events
            + self
                .members
                .iter()
                .map(|member| member.sim.counts().requests)
                .sum::<u64>()
    }

    fn finish(mut self) -> Totals {
        self.members.iter_mut().for_each(Member::empty_inbox);
        self.settle("ending deletions", |job| {
            let mut members = job.members.iter();
            members.find_map(|member| member.deleting().or(member.closing()))
        });
        self.settle("draining", |Self { members, model, .. }| {
            // A caller waits for as long as its peer has not added it.
            members.iter_mut().for_each(|it| it.add_everyone(model));
            let waiting = members.iter().find_map(|it| it.unfinished(model));
            waiting.or_else(|| (model.streams).owed(|from, to| !model.will_never_add(to, from)))
        });
        for member in &mut self.members {
            member.begin_close(&mut self.model);
        }
        self.settle("closing", |job| {
            job.members.iter().find_map(Member::closing)
        });
        assert_eq!(self.model.streams.owed(|_, _| true), None);
        for member in &self.members {
            assert_eq!(member.sim.live(), Live::default());
        }
        assert_eq!(self.fabric.violations(), [""; 0]);
        Totals {
            seeds: 1,
            ..self.model.totals
        }
    }
}

fn run(seed: u64, change: fn(&mut Setup)) -> Option<Totals> {
    let mut setup = Setup::new(seed);
    change(&mut setup);
    let outcome = catch_unwind(AssertUnwindSafe(|| {
        let mut job = Job::new(seed, &setup);
        (0..setup.steps).for_each(|_| job.step());
        job.finish()
    }));
    outcome
        .inspect_err(|_| println!("replay with BTL_TEST_SEEDS={seed}..{}: {setup:?}", seed + 1))
        .ok()
}

fn run_all(default: Range<u64>, change: fn(&mut Setup)) -> Totals {
    let seeds = std::env::var("BTL_TEST_SEEDS").map_or(default, |text| {
        let (first, end) = text.split_once("..").expect("BTL_TEST_SEEDS=FIRST..END");
        first.parse().unwrap()..end.parse().unwrap()
    });
    let (mut totals, mut failed) = (Totals::default(), Vec::new());
    for seed in seeds.clone() {
        match run(seed, change) {
            Some(more) => totals = totals.plus(more),
            None => failed.push(seed),
        }
    }
    println!("seeds {seeds:?}: {totals:?}");
    assert!(failed.is_empty(), "these seeds failed: {failed:?}");
    totals
}

#[test]
fn keeps_every_promise() {
    let totals = run_all(0..200, |_| {});
    let rare = [
        totals.early_closes,
        totals.full_inboxes,
        totals.unpolled_sends,
    ];
    assert!(totals.seeds < 100 || !rare.contains(&0));
}

/// The simulator records an overrun as a violation, which `finish` checks.
#[test]
fn never_overruns_a_queue_that_was_resized_lower() {
    let totals = run_all(1000..1100, Setup::cramp);
    assert!(totals.resized_lower > 0);
}

#[test]
fn keeps_every_promise_on_each_driver() {
    run_all(2000..2030, |setup| setup.pose_as(Profile::mlx5));
    run_all(3000..3030, |setup| setup.pose_as(Profile::irdma));
    run_all(4000..4030, |setup| setup.pose_as(Profile::bnxt_re));
}

#[test]
fn a_seed_replays_exactly() {
    for seed in 0..10 {
        assert_eq!(
            run(seed, |_| {}).unwrap(),
            run(seed, |_| {}).unwrap(),
            "seed {seed}"
        );
    }
}
