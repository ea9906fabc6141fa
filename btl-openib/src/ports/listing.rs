//! Lists in messages.

use std::fmt::Display;

/// How many items [`brief`] shows.
const SHOWN: usize = 4;

pub(super) fn listing(items: impl Iterator<Item = String>) -> String {
    items
        .reduce(|list, item| format!("{list}; {item}"))
        .unwrap_or_else(|| "none".to_owned())
}

/// The first few of a list of alternatives.
pub(super) fn brief(items: impl ExactSizeIterator<Item: Display>) -> String {
    let hidden = items.len().saturating_sub(SHOWN);
    let mut shown: Vec<_> = items.take(SHOWN).map(|item| item.to_string()).collect();
    shown.extend((hidden > 0).then(|| format!("{hidden} more")));
    shown.join(" or ")
}
