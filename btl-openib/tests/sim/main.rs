//! Whole nodes on the simulator.

mod conformance;
