//! The examples, over openib.

mod example_support;

#[test]
fn hello() {
    example_support::hello("openib");
}

#[test]
fn all_reduce() {
    example_support::all_reduce("openib");
}

#[test]
fn halo() {
    example_support::halo("openib");
}

#[test]
fn key_value() {
    example_support::key_value("openib");
}

#[test]
fn timely_gives_the_same_answer_as_over_its_own_sockets() {
    example_support::timely_word_count("openib");
}
