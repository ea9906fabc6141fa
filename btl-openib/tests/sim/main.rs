//! Whole nodes on the simulator.

mod buffers;
mod bulk;
mod conformance;
mod connecting;
mod damage;
mod failures;
mod fast_path;
mod job;
mod ports;
mod rdmacm;
