//! Jobs under the kernel's limits, run by a user who is not exempt from them as root is.

mod descriptors;
mod memory;
mod rank;
mod tasks;
mod user;
