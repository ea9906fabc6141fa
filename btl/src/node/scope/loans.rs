//! What makes a scope safe: it does not end while a buffer of its borrowed memory exists.
//!
//! Normally the transfers are over by then, or their peers have been aborted. The two destructors
//! here deal with the rest, and each runs even if the step before it panics.

use std::collections::BTreeMap;
use std::ptr::NonNull;

use crate::buffer::Loan;
use crate::node::Node;
use crate::process::Process;
use crate::{Buffer, Peer};

pub(super) struct Lender<'node> {
    pub(super) node: &'node mut Node,
    loans: Loans,
}

struct Loans {
    by_peer: BTreeMap<Peer, Loan>,
    /// A forked child's node refuses every call, so nothing there touches the memory again.
    process: Process,
}

impl<'node> Lender<'node> {
    pub(super) fn new(node: &'node mut Node) -> Self {
        let loans = Loans {
            by_peer: BTreeMap::new(),
            process: node.engine.process(),
        };
        Self { node, loans }
    }

    /// # Safety
    ///
    /// `bytes` must stay borrowed, mutably if `is_writable`, until the lender has been dropped.
    pub(super) unsafe fn lend(
        &mut self,
        peer: Peer,
        bytes: NonNull<[u8]>,
        is_writable: bool,
    ) -> Buffer {
        let loan = self.loans.by_peer.entry(peer).or_insert_with(Loan::new);
        // SAFETY: dropping the lender does not return before the loan has.
        unsafe { loan.lend(bytes, is_writable) }
    }

    pub(super) fn peers(&self) -> Vec<Peer> {
        self.loans.by_peer.keys().copied().collect()
    }

    /// The peers for whose transfers a buffer still exists.
    pub(super) fn borrowers(&mut self) -> Vec<Peer> {
        self.loans.borrowers()
    }
}

impl Loans {
    fn borrowers(&mut self) -> Vec<Peer> {
        let loans = self
            .by_peer
            .iter_mut()
            .filter(|_| self.process.is_current());
        (loans.filter_map(|(&peer, loan)| (!loan.is_returned()).then_some(peer))).collect()
    }
}

/// After a panic in a handler the transports can only be dropped, which ends their transfers.
impl Drop for Lender<'_> {
    fn drop(&mut self) {
        if !self.borrowers().is_empty() {
            self.node.mode.poison();
            self.node.transports.clear();
            self.node.engine.drop_work();
        }
    }
}

impl Drop for Loans {
    fn drop(&mut self) {
        if !self.borrowers().is_empty() {
            let why = b"btl: a transport has kept borrowed memory beyond its scope; aborting\n";
            let _ = std::io::Write::write_all(&mut std::io::stderr(), why);
            std::process::abort();
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_that_outlives_its_scope_aborts_the_process() {
        let ended = crate::bootstrap::test_ranks(1, std::time::Duration::from_secs(180), |_| {
            let (loan, memory) = (Loan::new(), [0; 8]);
            // SAFETY: the buffer is never used.
            std::mem::forget(unsafe { loan.lend(NonNull::from(&memory[..]), false) });
            let no_core = rustix::process::Rlimit {
                current: Some(0),
                maximum: Some(0),
            };
            rustix::process::setrlimit(rustix::process::Resource::Core, no_core).unwrap();
            drop(Loans {
                by_peer: BTreeMap::from([(Peer::for_tests(0), loan)]),
                process: Process::current(),
            });
        });
        let error = ended.unwrap_err().to_string();
        assert!(
            error.contains("SIGABRT") && error.contains("kept borrowed memory"),
            "{error}"
        );
    }
}
