//! What a number of openib peers will cost one node.

use btl::help::printable;
use btl::transport::Severity;
use btl_openib::Driver;
use serde_json::{Value, json};

use crate::cli::{Plan, Profile};
use crate::failure::Result;
use crate::report::Row;
use crate::setup::Setup;
use crate::text;

const COLUMNS: &[usize] = &[28, 14];

pub(super) fn run(setup: &Setup, args: &Plan) -> Result<()> {
    let (report, params, peers) = (setup.report, setup.params(), args.peers as u64);
    let plan = match args.profile {
        None => btl_openib::plan(params, peers),
        Some(Profile::Mlx5) => btl_openib::plan_for(params, peers, Driver::Mlx5),
        Some(Profile::Irdma) => btl_openib::plan_for(params, peers, Driver::Irdma),
        Some(Profile::BnxtRe) => btl_openib::plan_for(params, peers, Driver::BnxtRe),
    };
    let queues = printable(setup.value("openib.receive_queues"));
    report.text(format_args!(
        "{} connected openib peers, with receive_queues {queues}",
        args.peers
    ))?;
    report.cells(COLUMNS, &[&"HP completion queue, asked", &plan.hp_asked])?;
    report.cells(COLUMNS, &[&"LP completion queue, asked", &plan.lp_asked])?;
    report.cells(COLUMNS, &[&"pairs of completion queues", &plan.cq_pairs])?;
    report.cells(COLUMNS, &[&"queue pairs", &plan.queue_pairs])?;
    for (name, bytes) in [
        ("pinned memory", plan.pinned_bytes),
        ("  of that, the staging pool", plan.pool_bytes),
        ("  for one more peer", plan.pinned_per_peer),
    ] {
        report.cells(COLUMNS, &[&name, &text::rough_size(bytes)])?;
    }
    if plan.driver == Driver::Other {
        report.text(
            "The driver's queues are not counted. Soft-RoCE pins none; for others, see --profile.",
        )?;
    }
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
        .with("cq_pairs", plan.cq_pairs)
        .with("pinned_bytes", plan.pinned_bytes)
        .with("pool_bytes", plan.pool_bytes)
        .with("pinned_per_peer", plan.pinned_per_peer);
    report.json(row.with("findings", Value::from_iter(findings)))
}
