//! Collectives among the threads of one process.

use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};

use super::environment::{RANK, SIZE};
use super::job::{Backend, Gathered, check_place};
use super::{BootstrapError, Job, Launcher, Result};

impl Job {
    /// The `size` ranks of a job within this process, in rank order; give each to a thread.
    ///
    /// ```
    /// std::thread::scope(|scope| {
    ///     for mut job in btl::bootstrap::Job::in_process(2).unwrap() {
    ///         scope.spawn(move || assert_eq!(job.all_gather(b"hi").unwrap(), [b"hi", b"hi"]));
    ///     }
    /// });
    /// ```
    pub fn in_process(size: usize) -> Result<Vec<Self>> {
        check_place((RANK, 0), (SIZE, size))?;
        let shared = Arc::new(Shared {
            table: Mutex::new(Table {
                contributions: vec![None; size],
                ..Table::default()
            }),
            changed: Condvar::new(),
        });
        let member = |rank| Member {
            shared: Arc::clone(&shared),
            rank,
            entered: 0,
        };
        let job = |rank| Self::new(Launcher::InProcess, rank, size, member(rank));
        Ok((0..size).map(job).collect())
    }
}

struct Shared {
    table: Mutex<Table>,
    changed: Condvar,
}

#[derive(Default)]
struct Table {
    contributions: Vec<Option<Vec<u8>>>,
    finished: u64,
    /// Stays until every rank has entered the next collective, and so has read it.
    result: Gathered,
    gone: Vec<usize>,
}

struct Member {
    shared: Arc<Shared>,
    rank: usize,
    entered: u64,
}

impl Backend for Member {
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()> {
        self.entered += 1;
        let table = &mut *self.shared.table.lock();
        table.contributions[self.rank] = Some(contribution.unwrap_or_default().to_vec());
        if table.contributions.iter().all(Option::is_some) {
            table.result = table
                .contributions
                .iter_mut()
                .filter_map(Option::take)
                .collect();
            table.finished += 1;
            self.shared.changed.notify_all();
        }
        Ok(())
    }

    fn poll(&mut self, max_wait: Duration) -> Result<Option<Gathered>> {
        let absentee = |table: &Table| {
            let mut gone = table.gone.iter().copied();
            gone.find(|&rank| table.contributions[rank].is_none())
        };
        let waiting =
            |table: &mut Table| table.finished < self.entered && absentee(table).is_none();
        let mut table = self.shared.table.lock();
        self.shared
            .changed
            .wait_while_for(&mut table, waiting, max_wait);
        if table.finished == self.entered {
            return Ok(Some(table.result.clone()));
        }
        absentee(&table).map_or(Ok(None), |rank| Err(BootstrapError::RankLost { rank }))
    }
}

impl Drop for Member {
    fn drop(&mut self) {
        self.shared.table.lock().gone.push(self.rank);
        self.shared.changed.notify_all();
    }
}
