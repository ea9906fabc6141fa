//! Damages simulated traffic, for fuzz targets and seeded tests.

use std::cell::RefCell;

/// Damage that is due to something sent on this thread.
pub struct Damage {
    /// How many control messages, packets and writes pass unharmed first.
    pub after: usize,
    /// Where it starts, modulo the length.
    pub offset: usize,
    /// What is written there.
    pub bytes: Vec<u8>,
}

thread_local! {
    /// All damage that is still to be done.
    pub static DUE: RefCell<Vec<Damage>> = const { RefCell::new(Vec::new()) };
}

/// The simulated fabric and control sockets pass all that they carry through here.
pub(crate) fn in_transit(carried: &mut [u8]) {
    DUE.with_borrow_mut(|due| {
        for damage in due.extract_if(.., |damage| damage.after == 0) {
            let start = damage.offset % carried.len().max(1);
            (carried[start..].iter_mut().zip(damage.bytes)).for_each(|(old, new)| *old = new);
        }
        due.iter_mut().for_each(|damage| damage.after -= 1);
    });
}
