//! Starts the ranks of a job as processes of this host.

use std::io;
use std::marker::PhantomData;
use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, ExitStatus};
use std::time::{Duration, Instant};

use rustix::event::{PollFd, PollFlags};
use rustix::net::{self, AddressFamily, SocketFlags, SocketType};
use rustix::process::{self, Pid, PidfdFlags, Signal};
use rustix::rand::{GetRandomFlags, getrandom};

use super::buffered_socket::sleep_on;
use super::environment::{KEY, RANK, ROOT, SIZE};
use super::job::check_place;
use super::{BootstrapError, Result};
use crate::process::keep_files_free;
use crate::transport::connect::{ConnectError, ConnectErrorKind, LOOPBACK, lacks_loopback};

/// A job of child processes that find each other with [`from_env`](super::from_env).
///
/// The ranks are killed when this is dropped, and when the thread that started them ends in any
/// other way, `SIGKILL` included. That is why it is not `Send`.
///
/// ```
/// use std::{process::Command, time::Duration};
///
/// let mut job = btl::bootstrap::LocalJob::new(2)?;
/// for rank in 0..2 {
///     job.spawn(rank, Command::new("true"))?;
/// }
/// while let Some((rank, status)) = job.next_exit(Duration::from_secs(60))? {
///     assert!(status.success(), "rank {rank}: {status}");
/// }
/// assert_eq!(job.running().count(), 0);
/// # Ok::<(), btl::bootstrap::BootstrapError>(())
/// ```
pub struct LocalJob {
    size: usize,
    root: SocketAddrV4,
    key: String,
    running: Vec<Process>,
    parent: Pid,
    /// Bound but not listening: rank 0 can bind the port, and the system gives it to nobody else.
    _reservation: OwnedFd,
    _tied_to_thread: PhantomData<*const ()>,
}

#[derive(Debug)]
struct Process {
    rank: usize,
    child: Child,
    /// Readable once the process has ended; old kernels and some sandboxes have none.
    ended: Option<OwnedFd>,
}

impl LocalJob {
    /// Picks a loopback port and a random key for a job of `size` ranks.
    pub fn new(size: usize) -> Result<Self> {
        check_place((RANK, 0), (SIZE, size))?;
        let (reservation, root) =
            reserve_port().map_err(BootstrapError::system("reserve a port for rank 0"))?;
        let mut key = [0; 16];
        getrandom(&mut key, GetRandomFlags::empty())
            .map_err(BootstrapError::system("draw a key"))?;
        Ok(Self {
            size,
            root,
            key: hex::encode(key),
            running: Vec::new(),
            parent: process::getpid(),
            _reservation: reservation,
            _tied_to_thread: PhantomData,
        })
    }

    /// Starts `command` as `rank`. The child is lent so that its id and pipes can be taken.
    pub fn spawn(&mut self, rank: usize, mut command: Command) -> Result<&mut Child> {
        check_place((RANK, rank), (SIZE, self.size))?;
        command
            .env(RANK, rank.to_string())
            .env(SIZE, self.size.to_string())
            .env(ROOT, self.root.to_string())
            .env(KEY, &self.key);
        let parent = process::getpid();
        let die_with_parent = move || {
            process::set_parent_process_death_signal(Some(Signal::KILL))?;
            // The parent may have died before the request was made.
            match process::getppid() {
                Some(pid) if pid == parent => Ok(()),
                _ => Err(rustix::io::Errno::SRCH.into()),
            }
        };
        // SAFETY: the closure makes two system calls, and neither allocates nor locks.
        unsafe { command.pre_exec(die_with_parent) };
        let child = command
            .spawn()
            .map_err(BootstrapError::system("start a rank"))?;
        let ended = process::pidfd_open(Pid::from_child(&child), PidfdFlags::empty()).ok();
        ended.iter().for_each(keep_files_free);
        let index = self.running.len();
        self.running.push(Process { rank, child, ended });
        Ok(&mut self.running[index].child)
    }

    /// The ranks that were started and have not been returned by [`next_exit`](Self::next_exit).
    pub fn running(&self) -> impl Iterator<Item = usize> {
        self.running.iter().map(|process| process.rank)
    }

    /// Waits for a rank to end. Returns `None` after `timeout`, or at once if none is running.
    pub fn next_exit(&mut self, timeout: Duration) -> Result<Option<(usize, ExitStatus)>> {
        self.wait(timeout)
            .map_err(BootstrapError::system("wait for the ranks"))
    }

    fn wait(&mut self, timeout: Duration) -> io::Result<Option<(usize, ExitStatus)>> {
        let start = Instant::now();
        loop {
            for index in 0..self.running.len() {
                if let Some(status) = self.running[index].child.try_wait()? {
                    return Ok(Some((self.running.remove(index).rank, status)));
                }
            }
            let mut left = timeout.saturating_sub(start.elapsed());
            if self.running.is_empty() || left.is_zero() {
                return Ok(None);
            }
            let watched = self.running.iter().filter_map(|rank| rank.ended.as_ref());
            let mut watched: Vec<_> = watched.map(|fd| PollFd::new(fd, PollFlags::IN)).collect();
            if watched.len() < self.running.len() {
                left = left.min(Duration::from_millis(20));
            }
            sleep_on(&mut watched, left)?;
        }
    }
}

impl Drop for LocalJob {
    fn drop(&mut self) {
        if self.parent != process::getpid() {
            // A forked child must not kill its parent's ranks.
            return;
        }
        for process in &mut self.running {
            let _ = process.child.kill();
        }
        for process in &mut self.running {
            let _ = process.child.wait();
        }
    }
}

impl std::fmt::Debug for LocalJob {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.debug_struct("LocalJob")
            .field("size", &self.size)
            .field("root", &self.root)
            .field("running", &self.running)
            .finish_non_exhaustive()
    }
}

pub(super) fn reserve_port() -> io::Result<(OwnedFd, SocketAddrV4)> {
    if lacks_loopback(LOOPBACK) {
        return Err(io::Error::other(ConnectError(ConnectErrorKind::NoLoopback)));
    }
    let flags = SocketFlags::CLOEXEC;
    let socket = net::socket_with(AddressFamily::INET, SocketType::STREAM, flags, None)?;
    net::sockopt::set_socket_reuseaddr(&socket, true)?;
    net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0))?;
    let address = net::getsockname(&socket)?.try_into()?;
    Ok((socket, address))
}
