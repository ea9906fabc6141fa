//! The btl transport over InfiniBand and RoCE verbs.

// Open to this crate's own device tests; not part of the stable interface.
#[doc(hidden)]
pub mod verbs;
