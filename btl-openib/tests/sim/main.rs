//! Whole nodes on the simulator.

mod bulk;
mod conformance;
mod connecting;
mod failures;
mod fast_path;
mod job;
mod rdmacm;
