//! The label of a frame, and the sizes that suit a connection.

/// What the node marks a frame with. A transport carries all 32 bits and reads none.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Label(pub u32);

/// The sizes that suit one connection. The two ends need not report the same.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Limits {
    /// The longest payload that [`Module::send`](super::Module::send) takes; at least [`Limits::MIN_FRAME`].
    pub max_frame: usize,
    /// Messages up to this length travel as one frame; at most `max_frame`. Longer ones are
    /// announced, so that the receiver can name a buffer, and follow in frames of `max_frame`.
    pub eager_limit: usize,
    /// Messages of this length or more are [offered](super::Module::offer) for the receiver to fetch.
    pub fetch_from: usize,
    /// The same, if that is less, for messages in registered memory that has a
    /// [file](super::Allocation::file).
    pub fetch_mapped_from: usize,
    /// How many of the peer's messages are fetched at a time. More than one hides the round trip
    /// between them, and asks as many buffers of the receiver.
    pub fetches: usize,
    /// If above 0, the node gathers the tiny messages of a batching scope into frames of up to
    /// this length. It suits a transport whose `send` takes nanoseconds.
    pub batch_size: usize,
}

impl Limits {
    /// The least `max_frame` that the node's own frames fit in.
    pub const MIN_FRAME: usize = 256;

    /// Limits under which everything travels in frames of up to `max_frame` bytes.
    pub const fn new(max_frame: usize) -> Self {
        Self {
            max_frame,
            eager_limit: max_frame,
            fetch_from: usize::MAX,
            fetch_mapped_from: usize::MAX,
            fetches: 1,
            batch_size: 0,
        }
    }
}
