//! Panics that end a tokio program without dropping a handle in the panicking thread.
//!
//! When `main` panics, a runtime with several threads drops its tasks on its workers, where
//! `std::thread::panicking` is false. Only a panic hook can tell those drops from orderly ones.

#[cfg(feature = "tokio")]
pub(super) use hooked::PanicWatch;

/// Without tokio there is nothing to watch.
#[cfg(not(feature = "tokio"))]
pub(super) enum PanicWatch {}

#[cfg(not(feature = "tokio"))]
impl PanicWatch {
    pub(super) fn renewed(&self) -> Self {
        match *self {}
    }

    pub(super) fn has_fired(&self) -> bool {
        match *self {}
    }
}

#[cfg(feature = "tokio")]
mod hooked {
    use std::sync::Once;

    use parking_lot::RwLock;
    use tokio::runtime::{Handle, Id};

    /// The runtime of each panic that was inside one, and outside its tasks: in `block_on`.
    static PANICS: RwLock<Vec<Id>> = RwLock::new(Vec::new());

    /// Watches one runtime for such a panic, from the moment that it is made.
    pub(in crate::shared) struct PanicWatch {
        runtime: Id,
        earlier_panics: usize,
    }

    impl PanicWatch {
        /// The first call adds a hook in front of the program's, which still runs.
        pub(in crate::shared) fn new(runtime: Id) -> Self {
            static HOOKED: Once = Once::new();
            if !std::thread::panicking() {
                HOOKED.call_once(|| {
                    let programs = std::panic::take_hook();
                    std::panic::set_hook(Box::new(move |panic| {
                        note_panic();
                        programs(panic);
                    }));
                });
            }
            Self {
                runtime,
                earlier_panics: PANICS.read().len(),
            }
        }

        pub(in crate::shared) fn renewed(&self) -> Self {
            Self::new(self.runtime)
        }

        pub(in crate::shared) fn has_fired(&self) -> bool {
            PANICS.read()[self.earlier_panics..].contains(&self.runtime)
        }
    }

    fn note_panic() {
        if let (Ok(runtime), None) = (Handle::try_current(), tokio::task::try_id()) {
            PANICS.write().push(runtime.id());
        }
    }
}
