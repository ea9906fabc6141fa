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

            if writer.write(Label(step), &payload) {
                expected.push_back((Label(step), payload));
            } else {
                assert!(!expected.is_empty(), "a ring with room refused {len} bytes");
            }
            if rng.bool() {
                writer.clear_ahead();
            }
            while rng.u8(..4) == 0 && reader.has_frame() {
                let check = |label, got: &[u8]| {
                    assert_eq!(Some((label, got.to_vec())), expected.pop_front())
                };
                reader.read(&mut { check }, || {}).unwrap();
            }
            assert_eq!(reader.has_frame(), !expected.is_empty());
        }
    }
}

#[test]
fn the_mailbox_and_the_ring_keep_one_order_each_way() {
    let mut ends = Duplex::pair(RingSize(512));
    let mut expected = [VecDeque::new(), VecDeque::new()];
    let (mut rng, mut posted) = (fastrand::Rng::with_seed(2), 0);
    for step in 0..100_000 {
        let who = rng.usize(..2);
        let end = &mut ends[who];
        if rng.bool() {
            let (label, payload) = (Label(step), vec![step as u8; rng.usize(..40)]);
            let by_mail = rng.u8(..4) > 0 && end.post(label, &payload);
            posted += usize::from(by_mail);
            if by_mail || end.write(label, &payload) {
                expected[1 - who].push_back((label, payload));
            }
        } else {
            assert_eq!(end.has_frame(), !expected[who].is_empty());
            let check = |label, got: &[u8]| {
                assert_eq!(Some((label, got.to_vec())), expected[who].pop_front());
            };
            end.read(check, || {}).unwrap();
            assert!(expected[who].is_empty());
        }
    }
    assert!(posted > 2000, "only {posted} frames went by the mailbox");
}

#[test]
fn a_conversation_goes_back_to_the_mailbox_after_frames_have_crossed() {
    let [mut a, mut b] = Duplex::pair(RingSize(512));
    assert!(a.post(Label(0), &[]) && b.post(Label(0), &[]));
    let say = |from: &mut Duplex| {
        from.read(|_, _| {}, || {}).unwrap();
        from.post(Label(1), &[7; 24]) || !from.write(Label(1), &[7; 24])
    };
    let by_mail: Vec<_> = (0..4).flat_map(|_| [say(&mut a), say(&mut b)]).collect();
    assert_eq!(by_mail, [false, true, true, true, true, true, true, true]);
}

#[test]
fn mail_that_is_too_long_or_missing_is_an_error() {
    let [mut a, mut b] = Duplex::pair(RingSize(512));
    a.writer.note_mail();
    assert!(a.write(Label(0), &[]));
    assert!(b.read(|_, _| panic!(), || {}).is_err());

    let [mut a, mut b] = Duplex::pair(RingSize(512));
    assert!(a.post(Label(0), &[0; 24]));
    a.writer.segment.word(MAILBOX).fetch_add(1, Relaxed);
    assert!(b.read(|_, _| panic!(), || {}).is_err());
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
            writer.write(Label(0), &vec![1; rng.usize(..=size.max_frame())]);
            writer.clear_ahead();
            segment
                .word(RELEASED)
                .store(rng.u64(..) >> rng.u32(..64), Relaxed);
            let header = PRESENT | rng.u64(..=LEN_MASK) >> rng.u32(..30) | rng.u64(..) & PIECE;
            segment
                .word(reader.next.offset(size))
                .store(header, Relaxed);
            if reader
                .read(
                    &mut |_, got: &[u8]| assert!(got.len() <= size.max_frame()),
                    || {},
                )
                .is_err()
            {
                errors += 1;
                break;
            }
        }
    }
    assert_eq!(errors, 300);
}
