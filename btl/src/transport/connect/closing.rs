//! Memory that a paused peer may still touch when its node is dropped.

use std::mem::ManuallyDrop;
use std::os::fd::OwnedFd;

use rustix::event::{PollFd, PollFlags, poll};
use rustix::io::Errno;

/// Drops `memory` once the other end of each socket has closed, on a thread of the library's.
///
/// If no thread can be started, the memory is never freed.
pub fn drop_after_close(sockets: Vec<OwnedFd>, memory: impl Send + 'static) {
    let memory = ManuallyDrop::new(memory);
    let _ = crate::process::spawn("btl-remains", move || {
        sockets.iter().for_each(await_close);
        drop(ManuallyDrop::into_inner(memory));
    });
}

/// It reads all that comes, since the peer's close may wait behind that.
fn await_close(socket: &OwnedFd) {
    let mut discarded = vec![0; 16 << 10];
    while let Ok(1..) | Err(Errno::AGAIN | Errno::INTR) = rustix::io::read(socket, &mut discarded) {
        let _ = poll(&mut [PollFd::new(socket, PollFlags::IN)], None);
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;
    use std::sync::mpsc::{self, RecvTimeoutError};
    use std::time::Duration;

    #[test]
    fn memory_lasts_until_the_peer_closes_and_no_longer() {
        let (ours, mut theirs) = UnixStream::pair().unwrap();
        ours.set_nonblocking(true).unwrap();
        let (memory, freed) = mpsc::channel::<()>();
        super::drop_after_close(vec![ours.into()], memory);
        theirs.write_all(&vec![0; 1 << 20]).unwrap();
        let wait = |millis| freed.recv_timeout(Duration::from_millis(millis));
        assert_eq!(wait(50), Err(RecvTimeoutError::Timeout));
        theirs.shutdown(std::net::Shutdown::Write).unwrap();
        assert_eq!(wait(60_000), Err(RecvTimeoutError::Disconnected));
    }
}
