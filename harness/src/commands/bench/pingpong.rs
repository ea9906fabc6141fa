//! Latency: one message there, one back.

use super::endpoint::Side;
use super::handle::Round;
use super::pair::{self, Leader, Via};
use super::plan::Plan;
use super::timing::{Latency, RoundTrips};
use super::{api_name, check, on_handle, row, title};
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

fn measure(leader: &mut Leader<'_>, size: usize, bench: &Bench) -> Result<Latency> {
    let (peer, plan) = (leader.peer, Plan::new(None, size, bench));
    let label = format!("pingpong {}", text::size(size as u64));
    let progress = Progress::new(leader.report, label, bench.seconds);
    let mut trips = RoundTrips::new(bench.seconds, &progress);
    if let Via::Handle(handle, executor) = leader.via {
        let mut round = Round::begin((handle, executor), peer, plan)?;
        let latency = round.latency(trips)?;
        return round.end().map(|()| latency);
    }
    let side = leader.via.side(peer, plan, bench)?;
    side.lead(&[peer], |endpoint| {
        loop {
            let before = endpoint.inbox.messages;
            endpoint.send(peer)?;
            trips.note_send();
            let result = trips.result();
            endpoint.until(|inbox| inbox.messages > before)?;
            if let Some(latency) = result {
                return Ok(latency);
            }
        }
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
        let Latency { mean, p50, p99 } = measure(&mut leader, size, bench)?;
        let [mean, p50, p99] = [mean, p50, p99].map(|round_trip| round_trip / 2.0 * 1e6);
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
