//! Where messages go, and which of them are held back as repeats.

use std::collections::{BTreeMap, HashSet};
use std::fmt;
use std::hash::{BuildHasher, RandomState};
use std::io::Write;
use std::sync::{Arc, LazyLock};

use parking_lot::Mutex;

use crate::{Catalog, HELP, Message};

/// How many different messages of one topic are shown. It bounds both memory and noise when a
/// value, such as a stranger's port number, differs every time.
const SHOWN_PER_TOPIC: usize = 100;

/// Shows each distinct [`Message`] once and counts the repeats.
///
/// Clones share one sink and one memory of what was shown. After 100 different messages of one
/// topic, it says so and only counts the rest.
#[derive(Clone)]
pub struct Help(Arc<Inner>);

struct Inner {
    sink: Box<dyn Fn(&Message) + Send + Sync>,
    hasher: RandomState,
    /// By catalog and topic.
    tallies: Mutex<BTreeMap<(&'static str, &'static str), Tally>>,
}

#[derive(Default)]
struct Tally {
    shown: HashSet<u64>,
    total: u64,
    unreported: u64,
    muted: bool,
}

enum Verdict {
    Show,
    Count,
    Mute,
}

impl Tally {
    fn record(&mut self, fingerprint: u64) -> Verdict {
        self.total += 1;
        let is_new = !self.shown.contains(&fingerprint);
        if is_new && self.shown.len() < SHOWN_PER_TOPIC {
            self.shown.insert(fingerprint);
            return Verdict::Show;
        }
        self.unreported += 1;
        if is_new && !self.muted {
            self.muted = true;
            return Verdict::Mute;
        }
        Verdict::Count
    }
}

impl Help {
    /// Hands messages to `sink`, on the thread that shows them and with no lock held.
    pub fn callback(sink: impl Fn(&Message) + Send + Sync + 'static) -> Self {
        Self(Arc::new(Inner {
            sink: Box::new(sink),
            hasher: RandomState::new(),
            tallies: Mutex::default(),
        }))
    }

    /// Emits messages as `tracing` warnings with the target `btl::help`.
    pub fn tracing() -> Self {
        Self::callback(|message| {
            tracing::warn!(
                target: "btl::help",
                catalog = message.catalog(),
                topic = message.topic(),
                "{}",
                message.text(),
            );
        })
    }

    /// Shows `message` unless it is a repeat. [`show!`](crate::show) renders and shows in one step.
    pub fn show(&self, message: &Message) {
        let (catalog, topic) = (message.catalog(), message.topic());
        let fingerprint = self.0.hasher.hash_one(message);
        let verdict = self
            .0
            .tallies
            .lock()
            .entry((catalog, topic))
            .or_default()
            .record(fingerprint);
        match verdict {
            Verdict::Show => (self.0.sink)(message),
            Verdict::Count => {}
            Verdict::Mute => (self.0.sink)(&crate::message!(
                HELP,
                "too many messages",
                catalog,
                topic,
                limit = SHOWN_PER_TOPIC,
            )),
        }
    }

    /// How often a topic has come up, whether or not it was shown.
    pub fn count(&self, catalog: &Catalog, topic: &str) -> u64 {
        let tallies = self.0.tallies.lock();
        let found = tallies
            .iter()
            .find(|(key, _)| **key == (catalog.name(), topic));
        found.map_or(0, |(_, tally)| tally.total)
    }

    /// Tells the sink, for each topic, how many messages were held back since the last call.
    pub fn report_repeats(&self) {
        let repeats: Vec<_> = (self.0.tallies.lock().iter_mut())
            .map(|(key, tally)| (*key, std::mem::take(&mut tally.unreported)))
            .filter(|(_, count)| *count > 0)
            .collect();
        for ((catalog, topic), count) in repeats {
            (self.0.sink)(&crate::message!(HELP, "repeats", catalog, topic, count));
        }
    }
}

/// Standard error, shared by the whole process so that several nodes do not repeat each other.
impl Default for Help {
    fn default() -> Self {
        static STANDARD_ERROR: LazyLock<Help> = LazyLock::new(|| {
            Help::callback(|message| {
                // One write keeps ranks from interleaving; `eprintln!` would panic on a closed pipe.
                let _ = std::io::stderr().write_all(format!("{message}\n").as_bytes());
            })
        });
        STANDARD_ERROR.clone()
    }
}

impl fmt::Debug for Help {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Help").finish_non_exhaustive()
    }
}
