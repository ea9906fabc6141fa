//! The btl transport over InfiniBand and RoCE verbs.

// Open to this crate's own device tests; not part of the stable interface.
#[doc(hidden)]
pub mod ports;
#[doc(hidden)]
pub mod receive_queues;
#[doc(hidden)]
pub mod sizing;
#[doc(hidden)]
pub mod verbs;

/// Settings under which a property test tries the same cases on every run.
#[cfg(test)]
fn seeded(cases: u32) -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        cases,
        rng_seed: proptest::test_runner::RngSeed::Fixed(1),
        failure_persistence: None,
        ..Default::default()
    }
}
