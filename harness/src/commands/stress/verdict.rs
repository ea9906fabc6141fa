//! What each rank counted, and what that adds up to.

use std::fmt;
use std::time::Duration;

use btl::help::printable;
use serde_json::{Value, json};

use crate::cli;
use crate::failure::Result;
use crate::report::{Report, Row};
use crate::text;

#[derive(Debug, Default)]
pub(super) struct Tally {
    pub(super) messages: u64,
    pub(super) lost: u64,
    /// Messages, and results of one-sided operations.
    pub(super) corrupt: u64,
    pub(super) reordered: u64,
    pub(super) bytes: u64,
    pub(super) one_sided: u64,
    pub(super) deletions: u64,
    pub(super) messages_after_loss: u64,
    /// Until the last message had arrived.
    pub(super) microseconds: u64,
    pub(super) transports: String,
    pub(super) losses: Vec<Loss>,
}

#[derive(Debug)]
pub(super) struct Loss {
    pub(super) rank: usize,
    pub(super) seen_by: usize,
    /// From the start of the traffic.
    pub(super) after: Duration,
    pub(super) cause: String,
}

impl Tally {
    fn counts(&mut self) -> [(&'static str, &mut u64); 8] {
        [
            ("messages", &mut self.messages),
            ("lost", &mut self.lost),
            ("corrupt", &mut self.corrupt),
            ("reordered", &mut self.reordered),
            ("bytes", &mut self.bytes),
            ("one_sided", &mut self.one_sided),
            ("deletions", &mut self.deletions),
            ("messages_after_loss", &mut self.messages_after_loss),
        ]
    }

    pub(super) fn encode(&mut self) -> Vec<u8> {
        let losses: Vec<_> = self.losses.iter().map(Loss::to_json).collect();
        let mut all =
            json!({ "microseconds": self.microseconds, "btl": self.transports, "losses": losses });
        self.counts()
            .into_iter()
            .for_each(|(name, count)| all[name] = json!(*count));
        all.to_string().into()
    }

    /// A tally that cannot be read is itself a corrupt message.
    pub(super) fn decode(bytes: &[u8]) -> Self {
        let read = || {
            let all: Value = serde_json::from_slice(bytes).ok()?;
            let mut tally = Self {
                microseconds: all["microseconds"].as_u64()?,
                transports: printable(all["btl"].as_str()?),
                losses: all["losses"]
                    .as_array()?
                    .iter()
                    .map(Loss::from_json)
                    .collect::<Option<_>>()?,
                ..Self::default()
            };
            for (name, count) in tally.counts() {
                *count = all[name].as_u64()?;
            }
            Some(tally)
        };
        read().unwrap_or(Self {
            corrupt: 1,
            ..Self::default()
        })
    }

    fn add(&mut self, mut other: Self) {
        for ((_, sum), (_, count)) in self.counts().into_iter().zip(other.counts()) {
            *sum = sum.saturating_add(*count);
        }
        self.microseconds = self.microseconds.max(other.microseconds);
        let mut names: Vec<_> = self
            .transports
            .split('+')
            .chain(other.transports.split('+'))
            .collect();
        names.sort_unstable();
        names.dedup();
        names.retain(|name| !name.is_empty());
        self.transports = names.join("+");
        self.losses.extend(other.losses);
    }
}

impl Loss {
    fn to_json(&self) -> Value {
        let seconds = self.after.as_secs_f64();
        json!({ "rank": self.rank, "seen_by": self.seen_by, "seconds": seconds, "cause": self.cause })
    }

    fn from_json(loss: &Value) -> Option<Self> {
        Some(Self {
            rank: loss["rank"].as_u64()? as usize,
            seen_by: loss["seen_by"].as_u64()? as usize,
            after: Duration::try_from_secs_f64(loss["seconds"].as_f64()?).ok()?,
            cause: printable(loss["cause"].as_str()?),
        })
    }
}

impl fmt::Display for Loss {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Self {
            rank, after, cause, ..
        } = self;
        write!(
            f,
            "rank {rank} was lost {:.2} s into the run ({cause})",
            after.as_secs_f64()
        )
    }
}

/// The tallies of all the ranks that are left. `Display` says what was wrong.
#[derive(Debug)]
pub(super) struct Verdict {
    total: Tally,
    ranks: usize,
}

impl Verdict {
    pub(super) fn new(mut total: Tally, others: impl Iterator<Item = Tally>, ranks: usize) -> Self {
        others.for_each(|tally| total.add(tally));
        total.losses.sort_by_key(|loss| loss.after);
        Self { total, ranks }
    }

    pub(super) fn lost_a_rank(&self) -> bool {
        !self.total.losses.is_empty()
    }

    pub(super) fn is_clean(&self) -> bool {
        let Tally {
            lost,
            corrupt,
            reordered,
            ..
        } = self.total;
        [lost, corrupt, reordered] == [0; 3] && !self.lost_a_rank()
    }

    pub(super) fn print(&mut self, report: Report, args: &cli::Stress) -> Result<()> {
        let total = &mut self.total;
        let rate = total.messages as f64 / total.microseconds.max(1) as f64;
        let seconds = total.microseconds as f64 / 1e6;
        let (ranks, transports) = (self.ranks, total.transports.clone());
        report.text(format_args!(
            "Stress of {ranks} ranks over {transports}, {seconds:.2} s, seed {}",
            args.seed
        ))?;
        let lost_a_rank = !total.losses.is_empty();
        let mut row = Row::new("stress").with("btl", transports);
        for (name, count) in total.counts() {
            if lost_a_rank || name != "messages_after_loss" {
                report.cells(&[20, 14], &[&name.replace('_', " "), count])?;
            }
            row = row.with(name, *count);
        }
        report.cells(&[20, 14], &[&"million messages/s", &text::figure(rate)])?;
        let losses: Vec<_> = total.losses.iter().map(Loss::to_json).collect();
        let row = row
            .with("rate", rate)
            .with("seconds", seconds)
            .with("ranks", ranks);
        report.json(row.with("seed", args.seed).with("losses", losses))
    }
}

impl fmt::Display for Verdict {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let Tally {
            lost,
            corrupt,
            reordered,
            losses,
            messages_after_loss,
            ..
        } = &self.total;
        if let Some(first) = losses.first() {
            write!(f, "{first}")?;
            let later: Vec<_> = losses
                .iter()
                .map(|loss| loss.rank)
                .filter(|&rank| rank != first.rank)
                .collect();
            if !later.is_empty() {
                write!(f, ", then {}", text::ranks(later))?;
            }
            write!(
                f,
                "; the others checked {messages_after_loss} more messages; "
            )?;
        }
        write!(f, "{lost} lost, {corrupt} corrupt, {reordered} reordered")
    }
}
