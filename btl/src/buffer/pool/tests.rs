use super::*;

const CAPACITY: usize = 64 * GRAIN;

fn peer(index: usize) -> Peer {
    Peer::for_tests(index as u32)
}

/// The pool as plainly as it can be put: the owner of each grain.
struct Model {
    grains: Vec<Option<Peer>>,
}

impl Model {
    fn take(&mut self, peer: Peer, len: usize) -> Option<usize> {
        let needed = len.div_ceil(GRAIN);
        let held = self.grains.iter().filter(|&&g| g == Some(peer)).count();
        if held + needed > self.grains.len() / SHARES {
            return None;
        }
        let mut stretches = self.grains.windows(needed);
        let start = stretches.position(|stretch| stretch.iter().all(Option::is_none))?;
        self.grains[start..start + needed].fill(Some(peer));
        Some(start * GRAIN)
    }

    fn release(&mut self, start: usize, len: usize) {
        self.grains[start / GRAIN..][..len.div_ceil(GRAIN)].fill(None);
    }
}

#[test]
fn agrees_with_a_simple_model() {
    for seed in 0..200 {
        let mut rng = fastrand::Rng::with_seed(seed);
        let pool = Pool::new(CAPACITY).unwrap();
        let mut model = Model {
            grains: vec![None; CAPACITY / GRAIN],
        };
        let offset = |block: &Buffer| block.as_ptr().addr() - pool.memory().as_ptr().addr();
        let mut live: Vec<(Buffer, u8)> = Vec::new();
        for step in 0..400 {
            if live.is_empty() || rng.u8(..5) < 4 {
                let (who, len) = (peer(rng.usize(..7)), rng.usize(1..=pool.share() + 8));
                let block = pool.take(who, len);
                let start = block.as_ref().map(offset);
                assert_eq!(start, model.take(who, len), "seed {seed}, step {step}");
                if let Some(mut block) = block {
                    block.fill(step as u8);
                    live.push((block, step as u8));
                }
            } else {
                let (block, mark) = live.swap_remove(rng.usize(..live.len()));
                assert!(block.iter().all(|&b| b == mark), "seed {seed}: overwritten");
                model.release(offset(&block), block.len());
            }
            let free = model.grains.iter().filter(|g| g.is_none()).count();
            assert_eq!(pool.usage().free, free * GRAIN, "seed {seed}, step {step}");
        }
        drop(live);
        assert_eq!(
            pool.0.free_list.lock().free,
            BTreeMap::from([(0, CAPACITY)])
        );
    }
}

#[test]
fn a_full_pool_is_counted_and_a_full_share_is_not() {
    let pool = Pool::new(CAPACITY).unwrap();
    let take = |who, len| pool.take(peer(who), len);
    let mut full: Vec<_> = (0..4).map(|who| take(who, pool.share()).unwrap()).collect();
    assert!(take(0, 1).is_none() && take(4, 1).is_none());
    assert_eq!(pool.usage().stalls, 1);
    full.pop();
    assert!(take(4, pool.share()).is_some());
}

#[test]
fn a_peer_that_keeps_its_blocks_holds_up_no_one() {
    let pool = Pool::new(CAPACITY).unwrap();
    let kept: Vec<_> = std::iter::from_fn(|| pool.take(peer(0), GRAIN)).collect();
    assert_eq!(kept.len() * GRAIN, CAPACITY / SHARES);
    assert!(pool.take(peer(1), pool.share()).is_some());
}

#[test]
fn no_safe_call_writes_under_a_block() {
    assert!(Pool::new(CAPACITY).unwrap().memory().word(0).is_none());
}
