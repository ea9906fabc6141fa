//! Holds a rank's help messages until the next collective, so that repeats can be folded into one.

use std::sync::Arc;

use btl::help::Help;
use parking_lot::Mutex;
use serde_json::{Value, json};

use crate::failure::tell;
use crate::text;

/// How many different messages of one topic are shown when the ranks meet.
const SHOWN_PER_TOPIC: usize = 4;

pub(super) struct Warnings {
    /// Topics and whole messages.
    held: Arc<Mutex<Vec<(&'static str, String)>>>,
    show_all: bool,
}

impl Warnings {
    pub(super) fn new(show_all: bool) -> Self {
        Self {
            held: Arc::default(),
            show_all,
        }
    }

    pub(super) fn help(&self) -> Help {
        let held = Arc::clone(&self.held);
        Help::callback(move |message| {
            tracing::warn!(topic = message.topic(), "a help message follows");
            match message.topic() {
                // Shown at once, since the next collective cannot start until that peer answers.
                "peer does not answer" => tell(message),
                topic => held.lock().push((topic, message.to_string())),
            }
        })
    }

    pub(super) fn pending(&self) -> Value {
        json!(*self.held.lock())
    }

    /// Takes what was [`pending`](Self::pending) on each rank, now that rank 0 has it.
    pub(super) fn settle<'a>(&self, ranks: impl Iterator<Item = &'a Value>, show: bool) {
        self.held.lock().clear();
        if show {
            let limit = if self.show_all {
                usize::MAX
            } else {
                SHOWN_PER_TOPIC
            };
            fold(ranks, limit).iter().for_each(tell);
        }
    }
}

/// A rank that fails reaches no further collective, so it prints its own messages.
impl Drop for Warnings {
    fn drop(&mut self) {
        self.held
            .lock()
            .iter()
            .for_each(|(_, message)| tell(message));
    }
}

struct Distinct<'a> {
    topic: &'a str,
    message: &'a str,
    ranks: Vec<usize>,
}

fn fold<'a>(ranks: impl Iterator<Item = &'a Value>, limit: usize) -> Vec<String> {
    let mut distinct: Vec<Distinct<'_>> = Vec::new();
    for (rank, held) in ranks.enumerate() {
        let pairs = held.as_array().into_iter().flatten();
        for (topic, message) in pairs.filter_map(|pair| pair[0].as_str().zip(pair[1].as_str())) {
            match distinct.iter_mut().find(|seen| seen.message == message) {
                Some(seen) => seen.ranks.push(rank),
                None => distinct.push(Distinct {
                    topic,
                    message,
                    ranks: vec![rank],
                }),
            }
        }
    }
    distinct.sort_by_key(|seen| seen.topic);

    let mut lines = Vec::new();
    for topic in distinct.chunk_by(|a, b| a.topic == b.topic) {
        let (shown, rest) = topic.split_at(topic.len().min(limit));
        lines.extend(shown.iter().map(|seen| {
            let ranks = text::ranks(seen.ranks.iter().copied());
            format!("{}\n  (from {ranks})", text::foreign(seen.message))
        }));
        if !rest.is_empty() {
            let ranks = text::ranks(rest.iter().flat_map(|seen| seen.ranks.iter().copied()));
            lines.push(format!(
                "  ({} more with other values from {ranks}; -v shows them)",
                rest.len()
            ));
        }
    }
    lines
}

#[test]
fn repeats_fold_and_variants_are_counted() {
    let ranks = [
        json!([["full", "full: hp"], ["full", "full: lp"]]),
        json!([["full", "full: hp"], ["slow", "slow\u{1b}"]]),
        json!([["full", "full: other"]]),
    ];
    let expected = [
        "full: hp\n  (from ranks 0-1)",
        "full: lp\n  (from rank 0)",
        "  (1 more with other values from rank 2; -v shows them)",
        "slow\\u{1b}\n  (from rank 1)",
    ];
    assert_eq!(fold(ranks.iter(), 2), expected);
}
