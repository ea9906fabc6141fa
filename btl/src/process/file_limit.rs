//! Raises the soft limit on open files as a job grows.
//!
//! Logins keep it at 1024 for the sake of `select`, and leave it to programs that need more to
//! raise it. A process that stays well below its limit never sees it change.

use std::os::fd::{AsFd, AsRawFd};

use rustix::process::{Resource, getrlimit, setrlimit};

/// Doubles the soft `RLIMIT_NOFILE`, up to the hard one, and answers whether it rose.
///
/// The limit also bounds the descriptors that a user has in flight over Unix sockets, so this is
/// the remedy for `ETOOMANYREFS`.
pub fn raise_file_limit() -> bool {
    let mut limit = getrlimit(Resource::Nofile);
    let old = limit.current;
    let hard = limit.maximum.unwrap_or(u64::MAX);
    limit.current = old.map(|soft| soft.saturating_mul(2).min(hard));
    limit.current > old && setrlimit(Resource::Nofile, limit).is_ok()
}

/// Keeps a quarter of the limit free for the program. Call it on each new descriptor of a kind
/// that grows with the job: the kernel gives out the lowest number, so all below it are in use.
pub(crate) fn keep_files_free(newest: impl AsFd) {
    let in_use = newest.as_fd().as_raw_fd() as u64 + 1;
    let soft = getrlimit(Resource::Nofile).current;
    if soft.is_some_and(|soft| in_use >= soft - soft / 4) {
        raise_file_limit();
    }
}
