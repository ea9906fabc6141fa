//! The node's own parameters.

pub(crate) mod bootstrap;

use std::time::Duration;

use crate::params::{Declaration, Param, Params};

/// The highest value of `btl.max_operations`.
pub(crate) const MAX_OPERATIONS: usize = 4096;

/// The highest value of `btl.max_attachments`.
pub(crate) const MAX_ATTACHMENTS: usize = 65_536;

pub(crate) const LONGEST_CLOSE_TIMEOUT: Duration = Duration::from_secs(86_400);

/// How long start-up, or a call to a service, waits before it says what it waits for.
pub(crate) const QUIET: Duration = Duration::from_secs(4);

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

static OPERATIONS: Param<u32> = Param::count(
    "btl.max_operations",
    "1024",
    1..=MAX_OPERATIONS as u32,
    "The long or owned messages in flight to one peer before the next one answers would-block. \
     As many one-sided operations may be in flight besides.",
);

static ATTACHMENTS: Param<u32> = Param::count(
    "btl.max_attachments",
    "16384",
    1..=MAX_ATTACHMENTS as u32,
    "The regions of one peer that a node stays attached to. Beyond that it detaches from one that \
     it has not used lately, whose next use needs the owner to drive its node again.",
);

static INBOX_LIMIT: Param<usize> = Param::size(
    "btl.inbox_limit",
    "1m",
    1..=1 << 40,
    "The credit that each peer gets: the bytes of its messages that may be on their way or waiting \
     to be received, besides one message of any size. Each message counts 64 bytes more.",
);

pub(crate) static STREAM_WINDOW: Param<usize> = Param::size(
    "btl.stream_window",
    "1m",
    1..=1 << 30,
    "The unread bytes that a stream holds before its writer waits.",
);

static POOL_SIZE: Param<usize> = Param::size(
    "btl.pool_size",
    "16m",
    64 << 10..=1 << 40,
    "The staging memory that all peers share. One peer holds at most a quarter of it.",
);

pub(crate) static CLOSE_TIMEOUT: Param<Duration> = Param::duration(
    "btl.close_timeout",
    "10s",
    Duration::ZERO..=LONGEST_CLOSE_TIMEOUT,
    "How long del_procs and close wait for a peer to take what was accepted for it.",
);

static LINGER: Param<Duration> = Param::duration(
    "btl.linger",
    "100ms",
    Duration::ZERO..=Duration::from_secs(86_400),
    "How long del_procs and close go on receiving from a peer that has not answered their goodbye, \
     and how long a scope waits for room for its last answers.",
);

static CONNECT_WARNING: Param<Duration> = Param::duration(
    "btl.connect_warning",
    "10s",
    Duration::from_millis(1)..=Duration::from_secs(86_400),
    "How long a connection may wait for one side's add_procs before both sides warn of it.",
);

static STALL_WARNING: Param<Duration> = Param::duration(
    "btl.stall_warning",
    "10s",
    Duration::from_millis(1)..=Duration::from_secs(86_400),
    "How long a peer's oldest work may stand still before a tracing event says what it waits for.",
);

pub(crate) static SPIN_TIME: Param<Duration> = Param::duration(
    "btl.spin_time",
    "500us",
    Duration::ZERO..=Duration::from_secs(3600),
    "How long a call that waits polls before it sleeps, while no other process wants its core.",
);

static DEVICE_ATOMICS: Param<bool> = Param::flag(
    "btl.device_atomics",
    "false",
    "Let a device do a region's atomics even though some peers use other transports. \
     Those peers' atomics on it are then refused.",
);

/// Every parameter of this crate.
pub(crate) fn all_params() -> Vec<&'static dyn Declaration> {
    [PARAMS, crate::transport::connect::PARAMS, bootstrap::PARAMS].concat()
}

static PARAMS: &[&dyn Declaration] = &[
    &TRANSPORTS,
    &MESSAGE_LIMIT,
    &ALLOCATION_LIMIT,
    &QUEUE_LIMIT,
    &OPERATIONS,
    &ATTACHMENTS,
    &INBOX_LIMIT,
    &STREAM_WINDOW,
    &POOL_SIZE,
    &CLOSE_TIMEOUT,
    &LINGER,
    &CONNECT_WARNING,
    &STALL_WARNING,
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
    pub(crate) max_attachments: usize,
    pub(crate) inbox_limit: usize,
    pub(crate) pool_size: usize,
    pub(crate) close_timeout: Duration,
    pub(crate) linger: Duration,
    pub(crate) connect_warning: Duration,
    pub(crate) stall_warning: Duration,
    pub(crate) spin_time: Duration,
    pub(crate) device_atomics: bool,
}

impl Config {
    pub(crate) fn new(params: &Params) -> Self {
        Self {
            message_limit: params.get(&MESSAGE_LIMIT),
            allocation_limit: params.get(&ALLOCATION_LIMIT),
            queue_limit: params.get(&QUEUE_LIMIT),
            max_operations: params.get(&OPERATIONS) as usize,
            max_attachments: params.get(&ATTACHMENTS) as usize,
            inbox_limit: params.get(&INBOX_LIMIT),
            linger: params.get(&LINGER),
            connect_warning: params.get(&CONNECT_WARNING),
            pool_size: params.get(&POOL_SIZE),
            close_timeout: params.get(&CLOSE_TIMEOUT),
            stall_warning: params.get(&STALL_WARNING),
            spin_time: params.get(&SPIN_TIME),
            device_atomics: params.get(&DEVICE_ATOMICS),
        }
    }
}
