//! btl's parameters as MCA parameters: `tcp.if_include` is `btl_rs_tcp_if_include`.

use std::ffi::{CStr, c_char};
use std::sync::atomic::{AtomicPtr, Ordering};

use btl::params::{Origin, Settings};
use btl::{Builder, Node};
use parking_lot::Mutex;

use crate::host::{self, c_string};

/// Where an MPI job needs another default than btl's. A rank that is alive and does not answer is
/// only computing.
const DEFAULTS: [(&str, &str); 2] = [("btl.close_timeout", "24h"), ("btl.connect_warning", "24h")];

struct Variable {
    name: &'static str,
    /// What it is with no MCA setting.
    otherwise: String,
    /// Open MPI keeps its own copy of the value here.
    value: &'static AtomicPtr<c_char>,
}

static VARIABLES: Mutex<Vec<Variable>> = Mutex::new(Vec::new());

fn transports() -> Builder {
    Node::builder()
        .with(btl_loopback::Loopback)
        .with(btl_sm::Sm)
        .with(btl_openib::OpenIb)
        .with(btl_tcp::Tcp)
}

#[unsafe(no_mangle)]
extern "C" fn rs_register_params() {
    // Opening the node reports a mistake in the environment.
    let plain = || transports().settings(Settings::new().without_environment());
    let params = transports().params().or_else(|_| plain().params());
    let params = params.expect("the defaults are valid");
    let register = |entry: &btl::params::Entry| {
        let name = entry.name();
        let ours = DEFAULTS.iter().find(|it| it.0 == name);
        let ours = ours.filter(|_| *entry.origin() == Origin::Default);
        let initial = c_string(ours.map_or(entry.value(), |it| it.1));
        let value = Box::leak(Box::new(AtomicPtr::new(initial.as_ptr().cast_mut())));
        let key = c_string(name.trim_start_matches("btl.").replace('.', "_"));
        let allowed = entry.range().unwrap_or_else(|| entry.kind().to_string());
        let help = c_string(format!(
            "{} ({allowed}; {})",
            entry.help(),
            entry.variable()
        ));
        // SAFETY: the call copies the three strings, and `value` is never freed.
        unsafe { host::rs_host_register_param(key.as_ptr(), help.as_ptr(), value.as_ptr()) };
        Variable {
            name,
            otherwise: entry.value().to_owned(),
            value,
        }
    };
    *VARIABLES.lock() = params.iter().map(register).collect();
}

/// A node with every transport, whose MCA settings override the environment.
pub(crate) fn builder() -> Builder {
    let mut builder = transports();
    for variable in VARIABLES.lock().iter() {
        let value = variable.value.load(Ordering::Relaxed);
        // SAFETY: it is null, or a string that Open MPI keeps until it closes the component.
        let value = (!value.is_null()).then(|| unsafe { CStr::from_ptr(value) });
        let value = value.unwrap_or_default().to_string_lossy();
        if value != variable.otherwise {
            builder = builder.param(variable.name, value);
        }
    }
    builder
}
