//! The out-of-band channel over which two nodes set up a connection.
//!
//! It stays open for the connection's life. The kernel closes it when a process dies, which is
//! how a killed peer is noticed at once, and keeps it open while a process is merely busy.

#[cfg(feature = "sim")]
mod sim;
mod socket;

use std::os::fd::BorrowedFd;
use std::time::Instant;

use btl::Peer;
use btl::transport::{Cause, Proc, Reach, Sink};

#[cfg(feature = "sim")]
#[doc(hidden)]
pub use self::sim::SimSockets;
pub(crate) use self::socket::Sockets;

/// The longest message.
pub(crate) const MAX_MESSAGE: usize = 1024;

pub(crate) enum ControlEvent {
    /// Both ends have admitted each other. It comes once, whoever called.
    Opened,
    Message(Vec<u8>),
    /// The channel could not be opened, or has ended. Nothing follows.
    Closed(Cause),
}

pub(crate) trait Control: Send {
    fn address(&self) -> Vec<u8>;
    fn add(&mut self, proc: &Proc<'_>, address: &[u8]) -> Reach;
    fn forget(&mut self, peer: Peer);
    fn connect(&mut self, peer: Peer);
    /// Sends on an open channel. If that has ended, `service` says so.
    fn send(&mut self, peer: Peer, message: &[u8]);
    /// Whether the other end is there now. If not, `service` will say so.
    fn is_open(&self, peer: Peer) -> bool;
    fn service(&mut self, now: Instant, sink: &mut dyn Sink) -> Vec<(Peer, ControlEvent)>;
    fn descriptors(&self) -> Vec<BorrowedFd<'_>>;

    fn deadline(&self) -> Option<Instant> {
        None
    }

    fn retries(&self) -> u64 {
        0
    }

    fn describe(&self, _peer: Peer) -> Option<String> {
        None
    }

    fn facts(&self) -> Vec<(String, String)> {
        Vec::new()
    }
}
