//! openib on a host that is set up in a particular way.

mod copies;

use std::os::unix::fs::PermissionsExt;
use std::process::Command;
use std::{env, fs};

use btl::{Event, Node, Tag};
use btl_openib::OpenIb;
use btl_tests::{Run, harness_path};

/// Runs the harness as an ordinary user who may lock only `limit` bytes.
fn with_locked_memory(limit: usize, arguments: &str) -> btl_tests::Finished {
    // That user may not be able to reach the build directory.
    let copy = env::temp_dir().join(format!(
        "btl-harness-{}-{}",
        std::process::id(),
        arguments.len()
    ));
    fs::copy(harness_path(), &copy).unwrap();
    fs::set_permissions(&copy, fs::Permissions::from_mode(0o755)).unwrap();
    let mut command = Command::new("prlimit");
    command.arg(format!("--memlock={limit}")).current_dir("/");
    if rustix::process::geteuid().is_root() {
        command.args([
            "setpriv",
            "--reuid=65534",
            "--regid=65534",
            "--clear-groups",
        ]);
    }
    command.arg(&copy).args(arguments.split_whitespace());
    let finished = command.env("BTL_OPENIB_CONTROL_IF_INCLUDE", "lo").run();
    fs::remove_file(copy).unwrap();
    finished
}

#[test]
fn a_tiny_locked_memory_limit_is_explained_and_the_next_transport_used() {
    let run = with_locked_memory(
        64 << 10,
        "pingpong --btl openib,tcp --sizes 8 --seconds 0.1 --json",
    );
    let run = run
        .success()
        .says("limit: 65536 bytes")
        .says("Needed:")
        .says("ulimit -l");
    assert_eq!(run.rows()[0]["btl"], "tcp");
}

#[test]
fn with_no_other_transport_the_limit_is_the_error() {
    let run = with_locked_memory(64 << 10, "pingpong --btl openib --sizes 8");
    run.exits(1).says("the locked-memory limit is 65536 bytes");
}

#[test]
fn a_logins_eight_mebibytes_are_enough_for_every_size() {
    let line = "pingpong --btl openib,tcp --sizes 8,60k,1m,16m --seconds 0.001 --verify --json";
    let run = with_locked_memory(8 << 20, line).success();
    let rows = run.rows();
    assert!(
        rows.len() == 4 && rows.iter().all(|row| row["btl"] == "openib"),
        "{run}"
    );
    assert_eq!(run.stderr.matches("] buffers fitted").count(), 1, "{run}");
    assert!(!run.stderr.contains("cannot register"), "{run}");
}

#[test]
fn the_table_of_copies_is_true() {
    let builder = || {
        Node::builder()
            .with(OpenIb)
            .param("openib.control_if_include", "lo")
    };
    copies::check_table("openib", &|| builder().open().unwrap());
}

/// A second soft-RoCE device. Only a throw-away guest is changed; a host must have two ports.
struct SecondDevice;

impl SecondDevice {
    fn add() -> Option<Self> {
        env::var_os("RXE_HOST")?;
        let script = "ip link add roce1 type dummy && ip addr add 10.77.2.1/24 dev roce1 && \
            ip link set roce1 mtu 9000 up && rdma link add rxe1 type rxe netdev roce1";
        Command::new("sh").args(["-c", script]).run().success();
        Some(Self)
    }
}

impl Drop for SecondDevice {
    fn drop(&mut self) {
        let script = "rdma link delete rxe1; ip link delete roce1";
        Command::new("sh").args(["-c", script]).run();
    }
}

/// librdmacm keeps devices open until its process ends, and an open one cannot be deleted.
#[test]
fn a_large_message_is_striped_over_two_devices() {
    const INNER: &str = "BTL_TEST_DEVICES_READY";
    if env::var_os(INNER).is_some() {
        return stripe();
    }
    let _device = SecondDevice::add();
    let mut inner = Command::new(env::current_exe().unwrap());
    inner.args(["striped_over_two", "--nocapture"]);
    inner.env(INNER, "1").run().success().says("with rdmacm");
}

fn stripe() {
    let message: Vec<u8> = (0..4 << 20).map(|i: u32| (i % 251) as u8).collect();
    for method in ["socket", "rdmacm"] {
        let [mut sender, mut receiver] = [(); 2].map(|()| {
            let builder = Node::builder()
                .with(OpenIb)
                .param("openib.cpc_include", method);
            builder
                .param("openib.control_if_include", "lo")
                .open()
                .unwrap()
        });
        let peer = sender.add_procs(&[receiver.address().clone()]).unwrap()[0];
        receiver.add_procs(&[sender.address().clone()]).unwrap();
        sender
            .send_owned(peer, Tag::new(1), message.clone())
            .unwrap();
        sender.send(peer, Tag::new(1), b"after").unwrap();

        let mut arrived = Vec::new();
        while arrived.len() < 2 {
            for node in [&mut sender, &mut receiver] {
                node.progress(|event| match event {
                    Event::Message(message) => arrived.push(message.into_vec()),
                    Event::Lost { error, .. } => panic!("{error}"),
                    _ => {}
                })
                .unwrap();
            }
        }
        assert!(arrived == [&message[..], b"after"]);
        let counters = receiver.transports().remove(0).counters;
        let rails = counters
            .iter()
            .filter(|(name, _)| name.starts_with("bytes."));
        let used = rails.filter(|(_, bytes)| *bytes >= 64 << 10).count();
        eprintln!("with {method}: {counters:?}");
        assert!(used >= 2);
    }
}
