//! What a number of openib peers will cost one node.

use btl::help::printable;
use btl::transport::Severity;
use serde_json::{Value, json};

use crate::cli::Plan;
use crate::failure::Result;
use crate::report::Row;
use crate::setup::Setup;
use crate::text;

const COLUMNS: &[usize] = &[28, 14];

pub(super) fn run(setup: &Setup, args: &Plan) -> Result<()> {
    let (report, plan) = (
        setup.report,
        btl_openib::plan(setup.params(), args.peers as u64),
    );
    let queues = printable(setup.value("openib.receive_queues"));
    report.text(format_args!(
        "{} connected openib peers, with receive_queues {queues}",
        args.peers
    ))?;
    report.cells(COLUMNS, &[&"HP completion queue, asked", &plan.hp_asked])?;
    report.cells(COLUMNS, &[&"LP completion queue, asked", &plan.lp_asked])?;
    report.cells(COLUMNS, &[&"queue pairs", &plan.queue_pairs])?;
    report.cells(
        COLUMNS,
        &[&"pinned memory", &text::rough_size(plan.pinned_bytes)],
    )?;
    for finding in &plan.findings {
        report.text(format_args!(
            "{}: {}",
            printable(&finding.subject),
            printable(&finding.detail)
        ))?;
        if let Some(remedy) = &finding.remedy {
            report.text(format_args!("  fix: {}", printable(remedy)))?;
        }
    }
    let findings = plan.findings.iter().map(|finding| {
        let ok = finding.severity == Severity::Fine;
        json!({ "ok": ok, "subject": finding.subject, "detail": finding.detail, "remedy": finding.remedy })
    });
    let row = Row::new("plan")
        .with("peers", args.peers)
        .with("hp", json!({ "asked": plan.hp_asked }))
        .with("lp", json!({ "asked": plan.lp_asked }))
        .with("queue_pairs", plan.queue_pairs)
        .with("pinned_bytes", plan.pinned_bytes);
    report.json(row.with("findings", Value::from_iter(findings)))
}
