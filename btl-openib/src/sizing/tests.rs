use std::sync::Arc;

use btl_help_text::Message;
use libc::EIO;
use parking_lot::Mutex;
use proptest::prelude::*;

use super::Queue::{Hp, Lp};
use super::*;
use crate::verbs::Call;
use crate::verbs::sim::{Fabric, Profile, Sim};

const EXAMPLE: &str = "P,128,256,192,128:S,2048,256,128,32:S,12288,256,128,32:S,65536,256,128,32";

fn layout(queues: &str) -> Layout {
    Layout::new(queues.parse().unwrap(), 12 << 10, 1000)
}

fn limited(max_cqe: u32) -> Profile {
    let mut profile = Profile::infiniband();
    profile.limits.max_cqe = max_cqe;
    profile
}

struct Bench {
    sim: Sim,
    queues: CompletionQueues<Sim>,
    help: Help,
    shown: Arc<Mutex<Vec<Message>>>,
}

impl Bench {
    fn new(profile: Profile) -> Self {
        Self::with(profile, layout(EXAMPLE))
    }

    fn with(profile: Profile, layout: Layout) -> Self {
        let max_cqe = profile.limits.max_cqe;
        let sim = Fabric::new(1).host(profile);
        let channel = sim.create_channel(&sim.open("sim0").unwrap()).unwrap();
        let queues = CompletionQueues::new(sim.clone(), channel, "sim0", max_cqe, layout);
        let shown = Arc::new(Mutex::new(Vec::new()));
        let sink = shown.clone();
        let help = Help::callback(move |message| sink.lock().push(message.clone()));
        Self {
            sim,
            queues,
            help,
            shown,
        }
    }

    fn add(&mut self, count: usize) -> Result<(), Error> {
        self.queues.add_peers(count, &self.help)
    }

    /// Asked and granted, for HP and then LP.
    fn sizes(&self) -> [(u64, u32); 2] {
        Queue::BOTH
            .map(|queue| self.queues.size(queue))
            .map(|size| (size.asked, size.granted))
    }

    fn warnings(&self) -> u64 {
        self.help.count(&HELP, "CQ resized lower")
    }

    fn connect(&mut self, count: usize) -> Vec<Share> {
        (0..count)
            .map(|_| self.queues.take_share().unwrap())
            .collect()
    }

    fn poll(&mut self) {
        for queue in Queue::BOTH {
            self.queues
                .poll(queue, &mut [Completion::default()])
                .unwrap();
        }
    }

    /// The completions there would be if every window were full and then flushed.
    fn worst_case(&self, shares: &[Share]) -> PerQueue<u64> {
        let mut total = PerQueue::default();
        let borrowers = shares.iter().filter(|share| share.sends() == 0);
        total[Lp] += u64::from(FEWEST_SENDS) * borrowers.count() as u64;
        let layout = self.queues.layout();
        for (index, class) in layout.classes().iter().enumerate() {
            let windows: Vec<_> = match class.is_shared() {
                true => vec![self.queues.shared_window(index)],
                false => shares
                    .iter()
                    .map(|share| self.queues.window(share, index))
                    .collect(),
            };
            for window in windows {
                assert!(
                    window.low < window.buffers
                        && window.credit_batch <= window.buffers
                        && window.sends > 0
                );
                assert!(class.is_shared() || (window.credit_batch > 0 && window.reserve > 0));
                total[layout.receive_queue(index)] += u64::from(window.buffers + window.reserve);
                total[Lp] += u64::from(window.sends);
            }
        }
        total
    }
}

#[test]
fn sizes_asked_follow_the_classes() {
    let asked = |queues, peers| layout(queues).asked(peers).0;
    assert_eq!(asked(EXAMPLE, 64), [17152, 16992]);
    assert_eq!(asked(EXAMPLE, 2), [1032, 1000]);
    assert_eq!(asked(EXAMPLE, 1), [1000, 1000]);
    // The first class is HP whatever its size; later ones only up to the eager limit.
    assert_eq!(asked("P,64k,256", 10), [2600, 2600]);
    assert_eq!(asked("P,12288,256:P,12289,256", 10), [2600, 7800]);
    assert_eq!(
        asked("S,128,2000:S,64k,4000", 1 << 40),
        [2000, 4000 + 375 + 750]
    );
}

#[test]
fn one_call_or_several_ask_the_same() {
    for calls in [&[64][..], &[2, 62], &[1; 64]] {
        let mut bench = Bench::new(Profile::infiniband());
        calls.iter().for_each(|&count| bench.add(count).unwrap());
        assert_eq!(bench.sizes(), [(17152, 17152), (16992, 16992)]);
        assert_eq!(bench.warnings(), 0);
    }
}

#[test]
fn the_125th_peer_is_the_first_that_does_not_fit_soft_roce() {
    let mut bench = Bench::new(Profile::soft_roce());
    bench.add(2).unwrap();
    assert_eq!(bench.sizes(), [(1032, 2047), (1000, 1023)]);
    bench.add(122).unwrap();
    assert_eq!(bench.warnings(), 0);
    let mut shares = bench.connect(124);
    let full = Window {
        buffers: 256,
        low: 192,
        credit_batch: 128,
        reserve: 4,
        sends: 260,
    };
    assert!(
        shares
            .iter()
            .all(|share| bench.queues.window(share, 0) == full)
    );

    bench.add(1).unwrap();
    assert_eq!(bench.sizes(), [(33012, 32767), (32852, 32767)]);
    let shown = bench.shown.lock().clone();
    assert_eq!(shown.len(), 2);
    for (message, expected) in shown.iter().zip([["(HP)", "33012"], ["(LP)", "32852"]]) {
        for part in expected
            .into_iter()
            .chain(["sim0", "32767", "receive_queues"])
        {
            assert!(message.text().contains(part), "{part} is not in {message}");
        }
    }
    shares.extend(bench.connect(1));
    assert!(
        bench
            .worst_case(&shares)
            .0
            .iter()
            .all(|&entries| entries <= 32767)
    );

    let before = bench.sizes();
    assert!(matches!(
        bench.add(1),
        Err(Error::NoRoom {
            queue: Hp,
            peers: 126,
            ..
        })
    ));
    assert_eq!((bench.sizes(), bench.queues.peers()), (before, 125));
}

#[test]
fn a_queue_that_was_cut_shares_equally_and_keeps_room_for_more() {
    let mut bench = Bench::new(Profile::soft_roce());
    bench.add(1000).unwrap();
    let shares = bench.connect(1000);
    assert!(
        shares
            .iter()
            .all(|share| bench.queues.window(share, 0).buffers == 24)
    );
    assert_eq!(bench.queues.shared_window(1).buffers, 256);
    bench.add(1000).unwrap();
}

#[test]
fn finds_the_largest_size_in_a_logarithmic_number_of_calls() {
    for code in [EINVAL, -EINVAL, ENOMEM, -ENOMEM] {
        for ceiling in [1032, 1033, 5000, 260_511] {
            for (first, call) in [(0, Call::CreateCq), (2, Call::ResizeCq)] {
                let mut bench = Bench::new(Profile {
                    cq_ceiling: Some((ceiling, code)),
                    ..Profile::infiniband()
                });
                bench.add(first).unwrap();
                let (peers, before) = (
                    if ceiling < 6000 { 100 } else { 1000 },
                    bench.sim.faults().count(call),
                );
                bench.add(peers - first).unwrap();
                assert_eq!(bench.sizes()[0], (260 * peers as u64 + 512, ceiling));
                assert!(bench.sim.faults().count(call) - before <= 2 * 21);
                assert_eq!(bench.queues.cq(Hp).unwrap().reported_size(), ceiling);
                assert_eq!(bench.warnings(), if ceiling < 6000 { 2 } else { 1 });
            }
        }
    }
}

#[test]
fn a_queue_that_cannot_be_resized_stays_as_it_is() {
    for code in [ENOSYS, -ENOSYS, EOPNOTSUPP, -EOPNOTSUPP, ENOMEM] {
        let mut bench = Bench::new(Profile::infiniband());
        bench.sim.faults().always(Call::ResizeCq, code);
        bench.add(2).unwrap();
        bench.add(62).unwrap();
        assert_eq!(
            (bench.sizes(), bench.warnings()),
            ([(17152, 1032), (16992, 1000)], 2)
        );
        let shares = bench.connect(64);
        assert!(bench.worst_case(&shares)[Hp] <= 1032);
    }
}

#[test]
fn other_failures_restore_both_sizes_and_can_be_retried() {
    let plans: [fn(&crate::verbs::Faults); 4] = [
        |faults| faults.once(Call::ResizeCq, 0, EIO),
        // HP grows, and then LP fails.
        |faults| faults.once(Call::ResizeCq, 1, -EIO),
        // Refused even at the old size.
        |faults| faults.always(Call::ResizeCq, EINVAL),
        // A failure in the middle of the search.
        |faults| {
            faults.once(Call::ResizeCq, 0, EINVAL);
            faults.once(Call::ResizeCq, 3, EIO);
        },
    ];
    for plan in plans {
        let mut bench = Bench::new(Profile::infiniband());
        bench.add(2).unwrap();
        plan(bench.sim.faults());
        let error = bench.add(62).unwrap_err();
        assert!(error.to_string().contains("ibv_resize_cq"), "{error}");
        assert_eq!(bench.sizes(), [(1032, 1032), (1000, 1000)]);
        assert_eq!((bench.queues.peers(), bench.warnings()), (2, 0));
        bench.sim.faults().clear();
        bench.add(62).unwrap();
        assert_eq!(bench.sizes(), [(17152, 17152), (16992, 16992)]);
    }
}

#[test]
fn a_failed_first_call_leaves_no_queue() {
    let mut bench = Bench::new(Profile::infiniband());
    bench.sim.faults().once(Call::CreateCq, 1, ENOSYS);
    assert!(matches!(bench.add(2), Err(Error::Device { queue: Lp, .. })));
    assert_eq!((bench.sizes(), bench.sim.live().cqs), ([(0, 0); 2], 0));

    let before = bench.queues.checkpoint();
    bench.add(2).unwrap();
    bench.queues.roll_back(before);
    assert_eq!((bench.sizes(), bench.sim.live().cqs), ([(0, 0); 2], 0));
}

#[test]
fn a_share_comes_back_once_its_late_completions_are_out() {
    let mut bench = Bench::new(limited(1032));
    bench.add(2).unwrap();
    let mut shares = bench.connect(2);
    let mut share = shares.remove(0);
    bench.queues.remove_peer(Some(&mut share));
    bench.queues.give_back(share);
    assert_eq!(bench.sizes()[0], (1000, 1032));
    bench.add(1).unwrap();
    assert!(bench.queues.take_share().is_none());
    bench.poll();
    let share = bench.queues.take_share().unwrap();
    assert_eq!(bench.queues.window(&share, 0).buffers, 256);
}

#[derive(Clone, Debug)]
enum Step {
    Add(usize),
    Connect,
    Disconnect(usize),
    RemoveConnected(usize),
    RemoveWaiting,
    Poll,
}

fn step() -> impl Strategy<Value = Step> {
    prop_oneof![
        2 => (1..40usize).prop_map(Step::Add),
        8 => Just(Step::Connect),
        1 => any::<usize>().prop_map(Step::Disconnect),
        1 => any::<usize>().prop_map(Step::RemoveConnected),
        1 => Just(Step::RemoveWaiting),
        1 => Just(Step::Poll),
    ]
}

fn classes() -> impl Strategy<Value = String> {
    let class = (
        any::<bool>(),
        1..300u32,
        0..100u32,
        prop::option::of(1..400u32),
    );
    prop::collection::vec(class, 1..5).prop_map(|classes| {
        let written = classes
            .iter()
            .zip(1..)
            .map(|(&(shared, num, percent, last), rank)| {
                let last = last.map(|value| format!(",{value}")).unwrap_or_default();
                format!(
                    "{},{},{num},{}{last}",
                    if shared { 'S' } else { 'P' },
                    rank * 5000,
                    num * percent / 100
                )
            });
        written.collect::<Vec<_>>().join(":")
    })
}

proptest! {
    #![proptest_config(crate::seeded(500))]

    #[test]
    fn all_windows_together_always_fit_and_every_peer_can_connect(
        classes in classes(),
        max_cqe in 8..6000u32,
        steps in prop::collection::vec(step(), 1..120),
    ) {
        let mut bench = Bench::with(limited(max_cqe), layout(&classes));
        // `ended` counts the entries of closed connections, until the queues are next polled.
        let (mut shares, mut waiting, mut ended) = (Vec::new(), 0, PerQueue::<u64>::default());
        for step in steps {
            match step {
                Step::Add(count) => {
                    let before = bench.sizes();
                    match bench.add(count) {
                        Ok(()) => waiting += count,
                        Err(_) => prop_assert_eq!(bench.sizes(), before),
                    }
                }
                Step::Connect if waiting > 0 => match bench.queues.take_share() {
                    Some(share) => {
                        shares.push(share);
                        waiting -= 1;
                    }
                    None => prop_assert_ne!(ended, PerQueue::default()),
                },
                Step::Disconnect(index) | Step::RemoveConnected(index) if !shares.is_empty() => {
                    let before = bench.worst_case(&shares);
                    let mut share = shares.swap_remove(index % shares.len());
                    let after = bench.worst_case(&shares);
                    Queue::BOTH.into_iter().for_each(|queue| ended[queue] += before[queue] - after[queue]);
                    match step {
                        Step::Disconnect(_) => waiting += 1,
                        _ => bench.queues.remove_peer(Some(&mut share)),
                    }
                    bench.queues.give_back(share);
                }
                Step::RemoveWaiting if waiting > 0 => {
                    bench.queues.remove_peer(None);
                    waiting -= 1;
                }
                Step::Poll => {
                    bench.poll();
                    ended = PerQueue::default();
                }
                _ => {}
            }
            prop_assert_eq!(bench.queues.peers(), (shares.len() + waiting) as u64);
            for queue in Queue::BOTH {
                if let Some(cq) = bench.queues.cq(queue) {
                    prop_assert!(bench.worst_case(&shares)[queue] + ended[queue] <= cq.reported_size().into());
                }
            }
        }
    }
}
