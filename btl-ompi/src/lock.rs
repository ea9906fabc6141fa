//! A lock that costs no atomic operation unless the program has asked for `MPI_THREAD_MULTIPLE`.

use std::cell::{RefCell, RefMut};
use std::ops::{Deref, DerefMut};

use parking_lot::{Mutex, MutexGuard};

use crate::host;

pub(crate) struct Lock<T> {
    threads: Mutex<()>,
    value: RefCell<Option<T>>,
}

// SAFETY: with threads, the mutex guards the cell. Without, the program has promised that one thread
// at a time is inside MPI. The value's pointers are Open MPI's, which belong to no thread.
unsafe impl<T> Sync for Lock<T> {}

pub(crate) struct Guard<'a, T> {
    // It goes before the mutex is released.
    value: RefMut<'a, T>,
    _threads: Option<MutexGuard<'a, ()>>,
}

impl<T> Lock<T> {
    pub(crate) const fn empty() -> Self {
        Self {
            threads: Mutex::new(()),
            value: RefCell::new(None),
        }
    }

    pub(crate) fn replace(&self, value: Option<T>) -> Option<T> {
        let _threads = self.threads.lock();
        self.value.replace(value)
    }

    /// # Panics
    ///
    /// If there is no value.
    #[inline(always)]
    pub(crate) fn lock(&self) -> Guard<'_, T> {
        let threads = host::uses_threads().then(|| self.threads.lock());
        self.guard(threads).expect("the module is open")
    }

    /// `None` if it is held, or there is no value.
    #[inline(always)]
    pub(crate) fn try_lock(&self) -> Option<Guard<'_, T>> {
        match host::uses_threads() {
            true => self.guard(Some(self.threads.try_lock()?)),
            false => self.guard(None),
        }
    }

    #[inline(always)]
    fn guard<'a>(&'a self, threads: Option<MutexGuard<'a, ()>>) -> Option<Guard<'a, T>> {
        let value = self.value.try_borrow_mut().ok()?;
        Some(Guard {
            value: RefMut::filter_map(value, Option::as_mut).ok()?,
            _threads: threads,
        })
    }
}

impl<T> Deref for Guard<'_, T> {
    type Target = T;

    #[inline(always)]
    fn deref(&self) -> &T {
        &self.value
    }
}

impl<T> DerefMut for Guard<'_, T> {
    #[inline(always)]
    fn deref_mut(&mut self) -> &mut T {
        &mut self.value
    }
}
