//! Whether this host suits the transport.

use std::net::{Ipv4Addr, TcpListener, TcpStream};
use std::time::Duration;

use btl::params::Params;
use btl::transport::Finding;
use btl::transport::connect::SocketSizes;

use crate::settings::{self, Settings};

pub(crate) fn check(params: &Params) -> Vec<Finding> {
    let mut findings = interfaces(params);
    findings.push(loopback());
    findings.extend(backlog(sysctl("net/core/somaxconn")));
    findings.extend(capped_buffers(Settings::new(params).sizes));
    findings
}

/// The buffer sizes that the kernel would cut down.
pub(crate) fn capped_buffers(sizes: SocketSizes) -> impl Iterator<Item = Finding> {
    let buffers = [
        ("tcp.sndbuf", sizes.send_buffer, "wmem_max"),
        ("tcp.rcvbuf", sizes.receive_buffer, "rmem_max"),
    ];
    buffers.into_iter().filter_map(|(param, asked, cap)| {
        let asked = asked?;
        let most = sysctl(&format!("net/core/{cap}")).filter(|&most| most < asked)?;
        Some(Finding::warning(
            param,
            format!("it asks for {asked} bytes, and the kernel grants {most}"),
            format!("sysctl -w net.core.{cap}={asked}"),
        ))
    })
}

fn interfaces(params: &Params) -> Vec<Finding> {
    match settings::interfaces(params) {
        Err(error) => vec![Finding::problem(
            "interfaces",
            error.to_string(),
            "correct tcp.if_include and tcp.if_exclude; `ip -brief address` lists what there is",
        )],
        Ok(found) if found.offered().iter().all(|it| it.address().is_loopback()) => {
            vec![Finding::warning(
                "interfaces",
                "only loopback is in use, so other hosts cannot be reached",
                "give an interface an address, or widen tcp.if_include and tcp.if_exclude",
            )]
        }
        Ok(found) => (found.offered().iter())
            .filter(|interface| !interface.is_spare())
            .map(|interface| Finding::fine("interface", interface.to_string()))
            .collect(),
    }
}

fn loopback() -> Finding {
    let call = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).and_then(|listener| {
        TcpStream::connect_timeout(&listener.local_addr()?, Duration::from_secs(2))
    });
    match call {
        Ok(_) => Finding::fine("loopback", "a connection to 127.0.0.1 works"),
        Err(error) => Finding::problem(
            "loopback",
            format!(
                "it is down, has no address or is firewalled; a connection to 127.0.0.1 fails: {error}"
            ),
            "ip link set lo up; ip address add 127.0.0.1/8 dev lo; and let the firewall pass loopback traffic",
        ),
    }
}

fn backlog(somaxconn: Option<usize>) -> Option<Finding> {
    const AMPLE: usize = 4096;
    let cap = somaxconn?;
    let detail = format!("the kernel holds up to {cap} callers for a busy node");
    Some(match cap {
        AMPLE.. => Finding::fine("listen backlog", detail),
        _ => Finding::warning(
            "listen backlog",
            format!("{detail}; in a larger job the rest must retry"),
            format!("sysctl -w net.core.somaxconn={AMPLE}"),
        ),
    })
}

fn sysctl(path: &str) -> Option<usize> {
    let text = std::fs::read_to_string(format!("/proc/sys/{path}")).ok()?;
    text.trim().parse().ok()
}
