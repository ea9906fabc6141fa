//! Every rank sends to every other at once. With two ranks that is a stream in both directions.

use std::time::Instant;

use btl::Peer;

use super::endpoint::{Endpoint, Side};
use super::{burst, check, row, timing, title};
use crate::cli::Bench;
use crate::failure::Result;
use crate::launch::{self, Shape};
use crate::rank::Rank;
use crate::report::{Plot, Progress};
use crate::setup::Setup;
use crate::text::{self, figure};

const COLUMNS: &[usize] = &[10, 10, 12, 12];

pub(crate) fn all_to_all(setup: &Setup, bench: &Bench) -> Result<()> {
    check(setup, bench)?;
    launch::on_each_rank(setup, Shape::new(bench.ranks, 2), |job| {
        let mut rank = Rank::join(job, setup)?;
        rank.connect(&Vec::from_iter(rank.others()))?;
        // Each rank starts with the next, so that they do not all send to the same one first.
        let (before, after) = (&rank.peers[..rank.id()], &rank.peers[rank.id() + 1..]);
        let others = [after, before].concat();
        match rank.id() {
            0 => lead(&mut rank, &others, bench)?,
            _ => follow(&mut rank, &others, bench)?,
        }
        rank.barrier()?;
        rank.finish()
    })
}

/// Sends a burst to each of the others, and waits for as many messages. `due` counts those.
fn exchange(endpoint: &mut Endpoint<'_>, others: &[Peer], due: &mut u64) -> Result<()> {
    let burst = burst(endpoint.inbox.size);
    endpoint.window(true, |endpoint| {
        (others.iter()).try_for_each(|&peer| (0..burst).try_for_each(|_| endpoint.send(peer)))
    })?;
    *due += (burst * others.len()) as u64;
    endpoint.until(|inbox| inbox.messages >= *due && inbox.in_flight == 0)
}

fn lead(rank: &mut Rank<'_>, others: &[Peer], bench: &Bench) -> Result<()> {
    let (report, ranks, transport) = (
        rank.report,
        rank.peers.len(),
        rank.transports(rank.others()),
    );
    let title = title(
        &format!("All to all among {ranks} ranks"),
        &transport,
        bench,
    );
    let mut plot = Plot::new(bench.plot.clone());
    report.text(&title)?;
    report.cells(COLUMNS, &[&"btl", &"size", &"MB/s", &"million/s"])?;
    for &size in &bench.sizes {
        let label = text::size(size as u64);
        let progress = Progress::new(report, format!("all-to-all {label}"), bench.seconds);
        let mut due = 0;
        let round = Side::of_rank(rank, others[0], size, bench)?.lead(others, |endpoint| {
            timing::mean_of(bench.seconds, &progress, |rounds| {
                let start = Instant::now();
                (others.iter()).try_for_each(|&peer| endpoint.ask_for_rounds(peer, rounds))?;
                (0..rounds).try_for_each(|_| exchange(endpoint, others, &mut due))?;
                Ok(start.elapsed())
            })
        })?;
        drop(progress);
        let rate = 1e-6 * (burst(size) * ranks * others.len()) as f64 / round;
        let bandwidth = rate * size as f64;
        report.cells(
            COLUMNS,
            &[&transport, &label, &figure(bandwidth), &figure(rate)],
        )?;
        report.json(row("all-to-all", &transport, size, bandwidth, bench).with("ranks", ranks))?;
        plot.add("all-to-all", size, bandwidth);
    }
    plot.save(&title, "MB/s")
}

fn follow(rank: &mut Rank<'_>, others: &[Peer], bench: &Bench) -> Result<()> {
    let leader = rank.peers[0];
    bench.sizes.iter().try_for_each(|&size| {
        let mut due = 0;
        Side::of_rank(rank, leader, size, bench)?.follow(
            leader,
            &[],
            |inbox, rounds| inbox.signals > rounds,
            |endpoint| exchange(endpoint, others, &mut due),
        )
    })
}
