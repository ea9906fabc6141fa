//! What the transport takes of a device, at full windows and on one rail.

use crate::connection::mailbox;
use crate::device::{send_buffer_count, stride};
use crate::params::Config;
use crate::receive_queues::Kind;

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Footprint {
    /// For each connected peer. A further rail adds one.
    pub(crate) queue_pairs: u64,
    /// From the first peer on. The node's pool comes on top once a transfer needs it.
    pub(crate) pinned_once: u64,
    pub(crate) pinned_per_connection: u64,
}

impl Footprint {
    pub(crate) fn new(config: &Config) -> Self {
        let pages = |bytes: usize| bytes.next_multiple_of(rustix::param::page_size()) as u64;
        let classes = config.layout.classes();
        let mut footprint = Self {
            queue_pairs: classes.len() as u64 + 1,
            pinned_once: 0,
            pinned_per_connection: pages(mailbox::size(config.ring_slots)),
        };
        for class in classes {
            let buffers = |count: u32| pages(stride(class.size) * count as usize);
            footprint.pinned_once += buffers(send_buffer_count(class.size));
            match class.kind {
                Kind::Shared { .. } => footprint.pinned_once += buffers(class.buffers),
                Kind::PerPeer { reserve, .. } => {
                    footprint.pinned_per_connection += buffers(class.buffers + reserve);
                }
            }
        }
        footprint
    }
}
