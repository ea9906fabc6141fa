//! What a job will cost, worked out before it starts.

use btl::params::{Params, parse_size};
use btl::transport::Finding;
use rustix::process::{Resource, getrlimit};
use rustix::thread::{CapabilitySet, capabilities};

use crate::footprint::Footprint;
use crate::params::Config;
use crate::ports::{self, Device};
use crate::sizing::Queue;
use crate::verbs::Verbs;
use crate::verbs::real::Real;

pub(crate) const RAISE_LOCKED_MEMORY: &str = "Run `ulimit -l unlimited`. If that is refused, add \
    `* - memlock unlimited` to /etc/security/limits.conf and log in again, set \
    `LimitMEMLOCK=infinity` in the launcher's service, or give the container `--ulimit memlock=-1`.";

/// What one node needs of a device in order to be connected to all its peers through one port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The size asked of the high-priority completion queue.
    pub hp_asked: u64,
    /// The size asked of the low-priority completion queue.
    pub lp_asked: u64,
    /// Queue pairs: for each peer, one per class of receive buffers and one for RDMA.
    pub queue_pairs: u64,
    /// Locked memory at full windows, with the node's staging pool. Regions and large messages in
    /// flight come on top.
    pub pinned_bytes: u64,
    /// How these compare with this host's devices and locked-memory limit. Empty if it has no
    /// usable device.
    pub findings: Vec<Finding>,
}

/// Works out what `peers` peers will cost with these parameters. It needs no device.
///
/// ```
/// let params = btl::Node::builder()
///     .with(btl_openib::OpenIb)
///     .param("openib.receive_queues", "P,128,256,192,128:S,65536,256,128,32")
///     .params()?;
/// assert_eq!(btl_openib::plan(&params, 64).hp_asked, 260 * 64);
/// # Ok::<(), btl::Error>(())
/// ```
pub fn plan(params: &Params, peers: u64) -> Plan {
    plan_on(&Real, params, peers, locked_memory_limit())
}

fn plan_on<V: Verbs>(verbs: &V, params: &Params, peers: u64, memory_limit: Option<u64>) -> Plan {
    let config = Config::new(params);
    let (asked, costs) = (config.layout.asked(peers), Costs::new(&config, params));
    let mut plan = Plan {
        hp_asked: asked[Queue::Hp],
        lp_asked: asked[Queue::Lp],
        queue_pairs: costs.footprint.queue_pairs.saturating_mul(peers),
        pinned_bytes: costs.pinned_bytes(peers),
        findings: Vec::new(),
    };
    let devices = ports::survey(verbs, params).map_or(Vec::new(), |selection| selection.devices);
    for device in &devices {
        plan.compare(device, &config, peers);
    }
    if !devices.is_empty() {
        plan.findings.push(match memory_limit {
            None => Finding::fine("locked memory", "unlimited"),
            Some(limit) if limit >= plan.pinned_bytes => Finding::fine(
                "locked memory",
                format!("within the limit of {limit} bytes"),
            ),
            Some(limit) => {
                let room = costs.peers_within(limit);
                let detail =
                    format!("the limit of {limit} bytes has room for {room} connected peers");
                Finding::problem("locked memory", detail, RAISE_LOCKED_MEMORY)
            }
        });
    }
    plan
}

impl Plan {
    fn compare<V: Verbs>(
        &mut self,
        Device { info, limits, .. }: &Device<V>,
        config: &Config,
        peers: u64,
    ) {
        if let Err(error) = config.receive_queues.check(limits) {
            self.findings.push(Finding::problem(
                &info.name,
                error.to_string(),
                "Change openib.receive_queues.",
            ));
        }
        let max_cqe = u64::from(limits.max_cqe);
        for (queue, asked) in Queue::BOTH.into_iter().zip([self.hp_asked, self.lp_asked]) {
            let (subject, least) = (
                format!("{} {queue} queue", info.name),
                config.layout.least(peers)[queue],
            );
            let remedy =
                "Lower `num` in the P classes of openib.receive_queues, or make them S classes.";
            self.findings.push(if asked <= max_cqe {
                Finding::fine(subject, format!("within max_cqe {max_cqe}"))
            } else if least <= max_cqe {
                Finding::warning(
                    subject,
                    format!("will be resized lower, from {asked} to {max_cqe}"),
                    remedy,
                )
            } else {
                let detail = format!(
                    "even the smallest windows need {least} entries, and max_cqe is {max_cqe}"
                );
                Finding::problem(
                    subject,
                    detail,
                    "Use fewer P classes in openib.receive_queues.",
                )
            });
        }
        let (subject, max_qp) = (format!("{} queue pairs", info.name), limits.max_qp);
        self.findings.push(if self.queue_pairs <= max_qp.into() {
            Finding::fine(
                subject,
                format!("within max_qp {max_qp}, which all processes on the host share"),
            )
        } else {
            let detail = format!("{} are needed, and max_qp is {max_qp}", self.queue_pairs);
            Finding::problem(
                subject,
                detail,
                "Use fewer classes in openib.receive_queues.",
            )
        });
    }
}

/// The locked memory that a node's settings lead to.
pub(crate) struct Costs {
    footprint: Footprint,
    pool: u64,
}

impl Costs {
    pub(crate) fn new(config: &Config, params: &Params) -> Self {
        let pool = params.iter().find(|entry| entry.name() == "btl.pool_size");
        let pool = pool.and_then(|entry| parse_size(entry.value()).ok());
        Self {
            footprint: Footprint::new(config),
            pool: pool.map_or(0, |size| size as u64),
        }
    }

    pub(crate) fn pinned_bytes(&self, peers: u64) -> u64 {
        let connections = self.footprint.pinned_per_connection.saturating_mul(peers);
        if peers == 0 {
            0
        } else {
            connections.saturating_add(self.footprint.pinned_once + self.pool)
        }
    }

    pub(crate) fn peers_within(&self, limit: u64) -> u64 {
        limit.saturating_sub(self.footprint.pinned_once + self.pool)
            / self.footprint.pinned_per_connection.max(1)
    }
}

/// The bytes that this process may register, if they are limited. CAP_IPC_LOCK lifts the limit.
pub(crate) fn locked_memory_limit() -> Option<u64> {
    let exempt =
        capabilities(None).is_ok_and(|sets| sets.effective.contains(CapabilitySet::IPC_LOCK));
    getrlimit(Resource::Memlock).current.filter(|_| !exempt)
}

#[cfg(test)]
mod tests {
    use btl::params::Settings;
    use btl::transport::Severity::{self, Fine, Problem, Warning};

    use super::*;
    use crate::verbs::sim::{Fabric, Profile};

    const EXAMPLE: &str =
        "P,128,256,192,128:S,2048,256,128,32:S,12288,256,128,32:S,65536,256,128,32";

    fn example(devices: Vec<Profile>, peers: u64, limit: Option<u64>) -> Plan {
        let builder = btl::Node::builder().settings(Settings::new().without_environment());
        let params = builder
            .with(crate::OpenIb)
            .param("openib.receive_queues", EXAMPLE)
            .params()
            .unwrap();
        plan_on(&Fabric::new(1).host_with(devices), &params, peers, limit)
    }

    #[test]
    fn needs_no_device() {
        let plan = example(vec![], 64, Some(0));
        assert_eq!(
            (plan.hp_asked, plan.lp_asked, plan.queue_pairs),
            (17152, 16992, 320)
        );
        assert_eq!(plan.findings, []);
        assert_eq!(example(vec![], u64::MAX, None).pinned_bytes, u64::MAX);
    }

    #[test]
    fn compares_with_the_device_and_the_memory_limit() {
        let verdicts = |peers, limit| -> Vec<Severity> {
            example(vec![Profile::soft_roce()], peers, limit)
                .findings
                .iter()
                .map(|finding| finding.severity)
                .collect()
        };
        let pinned = example(vec![], 124, None).pinned_bytes;
        assert_eq!(verdicts(124, Some(pinned)), [Fine; 4]);
        assert_eq!(
            verdicts(125, Some(pinned)),
            [Warning, Warning, Fine, Problem]
        );
        assert_eq!(verdicts(100_000, None), [Problem, Problem, Problem, Fine]);
    }
}
