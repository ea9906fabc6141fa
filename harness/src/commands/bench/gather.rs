//! Incast: all ranks send to rank 0 at once.

use super::endpoint::Side;
use super::{burst, check, row, timing, title};
use crate::cli::{Bench, Gather};
use crate::failure::Result;
use crate::launch::{self, Shape};
use crate::rank::Rank;
use crate::report::{Plot, Progress};
use crate::setup::Setup;
use crate::text::{self, figure};

const COLUMNS: &[usize] = &[10, 10, 12, 12];

pub(crate) fn gather(setup: &Setup, args: &Gather) -> Result<()> {
    let bench = &args.bench;
    check(setup, bench)?;
    launch::on_each_rank(setup, Shape::new(bench.ranks, 2), |job| {
        let mut rank = Rank::join(job, setup)?;
        if rank.id() == 0 {
            rank.connect(&Vec::from_iter(rank.others()))?;
            lead(&mut rank, args)?;
        } else {
            rank.connect(&[0])?;
            follow(&mut rank, bench)?;
        }
        rank.barrier()?;
        rank.finish()
    })
}

fn lead(rank: &mut Rank<'_>, Gather { bench, own_buffers }: &Gather) -> Result<()> {
    let (report, senders) = (rank.report, rank.peers[1..].to_vec());
    let transport = rank.transports(rank.others());
    let title = title(
        &format!("Gather from {} ranks", senders.len()),
        &transport,
        bench,
    );
    let mut plot = Plot::new(bench.plot.clone());
    report.text(&title)?;
    report.cells(COLUMNS, &[&"btl", &"size", &"MB/s", &"pool stalls"])?;
    for &size in &bench.sizes {
        let label = text::size(size as u64);
        let per_round = (burst(size) * senders.len()) as u64;
        let stalls_before = rank.node.pool_usage().stalls;
        let mut side = Side::of_rank(rank, senders[0], size, bench)?;
        if !own_buffers {
            side.leave_landing_to_the_layer();
        }
        let round = side.lead(&senders, |endpoint| {
            let progress = Progress::new(report, format!("gather {label}"), bench.seconds);
            timing::mean(bench.seconds, &progress, || {
                let due = endpoint.inbox.messages + per_round;
                senders
                    .iter()
                    .try_for_each(|&sender| endpoint.signal(sender))?;
                endpoint.until(|inbox| inbox.messages >= due)
            })
        })?;
        let bandwidth = 1e-6 * size as f64 * per_round as f64 / round;
        let stalls = rank.node.pool_usage().stalls - stalls_before;
        report.cells(COLUMNS, &[&transport, &label, &figure(bandwidth), &stalls])?;
        let row = row("gather", &transport, size, bandwidth, bench);
        let row = row.with("ranks", senders.len() + 1).with("stalls", stalls);
        report.json(row.with("own_buffers", *own_buffers))?;
        plot.add("gather", size, bandwidth);
    }
    plot.save(&title, "MB/s")
}

fn follow(rank: &mut Rank<'_>, bench: &Bench) -> Result<()> {
    let root = rank.peers[0];
    bench.sizes.iter().try_for_each(|&size| {
        Side::of_rank(rank, root, size, bench)?.follow(
            root,
            &[],
            |inbox, rounds| inbox.signals > rounds,
            |endpoint| endpoint.window(true, |it| (0..burst(size)).try_for_each(|_| it.send(root))),
        )
    })
}
