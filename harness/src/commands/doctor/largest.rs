//! Finds the largest message that passes between ranks whose long messages do not.
//!
//! A message that is stuck blocks its connection. So sizes are tried in rising order, and each
//! series gets new nodes: a coarse one, and then a fine one within the step that failed.

use std::collections::BTreeMap;
use std::time::Duration;

use btl::bootstrap::Job;

use super::trials::{self, Step};
use crate::failure::Result;
use crate::rank::{self, Rank};
use crate::setup::Setup;

const COARSE: usize = 64;
/// Above any link's MTU, the sizes double.
const LONGEST_PACKET: usize = 16 << 10;
/// The messages are short, and each series ends in one such wait.
const TIMEOUT: Duration = Duration::from_secs(2);

/// Narrows down, for each of this rank's `suspects`, a size between `short` and `long`. All ranks
/// call it.
pub(super) fn find(
    job: &mut Job,
    setup: &Setup,
    suspects: &[usize],
    (short, long): (usize, usize),
) -> Result<BTreeMap<usize, usize>> {
    let mut largest = BTreeMap::from_iter(suspects.iter().map(|&rank| (rank, short)));
    let counts = rank::gather(job, &suspects.len().into())?;
    if counts.iter().all(|count| count == 0) {
        return Ok(largest);
    }
    let doubling = std::iter::successors(Some(LONGEST_PACKET), |size| Some(2 * size));
    let coarse = (COARSE..LONGEST_PACKET).step_by(COARSE);
    let coarse = Vec::from_iter(coarse.chain(doubling.take_while(|&size| size <= long)));
    let mut series = Vec::from_iter(suspects.iter().map(|&rank| (rank, coarse.clone())));
    for _ in ["coarse", "fine"] {
        let steps = |(rank, sizes): (usize, Vec<usize>)| {
            (rank, sizes.into_iter().map(Step::Echo).collect())
        };
        let mut rank = Rank::join(job, setup)?;
        let outcomes = trials::run(&mut rank, series.drain(..).map(steps).collect(), TIMEOUT)?;
        rank.abandon();
        for (rank, outcome) in outcomes {
            let passed = outcome.passed.unwrap_or(0).max(largest[&rank]);
            largest.insert(rank, passed);
            if let Some((Step::Echo(failed), _)) = outcome.failure {
                let step = (failed.saturating_sub(passed) / COARSE).max(1);
                series.push((rank, (passed..failed).step_by(step).collect()));
            }
        }
    }
    Ok(largest)
}
