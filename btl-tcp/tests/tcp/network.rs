//! Made-up hosts: network namespaces without names, which end with the test's process.

use std::fs::File;
use std::os::fd::{AsFd, AsRawFd};
use std::process::Command;
use std::sync::Arc;
use std::time::Duration;

use rustix::thread::{LinkNameSpaceType, UnshareFlags, move_into_link_name_space, unshare_unsafe};

const INSIDE: &str = "BTL_TEST_ISOLATED";
const WATCHDOG: Duration = Duration::from_secs(180);

/// Runs the calling test again in a process of its own that may make networks and reaches none.
pub(crate) fn isolated(body: impl FnOnce()) {
    if std::env::var_os(INSIDE).is_some() {
        std::thread::spawn(|| {
            std::thread::sleep(WATCHDOG);
            eprintln!("the test hangs");
            std::process::exit(1);
        });
        return body();
    }
    let mut command = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        command.arg("--map-root-user");
    }
    let path = std::env::var("PATH").unwrap_or_default();
    let output = (command.arg("--net"))
        .arg(std::env::current_exe().unwrap())
        .args([
            std::thread::current().name().unwrap(),
            "--exact",
            "--nocapture",
        ])
        .env(INSIDE, "1")
        .env("PATH", format!("{path}:/usr/sbin:/sbin"))
        .output()
        .expect("unshare, of util-linux, is needed");
    let [stdout, stderr] = [&output.stdout, &output.stderr].map(|it| String::from_utf8_lossy(it));
    eprint!("{stderr}");
    assert!(
        output.status.success() && stdout.contains("1 passed"),
        "it failed; if at `unshare`, it needs root or unprivileged user namespaces\n{stdout}"
    );
}

/// Gives each node that this thread opens a boot id of its own, so that pages are lent between them.
pub(crate) fn pretend_separate_kernels() {
    // SAFETY: the descriptor table stays shared; only this thread's mounts change.
    unsafe { unshare_unsafe(UnshareFlags::NEWNS) }.unwrap();
    let script = "mount --make-rprivate /; cd /proc/sys/kernel/random; mount --bind uuid boot_id";
    let status = Command::new("sh").args(["-ec", script]).status().unwrap();
    assert!(status.success(), "{script}");
}

#[derive(Clone)]
pub(crate) struct Host(Arc<File>);

impl Host {
    pub(crate) fn new() -> Self {
        // SAFETY: the descriptor table stays shared; only this thread's network changes.
        unsafe { unshare_unsafe(UnshareFlags::NEWNET) }.unwrap();
        let host = Self(Arc::new(File::open("/proc/thread-self/ns/net").unwrap()));
        host.run("ip link set lo up");
        host
    }

    /// Two hosts whose `eth0`s are 10.0.0.1 and 10.0.0.2.
    pub(crate) fn pair() -> (Self, Self) {
        let (a, b) = (Self::new(), Self::new());
        a.wire(&b, "eth0", ["10.0.0.1/24", "10.0.0.2/24"]);
        (a, b)
    }

    /// Makes this thread's new sockets and children belong to the host.
    pub(crate) fn enter(&self) {
        move_into_link_name_space(self.0.as_fd(), Some(LinkNameSpaceType::Network)).unwrap();
    }

    #[track_caller]
    pub(crate) fn run(&self, script: &str) {
        self.enter();
        let status = Command::new("sh").args(["-ec", script]).status().unwrap();
        assert!(status.success(), "{script}");
    }

    /// Joins two hosts by a cable whose ends are both called `name`.
    pub(crate) fn wire(&self, other: &Self, name: &str, addresses: [&str; 2]) {
        let there = format!("/proc/{}/fd/{}", std::process::id(), other.0.as_raw_fd());
        self.run(&format!(
            "ip link add name {name} type veth peer name {name} netns {there}"
        ));
        let ends = [self, other];
        for (host, address) in ends.into_iter().zip(addresses) {
            let at_once = if address.contains(':') { "nodad" } else { "" };
            host.run(&format!(
                "ip address add {address} dev {name} {at_once}; ip link set {name} up"
            ));
        }
        for host in ends {
            host.run(&format!(
                "until ip link show {name} | grep -q 'state UP'; do sleep 0.05; done"
            ));
        }
    }

    /// Applies an nftables rule to incoming packets.
    pub(crate) fn filter(&self, rule: &str) {
        self.run(&format!(
            "nft 'table inet test {{ chain in {{ type filter hook input priority 0; {rule}; }}; }}'"
        ));
    }

    pub(crate) fn stop_filtering(&self) {
        self.run("nft delete table inet test");
    }
}
