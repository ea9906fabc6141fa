//! Grows one node's set of peers call by call. The peers are nodes in this same process.

use btl::{Node, Peer};
use btl_openib::{OpenIbModule, QueueSize};
use rustix::process::{Resource, getrlimit, setrlimit};
use serde_json::{Value, json};

use crate::cli::{MOST_LOCAL_RANKS, Scale};
use crate::echo::Echo;
use crate::failure::{Failure, Result};
use crate::report::{Report, Row};
use crate::setup::Setup;

const COLUMNS: &[usize] = &[10, 6, 6, 7, 7, 9, 10, 9, 10, 6];
/// One for the high-priority queue and one for the low.
const PING_LENGTHS: [usize; 2] = [8, 20_000];

pub(super) fn run(setup: &Setup, args: &Scale) -> Result<()> {
    let total: usize = args.add.iter().sum();
    if total > MOST_LOCAL_RANKS {
        let problem = format!(
            "--add: {total} peers in all, and the limit is {MOST_LOCAL_RANKS}; `plan` has none"
        );
        return Err(Failure::Usage(problem));
    }
    allow_many_descriptors();
    let report = setup.report;
    let mut node = setup.builder().open()?;
    let (mut first, mut others): (Option<(Echo, Peer)>, Vec<Node>) = (None, Vec::new());
    let mut all_well = true;
    let heads: [&dyn std::fmt::Display; 10] = [
        &"btl",
        &"added",
        &"peers",
        &"call",
        &"ping",
        &"HP asked",
        &"HP actual",
        &"LP asked",
        &"LP actual",
        &"pairs",
    ];
    report.cells(COLUMNS, &heads)?;

    for &added in &args.add {
        let mut nodes = (0..added)
            .map(|_| setup.builder().open())
            .collect::<btl::Result<Vec<_>>>()?;
        let addresses: Vec<_> = nodes.iter().map(|node| node.address().clone()).collect();
        let peers = node
            .add_procs(&addresses)
            .map_err(Failure::from)
            .inspect_err(Failure::show);
        if let Ok(peers) = &peers {
            first.get_or_insert_with(|| (Echo::new(nodes.remove(0)), peers[0]));
            others.extend(nodes);
        }
        let ping = first.as_mut().is_some_and(|(echo, peer)| {
            let pinged = PING_LENGTHS
                .iter()
                .try_for_each(|&length| echo.ping(&mut node, *peer, length));
            pinged.inspect_err(Failure::show).is_ok()
        });
        all_well &= peers.is_ok() && ping;
        show(report, &node, added, peers.is_ok(), ping)?;
    }

    if let Some((echo, _)) = &mut first {
        echo.delete_peers(&mut node)?;
    }
    report.text(format_args!(
        "After deleting them all the node holds {} peers.",
        node.peers().count()
    ))?;
    node.close()?;
    if all_well {
        Ok(())
    } else {
        Err(Failure::Shown)
    }
}

fn show(report: Report, node: &Node, added: usize, ok: bool, ping: bool) -> Result<()> {
    let mut transports = node.transports();
    transports.retain(|transport| transport.peers > 0);
    let peers: usize = transports.iter().map(|transport| transport.peers).sum();
    let names = Vec::from_iter(transports.iter().map(|transport| transport.name)).join("+");
    let devices = node
        .module::<OpenIbModule>()
        .map(OpenIbModule::queue_sizes)
        .unwrap_or_default();
    let device = devices.iter().rev().max_by_key(|device| device.peers);
    let (hp, lp) = (
        device.map(|device| &device.pairs[0].hp),
        device.map(|device| &device.pairs[0].lp),
    );

    let word = |well| if well { "ok" } else { "failed" };
    let cells = |queue: Option<&QueueSize>| match queue {
        Some(queue) => [queue.asked.to_string(), queue.actual.to_string()],
        None => ["-".into(), "-".into()],
    };
    let ([a, b], [c, d]) = (cells(hp), cells(lp));
    let pairs = device.map_or(&[][..], |device| &device.pairs);
    report.cells(
        COLUMNS,
        &[
            &names,
            &added,
            &peers,
            &word(ok),
            &word(ping),
            &a,
            &b,
            &c,
            &d,
            &pairs.len(),
        ],
    )?;
    for (number, pair) in (1..).zip(pairs).skip(1) {
        let ([a, b], [c, d]) = (cells(Some(&pair.hp)), cells(Some(&pair.lp)));
        let name = format!("  pair {number}");
        report.cells(
            COLUMNS,
            &[&name, &"", &pair.peers, &"", &"", &a, &b, &c, &d],
        )?;
    }

    let object = |queue: Option<&QueueSize>| {
        queue.map_or(
            Value::Null,
            |queue| json!({ "asked": queue.asked, "actual": queue.actual }),
        )
    };
    let row = Row::new("scale")
        .with("btl", names)
        .with("added", added)
        .with("peers", peers);
    let row = row
        .with("ok", ok)
        .with("ping", ping)
        .with("hp", object(hp))
        .with("lp", object(lp));
    let pairs = pairs.iter().map(|pair| {
        json!({ "peers": pair.peers, "hp": object(Some(&pair.hp)), "lp": object(Some(&pair.lp)) })
    });
    let row = row.with("pairs", Value::from_iter(pairs));
    report.json(row.with("device", device.map(|device| device.device.as_str())))
}

/// Raises the soft limit, since each node takes a few descriptors. If the hard limit is too low as
/// well, opening one says so.
fn allow_many_descriptors() {
    let mut limit = getrlimit(Resource::Nofile);
    limit.current = limit.maximum;
    let _ = setrlimit(Resource::Nofile, limit);
}
