//! Says what is wrong with this host, or with a job, and what to do about it.

mod host;
mod pairs;

use btl::bootstrap::{Job, Launcher};
use btl::help::printable;
use btl::transport::{Finding, Severity};
use serde_json::{Value, json};

use crate::cli::Ranks;
use crate::failure::{Failure, Result};
use crate::launch::{self, Shape};
use crate::rank::{self, Rank};
use crate::report::{Report, Row};
use crate::setup::Setup;
use crate::text;

const PROBLEM: &str = "problem";
const WARNING: &str = "warning";

pub(super) fn run(setup: &Setup, ranks: Ranks) -> Result<()> {
    if ranks.count.is_none() && Launcher::detect().is_none() {
        return examine(&mut Job::alone(), setup);
    }
    launch::on_each_rank(setup, Shape::new(ranks, 1), |job| examine(job, setup))
}

fn examine(job: &mut Job, setup: &Setup) -> Result<()> {
    let report = setup.report.only_if(job.rank() == 0);
    let checks = host::check(setup)?.into_iter();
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
    let (mut problems, warnings) = (count(PROBLEM), count(WARNING));
    if job.size() > 1 {
        problems += pairs::check(Rank::join(job, setup)?)?;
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
