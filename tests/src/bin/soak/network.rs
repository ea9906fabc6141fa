//! Made-up hosts on one switch: network namespaces without names, which end with this process.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::process::Command;

use rustix::thread::{UnshareFlags, unshare_unsafe};

use crate::Result;
use crate::control::Slot;

struct Namespace(File);

impl Namespace {
    fn new() -> Result<Self> {
        let made = std::thread::spawn(|| {
            // SAFETY: the descriptor table stays shared; only this thread's network changes.
            unsafe { unshare_unsafe(UnshareFlags::NEWNET) }?;
            File::open("/proc/thread-self/ns/net")
        });
        let file = made.join().map_err(|_| "a thread panicked")?;
        Ok(Self(file.map_err(|error| {
            format!("cannot make a network namespace: {error}")
        })?))
    }

    fn path(&self) -> String {
        format!("/proc/{}/fd/{}", std::process::id(), self.0.as_raw_fd())
    }

    fn enter(&self) -> Command {
        let mut command = Command::new("nsenter");
        command.arg(format!("--net={}", self.path()));
        command
    }

    fn ip(&self, arguments: &str) -> Result<()> {
        match self
            .enter()
            .arg("ip")
            .args(arguments.split(' '))
            .status()?
            .success()
        {
            true => Ok(()),
            false => Err(format!("`ip {arguments}` failed").into()),
        }
    }
}

pub(crate) struct Network {
    switch: Namespace,
    hosts: Vec<Namespace>,
}

impl Network {
    pub(crate) fn new(size: usize) -> Result<Self> {
        let switch = Namespace::new()?;
        switch.ip("link add switch up type bridge")?;
        let mut hosts = Vec::new();
        for slot in 0..size {
            let host = Namespace::new()?;
            let there = host.path();
            switch.ip(&format!(
                "link add port{slot} up master switch type veth peer name eth0 netns {there}"
            ))?;
            host.ip(&format!("address add 10.0.0.{}/24 dev eth0", slot + 1))?;
            host.ip("link set eth0 up")?;
            host.ip("link set lo up")?;
            hosts.push(host);
        }
        Ok(Self { switch, hosts })
    }

    /// A command that runs its arguments on a host.
    pub(crate) fn on_host(&self, slot: Slot) -> Command {
        self.hosts[slot].enter()
    }

    /// If `silently`, the host keeps its carrier and its packets just vanish.
    pub(crate) fn cut(&self, slot: Slot, silently: bool) -> Result<()> {
        let how = if silently { "nomaster" } else { "down" };
        self.switch.ip(&format!("link set port{slot} {how}"))
    }

    pub(crate) fn restore(&self, slot: Slot) -> Result<()> {
        self.switch
            .ip(&format!("link set port{slot} master switch up"))
    }
}
