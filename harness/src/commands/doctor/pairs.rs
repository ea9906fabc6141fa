//! Connects every pair of ranks, and shows which transport each got and why not a better one.

use btl::{Route, Status};
use serde_json::{Map, Value, json};

use super::field;
use crate::failure::Result;
use crate::rank::{self, Rank};
use crate::report::{Report, Row};
use crate::text;

/// Returns how many pairs could not connect.
pub(super) fn check(mut rank: Rank<'_>) -> Result<usize> {
    let others: Vec<_> = rank.others().collect();
    rank.try_connect(&others)?;
    // Each pair is described by its lower rank.
    let higher = &rank.peers[rank.id() + 1..];
    let routes: btl::Result<Value> = higher
        .iter()
        .map(|&peer| rank.node.route(peer).map(encode))
        .collect();
    let host = rank.node.route(rank.peers[rank.id()])?.host;
    let all = rank::gather(rank.job, &json!({ "host": host, "routes": routes? }))?;

    let (report, mut failed) = (rank.report, 0);
    report.text("\nPairs")?;
    for (from, said) in all.iter().enumerate() {
        let routes = said["routes"].as_array().into_iter().flatten();
        let routes: Vec<_> = (from + 1..).zip(routes).collect();
        for alike in routes.chunk_by(|a, b| a.1 == b.1) {
            let to = text::ranks(alike.iter().map(|(to, _)| *to));
            show(
                report,
                &format!("rank {from} on {} and {to}", field(said, "host")),
                alike[0].1,
            )?;
        }
        for (to, route) in routes {
            failed += usize::from(!route["error"].is_null());
            let row = Row::new("pair").with("from", from).with("to", to);
            let fields = ["btl", "host", "passed_over", "error"].iter();
            report.json(fields.fold(row, |row, name| row.with(name, route[name].clone())))?;
        }
    }
    rank.finish()?;
    Ok(failed)
}

fn encode(route: Route) -> Value {
    let reasons = route.passed_over.iter();
    let reasons: Map<_, _> = reasons
        .map(|(name, cause)| (name.into(), cause.to_string().into()))
        .collect();
    let (transport, error) = match route.status {
        Status::Ended(error) => (None, Some(error.to_string())),
        _ => (route.transport, None),
    };
    json!({ "btl": transport, "host": route.host, "passed_over": reasons, "error": error })
}

fn show(report: Report, pair: &str, route: &Value) -> Result<()> {
    let host = field(route, "host");
    if !route["error"].is_null() {
        return report.text(format_args!(
            "  {pair} on {host}: PROBLEM: {}",
            field(route, "error")
        ));
    }
    report.text(format_args!("  {pair} on {host}: {}", field(route, "btl")))?;
    let reasons = &route["passed_over"];
    let mut names = reasons.as_object().into_iter().flat_map(Map::keys);
    names.try_for_each(|name| {
        report.text(format_args!(
            "      not {}: {}",
            btl::help::printable(name),
            field(reasons, name)
        ))
    })
}
