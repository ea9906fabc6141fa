//! A ring all-reduce in place: every rank ends with the element-wise sum of all ranks' arrays.
//!
//! ```text
//! btl-harness run -n 4 -- target/debug/examples/all_reduce [ELEMENTS]
//! ```

use btl::{Node, Peer, Tag, bootstrap};
use btl_loopback::Loopback;
use btl_openib::OpenIb;
use btl_sm::Sm;
use btl_tcp::Tcp;
use bytemuck::{cast_slice, cast_slice_mut};

const CHUNK: Tag = Tag::new(1);

fn all_reduce(node: &mut Node, peers: &[Peer], rank: usize, values: &mut [f64]) -> btl::Result<()> {
    let (size, len) = (peers.len(), values.len());
    let (previous, next) = (peers[(rank + size - 1) % size], peers[(rank + 1) % size]);
    let mut shift = |outgoing: &[f64], incoming: &mut [f64]| {
        node.scope(None, |scope| {
            scope.receive(previous, CHUNK, cast_slice_mut(incoming))?;
            scope.send(next, CHUNK, cast_slice(outgoing))
        })
    };
    let chunk = |index: usize| len * (index % size) / size..len * (index % size + 1) / size;
    let mut addends = vec![0.0; len.div_ceil(size)];
    // Each chunk goes round twice: first it gathers the sum, then it hands the sum out.
    for step in 0..2 * (size - 1) {
        let sending = rank + 2 * size - step;
        let chunks = values.get_disjoint_mut([chunk(sending), chunk(sending - 1)]);
        let [outgoing, incoming] = chunks.expect("two chunks do not overlap");
        if step < size - 1 {
            shift(outgoing, &mut addends)?;
            (incoming.iter_mut().zip(&addends)).for_each(|(sum, addend)| *sum += addend);
        } else {
            shift(outgoing, incoming)?;
        }
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let len: u32 = std::env::args()
        .nth(1)
        .map_or(Ok(1_000_000), |text| text.parse())?;
    let mut job = bootstrap::from_env()?;
    let rank = job.rank();
    let mut node = Node::builder()
        .with(Loopback)
        .with(Sm)
        .with(OpenIb)
        .with(Tcp)
        .open()?;
    let peers = node.add_procs(&job.exchange(node.address())?)?;

    let mut values: Vec<f64> = (0..len)
        .map(|at| f64::from(at) * (rank + 1) as f64)
        .collect();
    all_reduce(&mut node, &peers, rank, &mut values)?;
    println!(
        "rank {rank}: the sums add up to {}",
        values.iter().sum::<f64>()
    );
    Ok(node.close()?)
}
