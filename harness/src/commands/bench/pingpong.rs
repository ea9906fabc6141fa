//! Latency: one message there, one back.

use super::endpoint::Side;
use super::handle::Round;
use super::pair::{self, Leader, Via};
use super::plan::Plan;
use super::{api_name, check, on_handle, row, timing, title};
use crate::cli::{Bench, Pingpong};
use crate::failure::Result;
use crate::launch::Shape;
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
    let sides = (&args.counterpart, bench, shape);
    pair::run(
        setup,
        sides,
        |leader| lead(leader, args),
        |rank| follow(rank, bench),
    )
}

/// The mean, median and 99th percentile of a round trip, in seconds.
fn measure(leader: &mut Leader<'_>, size: usize, bench: &Bench) -> Result<[f64; 3]> {
    let (peer, plan, fractions) = (leader.peer, Plan::new(None, size, bench), [0.5, 0.99]);
    let label = format!("pingpong {}", text::size(size as u64));
    let progress = Progress::new(leader.report, label, bench.seconds);
    if let Via::Handle(handle, executor) = leader.via {
        let mut round = Round::begin((handle, executor), peer, plan)?;
        let mean = round.mean(bench.seconds, &progress)?;
        let [p50, p99] = round.quantiles(bench.seconds / 5, fractions)?;
        return round.end().map(|()| [mean, p50, p99]);
    }
    leader
        .via
        .side(peer, plan, bench)?
        .lead(&[peer], |endpoint| {
            let mut round_trip = || {
                let before = endpoint.inbox.messages;
                endpoint.send(peer)?;
                endpoint.until(|inbox| inbox.messages > before)
            };
            let mean = timing::mean(bench.seconds, &progress, &mut round_trip)?;
            let [p50, p99] = timing::quantiles(bench.seconds / 5, fractions, round_trip)?;
            Ok([mean, p50, p99])
        })
}

fn lead(mut leader: Leader<'_>, args: &Pingpong) -> Result<()> {
    let (bench, api) = (&args.bench, args.counterpart.api);
    let (report, idle, transport) = (leader.report, leader.idle, leader.transport.clone());
    let mut title = title("Latency", &transport, bench) + on_handle(api);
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
        let seconds = measure(&mut leader, size, bench)?;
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
                .with("idle_peers", idle)
                .with("api", api_name(api)),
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
        Side::of_rank(rank, peer, size, bench)?.follow(
            peer,
            &[],
            |inbox, answered| inbox.messages > answered,
            |endpoint| endpoint.send(peer),
        )
    })
}
