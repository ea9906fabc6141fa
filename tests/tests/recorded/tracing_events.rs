//! The page that lists every tracing event.

use std::collections::BTreeSet;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};

const PAGE: &str = "\
# Tracing events

<!-- Generated from the source by tests/tests/recorded. -->

btl logs through the `tracing` crate, and only a subscriber shows these; `btl-harness -v` has one.
An event's target is its module. None comes from the path of a message, and none holds a secret.
The [help topics](help-topics.md) become events only with `Help::tracing()`.

| Level | Crate | Message | Fields |
|---|---|---|---|
";

const LEVELS: [&str; 5] = ["error", "warn", "info", "debug", "trace"];
const CRATES: [&str; 5] = ["btl", "btl-loopback", "btl-openib", "btl-sm", "btl-tcp"];

/// The level's place in [`LEVELS`], and the other cells.
type Row = (usize, String);

fn events_in(source: TokenStream, package: &str, rows: &mut BTreeSet<Row>) {
    let tokens: Vec<_> = source.into_iter().collect();
    for (at, token) in tokens.iter().enumerate() {
        let TokenTree::Group(group) = token else {
            continue;
        };
        let path: String = tokens[at.saturating_sub(5)..at]
            .iter()
            .map(ToString::to_string)
            .collect();
        let Some(level) = LEVELS
            .iter()
            .position(|it| path == format!("tracing::{it}!"))
        else {
            events_in(group.stream(), package, rows);
            continue;
        };
        let arguments: Vec<_> = group
            .stream()
            .into_iter()
            .map(|it| it.to_string())
            .collect();
        let (mut message, mut fields) = (String::new(), Vec::new());
        for argument in arguments.split(|token| token == ",") {
            let name = argument.iter().take_while(|token| *token != "=");
            let name: String = name.map(|token| token.trim_matches(['%', '?'])).collect();
            match name.starts_with('"') {
                true => message = name.trim_matches('"').to_owned(),
                false => fields.extend((!name.is_empty()).then(|| format!("`{name}`"))),
            }
        }
        assert!(!message.is_empty(), "an event of {package} has no message");
        rows.insert((
            level,
            format!("{package} | {message} | {}", fields.join(", ")),
        ));
    }
}

fn events_under(path: &Path, package: &str, rows: &mut BTreeSet<Row>) {
    if let Ok(entries) = std::fs::read_dir(path) {
        entries.for_each(|entry| events_under(&entry.unwrap().path(), package, rows));
    } else if path.extension().is_some_and(|it| it == "rs") {
        let source = std::fs::read_to_string(path).unwrap();
        events_in(source.parse().unwrap(), package, rows);
    }
}

#[test]
fn tracing_events() {
    let mut rows = BTreeSet::new();
    for package in CRATES {
        events_under(&crate::root().join(package).join("src"), package, &mut rows);
    }
    let lines = rows
        .iter()
        .map(|(level, cells)| format!("| {} | {cells} |\n", LEVELS[*level]));
    crate::check(
        "docs/tracing.md",
        &(PAGE.to_owned() + &lines.collect::<String>()),
    );
}
