//! Ping-pong: rank 0 greets every other rank, and each answers.
//!
//! ```text
//! btl-harness run -n 2 -- target/debug/examples/hello
//! ```

use btl::{Event, Node, Tag, bootstrap};
use btl_loopback::Loopback;
use btl_openib::OpenIb;
use btl_sm::Sm;
use btl_tcp::Tcp;

const PING: Tag = Tag::new(1);
const PONG: Tag = Tag::new(2);

fn main() -> Result<(), Box<dyn std::error::Error>> {
    let mut job = bootstrap::from_env()?;
    let mut node = Node::builder()
        .with(Loopback)
        .with(Sm)
        .with(OpenIb)
        .with(Tcp)
        .open()?;
    let peers = node.add_procs(&job.exchange(node.address())?)?;

    if job.rank() == 0 {
        for &peer in &peers[1..] {
            node.send(peer, PING, b"hello")?;
            let answer = receive(&mut node, PONG)?;
            let transport = node.route(peer)?.transport.unwrap_or("nothing");
            println!("{answer}, over {transport}");
        }
    } else {
        let answer = format!("{} from rank {}", receive(&mut node, PING)?, job.rank());
        node.send(peers[0], PONG, answer.as_bytes())?;
    }
    // Delivers what is still queued.
    Ok(node.close()?)
}

fn receive(node: &mut Node, tag: Tag) -> btl::Result<String> {
    let mut outcome = None;
    loop {
        node.wait(None, |event| match event {
            Event::Message(message) if message.tag() == tag => {
                outcome = Some(Ok(String::from_utf8_lossy(message.data()).into_owned()));
            }
            Event::Lost { error, .. } => outcome = Some(Err(error)),
            _ => {}
        })?;
        if let Some(outcome) = outcome {
            return outcome;
        }
    }
}
