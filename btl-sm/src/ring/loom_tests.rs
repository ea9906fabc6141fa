//! Every interleaving and every weak ordering of the ring and the bell, on their own code.

use loom::thread;

use super::*;
use crate::bell::{Bell, PeerBell};

const SIZE: RingSize = RingSize(128);

fn ring() -> (Writer, Reader) {
    let segment = Segment::for_tests(SIZE.segment_len());
    (
        Writer::new(segment.clone(), SIZE),
        Reader::new(segment, SIZE),
    )
}

fn model(check: impl Fn() + Send + Sync + 'static) {
    let mut builder = loom::model::Builder::new();
    builder.preemption_bound = Some(3);
    builder.max_branches = 100_000;
    builder.check(check);
}

#[test]
fn frames_arrive_whole_across_a_wrap() {
    model(|| {
        let (mut writer, mut reader) = ring();
        let writing = thread::spawn(move || {
            for number in 1..=3 {
                while !writer.write(Label(number), &[number as u8; 25]) {
                    thread::yield_now();
                }
                if number == 2 {
                    writer.clear_ahead();
                }
            }
        });
        let mut count = 0;
        while count < 3 {
            let check = |label: Label, payload: &[u8]| {
                count += 1;
                assert_eq!((label.0, payload), (count, &[count as u8; 25][..]));
            };
            reader.read(&mut { check }, || {}).unwrap();
            thread::yield_now();
        }
        writing.join().unwrap();
    });
}

#[test]
fn mail_keeps_its_place_among_the_frames_of_the_ring() {
    model(|| {
        let [mut a, mut b] = Duplex::pair(SIZE);
        let writing = thread::spawn(move || {
            assert!(a.write(Label(1), &[1]) && a.post(Label(2), &[2]) && a.write(Label(3), &[3]));
        });
        let mut count = 0;
        while count < 3 {
            let check = |label: Label, payload: &[u8]| {
                count += 1;
                assert_eq!((label.0, payload), (count, &[count as u8][..]));
            };
            b.read(check, || {}).unwrap();
            thread::yield_now();
        }
        writing.join().unwrap();
    });
}

#[test]
fn mail_is_not_overwritten_while_it_is_read() {
    model(|| {
        let [mut a, mut b] = Duplex::pair(SIZE);
        assert!(a.post(Label(1), &[1]));
        let writing = thread::spawn(move || a.post(Label(2), &[2]));
        b.read(|_, payload| assert_eq!(payload, [1]), || {})
            .unwrap();
        assert!(b.post(Label(9), &[]));
        writing.join().unwrap();
    });
}

/// The reader either parks as it goes to sleep, or parked this ring long before. `send` answers
/// whether it would ring the bell.
fn check_wake_up(parked_before: bool, send: fn(&mut Duplex) -> bool) {
    let [mut a, mut b] = Duplex::pair(SIZE);
    let page = Segment::for_tests(Bell::LEN);
    let (mut bell, peer_bell) = (Bell::new(page.clone()), PeerBell::new(page, 5));
    if parked_before {
        assert!(b.park());
    }
    let writing = thread::spawn(move || send(&mut a) && peer_bell.ring());
    let sleeps = (parked_before || b.park()) && bell.fall_asleep();
    let woken = writing.join().unwrap();
    assert!(woken || !sleeps);
}

#[test]
fn a_reader_that_sleeps_is_woken() {
    let in_ring = |a: &mut Duplex| a.write(Label(1), &[]) && a.unparker.after_frames();
    model(move || check_wake_up(false, in_ring));
    model(move || check_wake_up(true, in_ring));
    model(|| {
        check_wake_up(false, |a| {
            a.post(Label(1), &[]) && a.unparker.after_frames()
        })
    });
}

#[test]
fn a_reader_that_parks_between_two_sends_is_woken() {
    model(|| {
        let [mut a, mut b] = Duplex::pair(SIZE);
        assert!(a.write(Label(1), &[]) && !a.unparker.after_frames());
        b.read(|_, _| {}, || {}).unwrap();
        let writing = thread::spawn(move || a.write(Label(2), &[]) && a.unparker.after_frames());
        let sleeps = b.park();
        assert!(writing.join().unwrap() || !sleeps);
    });
}

/// A pair whose first end has just stopped fencing.
fn unfenced_pair() -> [Duplex; 2] {
    let [mut a, b] = Duplex::pair(SIZE);
    (0..=parking::FENCES_BEFORE_UNFENCED).for_each(|_| assert!(!a.unparker.after_frames()));
    [a, b]
}

/// Parks, and answers whether the reader relies on its bell alone from here on.
fn parks_for_good(reader: &mut Duplex) -> bool {
    reader.park() && reader.parker.unfenced_at().is_none()
}

#[test]
fn a_reader_knows_when_it_may_have_missed_a_frame() {
    // The writer stops fencing before, at or after the frame that races the reader.
    for fences_before in 0..=parking::FENCES_BEFORE_UNFENCED + 1 {
        model(move || {
            let [mut a, mut b] = Duplex::pair(SIZE);
            let writing = thread::spawn(move || {
                let has_rung = (0..fences_before).any(|_| a.unparker.after_frames());
                has_rung || (a.write(Label(1), &[]) && a.unparker.after_frames())
            });
            let sleeps = parks_for_good(&mut b);
            assert!(writing.join().unwrap() || !sleeps);
        });
    }
}

#[test]
fn a_reader_stops_looking_only_once_it_can_see_the_unfenced_frames() {
    model(|| {
        let [mut a, mut b] = unfenced_pair();
        let writing = thread::spawn(move || {
            assert!(a.write(Label(1), &[]));
            a.unparker.after_frames();
            a.unparker.unpark();
        });
        assert!(!parks_for_good(&mut b) && !parks_for_good(&mut b));
        writing.join().unwrap();
    });
}

#[test]
fn a_rung_bell_shows_the_frame() {
    model(|| {
        let [mut a, mut b] = Duplex::pair(SIZE);
        let page = Segment::for_tests(Bell::LEN);
        let (mut bell, peer_bell) = (Bell::new(page.clone()), PeerBell::new(page, 5));
        assert!(b.park());
        let writing = thread::spawn(move || {
            a.write(Label(1), &[]) && a.unparker.unpark() && peer_bell.ring()
        });
        assert!(bell.take() == 0 || b.has_frame());
        writing.join().unwrap();
    });
}

#[test]
fn a_writer_that_sleeps_for_room_is_woken() {
    model(|| {
        let (mut writer, mut reader) = ring();
        while writer.write(Label(1), &[0; 25]) {}
        let reading = thread::spawn(move || {
            let mut woken = false;
            reader.read(&mut |_, _: &[u8]| {}, || woken = true).unwrap();
            woken
        });
        let sleeps = writer.await_room();
        assert!(reading.join().unwrap() || !sleeps);
    });
}
