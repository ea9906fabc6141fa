//! Checks whether this host suits openib, for `doctor`.

use btl::params::Params;
use btl::transport::Finding;

use crate::costs::Costs;
use crate::plan::check_locked_memory;
use crate::ports::{self, Port, Selection, Skipped, Unusable};
use crate::sizing::PerQueue;
use crate::verbs::real::locked_memory_limit;
use crate::verbs::{ForkSafety, GidKind, LinkLayer, Verbs};

pub(crate) fn diagnose<V: Verbs>(verbs: &V, params: &Params) -> Vec<Finding> {
    let selection = match ports::survey(verbs, params) {
        Ok(selection) => selection,
        Err(error) => {
            let remedy = Unusable::Failed(error).remedy().unwrap_or_default();
            return vec![Finding::problem("RDMA devices", error.to_string(), remedy)];
        }
    };
    let mut findings: Vec<_> = selection
        .skipped
        .iter()
        .map(|skipped| unused(skipped, &selection))
        .collect();
    if selection.ports.is_empty() {
        if findings.is_empty() {
            findings.push(no_device());
        }
        return findings;
    }
    for port in &selection.ports {
        findings.push(Finding::fine(
            selection.name(port).to_string(),
            selection.describe(port),
        ));
        findings.extend(check_port(&selection, port));
    }
    findings.push(check_rdma_cm(verbs, &selection));
    for (place, device) in selection.devices.iter().enumerate() {
        let costs = Costs::new(params, device.limits);
        findings.push(describe_pairs(&device.info.name, &costs));
        findings
            .extend((place == 0).then(|| check_locked_memory(&costs, 1, locked_memory_limit())));
    }
    if verbs.prepare_for_fork() != ForkSafety::Native {
        findings.push(Finding::warning(
            "fork",
            "this system does not copy registered pages for a child process",
            "Use Linux 5.12 and rdma-core 35, or later.",
        ));
    }
    findings
}

/// The kernel may have a device that libibverbs lacks the library or the device node for.
fn no_device() -> Finding {
    let in_kernel = std::fs::read_dir("/sys/class/infiniband")
        .is_ok_and(|mut entries| entries.next().is_some());
    if in_kernel {
        Finding::problem(
            "RDMA devices",
            "the kernel has one, but libibverbs lists none",
            "Run `apt install ibverbs-providers` and `modprobe ib_uverbs`; in a container, pass `--device /dev/infiniband`.",
        )
    } else {
        Finding::warning(
            "RDMA devices",
            "this host has none, so other transports are used",
            "Nothing, unless it should have one: then load the adapter's driver. `rdma link add rxe0 type rxe netdev NAME` makes a software one.",
        )
    }
}

fn unused<V: Verbs>(skipped: &Skipped, selection: &Selection<V>) -> Finding {
    let (subject, detail) = (
        skipped.what.to_string(),
        format!("not used: {}", skipped.reason),
    );
    match skipped.reason.remedy() {
        None => Finding::fine(subject, detail),
        Some(remedy) if selection.ports.is_empty() => Finding::problem(subject, detail, remedy),
        Some(remedy) => Finding::warning(subject, detail, remedy),
    }
}

fn check_port<V: Verbs>(selection: &Selection<V>, port: &Port) -> Vec<Finding> {
    let mut findings = Vec::new();
    let mut warn = |detail: String, remedy: &str| {
        findings.push(Finding::warning(
            selection.name(port).to_string(),
            detail,
            remedy,
        ));
    };
    let ethernet = port.info.link_layer == LinkLayer::Ethernet;
    if ethernet && port.gids[0].gid.is_link_local() {
        warn(
            format!(
                "GID {} is link-local, so only peers on the same link can be reached",
                port.gids[0].index
            ),
            "Give the interface an address with `ip address add ADDRESS/PREFIX dev NAME`, and leave openib.gid_index at `auto`.",
        );
    }
    if port.gids[0].kind == GidKind::RoceV1 {
        warn(
            format!(
                "GID {} is RoCE v1, which neither crosses routers nor talks to RoCE v2",
                port.gids[0].index
            ),
            "Turn on RoCE v2 in the adapter, and leave openib.gid_index at `auto`.",
        );
    }
    let (active, max) = (port.info.active_mtu.bytes(), port.info.max_mtu.bytes());
    if active < max {
        warn(
            format!("the MTU is {active} and could be {max}, which costs bandwidth"),
            match ethernet {
                true => {
                    "If the switches allow it, run `ip link set NAME mtu 4200` on every host; `rdma link` gives the NAME."
                }
                false => "Raise the MTU in the subnet manager's partition settings.",
            },
        );
    }
    findings
}

fn check_rdma_cm<V: Verbs>(verbs: &V, selection: &Selection<V>) -> Finding {
    let without_ip = selection.ports.iter().find(|port| port.ip().is_none());
    match (verbs.cm_channel(), without_ip) {
        (Err(error), _) => Finding::warning(
            "rdma_cm",
            format!("{error}; only the socket method can connect"),
            "Run `apt install librdmacm1` and `modprobe rdma_ucm`.",
        ),
        (Ok(_), Some(port)) => Finding::warning(
            "rdma_cm",
            format!(
                "{} has no IP address; only the socket method can connect",
                selection.name(port)
            ),
            "Give its interface one with `ip address add ADDRESS/PREFIX dev NAME`; on InfiniBand, `modprobe ib_ipoib` first.",
        ),
        (Ok(_), None) => Finding::fine("rdma_cm", "available"),
    }
}

fn describe_pairs(device: &str, costs: &Costs) -> Finding {
    let largest = costs.largest_cq();
    let holds = costs.layout.peers_within(PerQueue::from_fn(|_| largest));
    let further = match costs.limits.driver.survives_refused_resize() {
        true => "further pairs are opened for more",
        false => "this driver cannot resize, so peers that are added later get further pairs",
    };
    let detail = format!("a pair of {largest} entries holds {holds} connected peers; {further}");
    Finding::fine(format!("{device} completion queues"), detail)
}

#[cfg(test)]
mod tests {
    use btl::transport::Severity;

    use super::*;
    use crate::verbs::sim::{Fabric, Live, Network, Profile, Sim};
    use crate::verbs::{Call, Mtu, PortState};

    /// All that is not fine, apart from this machine's own locked-memory limit.
    fn complaints(sim: &Sim) -> Vec<Finding> {
        let mut findings = diagnose(sim, &Params::default());
        assert_eq!(sim.live(), Live::default());
        findings.retain(|finding| {
            finding.severity > Severity::Fine && finding.subject != "locked memory"
        });
        findings
    }

    #[test]
    fn a_sound_host_has_no_complaints() {
        assert_eq!(complaints(&Fabric::new(1).host(Profile::infiniband())), []);
    }

    #[test]
    fn every_fault_comes_with_what_to_type() {
        let host = |network, change: fn(&mut Profile)| {
            let mut profile = Profile::new(network);
            change(&mut profile);
            Fabric::new(1).host(profile)
        };
        let failing = |call, code| {
            let sim = host(Network::RoceV2, |_| {});
            sim.faults().always(call, code);
            sim
        };
        for (sim, severity, remedy) in [
            (
                host(Network::InfiniBand, |p| p.ports[0].state = PortState::Init),
                Severity::Problem,
                "opensm",
            ),
            (
                host(Network::RoceV2, |p| p.ports[0].state = PortState::Down),
                Severity::Problem,
                "ip link set",
            ),
            (
                host(Network::RoceV2, |p| p.ports[0].mtu = Mtu::B1024),
                Severity::Warning,
                "mtu 4200",
            ),
            (host(Network::RoceV1, |_| {}), Severity::Warning, "RoCE v2"),
            (
                host(Network::RoceV2, |p| p.limits.max_qp_wr = 8),
                Severity::Problem,
                "receive_queues",
            ),
            (
                failing(Call::OpenDevice, libc::EACCES),
                Severity::Problem,
                "/dev/infiniband",
            ),
            (
                failing(Call::CmCreateChannel, libc::ENODEV),
                Severity::Warning,
                "modprobe rdma_ucm",
            ),
        ] {
            let found = complaints(&sim);
            let as_expected =
                |f: &Finding| f.severity == severity && f.remedy.as_ref().unwrap().contains(remedy);
            assert!(
                found.len() == 1 && as_expected(&found[0]),
                "{remedy}: {found:?}"
            );
        }
    }

    #[test]
    fn a_tiny_locked_memory_limit_is_a_problem() {
        let costs = Costs::new(&Params::default(), Profile::mlx5().limits);
        let check = |limit| check_locked_memory(&costs, 1, Some(limit));
        let (tiny, needed) = (check(65536), costs.pinned(1, Some(0)).0.total);
        assert_eq!(tiny.severity, Severity::Problem);
        assert!(tiny.detail.contains("65536") && tiny.detail.contains(&needed.to_string()));
        assert_eq!(check(needed).severity, Severity::Warning);
        assert_eq!(check(8 << 20).severity, Severity::Warning);
        assert_eq!(check(1 << 40).severity, Severity::Fine);
    }
}
