//! The way in for fuzz targets. No other build has it.

use std::io::Write;
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::time::Duration;

pub use super::rendezvous::fuzz as rendezvous;

/// Joins a job of two under a PMI-1 launcher that says `replies` and hangs up.
pub fn pmi(replies: &[u8]) {
    let (ours, mut launcher) = UnixStream::pair().unwrap();
    launcher.write_all(replies).unwrap();
    launcher.shutdown(Shutdown::Write).unwrap();
    let job = super::pmi::join(Arc::new(ours.into()), 0, 2, Duration::from_secs(60));
    let gathered = job.and_then(|mut job| job.all_gather(b"address"));
    if let Err(error) = gathered {
        assert!(!error.to_string().contains(['\x1b', '\r']));
    }
}
