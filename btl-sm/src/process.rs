//! Reading and writing another process's memory.

use std::io;
use std::os::fd::AsFd;

use btl::transport::connect::peer_pid;

/// A random word at a known address in a process. Reading it back shows that the kernel allows
/// cross-memory attach, and that a process id still means the process that it did.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Token {
    pub(crate) address: u64,
    pub(crate) value: u64,
}

impl Token {
    pub(crate) fn of(word: &u64) -> Self {
        Self {
            address: std::ptr::from_ref(word).expose_provenance() as u64,
            value: *word,
        }
    }
}

/// A peer's process, whose memory this one may read and write.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Process {
    pid: libc::pid_t,
    token: Token,
}

fn iovec(address: usize, len: usize) -> libc::iovec {
    libc::iovec {
        iov_base: std::ptr::with_exposed_provenance_mut(address),
        iov_len: len,
    }
}

fn whole(copied: isize, len: usize) -> io::Result<()> {
    match usize::try_from(copied) {
        Ok(copied) if copied == len => Ok(()),
        Ok(_) => Err(io::Error::from_raw_os_error(libc::EFAULT)),
        Err(_) => Err(io::Error::last_os_error()),
    }
}

impl Process {
    /// The process at the other end of a Unix socket, if its memory can be read.
    pub(crate) fn probe(socket: impl AsFd, token: Token) -> io::Result<Self> {
        let process = Self {
            pid: peer_pid(socket)?,
            token,
        };
        process.read(0, &mut []).map(|()| process)
    }

    /// A random word that the two modules know, and that is in no key or address.
    pub(crate) fn secret(&self) -> u64 {
        self.token.value
    }

    /// Fills `into` from `address`. It fails with `ESRCH` if the peer's process is gone, even if
    /// another has taken its id.
    pub(crate) fn read(&self, address: u64, into: &mut [u8]) -> io::Result<()> {
        let mut token = 0u64;
        let remote = [
            iovec(address as usize, into.len()),
            iovec(self.token.address as usize, 8),
        ];
        let local = [
            iovec(into.as_mut_ptr().expose_provenance(), into.len()),
            iovec((&raw mut token).expose_provenance(), 8),
        ];
        // SAFETY: the local ranges are `into` and `token`, both borrowed for writing. The kernel
        // checks the remote ones.
        let copied =
            unsafe { libc::process_vm_readv(self.pid, local.as_ptr(), 2, remote.as_ptr(), 2, 0) };
        whole(copied, into.len() + 8)?;
        (token == self.token.value)
            .then_some(())
            .ok_or(io::Error::from_raw_os_error(libc::ESRCH))
    }

    /// Writes `from` at `address`, which the peer has named and keeps for the purpose.
    pub(crate) fn write(&self, address: u64, from: *const [u8]) -> io::Result<()> {
        // Check the token first, since the process id may have been reused and a write cannot be
        // undone.
        self.read(0, &mut [])?;
        let local = iovec(from.expose_provenance(), from.len());
        let remote = iovec(address as usize, from.len());
        // SAFETY: the kernel checks the local range, and only reads it. The remote one is a landing
        // or a published region, which its node keeps until this side gives up its claim, after
        // this returns.
        whole(
            unsafe { libc::process_vm_writev(self.pid, &local, 1, &remote, 1, 0) },
            from.len(),
        )
    }
}
