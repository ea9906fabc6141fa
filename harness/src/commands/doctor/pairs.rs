//! Tries every pair of ranks, and shows its transport, its rails and what failed.

use std::time::Duration;

use btl::bootstrap::Job;
use btl::{RailState, Route, Status};
use serde_json::{Map, Value, json};

use super::trials::{self, Fault, Outcome, Step};
use super::{field, largest};
use crate::failure::Result;
use crate::rank::{self, Rank};
use crate::report::{Report, Row};
use crate::setup::Setup;
use crate::text;

const SHORT: usize = 8;
const LONG: usize = 1 << 20;
/// The fewest bytes that IP, a transport and its frame add to a message.
const HEADERS: usize = 60;
/// No link's MTU is larger.
const LARGEST_MTU: usize = 64 << 10;

pub(super) struct Summary {
    /// The pairs that failed, or that have a dead rail.
    pub(super) problems: usize,
    /// The topics and texts of the help messages that each rank showed meanwhile.
    pub(super) warnings: Vec<Value>,
}

pub(super) fn check(job: &mut Job, setup: &Setup, timeout: Duration) -> Result<Summary> {
    let mut rank = Rank::join(job, setup)?;
    let (id, report) = (rank.id(), rank.report);
    // Each pair is tried and described by its lower rank.
    let steps = [Step::Echo(SHORT), Step::Echo(LONG), Step::Put];
    let plans = (id + 1..rank.peers.len()).map(|other| (other, steps.to_vec()));
    let outcomes = trials::run(&mut rank, plans.collect(), timeout)?;
    let routes = rank.peers.iter().map(|&peer| rank.node.route(peer));
    let routes = routes.collect::<btl::Result<Vec<_>>>()?;
    let warnings = rank.take_warnings();
    // A goodbye could get stuck too.
    rank.job.barrier()?;
    rank.abandon();

    let called_back = call_lower_ranks(job, setup, timeout)?;
    let suspects = outcomes
        .iter()
        .filter(|(_, outcome)| loses_long_messages(outcome));
    let suspects = Vec::from_iter(suspects.map(|(&other, _)| other));
    let largest = largest::find(job, setup, &suspects, (SHORT, LONG))?;
    let pairs = outcomes
        .iter()
        .map(|(other, outcome)| describe(&routes[*other], outcome, largest.get(other).copied()));
    // The lower rank may know nothing of a rail that never connected.
    let rails_to_lower = routes[..id].iter().map(|route| match route.rails.len() {
        ..=1 => Value::Null,
        _ => rails(route),
    });
    let said = json!({
        "host": routes[id].host,
        "pairs": Value::from_iter(pairs),
        "rails": Value::from_iter(rails_to_lower),
        "called_back": called_back,
        "warnings": warnings,
    });
    let all = rank::gather(job, &said)?;
    Ok(Summary {
        problems: show_all(report, &all)?,
        warnings: all.iter().map(|said| said["warnings"].clone()).collect(),
    })
}

/// Either rank of a pair may be the first to send, and a firewall or NAT may let only one call.
/// Gives, for each lower rank, why this one could not.
fn call_lower_ranks(job: &mut Job, setup: &Setup, timeout: Duration) -> Result<Value> {
    let mut rank = Rank::join(job, setup)?;
    let plans = (0..rank.id()).map(|other| (other, vec![Step::Echo(SHORT)]));
    let outcomes = trials::run(&mut rank, plans.collect(), timeout)?;
    rank.abandon();
    let failure = |outcome: Outcome| outcome.failure.map(|(_, fault)| fault.to_string());
    Ok(outcomes.into_values().map(failure).collect())
}

/// Says so if only one rank of a pair can call the other.
fn note_direction(pair: &mut Value, (lower, higher): (usize, usize), call_back: &Value) {
    let one_way = |from, to, why: &Value| {
        let why = why.as_str().unwrap_or_default();
        format!("rank {from} cannot call rank {to}, though the other way works: {why}").into()
    };
    if pair["btl"].is_null() && call_back.is_null() {
        pair["error"] = one_way(lower, higher, &pair["error"]);
    } else if pair["error"].is_null() && !call_back.is_null() {
        pair["error"] = one_way(higher, lower, call_back);
    }
}

fn loses_long_messages(outcome: &Outcome) -> bool {
    let is_lost = |fault: &Fault| !matches!(fault, Fault::Wrong(_));
    matches!(&outcome.failure, Some((Step::Echo(LONG), fault)) if is_lost(fault))
}

fn describe(route: &Route, outcome: &Outcome, largest: Option<usize>) -> Value {
    let reasons = route.passed_over.iter();
    let reasons: Map<_, _> = reasons
        .map(|(name, cause)| (name.into(), cause.to_string().into()))
        .collect();
    let largest = largest.filter(|&largest| largest < LONG);
    let error = outcome.failure.as_ref().map(|(step, fault)| match largest {
        Some(largest @ ..LARGEST_MTU) => format!(
            "short messages pass and long ones do not; the largest that passes has {largest} \
             bytes. The likely cause is the MTU: a switch or tunnel between the hosts carries \
             smaller packets than their interfaces send. Raise it there, or lower it on both \
             hosts with `ip link set INTERFACE mtu {}`",
            largest + HEADERS
        ),
        Some(largest) => format!("{step} failed, and one of {largest} bytes passes: {fault}"),
        None if outcome.passed.is_none() && !matches!(fault, Fault::Silence(_)) => {
            fault.to_string()
        }
        None => format!("{step} failed: {fault}"),
    });
    let never_connected =
        outcome.passed.is_none() && !matches!(route.status, Status::Connected { .. });
    let mut rails = rails(route);
    if let Some(first) = rails
        .get_mut(0)
        .filter(|_| largest.is_some_and(|it| it < LARGEST_MTU))
    {
        first["error"] = "messages take this rail, and long ones do not pass".into();
    }
    json!({
        "btl": route.transport.filter(|_| !never_connected),
        "host": route.host,
        "passed_over": reasons,
        "error": error,
        "largest": largest,
        "rails": rails,
    })
}

fn rails(route: &Route) -> Value {
    Value::from_iter(route.rails.iter().map(|rail| {
        let error = match &rail.state {
            RailState::Working => None,
            RailState::Failed(cause) => Some(cause.to_string()),
            _ => Some("its test has not ended".into()),
        };
        json!({ "name": rail.name, "error": error })
    }))
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

/// Returns how many pairs have a problem.
fn show_all(report: Report, all: &[Value]) -> Result<usize> {
    let mut problems = 0;
    report.text("\nPairs")?;
    for (from, said) in all.iter().enumerate() {
        let mut pairs: Vec<_> = (from + 1..all.len())
            .zip(list(&said["pairs"]).to_vec())
            .collect();
        for (to, pair) in &mut pairs {
            note_direction(pair, (from, *to), &all[*to]["called_back"][from]);
            let theirs = &all[*to]["rails"][from];
            if list(theirs).len() > list(&pair["rails"]).len() {
                pair["rails"] = theirs.clone();
            }
        }
        for alike in pairs.chunk_by(|a, b| a.1 == b.1) {
            let to = text::ranks(alike.iter().map(|(to, _)| *to));
            let title = format!("rank {from} on {} and {to}", field(said, "host"));
            show(report, &title, &alike[0].1)?;
        }
        for (to, pair) in pairs {
            let mut parts = list(&pair["rails"]).iter().chain([&pair]);
            problems += usize::from(parts.any(|part| !part["error"].is_null()));
            let row = Row::new("pair").with("from", from).with("to", to);
            let fields = ["btl", "host", "passed_over", "error", "largest", "rails"].iter();
            report.json(fields.fold(row, |row, name| row.with(name, pair[name].clone())))?;
        }
    }
    Ok(problems)
}

fn show(report: Report, title: &str, pair: &Value) -> Result<()> {
    let [host, transport, error] = ["host", "btl", "error"].map(|name| field(pair, name));
    match (transport.is_empty(), error.is_empty()) {
        (true, _) => return report.text(format_args!("  {title} on {host}: PROBLEM: {error}")),
        (_, true) => report.text(format_args!("  {title} on {host}: {transport}"))?,
        _ => report.text(format_args!(
            "  {title} on {host}: {transport}: PROBLEM: {error}"
        ))?,
    }
    let rails = list(&pair["rails"]);
    for rail in rails.iter().filter(|_| rails.len() > 1) {
        let state = match field(rail, "error") {
            error if error.is_empty() => "ok".into(),
            error => format!("PROBLEM: {error}"),
        };
        report.text(format_args!("      rail {}: {state}", field(rail, "name")))?;
    }
    let reasons = &pair["passed_over"];
    let mut names = reasons.as_object().into_iter().flat_map(Map::keys);
    names.try_for_each(|name| {
        report.text(format_args!(
            "      not {}: {}",
            btl::help::printable(name),
            field(reasons, name)
        ))
    })
}
