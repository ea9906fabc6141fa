//! Bandwidth and rate: a window of operations, then an acknowledgement.

use btl::Peer;

use super::endpoint::{Endpoint, Side};
use super::pingpong::between_two;
use super::{WINDOW, check, one_sided, row, timing, title};
use crate::cli::{Op, Stream};
use crate::failure::Result;
use crate::launch::{self, Shape};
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
    launch::on_each_rank(setup, shape, |job| {
        between_two(
            job,
            setup,
            |rank| lead(rank, args),
            |rank| follow(rank, args),
        )
    })
}

fn lead(rank: &mut Rank<'_>, args: &Stream) -> Result<()> {
    let (Stream { bench, op, .. }, batch) = (args, !args.no_batch);
    let (report, peer, transport) = (rank.report, rank.peers[1], rank.transports([1]));
    let name = match op {
        Op::Send => "send",
        Op::Put => "put",
        Op::Get => "get",
    };
    let how = if batch { ", batched" } else { ", not batched" };
    let title = title(&format!("Stream of {name}s"), &transport, bench) + how;
    let mut plot = Plot::new(bench.plot.clone());
    report.text(&title)?;
    report.cells(COLUMNS, &[&"btl", &"size", &"MB/s", &"million/s"])?;
    for &size in &bench.sizes {
        let label = text::size(size as u64);
        let seconds = Side::new(rank, peer, size, bench)?.lead(&[peer], |endpoint| {
            let progress = Progress::new(report, format!("{name} {label}"), bench.seconds);
            if *op == Op::Send {
                let window = timing::mean(bench.seconds, &progress, || {
                    send_window(endpoint, peer, batch)
                })?;
                return Ok(window / WINDOW as f64);
            }
            one_sided::lead(endpoint, peer, *op, batch, bench.seconds, &progress)
        })?;
        let rate = 1e-6 / seconds;
        let bandwidth = rate * size as f64;
        report.cells(
            COLUMNS,
            &[&transport, &label, &figure(bandwidth), &figure(rate)],
        )?;
        for (test, value) in [("bandwidth", bandwidth), ("rate", rate)] {
            let row = row(test, &transport, size, value, bench);
            report.json(row.with("op", name).with("batch", batch))?;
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
        let side = Side::new(rank, peer, size, bench)?;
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
