//! The parameters of connection set-up.

use std::time::Duration;

use super::advertise::{self, Advertised};
use crate::params::{Declaration, Param};

const MILLISECOND: Duration = Duration::from_millis(1);
const DAY: Duration = Duration::from_secs(24 * 60 * 60);

pub(super) static ATTEMPTS: Param<u32> = Param::count(
    "btl.connect_attempts",
    "100",
    1..=1_000_000,
    "How often each address of a peer is tried before connecting fails.",
);

pub(super) static TIMEOUT: Param<Duration> = Param::duration(
    "btl.connect_timeout",
    "30s",
    MILLISECOND..=DAY,
    "How long a peer that cannot be reached, or refuses connections, is retried. Waiting for a busy peer whose \
     host has accepted the connection does not count.",
);

pub(super) static ATTEMPT_TIMEOUT: Param<Duration> = Param::duration(
    "btl.connect_attempt_timeout",
    "3s",
    MILLISECOND..=DAY,
    "How long one attempt waits for the peer's host to accept the connection.",
);

pub(super) static BACKOFF: Param<Duration> = Param::duration(
    "btl.connect_backoff",
    "5ms",
    MILLISECOND..=DAY,
    "The pause before the first retry. It doubles each time, and a random half is taken off.",
);

pub(super) static BACKOFF_MAX: Param<Duration> = Param::duration(
    "btl.connect_backoff_max",
    "700ms",
    MILLISECOND..=DAY,
    "The longest pause between two attempts to connect.",
);

pub(crate) static BACKLOG: Param<u32> = Param::count(
    "btl.listen_backlog",
    "4096",
    1..=1 << 20,
    "How many connections the kernel holds until the node accepts them. The sysctl \
     net.core.somaxconn caps it.",
);

pub(super) static PORT_MIN: Param<u32> = Param::count(
    "btl.listen_port_min",
    "0",
    0..=65535,
    "The first TCP port to try listening on; 0 lets the kernel choose.",
);

pub(super) static PORT_RANGE: Param<u32> = Param::count(
    "btl.listen_port_range",
    "1024",
    1..=65535,
    "How many ports from btl.listen_port_min on may be tried.",
);

pub(super) static ADVERTISE: Param<Vec<Advertised>> = Param::custom(
    "btl.advertise",
    "",
    &advertise::parse,
    "Behind NAT, up to four addresses at which peers call this node, as IP or IP:PORT. PORT is the \
     outside port that leads to btl.listen_port_min; the ports after each correspond too.",
);

pub(super) static PENDING: Param<u32> = Param::count(
    "btl.max_pending_handshakes",
    "128",
    1..=1 << 20,
    "How many callers that have not presented the secret a listener holds. The oldest makes way.",
);

/// `btl.peer_timeout`: the time within which a cut link or a vanished host is reported.
pub static PEER_TIMEOUT: Param<Duration> = Param::duration(
    "btl.peer_timeout",
    "30s",
    Duration::from_secs(3)..=DAY,
    "A cut link or a vanished host is reported within this time. A peer that is only paused or \
     busy is never given up.",
);

/// The parameters of connection set-up. Every node has them.
pub(crate) static PARAMS: &[&dyn Declaration] = &[
    &ATTEMPTS,
    &TIMEOUT,
    &ATTEMPT_TIMEOUT,
    &BACKOFF,
    &BACKOFF_MAX,
    &BACKLOG,
    &PORT_MIN,
    &PORT_RANGE,
    &ADVERTISE,
    &PENDING,
    &PEER_TIMEOUT,
];
