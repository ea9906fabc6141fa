//! What must hold on every transport between processes, with or without a device.

pub(crate) mod failures;

use std::process::Command;

use btl::bootstrap::test_ranks;
use btl::{Access, Event, Node, RegionKey};
use btl_tests::{Finished, HandJob, PATIENCE, Run, harness, harness_path, in_private_network};
use rustix::process::Signal;
use serde_json::Value;

/// What each rank of `stress -v` logs once its traffic flows.
pub(crate) const FLOWING: &str = "has heard from every other rank";

pub(crate) fn number(row: &Value, field: &str) -> f64 {
    row[field]
        .as_f64()
        .unwrap_or_else(|| panic!("no {field} in {row}"))
}

/// Runs a verified benchmark, and checks that it has a row of `test` for each size.
pub(crate) fn benchmark(command: &str, transport: &str, test: &str, sizes: &[usize]) -> Finished {
    let list = Vec::from_iter(sizes.iter().map(usize::to_string)).join(",");
    let line = format!("{command} --btl {transport} --sizes {list} --seconds 0.01 --verify --json");
    let run = harness(&line).run().success();
    let rows = run.rows_of(test);
    assert_eq!(rows.len(), sizes.len(), "{run}");
    for (row, &size) in rows.iter().zip(sizes) {
        assert_eq!(
            (&row["btl"], &row["bytes"]),
            (&transport.into(), &size.into())
        );
        assert!(size == 0 || number(row, "value") > 0.0, "{row}");
    }
    run
}

pub(crate) fn pingpong(transport: &str) {
    benchmark(
        "pingpong --buffers registered",
        transport,
        "latency",
        &[100_000],
    );
    let run = benchmark("pingpong", transport, "latency", &[0, 8, 4 << 10, 1 << 20]);
    for row in run.rows() {
        assert!(
            0.0 < number(&row, "p50") && number(&row, "p50") <= number(&row, "p99"),
            "{row}"
        );
    }
    assert_eq!(run.stderr, "", "a healthy run has nothing to warn of");
}

pub(crate) fn streams(transport: &str, sizes: &[usize]) {
    let ops = ["send", "put", "get"];
    for (op, buffers) in ops
        .into_iter()
        .flat_map(|op| [(op, "heap"), (op, "registered")])
    {
        let command = format!("stream --op {op} --buffers {buffers}");
        let run = benchmark(&command, transport, "bandwidth", sizes);
        assert!(
            run.rows().iter().all(|row| row["buffers"] == buffers),
            "{run}"
        );
        let rates = run.rows_of("rate");
        assert_eq!(rates.len(), sizes.len());
        for (bandwidth, rate) in run.rows_of("bandwidth").iter().zip(&rates) {
            let implied = number(rate, "value") * number(rate, "bytes");
            assert!(
                (implied - number(bandwidth, "value")).abs() <= implied * 1e-9,
                "{run}"
            );
        }
    }
}

/// The pool holds four messages of `size`, and 15 ranks send at once. `size` must be one that the
/// transport fetches, or that takes it several frames.
pub(crate) fn gather_through_a_small_pool(transport: &str, size: usize) {
    let pool = 4 * size;
    // sm fetches only where its ranks may read each other's memory.
    let command = format!("gather -n 16 --param btl.pool_size={pool} --param sm.allow_ptrace=true");
    let run = benchmark(&command, transport, "gather", &[8, size]);
    let rows = run.rows();
    assert!(rows.iter().all(|row| row["ranks"] == 16), "{run}");
    let stalled = Vec::from_iter(rows.iter().map(|row| number(row, "stalls") > 0.0));
    assert_eq!(stalled, [false, true], "{run}");
}

#[track_caller]
pub(crate) fn assert_clean(run: &Finished, transport: &str) -> Value {
    let [row] = run
        .rows()
        .try_into()
        .unwrap_or_else(|_| panic!("one row from {run}"));
    assert_eq!(
        (&row["test"], &row["btl"]),
        (&"stress".into(), &transport.into())
    );
    assert!(number(&row, "messages") > 0.0, "{row}");
    assert_eq!(
        ["lost", "corrupt", "reordered"].map(|field| number(&row, field)),
        [0.0; 3],
        "{row}"
    );
    row
}

pub(crate) fn stress(transport: &str, ranks: usize) {
    let line = format!("stress --btl {transport} -n {ranks} --seconds 1 --seed 7 --json");
    let row = assert_clean(&harness(&line).run().success(), transport);
    assert!(number(&row, "one_sided") > 0.0, "{row}");
}

/// The run would last an hour, so only noticing the death ends it.
pub(crate) fn the_rest_go_on_after_a_kill(transport: &str, victim: usize) {
    let job = HandJob::new(3);
    let line = format!(
        "stress --btl {transport} --seconds 3600 --after-loss 1 --mix small,large,one-sided --json -v"
    );
    let mut ranks: Vec<_> = (0..3)
        .map(|rank| job.rank(rank, harness(&line)).start())
        .collect();
    ranks
        .iter_mut()
        .for_each(|rank| rank.await_output(FLOWING, 1));
    ranks.remove(victim).signal(Signal::KILL);

    let named = format!("rank {victim} was lost");
    let ends: Vec<_> = ranks
        .into_iter()
        .map(|rank| rank.finish().exits(1).says(&named))
        .collect();
    let row = assert_clean(&ends[0], transport);
    assert!(number(&row, "messages_after_loss") > 0.0, "{row}");
    let losses = row["losses"].as_array().unwrap();
    assert!(
        losses.len() == 2 && losses.iter().all(|loss| loss["rank"] == victim),
        "{row}"
    );
}

/// Rank 0 owns the counter, and 8 other processes each add to it.
pub(crate) fn a_counter_of_eight_ranks_ends_exact(transport: &str, each: u64) {
    test_ranks(9, PATIENCE, |job| {
        let mut node = open(transport);
        let peers = node
            .add_procs(&job.exchange(node.address()).unwrap())
            .unwrap();
        let region = node.allocate_region(8, Access::ATOMIC).unwrap();
        let keys = job.all_gather(&region.key().to_bytes()).unwrap();
        let key = RegionKey::from_bytes(&keys[0]).unwrap();

        let mut seen = Vec::new();
        for _ in 0..if job.rank() == 0 { 0 } else { each } {
            node.fetch_add(peers[0], &key, 0, 1).unwrap();
            node.wait(None, |event| match event {
                Event::Completed(done) => seen.extend(done.previous.unwrap().to_le_bytes()),
                other => panic!("{other:?}"),
            })
            .unwrap();
        }
        let pace = std::time::Duration::from_millis(2);
        let serve = || {
            node.wait(pace, |_| {})
                .map(drop)
                .map_err(Box::<dyn std::error::Error>::from)
        };
        let seen = job.all_gather_with(&seen, serve).unwrap().concat();
        let mut seen: Vec<_> = seen
            .as_chunks()
            .0
            .iter()
            .copied()
            .map(u64::from_le_bytes)
            .collect();
        seen.sort_unstable();
        assert!(
            seen.into_iter().eq(0..8 * each),
            "each value is fetched exactly once"
        );
        if job.rank() == 0 {
            assert_eq!(region.load(0).unwrap(), 8 * each);
            assert_eq!(node.route(peers[1]).unwrap().transport, Some(transport));
        }
    })
    .unwrap_or_else(|error| panic!("{error}"));
}

pub(crate) fn open(transport: &str) -> Node {
    let builder = Node::builder()
        .with(btl_sm::Sm)
        .with(btl_openib::OpenIb)
        .with(btl_tcp::Tcp);
    builder
        .param("btl.transports", transport)
        .param("tcp.if_include", "lo")
        .open()
        .unwrap()
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Launcher {
    Hydra,
    #[allow(dead_code, reason = "it is slow to start in a guest")]
    Mpirun,
}

impl Launcher {
    /// Starts `ranks` of what the caller appends.
    pub(crate) fn command(self, ranks: usize) -> Command {
        let (program, options) = match self {
            Self::Hydra => (
                "mpiexec.hydra",
                "-launcher fork -hosts 127.0.0.1 -localhost 127.0.0.1",
            ),
            Self::Mpirun => ("mpirun.openmpi", "--allow-run-as-root --oversubscribe"),
        };
        let mut command = Command::new(program);
        command
            .args(options.split(' '))
            .args(["-n", &ranks.to_string()]);
        command
    }

    pub(crate) fn harness(self, ranks: usize, line: &str) -> Command {
        let mut command = self.command(ranks);
        command.arg(harness_path()).args(line.split_whitespace());
        command
    }

    /// Ping-pong, and stress with four ranks.
    pub(crate) fn carries_a_job(self, transport: &str, needs_this_network: bool) {
        let run = |ranks, line: &str| {
            let mut command = self.harness(ranks, &format!("{line} --btl {transport} --json"));
            if !needs_this_network {
                command = in_private_network(&command);
            }
            command.run().success()
        };
        // Ranks that did not find their job would each start one, and print their own rows.
        let rows = run(2, "pingpong --sizes 8,64k --seconds 0.01 --verify").rows();
        assert!(
            rows.len() == 2 && rows.iter().all(|row| row["btl"] == transport),
            "{rows:?}"
        );
        assert_eq!(
            assert_clean(&run(4, "stress -n 4 --seconds 0.3"), transport)["ranks"],
            4
        );
    }
}
