//! The examples, over the transports that need no device.

mod example_support;

const TRANSPORTS: [&str; 2] = ["sm", "tcp"];

#[test]
fn hello() {
    TRANSPORTS.into_iter().for_each(example_support::hello);
}

#[test]
fn all_reduce() {
    TRANSPORTS.into_iter().for_each(example_support::all_reduce);
}

#[test]
fn halo() {
    TRANSPORTS.into_iter().for_each(example_support::halo);
}

#[test]
fn key_value() {
    TRANSPORTS.into_iter().for_each(example_support::key_value);
}

#[cfg(feature = "timely")]
#[test]
fn timely_gives_the_same_answer_as_over_its_own_sockets() {
    TRANSPORTS
        .into_iter()
        .for_each(example_support::timely_word_count);
}
