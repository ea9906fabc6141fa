//! Whole nodes on the simulator.

mod buffers;
mod bulk;
mod conformance;
mod connecting;
mod damage;
mod drivers;
mod failures;
mod fast_path;
mod job;
mod locked_memory;
mod ports;
mod rails;
mod rdmacm;
mod services;
mod stalled_peers;
