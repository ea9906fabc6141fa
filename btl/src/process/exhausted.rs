//! Which limit of the process or the host lies behind an error.

use std::io;

use rustix::io::Errno;
use rustix::process::{Resource, getrlimit};

/// A limit of the process or the host that has been reached.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Exhausted {
    /// `RLIMIT_NOFILE`, which has this value.
    #[error(
        "this process has reached its limit of {0} open files (RLIMIT_NOFILE) and needs one for \
         each connected peer; raise it with `ulimit -n`"
    )]
    ProcessFiles(u64),
    /// `RLIMIT_NOFILE` again, as the bound on what a user has sent over Unix sockets.
    #[error(
        "this user has over {0} descriptors in flight to processes that have not received them \
         yet (RLIMIT_NOFILE); raise the limit with `ulimit -n`"
    )]
    FilesInFlight(u64),
    /// `RLIMIT_FSIZE`, which has this value.
    #[error(
        "shared memory counts as a file, and this process may make none above {0} bytes \
         (RLIMIT_FSIZE); raise the limit with `ulimit -f`"
    )]
    FileSize(u64),
    /// Processes and threads.
    #[error(
        "no more processes or threads can be started; check `ulimit -u` (RLIMIT_NPROC), the \
         cgroup's pids.max and, for a thread's stack, `ulimit -v` and `ulimit -d`"
    )]
    Tasks,
    /// `fs.file-max`.
    #[error("this host has reached its limit on open files; raise the sysctl fs.file-max")]
    HostFiles,
    /// `fs.epoll.max_user_watches`.
    #[error("this user has too many epoll watches; raise the sysctl fs.epoll.max_user_watches")]
    Watches,
    /// Memory or address space.
    #[error(
        "the kernel has no memory for it; check the size asked for, `ulimit -v`, `ulimit -d`, \
         the cgroup's memory limit, the sysctl vm.max_map_count and, for a socket, \
         net.ipv4.tcp_mem"
    )]
    Memory,
    /// `net.ipv4.ip_local_port_range`.
    #[error("no local port is free; widen the sysctl net.ipv4.ip_local_port_range")]
    Ports,
}

impl Exhausted {
    /// The limit behind an error of a call on sockets, epoll or memory, or of starting a process
    /// or thread, if there is one. Do not pass the `EAGAIN` of a call that would block.
    pub fn of(error: &io::Error) -> Option<Self> {
        match Errno::from_io_error(error)? {
            Errno::MFILE => Some(Self::process_files()),
            Errno::TOOMANYREFS => soft_limit(Resource::Nofile).map(Self::FilesInFlight),
            Errno::FBIG => soft_limit(Resource::Fsize).map(Self::FileSize),
            Errno::AGAIN => Some(Self::Tasks),
            Errno::NFILE => Some(Self::HostFiles),
            Errno::NOSPC => Some(Self::Watches),
            Errno::NOMEM | Errno::NOBUFS => Some(Self::Memory),
            _ => None,
        }
    }

    pub(crate) fn process_files() -> Self {
        Self::ProcessFiles(soft_limit(Resource::Nofile).unwrap_or(u64::MAX))
    }
}

fn soft_limit(resource: Resource) -> Option<u64> {
    getrlimit(resource).current
}
