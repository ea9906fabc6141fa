//! Ranks started one by one, as an operator would, and networks of their own for them.

use std::net::{Ipv4Addr, SocketAddrV4};
use std::os::fd::OwnedFd;
use std::process::Command;

use rustix::net::{self, AddressFamily, SocketFlags, SocketType};

/// A job whose ranks are told of it by `BTL_RANK`, `BTL_SIZE`, `BTL_ROOT` and `BTL_KEY`.
#[derive(Debug)]
pub struct HandJob {
    size: usize,
    root: SocketAddrV4,
    /// Keeps other tests off the port, which rank 0 can still bind.
    _reservation: OwnedFd,
}

impl HandJob {
    /// A job of `size` ranks that meet at a free loopback port.
    pub fn new(size: usize) -> Self {
        let (family, flags) = (AddressFamily::INET, SocketFlags::CLOEXEC);
        let socket = net::socket_with(family, SocketType::STREAM, flags, None).unwrap();
        net::sockopt::set_socket_reuseaddr(&socket, true).unwrap();
        net::bind(&socket, &SocketAddrV4::new(Ipv4Addr::LOCALHOST, 0)).unwrap();
        let root = net::getsockname(&socket).unwrap().try_into().unwrap();
        Self {
            size,
            root,
            _reservation: socket,
        }
    }

    /// Where rank 0 listens.
    pub fn root(&self) -> SocketAddrV4 {
        self.root
    }

    /// Makes `command` the given rank.
    pub fn rank(&self, rank: usize, mut command: Command) -> Command {
        command
            .env("BTL_RANK", rank.to_string())
            .env("BTL_SIZE", self.size.to_string())
            .env("BTL_ROOT", self.root.to_string())
            .env("BTL_KEY", "the key of this test");
        command
    }
}

/// `command` in a new network namespace that has only a loopback interface.
///
/// Launchers listen on every interface they find; this leaves them none but that one.
pub fn in_private_network(command: &Command) -> Command {
    let mut outer = Command::new("unshare");
    if !rustix::process::geteuid().is_root() {
        outer.arg("--map-root-user");
    }
    outer.args([
        "--net",
        "sh",
        "-c",
        r#"ip link set lo up && exec "$@""#,
        "sh",
    ]);
    outer.arg(command.get_program()).args(command.get_args());
    for (name, value) in command.get_envs() {
        match value {
            Some(value) => outer.env(name, value),
            None => outer.env_remove(name),
        };
    }
    outer
}
