//! Rings and bells, scribbled on under two live nodes.

#![no_main]

use libfuzzer_sys::fuzz_target;

fuzz_target!(|input: &[u8]| {
    btl_fuzz::scribble_on_rings(input);
});
