//! Chooses a core for each rank, within the binding that this process inherited.

use hwloc2::{CpuBindFlags, CpuSet, ObjectType, Topology};

use crate::cli::Bind;

const THIS_THREAD: CpuBindFlags = CpuBindFlags::CPUBIND_THREAD;

/// Where the ranks go. Threads and processes inherit the binding of the thread that starts them.
pub(super) struct Binding(Option<Placement>);

struct Placement {
    topology: Topology,
    inherited: CpuSet,
    places: Vec<Vec<u32>>,
}

impl Binding {
    /// Places ranks `0..busy`. The rest sleep, and may do so anywhere.
    pub(super) fn new(bind: Bind, busy: usize) -> Self {
        Self((bind == Bind::Core).then(|| Placement::new(busy)).flatten())
    }

    /// Calls `start` while this thread is bound to the place of `rank`.
    pub(super) fn start<T>(&mut self, rank: usize, start: impl FnOnce() -> T) -> T {
        let Some(placement) = self
            .0
            .as_mut()
            .filter(|placement| rank < placement.places.len())
        else {
            return start();
        };
        placement.bind(placement.places[rank].iter().copied().collect());
        let started = start();
        placement.bind(placement.inherited.clone());
        started
    }
}

impl Placement {
    fn new(busy: usize) -> Option<Self> {
        let topology = Topology::new()?;
        let inherited = topology.get_cpubind(THIS_THREAD)?;
        let cores = topology.objects_with_type(&ObjectType::Core).ok()?;
        let usable = |cpus: CpuSet| {
            cpus.into_iter()
                .filter(|&cpu| inherited.is_set(cpu))
                .collect()
        };
        let cores = cores
            .iter()
            .filter_map(|core| Some(usable(core.cpuset()?.clone())));
        let places = choose(cores.collect(), busy);
        tracing::info!(?places, "processors of each rank (none: not bound)");
        Some(Self {
            topology,
            inherited,
            places,
        })
    }

    fn bind(&mut self, cpus: CpuSet) {
        if let Err(error) = self.topology.set_cpubind(cpus, THIS_THREAD) {
            tracing::warn!(?error, "could not bind a rank");
        }
    }
}

/// A core each if there are enough, else a hardware thread each. Beyond that nobody is bound,
/// since only the scheduler knows who has work.
fn choose(mut cores: Vec<Vec<u32>>, ranks: usize) -> Vec<Vec<u32>> {
    cores.retain(|threads| !threads.is_empty());
    if cores.len() < ranks {
        let deepest = cores.iter().map(Vec::len).max().unwrap_or(0);
        let nth_threads = |nth: usize| {
            cores
                .iter()
                .filter_map(move |core| Some(vec![*core.get(nth)?]))
        };
        cores = (0..deepest).flat_map(nth_threads).collect();
    }
    cores.truncate(if cores.len() < ranks { 0 } else { ranks });
    cores
}

#[test]
fn cores_come_before_threads_and_a_crowd_is_not_bound() {
    let cores = || vec![vec![0, 4], vec![], vec![2, 6]];
    assert_eq!(choose(cores(), 2), [[0, 4], [2, 6]]);
    assert_eq!(choose(cores(), 3), [[0], [2], [4]]);
    assert!(choose(cores(), 5).is_empty());
}
