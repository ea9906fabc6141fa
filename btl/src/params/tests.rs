use std::io::Write;
use std::net::{AddrParseError, Ipv4Addr};
use std::os::fd::AsRawFd;
use std::str::FromStr;
use std::time::Duration;

use super::*;

const SECOND: Duration = Duration::from_secs(1);

static LIMIT: Param<usize> = Param::size("pigeon.eager_limit", "12k", 64..=1 << 20, "");
static BIRDS: Param<u32> = Param::count("pigeon.birds", "8", 1..=5000, "");
static HOMING: Param<bool> = Param::flag("pigeon.homing", "false", "");
static NAME: Param<String> = Param::text("pigeon.name", "", "");
static FEED: Param<Vec<String>> = Param::list_of("pigeon.feed", "corn", &["corn", "peas"], "");
static LOFT: Param<Ipv4Addr> = Param::custom("pigeon.loft", "127.0.0.1", &Ipv4Addr::from_str, "");
static TIMEOUT: Param<Duration> = Param::duration(
    "btl.close_timeout",
    "30s",
    Duration::ZERO..=Duration::from_secs(3600),
    "",
);
static ALL: &[&dyn Declaration] = &[&LIMIT, &BIRDS, &HOMING, &NAME, &FEED, &LOFT, &TIMEOUT];

/// A file that has a path but leaves nothing behind.
struct Scratch(std::fs::File);

impl Scratch {
    fn new(content: impl AsRef<[u8]>) -> Self {
        let fd = rustix::fs::memfd_create("config", rustix::fs::MemfdFlags::CLOEXEC).unwrap();
        let mut file = std::fs::File::from(fd);
        file.write_all(content.as_ref()).unwrap();
        Self(file)
    }

    fn path(&self) -> String {
        format!("/proc/self/fd/{}", self.0.as_raw_fd())
    }
}

fn from_file(content: impl AsRef<[u8]>) -> Result<Params, ParamError> {
    let file = Scratch::new(content);
    Settings::new()
        .without_environment()
        .file(file.path())
        .resolve(ALL)
}

fn from_code(name: &str, value: &str) -> Result<Params, ParamError> {
    Settings::new()
        .without_environment()
        .set(name, value)
        .resolve(ALL)
}

fn from_variable(name: &str, value: &str) -> Result<Params, ParamError> {
    Settings::new().environment([(name, value)]).resolve(ALL)
}

#[track_caller]
fn assert_refused(result: Result<Params, ParamError>, expected: &str) {
    let message = result.unwrap_err().to_string();
    assert!(message.contains(expected), "{message}");
}

#[test]
fn later_sources_override_earlier_ones() {
    let site = Scratch::new("[pigeon]\nname = 'site'\nhoming = true\nbirds = 1\neager_limit = 64");
    let own = Scratch::new("\npigeon.name = 'own'\npigeon.birds = 2");
    let params = Settings::new()
        .set("pigeon.eager_limit", "2k")
        .file(own.path())
        .environment([
            ("BTL_CONFIG", site.path().as_str()),
            ("BTL_PIGEON_BIRDS", "3"),
            ("BTL_PIGEON_EAGER_LIMIT", "1k"),
        ])
        .resolve(ALL)
        .unwrap();
    assert_eq!(params.get(&TIMEOUT), 30 * SECOND);
    assert!(params.get(&HOMING));
    assert_eq!(params.get(&NAME), "own");
    assert_eq!(params.get(&BIRDS), 3);
    assert_eq!(params.get(&LIMIT), 2048);
    assert_eq!(params.origin(&TIMEOUT), Origin::Default);
    assert_eq!(
        params.origin(&NAME).to_string(),
        format!("{}, line 2", own.path())
    );
    assert_eq!(
        params.origin(&BIRDS).to_string(),
        "environment BTL_PIGEON_BIRDS"
    );
    assert_eq!(params.origin(&LIMIT), Origin::Code);
}

#[test]
fn sizes() {
    for text in [
        "65536", "64k", "64K", " 64 KiB ", "64kB", "0x10000", "65_536", "0.0625m", "65536.0",
    ] {
        assert_eq!(parse_size(text).unwrap(), 65536, "{text}");
    }
    let huge = "9".repeat(60);
    for text in [
        "",
        "k",
        "-1",
        "1,000",
        "1.000",
        "1.1k",
        "1e3",
        "4 k k",
        "0x",
        "16777216t",
        &huge,
    ] {
        assert!(parse_size(text).is_err(), "{text}");
    }
}

#[test]
fn durations_need_a_unit() {
    for (text, expected) in [("0", 0), ("1.5s", 1500), ("250 ms", 250), ("2min", 120_000)] {
        let params = from_variable("BTL_CLOSE_TIMEOUT", text).unwrap();
        assert_eq!(params.get(&TIMEOUT), Duration::from_millis(expected));
    }
    assert_refused(
        from_code("close_timeout", "30"),
        "such as 30s or 250ms; allowed: 0 to 1h",
    );
}

#[test]
fn a_bad_value_gets_what_is_allowed() {
    assert_refused(
        from_code("pigeon.eager_limit", "2m"),
        "out of range; allowed: 64 to 1m",
    );
    assert_refused(
        from_code("pigeon.birds", "-4"),
        "out of range; allowed: 1 to 5000",
    );
    assert_refused(from_code("pigeon.birds", "4294967297"), "out of range");
    assert_refused(from_code("pigeon.birds", "4k"), "expected a whole number");
    assert_refused(
        from_code("pigeon.feed", "corn,\x1bice"),
        r"`\u{1b}ice` is not one of corn, peas",
    );
}

#[test]
fn a_custom_error_keeps_its_type() {
    let Err(ParamError::Invalid {
        cause: ValueError::Custom(cause),
        ..
    }) = from_code("pigeon.loft", "x")
    else {
        panic!("the address was not refused by its parser");
    };
    assert!(cause.is::<AddrParseError>());
}

#[test]
fn an_unknown_name_gets_the_nearest() {
    assert_refused(from_code("pigeon.brids", "1"), "`pigeon.birds`");
    assert_refused(from_code("other.name", "1"), "`pigeon.name`");
    assert_refused(
        from_code("btl_pigeon_eager_limit", "1"),
        "`pigeon.eager_limit`",
    );
    assert_refused(from_file("birds = 1"), "`pigeon.birds`");
    assert_refused(
        from_file("[pigoen]\nbirds = 1"),
        "line 2); the nearest known is `pigeon.birds`",
    );
    assert_refused(from_variable("BTL_PIGEON_BIRD", "1"), "`BTL_PIGEON_BIRDS`");
    assert_refused(from_variable("BTL_PIGON_BIRDS", "1"), "`BTL_PIGEON_BIRDS`");
    assert_refused(
        from_variable("BTL_CLOSE_TIMOUT", "1s"),
        "`BTL_CLOSE_TIMEOUT`",
    );
}

#[test]
fn settings_for_other_programs_are_listed_and_skipped() {
    let site = Scratch::new("[openib]\ncq_size = 4");
    let path = site.path();
    let variables = [
        ("BTL_CONFIG", &*path),
        ("BTL_KEY", "secret"),
        ("BTL_RANK", "0"),
        ("BTL_OPENIB_MTU", "1"),
    ];
    let settings = Settings::new().environment(variables);
    let params = settings.resolve(ALL).unwrap();
    let ignored: Vec<_> = params.ignored().map(|(name, _)| name).collect();
    assert_eq!(ignored, ["openib.cq_size", "BTL_OPENIB_MTU"]);
    assert!(!format!("{settings:?}{params:?}").contains("secret"));
}

#[test]
fn declarations_are_checked_too() {
    static CLASH: Param<bool> = Param::flag("pigeon.birds", "true", "");
    static BAD: Param<bool> = Param::flag("pigeon.bad", "maybe", "");
    let settings = Settings::new().without_environment();
    assert_eq!(
        settings.resolve(&[&BIRDS, &BIRDS]).unwrap().iter().count(),
        1
    );
    assert_refused(settings.resolve(&[&BIRDS, &CLASH]), "two parameters");
    assert_refused(settings.resolve(&[&BAD]), "(default)");
    assert_eq!(Params::default().get(&BIRDS), 8);
}

#[test]
fn files_as_people_save_them_read_alike() {
    let clean = "# café\n[pigeon]\nbirds = 1000\neager_limit = \"64k\"\nhoming = true\nfeed = [\"corn\", \"peas\"]\n";
    let utf16 =
        |text: &str, bytes: fn(u16) -> [u8; 2]| text.encode_utf16().flat_map(bytes).collect();
    let marked = format!("\u{feff}{clean}");
    let variants: [Vec<u8>; 15] = [
        clean.into(),
        marked.clone().into(),
        clean.replace('\n', "\r\n").into(),
        clean.replace('\n', "\r").into(),
        utf16(&marked, u16::to_le_bytes),
        utf16(&marked, u16::to_be_bytes),
        format!("\u{feff}\u{feff}{marked}").into(),
        clean.chars().map(|latin1| latin1 as u8).collect(),
        clean.to_uppercase().into(),
        clean
            .replace(" = ", "\u{a0}=\u{a0}")
            .replace('\n', "\n\u{a0}")
            .into(),
        clean
            .replace("1000", "\"1000\"")
            .replace("true", "'yes'")
            .into(),
        clean.replace("1000", "0x3e8").replace("r_l", "r-l").into(),
        clean.replace("\"64k\"", "64 KiB # bare").into(),
        "pigeon.birds=1_000\n\"pigeon.eager_limit\"=65536\nPigeon.homing=1\npigeon.feed=corn, peas"
            .into(),
        "pigeon = { birds = 1000, eager_limit = '64K', homing = true, feed = 'corn,peas' }".into(),
    ];
    assert_refused(from_file(utf16(clean, u16::to_le_bytes)), "byte-order mark");
    for (index, variant) in variants.iter().enumerate() {
        let params = from_file(variant).unwrap_or_else(|error| panic!("variant {index}: {error}"));
        let read = (
            params.get(&BIRDS),
            params.get(&LIMIT),
            params.get(&HOMING),
            params.get(&FEED),
        );
        assert_eq!(
            read,
            (1000, 65536, true, vec!["corn".into(), "peas".into()]),
            "variant {index}"
        );
    }
}

#[test]
fn a_bad_file_gets_line_and_cause() {
    assert_refused(from_file("[pigeon]\r\n\r\nname = \"open"), "line 3: ");
    assert_refused(from_file("[pigeon]\nname = “curly”"), "line 2: ");
    assert_refused(
        from_file("[pigeon]\nbirds = 1\nbirds = 2"),
        "line 3: duplicate key",
    );
    assert_refused(
        from_file("[pigeon]\nbirds = 1\nBirds = 2"),
        "line 3: `pigeon.birds` is already set on line 2",
    );
    assert_refused(
        from_file("[pigeon]\nbirds = 1,000"),
        "line 2): expected a whole number",
    );
    assert_refused(from_file("[pigeon]\nbirds = [1]"), "expected one value");
    assert_refused(from_file("[pigeon]\nfeed = [['corn']]"), "plain values");
    assert_refused(from_file(b"[pigeon]\nname = 'caf\xe9'"), "UTF-8");
    assert_refused(
        from_file(format!("{}a = 1", "a.".repeat(100_000))),
        "configuration file",
    );
    assert_refused(from_file(format!("a = {}", "[".repeat(100_000))), "line 1");
    assert_refused(
        from_variable("BTL_CONFIG", "/dev/zero"),
        "larger than the limit",
    );
    assert_refused(
        from_variable("BTL_CONFIG", "/nonexistent/btl.toml"),
        "cannot be read",
    );
}
