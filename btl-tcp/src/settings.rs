//! The transport's parameters.

use btl::params::{Declaration, Param, Params};
use btl::transport::Limits;
use btl::transport::connect::{ConnectError, Interfaces, SocketSizes};

use crate::record::MAX_FRAME;

static IF_INCLUDE: Param<Vec<String>> = Param::list(
    "tcp.if_include",
    "",
    "The interfaces to use, best first: names (eth0, ib*) or subnets (10.1.0.0/16). Empty means \
     all, and loopback within one network namespace.",
);

static IF_EXCLUDE: Param<Vec<String>> = Param::list(
    "tcp.if_exclude",
    "",
    "The interfaces not to use, written as in tcp.if_include.",
);

static EAGER_LIMIT: Param<usize> = Param::size(
    "tcp.eager_limit",
    "128k",
    Limits::MIN_FRAME..=MAX_FRAME,
    "Messages up to this length are sent as one frame, with no announcement.",
);

static FETCH_FROM: Param<usize> = Param::size(
    "tcp.fetch_from",
    "192k",
    1..=usize::MAX,
    "Owned messages from this length on are read straight into the receiver's buffer and striped \
     over the rails, at the price of one round trip.",
);

static ZERO_COPY: Param<bool> = Param::flag(
    "tcp.zero_copy",
    "true",
    "Hand the pages of a fetched message to the socket with splice, rather than copy them.",
);

static CHUNK_SIZE: Param<usize> = Param::size(
    "tcp.chunk_size",
    "512k",
    1 << 10..=1 << 30,
    "The piece of a fetched message that goes out at a time. Other traffic passes between pieces.",
);

static BATCH_SIZE: Param<usize> = Param::size(
    "tcp.batch_size",
    "256k",
    1..=1 << 24,
    "How many bytes of messages are gathered into one write, inside a batching scope or while the \
     socket is full.",
);

static UNSENT_LIMIT: Param<usize> = Param::size(
    "tcp.unsent_limit",
    "1m",
    4 << 10..=1 << 30,
    "How many bytes may wait unsent in a socket (TCP_NOTSENT_LOWAT), and so ahead of a reply.",
);

static SNDBUF: Param<usize> = Param::size(
    "tcp.sndbuf",
    "0",
    0..=1 << 30,
    "The size of each socket's send buffer; 0 lets the kernel tune it.",
);

static RCVBUF: Param<usize> = Param::size(
    "tcp.rcvbuf",
    "0",
    0..=1 << 30,
    "The size of each socket's receive buffer; 0 lets the kernel tune it.",
);

static MAX_RAILS: Param<u32> = Param::count(
    "tcp.max_rails",
    "4",
    1..=16,
    "How many interfaces a fetched message is striped over. Each needs a subnet of its own.",
);

pub(crate) static PARAMS: &[&dyn Declaration] = &[
    &IF_INCLUDE,
    &IF_EXCLUDE,
    &EAGER_LIMIT,
    &FETCH_FROM,
    &ZERO_COPY,
    &CHUNK_SIZE,
    &BATCH_SIZE,
    &UNSENT_LIMIT,
    &SNDBUF,
    &RCVBUF,
    &MAX_RAILS,
];

pub(crate) fn interfaces(params: &Params) -> Result<Interfaces, ConnectError> {
    Interfaces::select(&params.get(&IF_INCLUDE), &params.get(&IF_EXCLUDE))
}

/// The parameters above, read once.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Settings {
    pub(crate) limits: Limits,
    pub(crate) zero_copy: bool,
    pub(crate) chunk_size: usize,
    pub(crate) batch_size: usize,
    pub(crate) unsent_limit: usize,
    pub(crate) sizes: SocketSizes,
    pub(crate) max_rails: usize,
}

impl Settings {
    pub(crate) fn new(params: &Params) -> Self {
        let mut limits = Limits::new(params.get(&EAGER_LIMIT));
        limits.fetch_from = params.get(&FETCH_FROM);
        // Enough for the next request to be at the sender before it has sent the last.
        limits.fetches = 3;
        let mut sizes = SocketSizes::default();
        sizes.send_buffer = Some(params.get(&SNDBUF)).filter(|&size| size > 0);
        sizes.receive_buffer = Some(params.get(&RCVBUF)).filter(|&size| size > 0);
        // A buffer that holds only a segment or two waits for the kernel's timers after each.
        let smallest = sizes
            .send_buffer
            .into_iter()
            .chain(sizes.receive_buffer)
            .min();
        let segment = smallest.map(|size| (size / 4).max(256) as u32);
        sizes.max_segment = segment.filter(|&segment| segment < 32 << 10);
        Self {
            limits,
            zero_copy: params.get(&ZERO_COPY),
            chunk_size: params.get(&CHUNK_SIZE),
            batch_size: params.get(&BATCH_SIZE),
            unsent_limit: params.get(&UNSENT_LIMIT),
            sizes,
            max_rails: params.get(&MAX_RAILS) as usize,
        }
    }
}
