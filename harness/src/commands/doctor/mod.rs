//! Says what is wrong with this host, or with a job, and what to do about it.

mod host;
mod largest;
mod pairs;
mod trials;

use std::collections::BTreeMap;
use std::time::Duration;

use btl::bootstrap::{BootstrapError, Job, Launcher};
use btl::help::printable;
use btl::transport::{Finding, Severity};
use serde_json::{Value, json};

use crate::cli::Doctor;
use crate::failure::{Failure, Result};
use crate::launch::{self, Shape};
use crate::rank;
use crate::report::{Report, Row};
use crate::setup::Setup;
use crate::text;

const PROBLEM: &str = "problem";
const WARNING: &str = "warning";

pub(super) fn run(setup: &Setup, &Doctor { ranks, timeout }: &Doctor) -> Result<()> {
    if ranks.count.is_none() && Launcher::detect().is_none() {
        // Whatever would keep a program from running alone is worth knowing too.
        let alone = btl::bootstrap::from_params(setup.params()).err();
        return examine(&mut Job::alone(), setup, timeout, alone);
    }
    launch::on_each_rank(setup, Shape::new(ranks, 1), |job| {
        examine(job, setup, timeout, None)
    })
}

fn examine(
    job: &mut Job,
    setup: &Setup,
    timeout: Duration,
    launch: Option<BootstrapError>,
) -> Result<()> {
    let report = setup.report.only_if(job.rank() == 0);
    let checks = host::check(setup)?.into_iter().chain(launch.map(|error| {
        let remedy = "start-up fails until this is mended, and no pairs can be tried";
        (
            "host",
            Finding::problem("launcher", error.to_string(), remedy),
        )
    }));
    let checks = checks.map(|(area, finding)| encode(area, &finding));
    let checks = fold(rank::gather(job, &Value::from_iter(checks))?);
    checks
        .iter()
        .try_for_each(|(check, ranks)| show(report, check, ranks, job.size()))?;

    let count = |severity| {
        checks
            .iter()
            .filter(|(check, _)| check["severity"] == severity)
            .count()
    };
    let (mut problems, mut warnings) = (count(PROBLEM), count(WARNING));
    if job.size() > 1 {
        let summary = pairs::check(job, setup, timeout)?;
        problems += summary.problems;
        for (check, ranks) in by_topic(&summary.warnings) {
            warnings += 1;
            show(report, &check, &ranks, job.size())?;
        }
    }
    report.text(format_args!(
        "\nProblems: {problems}. Warnings: {warnings}."
    ))?;
    job.barrier()?;
    if problems == 0 {
        Ok(())
    } else {
        Err(Failure::Shown)
    }
}

fn encode(area: &str, finding: &Finding) -> Value {
    let severity = match finding.severity {
        Severity::Fine => "ok",
        Severity::Problem => PROBLEM,
        _ => WARNING,
    };
    let Finding {
        subject,
        detail,
        remedy,
        ..
    } = finding;
    json!({ "area": area, "severity": severity, "subject": subject, "detail": detail, "remedy": remedy })
}

/// One finding for each topic among the ranks' help messages, with the ranks that showed it.
fn by_topic(shown: &[Value]) -> Vec<(Value, Vec<usize>)> {
    let mut topics = BTreeMap::<_, (Value, Vec<usize>)>::new();
    for (rank, messages) in shown.iter().enumerate() {
        for message in messages.as_array().into_iter().flatten() {
            let (topic, text) = (message[0].as_str(), message[1].as_str().unwrap_or_default());
            // The first line only repeats the topic.
            let words = text.lines().skip(1).flat_map(str::split_whitespace);
            let first = || {
                let detail = Vec::from_iter(words).join(" ");
                let check = json!({ "area": "pairs", "severity": WARNING, "subject": topic, "detail": detail });
                (check, Vec::new())
            };
            topics.entry(topic).or_insert_with(first).1.push(rank);
        }
    }
    let mut topics = Vec::from_iter(topics.into_values());
    topics.iter_mut().for_each(|(_, ranks)| ranks.dedup());
    topics
}

/// Each distinct item of the ranks' lists, with the ranks that have it.
fn fold(lists: Vec<Value>) -> Vec<(Value, Vec<usize>)> {
    let mut folded: Vec<(Value, Vec<usize>)> = Vec::new();
    for (rank, list) in lists.iter().enumerate() {
        for item in list.as_array().into_iter().flatten() {
            match folded.iter_mut().find(|(seen, _)| seen == item) {
                Some((_, ranks)) => ranks.push(rank),
                None => folded.push((item.clone(), vec![rank])),
            }
        }
    }
    folded
}

fn show(report: Report, check: &Value, ranks: &[usize], size: usize) -> Result<()> {
    let fields = ["severity", "area", "subject", "detail", "remedy"];
    let [severity, area, subject, detail, remedy] = fields.map(|name| field(check, name));
    let whose = match ranks.len() < size {
        true => format!(" ({})", text::ranks(ranks.iter().copied())),
        false => String::new(),
    };
    report.text(format_args!(
        "{severity:<8}{area:<9}{subject}: {detail}{whose}"
    ))?;
    if !remedy.is_empty() {
        report.text(format_args!("{:17}fix: {remedy}", ""))?;
    }
    let row = fields.iter().fold(Row::new("doctor"), |row, name| {
        row.with(name, check[name].clone())
    });
    report.json(row.with("ranks", ranks))
}

fn field(object: &Value, name: &str) -> String {
    printable(object[name].as_str().unwrap_or_default())
}
