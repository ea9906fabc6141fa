//! Benchmarks, diagnosis and a local launcher for btl.
