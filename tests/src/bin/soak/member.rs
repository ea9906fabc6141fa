//! The supervisor's hold on one worker, be it a process or a thread.

use std::io::{BufRead, BufReader};
use std::net::Shutdown;
use std::os::fd::OwnedFd;
use std::os::unix::net::UnixStream;
use std::process::{Child, Command};
use std::sync::mpsc::Sender;
use std::thread;

use rustix::process::{Pid, Signal, kill_process};

use crate::control::{Order, Report, Slot, tell};
use crate::network::Network;
use crate::{Result, Transport, worker};

/// A worker's report, or `None` once it has ended.
pub(crate) type News = (Slot, Option<Report>);

pub(crate) struct Member {
    socket: UnixStream,
    process: Option<Child>,
}

impl Member {
    pub(crate) fn start(
        transport: Transport,
        slot: Slot,
        network: Option<&Network>,
        news: Sender<News>,
    ) -> Result<Self> {
        let (socket, theirs) = UnixStream::pair()?;
        let reports = BufReader::new(socket.try_clone()?);
        thread::spawn(move || {
            let lines = reports.lines().map_while(|line| line.ok());
            let reports = lines.map_while(|line| serde_json::from_str(&line).ok());
            (reports.map(Some).chain([None])).try_for_each(|report| news.send((slot, report)).ok())
        });
        let mut process = None;
        if transport == Transport::Loopback {
            thread::spawn(move || worker::run(transport, &theirs));
        } else {
            let mut command = network.map_or_else(|| Command::new("env"), |it| it.on_host(slot));
            command.arg(std::env::current_exe()?);
            command.args(["--worker", "--btl", transport.name()]);
            process = Some(command.stdin(OwnedFd::from(theirs)).spawn()?);
        }
        Ok(Self { socket, process })
    }

    pub(crate) fn order(&self, order: &Order) -> Result<()> {
        Ok(tell(&self.socket, order)?)
    }

    pub(crate) fn pause(&self) -> Result<()> {
        self.signal_or(Signal::STOP, &Order::Pause)
    }

    pub(crate) fn resume(&self) -> Result<()> {
        self.signal_or(Signal::CONT, &Order::Resume)
    }

    pub(crate) fn kill(&self) -> Result<()> {
        self.signal_or(Signal::KILL, &Order::Die)
    }

    fn signal_or(&self, signal: Signal, order: &Order) -> Result<()> {
        match &self.process {
            Some(process) => Ok(kill_process(Pid::from_child(process), signal)?),
            None => self.order(order),
        }
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        let _ = self.socket.shutdown(Shutdown::Both);
        if let Some(process) = &mut self.process {
            let _ = process.kill();
            let _ = process.wait();
        }
    }
}
