//! Benchmarks, diagnosis and a local launcher for btl, on its public API alone.

mod cli;
mod commands;
mod echo;
mod failure;
mod job_failure;
mod launch;
mod pattern;
mod rank;
mod report;
mod setup;
mod text;

use std::io;
use std::process::ExitCode;

use clap::Parser;
use tracing::Level;

use crate::cli::Cli;

fn main() -> ExitCode {
    let Cli { command, options } = Cli::parse();
    let level = match options.verbose {
        0 => Level::ERROR,
        1 => Level::INFO,
        2 => Level::DEBUG,
        _ => Level::TRACE,
    };
    // A log line that cannot be written must not end in a panic about it.
    let logs = tracing_subscriber::fmt().log_internal_errors(false);
    let logs = logs.with_ansi(io::IsTerminal::is_terminal(&io::stderr()));
    logs.with_max_level(level).with_writer(io::stderr).init();

    match commands::run(command, options) {
        Ok(()) => ExitCode::SUCCESS,
        Err(failure) => {
            failure.show();
            failure.exit_code().into()
        }
    }
}
