//! Checked all-to-all traffic.
//!
//! Once it has begun, the ranks agree on everything through their own messages, because the job's
//! collectives end with the first rank that dies.

mod events;
mod link;
mod one_sided;
mod traffic;
mod verdict;
mod wire;

use std::time::{Duration, Instant};

use btl::{Access, Region, RegionKey};

use self::link::Link;
pub(crate) use self::verdict::Verdict;
use self::verdict::{Loss, Tally};
use crate::cli::{self, Traffic};
use crate::failure::{Failure, Result, tell};
use crate::launch::{self, Shape};
use crate::rank::Rank;
use crate::report::Progress;
use crate::setup::Setup;
use crate::text;

/// How long to sleep when there is nothing to do but watch the clock.
const NAP: Duration = Duration::from_millis(20);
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
    links: Vec<Link>,
    /// From a peer's index to its place in `links`.
    places: Vec<usize>,
    shared: Shared,
    region: Option<Region>,
    start: Instant,
    /// When to stop starting traffic, from `start`.
    stop: Duration,
}

/// What all of a rank's links draw on.
struct Shared {
    random: fastrand::Rng,
    tally: Tally,
    /// The bytes of long messages that have not completed.
    bytes_in_flight: usize,
    /// The most messages to one peer that it has not acknowledged.
    window: u64,
    scratch: Vec<u8>,
    /// Something that the layer promises never happens between living ranks.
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
        let link = |other| Link::new(id, other, rank.peers[other], keys.get(other).copied());
        let mut stress = Self {
            args,
            id,
            links: rank.others().map(link).collect(),
            places: Vec::new(),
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
        (0..size - 1).for_each(|place| stress.index(place));
        stress
    }

    fn index(&mut self, place: usize) {
        let index = self.links[place].peer.index();
        self.places.resize(self.places.len().max(index + 1), 0);
        self.places[index] = place;
    }

    fn run(&mut self, rank: &mut Rank<'_>) -> Result<()> {
        let progress = Progress::new(rank.report, "stress".into(), self.args.seconds);
        let (mut shown, mut announced) = (Duration::ZERO, false);
        self.turn(rank, true)?;
        while let Some(now) = Some(self.start.elapsed()).filter(|now| *now < self.stop) {
            self.turn(rank, true)?;
            if now > shown + NAP {
                shown = now;
                progress.show(now);
                if !announced && self.links.iter().all(|link| link.received > 0) {
                    announced = true;
                    tracing::info!(rank = self.id, "has heard from every other rank");
                }
            }
        }
        drop(progress);
        self.wind_down(rank, Link::is_finished)?;

        let tally = &mut self.shared.tally;
        tally.microseconds = self.start.elapsed().as_micros() as u64;
        tally.lost = self.links.iter().map(Link::missing).sum();
        tally.transports = rank.transports(self.links.iter().map(|link| link.rank));
        if let Some(region) = self.region.as_ref().filter(|_| tally.losses.is_empty()) {
            let added: u64 = self
                .links
                .iter()
                .filter_map(|link| Some(link.their_end?.additions))
                .sum();
            tally.corrupt += u64::from(region.load(one_sided::COUNTER)? != added);
        }
        let encoded = tally.encode();
        self.links
            .iter_mut()
            .for_each(|link| link.owed_tally = Some(encoded.clone()));
        self.wind_down(rank, Link::has_swapped_tallies)
    }

    /// A rank that is paused is not lost, so this has no deadline.
    fn wind_down(&mut self, rank: &mut Rank<'_>, is_over: fn(&Link) -> bool) -> Result<()> {
        let mut complain = Some(Instant::now() + WIND_DOWN);
        loop {
            let awaited = self
                .links
                .iter()
                .filter(|link| !link.is_lost() && !is_over(link));
            let awaited: Vec<_> = awaited.map(|link| link.rank).collect();
            if awaited.is_empty() {
                return Ok(());
            }
            if complain.take_if(|at| *at < Instant::now()).is_some() {
                tell(format_args!(
                    "btl-harness: rank {} still waits for {}",
                    self.id,
                    text::ranks(awaited)
                ));
            }
            self.turn(rank, false)?;
        }
    }

    /// Gives every link a go, then handles what has happened.
    fn turn(&mut self, rank: &mut Rank<'_>, sending: bool) -> Result<()> {
        let mut busy = false;
        for place in 0..self.links.len() {
            let link = &mut self.links[place];
            if link.is_due_for_adding() {
                link.add_again(rank)?;
                self.index(place);
            }
            let (link, node) = (&mut self.links[place], &mut rank.node);
            let acted = link
                .keep_house(node, &mut self.shared, sending)
                .and_then(|kept| {
                    Ok(kept | (sending && link.burst(node, &mut self.shared, &self.args.mix)?))
                });
            match acted {
                Ok(acted) => busy |= acted,
                Err(error) => self.shared.note_error(error),
            }
        }
        let patience = if busy { Duration::ZERO } else { NAP };
        rank.node.wait(patience, |event| self.handle(event))?;
        self.shared.failure.take().map_or(Ok(()), Err)
    }

    /// Whether this is the first of the ranks that are left.
    fn speaks(&self) -> bool {
        self.links[..self.id].iter().all(Link::is_lost)
    }

    fn lose(&mut self, place: usize, cause: String) {
        let link = &mut self.links[place];
        if link.is_lost() || link.their_tally.is_some() {
            // One that has said all it had to say is free to go.
            link.owed_tally = None;
            return;
        }
        link.lose();
        let after = self.start.elapsed();
        self.stop = self.stop.min(after + self.args.after_loss);
        let loss = Loss {
            rank: link.rank,
            seen_by: self.id,
            after,
            cause,
        };
        if self.speaks() {
            tell(format_args!("btl-harness: {loss}; the others go on"));
        }
        self.shared.tally.losses.push(loss);
    }

    fn conclude(mut self, mut rank: Rank<'_>, setup: &Setup) -> Result<()> {
        let speaks = self.speaks();
        let theirs = self
            .links
            .iter_mut()
            .filter_map(|link| link.their_tally.take());
        let mut verdict = Verdict::new(self.shared.tally, theirs, rank.peers.len());
        verdict.print(setup.report.only_if(speaks), self.args)?;
        if verdict.lost_a_rank() {
            drop(rank);
            return Err(Box::new(verdict).into());
        }
        rank.barrier()?;
        let outcome = if verdict.is_clean() {
            Ok(())
        } else {
            Err(Box::new(verdict).into())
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
