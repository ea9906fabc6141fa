//! Running totals of what the data path did.

macro_rules! counters {
    ($($(#[$doc:meta])* $name:ident,)*) => {
        #[derive(Clone, Copy, Debug, Default)]
        pub(crate) struct Counters {
            $($(#[$doc])* pub(crate) $name: u64,)*
        }

        impl Counters {
            pub(crate) fn named(&self) -> impl Iterator<Item = (&'static str, u64)> {
                [$((stringify!($name), self.$name)),*].into_iter()
            }
        }
    };
}

counters! {
    /// Frames taken from the node.
    frames,
    /// Packets that carried them.
    packets,
    /// Those of the packets that went by RDMA write into a ring.
    ring_packets,
    /// Packets that only refunded credits.
    notes,
    /// Send requests of every kind.
    work_requests,
    doorbells,
    /// Completions of send requests.
    signalled_completions,
    /// Packets that arrived before an earlier one of another class.
    early_packets,
    /// Times that a connection ran out of credits, queue slots or buffers.
    send_stalls,
    /// Registrations of the application's memory.
    registrations,
    /// Bytes of gets and puts that were copied through registered memory.
    staged_bytes,
    /// Rails that were left out or given up while their peer lived on.
    lost_rails,
    /// Shared receive buffers taken back from packets that were cut off.
    reclaimed_buffers,
}
