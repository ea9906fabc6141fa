//! Services over the transports that need no device.

mod checks;
mod connecting;
mod programs;
mod strangers;
#[cfg(feature = "tokio")]
mod tasks;

checks::run_on!(sm);
checks::run_on!(tcp);
