//! Memory that peers reach by put, get and atomics.

mod access;

pub use access::Access;
