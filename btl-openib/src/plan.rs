//! What a job will cost, worked out before it starts.

use btl::params::Params;
use btl::transport::Finding;

use crate::costs::{Costs, Fit};
use crate::ports::{self, Skipped, Unusable};
use crate::sizing::Queue;
use crate::verbs::real::{Real, locked_memory_limit};
use crate::verbs::{DeviceLimits, Driver, Verbs};

pub(crate) const RAISE_LOCKED_MEMORY: &str = "Run `ulimit -l unlimited`. If that is refused, add \
    `* - memlock unlimited` to /etc/security/limits.conf and log in again, set \
    `LimitMEMLOCK=infinity` in the launcher's service, or give the container `--ulimit memlock=-1`.";

/// What one node needs of a device in order to be connected to all its peers through one port.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Plan {
    /// The driver whose queues are counted.
    pub driver: Driver,
    /// The size asked of the high-priority completion queue.
    pub hp_asked: u64,
    /// The size asked of the low-priority completion queue.
    pub lp_asked: u64,
    /// Pairs of completion queues, at most: if the peers join and connect one at a time.
    pub cq_pairs: u64,
    /// Queue pairs: for each peer, one per class of receive buffers and one for RDMA.
    pub queue_pairs: u64,
    /// Locked memory: buffers, the driver's queues and the node's staging pool. Regions and large
    /// messages in flight come on top.
    pub pinned_bytes: u64,
    /// The part of that which is the pool, pinned only once a transfer needs it.
    pub pool_bytes: u64,
    /// What one more peer with full windows pins, before the driver rounds its completion queues up.
    pub pinned_per_peer: u64,
    /// How these compare with this host's devices and locked-memory limit. Empty if it has no
    /// device.
    pub findings: Vec<Finding>,
}

/// Works out what `peers` peers will cost with these parameters, on this host's best device and
/// under its locked-memory limit. It needs no device.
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

/// Like [`plan`], for a usual device with this driver and no limit on locked memory.
pub fn plan_for(params: &Params, peers: u64, driver: Driver) -> Plan {
    Plan::new(
        &Costs::new(params, DeviceLimits::usual(driver)),
        peers,
        None,
    )
}

fn plan_on<V: Verbs>(verbs: &V, params: &Params, peers: u64, memory_limit: Option<u64>) -> Plan {
    let (devices, skipped) = ports::survey(verbs, params)
        .map(|selection| (selection.devices, selection.skipped))
        .unwrap_or_default();
    let best = devices.first().map(|it| Costs::new(params, it.limits));
    let mut plan = match &best {
        Some(costs) => Plan::new(costs, peers, memory_limit),
        None => plan_for(params, peers, Driver::Other),
    };
    for Skipped { what, reason, .. } in skipped {
        if let (Unusable::TooSmall(why), Some(remedy)) = (&reason, reason.remedy()) {
            (plan.findings).push(Finding::problem(what.to_string(), why, remedy));
        }
    }
    for device in &devices {
        plan.compare(&device.info.name, &Costs::new(params, device.limits), peers);
    }
    (plan.findings).extend(best.map(|costs| check_locked_memory(&costs, peers, memory_limit)));
    plan
}

pub(crate) fn check_locked_memory(costs: &Costs, peers: u64, limit: Option<u64>) -> Finding {
    const SUBJECT: &str = "locked memory";
    let Some(limit) = limit else {
        return Finding::fine(SUBJECT, "unlimited");
    };
    let (pinned, fit) = costs.pinned(peers, Some(limit));
    let room = costs.peers_within(limit);
    let room = format!("the limit of {limit} bytes has room for {room} connected peers");
    match fit {
        Fit::Full => Finding::fine(SUBJECT, room),
        Fit::Reduced => {
            let detail = format!("{room}, with fewer buffers or without the staging pool");
            Finding::warning(SUBJECT, detail, RAISE_LOCKED_MEMORY)
        }
        Fit::Impossible => {
            let detail = format!("{room}; {peers} would need {} bytes", pinned.total);
            Finding::problem(SUBJECT, detail, RAISE_LOCKED_MEMORY)
        }
    }
}

impl Plan {
    fn new(costs: &Costs, peers: u64, memory_limit: Option<u64>) -> Self {
        let (asked, (pinned, _)) = (costs.layout.asked(peers), costs.pinned(peers, memory_limit));
        Self {
            driver: costs.limits.driver,
            hp_asked: asked[Queue::Hp],
            lp_asked: asked[Queue::Lp],
            cq_pairs: costs.cq_pairs(peers).0,
            queue_pairs: (costs.layout.classes().len() as u64 + 1).saturating_mul(peers),
            pinned_bytes: pinned.total,
            pool_bytes: pinned.pool,
            pinned_per_peer: costs.per_peer(),
            findings: Vec::new(),
        }
    }

    fn compare(&mut self, device: &str, costs: &Costs, peers: u64) {
        let max_cqe = costs.largest_cq();
        for queue in Queue::BOTH {
            let subject = format!("{device} {queue} queue");
            let (asked, least) = (
                costs.layout.asked(peers)[queue],
                costs.layout.least(1)[queue],
            );
            self.findings.push(if asked <= max_cqe {
                Finding::fine(subject, format!("within max_cqe {max_cqe}"))
            } else if least <= max_cqe {
                Finding::warning(
                    subject,
                    format!("will be resized lower, from {asked} to {max_cqe}"),
                    "Lower `num` in the P classes of openib.receive_queues, or make them S classes.",
                )
            } else {
                Finding::problem(
                    subject,
                    format!("even one peer needs {least} entries, and max_cqe is {max_cqe}"),
                    "Use fewer P classes in openib.receive_queues.",
                )
            });
        }
        let (subject, max_qp) = (format!("{device} queue pairs"), costs.limits.max_qp);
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
            [Warning, Warning, Fine, Warning]
        );
        let without_pool = pinned - example(vec![], 124, None).pool_bytes;
        assert_eq!(verdicts(125, Some(without_pool))[3], Problem);
        assert_eq!(verdicts(100_000, None), [Warning, Warning, Problem, Fine]);
        let pairs = |peers| example(vec![Profile::soft_roce()], peers, None).cq_pairs;
        assert_eq!([0, 124, 125, 1000].map(pairs), [0, 1, 2, 9]);
    }
}
