use std::sync::Arc;

use parking_lot::Mutex;

use crate::{Catalog, Help, Message, message, printable, show};

static TEST: Catalog = Catalog::new(
    "test",
    "\u{feff}# A comment.\r\n[port down]\r\n\r\nPort {port} of {device} is down.\r\n# {unused}\r\n\r\n  \
     Try {{up}} on {device}.\r\n\r\n[where]\nOn {host}.",
);

fn recorder() -> (Help, Arc<Mutex<Vec<Message>>>) {
    let shown = Arc::<Mutex<Vec<Message>>>::default();
    let sink = Arc::clone(&shown);
    (
        Help::callback(move |message| sink.lock().push(message.clone())),
        shown,
    )
}

#[test]
fn renders_values_braces_and_blank_lines() {
    let device: &str = "mlx5_{port}";
    let message = message!(TEST, "port down", device = *device, port = 2);
    assert_eq!(
        message.to_string(),
        "[test] port down\n  Port 2 of mlx5_{port} is down.\n\n    Try {up} on mlx5_{port}."
    );
    assert_eq!(message.field("port"), Some("2"));
}

#[test]
fn fills_in_the_host() {
    let host = std::fs::read_to_string("/proc/sys/kernel/hostname").unwrap();
    assert_eq!(
        message!(TEST, "where").text(),
        format!("On {}.", host.trim())
    );
}

#[test]
fn lists_topics() {
    let topics: Vec<_> = TEST.topics().collect();
    assert_eq!(topics.len(), 2);
    assert_eq!(
        (topics[1].name(), &*topics[1].template()),
        ("where", "On {host}.")
    );
}

#[test]
fn repeats_are_shown_once_and_counted() {
    let (help, shown) = recorder();
    for port in [1, 1, 2, 1] {
        show!(help.clone(), TEST, "port down", device = "rxe0", port);
    }
    assert_eq!(shown.lock().len(), 2);
    assert_eq!(help.count(&TEST, "port down"), 4);

    help.report_repeats();
    help.report_repeats();
    let shown = shown.lock();
    assert_eq!(shown.len(), 3);
    assert_eq!(
        (shown[2].topic(), shown[2].field("count")),
        ("repeats", Some("2"))
    );
}

#[test]
fn a_flood_of_one_topic_is_muted_and_others_are_not() {
    let (help, shown) = recorder();
    for port in 0..1000 {
        show!(&help, TEST, "port down", device = "rxe0", port);
    }
    show!(help, TEST, "where");
    let topics: Vec<_> = shown.lock().iter().map(Message::topic).collect();
    assert_eq!(topics[99..], ["port down", "too many messages", "where"]);
}

#[test]
fn values_stay_on_their_line_and_are_bounded() {
    let message = message!(TEST, "port down", device = "a\r\n\u{202e}\u{9b}é", port = 1);
    assert_eq!(message.field("device"), Some(r"a\r\n\u{202e}\u{9b}é"));
    assert_eq!(printable("x".repeat(1 << 20)), "x".repeat(4096) + "...");
}

#[test]
fn malformed_catalogs_name_line_and_cause() {
    for (source, expected) in [
        ("hello\n[a]\nb", "line 1: text before"),
        ("[a]\nb\n[ ]\nc", "line 3: a topic has no name"),
        ("[a]\n\n[b]\nc", "line 1: a topic has no text"),
        ("[a]\nb\n[c]", "line 3: a topic has no text"),
        ("[a]\n{b", "line 2: a brace"),
        ("[a]\n{é}", "line 2: a brace"),
        ("[a]\n{}", "line 2: a brace"),
        ("[a]\nb}", "line 2: a brace"),
    ] {
        let error = Catalog::validate(source).unwrap_err().to_string();
        assert!(error.starts_with(expected), "{source:?}: {error}");
    }
}

#[test]
#[should_panic = "help catalog `test` has [a] twice"]
fn a_topic_defined_twice_is_refused() {
    Catalog::new("test", "[a]\nb\n[a]\nc").__checked("a", &[]);
}
