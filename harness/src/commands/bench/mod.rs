//! The benchmarks. Rank 0 or a client leads and keeps the time; the others only answer.

mod all_to_all;
mod endpoint;
mod gather;
mod handle;
mod inbox;
mod one_sided;
mod pair;
mod payload;
mod pingpong;
mod plan;
mod serve;
mod session;
mod stream;
mod timing;

use btl::params::parse_size;

pub(super) use self::all_to_all::all_to_all;
pub(super) use self::gather::gather;
pub(super) use self::pingpong::pingpong;
pub(super) use self::serve::serve;
pub(super) use self::stream::stream;
use crate::cli::{Api, Bench, Buffers};
use crate::failure::{Failure, Result};
use crate::report::{Plot, Row};
use crate::setup::Setup;
use crate::text;

/// Operations in flight per acknowledgement.
const WINDOW: usize = 64;

/// The messages from one rank to another in a round of many ranks. Fewer long ones keep it short.
fn burst(size: usize) -> usize {
    ((2 << 20) / size.max(1)).clamp(2, WINDOW)
}

/// Refuses what cannot work before any rank starts.
fn check(setup: &Setup, bench: &Bench) -> Result<()> {
    let largest = bench.sizes.iter().copied().max().unwrap_or(0);
    let refuse = |why: String| {
        let size = text::size(largest as u64);
        Err(Failure::Usage(format!("--sizes: {size} is {why}")))
    };
    let limit = setup.value("btl.message_limit");
    if parse_size(limit).is_ok_and(|limit| largest > limit) {
        return refuse(format!(
            "above the message limit of {limit}; raise btl.message_limit"
        ));
    }
    let system = rustix::system::sysinfo();
    let memory = system.totalram as u64 * u64::from(system.mem_unit);
    if largest as u64 > memory / 2 {
        return refuse(format!(
            "too much for two buffers in {}",
            text::rough_size(memory)
        ));
    }
    bench.plot.as_deref().map_or(Ok(()), Plot::check)
}

/// The fields that every benchmark's rows have.
fn row(test: &str, transport: &str, bytes: usize, value: f64, bench: &Bench) -> Row {
    Row::new(test)
        .with("btl", transport)
        .with("bytes", bytes)
        .with("value", value)
        .with("verify", bench.verify)
        .with("touch", bench.touch)
        .with("buffers", buffers(bench))
}

fn title(what: &str, transport: &str, bench: &Bench) -> String {
    let contents = match (bench.verify, bench.touch) {
        (true, _) => ", every byte verified",
        (_, true) => ", every cache line touched",
        _ => "",
    };
    format!(
        "{what} over {transport}, {} buffers{contents}",
        buffers(bench)
    )
}

fn buffers(bench: &Bench) -> &'static str {
    match bench.buffers {
        Buffers::Heap => "heap",
        Buffers::Registered => "registered",
    }
}

fn api_name(api: Api) -> &'static str {
    match api {
        Api::Node => "node",
        Api::Shared => "shared",
        Api::Async => "async",
    }
}

/// What a title says of the handle.
fn on_handle(api: Api) -> &'static str {
    match api {
        Api::Node => "",
        Api::Shared => ", on a SharedNode",
        Api::Async => ", on an AsyncNode",
    }
}
