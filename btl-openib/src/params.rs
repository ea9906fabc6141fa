//! The transport's parameters. Those for choosing ports are in `ports`, and `openib.receive_queues`
//! is with its parser.

use std::sync::LazyLock;
use std::time::Duration;

use btl::params::{Declaration, Origin, Param, Params};
use btl::transport::connect::{PEER_TIMEOUT, RetryPolicy};

use crate::method::{Method, Methods};
use crate::protocol::ring::MAX_SLOTS;
use crate::receive_queues::{RECEIVE_QUEUES, ReceiveQueues};
use crate::sizing::Layout;
use crate::verbs::DeviceLimits;

static EAGER_LIMIT: Param<usize> = Param::size(
    "openib.eager_limit",
    "12k",
    256..=1 << 30,
    "The longest message sent without asking the receiver. Classes up to this size complete on \
     the high-priority queue.",
);
static CQ_SIZE: Param<u32> = Param::count(
    "openib.cq_size",
    "1000",
    1..=1 << 30,
    "The least size asked of each completion queue.",
);
static MIN_RDMA_SIZE: Param<usize> = Param::size(
    "openib.min_rdma_size",
    "64k",
    0..=usize::MAX,
    "Messages from this length on, if above the eager limit, are fetched by RDMA read.",
);
static MAX_READS: Param<u32> = Param::count(
    "openib.max_reads",
    "64",
    1..=1 << 16,
    "RDMA reads and atomics in flight for the whole node. One peer gets at most a quarter.",
);
static MAX_INLINE_DATA: Param<u32> = Param::count(
    "openib.max_inline_data",
    "256",
    0..=4096,
    "Bytes of inline data to ask for in the first class. A device that allows less gives its most.",
);
static SEND_RING_SIZE: Param<usize> = Param::size(
    "openib.send_ring_size",
    "4k",
    0..=1 << 30,
    "Pinned bytes for a queue pair's send ring, and twice that in the first class. More allows more \
     requests in flight to one peer, up to 128.",
);
static USE_MESSAGE_COALESCING: Param<bool> = Param::flag(
    "openib.use_message_coalescing",
    "true",
    "Whether small messages share a packet inside a batching scope and under back-pressure.",
);
static USE_EAGER_RDMA: Param<bool> = Param::flag(
    "openib.use_eager_rdma",
    "true",
    "Whether hot peers may write small messages into a polled ring, on devices that promise to \
     place a write's bytes in order.",
);
static ASSUME_WRITE_ORDER: Param<bool> = Param::flag(
    "openib.assume_write_order",
    "false",
    "Uses the ring even if the device does not promise write order. Messages are corrupted if it \
     does not keep it.",
);
static EAGER_RDMA_NUM: Param<u32> = Param::count(
    "openib.eager_rdma_num",
    "30",
    2..=MAX_SLOTS,
    "Slots in a ring, of 256 bytes each.",
);
static EAGER_RDMA_THRESHOLD: Param<u32> = Param::count(
    "openib.eager_rdma_threshold",
    "16",
    1..=u32::MAX,
    "Small packets, with no sleep between them, after which a peer counts as hot.",
);
static MAX_EAGER_RDMA: Param<u32> = Param::count(
    "openib.max_eager_rdma",
    "16",
    0..=1024,
    "The most rings that are polled at a time.",
);
static CQ_POLL_RATIO: Param<u32> = Param::count(
    "openib.cq_poll_ratio",
    "4",
    1..=1000,
    "While the high-priority queue is busy, how often it is polled for each poll of the other.",
);
static CPC_INCLUDE: Param<Vec<String>> = Param::list_of(
    "openib.cpc_include",
    "",
    &Method::NAMES,
    "The connection methods to use; empty for all. If both ends have both, socket is chosen.",
);
static CPC_EXCLUDE: Param<Vec<String>> = Param::list_of(
    "openib.cpc_exclude",
    "",
    &Method::NAMES,
    "Connection methods not to use.",
);
pub(crate) static CONTROL_IF_INCLUDE: Param<Vec<String>> = Param::list(
    "openib.control_if_include",
    "",
    "Interfaces or subnets for the control socket; empty for all.",
);
pub(crate) static CONTROL_IF_EXCLUDE: Param<Vec<String>> = Param::list(
    "openib.control_if_exclude",
    "",
    "Interfaces or subnets that the control socket does not use.",
);
static IB_TIMEOUT: Param<u32> = Param::count(
    "openib.ib_timeout",
    "18",
    0..=31,
    "A packet is sent again after 4.096 µs times 2 to this power; 18 is about a second, 0 never.",
);
static IB_RETRY_COUNT: Param<u32> = Param::count(
    "openib.ib_retry_count",
    "7",
    0..=7,
    "How often a packet is sent again before the peer is lost.",
);
static IB_RNR_RETRY: Param<u32> = Param::count(
    "openib.ib_rnr_retry",
    "7",
    0..=7,
    "Retries when a shared receive queue is empty; 7 is without end. With fewer, a busy peer can \
     be taken for dead.",
);
static IB_MIN_RNR_TIMER: Param<u32> = Param::count(
    "openib.ib_min_rnr_timer",
    "12",
    0..=31,
    "InfiniBand's code for the pause between those retries; 12 is 0.64 ms.",
);
static IB_MAX_RDMA_DST_OPS: Param<u32> = Param::count(
    "openib.ib_max_rdma_dst_ops",
    "16",
    0..=255,
    "RDMA reads and atomics that one queue pair serves at once, if the device can.",
);
static IB_SERVICE_LEVEL: Param<u32> = Param::count(
    "openib.ib_service_level",
    "0",
    0..=15,
    "The service level. With rdmacm, 0 leaves it to the route.",
);
static IB_TRAFFIC_CLASS: Param<Option<u8>> = Param::custom(
    "openib.ib_traffic_class",
    "auto",
    &crate::ports::parse_traffic_class,
    "The traffic class, 0 to 255; on RoCE v2, four times the DSCP. `auto` takes the class that is \
     configured for the port.",
);

pub(crate) static PARAMS: LazyLock<Vec<&dyn Declaration>> = LazyLock::new(|| {
    let own: &[&dyn Declaration] = &[
        &RECEIVE_QUEUES,
        &EAGER_LIMIT,
        &CQ_SIZE,
        &MIN_RDMA_SIZE,
        &MAX_READS,
        &MAX_INLINE_DATA,
        &SEND_RING_SIZE,
        &USE_MESSAGE_COALESCING,
        &USE_EAGER_RDMA,
        &ASSUME_WRITE_ORDER,
        &EAGER_RDMA_NUM,
        &EAGER_RDMA_THRESHOLD,
        &MAX_EAGER_RDMA,
        &CQ_POLL_RATIO,
        &CPC_INCLUDE,
        &CPC_EXCLUDE,
        &CONTROL_IF_INCLUDE,
        &CONTROL_IF_EXCLUDE,
        &IB_TIMEOUT,
        &IB_RETRY_COUNT,
        &IB_RNR_RETRY,
        &IB_MIN_RNR_TIMER,
        &IB_MAX_RDMA_DST_OPS,
        &IB_SERVICE_LEVEL,
        &IB_TRAFFIC_CLASS,
    ];
    [own, &crate::ports::PARAMS].concat()
});

/// The keepalive checks in one `btl.peer_timeout`.
pub(crate) const TICKS_PER_TIMEOUT: u32 = 8;

/// The values of the parameters.
#[derive(Clone, Debug)]
pub(crate) struct Config {
    pub(crate) receive_queues: ReceiveQueues,
    /// Whether buffers may be cut down to the locked-memory limit.
    pub(crate) fits_to_limit: bool,
    cq_size: u32,
    pub(crate) eager_limit: usize,
    pub(crate) min_rdma_size: usize,
    pub(crate) max_reads: u32,
    pub(crate) max_inline: u32,
    pub(crate) send_ring_size: u64,
    pub(crate) coalesce: bool,
    /// 0 if rings are off.
    pub(crate) ring_slots: u32,
    pub(crate) ring_threshold: u32,
    pub(crate) max_rings: usize,
    pub(crate) assume_write_order: bool,
    pub(crate) poll_ratio: u32,
    pub(crate) methods: Methods,
    pub(crate) timeout: u8,
    pub(crate) retry_count: u8,
    pub(crate) rnr_retry: u8,
    pub(crate) min_rnr_timer: u8,
    pub(crate) reads_in: u8,
    pub(crate) service_level: u8,
    pub(crate) traffic_class: Option<u8>,
    pub(crate) peer_timeout: Duration,
    pub(crate) retry: RetryPolicy,
}

impl Config {
    pub(crate) fn new(params: &Params) -> Self {
        let byte = |param: &Param<u32>| params.get(param) as u8;
        let (receive_queues, eager_limit) = (params.get(&RECEIVE_QUEUES), params.get(&EAGER_LIMIT));
        let (include, exclude) = (params.get(&CPC_INCLUDE), params.get(&CPC_EXCLUDE));
        let allowed = |method: Method| {
            let named = |list: &[String]| list.iter().any(|name| name == method.name());
            (include.is_empty() || named(&include)) && !named(&exclude)
        };
        Self {
            fits_to_limit: matches!(params.origin(&RECEIVE_QUEUES), Origin::Default),
            cq_size: params.get(&CQ_SIZE),
            receive_queues,
            eager_limit,
            min_rdma_size: params.get(&MIN_RDMA_SIZE),
            max_reads: params.get(&MAX_READS),
            max_inline: params.get(&MAX_INLINE_DATA),
            send_ring_size: params.get(&SEND_RING_SIZE) as u64,
            coalesce: params.get(&USE_MESSAGE_COALESCING),
            ring_slots: params.get(&EAGER_RDMA_NUM) * u32::from(params.get(&USE_EAGER_RDMA)),
            ring_threshold: params.get(&EAGER_RDMA_THRESHOLD),
            max_rings: params.get(&MAX_EAGER_RDMA) as usize,
            assume_write_order: params.get(&ASSUME_WRITE_ORDER),
            poll_ratio: params.get(&CQ_POLL_RATIO),
            methods: Methods::ALL.filter(allowed),
            timeout: byte(&IB_TIMEOUT),
            retry_count: byte(&IB_RETRY_COUNT),
            rnr_retry: byte(&IB_RNR_RETRY),
            min_rnr_timer: byte(&IB_MIN_RNR_TIMER),
            reads_in: byte(&IB_MAX_RDMA_DST_OPS),
            service_level: byte(&IB_SERVICE_LEVEL),
            traffic_class: params.get(&IB_TRAFFIC_CLASS),
            peer_timeout: params.get(&PEER_TIMEOUT),
            retry: RetryPolicy::from_params(params),
        }
    }

    /// The classes as they are on a device with these limits.
    pub(crate) fn layout_on(&self, limits: &DeviceLimits) -> Layout {
        let queues = self.receive_queues.on(limits);
        Layout::new(queues, self.eager_limit as u64, self.cq_size)
    }

    /// The interval between two keepalive checks of a connection.
    pub(crate) fn tick(&self) -> Duration {
        self.peer_timeout / TICKS_PER_TIMEOUT
    }

    /// The ticks in which a packet can be sent twice.
    pub(crate) fn retry_ticks(&self) -> u32 {
        (self.validation_timeout() / 2)
            .div_duration_f64(self.tick())
            .ceil() as u32
    }

    /// How long a new rail has to answer: time for a packet to be sent four times.
    pub(crate) fn validation_timeout(&self) -> Duration {
        let attempts = match self.timeout {
            0 => Duration::MAX,
            power => 4 * Duration::from_nanos(4096 << power),
        };
        attempts.max(Duration::from_secs(1)).min(self.peer_timeout)
    }
}
