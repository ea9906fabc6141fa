//! The buffer and segment sizes of a TCP socket.

/// What must be set on a TCP socket before it connects, since the two ends then agree on windows
/// and segments. `None` leaves a size to the kernel.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct SocketSizes {
    /// `SO_SNDBUF`.
    pub send_buffer: Option<usize>,
    /// `SO_RCVBUF`.
    pub receive_buffer: Option<usize>,
    /// `TCP_MAXSEG`, which holds for both directions.
    pub max_segment: Option<u32>,
}

impl SocketSizes {
    /// For a socket that carries little, and must get it through a path whose MTU is wrong.
    pub const CONTROL: Self = Self {
        send_buffer: None,
        receive_buffer: None,
        max_segment: Some(1024),
    };
}
