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

/// A payload in which every word would pass for a header in the coming laps.
fn deceptive(rng: &mut fastrand::Rng, lap: u64, len: usize) -> Vec<u8> {
    let word = |_| ((lap + (rng.u64(..3) << LEN_BITS)) & LAP_MASK | 8).to_ne_bytes();
    (0..len.div_ceil(8)).flat_map(word).take(len).collect()
}

#[test]
fn old_payload_is_never_taken_for_a_frame() {
    // The smallest ring goes through every lap number, and round to the first again.
    for (size, steps) in [(RingSize(512), 120_000), (RingSize::at_most(0), 20_000)] {
        let (mut writer, mut reader, _) = ring(size);
        let mut rng = fastrand::Rng::with_seed(1);
        let mut expected = VecDeque::new();
        for step in 0..steps {
            let len = if rng.bool() {
                rng.usize(..70)
            } else {
                rng.usize(..=size.max_frame())
            };
            let payload = deceptive(&mut rng, writer.cursor.lap, len);
            if writer.write(Label(step), &payload) {
                expected.push_back((Label(step), payload));
            } else {
                assert!(!expected.is_empty(), "an empty ring refused {len} bytes");
            }
            while rng.u8(..4) == 0 && reader.has_frame() {
                let check = |label, got: &[u8]| {
                    assert_eq!(Some((label, got.to_vec())), expected.pop_front())
                };
                reader.read(check, || {}).unwrap();
            }
            assert_eq!(reader.has_frame(), !expected.is_empty());
        }
        assert!(size.0 > 512 || writer.cursor.lap_start > 4096 * 512);
    }
}

#[test]
fn a_run_of_short_frames_keeps_each_within_a_cache_line() {
    for len in 0..=LINE - HEADER {
        let mut cursor = Cursor::START;
        for _ in 0..2000 {
            let (payload, next) = cursor.record(len, RingSize::at_most(0));
            assert_eq!(
                cursor.offset / LINE,
                (payload + len - 1) / LINE,
                "{len} bytes"
            );
            cursor = next;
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
            writer.write(Label(0), &vec![1; rng.usize(..=size.max_frame())]);
            segment
                .word(RELEASED)
                .store(rng.u64(..) >> rng.u32(..64), Relaxed);
            let header = reader.cursor.lap | rng.u64(..=LEN_MASK) >> rng.u32(..20);
            segment
                .word(DATA + reader.cursor.offset)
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
