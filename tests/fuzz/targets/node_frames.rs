//! The node's own frames, tampered with while operations, regions and offers are in flight.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    btl_fuzz::tamper_with_frames(input);
});
