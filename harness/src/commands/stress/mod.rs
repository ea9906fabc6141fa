//! Checked all-to-all traffic.
//!
//! Once it has begun, the ranks agree on everything through their own messages, because the job's
//! collectives end with the first rank that dies.

mod events;
mod one_sided;
mod partner;
mod traffic;
mod verdict;
mod wire;

use std::time::{Duration, Instant};

use btl::{Access, Region, RegionKey};

use self::partner::Partner;
use self::verdict::{Loss, Tally, Verdict};
use crate::cli::{self, Traffic};
use crate::failure::{Failure, Result, tell};
use crate::launch::{self, Shape};
use crate::rank::Rank;
use crate::report::Progress;
use crate::setup::Setup;
use crate::text;

/// How long to sleep when there is nothing to do but watch the clock.
const IDLE_WAIT: Duration = Duration::from_millis(20);
/// How long the ranks may take to wind down before something is said about it.
const WIND_DOWN: Duration = Duration::from_secs(30);

pub(super) fn run(setup: &Setup, args: &cli::Stress) -> Result<()> {
    let grace = args.after_loss.min(args.seconds) + WIND_DOWN;
    launch::on_each_rank(
        setup,
        Shape {
            grace,
            ..Shape::new(args.ranks, 2)
        },
        |job| {
            let mut rank = Rank::join(job, setup)?;
            let (region, keys) = share_regions(&mut rank, args)?;
            let mut stress = Stress::new(&rank, args, region, keys);
            stress.run(&mut rank)?;
            stress.conclude(rank, setup)
        },
    )
}

fn share_regions(
    rank: &mut Rank<'_>,
    args: &cli::Stress,
) -> Result<(Option<Region>, Vec<RegionKey>)> {
    let prepare = |rank: &mut Rank<'_>| {
        for other in rank.others() {
            if let btl::Status::Ended(error) = rank.node.route(rank.peers[other])?.status {
                return Err(error);
            }
        }
        let length = one_sided::region_length(rank.peers.len());
        let wanted = args.mix.contains(&Traffic::OneSided);
        wanted
            .then(|| rank.node.allocate_region(length, Access::ALL))
            .transpose()
    };
    let region = prepare(rank).map_err(Failure::from);
    let Some(region) = rank.agree(region)? else {
        return Ok((None, Vec::new()));
    };
    let keys = rank.job.all_gather(&region.key().to_bytes())?;
    let keys: Result<_, _> = keys.iter().map(|key| RegionKey::from_bytes(key)).collect();
    Ok((Some(region), keys.map_err(btl::Error::from)?))
}

/// One rank's state.
struct Stress<'a> {
    args: &'a cli::Stress,
    id: usize,
    partners: Vec<Partner>,
    /// From a peer's index to its position in `partners`.
    positions: Vec<usize>,
    shared: Shared,
    region: Option<Region>,
    start: Instant,
    /// When to stop starting traffic, from `start`.
    stop: Duration,
}

/// The state that all of a rank's partners share.
struct Shared {
    random: fastrand::Rng,
    tally: Tally,
    /// The bytes of long messages that have not completed.
    bytes_in_flight: usize,
    /// The most messages to one peer that it has not acknowledged.
    window: u64,
    scratch: Vec<u8>,
    /// The first broken promise: an error that must not occur between living ranks.
    failure: Option<Failure>,
}

impl<'a> Stress<'a> {
    fn new(
        rank: &Rank<'_>,
        args: &'a cli::Stress,
        region: Option<Region>,
        keys: Vec<RegionKey>,
    ) -> Self {
        let (id, size) = (rank.id(), rank.peers.len());
        let partner = |other| Partner::new(id, other, rank.peers[other], keys.get(other).copied());
        let mut stress = Self {
            args,
            id,
            partners: rank.others().map(partner).collect(),
            positions: Vec::new(),
            shared: Shared {
                random: fastrand::Rng::with_seed(args.seed ^ ((id as u64) << 40)),
                tally: Tally::default(),
                bytes_in_flight: 0,
                window: (8192 / size as u64).clamp(64, 2048),
                scratch: vec![0; traffic::LONGEST_COPIED],
                failure: None,
            },
            region,
            start: Instant::now(),
            stop: args.seconds,
        };
        (0..size - 1).for_each(|position| stress.index(position));
        stress
    }

    fn index(&mut self, position: usize) {
        let index = self.partners[position].peer.index();
        self.positions
            .resize(self.positions.len().max(index + 1), 0);
        self.positions[index] = position;
    }

    fn run(&mut self, rank: &mut Rank<'_>) -> Result<()> {
        let progress = Progress::new(rank.report, "stress".into(), self.args.seconds);
        let (mut shown, mut announced) = (Duration::ZERO, false);
        self.poll_once(rank, true)?;
        while let Some(now) = Some(self.start.elapsed()).filter(|now| *now < self.stop) {
            self.poll_once(rank, true)?;
            if now > shown + IDLE_WAIT {
                shown = now;
                progress.show(now);
                if !announced && self.partners.iter().all(|partner| partner.received > 0) {
                    announced = true;
                    tracing::info!(rank = self.id, "has heard from every other rank");
                }
            }
        }
        drop(progress);
        self.wind_down(rank, Partner::is_finished)?;

        let tally = &mut self.shared.tally;
        tally.microseconds = self.start.elapsed().as_micros() as u64;
        tally.lost = self.partners.iter().map(Partner::missing).sum();
        tally.transports = rank.transports(self.partners.iter().map(|partner| partner.rank));
        if let Some(region) = self.region.as_ref().filter(|_| tally.losses.is_empty()) {
            let added: u64 = self
                .partners
                .iter()
                .filter_map(|partner| Some(partner.their_end?.additions))
                .sum();
            tally.corrupt += u64::from(region.load(one_sided::COUNTER)? != added);
        }
        let encoded = tally.encode();
        self.partners
            .iter_mut()
            .for_each(|partner| partner.owed_tally = Some(encoded.clone()));
        self.wind_down(rank, Partner::has_swapped_tallies)
    }

    /// A rank that is paused is not lost, so this has no deadline.
    fn wind_down(&mut self, rank: &mut Rank<'_>, is_over: fn(&Partner) -> bool) -> Result<()> {
        let mut warn_at = Some(Instant::now() + WIND_DOWN);
        loop {
            let awaited = self
                .partners
                .iter()
                .filter(|partner| !partner.is_lost() && !is_over(partner));
            let awaited: Vec<_> = awaited.map(|partner| partner.rank).collect();
            if awaited.is_empty() {
                return Ok(());
            }
            if warn_at.take_if(|at| *at < Instant::now()).is_some() {
                tell(format_args!(
                    "btl-harness: rank {} still waits for {}",
                    self.id,
                    text::ranks(awaited)
                ));
            }
            self.poll_once(rank, false)?;
        }
    }

    /// Sends to each partner once, then handles the events.
    fn poll_once(&mut self, rank: &mut Rank<'_>, sending: bool) -> Result<()> {
        let mut busy = false;
        for position in 0..self.partners.len() {
            let partner = &mut self.partners[position];
            if partner.is_due_for_adding() {
                partner.add_again(rank)?;
                self.index(position);
            }
            let (partner, node) = (&mut self.partners[position], &mut rank.node);
            let acted =
                partner
                    .send_control(node, &mut self.shared, sending)
                    .and_then(|sent| {
                        Ok(sent
                            | (sending && partner.burst(node, &mut self.shared, &self.args.mix)?))
                    });
            match acted {
                Ok(acted) => busy |= acted,
                Err(error) => self.shared.note_error(error),
            }
        }
        let timeout = if busy { Duration::ZERO } else { IDLE_WAIT };
        rank.node.wait(timeout, |event| self.handle(event))?;
        self.shared.failure.take().map_or(Ok(()), Err)
    }

    /// Whether this is the first of the ranks that are left.
    fn is_reporter(&self) -> bool {
        self.partners[..self.id].iter().all(Partner::is_lost)
    }

    fn lose(&mut self, position: usize, cause: String) {
        let partner = &mut self.partners[position];
        if partner.is_lost() || partner.their_tally.is_some() {
            // A rank that has sent its tally may exit, so this is no loss.
            partner.owed_tally = None;
            return;
        }
        partner.lose();
        let after = self.start.elapsed();
        self.stop = self.stop.min(after + self.args.after_loss);
        let loss = Loss {
            rank: partner.rank,
            seen_by: self.id,
            after,
            cause,
        };
        if self.is_reporter() {
            tell(format_args!("btl-harness: {loss}; the others go on"));
        }
        self.shared.tally.losses.push(loss);
    }

    fn conclude(mut self, mut rank: Rank<'_>, setup: &Setup) -> Result<()> {
        let is_reporter = self.is_reporter();
        let theirs = self
            .partners
            .iter_mut()
            .filter_map(|partner| partner.their_tally.take());
        let mut verdict = Verdict::new(self.shared.tally, theirs, rank.peers.len());
        verdict.print(setup.report.only_if(is_reporter), self.args)?;
        if verdict.lost_a_rank() {
            drop(rank);
            return Err(Failure::Stress(verdict.to_string()));
        }
        rank.barrier()?;
        let outcome = if verdict.is_clean() {
            Ok(())
        } else {
            Err(Failure::Stress(verdict.to_string()))
        };
        rank.agree(outcome)?;
        rank.finish()
    }
}

impl Shared {
    /// A peer's end is dealt with when its event comes.
    #[cold]
    fn note_error(&mut self, error: btl::Error) {
        use btl::Error::{PeerLeft, PeerLost, Unreachable, WouldBlock};
        if !matches!(
            error,
            WouldBlock { .. } | PeerLost { .. } | PeerLeft { .. } | Unreachable { .. }
        ) {
            self.failure.get_or_insert(error.into());
        }
    }
}
