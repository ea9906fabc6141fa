//! Latency: one message there, one back.

use btl::bootstrap::Job;

use super::endpoint::Side;
use super::{check, row, timing, title};
use crate::cli::{Bench, Pingpong};
use crate::failure::Result;
use crate::launch::{self, Shape};
use crate::rank::Rank;
use crate::report::{Plot, Progress};
use crate::setup::Setup;
use crate::text::{self, figure};

const COLUMNS: &[usize] = &[10, 10, 12, 12, 12];

pub(crate) fn pingpong(setup: &Setup, args: &Pingpong) -> Result<()> {
    let bench = &args.bench;
    check(setup, bench)?;
    let asked = args.idle_peers.map(|idle| idle + 2).or(bench.ranks.count);
    let shape = Shape {
        asked,
        busy: 2,
        ..Shape::new(bench.ranks, 2)
    };
    launch::on_each_rank(setup, shape, |job| {
        between_two(
            job,
            setup,
            |rank| lead(rank, bench),
            |rank| follow(rank, bench),
        )
    })
}

/// Runs `lead` on rank 0 and `follow` on rank 1. Any others connect to both, and sleep.
pub(super) fn between_two(
    job: &mut Job,
    setup: &Setup,
    lead: impl FnOnce(&mut Rank<'_>) -> Result<()>,
    follow: impl FnOnce(&mut Rank<'_>) -> Result<()>,
) -> Result<()> {
    let mut rank = Rank::join(job, setup)?;
    let id = rank.id();
    let partners: Vec<_> = rank.others().filter(|&other| id < 2 || other < 2).collect();
    rank.connect(&partners)?;
    match id {
        0 => lead(&mut rank).and_then(|()| rank.barrier())?,
        1 => follow(&mut rank).and_then(|()| rank.barrier())?,
        _ => rank.job.barrier()?,
    }
    rank.finish()
}

fn lead(rank: &mut Rank<'_>, bench: &Bench) -> Result<()> {
    let (report, peer, transport) = (rank.report, rank.peers[1], rank.transports([1]));
    let idle = rank.peers.len() - 2;
    let mut title = title("Latency", &transport, bench);
    if idle > 0 {
        title += &format!(", {idle} idle peers");
    }
    let mut plot = Plot::new(bench.plot.clone());
    report.text(format_args!("{title} (half a round trip)"))?;
    report.cells(
        COLUMNS,
        &[&"btl", &"size", &"mean µs", &"p50 µs", &"p99 µs"],
    )?;
    for &size in &bench.sizes {
        let label = text::size(size as u64);
        let seconds = Side::new(rank, peer, size, bench)?.lead(&[peer], |endpoint| {
            let progress = Progress::new(report, format!("pingpong {label}"), bench.seconds);
            let mut round_trip = || {
                let before = endpoint.inbox.messages;
                endpoint.send(peer)?;
                endpoint.until(|inbox| inbox.messages > before)
            };
            let mean = timing::mean(bench.seconds, &progress, &mut round_trip)?;
            let [p50, p99] = timing::quantiles(bench.seconds / 5, [0.5, 0.99], round_trip)?;
            Ok([mean, p50, p99])
        })?;
        let [mean, p50, p99] = seconds.map(|round_trip| round_trip / 2.0 * 1e6);
        report.cells(
            COLUMNS,
            &[
                &transport,
                &label,
                &figure(mean),
                &figure(p50),
                &figure(p99),
            ],
        )?;
        let row = row("latency", &transport, size, mean, bench);
        report.json(
            row.with("p50", p50)
                .with("p99", p99)
                .with("idle_peers", idle),
        )?;
        for (name, value) in [("mean", mean), ("p50", p50), ("p99", p99)] {
            plot.add(name, size, value);
        }
    }
    plot.save(&title, "half a round trip, µs")
}

fn follow(rank: &mut Rank<'_>, bench: &Bench) -> Result<()> {
    let peer = rank.peers[0];
    bench.sizes.iter().try_for_each(|&size| {
        Side::new(rank, peer, size, bench)?.follow(
            peer,
            &[],
            |inbox, answered| inbox.messages > answered,
            |endpoint| endpoint.send(peer),
        )
    })
}
