//! The checks that one process can make by itself.

use btl::help::Help;
use btl::transport::Finding;
use rustix::process::{Resource, getrlimit};

use crate::echo::Echo;
use crate::failure::{Failure, Result};
use crate::setup::{Setup, TRANSPORTS};

/// A node with a few hundred peers exhausts this many.
const FEW_DESCRIPTORS: u64 = 1024;
/// An empty message, an eager one, a streamed one and a long one.
const SELF_TEST_LENGTHS: [usize; 4] = [0, 8, 70_000, 1 << 20];

/// Findings, each with the transport that it is about, or `host`.
pub(super) fn check(setup: &Setup) -> Result<Vec<(&'static str, Finding)>> {
    let mut findings = vec![("host", descriptors())];
    findings.extend(setup.params().ignored().map(|(name, origin)| {
        let detail = format!("is no parameter of this program, and is ignored ({origin})");
        (
            "host",
            Finding::warning(
                name,
                detail,
                "correct or remove it; `btl-harness info` lists the names",
            ),
        )
    }));
    for (transport, diagnosis) in setup.builder().diagnose()? {
        let diagnosis = diagnosis.into_iter().chain(self_test(setup, transport));
        findings.extend(diagnosis.map(|finding| (transport, finding)));
    }
    Ok(findings)
}

/// Judges the hard limit, since btl raises the soft one as it needs.
fn descriptors() -> Finding {
    const SUBJECT: &str = "open files";
    match getrlimit(Resource::Nofile).maximum {
        Some(hard) if hard <= FEW_DESCRIPTORS => Finding::warning(
            SUBJECT,
            format!("the hard limit is {hard}, and each connected peer needs one or more"),
            "remove any `ulimit -n` from the job's scripts, or add `* hard nofile 65536` to \
             /etc/security/limits.conf and log in again",
        ),
        Some(hard) => Finding::fine(SUBJECT, format!("the hard limit is {hard}")),
        None => Finding::fine(SUBJECT, "there is no limit"),
    }
}

/// Nothing for a transport that this host lacks, unless the user asked for it.
fn self_test(setup: &Setup, transport: &str) -> Option<Finding> {
    const SUBJECT: &str = "self-test";
    let Err(failure) = echo_over(setup, transport) else {
        return Some(Finding::fine(
            SUBJECT,
            "messages of up to 1 MiB came back intact",
        ));
    };
    let is_closed = matches!(&failure, Failure::Btl(error) if matches!(**error, btl::Error::NoTransport { .. }));
    if is_closed && !setup.names_transports() && setup.allowed().count() > 1 {
        // Its own diagnosis has said why, and whether that is a fault.
        return None;
    }
    let remedy = format!("mend what is reported above, or leave it out with --btl ^{transport}");
    Some(Finding::problem(SUBJECT, failure.to_string(), remedy))
}

fn echo_over(setup: &Setup, transport: &str) -> Result<()> {
    // The diagnosis covers what opening would warn of.
    let open = || {
        setup
            .builder()
            .param(TRANSPORTS, transport)
            .help(Help::tracing())
            .open()
    };
    let (mut node, mut echo) = (open()?, Echo::new(open()?));
    let peer = node.add_procs(std::slice::from_ref(echo.node.address()))?[0];
    SELF_TEST_LENGTHS
        .iter()
        .try_for_each(|&length| echo.ping(&mut node, peer, length))?;
    echo.delete_peers(&mut node)
}
