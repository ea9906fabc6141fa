//! Sending when a send queue is shorter than its class's window.
//!
//! Send queues are short where the driver pins them. A frame that has a credit must still leave
//! with no further call. A slot comes free within a round trip, whatever the peer's program does,
//! so the sender polls for one.

use btl::Peer;
use btl::transport::Cause;

use super::OpenIbModule;
use crate::connection::Connection;
use crate::device::tag::{Posted, WorkTag};
use crate::host::Host;
use crate::verbs::{Status, Verbs};

/// Many round trips of a working fabric, and well under a millisecond.
const POLLS_FOR_A_SLOT: u32 = 4096;

impl<V: Verbs> OpenIbModule<V> {
    /// Returns whether `send` found room.
    #[inline]
    pub(super) fn try_sending(
        &mut self,
        peer: Peer,
        send: impl Fn(&mut Connection<V>, &mut Host<V>) -> Result<bool, Cause>,
    ) -> bool {
        loop {
            match self.with_connection(peer, &send) {
                Some(false) if self.poll_for_slots(peer) => {}
                sent => return sent == Some(true),
            }
        }
    }

    /// Returns whether slots were lacking and some have come free. Other completions stay in the
    /// backlog.
    #[cold]
    fn poll_for_slots(&mut self, peer: Peer) -> bool {
        let awaited = self.with_connection(peer, |connection, _| Ok(connection.awaits_slots()));
        let Some((device, pair)) = awaited.flatten() else {
            return false;
        };
        let (mut index, mut freed) = (0, false);
        for _ in 0..POLLS_FOR_A_SLOT {
            self.empty_pair(device, pair);
            while let Some(&(on, completion)) = self.backlog.get(index) {
                let tag = WorkTag::of(completion.id);
                if (tag.posted, completion.status) != (Posted::Packet, Status::Success)
                    || self.owner(on, tag, &completion) != Some(peer)
                {
                    index += 1;
                    continue;
                }
                self.backlog.remove(index);
                self.host.counters.signalled_completions += 1;
                self.with_connection(peer, |connection, host| {
                    connection.packets_sent(host, tag.queue, tag.item);
                    Ok(())
                });
                freed = true;
            }
            if freed {
                break;
            }
        }
        freed
    }
}
