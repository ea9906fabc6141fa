//! What this host offers, and the value of every parameter.

use btl::TransportReport;
use btl::help::printable;
use btl::params::Params;
use serde_json::Value;

use crate::failure::Result;
use crate::report::{Report, Row};
use crate::setup::Setup;

pub(super) fn run(setup: &Setup) -> Result<()> {
    // The parameters may be the very reason why nothing opens, so they are shown in any case.
    let node = setup.builder().open();
    if let Ok(node) = &node {
        setup.report.text("Transports, best first")?;
        node.transports()
            .iter()
            .try_for_each(|transport| show_transport(setup.report, transport))?;
        setup.report.text("")?;
    }
    show_params(setup.report, setup.params(), setup.verbose)?;
    Ok(node?.close()?)
}

fn show_transport(report: Report, transport: &TransportReport) -> Result<()> {
    let reason = transport.closed.as_ref().map(printable);
    let state = reason
        .as_ref()
        .map_or("open".into(), |reason| format!("not open: {reason}"));
    report.text(format_args!("  {:<10}{state}", transport.name))?;
    for (subject, fact) in &transport.facts {
        report.text(format_args!(
            "{:12}{}: {}",
            "",
            printable(subject),
            printable(fact)
        ))?;
    }
    let facts = transport
        .facts
        .iter()
        .map(|(subject, fact)| [subject.as_str(), fact]);
    let row = Row::new("transport")
        .with("btl", transport.name)
        .with("open", reason.is_none());
    report.json(
        row.with("reason", reason)
            .with("facts", Value::from_iter(facts)),
    )
}

fn show_params(report: Report, params: &Params, explain: bool) -> Result<()> {
    report.text(if explain {
        "Parameters"
    } else {
        "Parameters (-v explains them)"
    })?;
    let width = params
        .iter()
        .map(|entry| entry.name().len())
        .max()
        .unwrap_or(0);
    for entry in params.iter() {
        let (name, origin) = (entry.name(), entry.origin().to_string());
        let value = if entry.value().is_empty() {
            r#""""#.into()
        } else {
            printable(entry.value())
        };
        report.text(format_args!(
            "  {name:width$} = {value:<12} ({})",
            printable(&origin)
        ))?;
        if explain {
            let range = entry
                .range()
                .map_or(String::new(), |range| format!(", {range}"));
            report.text(format_args!(
                "      {} [{}{range}]",
                entry.help(),
                entry.kind()
            ))?;
        }
        let row = Row::new("param")
            .with("name", name)
            .with("value", entry.value());
        let row = row.with("origin", origin).with("default", entry.default());
        let row = row
            .with("type", entry.kind().to_string())
            .with("range", entry.range());
        report.json(
            row.with("variable", entry.variable())
                .with("help", entry.help()),
        )?;
    }
    for (name, origin) in params.ignored() {
        report.text(format_args!(
            "  {} is no parameter of this program ({})",
            printable(name),
            printable(origin)
        ))?;
        report.json(
            Row::new("ignored")
                .with("name", name)
                .with("origin", origin.to_string()),
        )?;
    }
    Ok(())
}
