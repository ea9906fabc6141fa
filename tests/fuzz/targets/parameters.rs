//! Configuration files, the value of every parameter, and `openib.receive_queues` in particular.

#![no_main]

use std::os::fd::AsRawFd;

use btl::Node;
use btl::help::Help;
use btl::params::Settings;
use libfuzzer_sys::fuzz_target;
use rustix::fs::{MemfdFlags, memfd_create};

fn resolve(settings: Settings) -> Option<btl::params::Params> {
    let builder = Node::builder()
        .with(btl_sm::Sm)
        .with(btl_tcp::Tcp)
        .with(btl_openib::OpenIb);
    let builder = builder
        .help(Help::callback(|_| {}))
        .settings(settings.without_environment());
    let params = builder.params().inspect_err(|error| {
        assert!(!error.to_string().contains(['\x1b', '\r']), "{error:?}");
    });
    params
        .ok()
        .inspect(|params| drop(btl_openib::plan(params, 1 << 20)))
}

static NAMES: std::sync::LazyLock<Vec<String>> = std::sync::LazyLock::new(|| {
    let defaults = resolve(Settings::new()).unwrap();
    defaults
        .iter()
        .map(|entry| entry.name().to_string())
        .collect()
});

fuzz_target!(|input: &[u8]| {
    let [choice, rest @ ..] = input else { return };
    let text = String::from_utf8_lossy(rest);
    match choice {
        0..64 => resolve(Settings::new().set("openib.receive_queues", text)),
        64..128 => {
            let file = memfd_create("config", MemfdFlags::CLOEXEC).unwrap();
            rustix::io::write(&file, rest).unwrap();
            resolve(Settings::new().file(format!("/proc/self/fd/{}", file.as_raw_fd())))
        }
        _ => resolve(Settings::new().set(&NAMES[usize::from(*choice) % NAMES.len()], text)),
    };
});
