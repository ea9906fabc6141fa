//! They need no system call, so Miri can run them.

use std::ptr::NonNull;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use bytes::Bytes;

use super::{Buffer, Loan};
use crate::Access;

fn counting(len: usize) -> Vec<u8> {
    (0..len).map(|at| at as u8).collect()
}

#[test]
fn a_vector_comes_back_as_itself_from_every_form() {
    let forms: [fn(Vec<u8>) -> Buffer; 6] = [
        Buffer::from,
        Buffer::register,
        |bytes| Bytes::from(bytes).into(),
        |bytes| Buffer::from(bytes).share(),
        |bytes| {
            Buffer::register(bytes)
                .into_volatile()
                .into_stable()
                .unwrap()
        },
        |bytes| {
            let mut first = Buffer::from(bytes);
            let second = first.split_off(10);
            first.unsplit(second).unwrap();
            first
        },
    ];
    for form in forms {
        let bytes = counting(100);
        let start = bytes.as_ptr();
        let mut buffer = form(bytes);
        assert!(buffer.is_writable());
        buffer[0] = 0;
        let back = buffer.into_vec();
        assert_eq!((back.as_ptr(), back), (start, counting(100)));
    }
}

#[test]
fn a_registered_vector_keeps_its_capacity() {
    let mut buffer = Buffer::register(Vec::with_capacity(64));
    assert_eq!((buffer.len(), buffer.capacity()), (0, 64));
    buffer.resize(64);
    assert_eq!(
        (buffer.split_to(10).capacity(), &buffer[..]),
        (10, &[0; 54][..])
    );
}

#[test]
fn bytes_are_made_without_a_copy() {
    let piece = Buffer::register(counting(100)).split_off(40);
    let start = piece.as_ptr();
    let bytes = piece.into_bytes();
    assert_eq!((bytes.as_ptr(), &bytes[..]), (start, &counting(100)[40..]));
}

#[test]
fn writing_a_shared_buffer_leaves_its_shares_alone() {
    let mut buffer = Buffer::register(counting(8));
    let share = buffer.share();
    assert_eq!((buffer.is_writable(), buffer.capacity()), (false, 0));
    buffer[0] = 9;
    assert_eq!((buffer[0], share[0]), (9, 0));
    assert!(buffer.registered().is_none() && share.is_writable());
}

#[test]
fn only_the_next_piece_is_joined() {
    let mut first = Buffer::register(counting(30));
    let mut second = first.split_off(10);
    let third = first.unsplit(second.split_off(10)).unwrap_err();
    first
        .unsplit(Buffer::register(counting(30)).split_off(10))
        .unwrap_err();
    first.resize(3);
    assert!(first.unsplit(second).is_ok() && first.unsplit(third).is_ok());
    assert_eq!(*first, counting(30));
}

#[test]
fn releases_run_once_and_before_the_foreign_owner_goes() {
    struct Owner(Arc<AtomicUsize>);
    impl Drop for Owner {
        fn drop(&mut self) {
            assert_eq!(self.0.fetch_add(1, Ordering::SeqCst), 1);
        }
    }
    let (mut memory, steps) = (counting(16), Arc::new(AtomicUsize::new(0)));
    let owner = Owner(Arc::clone(&steps));
    // SAFETY: `memory` is left alone until the last piece has been dropped.
    let mut first = unsafe { Buffer::from_raw_parts(memory.as_mut_ptr(), 16, Access::ALL, owner) };
    let mut second = first.split_off(8);
    let release = |steps: &AtomicUsize| assert_eq!(steps.fetch_add(1, Ordering::SeqCst), 0);
    first.registered().unwrap().on_release(&steps, release);
    let thread = std::thread::spawn(move || first.fill(1));
    second.fill(2);
    thread.join().unwrap();
    assert_eq!(steps.load(Ordering::SeqCst), 0);
    drop(second);
    assert_eq!(steps.load(Ordering::SeqCst), 2);
    assert_eq!(memory, [[1; 8], [2; 8]].concat());
}

#[test]
fn releases_whose_state_is_gone_do_not_pile_up() {
    let (buffer, kept) = (Buffer::register(counting(1)), Arc::new(()));
    for _ in 0..100 {
        let kept = Arc::clone(&kept);
        buffer
            .registered()
            .unwrap()
            .on_release(&Arc::new(()), move |()| panic!("{kept:?}"));
    }
    assert!(Arc::strong_count(&kept) < 10);
}

#[test]
fn read_only_foreign_memory_is_never_written() {
    static MEMORY: [u8; 8] = [7; 8];
    // SAFETY: a static lasts for ever, and nothing writes this one.
    let make =
        || unsafe { Buffer::from_raw_parts(MEMORY.as_ptr().cast_mut(), 8, Access::READ, ()) };
    let region = make().into_volatile();
    assert!(region.write(0, &[1]).is_none() && region.word(0).is_none());
    let mut buffer = make();
    buffer[0] = 1;
    assert_eq!((buffer[0], MEMORY[0]), (1, 7));
}

#[test]
fn a_loan_is_returned_with_the_last_thing_made_of_it() {
    let (mut loan, mut memory) = (Loan::new(), counting(16));
    // SAFETY: `memory` is left alone until the loan has been returned.
    let mut first = unsafe { loan.lend(NonNull::from(&mut memory[..]), true) };
    first.fill(3);
    let mut second = first.split_off(8);
    let (bytes, share) = (first.into_bytes(), second.share());
    drop(second);
    assert!(share.is_borrowed());
    drop(share);
    assert!(!loan.is_returned());
    drop(bytes);
    assert!(loan.is_returned());
    assert_eq!(memory, [3; 16]);
}

/// Whatever is done to one buffer, every other keeps its bytes.
#[test]
fn agrees_with_plain_vectors() {
    for seed in 0..if cfg!(miri) { 12 } else { 500 } {
        let mut rng = fastrand::Rng::with_seed(seed);
        let pieces = Buffer::of_pieces(vec![counting(20).into(), counting(20).into()]);
        let starts = [Buffer::register(counting(40)), counting(40).into(), pieces];
        let mut all: Vec<_> = starts.into_iter().map(|it| (it.to_vec(), it)).collect();
        for step in 0..60 {
            let (mut model, mut buffer) = all.swap_remove(rng.usize(..all.len()));
            match rng.u8(..7) {
                0 => all.push((model.clone(), buffer.share())),
                1 => {
                    let at = rng.usize(..=model.len());
                    all.push((model.split_off(at), buffer.split_off(at)));
                }
                2 => {
                    model.fill(step);
                    buffer.fill(step);
                }
                3 => buffer = buffer.into_bytes().into(),
                4 => buffer = buffer.into_volatile().into_stable().unwrap(),
                5 => {
                    model.truncate(rng.usize(..=model.len()));
                    buffer.resize(model.len());
                }
                _ if all.len() > 1 => continue,
                _ => {}
            }
            all.push((model, buffer));
            assert!(
                all.iter().all(|(model, buffer)| model[..] == buffer[..]),
                "seed {seed}"
            );
        }
    }
}

#[test]
fn only_foreign_memory_has_views_and_its_owner_outlives_them() {
    let (mut bytes, owner) = (counting(16), Arc::new(()));
    // SAFETY: the vector outlives the buffers, and only the one view writes it.
    unsafe {
        let whole = Buffer::from_raw_parts(bytes.as_mut_ptr(), 16, Access::ALL, Arc::clone(&owner));
        assert!(whole.view(8..17).is_none() && Buffer::register(counting(16)).view(0..1).is_none());
        let mut view = whole.view(4..12).unwrap();
        assert_eq!(
            view.registered().unwrap().id(),
            whole.registered().unwrap().id()
        );
        drop(whole);
        view[0] = 99;
        assert_eq!((view.capacity(), Arc::strong_count(&owner)), (8, 2));
    }
    assert_eq!((bytes[4], Arc::strong_count(&owner)), (99, 1));
}
