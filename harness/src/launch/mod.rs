//! Gives a command its ranks: those of a launcher's job, new processes, or threads.

mod binding;
mod process_group;
mod supervise;

use std::env;
use std::io::{self, IsTerminal};
use std::process::{Command, Stdio};
use std::thread;
use std::time::Duration;

use btl::bootstrap::{self, Job, LocalJob};
use btl::transport::connect::Exhausted;
use rustix::process::Pid;

use self::binding::Binding;
use self::process_group::ProcessGroup;
use self::supervise::{Interrupts, supervise};
use crate::cli::{Bind, Ranks, Run};
use crate::failure::{Failure, Result};
use crate::setup::Setup;

/// The job that a command wants.
#[derive(Clone, Copy)]
pub(crate) struct Shape {
    /// The number of ranks, if the user gave one.
    pub(crate) asked: Option<usize>,
    /// The fewest that the command makes sense with.
    pub(crate) least: usize,
    /// Ranks from this one up only sleep, and need no core.
    pub(crate) busy: usize,
    pub(crate) bind: Bind,
    /// How long the others may go on after one has failed.
    pub(crate) grace: Duration,
}

impl Shape {
    pub(crate) fn new(ranks: Ranks, least: usize) -> Self {
        Self {
            asked: ranks.count,
            least,
            busy: usize::MAX,
            bind: ranks.bind,
            grace: Duration::from_millis(500),
        }
    }

    fn size(self) -> usize {
        self.asked.unwrap_or(2)
    }

    fn binding(self) -> Binding {
        Binding::new(self.bind, self.busy.min(self.size()))
    }

    fn check(self, size: usize) -> Result<()> {
        let problem = match self.asked {
            Some(asked) if asked != size => {
                format!("the command line asks for {asked} ranks, but the launcher started {size}")
            }
            _ if size < self.least => {
                format!(
                    "this command needs at least {} ranks, not {size}",
                    self.least
                )
            }
            _ => return Ok(()),
        };
        Err(Failure::Usage(problem))
    }
}

/// Has `body` run once on each rank. A launcher's binding is left as it is.
pub(crate) fn on_each_rank(
    setup: &Setup,
    shape: Shape,
    body: impl Fn(&mut Job) -> Result<()> + Sync,
) -> Result<()> {
    let job = bootstrap::from_params(setup.params())?;
    if job.launcher().is_some() {
        return as_rank(job, &|job| shape.check(job.size()).and_then(|()| body(job)));
    }
    shape.check(shape.size())?;
    if setup.stays_in_process() {
        return threads(shape, &body);
    }
    let program = env::current_exe().map_err(Failure::io("find this program"))?;
    processes(shape, None, |_| {
        let mut command = Command::new(&program);
        command.args(env::args_os().skip(1)).stdin(Stdio::null());
        command
    })
}

/// Has `body` run once, also if a launcher started many of this process.
pub(crate) fn once(setup: &Setup, body: impl FnOnce() -> Result<()>) -> Result<()> {
    let mut job = bootstrap::from_params(setup.params())?;
    let outcome = if job.rank() == 0 { body() } else { Ok(()) };
    job.barrier()?;
    outcome
}

/// Starts any program as the ranks of a job. Rank 0 gets standard input, unless that is a terminal.
pub(crate) fn run(args: &Run, prepare: impl Fn(&mut Command)) -> Result<()> {
    let process_group = ProcessGroup::start().map_err(cannot_start("start /bin/sh"))?;
    let mut interrupts = Interrupts::catch(&process_group).map_err(Failure::io("catch signals"))?;
    let mut shape = Shape::new(args.ranks, 1);
    if args.keep_going {
        shape.grace = Duration::MAX;
    }
    processes(shape, Some(&mut interrupts), |rank| {
        let mut command = Command::new(&args.program[0]);
        // Reading the terminal would stop a process outside its foreground group.
        if rank > 0 || io::stdin().is_terminal() {
            command.stdin(Stdio::null());
        }
        prepare(&mut command);
        process_group.adopt(&mut command);
        command
    })
}

/// The failure to start a process or thread, with the limit that was reached, if any.
fn cannot_start(action: &'static str) -> impl FnOnce(io::Error) -> Failure {
    move |error| Failure::io(action)(Exhausted::of(&error).map_or(error, io::Error::other))
}

fn as_rank(mut job: Job, body: &impl Fn(&mut Job) -> Result<()>) -> Result<()> {
    let rank = job.rank();
    body(&mut job).map_err(|failure| {
        job.abandon();
        failure.at_rank(rank)
    })
}

fn processes(
    shape: Shape,
    interrupts: Option<&mut Interrupts<'_>>,
    command: impl Fn(usize) -> Command,
) -> Result<()> {
    let mut job = LocalJob::new(shape.size())?;
    let mut binding = shape.binding();
    let mut pids = Vec::new();
    for rank in 0..shape.size() {
        let command = command(rank);
        let program = command.get_program().to_owned();
        let started = binding.start(rank, || {
            job.spawn(rank, command).map(|child| Pid::from_child(child))
        });
        pids.push(started.map_err(|cause| Failure::Start {
            program,
            cause: cause.into(),
        })?);
    }
    supervise(job, &pids, shape.grace, interrupts)
}

/// Runs the ranks as threads of this process.
fn threads(shape: Shape, body: &(impl Fn(&mut Job) -> Result<()> + Sync)) -> Result<()> {
    let mut binding = shape.binding();
    let outcomes = thread::scope(|scope| {
        let start = |job: Job| {
            let thread = thread::Builder::new().name(format!("rank {}", job.rank()));
            binding.start(job.rank(), || {
                thread.spawn_scoped(scope, || as_rank(job, body))
            })
        };
        let ranks: io::Result<Vec<_>> = Job::in_process(shape.size())?
            .into_iter()
            .map(start)
            .collect();
        let ranks = ranks.map_err(cannot_start("start a thread for each rank"))?;
        let outcome = |rank: thread::ScopedJoinHandle<'_, _>| {
            rank.join()
                .unwrap_or_else(|panic| std::panic::resume_unwind(panic))
        };
        Ok::<Vec<Result<()>>, Failure>(ranks.into_iter().map(outcome).collect())
    })?;
    // Any of them may be the cause of the others.
    let mut failures: Vec<_> = outcomes.into_iter().filter_map(Result::err).collect();
    let last = failures.pop();
    failures.iter().for_each(Failure::show);
    last.map_or(Ok(()), Err)
}
