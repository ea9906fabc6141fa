//! Times the handles for threads and tasks beside the sockets that they stand in for.
//!
//! `btl-harness run -n 2 --btl sm -- handle_race [--workers N] [--rounds N] [ROW...]`
//!
//! Each round times every contender once. A ratio is the median of the rounds' ratios.

use std::io::{Read, Write};
use std::os::fd::OwnedFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::net as unix;
use std::time::Instant;

use btl::bootstrap::Job;
use btl::shared::{AsyncNode, SharedNode};
use btl::{Bytes, Node, Peer, Tag};
use http_body_util::{BodyExt, Empty, Full};
use hyper::client::conn::http1 as client;
use hyper::server::conn::http1 as server;
use hyper::{Request, Response};
use hyper_util::rt::TokioIo;
use tokio::io::{AsyncRead, AsyncWrite};
use tokio::runtime::Runtime;
use tokio::task::JoinSet;

type Result<T> = std::result::Result<T, Box<dyn std::error::Error + Send + Sync>>;
type Connection = client::SendRequest<Empty<Bytes>>;

const TAG: Tag = Tag::new(1);
const TRIPS: u32 = 2000;

/// The name, the connections, the body's length, and the requests on each connection in a round.
const HTTP_ROWS: [(&str, usize, usize, usize); 5] = [
    ("http-64", 1, 64, 500),
    ("http-64k", 1, 64 << 10, 200),
    ("http-1m", 1, 1 << 20, 40),
    ("http-64-x16", 16, 64, 100),
    ("http-1m-x16", 16, 1 << 20, 4),
];

struct Race {
    job: Job,
    runtime: Runtime,
    rounds: usize,
}

fn main() -> Result<()> {
    let (mut workers, mut rounds, mut rows) = (0, 21, Vec::new());
    let mut arguments = std::env::args().skip(1);
    while let Some(argument) = arguments.next() {
        match argument.as_str() {
            "--workers" => workers = arguments.next().unwrap_or_default().parse()?,
            "--rounds" => rounds = arguments.next().unwrap_or_default().parse()?,
            _ => rows.push(argument),
        }
    }
    let runtime = match workers {
        0 => tokio::runtime::Builder::new_current_thread()
            .enable_all()
            .build(),
        _ => tokio::runtime::Builder::new_multi_thread()
            .worker_threads(workers)
            .enable_all()
            .build(),
    };
    let (job, runtime) = (btl::bootstrap::from_env()?, runtime?);
    let mut race = Race {
        job,
        runtime,
        rounds,
    };
    let is_wanted = |row: &str| rows.is_empty() || rows.iter().any(|it| it == row);
    if race.leads() {
        println!("row          over        µs  Unix µs   TCP µs  to Unix   to TCP");
    }
    if is_wanted("node") {
        race.plain()?;
    }
    if is_wanted("threads") {
        race.threads()?;
    }
    if is_wanted("tasks") {
        race.tasks()?;
    }
    (HTTP_ROWS.into_iter().filter(|row| is_wanted(row.0))).try_for_each(|row| race.http(row))
}

/// The microseconds of half a round trip. Even steps are the leader's to send.
fn ping_pong(leads: bool, mut step: impl FnMut(bool) -> Result<()>) -> Result<f64> {
    let mut run = |trips: u32| (0..2 * trips).try_for_each(|at| step((at % 2 == 0) == leads));
    run(50)?;
    let start = Instant::now();
    run(TRIPS)?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * TRIPS))
}

impl Race {
    fn leads(&self) -> bool {
        self.job.rank() == 0
    }

    fn node(&mut self) -> Result<(Node, Peer, &'static str)> {
        let mut node = Node::builder().with(btl_sm::Sm).with(btl_tcp::Tcp).open()?;
        let peer = node.add_procs(&self.job.exchange(node.address())?)?[1 - self.job.rank()];
        let over = node.route(peer)?.transport.ok_or("no transport")?;
        Ok((node, peer, over))
    }

    /// A Unix and a TCP socket to the other rank.
    fn sockets(&mut self) -> Result<(unix::UnixStream, std::net::TcpStream)> {
        let tcp = std::net::TcpListener::bind("127.0.0.1:0")?;
        let name =
            |port: &[u8]| unix::SocketAddr::from_abstract_name([b"btl-race-", port].concat());
        let port = tcp.local_addr()?.port().to_string();
        let local = unix::UnixListener::bind_addr(&name(port.as_bytes())?)?;
        let port = &self.job.all_gather(port.as_bytes())?[0];
        let (local, tcp) = match self.leads() {
            true => (local.accept()?.0, tcp.accept()?.0),
            false => (
                unix::UnixStream::connect_addr(&name(port)?)?,
                std::net::TcpStream::connect(format!("127.0.0.1:{}", str::from_utf8(port)?))?,
            ),
        };
        tcp.set_nodelay(true)?;
        Ok((local, tcp))
    }

    /// Races 8-byte round trips against blocking sockets.
    fn against_sockets(
        &mut self,
        label: (&str, &str),
        mut ours: impl FnMut(&Runtime) -> Result<f64>,
    ) -> Result<()> {
        let (leads, (local, tcp)) = (self.leads(), self.sockets()?);
        let sockets = [OwnedFd::from(local), tcp.into()].map(std::fs::File::from);
        let theirs = |mut socket: &std::fs::File| {
            ping_pong(leads, |sends| match sends {
                true => Ok(socket.write_all(&[0; 8])?),
                false => Ok(socket.read_exact(&mut [0; 8])?),
            })
        };
        let round = |_| {
            Ok([
                ours(&self.runtime)?,
                theirs(&sockets[0])?,
                theirs(&sockets[1])?,
            ])
        };
        let times = (0..self.rounds).map(round).collect::<Result<Vec<_>>>()?;
        self.report(label, &times);
        Ok(())
    }

    fn plain(&mut self) -> Result<()> {
        let (leads, (mut node, peer, over)) = (self.leads(), self.node()?);
        self.against_sockets(("node", over), |_| {
            ping_pong(leads, |sends| match sends {
                true => Ok(node.send(peer, TAG, &[0; 8])?),
                false => Ok(node.wait(None, |_| {}).map(drop)?),
            })
        })?;
        Ok(node.close()?)
    }

    fn threads(&mut self) -> Result<()> {
        let (leads, (node, peer, over)) = (self.leads(), self.node()?);
        let node = SharedNode::new(node)?;
        self.against_sockets(("threads", over), |_| {
            ping_pong(leads, |sends| match sends {
                true => Ok(node.send(peer, TAG, &[0; 8])?),
                false => Ok(node.recv().map(drop)?),
            })
        })?;
        Ok(node.close()?)
    }

    fn tasks(&mut self) -> Result<()> {
        let (leads, (node, peer, over)) = (self.leads(), self.node()?);
        let node = self.runtime.block_on(async { AsyncNode::new(node) })?;
        self.against_sockets(("tasks", over), |runtime| {
            let node = node.clone();
            runtime.block_on(runtime.spawn(async move {
                let mut start = Instant::now();
                for step in 0..2 * (50 + TRIPS) {
                    if step == 2 * 50 {
                        start = Instant::now();
                    }
                    match (step % 2 == 0) == leads {
                        true => node.send(peer, TAG, &[0; 8]).await?,
                        false => drop(node.recv().await?),
                    }
                }
                Ok(start.elapsed().as_secs_f64() * 1e6 / f64::from(2 * TRIPS))
            }))?
        })?;
        Ok(self.runtime.block_on(node.close())?)
    }

    /// Races hyper's HTTP/1, over streams and over tokio's sockets. Rank 1 serves.
    fn http(&mut self, (row, width, len, requests): (&str, usize, usize, usize)) -> Result<()> {
        let (leads, rounds, (node, peer, over)) = (self.leads(), self.rounds, self.node()?);
        let sockets = (0..width)
            .map(|_| self.sockets())
            .collect::<Result<Vec<_>>>()?;
        let race = async move {
            let (node, body) = (AsyncNode::new(node)?, Bytes::from(vec![7; len]));
            let (mut ways, mut tasks): ([Vec<Connection>; 3], _) = Default::default();
            let body = (!leads).then_some(&body);
            for (local, tcp) in sockets {
                local.set_nonblocking(true).and(tcp.set_nonblocking(true))?;
                let (local, tcp) = (
                    tokio::net::UnixStream::from_std(local)?,
                    tokio::net::TcpStream::from_std(tcp)?,
                );
                ways[0].extend(start_http(node.stream(peer, 0)?, body, &mut tasks).await?);
                ways[1].extend(start_http(local, body, &mut tasks).await?);
                ways[2].extend(start_http(tcp, body, &mut tasks).await?);
            }
            let mut times = vec![[0.0; 3]; if leads { rounds } else { 0 }];
            for round in &mut times {
                for (time, connections) in round.iter_mut().zip(&mut ways) {
                    let start = Instant::now();
                    let fetches = connections.drain(..).map(|it| fetch(it, len, requests));
                    let fetched = JoinSet::from_iter(fetches).join_all().await;
                    *time = start.elapsed().as_secs_f64() * 1e6 / (width * requests) as f64;
                    *connections = fetched.into_iter().collect::<Result<_>>()?;
                }
            }
            drop(ways);
            tasks
                .join_all()
                .await
                .into_iter()
                .collect::<hyper::Result<()>>()?;
            node.close().await?;
            Result::Ok(times)
        };
        let times = self.runtime.block_on(self.runtime.spawn(race))??;
        self.report((row, over), &times);
        Ok(())
    }

    fn report(&self, (row, over): (&str, &str), times: &[[f64; 3]]) {
        let median = |of: fn(&[f64; 3]) -> f64| {
            let mut all: Vec<_> = times.iter().map(of).collect();
            all.sort_by(f64::total_cmp);
            all[all.len() / 2]
        };
        if self.leads() && !times.is_empty() {
            let [ours, local, tcp] = [median(|it| it[0]), median(|it| it[1]), median(|it| it[2])];
            let [to_local, to_tcp] = [median(|it| it[0] / it[1]), median(|it| it[0] / it[2])];
            println!(
                "{row:12} {over:4} {ours:9.2} {local:8.2} {tcp:8.2} {to_local:8.3} {to_tcp:8.3}"
            );
        }
    }
}

/// Serves `body` on the connection or, with none, makes it a client's.
async fn start_http(
    io: impl AsyncRead + AsyncWrite + Unpin + Send + 'static,
    body: Option<&Bytes>,
    tasks: &mut JoinSet<hyper::Result<()>>,
) -> Result<Option<Connection>> {
    let Some(body) = body.cloned() else {
        let (connection, driver) = client::handshake(TokioIo::new(io)).await?;
        tasks.spawn(driver);
        return Ok(Some(connection));
    };
    let answer =
        move |_| std::future::ready(hyper::Result::Ok(Response::new(Full::new(body.clone()))));
    let service = hyper::service::service_fn(answer);
    tasks.spawn(server::Builder::new().serve_connection(TokioIo::new(io), service));
    Ok(None)
}

async fn fetch(mut connection: Connection, len: usize, requests: usize) -> Result<Connection> {
    for _ in 0..requests {
        connection.ready().await?;
        let response = connection.send_request(Request::new(Empty::new())).await?;
        let (mut body, mut got) = (response.into_body(), 0);
        while let Some(frame) = body.frame().await {
            got += frame?.data_ref().map_or(0, Bytes::len);
        }
        assert_eq!(got, len);
    }
    Ok(connection)
}
