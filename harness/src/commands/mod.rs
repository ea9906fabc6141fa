//! The commands.

mod bench;
mod doctor;
mod info;
mod plan;
mod scale;
mod stress;

use std::io::{self, Write};

use clap::CommandFactory;

use crate::cli::{Cli, Command, Options, Run};
use crate::failure::{Failure, Result};
use crate::launch;
use crate::setup::Setup;

pub(crate) fn run(command: Command, options: Options) -> Result<()> {
    if let Command::Completions { shell } = command {
        return completions(shell);
    }
    let setup = &Setup::new(&options)?;
    match &command {
        Command::Pingpong(args) => bench::pingpong(setup, args),
        Command::Stream(args) => bench::stream(setup, args),
        Command::Serve(args) => bench::serve(setup, args),
        Command::Gather(args) => bench::gather(setup, args),
        Command::AllToAll(args) => bench::all_to_all(setup, args),
        Command::Stress(args) => stress::run(setup, args),
        Command::Scale(args) => launch::once(setup, || scale::run(setup, args)),
        Command::Plan(args) => launch::once(setup, || plan::run(setup, args)),
        Command::Info => launch::once(setup, || info::run(setup)),
        Command::Doctor(args) => doctor::run(setup, args),
        Command::Run(args) => run_program(setup, args),
        Command::Completions { shell } => completions(*shell),
    }
}

/// The program gets `--btl`, `--param` and `--config` through its environment.
fn run_program(setup: &Setup, args: &Run) -> Result<()> {
    launch::run(args, |command| {
        let overrides = setup
            .overrides()
            .map(|entry| (entry.variable(), entry.value()));
        command.args(&args.program[1..]).envs(overrides);
    })
}

fn completions(shell: clap_complete::Shell) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "btl-harness", &mut script);
    io::stdout()
        .write_all(&script)
        .map_err(Failure::io("write to standard output"))
}
