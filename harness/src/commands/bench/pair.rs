//! Finds the two sides of `pingpong` and `stream`: ranks 0 and 1, or a client and a server.

use btl::service::{Client, ServiceError};
use btl::{Node, Peer};

use super::endpoint::Side;
use super::handle::{Executor, Handle};
use super::plan::Plan;
use super::serve;
use crate::cli::{Api, Bench, Counterpart};
use crate::failure::{Failure, Result};
use crate::launch::{self, Shape};
use crate::rank::Rank;
use crate::report::Report;
use crate::setup::Setup;

/// The side that keeps the time.
pub(super) struct Leader<'a> {
    pub(super) report: Report,
    pub(super) transport: String,
    /// How many ranks only sleep.
    pub(super) idle: usize,
    pub(super) peer: Peer,
    pub(super) via: Via<'a>,
}

pub(super) enum Via<'a> {
    /// Rank 0 of so many. The others know the command line.
    Rank(&'a mut Node, usize),
    /// A server must be told each plan.
    Client(&'a mut Node),
    Handle(&'a Handle, &'a Executor),
}

impl Via<'_> {
    /// A plain node that is ready for the plan. It must not be called on a handle.
    pub(super) fn side(&mut self, peer: Peer, plan: Plan, bench: &Bench) -> Result<Side<'_>> {
        match self {
            Self::Rank(node, ranks) => Side::new(node, (0, *ranks), peer, plan.size, bench),
            Self::Client(node) => {
                let mut side = Side::new(node, (0, 1), peer, plan.size, bench)?;
                side.plan = Some(plan);
                Ok(side)
            }
            Self::Handle(..) => unreachable!("a handle has rounds"),
        }
    }
}

/// Runs `lead` on rank 0 or the client, and `follow` on rank 1 if that has a plain node. Any other
/// ranks connect to both, and sleep.
pub(super) fn run(
    setup: &Setup,
    (counterpart, bench, shape): (&Counterpart, &Bench, Shape),
    lead: impl Fn(Leader<'_>) -> Result<()> + Sync,
    follow: impl Fn(&mut Rank<'_>) -> Result<()> + Sync,
) -> Result<()> {
    let api = counterpart.api;
    let is_served = counterpart.connect.is_some() || api != Api::Node;
    if is_served && bench.sizes.iter().any(|&size| size > Plan::MAX_SIZE) {
        return Err(Failure::Usage(
            "--sizes: with --connect or --api the limit is 1g".into(),
        ));
    } else if let Some(server) = &counterpart.connect {
        return as_client(setup, server, api, lead);
    }
    launch::on_each_rank(setup, shape, |job| {
        if is_served && job.size() > 2 {
            return Err(Failure::Usage(
                "--api shared and async take two ranks".into(),
            ));
        }
        let mut rank = Rank::join(job, setup)?;
        let (id, ranks) = (rank.id(), rank.peers.len());
        let partners: Vec<_> = rank.others().filter(|&other| id < 2 || other < 2).collect();
        rank.connect(&partners)?;
        let (report, transport, peer) = (
            rank.report,
            rank.transports([1]),
            rank.peers[usize::from(id == 0)],
        );
        let lead = |via: Via<'_>| {
            lead(Leader {
                report,
                transport,
                idle: ranks - 2,
                peer,
                via,
            })
        };
        match id {
            _ if is_served => {
                let (node, _warnings) = rank.into_node()?;
                let (handle, executor) = Handle::new(node, api)?;
                match id {
                    0 => lead(Via::Handle(&handle, &executor))?,
                    _ => executor.run(handle.serve(peer))?,
                }
                return executor.run(handle.close());
            }
            0 => lead(Via::Rank(&mut rank.node, ranks)).and_then(|()| rank.barrier())?,
            1 => follow(&mut rank).and_then(|()| rank.barrier())?,
            _ => rank.job.barrier()?,
        }
        rank.finish()
    })
}

fn as_client(
    setup: &Setup,
    server: &str,
    api: Api,
    lead: impl Fn(Leader<'_>) -> Result<()>,
) -> Result<()> {
    let client = Client::new(serve::key()?).name("btl-harness");
    let mut node = setup.builder().open()?;
    let peer = node
        .connect_to(server, client, |_| {})
        .map_err(|error| match error {
            btl::Error::Service(ServiceError::WrongKey { .. }) => Failure::WrongKey(error.into()),
            error => error.into(),
        })?;
    let transport = node.route(peer)?.transport.unwrap_or_default().to_owned();
    let lead = |via: Via<'_>| {
        lead(Leader {
            report: setup.report,
            transport,
            idle: 0,
            peer,
            via,
        })
    };
    if api == Api::Node {
        lead(Via::Client(&mut node))?;
        return Ok(node.close()?);
    }
    let (handle, executor) = Handle::new(node, api)?;
    lead(Via::Handle(&handle, &executor))?;
    executor.run(handle.close())
}
