//! Kills, pauses, restarts and cuts off the workers of a job while they exchange checked traffic.
//!
//! `scripts/soak` builds it and starts it where each transport needs it.

mod control;
mod conversation;
mod faults;
mod job;
mod member;
mod network;
mod one_sided;
mod script;
mod worker;

use std::collections::BTreeMap;
use std::os::fd::AsFd;
use std::process::ExitCode;
use std::time::{Duration, Instant};

use btl::{Builder, Node};
use rustix::process::{Signal, set_parent_process_death_signal};

use crate::faults::{Fault, VETERANS};
use crate::job::{Job, SIZE};
use btl_tests::Usage;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error>>;

const USAGE: &str =
    "usage: btl-soak --btl loopback|sm|tcp|openib [--minutes M] [--cycles N] [--seed K]";

/// A node's tables keep the size of their busiest moment, and it remembers 1,024 deleted peers.
const HEAP_SLACK_KIB: usize = 1 << 10;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Transport {
    Loopback,
    Sm,
    Tcp,
    OpenIb,
}

impl Transport {
    const ALL: [Self; 4] = [Self::Loopback, Self::Sm, Self::Tcp, Self::OpenIb];

    fn name(self) -> &'static str {
        match self {
            Self::Loopback => "loopback",
            Self::Sm => "sm",
            Self::Tcp => "tcp",
            Self::OpenIb => "openib",
        }
    }

    /// Short, so that a run sees many timeouts; longer where the machine is emulated.
    fn peer_timeout(self) -> Duration {
        Duration::from_secs(if self == Self::OpenIb { 12 } else { 4 })
    }

    /// The mean time between two rounds with one peer. It keeps the load well below one core.
    fn rest(self) -> Duration {
        Duration::from_millis(if self == Self::OpenIb { 1000 } else { 50 })
    }

    fn builder(self) -> Builder {
        let timeout = format!("{}s", self.peer_timeout().as_secs());
        let builder = (Node::builder().param("btl.peer_timeout", &timeout))
            .param("btl.connect_timeout", &timeout)
            .param("btl.close_timeout", "100s")
            .param("btl.spin_time", "0s")
            .param("btl.pool_size", "4m");
        match self {
            Self::Loopback => builder.with(btl_loopback::Loopback),
            Self::Sm => builder.with(btl_sm::Sm),
            Self::Tcp => builder.with(btl_tcp::Tcp),
            Self::OpenIb => builder.with(btl_openib::OpenIb),
        }
    }
}

struct Options {
    transport: Transport,
    time: Duration,
    cycles: u32,
    seed: u64,
    worker: bool,
}

impl Options {
    fn parse(mut arguments: impl Iterator<Item = String>) -> Result<Self> {
        let (mut name, mut minutes, mut cycles) = (String::new(), 10.0, None);
        let (mut seed, mut worker) = (fastrand::u32(..).into(), false);
        while let Some(flag) = arguments.next() {
            let mut value = || arguments.next().ok_or(format!("{flag} needs a value"));
            match flag.as_str() {
                "--btl" => name = value()?,
                "--minutes" => minutes = value()?.parse()?,
                "--cycles" => cycles = Some(value()?.parse()?),
                "--seed" => seed = value()?.parse()?,
                "--worker" => worker = true,
                _ => return Err(format!("unknown argument {flag:?}").into()),
            }
        }
        let transport = Transport::ALL.into_iter().find(|it| it.name() == name);
        let transport = transport.ok_or(format!("no transport is named {name:?}"))?;
        Ok(Self {
            transport,
            time: Duration::try_from_secs_f64(60.0 * minutes)?,
            cycles: cycles.unwrap_or(if transport == Transport::OpenIb {
                1000
            } else {
                10_000
            }),
            seed,
            worker,
        })
    }
}

fn main() -> ExitCode {
    let options = match Options::parse(std::env::args().skip(1)) {
        Ok(options) => options,
        Err(error) => {
            eprintln!("{error}\n{USAGE}");
            return ExitCode::from(2);
        }
    };
    let outcome = if options.worker {
        work(options.transport)
    } else {
        soak(&options)
    };
    if let Err(error) = &outcome {
        eprintln!(
            "{}: FAILED with seed {}: {error}",
            options.transport.name(),
            options.seed
        );
    }
    ExitCode::from(u8::from(outcome.is_err()))
}

fn work(transport: Transport) -> Result<()> {
    // A paused worker would not see its supervisor's socket close.
    set_parent_process_death_signal(Some(Signal::KILL))?;
    worker::run(
        transport,
        &std::io::stdin().as_fd().try_clone_to_owned()?.into(),
    );
    Ok(())
}

fn soak(options: &Options) -> Result<()> {
    let Options {
        transport,
        time,
        cycles,
        seed,
        ..
    } = *options;
    let (name, job) = (transport.name(), &mut Job::new(transport, seed)?);

    // What is made on first use, and then kept, is no leak.
    job.mend()?;
    (0..5).try_for_each(|_| job.check(0..SIZE))?;
    job.part_all()?;
    let before: Vec<Usage> = (0..VETERANS)
        .map(|slot| job.measure(slot))
        .collect::<Result<_>>()?;
    println!("{name}: seed {seed}; at the start: {}", before[0]);

    job.mend()?;
    let survived = inflict_faults(job, time)?;
    job.check(0..SIZE)?;
    job.part_all()?;
    let count: u32 = survived.values().sum();
    println!("{name}: {count} faults survived in {time:?}: {survived:?}");
    println!(
        "{name}: after the faults: {}",
        expect_no_growth(job, &before)?
    );

    for cycle in 0..cycles {
        let (a, b) = if job.rng.bool() { (0, 1) } else { (1, 0) };
        let outcome = (job.meet(a, b, true)).and_then(|()| job.check([a, b]));
        (outcome.and_then(|()| job.part(a, b)))
            .map_err(|error| format!("cycle {cycle}: {error}"))?;
    }
    let after = expect_no_growth(job, &before)?;
    println!("{name}: after {cycles} add, connect and delete cycles: {after}");

    let control::Totals {
        messages,
        bytes,
        one_sided,
    } = job.totals;
    let megabytes = bytes / 1_000_000;
    println!(
        "{name}: ok; checked {messages} messages ({megabytes} MB) and {one_sided} one-sided operations"
    );
    Ok(())
}

fn inflict_faults(job: &mut Job, time: Duration) -> Result<BTreeMap<Fault, u32>> {
    let (started, mut survived, mut deck) = (Instant::now(), BTreeMap::new(), Vec::new());
    while started.elapsed() < time {
        let Some(fault) = deck.pop() else {
            deck = Fault::deck(job.transport);
            job.rng.shuffle(&mut deck);
            continue;
        };
        // One fault in four strikes while the connections after the last are still being made.
        let (calm, delay) = (job.rng.u32(..4) > 0, job.rng.f32());
        let lull = match calm {
            true => job
                .check(0..SIZE)
                .and_then(|()| job.let_run(job.transport.rest().mul_f32(delay))),
            false => job.let_run(Duration::from_millis(3).mul_f32(delay)),
        };
        let at = started.elapsed().as_secs();
        lull.map_err(|error| format!("after {survived:?}, at {at} s: {error}"))?;
        fault
            .inflict(job)
            .map_err(|error| format!("{fault:?} at {at} s: {error}"))?;
        *survived.entry(fault).or_default() += 1;
    }
    Ok(survived)
}

/// Compares the veterans, which have no peers now, with how they were. It gives the first's usage.
fn expect_no_growth(job: &mut Job, before: &[Usage]) -> Result<Usage> {
    let threads = job.transport == Transport::Loopback;
    let nodes = if threads { SIZE } else { 1 };
    for (slot, before) in before.iter().enumerate() {
        // A socket may outlive its peer for a moment, such as that of a call that came too late.
        let deadline = Instant::now() + 2 * job.transport.peer_timeout();
        while let now = job.measure(slot)?
            && now.has_outgrown(before, (nodes, HEAP_SLACK_KIB))
        {
            if Instant::now() > deadline {
                return Err(format!("worker {slot} grew from {before} to {now}").into());
            }
            job.let_run(Duration::from_millis(500))?;
        }
    }
    job.measure(0)
}
