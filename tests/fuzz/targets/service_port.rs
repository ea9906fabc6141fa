//! A service's port: what strangers say, and what callers say once they have proved the key.

#![no_main]

use std::io::{Read, Write};
use std::net::TcpStream;

use btl::service::{Service, fuzz};
use btl::transport::Clock;
use btl::{Event, Node};
use libfuzzer_sys::fuzz_target;

const KEY: &[u8] = b"the fuzzer is given this";

fn open(seed: u64) -> Node {
    let builder = Node::builder().with(btl_sm::Sm).with(btl_tcp::Tcp);
    let builder = builder.param("btl.pool_size", "64k").help(btl::help::Help::callback(|_| {}));
    builder.simulated(Clock::manual(), seed).open().unwrap()
}

/// A genuine request, damaged by `mask`, whose address has the right checksum all the same.
fn request(mask: &[u8]) -> Vec<u8> {
    let mut address = open(2).address().as_bytes().to_vec();
    address.truncate(address.len() - 4);
    address.iter_mut().zip(mask).for_each(|(byte, mask)| *byte ^= mask);
    address.extend(crc32fast::hash(&address).to_le_bytes());
    [&(address.len() as u16 + 3).to_le_bytes()[..], &[0; 3], &address].concat()
}

fuzz_target!(|input: &[u8]| {
    fuzz::message(input);
    let Some((&[proves, damaged], rest)) = input.split_first_chunk() else {
        return;
    };
    let mut server = open(1);
    let address = server.listen("127.0.0.1:0", Service::new(KEY)).unwrap();
    let (mut socket, proves) = (TcpStream::connect(address).unwrap(), proves % 4);
    socket.set_nodelay(true).unwrap();
    let mut say = |mut socket: &TcpStream, bytes: &[u8]| {
        let _ = socket.write_all(bytes);
        for _ in 0..4 {
            let check = |event: Event<'_>| assert!(proves > 0, "a stranger has caused {event:?}");
            server.progress(check).unwrap();
        }
    };
    if proves > 0 {
        let mut challenge = [0; 53];
        say(&socket, &fuzz::proof(KEY, [1; 16], None));
        socket.read_exact(&mut challenge).unwrap();
        say(&socket, &fuzz::proof(KEY, [1; 16], Some(&challenge)));
    }
    let (mask, rest) = rest.split_at(usize::from(damaged).min(rest.len()));
    if proves > 1 {
        say(&socket, &request(mask));
    }
    if proves > 2 {
        say(&socket, b"\x06\0\x04\x03\0tcp");
    }
    say(&socket, rest);
    // A reset leaves no port in TIME_WAIT.
    rustix::net::sockopt::set_socket_linger(&socket, Some(Default::default())).unwrap();
    drop(socket);
    for _ in 0..64 {
        server.progress(|_| {}).unwrap();
    }
    assert!(server.transports().iter().all(|it| it.peers == 0), "a client is left behind");
});
