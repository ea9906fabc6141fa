//! Opening and closing the module.

use btl::help::show;
use btl::params::parse_size;
use btl::{Event, Node};

use crate::host::{self, Code, EndpointId, Module};
use crate::state::{STATE, State};
use crate::{HELP, output, params};

/// Opens the node and publishes its address. Returns the longest message, or 0 if it has failed.
#[unsafe(no_mangle)]
extern "C" fn rs_open() -> usize {
    let help = output::help();
    // Open MPI adds a peer when it first sends to it, and a receiver may never do that.
    let opened = params::builder().help(help.clone()).admit_callers().open();
    let published = opened
        .map_err(|error| error.to_string())
        .and_then(|node| match host::publish(node.address().as_bytes()) {
            true => Ok(node),
            false => Err("the launcher did not take its address".into()),
        });
    let node = match published {
        Ok(node) => node,
        Err(error) => {
            show!(help, HELP, "cannot start", error);
            return 0;
        }
    };
    // The cache hooks the process's `munmap`, which is of no use without a device.
    if (node.transports().iter()).any(|it| it.name == "openib" && it.closed.is_none()) {
        host::rs_host_open_cache();
    }
    let longest = message_limit(&node);
    STATE.replace(Some(State::new(node, help)));
    longest
}

fn message_limit(node: &Node) -> usize {
    let limit = (node.params().iter()).find(|it| it.name() == "btl.message_limit");
    let limit = limit.and_then(|it| parse_size(it.value()).ok());
    limit.expect("the node has checked its limit")
}

#[unsafe(no_mangle)]
extern "C" fn rs_finalize(_: *mut Module) -> Code {
    host::rs_host_close_cache();
    let Some(mut state) = STATE.replace(None) else {
        return Code::SUCCESS;
    };
    state.drain();
    let State { node, help, .. } = state;
    if host::is_verbose() {
        for report in node.transports() {
            let traffic = report.traffic;
            let (sent, one_sided) = (traffic.messages_sent, traffic.one_sided);
            if sent + one_sided + traffic.messages_received > 0 {
                let counters = report.counters.iter().filter(|it| it.1 > 0);
                let counters: String = counters.map(|(name, n)| format!(" {name}={n}")).collect();
                let name = report.name;
                output::say(format_args!(
                    "{name}: sent={sent} one_sided={one_sided}{counters}"
                ));
            }
        }
    }
    // The layers above are gone, so a message that comes now is one that no rank has asked for.
    if let Err(error) = node.close_with(|_: Event<'_>| {}) {
        show!(help, HELP, "messages left over", error);
    }
    Code::SUCCESS
}

#[unsafe(no_mangle)]
extern "C" fn rs_dump(_: *mut Module, _: EndpointId, _verbose: i32) {
    // It is also called from a debugger, which may have stopped the process under the lock.
    if let Some(state) = STATE.try_lock() {
        output::say(state.node.snapshot());
    }
}
