//! Jobs without a launcher: the ranks meet at a port of rank 0.

mod acceptor;
mod call;
mod listen;
mod root;
#[cfg(test)]
mod tests;
mod wire;

#[cfg(fuzzing)]
pub use wire::fuzz;

use std::sync::Arc;
use std::thread::JoinHandle;
use std::time::Duration;
use std::{fmt, io};

use rustix::net::Shutdown;

use self::acceptor::RootAcceptor;
use self::root::Root;
use self::wire::{Fault, Message};
use super::buffered_socket::BufferedSocket;
use super::environment::{KEY, RANK, ROOT, SIZE};
use super::exit::{Ending, ExitHook};
use super::job::{Backend, Gathered, check_place, check_room};
use super::startup_timer::StartupTimer;
use super::{BootstrapError, Job, Launcher, Result};
use crate::config::bootstrap::{LISTEN, LONGEST_TIMEOUT, TIMEOUT};
use crate::help::Help;
use crate::params::Params;
use crate::process::spawn;
use crate::proof::{Key, Purpose};
use crate::transport::connect::{Exhausted, HostPort, PEER_TIMEOUT, unix_pair};

const LONGEST_KEY: usize = 1024;

/// What `BTL_RANK`, `BTL_SIZE`, `BTL_ROOT` and `BTL_KEY` say, which a test may give directly.
///
/// Rank 0 listens at the root address, on a thread of its own, and the others connect to it. They
/// may start in any order. Both ends of each connection prove that they hold the key, and neither
/// sends it. Make it long and random, since a wrong listener can test guesses against a proof.
///
/// ```no_run
/// let job = btl::bootstrap::Rendezvous::new(1, 4, "node0:7000", "a long random text").join()?;
/// # Ok::<(), btl::bootstrap::BootstrapError>(())
/// ```
#[derive(Clone)]
pub struct Rendezvous {
    rank: usize,
    size: usize,
    root: String,
    key: Vec<u8>,
    timeout: Duration,
    /// Where rank 0 listens, if not at `root`.
    listen: Option<HostPort>,
    help: Help,
    params: Params,
}

impl Rendezvous {
    /// Describes `rank` of `size`, whose rank 0 listens at `root`, a `host:port`.
    pub fn new(rank: usize, size: usize, root: impl Into<String>, key: impl Into<Vec<u8>>) -> Self {
        let params = Params::default();
        Self {
            rank,
            size,
            root: root.into(),
            key: key.into(),
            timeout: params.get(&TIMEOUT),
            listen: None,
            help: Help::default(),
            params,
        }
    }

    /// How long a rank waits for rank 0, and rank 0 for the others: a minute unless set.
    #[must_use]
    fn timeout(mut self, timeout: Duration) -> Self {
        self.timeout = timeout.min(LONGEST_TIMEOUT);
        self
    }

    /// Takes `bootstrap.timeout`, `bootstrap.listen` and the settings of connections from the
    /// parameters of [`Builder::params`](crate::Builder::params).
    #[must_use]
    pub(super) fn params(mut self, params: &Params) -> Self {
        (self.params, self.listen) = (params.clone(), params.get(&LISTEN));
        self.timeout(params.get(&TIMEOUT))
    }

    /// Waits until all ranks have arrived.
    pub fn join(self) -> Result<Job> {
        check_place((RANK, self.rank), (SIZE, self.size))?;
        if !(1..=LONGEST_KEY).contains(&self.key.len()) {
            let problem = format!("has {} bytes; it needs 1 to {LONGEST_KEY}", self.key.len());
            return Err(BootstrapError::setting(KEY, problem));
        }
        let (root, mut timer) = (self.parse_root()?, self.startup_timer());
        let mut member = match self.rank {
            0 => self.host(&root, &mut timer)?,
            _ => self.call(&root, &mut timer)?,
        };
        timer = self.startup_timer();
        loop {
            match member.receive(timer.until_warning())? {
                Some(Message::Formed) => break,
                Some(_) => return Err(out_of_turn()),
                // Rank 0 needs no warning here, since the root's thread names the missing ranks.
                None if self.rank == 0 => timer = self.startup_timer(),
                None => timer.warn_if_long(|| "the ranks that have yet to reach rank 0"),
            }
        }
        Ok(Job::new(Launcher::Rendezvous, self.rank, self.size, member))
    }

    fn startup_timer(&self) -> StartupTimer {
        StartupTimer::new(self.rank, self.timeout, self.help.clone())
    }

    fn parse_root(&self) -> Result<HostPort> {
        let refuse = |why: &dyn fmt::Display| {
            let problem = format!("is {:?}, not rank 0's host:port; {why}", self.root);
            BootstrapError::setting(ROOT, problem)
        };
        match HostPort::parse(&self.root).map_err(|why| refuse(&why))? {
            root if root.port() == 0 => Err(refuse(&"nobody could find port 0")),
            root => Ok(root),
        }
    }

    fn host(&self, root: &HostPort, timer: &mut StartupTimer) -> Result<Member> {
        let listener = self.listen(root, timer)?;
        let start = || {
            let (ours, roots) = unix_pair()?;
            let acceptor = RootAcceptor::new(listener, self.key(), self.host_timeout());
            let root = Root::new(acceptor, BufferedSocket::new(roots), self);
            let thread = Some(spawn("btl-bootstrap", || root.run())?);
            Ok(Member {
                connection: BufferedSocket::new(ours),
                size: self.size,
                _root: RootThread(thread),
            })
        };
        start().map_err(BootstrapError::system::<io::Error>("start the job's root"))
    }

    fn key(&self) -> Key {
        Key::new(Purpose::Rendezvous, &self.key)
    }

    fn host_timeout(&self) -> Duration {
        self.params.get(&PEER_TIMEOUT)
    }
}

/// Leaves the key out.
impl fmt::Debug for Rendezvous {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Rendezvous")
            .field("rank", &self.rank)
            .field("size", &self.size)
            .field("root", &self.root)
            .finish_non_exhaustive()
    }
}

/// One rank's end of its connection to the root.
struct Member {
    connection: BufferedSocket,
    size: usize,
    /// Declared after `connection`, which must be closed first: that ends the thread if no message
    /// has.
    _root: RootThread,
}

/// Joined on drop, so that rank 0 cannot exit before the others have their last result.
struct RootThread(Option<JoinHandle<()>>);

impl Drop for RootThread {
    fn drop(&mut self) {
        if let Some(thread) = self.0.take() {
            let _ = thread.join();
        }
    }
}

impl Member {
    /// Reads all that has arrived, so that a long result does not come at the pace of `serve`.
    fn receive(&mut self, mut max_wait: Duration) -> Result<Option<Message>> {
        let lost = |cause| {
            tracing::debug!(%cause, "lost the job's root");
            BootstrapError::RankLost { rank: 0 }
        };
        loop {
            if let Some(message) = self.take()? {
                return Ok(Some(message));
            }
            let had = self.connection.input.len();
            check_room(had).map_err(BootstrapError::system("gather from the ranks"))?;
            self.connection
                .pump_within(std::mem::take(&mut max_wait))
                .map_err(lost)?;
            if self.connection.input.len() == had {
                return Ok(None);
            }
        }
    }

    fn take(&mut self) -> Result<Option<Message>> {
        let longest = self.size.saturating_mul(Job::MAX_CONTRIBUTION + 8);
        match Message::take(&mut self.connection.input, longest).map_err(protocol)? {
            Some(Message::Failed(fault)) => Err(self.explain(fault)),
            other => Ok(other),
        }
    }

    fn explain(&self, fault: Fault) -> BootstrapError {
        let at_root = BootstrapError::system("serve the job at rank 0");
        match fault {
            Fault::Replacement { rank } => BootstrapError::Replacement { rank },
            Fault::WrongSize { root } => BootstrapError::SizeMismatch {
                ours: self.size,
                root,
            },
            Fault::Duplicate { rank } => BootstrapError::DuplicateRank { rank },
            Fault::Lost { rank } => BootstrapError::RankLost { rank },
            Fault::Missing {
                ranks,
                refused,
                waited,
            } => BootstrapError::MissingRanks {
                ranks,
                refused,
                waited,
            },
            Fault::System { errno } => at_root(io::Error::from_raw_os_error(errno)),
            Fault::OpenFiles { limit } => at_root(io::Error::other(Exhausted::ProcessFiles(limit))),
        }
    }
}

impl Backend for Member {
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()> {
        let bytes = contribution.unwrap_or_default().to_vec();
        self.connection.send(Message::Contribution(bytes).encode());
        Ok(())
    }

    fn poll(&mut self, max_wait: Duration) -> Result<Option<Gathered>> {
        match self.receive(max_wait)? {
            Some(Message::Gathered(all)) if all.len() == self.size => Ok(Some(all)),
            Some(_) => Err(out_of_turn()),
            None => Ok(None),
        }
    }

    /// The socket stays open for the exit hook, which tells the root whether a process that claims
    /// this rank later is in the next job or is a replacement.
    fn leave(&mut self, has_failed: bool) {
        match has_failed {
            true => hang_up(&self.connection),
            false => self.connection.send(Message::Leaving.encode()),
        }
    }

    fn exit_hook(&self) -> Option<ExitHook> {
        let mut connection = BufferedSocket::sharing(Arc::clone(&self.connection.socket));
        Some(Box::new(move |ending| {
            if ending == Ending::Success {
                connection.send(Message::Succeeded.encode());
            }
            hang_up(&connection);
        }))
    }
}

fn hang_up(connection: &BufferedSocket) {
    let _ = rustix::net::shutdown(&connection.socket, Shutdown::Write);
}

fn protocol(problem: impl ToString) -> BootstrapError {
    BootstrapError::Protocol {
        protocol: ROOT,
        problem: problem.to_string(),
    }
}

fn out_of_turn() -> BootstrapError {
    protocol("rank 0 spoke out of turn")
}
