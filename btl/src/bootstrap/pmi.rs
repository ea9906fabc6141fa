//! The PMI-1 wire protocol: lines of `key=value` words, one answer to each request.

use std::ops::RangeInclusive;
use std::os::fd::OwnedFd;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::buffered_socket::BufferedSocket;
use super::exit::{Ending, ExitHook, await_output};
use super::job::{Backend, Gathered, check_room};
use super::{BootstrapError, Job, Launcher, Result};

const LONGEST_REPLY: usize = 64 * 1024;
/// Launchers read a request into 1024 bytes, whatever lengths they advertise. These three leave
/// room for the other words of a put.
const LONGEST_VALUE: usize = 640;
const LONGEST_SPACE: usize = 256;
const LONGEST_KEY: usize = 64;
/// Hex digits of the length that precedes a contribution.
const LENGTH_DIGITS: usize = 8;

pub(super) fn join(
    socket: Arc<OwnedFd>,
    rank: usize,
    size: usize,
    timeout: Duration,
) -> Result<Job> {
    let mut pmi = Pmi {
        connection: BufferedSocket::sharing(socket),
        timeout,
        rank,
        size,
        space: String::new(),
        piece: 0,
        longest_key: 0,
        collective_number: 0,
        gathering: false,
    };
    let welcome = pmi.request(
        "cmd=init pmi_version=1 pmi_subversion=1",
        "response_to_init",
    );
    let welcome = welcome.map_err(|error| match pmi.connection.pump() {
        Err(_) => BootstrapError::LauncherUsedUp,
        Ok(()) => error,
    })?;
    // The launcher's reply decides the version, but may omit it.
    if welcome
        .field("pmi_version")
        .is_ok_and(|version| version != "1")
    {
        return Err(welcome.unexpected("pmi_version=1"));
    }
    let limits = pmi.request("cmd=get_maxes", "maxes")?;
    pmi.piece = limits.longest("vallen_max", LENGTH_DIGITS..=LONGEST_VALUE)?;
    pmi.longest_key = limits.longest("keylen_max", 1..=LONGEST_KEY)?;
    let name = pmi.request("cmd=get_my_kvsname", "my_kvsname")?;
    pmi.space = name.field("kvsname")?.to_owned();
    if pmi.space.len() > LONGEST_SPACE {
        return Err(name.unexpected(&format!("a kvsname of up to {LONGEST_SPACE} bytes")));
    }
    Ok(Job::new(Launcher::Pmi1, rank, size, pmi))
}

struct Pmi {
    connection: BufferedSocket,
    timeout: Duration,
    rank: usize,
    size: usize,
    /// The job's key-value space.
    space: String,
    /// Characters in each value.
    piece: usize,
    longest_key: usize,
    /// A key can be put only once, so each collective has its own.
    collective_number: u64,
    gathering: bool,
}

impl Pmi {
    fn request(&mut self, request: &str, answer: &str) -> Result<Reply> {
        self.connection.send(format!("{request}\n").into());
        let deadline = Instant::now() + self.timeout;
        while let Some(left) = deadline.checked_duration_since(Instant::now()) {
            if let Some(reply) = self.receive(answer, left)? {
                return Ok(reply);
            }
        }
        let timeout = self.timeout;
        Err(fault(format!(
            "the launcher sent no {answer} in {timeout:?}"
        )))
    }

    fn receive(&mut self, answer: &str, max_wait: Duration) -> Result<Option<Reply>> {
        if !self.connection.input.contains(&b'\n') {
            self.connection.pump_within(max_wait).map_err(|cause| {
                fault(format!(
                    "lost the launcher while waiting for {answer}: {cause}"
                ))
            })?;
        }
        match self.connection.input.iter().position(|&byte| byte == b'\n') {
            Some(end) => Reply::parse(&self.connection.input.split_to(end + 1), answer).map(Some),
            None if self.connection.input.len() > LONGEST_REPLY => Err(fault(format!(
                "a reply is longer than {LONGEST_REPLY} bytes"
            ))),
            None => Ok(None),
        }
    }

    /// A launcher may cut a key that is too long, and two pieces would then share one.
    fn place(&self, rank: usize, piece: usize) -> Result<String> {
        let (key, longest) = (
            format!("btl-{}-{rank}-{piece}", self.collective_number),
            self.longest_key,
        );
        if key.len() > longest {
            return Err(fault(format!(
                "the key {key} is longer than the {longest} bytes of the launcher's keylen_max"
            )));
        }
        Ok(format!("kvsname={} key={key}", self.space))
    }

    fn publish(&mut self, bytes: &[u8]) -> Result<()> {
        let text = encode(bytes);
        for (index, start) in (0..text.len()).step_by(self.piece).enumerate() {
            let value = &text[start..text.len().min(start + self.piece)];
            let put = format!("cmd=put {} value={value}", self.place(self.rank, index)?);
            self.request(&put, "put_result")?;
        }
        Ok(())
    }

    fn fetch(&mut self, rank: usize) -> Result<Vec<u8>> {
        let mut text = String::new();
        let mut index = 0;
        loop {
            let get = format!("cmd=get {}", self.place(rank, index)?);
            let reply = self.request(&get, "get_result")?;
            text.push_str(reply.field("value")?);
            match decode(&text) {
                Decoded::Whole(bytes) => return Ok(bytes),
                Decoded::Partial => index += 1,
                Decoded::Invalid => return Err(reply.unexpected(&format!("rank {rank}'s value"))),
            }
        }
    }
}

impl Backend for Pmi {
    fn enter(&mut self, contribution: Option<&[u8]>) -> Result<()> {
        self.collective_number += 1;
        self.gathering = contribution.is_some();
        if let Some(bytes) = contribution {
            self.publish(bytes)?;
        }
        self.connection.send("cmd=barrier_in\n".into());
        Ok(())
    }

    fn poll(&mut self, max_wait: Duration) -> Result<Option<Gathered>> {
        if self.receive("barrier_out", max_wait)?.is_none() {
            return Ok(None);
        }
        let ranks = 0..if self.gathering { self.size } else { 0 };
        let fetch = |rank| {
            check_room(0).map_err(BootstrapError::system("gather from the ranks"))?;
            self.fetch(rank)
        };
        ranks.map(fetch).collect::<Result<_>>().map(Some)
    }

    fn exit_hook(&self) -> Option<ExitHook> {
        let mut last = Self {
            connection: BufferedSocket::sharing(Arc::clone(&self.connection.socket)),
            space: String::new(),
            ..*self
        };
        Some(Box::new(move |ending| match ending {
            Ending::Success => drop(last.request("cmd=finalize", "finalize_ack")),
            Ending::Failure(status) => {
                await_output();
                last.connection
                    .send(format!("cmd=abort exitcode={status}\n").into());
            }
        }))
    }
}

fn fault(problem: String) -> BootstrapError {
    let protocol = "PMI-1";
    BootstrapError::Protocol { protocol, problem }
}

struct Reply(String);

impl Reply {
    /// Accepts only a successful reply of the kind `answer`. Success may omit `rc`.
    fn parse(line: &[u8], answer: &str) -> Result<Self> {
        let reply = Self(String::from_utf8_lossy(line).trim().to_owned());
        let succeeded = reply.field("rc").map_or(true, |code| code == "0");
        if reply.field("cmd").is_ok_and(|kind| kind == answer) && succeeded {
            Ok(reply)
        } else {
            Err(reply.unexpected(&format!("a successful {answer}")))
        }
    }

    fn field(&self, name: &str) -> Result<&str> {
        let mut words = self.0.split_ascii_whitespace();
        words
            .find_map(|word| word.strip_prefix(name)?.strip_prefix('='))
            .filter(|value| !value.is_empty())
            .ok_or_else(|| self.unexpected(name))
    }

    /// The length to use within `wanted`, given a limit that counts a terminating NUL.
    fn longest(&self, limit: &str, wanted: RangeInclusive<usize>) -> Result<usize> {
        match self.field(limit)?.parse::<usize>() {
            Ok(limit) if limit > *wanted.start() => Ok((limit - 1).min(*wanted.end())),
            _ => Err(self.unexpected(&format!("a usable {limit}"))),
        }
    }

    fn unexpected(&self, wanted: &str) -> BootstrapError {
        let start: String = self.0.chars().take(200).collect();
        fault(format!(
            "expected {wanted}, but the launcher said {start:?}"
        ))
    }
}

fn encode(bytes: &[u8]) -> String {
    format!("{:0LENGTH_DIGITS$x}{}", bytes.len(), hex::encode(bytes))
}

#[derive(Debug, PartialEq)]
enum Decoded {
    Whole(Vec<u8>),
    Partial,
    Invalid,
}

fn decode(text: &str) -> Decoded {
    let Some((length, digits)) = text.split_at_checked(LENGTH_DIGITS) else {
        return Decoded::Invalid;
    };
    match usize::from_str_radix(length, 16) {
        Ok(length) if length > Job::MAX_CONTRIBUTION => Decoded::Invalid,
        Ok(length) if digits.len() < 2 * length => Decoded::Partial,
        Ok(length) if digits.len() == 2 * length => {
            hex::decode(digits).map_or(Decoded::Invalid, Decoded::Whole)
        }
        _ => Decoded::Invalid,
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::os::unix::net::UnixStream;

    use super::*;

    const WELCOME: &str = "cmd=response_to_init pmi_version=1 pmi_subversion=1 rc=0\n\
        cmd=maxes kvsname_max=256 keylen_max=64 vallen_max=11\n\
        cmd=my_kvsname kvsname=job\n";

    /// Gathers three bytes from a launcher that says `script` and then falls silent.
    fn gather_against(script: &str) -> Result<Gathered> {
        let (ours, mut launcher) = UnixStream::pair().unwrap();
        launcher.write_all(script.as_bytes()).unwrap();
        join(Arc::new(ours.into()), 0, 1, Duration::from_millis(200))?.all_gather(&[1, 2, 255])
    }

    #[test]
    fn a_value_longer_than_the_launchers_limit_travels_in_pieces() {
        let script = format!(
            "{WELCOME}cmd=put_result rc=0\ncmd=put_result rc=0\ncmd=barrier_out\n\
             cmd=get_result rc=0 value=0000000301\ncmd=get_result rc=0 msg=ok value=02ff\n"
        );
        assert_eq!(gather_against(&script).unwrap(), [[1, 2, 255]]);
    }

    #[test]
    fn refusal_nonsense_and_silence_are_named() {
        let refused = format!("{WELCOME}cmd=put_result rc=-1 msg=out_of_memory\n");
        let endless = "x".repeat(LONGEST_REPLY + 1);
        for (script, named) in [
            (refused.as_str(), "out_of_memory"),
            ("\u{1b}[2J\n", r#""\u{1b}[2J""#),
            (
                "cmd=response_to_init\ncmd=maxes vallen_max=0\n",
                "vallen_max",
            ),
            (endless.as_str(), "longer than"),
            ("", "sent no response_to_init"),
        ] {
            let error = gather_against(script).unwrap_err().to_string();
            assert!(error.contains(named), "{error}");
        }
    }

    #[test]
    fn replies_may_have_any_order_more_space_and_more_words() {
        let script = "rc=0  cmd=response_to_init\n\
            vallen_max=1024\tkeylen_max=64 cmd=maxes novel=1\n\
            cmd=my_kvsname rc=0 kvsname=7.0\ncmd=put_result msg=success\ncmd=barrier_out rc=0\n\
            cmd=get_result value=000000030102ff found=TRUE \n";
        assert_eq!(gather_against(script).unwrap(), [[1, 2, 255]]);
    }

    #[test]
    fn terms_that_cannot_be_kept_are_refused() {
        let long_name = format!("kvsname={}", "j".repeat(LONGEST_SPACE + 1));
        for (usual, odd, named) in [
            ("pmi_version=1", "pmi_version=2", "expected pmi_version=1"),
            ("keylen_max=64", "keylen_max=9", "btl-1-0-0 is longer"),
            ("kvsname=job", &long_name, "a kvsname of up to"),
        ] {
            let error = gather_against(&WELCOME.replace(usual, odd)).unwrap_err();
            assert!(error.to_string().contains(named), "{error}");
        }
    }

    #[test]
    fn damaged_values_are_invalid() {
        assert_eq!(decode(&encode(&[])), Decoded::Whole(vec![]));
        for text in [
            "",
            "0000",
            "ffffffff",
            "00000001zz",
            "00000001aabb",
            "00000002aéa",
        ] {
            assert_eq!(decode(text), Decoded::Invalid, "{text}");
        }
    }
}
