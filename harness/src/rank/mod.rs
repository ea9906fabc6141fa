//! One rank of a command: a node that knows all the others, and the steps they take together.

mod warnings;

use std::collections::BTreeMap;
use std::time::Duration;

use btl::bootstrap::Job;
use btl::{Address, Event, Node, Peer, Status};
use serde_json::{Value, json};

use self::warnings::Warnings;
use crate::failure::{Failure, Result, tell};
use crate::report::Report;
use crate::setup::Setup;
use crate::text;

/// How long to wait on the node between looks at something that it does not signal.
pub(crate) const PACE: Duration = Duration::from_millis(2);

pub(crate) struct Rank<'a> {
    /// First, so that what it says when it is dropped is still shown.
    pub(crate) node: Node,
    /// By rank. Until one is deleted, a peer's index is its rank.
    pub(crate) peers: Vec<Peer>,
    pub(crate) addresses: Vec<Address>,
    /// Silent on all ranks but 0.
    pub(crate) report: Report,
    pub(crate) job: &'a mut Job,
    warnings: Warnings,
}

impl<'a> Rank<'a> {
    /// Opens a node and adds every rank to it. Nothing is connected yet.
    pub(crate) fn join(job: &'a mut Job, setup: &Setup) -> Result<Self> {
        let warnings = Warnings::new(setup.verbose);
        let opened = setup.builder().help(warnings.help()).open();
        let mut node = agree(job, &warnings, opened.map_err(Failure::from))?;
        let addresses = job.exchange(node.address())?;
        let added = node.add_procs(&addresses);
        let peers = agree(job, &warnings, added.map_err(Failure::from))?;
        let report = setup.report.only_if(job.rank() == 0);
        Ok(Self {
            node,
            peers,
            addresses,
            report,
            job,
            warnings,
        })
    }

    pub(crate) fn id(&self) -> usize {
        self.job.rank()
    }

    pub(crate) fn others(&self) -> impl Iterator<Item = usize> + use<> {
        let id = self.id();
        (0..self.job.size()).filter(move |&rank| rank != id)
    }

    /// Connects to `ranks`, who must do the same to this one, and fails if any pair cannot.
    pub(crate) fn connect(&mut self, ranks: &[usize]) -> Result<()> {
        self.try_connect(ranks)?;
        let check = |&rank: &usize| match self.node.route(self.peers[rank])?.status {
            Status::Ended(error) => Err(error.into()),
            _ => Ok(()),
        };
        let connected = ranks.iter().try_for_each(check);
        self.agree(connected)
    }

    /// Returns once every connection of every rank has been made or has failed.
    fn try_connect(&mut self, ranks: &[usize]) -> Result<()> {
        for &rank in ranks {
            // The route keeps the reason.
            let _ = self.node.connect(self.peers[rank]);
        }
        for &rank in ranks {
            while matches!(
                self.node.route(self.peers[rank])?.status,
                Status::Connecting
            ) {
                self.node.wait(PACE, |_| {})?;
            }
        }
        self.barrier()
    }

    /// The transports that serve `ranks`, such as `sm` or `sm+tcp`.
    pub(crate) fn transports(&self, ranks: impl IntoIterator<Item = usize>) -> String {
        let route = |rank: usize| self.node.route(self.peers[rank]).ok()?.transport;
        let mut names: Vec<_> = ranks.into_iter().filter_map(route).collect();
        names.sort_unstable();
        names.dedup();
        names.join("+")
    }

    /// Waits for all ranks, serving them meanwhile. No message may be on its way to this one.
    pub(crate) fn barrier(&mut self) -> Result<()> {
        self.job
            .barrier_with(|| Ok(self.node.wait(PACE, |_: Event<'_>| {}).map(drop)?))
    }

    /// See [`agree`].
    pub(crate) fn agree<T>(&mut self, outcome: Result<T>) -> Result<T> {
        agree(self.job, &self.warnings, outcome)
    }

    /// Shows the warnings so far, and leaves the job's steps to others. Later warnings are shown when
    /// the second value is dropped.
    pub(crate) fn into_node(mut self) -> Result<(Node, impl Sized + use<>)> {
        self.agree(Ok(()))?;
        Ok((self.node, self.warnings))
    }

    /// The topics and texts of the warnings so far, which are then not shown.
    pub(crate) fn take_warnings(&mut self) -> Value {
        let pending = self.warnings.pending();
        self.warnings.settle([].iter(), false);
        pending
    }

    /// Ends the node with no goodbye, and shows no more warnings.
    pub(crate) fn abandon(self) {
        self.node.abandon();
        self.warnings.settle([].iter(), false);
    }

    /// Shows the last warnings and closes. Follows a barrier, since it does not drive the node.
    pub(crate) fn finish(mut self) -> Result<()> {
        self.agree(Ok(()))?;
        Ok(self.node.close()?)
    }
}

/// Goes on only if every rank succeeded. Rank 0 shows each distinct warning and failure once.
fn agree<T>(job: &mut Job, warnings: &Warnings, outcome: Result<T>) -> Result<T> {
    let failure = outcome.as_ref().err().map(Failure::to_string);
    let said = json!({ "warnings": warnings.pending(), "failure": failure });
    let all = match gather(job, &said) {
        Ok(all) => all,
        Err(lost) => return outcome.and(Err(lost)),
    };
    let shows = job.rank() == 0;
    warnings.settle(all.iter().map(|said| &said["warnings"]), shows);

    let mut failures = BTreeMap::<_, Vec<_>>::new();
    for (rank, said) in all.iter().enumerate() {
        if let Some(failure) = said["failure"].as_str() {
            failures.entry(failure).or_default().push(rank);
        }
    }
    if failures.is_empty() {
        return outcome;
    }
    for (failure, ranks) in failures.into_iter().filter(|_| shows) {
        tell(format_args!(
            "btl-harness: {}: {}",
            text::ranks(ranks),
            text::foreign(failure)
        ));
    }
    // A launcher stops everybody as soon as one rank exits.
    job.barrier()?;
    Err(match outcome {
        Err(failure) if failure.is_bad_usage() => Failure::ShownUsage,
        _ => Failure::Shown,
    })
}

/// Every rank's `value`, of any length.
pub(crate) fn gather(job: &mut Job, value: &Value) -> Result<Vec<Value>> {
    let text = value.to_string();
    let mut pieces = text.as_bytes().chunks(Job::MAX_CONTRIBUTION);
    let mut all = vec![Vec::new(); job.size()];
    loop {
        let round = job.all_gather(pieces.next().unwrap_or_default())?;
        all.iter_mut()
            .zip(&round)
            .for_each(|(text, piece)| text.extend(piece));
        if round
            .iter()
            .all(|piece| piece.len() < Job::MAX_CONTRIBUTION)
        {
            let parsed: serde_json::Result<_> = all
                .iter()
                .map(|text| serde_json::from_slice(text))
                .collect();
            return parsed
                .map_err(|_| Failure::Unexpected("a contribution to a collective".into()));
        }
    }
}
