//! The socket handshake, the notes of sm and the control messages of openib.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    btl::transport::connect::fuzz::handshake(input);
    btl_sm::fuzz_control_message(input);
    btl_openib::fuzz::control_message(input);
});
