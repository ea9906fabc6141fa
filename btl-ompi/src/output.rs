//! What the component writes on standard error.

use std::fmt::Display;
use std::fs::File;
use std::io::{ErrorKind, Write};

use btl::help::Message;

use crate::host::{self, Proc};

/// Shows a topic unless a rank of this host has, or the user asks for all.
///
/// Open MPI's own way of gathering help messages garbles some under 4.1 with PMIx 4, and this may be
/// the last word of the job.
pub(crate) fn show_help(message: &Message) {
    let name = format!("btl-rs {} {}", message.catalog(), message.topic());
    let mark = host::job_folder().map(|folder| File::create_new(folder.join(name)));
    if host::is_verbose() || !matches!(mark, Some(Err(it)) if it.kind() == ErrorKind::AlreadyExists)
    {
        write_line(message);
    }
}

pub(crate) fn say(line: impl Display) {
    write_line(format_args!("btl rs: {}: {line}", Proc::own()));
}

/// One write keeps the ranks' lines apart.
fn write_line(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
