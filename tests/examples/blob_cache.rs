//! A blob cache on tokio, with a memory budget.
//!
//! ```sh
//! export BTL_KEY=$(openssl rand -hex 16)
//! blob_cache 127.0.0.1:7000 serve 4g &
//! blob_cache 127.0.0.1:7000 put weights model.bin
//! blob_cache 127.0.0.1:7000 get weights copy.bin 500    # gives up after 500 ms, and tries again
//! ```
//!
//! Requests are short messages. The server pulls a value from the client's memory only once the
//! budget has room for it, and keeps it in a registered buffer that all readers share. A client may
//! cancel or die at any point: its transfer ends with an error, which frees its part of the budget.

use std::collections::HashMap;
use std::sync::{Arc, Mutex};
use std::time::{Duration, Instant};

use btl::service::{Client, Service};
use btl::shared::{AsyncNode, Delivery};
use btl::{Access, Buffer, Node, Peer, RegionKey, Tag};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;

/// A request's header is its number and the name. An answer's is the number.
const GET: Tag = Tag::new(1);
/// Its payload is the key of a region that holds the value.
const PUT: Tag = Tag::new(2);
const DONE: Tag = Tag::new(3);
/// Its payload says why.
const FAILED: Tag = Tag::new(4);

const MAX_VALUE: usize = 1 << 30;
/// The budget is counted in these.
const PAGE: usize = 4096;
/// A client that holds up its transfer for longer is cut off.
const PATIENCE: Duration = Duration::from_secs(60);

#[tokio::main]
async fn main() -> Result<()> {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let arguments: Vec<&str> = arguments.iter().map(String::as_str).collect();
    let key = std::env::var("BTL_KEY").map_err(|_| "set BTL_KEY")?;
    let builder = Node::builder()
        .with(btl_sm::Sm)
        .with(btl_openib::OpenIb)
        .with(btl_tcp::Tcp);
    match arguments[..] {
        [address, "serve", budget] => {
            // Values come by `get`, so no client can make the server allocate by sending.
            let node = AsyncNode::new(builder.param("btl.allocation_limit", "64k").open()?)?;
            println!(
                "listening at {}",
                node.listen(address, Service::new(key)).await?
            );
            serve(node, btl::params::parse_size(budget)?).await
        }
        [
            address,
            verb @ ("get" | "put"),
            name,
            file,
            ref patience @ ..,
        ] => {
            let node = AsyncNode::new(builder.open()?)?;
            let server = node.connect_to(address, Client::new(key)).await?;
            println!("connected");
            let mut cache = Connection {
                node,
                server,
                requests: 0,
            };
            if let [millis] = patience {
                let patience = Duration::from_millis(millis.parse()?);
                match timeout(patience, cache.copy(verb, name, file)).await {
                    Ok(copied) => return copied.and(Ok(cache.node.close().await?)),
                    Err(_) => println!("cancelled"),
                }
            }
            cache.copy(verb, name, file).await?;
            Ok(cache.node.close().await?)
        }
        _ => {
            Err("usage: HOST:PORT (serve BUDGET | put NAME FILE [MS] | get NAME FILE [MS])".into())
        }
    }
}

/// A client's side. Any call may be cancelled, and the next still works.
struct Connection {
    node: AsyncNode,
    server: Peer,
    requests: u64,
}

impl Connection {
    async fn copy(&mut self, verb: &str, name: &str, file: &str) -> Result<()> {
        match verb {
            "put" => self.put(name, std::fs::read(file)?).await,
            _ => Ok(std::fs::write(
                file,
                self.ask(GET, name, Vec::new()).await?,
            )?),
        }
    }

    async fn put(&mut self, name: &str, value: Vec<u8>) -> Result<()> {
        // Dropping the region revokes it, and so the server's transfer.
        let region = self.node.register_region(value, Access::READ)?;
        self.ask(PUT, name, region.key().to_bytes().to_vec())
            .await
            .map(drop)
    }

    async fn ask(&mut self, tag: Tag, name: &str, payload: Vec<u8>) -> Result<Vec<u8>> {
        self.requests += 1;
        let number = self.requests.to_le_bytes();
        let header = [&number, name.as_bytes()].concat();
        self.node
            .send_with_header(self.server, tag, &header, payload)
            .await?;
        loop {
            match self.node.recv_from(self.server).await? {
                Delivery::Message {
                    tag, header, data, ..
                } if header == number => {
                    return match tag {
                        DONE => Ok(data),
                        _ => Err(String::from_utf8_lossy(&data).into()),
                    };
                }
                Delivery::Lost { error, .. } | Delivery::Dropped { error, .. } => Err(error)?,
                // The answer to a request that was cancelled.
                _ => {}
            }
        }
    }
}

struct Cache {
    entries: Mutex<HashMap<Vec<u8>, Entry>>,
    budget: Arc<Semaphore>,
    limit: usize,
}

struct Entry {
    value: Buffer,
    /// Readers hold it too, since an evicted value stays in memory until they are done.
    pages: Arc<OwnedSemaphorePermit>,
    used: Instant,
}

impl Cache {
    fn look_up(&self, name: &[u8]) -> Option<(Buffer, Arc<OwnedSemaphorePermit>)> {
        let mut entries = self.entries.lock().unwrap();
        let entry = entries.get_mut(name)?;
        entry.used = Instant::now();
        Some((entry.value.share(), Arc::clone(&entry.pages)))
    }

    /// Evicts the values that were used longest ago, and then waits for transfers to end.
    async fn reserve(&self, len: usize) -> Result<OwnedSemaphorePermit> {
        if len > self.limit {
            return Err(format!("a value has at most {} bytes", self.limit).into());
        }
        let mut patience = Duration::ZERO;
        loop {
            let pages =
                Arc::clone(&self.budget).acquire_many_owned(len.div_ceil(PAGE).max(1) as u32);
            if let Ok(pages) = timeout(patience, pages).await {
                return Ok(pages?);
            }
            let mut entries = self.entries.lock().unwrap();
            match entries
                .iter()
                .min_by_key(|it| it.1.used)
                .map(|it| it.0.clone())
            {
                Some(oldest) => drop(entries.remove(&oldest)),
                None => patience = Duration::from_millis(100),
            }
        }
    }

    async fn store(&self, node: &AsyncNode, client: Peer, name: &[u8], key: &[u8]) -> Result<()> {
        let key = RegionKey::from_bytes(key)?;
        let len = usize::try_from(key.len())?;
        let pages = Arc::new(self.reserve(len).await?);
        let value = node
            .get(client, &key, 0, Buffer::register(vec![0; len]))
            .await?;
        let used = Instant::now();
        (self.entries.lock().unwrap()).insert(name.to_vec(), Entry { value, pages, used });
        Ok(())
    }

    async fn answer(&self, node: &AsyncNode, request: Delivery) -> Result<()> {
        let Delivery::Message {
            peer,
            tag,
            header,
            data,
            ..
        } = request
        else {
            return Ok(());
        };
        let (number, name) = header.split_at_checked(8).ok_or("a short header")?;
        let outcome = match tag {
            GET => self
                .look_up(name)
                .map(Some)
                .ok_or("there is no such value".into()),
            PUT => self.store(node, peer, name, &data).await.map(|()| None),
            _ => Err("an unknown request".into()),
        };
        let (tag, payload, _pages) = match outcome {
            Ok(Some((value, pages))) => (DONE, value, Some(pages)),
            Ok(None) => (DONE, Buffer::default(), None),
            Err(error) => (FAILED, error.to_string().into_bytes().into(), None),
        };
        Ok(node
            .send_with_header(peer, tag, number, payload)
            .await
            .map(drop)?)
    }
}

async fn serve(node: AsyncNode, budget: usize) -> Result<()> {
    let cache = Arc::new(Cache {
        entries: Mutex::default(),
        budget: Arc::new(Semaphore::new(budget / PAGE)),
        limit: MAX_VALUE.min(budget / PAGE * PAGE),
    });
    loop {
        let (client, _) = node.accept_client().await?;
        let (node, cache) = (node.clone(), Arc::clone(&cache));
        tokio::spawn(async move {
            // It fails once the client has gone, and all that it sent has been taken.
            while let Ok(request) = node.recv_from(client).await {
                if !matches!(
                    timeout(PATIENCE, cache.answer(&node, request)).await,
                    Ok(Ok(()))
                ) {
                    let _ = node.abort(client);
                }
            }
        });
    }
}
