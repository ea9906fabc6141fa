use std::collections::VecDeque;

use super::*;

fn ring(size: RingSize) -> (Writer, Reader, Segment) {
    let segment = Segment::for_tests(size.segment_len());
    (
        Writer::new(segment.clone(), size),
        Reader::new(segment.clone(), size),
        segment,
    )
}

#[test]
fn old_bytes_are_never_taken_for_a_frame() {
    for size in [RingSize(512), RingSize::at_most(32 << 10)] {
        let (mut writer, mut reader, _) = ring(size);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut expected = VecDeque::new();
        for step in 0..50_000 {
            let len = if rng.bool() {
                rng.usize(..70)
            } else {
                rng.usize(..=size.max_frame())
            };
            // Every word of it would pass for a header.
            let payload = (u64::from(step) << 32 | PRESENT | 8)
                .to_ne_bytes()
                .repeat(len / 8 + 1)[..len]
                .to_vec();
            let ready = len <= SHORT && writer.is_ready_for_short();
            if writer.write(Label(step), &payload, rng.bool()) {
                expected.push_back((Label(step), payload));
            } else {
                assert!(
                    !ready && !expected.is_empty(),
                    "a ring with room refused {len} bytes"
                );
            }
            if rng.bool() {
                writer.clear_ahead();
            }
            while rng.u8(..4) == 0 && reader.has_frame() {
                let check = |label, got: &[u8]| {
                    assert_eq!(Some((label, got.to_vec())), expected.pop_front())
                };
                reader.read(check, || {}).unwrap();
            }
            assert_eq!(reader.has_frame(), !expected.is_empty());
        }
    }
}

#[test]
fn a_run_of_short_frames_keeps_each_within_a_cache_line() {
    for len in 0..=SHORT {
        let mut at = Position(0);
        for _ in 0..2000 {
            let (payload, next) = at.record(len, RingSize::at_most(0));
            assert!(at.0 as usize % LINE + payload + len <= LINE, "{len} bytes");
            at = next;
        }
    }
}

#[test]
fn scribbling_is_an_error_or_harmless() {
    let size = RingSize::at_most(0);
    let mut errors = 0;
    for seed in 0..300 {
        let (mut writer, mut reader, segment) = ring(size);
        let mut rng = fastrand::Rng::with_seed(seed);
        for _ in 0..300 {
            writer.write(Label(0), &vec![1; rng.usize(..=size.max_frame())], false);
            writer.clear_ahead();
            segment
                .word(RELEASED)
                .store(rng.u64(..) >> rng.u32(..64), Relaxed);
            let header = PRESENT | rng.u64(..=LEN_MASK) >> rng.u32(..30);
            segment
                .word(reader.next.offset(size))
                .store(header, Relaxed);
            if reader
                .read(|_, got| assert!(got.len() <= size.max_frame()), || {})
                .is_err()
            {
                errors += 1;
                break;
            }
        }
    }
    assert_eq!(errors, 300);
}
