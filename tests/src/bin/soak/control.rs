//! What the supervisor and its workers say to each other: one JSON value a line.

use std::io::{self, Write};
use std::os::unix::net::UnixStream;

use serde::{Deserialize, Serialize};

use btl_tests::Usage;

/// A place in the job. A restarted worker takes that of the one before it.
pub(crate) type Slot = usize;

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Order {
    /// Add this peer and talk to it. Both ends get the same seed.
    Meet {
        slot: Slot,
        address: Vec<u8>,
        seed: u64,
        /// One short round, rather than rounds without end.
        brief: bool,
    },
    /// Delete this peer, whatever is in flight.
    Part(Slot),
    /// Answer once a new round with each of these peers is over, or the peer is gone.
    Check(Vec<Slot>),
    Measure,
    /// Call nothing until the next order. This and `Die` stand in for signals on threads.
    Pause,
    Resume,
    Die,
    Close,
}

#[derive(Debug, Serialize, Deserialize)]
pub(crate) enum Report {
    Opened(Vec<u8>),
    Ended(Slot, End),
    /// With what was checked since the last such report.
    Checked(Totals),
    Measured(Usage),
    Closed,
    Failed(String),
}

/// How a conversation ended for one side, and how far it had come.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub(crate) struct End {
    pub(crate) how: How,
    pub(crate) sent: u64,
    pub(crate) received: u64,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub(crate) enum How {
    Deleted,
    Left,
    Lost(String),
}

#[derive(Clone, Copy, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Totals {
    pub(crate) messages: u64,
    pub(crate) bytes: u64,
    pub(crate) one_sided: u64,
}

impl std::ops::AddAssign for Totals {
    fn add_assign(&mut self, other: Self) {
        self.messages += other.messages;
        self.bytes += other.bytes;
        self.one_sided += other.one_sided;
    }
}

pub(crate) fn tell(mut socket: &UnixStream, what: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(what)?;
    line.push(b'\n');
    socket.write_all(&line)
}
