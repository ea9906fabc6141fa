//! What the component writes on standard error.

use std::fmt::Display;
use std::fs::File;
use std::io::ErrorKind::{AlreadyExists, NotFound};
use std::io::Write;

use btl::help::Help;

use crate::host::{self, Proc};

/// Shows a topic unless a rank of this host has, or the user asks for all.
///
/// Open MPI's own way of gathering help messages garbles some under 4.1 with PMIx 4, and this may be
/// the last word of the job.
pub(crate) fn help() -> Help {
    let folder = host::job_folder().filter(|folder| folder.is_dir() && !host::is_verbose());
    Help::callback(move |message| {
        let name = format!("btl-rs {} {}", message.catalog(), message.topic());
        let mark = (folder.as_ref()).and_then(|folder| File::create_new(folder.join(name)).err());
        // Once the folder is gone, the launcher is ending the job and has said why.
        if !mark.is_some_and(|error| matches!(error.kind(), AlreadyExists | NotFound)) {
            write_line(message);
        }
    })
}

pub(crate) fn say(line: impl Display) {
    write_line(format_args!("btl rs: {}: {line}", Proc::own()));
}

/// One write keeps the ranks' lines apart.
fn write_line(line: impl Display) {
    let _ = std::io::stderr().write_all(format!("{line}\n").as_bytes());
}
