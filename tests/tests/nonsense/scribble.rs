//! Scribbling on the memory that two nodes of this process share.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use btl::Node;

use super::play::{Choices, play};

/// Plays `input` over shared memory. No other thread may have an sm node meanwhile.
pub(crate) fn scribble_on_rings(input: &[u8]) -> Vec<String> {
    // A receiver tells its sender where to write. With both in one process, a scribble there would
    // be this process overwriting its own memory.
    let builder = || {
        Node::builder()
            .with(btl_sm::Sm)
            .param("sm.single_copy", false)
    };
    play(input, || builder().param("sm.ring_size", "16k"), scribble)
}

fn scribble(choices: &mut Choices<'_>) {
    let maps = std::fs::read_to_string("/proc/self/maps").unwrap();
    let shared: Vec<_> = maps
        .lines()
        .filter(|line| line.contains("memfd:btl-sm-"))
        .collect();
    let Some(line) = shared.get(choices.below(shared.len())) else {
        return;
    };
    let mut bounds = line
        .split(['-', ' '])
        .map(|it| usize::from_str_radix(it, 16).unwrap());
    let (start, end) = (bounds.next().unwrap(), bounds.next().unwrap());
    // SAFETY: the mapping is writable and aligned, no node runs while the slice exists, and the
    // nodes already expect another process to write there.
    let words: &[AtomicU64] = unsafe {
        std::slice::from_raw_parts(std::ptr::with_exposed_provenance(start), (end - start) / 8)
    };
    let (first, count) = (
        choices.below(words.len()) >> choices.below(6),
        1 << choices.below(12),
    );
    // A record's header has its two flags at bit 30, and the kind of its frame in the top byte.
    let header = (choices.below(4) << 30 | choices.below(18) << 56) as u64;
    let (value, replace) = (header ^ choices.word(), choices.below(2) == 0);
    for word in words.iter().skip(first).take(count) {
        word.store(
            if replace {
                value
            } else {
                value ^ word.load(Relaxed)
            },
            Relaxed,
        );
    }
}
