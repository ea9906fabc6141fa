//! A ring all-reduce: every rank ends with the element-wise sum of all ranks' vectors.
//!
//! ```text
//! btl-harness run -n 4 -- target/debug/examples/all_reduce [ELEMENTS]
//! ```

use std::collections::VecDeque;

use btl::{Event, Node, Peer, Tag, bootstrap};
use btl_loopback::Loopback;
use btl_openib::OpenIb;
use btl_sm::Sm;
use btl_tcp::Tcp;

const CHUNK: Tag = Tag::new(1);

struct Ring {
    node: Node,
    next: Peer,
    /// The previous rank may be several steps ahead.
    arrived: VecDeque<Vec<u8>>,
}

impl Ring {
    /// Sends a chunk to the next rank and returns one from the previous.
    fn shift(&mut self, chunk: &[u64]) -> btl::Result<Vec<u64>> {
        let bytes: Vec<u8> = chunk.iter().flat_map(|value| value.to_le_bytes()).collect();
        self.node.send_owned(self.next, CHUNK, bytes)?;
        // Waiting for the completion too keeps one send in flight, so none meets would-block.
        let mut sent = false;
        while !sent || self.arrived.is_empty() {
            let mut failure = None;
            self.node.wait(None, |event| match event {
                Event::Message(message) => self.arrived.push_back(message.into_vec()),
                Event::Completed(completion) => {
                    (sent, failure) = (true, completion.result.err().or(failure.take()))
                }
                Event::Lost { error, .. } | Event::Dropped { error, .. } => failure = Some(error),
                _ => {}
            })?;
            failure.map_or(Ok(()), Err)?;
        }
        let bytes = self.arrived.pop_front().unwrap_or_default();
        Ok(bytes
            .as_chunks()
            .0
            .iter()
            .map(|word| u64::from_le_bytes(*word))
            .collect())
    }

    fn all_reduce(&mut self, rank: usize, size: usize, values: &mut [u64]) -> btl::Result<()> {
        let len = values.len();
        let chunk = |index: usize| len * (index % size) / size..len * (index % size + 1) / size;
        // Each chunk goes round twice: first it gathers the sum, then it hands the sum out.
        for step in 0..2 * (size - 1) {
            let sending = rank + 2 * size - step;
            let received = self.shift(&values[chunk(sending)])?;
            for (value, theirs) in values[chunk(sending - 1)].iter_mut().zip(received) {
                *value = if step < size - 1 {
                    *value + theirs
                } else {
                    theirs
                };
            }
        }
        Ok(())
    }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let len: u64 = std::env::args()
        .nth(1)
        .map_or(Ok(1_000_000), |text| text.parse())?;
    let mut job = bootstrap::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    let mut node = Node::builder()
        .with(Loopback)
        .with(Sm)
        .with(OpenIb)
        .with(Tcp)
        .open()?;
    let next = node.add_procs(&job.exchange(node.address())?)?[(rank + 1) % size];
    let mut ring = Ring {
        node,
        next,
        arrived: VecDeque::new(),
    };

    let mut values: Vec<u64> = (0..len).map(|index| index * (rank as u64 + 1)).collect();
    ring.all_reduce(rank, size, &mut values)?;
    println!(
        "rank {rank}: the sums add up to {}",
        values.iter().sum::<u64>()
    );
    Ok(ring.node.close()?)
}
