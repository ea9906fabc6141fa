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

mod member;
mod model;
mod setup;

use std::ops::Range;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::LazyLock;
use std::time::Duration;

use btl::transport::Clock;
use btl_openib::verbs::AsyncEvent;
use btl_openib::verbs::sim::{Fabric, Live, Outage};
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
        }
    }

    fn step(&mut self) {
        let (rng, model, count) = (&mut self.rng, &mut self.model, self.members.len());
        let rank = rng.usize(..count);
        let other = (rank + rng.usize(1..count)) % count;
        let member = &mut self.members[rank];
        match rng.u32(..1000) {
            0..560 => member.progress(model),
            560..580 => member.arm(),
            580..600 => self.clock.advance(Duration::from_millis(rng.u64(1..20))),
            600..780 => member.send(other, rng, model),
            780..800 => (0..rng.u32(..400)).for_each(|_| member.send_small(other, rng, model)),
            800..890 => member.one_sided(other, rng, model),
            890..980 => member.add(&[other, (other + rng.usize(..2)) % count], model),
            980..990 => member.delete(other, model),
            990..992 => self.keep_busy(rank),
            992.. if self.mishaps => self.mishap(rank, other),
            _ => {}
        }
    }

    /// One member calls nothing for two minutes, which must not count against it.
    fn keep_busy(&mut self, rank: usize) {
        trace!("{rank} is busy");
        for round in 0..600 {
            if round % 10 == 9 {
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
            1 => self.members[rank].die(),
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
        let (start, mut quiet, mut rounds) = (self.clock.now(), 0, 0);
        while let Some(missing) = done(self) {
            let before = self.activity();
            self.members
                .iter_mut()
                .for_each(|member| member.progress(&mut self.model));
            quiet = if self.activity() == before {
                quiet + 1
            } else {
                0
            };
            if quiet > 20 {
                self.clock
                    .advance(Duration::from_millis(10 * quiet).min(Duration::from_secs(1)));
            }
            rounds += 1;
            assert!(
                self.clock.now() - start < Duration::from_secs(1200) && rounds < 1_000_000,
                "stuck while {what}: {missing}"
            );
        }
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
        let everyone: Vec<_> = (0..self.members.len()).collect();
        self.settle("ending deletions", |job| {
            job.members.iter().find_map(Member::deleting)
        });
        self.settle("draining", |job| {
            // A caller waits for as long as its peer has not added it.
            job.members
                .iter_mut()
                .for_each(|member| member.add_each(&everyone, &mut job.model));
            let waiting = job
                .members
                .iter()
                .find_map(|member| member.unfinished(&job.model));
            waiting.or_else(|| job.model.undelivered())
        });
        for member in &mut self.members {
            everyone
                .iter()
                .for_each(|&other| member.delete(other, &mut self.model));
        }
        self.settle("closing", |job| {
            job.members.iter().find_map(Member::deleting)
        });
        for member in self.members.drain(..) {
            assert_eq!(member.close(&self.model).live(), Live::default());
        }
        assert_eq!(self.fabric.violations(), [""; 0]);
        self.model.totals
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
    assert!(totals.events > 0);
}

/// The simulator records an overrun as a violation, which `finish` checks.
#[test]
fn never_overruns_a_queue_that_was_resized_lower() {
    let totals = run_all(1000..1100, Setup::cramp);
    assert!(totals.resized_lower > 0);
}

#[test]
fn a_message_may_cross_its_receivers_deletion() {
    for seed in [47_693, 79_471] {
        assert!(run(seed, |_| {}).is_some());
    }
}

#[test]
fn a_job_ends_though_two_members_can_never_reconnect() {
    assert!(run(61_731, |_| {}).is_some());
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
