//! The node's own parameters.

use std::time::Duration;

use crate::params::{Declaration, Param, Params};
use crate::protocol::MAX_OPS;

pub(crate) static TRANSPORTS: Param<Vec<String>> = Param::list(
    "btl.transports",
    "",
    "The transports to open, or after a leading ^ those to leave out. Empty means all.",
);

static MESSAGE_LIMIT: Param<usize> = Param::size(
    "btl.message_limit",
    "16g",
    1 << 20..=1 << 46,
    "The longest message that is sent or received.",
);

static ALLOCATION_LIMIT: Param<usize> = Param::size(
    "btl.allocation_limit",
    "1g",
    0..=1 << 46,
    "The longest message for which the layer finds memory when the receiver names no buffer.",
);

static QUEUE_LIMIT: Param<usize> = Param::size(
    "btl.queue_limit",
    "256k",
    1..=1 << 40,
    "The bytes that `send` copies and queues for one peer before it answers would-block. \
     An empty queue takes one message of any size.",
);

static MAX_OPERATIONS: Param<u32> = Param::count(
    "btl.max_operations",
    "1024",
    1..=MAX_OPS as u32,
    "The long messages and one-sided operations in flight to one peer before the next one \
     answers would-block.",
);

static POOL_SIZE: Param<usize> = Param::size(
    "btl.pool_size",
    "16m",
    64 << 10..=1 << 40,
    "The staging memory that all peers share. One peer holds at most a quarter of it.",
);

static CLOSE_TIMEOUT: Param<Duration> = Param::duration(
    "btl.close_timeout",
    "10s",
    Duration::ZERO..=Duration::from_secs(86_400),
    "How long del_procs and close wait for a peer to take what was accepted for it.",
);

static SPIN_TIME: Param<Duration> = Param::duration(
    "btl.spin_time",
    "500us",
    Duration::ZERO..=Duration::from_secs(3600),
    "How long `wait` polls before it sleeps, while no other process wants its core.",
);

static DEVICE_ATOMICS: Param<bool> = Param::flag(
    "btl.device_atomics",
    "false",
    "Let a device do a region's atomics even though some peers use other transports. \
     Those peers' atomics on it are then refused.",
);

/// Every parameter of this crate.
pub(crate) fn all_params() -> Vec<&'static dyn Declaration> {
    [
        PARAMS,
        crate::transport::connect::PARAMS,
        crate::bootstrap::PARAMS,
        crate::shared::PARAMS,
    ]
    .concat()
}

static PARAMS: &[&dyn Declaration] = &[
    &TRANSPORTS,
    &MESSAGE_LIMIT,
    &ALLOCATION_LIMIT,
    &QUEUE_LIMIT,
    &MAX_OPERATIONS,
    &POOL_SIZE,
    &CLOSE_TIMEOUT,
    &SPIN_TIME,
    &DEVICE_ATOMICS,
];

/// The parameters above, read once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Config {
    pub(crate) message_limit: usize,
    pub(crate) allocation_limit: usize,
    pub(crate) queue_limit: usize,
    pub(crate) max_operations: usize,
    pub(crate) pool_size: usize,
    pub(crate) close_timeout: Duration,
    pub(crate) spin_time: Duration,
    pub(crate) device_atomics: bool,
}

impl Config {
    pub(crate) fn new(params: &Params) -> Self {
        Self {
            message_limit: params.get(&MESSAGE_LIMIT),
            allocation_limit: params.get(&ALLOCATION_LIMIT),
            queue_limit: params.get(&QUEUE_LIMIT),
            max_operations: params.get(&MAX_OPERATIONS) as usize,
            pool_size: params.get(&POOL_SIZE),
            close_timeout: params.get(&CLOSE_TIMEOUT),
            spin_time: params.get(&SPIN_TIME),
            device_atomics: params.get(&DEVICE_ATOMICS),
        }
    }
}
