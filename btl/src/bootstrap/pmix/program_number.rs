//! Starting after another program of the same rank, as under a script that runs two in turn.
//!
//! The server keeps what earlier programs have published. It also ends a fence without a rank
//! whose earlier program disconnects meanwhile. So each program numbers itself, and starts no
//! fence until the other ranks of its host have begun the same number.

use std::ffi::CString;
use std::time::Duration;

use super::library::Client;
use crate::bootstrap::Result;
use crate::bootstrap::startup_timer::StartupTimer;
use crate::error::name_ranks;
use crate::identity::Identity;
use crate::process::has_ended;

const LONGEST_PAUSE: Duration = Duration::from_millis(100);

/// How many programs of this rank the server remembers.
#[derive(Clone, Copy)]
pub(super) struct ProgramNumber(u64);

impl ProgramNumber {
    /// The key of a collective. Number 0 says that the program has begun, and in which process.
    pub(super) fn key(self, collective_number: u64) -> CString {
        CString::new(format!("btl.{}.{collective_number}", self.0)).unwrap_or_default()
    }

    /// Waits for the host's other ranks to reach the same program. After the timeout it goes on
    /// without them, since they may only be late.
    pub(super) fn begin(
        client: &Client,
        local_ranks: &[usize],
        timer: &mut StartupTimer,
    ) -> Result<Self> {
        let mut program = Self(0);
        while client.has_published(client.rank(), &program.key(0)) {
            program.0 += 1;
        }
        let key = program.key(0);
        let mut process = Vec::new();
        this_process().write(&mut process);
        client.publish(&key, &process)?;
        let mut awaited = local_ranks.to_vec();
        while let Some(&rank) = awaited.last()
            && !timer.left().is_zero()
        {
            if client.has_published(rank as u32, &key) {
                awaited.pop();
                continue;
            }
            timer.warn_if_long(|| {
                let late = awaited
                    .iter()
                    .filter(|&&it| !client.has_published(it as u32, &key));
                let late = name_ranks(&Vec::from_iter(late.copied()));
                format!("{late} of this host to start this program")
            });
            std::thread::sleep((timer.waited() / 8).min(LONGEST_PAUSE));
        }
        Ok(program)
    }

    /// Whether a rank of this host is known to be running this program still.
    pub(super) fn is_running(self, client: &Client, rank: u32) -> bool {
        (client.published(rank, &self.key(0)))
            .and_then(|bytes| Identity::read(&mut &bytes[..]).ok())
            .and_then(|process| process.pid_seen_from(&this_process()))
            .is_some_and(|pid| !has_ended(pid))
    }
}

/// Only its host and process id count, so it has no secret.
fn this_process() -> Identity {
    Identity::here([0; 32])
}
