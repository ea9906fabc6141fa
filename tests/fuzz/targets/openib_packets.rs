//! The handshake, packets and ring writes of openib, damaged on a simulated fabric.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    btl_fuzz::damage_packets(input);
});
