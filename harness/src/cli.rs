//! The command line.

use std::ffi::OsString;
use std::path::PathBuf;
use std::time::Duration;

use clap::builder::RangedU64ValueParser;
use clap::{ArgAction, Args, Parser, Subcommand, ValueEnum};

/// The most ranks that the harness starts on one host.
pub(crate) const MOST_LOCAL_RANKS: usize = 4096;
const LONGEST_RUN: Duration = Duration::from_secs(7 * 24 * 3600);

/// Benchmarks, diagnosis and a local launcher for btl.
///
/// Started alone, a command launches its own ranks on this host. Started by mpirun, mpiexec or
/// srun, or with BTL_RANK, BTL_SIZE, BTL_ROOT and BTL_KEY set, it is one rank of that job. `serve`
/// and `--connect` need only BTL_KEY.
#[derive(Debug, Parser)]
#[command(name = "btl-harness", version)]
pub(crate) struct Cli {
    #[command(subcommand)]
    pub(crate) command: Command,
    #[command(flatten)]
    pub(crate) options: Options,
}

#[derive(Debug, Args)]
#[command(next_help_heading = "Options of every command")]
pub(crate) struct Options {
    /// Transports allowed between ranks, such as `sm,tcp`; `^tcp` excludes one
    #[arg(long, global = true, value_name = "LIST")]
    pub(crate) btl: Option<String>,
    /// Sets a parameter; `info` lists them
    #[arg(long = "param", global = true, value_name = "NAME=VALUE", value_parser = assignment)]
    pub(crate) params: Vec<(String, String)>,
    /// Reads parameters from a TOML file
    #[arg(long, global = true, value_name = "FILE")]
    pub(crate) config: Option<PathBuf>,
    /// Prints one JSON object a line instead of a table
    #[arg(long, global = true)]
    pub(crate) json: bool,
    /// Logs to standard error; repeat for more detail
    #[arg(short, long, global = true, action = ArgAction::Count)]
    pub(crate) verbose: u8,
}

#[derive(Debug, Subcommand)]
pub(crate) enum Command {
    /// Measures latency between ranks 0 and 1
    Pingpong(Pingpong),
    /// Measures bandwidth and message rate, with 64 operations in flight per acknowledgement
    Stream(Stream),
    /// Answers `pingpong` and `stream` for any number of clients, until it is stopped
    Serve(Serve),
    /// Measures the bandwidth of all ranks sending to rank 0 at once
    Gather(Gather),
    /// Measures the bandwidth of every rank sending to every other; with two, of both directions at once
    AllToAll(Bench),
    /// Runs checked all-to-all traffic of mixed sizes and operations
    Stress(Stress),
    /// Adds peers to one node in steps and shows how its completion queues grow
    Scale(Scale),
    /// Shows what a number of openib peers will cost; needs no device
    Plan(Plan),
    /// Lists transports, devices, and every parameter with its value and origin
    Info,
    /// Checks this host and says what to fix; as a job, tries every pair of ranks too
    Doctor(Doctor),
    /// Starts any program as the ranks of a local job
    Run(Run),
    /// Prints a completion script for a shell
    Completions {
        /// The shell
        shell: clap_complete::Shell,
    },
}

#[derive(Clone, Copy, Debug, Args)]
pub(crate) struct Ranks {
    /// Ranks to start [default: 2]; under a launcher it must match the job's size
    #[arg(short = 'n', long = "ranks", value_name = "N", value_parser = count(1, MOST_LOCAL_RANKS))]
    pub(crate) count: Option<usize>,
    /// Whether to bind the ranks that the harness starts
    #[arg(long, value_enum, default_value_t = Bind::Core)]
    pub(crate) bind: Bind,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Bind {
    /// One core each, among those this process may use, if there are enough
    Core,
    /// Leave it to the scheduler
    None,
}

#[derive(Debug, Args)]
pub(crate) struct Doctor {
    #[command(flatten)]
    pub(crate) ranks: Ranks,
    /// How long each message and put between two ranks may take
    #[arg(long, value_name = "S", default_value = "10", value_parser = seconds)]
    #[arg(allow_negative_numbers = true)]
    pub(crate) timeout: Duration,
}

#[derive(Debug, Args)]
pub(crate) struct Bench {
    #[command(flatten)]
    pub(crate) ranks: Ranks,
    /// Message sizes, such as `8,4k,1m`
    #[arg(long, value_name = "LIST", value_delimiter = ',', value_parser = btl::params::parse_size)]
    #[arg(default_value = "8,64,512,4k,64k,1m")]
    pub(crate) sizes: Vec<usize>,
    /// How long to measure each size
    #[arg(long, value_name = "S", default_value = "0.5", value_parser = seconds)]
    #[arg(allow_negative_numbers = true)]
    pub(crate) seconds: Duration,
    /// Checks every byte against a pattern that changes with each message
    #[arg(long)]
    pub(crate) verify: bool,
    /// Has the sender write, and the receiver read, every cache line of each message
    #[arg(long, conflicts_with = "verify")]
    pub(crate) touch: bool,
    /// The kind of memory that long messages, puts and gets use
    #[arg(long, value_enum, default_value_t = Buffers::Heap)]
    pub(crate) buffers: Buffers,
    /// Draws the results against message size
    #[arg(long, value_name = "FILE.svg")]
    pub(crate) plot: Option<PathBuf>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Buffers {
    /// Vectors
    Heap,
    /// Pieces of registered buffers
    Registered,
}

#[derive(Debug, Args)]
pub(crate) struct Counterpart {
    /// Measures against `btl-harness serve` there, with the key in BTL_KEY, and starts no ranks
    #[arg(long, value_name = "HOST:PORT", conflicts_with = "count")]
    pub(crate) connect: Option<String>,
    /// The handle that is measured
    #[arg(long, value_enum, default_value_t = Api::Node)]
    pub(crate) api: Api,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Api {
    /// A plain Node
    Node,
    /// A SharedNode, from threads
    Shared,
    /// An AsyncNode, from tokio's tasks
    Async,
}

#[derive(Debug, Args)]
pub(crate) struct Serve {
    /// Where to listen, such as `0.0.0.0:7000`; port 0 takes a free one. The key is in BTL_KEY
    #[arg(long, value_name = "HOST:PORT")]
    pub(crate) listen: String,
    /// The handle that answers
    #[arg(long, value_enum, default_value_t = Api::Node)]
    pub(crate) api: Api,
}

#[derive(Debug, Args)]
pub(crate) struct Pingpong {
    #[command(flatten)]
    pub(crate) bench: Bench,
    #[command(flatten)]
    pub(crate) counterpart: Counterpart,
    /// Starts N more ranks that connect to ranks 0 and 1 and then sleep
    #[arg(long, value_name = "N", conflicts_with_all = ["count", "connect"])]
    #[arg(value_parser = count(0, MOST_LOCAL_RANKS - 2))]
    pub(crate) idle_peers: Option<usize>,
}

#[derive(Debug, Args)]
pub(crate) struct Gather {
    #[command(flatten)]
    pub(crate) bench: Bench,
    /// Has rank 0 receive into buffers of its own, and not read payloads where the layer put them
    #[arg(long)]
    pub(crate) own_buffers: bool,
}

#[derive(Debug, Args)]
pub(crate) struct Stream {
    #[command(flatten)]
    pub(crate) bench: Bench,
    #[command(flatten)]
    pub(crate) counterpart: Counterpart,
    /// What rank 0 does to rank 1
    #[arg(long, value_enum, default_value_t = Op::Send)]
    pub(crate) op: Op,
    /// Start each operation on its own, and not inside a batching scope
    #[arg(long)]
    pub(crate) no_batch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Op {
    /// Sends messages
    Send,
    /// Writes to a region
    Put,
    /// Reads from a region
    Get,
}

#[derive(Debug, Args)]
pub(crate) struct Stress {
    #[command(flatten)]
    pub(crate) ranks: Ranks,
    /// How long to run
    #[arg(long, value_name = "S", default_value = "5", value_parser = seconds)]
    #[arg(allow_negative_numbers = true)]
    pub(crate) seconds: Duration,
    /// Seeds the choice of peers, sizes and operations
    #[arg(long, value_name = "K", default_value_t = 1)]
    pub(crate) seed: u64,
    /// The kinds of traffic to mix
    #[arg(long, value_enum, value_name = "LIST", value_delimiter = ',')]
    #[arg(default_value = "small,large,one-sided,churn")]
    pub(crate) mix: Vec<Traffic>,
    /// How long the others go on, at most, once a rank is lost
    #[arg(long, value_name = "S", default_value = "2", value_parser = seconds)]
    pub(crate) after_loss: Duration,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
pub(crate) enum Traffic {
    /// Messages of 16 to 256 bytes
    Small,
    /// Messages of up to 4 MiB, more of the shorter ones
    Large,
    /// Put, get, fetch_add and compare_swap
    OneSided,
    /// Deleting peers and adding them again
    Churn,
}

#[derive(Debug, Args)]
pub(crate) struct Scale {
    /// Peers to add in each call, such as `2,62,61`
    #[arg(long, value_name = "LIST", value_delimiter = ',', required = true)]
    #[arg(value_parser = count(1, MOST_LOCAL_RANKS))]
    pub(crate) add: Vec<usize>,
}

#[derive(Debug, Args)]
pub(crate) struct Plan {
    /// Peers that one node holds over openib
    #[arg(long, value_name = "N", value_parser = count(0, u32::MAX as usize))]
    pub(crate) peers: usize,
    /// Plan for a usual device with this driver, and not for this host
    #[arg(long, value_name = "DRIVER")]
    pub(crate) profile: Option<Profile>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, ValueEnum)]
#[value(rename_all = "snake_case")]
pub(crate) enum Profile {
    /// NVIDIA ConnectX
    Mlx5,
    /// Intel E810
    Irdma,
    /// Broadcom Thor
    BnxtRe,
}

#[derive(Debug, Args)]
pub(crate) struct Run {
    #[command(flatten)]
    pub(crate) ranks: Ranks,
    /// Let the other ranks go on when one fails
    #[arg(long)]
    pub(crate) keep_going: bool,
    /// The program and its arguments
    #[arg(value_name = "PROGRAM", required = true, trailing_var_arg = true)]
    pub(crate) program: Vec<OsString>,
}

fn count(least: usize, most: usize) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(least as u64..=most as u64)
}

fn assignment(text: &str) -> Result<(String, String), &'static str> {
    match text.split_once('=') {
        Some((name, value)) if !name.trim().is_empty() => Ok((name.trim().into(), value.into())),
        _ => Err("expected NAME=VALUE, such as openib.cq_size=2000"),
    }
}

fn seconds(text: &str) -> Result<Duration, String> {
    let number = text.trim().parse().ok();
    number
        .and_then(|number| Duration::try_from_secs_f64(number).ok())
        .filter(|time| !time.is_zero() && *time <= LONGEST_RUN)
        .ok_or_else(|| {
            format!(
                "expected a number above 0 and up to {}",
                LONGEST_RUN.as_secs()
            )
        })
}
