//! A PMI-1 launcher's replies, and the messages of the rendezvous.

#![no_main]

use btl::bootstrap::fuzz::{pmi, rendezvous};
use libfuzzer_sys::fuzz_target;

const REPLIES: [&[u8]; 6] = [
    b"cmd=response_to_init rc=0\n",
    b"cmd=maxes vallen_max=1024\n",
    b"cmd=my_kvsname kvsname=job\n",
    b"cmd=put_result rc=0\n",
    b"cmd=barrier_out\n",
    b"cmd=get_result rc=0 value=000000",
];

fuzz_target!(|input: &[u8]| {
    rendezvous(input);
    // Some good replies come first, so that the later ones are reached.
    if let [good, rest @ ..] = input {
        let good = &REPLIES[..usize::from(*good) % (REPLIES.len() + 1)];
        pmi(&[&good.concat(), rest].concat());
    }
});
