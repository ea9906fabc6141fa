//! A word count on the published timely dataflow, with btl's streams where its sockets would be.
//!
//! ```text
//! btl-harness run -n 2 -- target/debug/examples/timely_word_count [btl|sockets] [WORDS]
//! ```
//!
//! `sockets` runs the same job over timely's own TCP code, on one host, for comparison.

use std::cell::RefCell;
use std::collections::HashMap;
use std::error::Error;
use std::hash::{BuildHasher, BuildHasherDefault, DefaultHasher};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Shutdown, TcpListener, TcpStream};
use std::rc::Rc;
use std::time::Instant;

use btl::Node;
use btl::bootstrap::{self, Job};
use btl::shared::SharedNode;
use timely::communication::allocator::ProcessBuilder;
use timely::communication::allocator::zero_copy::initialize::initialize_networking_from_sockets;
use timely::communication::allocator::zero_copy::stream::Stream;
use timely::communication::{AllocatorBuilder, Hooks};
use timely::dataflow::operators::vec::Map;
use timely::dataflow::operators::{Exchange, Inspect, Probe};
use timely::dataflow::{InputHandle, ProbeHandle};
use timely::worker::Worker;

type Result<T> = std::result::Result<T, Box<dyn Error>>;

const WORDS_PER_LINE: u64 = 10;
const LINES_PER_ROUND: u64 = 10_000;

/// All that timely needs. It is a newtype only because neither trait nor stream is ours.
struct BtlSocket(btl::shared::Stream);

impl Stream for BtlSocket {
    fn try_clone(&self) -> io::Result<Self> {
        Ok(Self(self.0.clone()))
    }

    fn set_nonblocking(&self, nonblocking: bool) -> io::Result<()> {
        self.0.set_nonblocking(nonblocking);
        Ok(())
    }

    fn shutdown(&self, how: Shutdown) -> io::Result<()> {
        self.0.shutdown(how)
    }
}

impl Read for BtlSocket {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        self.0.read(buffer)
    }
}

impl Write for BtlSocket {
    fn write(&mut self, data: &[u8]) -> io::Result<usize> {
        self.0.write(data)
    }

    fn flush(&mut self) -> io::Result<()> {
        self.0.flush()
    }
}

/// One stream to each other rank, and the transport that serves the last of them.
fn btl_sockets(job: &mut Job) -> Result<(Vec<Option<BtlSocket>>, &'static str)> {
    let builder = Node::builder()
        .with(btl_sm::Sm)
        .with(btl_openib::OpenIb)
        .with(btl_tcp::Tcp);
    let node = SharedNode::new(builder.open()?)?;
    let (mut sockets, mut transport) = (Vec::new(), None);
    for (rank, peer) in node
        .add_procs(&job.exchange(node.address())?)?
        .into_iter()
        .enumerate()
    {
        if rank == job.rank() {
            sockets.push(None);
        } else {
            sockets.push(Some(BtlSocket(node.stream(peer, 0)?)));
            transport = node.inspect(|node| node.route(peer))??.transport;
        }
    }
    // The streams keep the node open, and the last to be dropped closes it.
    Ok((sockets, transport.unwrap_or("nothing")))
}

/// Each rank has a listener for each higher rank.
fn tcp_sockets(job: &mut Job) -> Result<Vec<Option<TcpStream>>> {
    let listeners = (0..job.size()).map(|_| TcpListener::bind((Ipv4Addr::LOCALHOST, 0)));
    let listeners = listeners.collect::<io::Result<Vec<_>>>()?;
    let mut ports = Vec::new();
    for listener in &listeners {
        ports.extend(listener.local_addr()?.port().to_le_bytes());
    }
    let mut sockets = Vec::new();
    for (rank, ports) in job.all_gather(&ports)?.iter().enumerate() {
        let port = u16::from_le_bytes(ports.as_chunks().0[job.rank()]);
        let socket = match rank.cmp(&job.rank()) {
            std::cmp::Ordering::Less => Some(TcpStream::connect((Ipv4Addr::LOCALHOST, port))?),
            std::cmp::Ordering::Equal => None,
            std::cmp::Ordering::Greater => Some(listeners[rank].accept()?.0),
        };
        socket
            .iter()
            .try_for_each(|socket| socket.set_nodelay(true))?;
        sockets.push(socket);
    }
    Ok(sockets)
}

fn hash(value: impl std::hash::Hash) -> u64 {
    BuildHasherDefault::<DefaultHasher>::new().hash_one(value)
}

/// A line of made-up text, the same on every rank.
fn line(number: u64) -> String {
    (0..WORDS_PER_LINE)
        .map(|place| format!("word{} ", hash((number, place)) % 50_000))
        .collect()
}

/// This worker's share of the answer: words, distinct words, and a checksum of the counts.
fn count_words(worker: &mut Worker, lines: u64) -> [u64; 3] {
    let counts = Rc::new(RefCell::new(HashMap::<String, u64>::new()));
    let (mut input, probe, tally) = (InputHandle::new(), ProbeHandle::new(), Rc::clone(&counts));
    worker.dataflow::<u64, _, _>(|scope| {
        input
            .to_stream(scope)
            .flat_map(|line: String| {
                line.split_whitespace()
                    .map(String::from)
                    .collect::<Vec<_>>()
            })
            .exchange(|word| hash(word))
            .inspect(move |word| *tally.borrow_mut().entry(word.clone()).or_default() += 1)
            .probe_with(&probe);
    });
    for round in 0..lines.div_ceil(LINES_PER_ROUND) {
        let numbers = round * LINES_PER_ROUND..lines.min((round + 1) * LINES_PER_ROUND);
        numbers
            .skip(worker.index())
            .step_by(worker.peers())
            .for_each(|number| input.send(line(number)));
        input.advance_to(round + 1);
        worker.step_or_park_while(None, || probe.less_than(input.time()));
    }
    let counts = counts.borrow();
    [
        counts.values().sum(),
        counts.len() as u64,
        counts.iter().map(hash).fold(0, u64::wrapping_add),
    ]
}

fn run<S: Stream + 'static>(sockets: Vec<Option<S>>, rank: usize, lines: u64) -> Result<[u64; 3]> {
    let hooks = Hooks::default();
    let one_worker = ProcessBuilder::new_typed_vector(1, hooks.refill.clone(), hooks.spill.clone());
    let (builders, network) =
        initialize_networking_from_sockets(one_worker, sockets, rank, 1, hooks)?;
    let builders = builders.into_iter().map(AllocatorBuilder::Tcp).collect();
    let work = move |worker: &mut Worker| count_words(worker, lines);
    let workers =
        timely::execute::execute_from(builders, Box::new(network), Default::default(), work)?;
    Ok(workers.join().remove(0)?)
}

fn main() -> Result<()> {
    let mut arguments = std::env::args().skip(1);
    let carrier = arguments.next().unwrap_or_else(|| "btl".to_owned());
    let lines = arguments
        .next()
        .map_or(Ok(10_000_000), |text| text.parse::<u64>())?
        / WORDS_PER_LINE;
    let mut job = bootstrap::from_env()?;

    let started = Instant::now();
    let (share, over) = match carrier.as_str() {
        "sockets" => (
            run(tcp_sockets(&mut job)?, job.rank(), lines)?,
            "timely's sockets",
        ),
        "btl" => {
            let (sockets, transport) = btl_sockets(&mut job)?;
            (run(sockets, job.rank(), lines)?, transport)
        }
        _ => return Err("the first argument is `btl` or `sockets`".into()),
    };
    let seconds = started.elapsed().as_secs_f64();

    let mut totals = [0u64; 3];
    for share in job.all_gather(share.map(u64::to_le_bytes).as_flattened())? {
        for (total, part) in totals.iter_mut().zip(share.as_chunks().0) {
            *total = total.wrapping_add(u64::from_le_bytes(*part));
        }
    }
    if job.rank() == 0 {
        let [words, distinct, checksum] = totals;
        println!("{words} words, {distinct} distinct, checksum {checksum:016x}");
        println!("{seconds:.3} s over {over}");
    }
    Ok(())
}
