//! A halo exchange: heat spreads over a ring-shaped plate, of which each rank holds some rows.
//!
//! ```text
//! btl-harness run -n 4 -- target/debug/examples/halo [COLUMNS]
//! ```

use btl::{Node, Peer, Tag, bootstrap};
use btl_loopback::Loopback;
use btl_openib::OpenIb;
use btl_sm::Sm;
use btl_tcp::Tcp;
use bytemuck::{cast_slice, cast_slice_mut};

const UPWARD: Tag = Tag::new(1);
const DOWNWARD: Tag = Tag::new(2);

/// The rows of the whole plate.
const ROWS: usize = 12;
const STEPS: usize = 20;

/// One row of the next step, from three of this one.
fn relax(above: &[f64], row: &[f64], below: &[f64], next: &mut [f64]) {
    let columns = row.len();
    for (at, cell) in next.iter_mut().enumerate() {
        let beside = row[(at + 1) % columns] + row[(at + columns - 1) % columns];
        *cell = (above[at] + below[at] + beside) / 4.0;
    }
}

/// The first and last rows of `strip` are its halos: copies of the neighbours' edges.
fn step(
    node: &mut Node,
    [up, down]: [Peer; 2],
    strip: &mut [Vec<f64>],
    next: &mut [Vec<f64>],
) -> btl::Result<()> {
    let rows = strip.len();
    let [top, own @ .., bottom] = strip else {
        return Ok(());
    };
    let own = &*own;
    node.scope(None, |scope| {
        scope.receive(up, DOWNWARD, cast_slice_mut(top))?;
        scope.receive(down, UPWARD, cast_slice_mut(bottom))?;
        scope.send(up, UPWARD, cast_slice(&own[0]))?;
        scope.send(down, DOWNWARD, cast_slice(&own[own.len() - 1]))?;
        // The inner rows need no halo, so they are computed while the edges travel.
        for (three, next) in own.windows(3).zip(&mut next[2..]) {
            relax(&three[0], &three[1], &three[2], next);
            scope.progress()?;
        }
        Ok(())
    })?;
    for edge in [1, rows - 2] {
        relax(
            &strip[edge - 1],
            &strip[edge],
            &strip[edge + 1],
            &mut next[edge],
        );
    }
    Ok(())
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let columns: usize = std::env::args()
        .nth(1)
        .map_or(Ok(100_000), |text| text.parse())?;
    let mut job = bootstrap::from_env()?;
    let (rank, size) = (job.rank(), job.size());
    if size > ROWS {
        return Err(format!("{size} ranks cannot share {ROWS} rows").into());
    }
    let mut node = Node::builder()
        .with(Loopback)
        .with(Sm)
        .with(OpenIb)
        .with(Tcp)
        .open()?;
    let peers = node.add_procs(&job.exchange(node.address())?)?;
    let neighbours = [peers[(rank + size - 1) % size], peers[(rank + 1) % size]];

    let own = ROWS * rank / size..ROWS * (rank + 1) / size;
    let start = |row: usize| {
        (0..columns)
            .map(|at| ((row * row + at) % 97) as f64)
            .collect()
    };
    let mut strip: Vec<Vec<f64>> = (own.start..own.end + 2).map(start).collect();
    let mut next = strip.clone();
    for _ in 0..STEPS {
        step(&mut node, neighbours, &mut strip, &mut next)?;
        std::mem::swap(&mut strip, &mut next);
    }
    for (number, row) in own.zip(&strip[1..]) {
        println!("row {number:2}: {}", row.iter().sum::<f64>());
    }
    Ok(node.close()?)
}
