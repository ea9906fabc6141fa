//! Whether this host suits shared memory.

use std::os::unix::net::UnixStream;

use btl::transport::Finding;

use crate::error::system;
use crate::params::Config;
use crate::process::{Process, Token};

pub(crate) fn findings(config: &Config) -> Vec<Finding> {
    let memory = match btl::Buffer::shareable("btl-sm-check", 4096) {
        Ok(_) => Finding::fine("shared memory", "memfd_create works"),
        Err(error) => Finding::problem(
            "shared memory",
            system("make shared memory")(error).to_string(),
            "raise the limit, or allow memfd_create in the container's seccomp profile",
        ),
    };
    vec![memory, cross_memory_attach(config)]
}

fn cross_memory_attach(config: &Config) -> Finding {
    const SUBJECT: &str = "cross-memory attach";
    const EFFECT: &str = "long messages are copied twice";
    if config.single_copy_from.is_none() {
        return Finding::fine(SUBJECT, "turned off by sm.single_copy");
    }
    // A process may always read itself, so this finds a filtered call but not Yama.
    let word = 1;
    if let Err(error) =
        UnixStream::pair().and_then(|(end, _)| Process::probe(end, Token::of(&word)))
    {
        let detail = format!("process_vm_readv fails ({error}), so {EFFECT}");
        return Finding::warning(SUBJECT, detail, "docker run --cap-add SYS_PTRACE");
    }
    let scope = std::fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").unwrap_or_default();
    let remedy = match scope.trim() {
        "" | "0" => None,
        "1" | "2" if rustix::process::geteuid().is_root() => None,
        "1" => (!config.allow_ptrace).then_some(
            "export BTL_SM_ALLOW_PTRACE=true, which lets every process of this user read and \
             change a rank's memory, keys included",
        ),
        _ => Some(
            "sudo sysctl kernel.yama.ptrace_scope=0 (from 3, that takes a reboot), which lets all \
             processes of a user read and change each other's memory",
        ),
    };
    match remedy {
        None => Finding::fine(SUBJECT, "process_vm_readv works"),
        Some(remedy) => Finding::warning(
            SUBJECT,
            format!("Yama's ptrace_scope is {}, so {EFFECT}", scope.trim()),
            remedy,
        ),
    }
}
