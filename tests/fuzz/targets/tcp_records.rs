//! The byte stream of a TCP connection.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| btl_tcp::fuzz::records(input));
