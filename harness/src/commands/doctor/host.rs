//! The checks that one process can make by itself.

use btl::help::Help;
use btl::transport::Finding;
use rustix::process::{Resource, getrlimit};

use crate::echo::Echo;
use crate::failure::{Failure, Result};
use crate::setup::{Setup, TRANSPORTS};

/// The usual default, which a node with a few hundred peers exhausts.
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

fn descriptors() -> Finding {
    const SUBJECT: &str = "open files";
    let limit = getrlimit(Resource::Nofile);
    match limit.current {
        Some(current) if current <= FEW_DESCRIPTORS => {
            let remedy = match limit.maximum {
                Some(most) if most <= FEW_DESCRIPTORS => {
                    "add `* - nofile 65536` to /etc/security/limits.conf, then log in again".into()
                }
                most => format!("ulimit -n {}", most.unwrap_or(u64::MAX).min(65536)),
            };
            let detail =
                format!("the limit is {current}, and each connected peer needs one or more");
            Finding::warning(SUBJECT, detail, remedy)
        }
        Some(current) => Finding::fine(SUBJECT, format!("the limit is {current}")),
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
    echo.dismiss(&mut node)
}
