//! Bandwidth and rate: a window of operations, then an acknowledgement.

use btl::Peer;

use super::endpoint::{Endpoint, Side};
use super::handle::Round;
use super::pair::{self, Leader, Via};
use super::plan::Plan;
use super::{WINDOW, api_name, check, on_handle, one_sided, row, timing, title};
use crate::cli::{Api, Op, Stream};
use crate::failure::{Failure, Result};
use crate::launch::Shape;
use crate::rank::Rank;
use crate::report::{Plot, Progress};
use crate::setup::Setup;
use crate::text::{self, figure};

const COLUMNS: &[usize] = &[10, 10, 12, 12];

pub(crate) fn stream(setup: &Setup, args: &Stream) -> Result<()> {
    check(setup, &args.bench)?;
    let shape = Shape {
        busy: 2,
        ..Shape::new(args.bench.ranks, 2)
    };
    if args.op != Op::Send && args.counterpart.api != Api::Node {
        return Err(Failure::Usage("--op put and get need --api node".into()));
    }
    let sides = (&args.counterpart, &args.bench, shape);
    pair::run(
        setup,
        sides,
        |leader| lead(leader, args),
        |rank| follow(rank, args),
    )
}

/// The mean seconds of one operation.
fn measure(leader: &mut Leader<'_>, size: usize, args: &Stream, label: String) -> Result<f64> {
    let (Stream { bench, op, .. }, batch) = (args, !args.no_batch);
    let (peer, plan) = (leader.peer, Plan::new(Some(*op), size, bench));
    let progress = Progress::new(leader.report, label, bench.seconds);
    if let Via::Handle(handle, executor) = leader.via {
        let mut round = Round::begin((handle, executor), peer, plan)?;
        let window = round.window(bench.seconds, &progress)?;
        return round.end().map(|()| window / WINDOW as f64);
    }
    leader
        .via
        .side(peer, plan, bench)?
        .lead(&[peer], |endpoint| {
            if *op == Op::Send {
                let window = timing::mean(bench.seconds, &progress, || {
                    send_window(endpoint, peer, batch)
                })?;
                return Ok(window / WINDOW as f64);
            }
            one_sided::lead(endpoint, peer, *op, batch, bench.seconds, &progress)
        })
}

fn lead(mut leader: Leader<'_>, args: &Stream) -> Result<()> {
    let (Stream { bench, op, .. }, api) = (args, args.counterpart.api);
    let (report, transport) = (leader.report, leader.transport.clone());
    // The handles have no batching scope.
    let batch = !args.no_batch && api == Api::Node;
    let name = match op {
        Op::Send => "send",
        Op::Put => "put",
        Op::Get => "get",
    };
    let how = if batch { ", batched" } else { ", not batched" };
    let title = title(&format!("Stream of {name}s"), &transport, bench) + how + on_handle(api);
    let mut plot = Plot::new(bench.plot.clone());
    report.text(&title)?;
    report.cells(COLUMNS, &[&"btl", &"size", &"MB/s", &"million/s"])?;
    for &size in &bench.sizes {
        let label = text::size(size as u64);
        let seconds = measure(&mut leader, size, args, format!("{name} {label}"))?;
        let rate = 1e-6 / seconds;
        let bandwidth = rate * size as f64;
        report.cells(
            COLUMNS,
            &[&transport, &label, &figure(bandwidth), &figure(rate)],
        )?;
        for (test, value) in [("bandwidth", bandwidth), ("rate", rate)] {
            let row = row(test, &transport, size, value, bench);
            report.json(
                row.with("op", name)
                    .with("batch", batch)
                    .with("api", api_name(api)),
            )?;
        }
        plot.add(name, size, bandwidth);
    }
    plot.save(&title, "MB/s")
}

#[inline]
fn send_window(endpoint: &mut Endpoint<'_>, peer: Peer, batch: bool) -> Result<()> {
    let before = endpoint.inbox.signals;
    endpoint.window(batch, |endpoint| {
        (0..WINDOW).try_for_each(|_| endpoint.send(peer))
    })?;
    endpoint.until(|inbox| inbox.signals > before && inbox.in_flight == 0)
}

fn follow(rank: &mut Rank<'_>, Stream { bench, op, .. }: &Stream) -> Result<()> {
    let peer = rank.peers[0];
    bench.sizes.iter().try_for_each(|&size| {
        let side = Side::of_rank(rank, peer, size, bench)?;
        if *op != Op::Send {
            return one_sided::follow(side, peer, *op);
        }
        side.follow(
            peer,
            &[],
            |inbox, windows| inbox.messages >= (windows + 1) * WINDOW as u64,
            |endpoint| endpoint.signal(peer),
        )
    })
}
