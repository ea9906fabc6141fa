//! What the component writes on standard error.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, Seek, Write};
use std::os::unix::fs::FileExt;

use btl::help::Help;

use crate::host::{self, Proc};

/// Shows a topic unless a rank of this host has, or the user asks for all.
///
/// Open MPI's own way of gathering help messages garbles some under 4.1 with PMIx 4, and this may be
/// the only explanation of why the job ended.
pub(crate) fn help() -> Help {
    // It is opened now, since the launcher removes the folder as soon as a rank has died.
    let folder = host::job_folder().filter(|_| !host::is_verbose());
    let mut options = File::options();
    let options = options.create(true).read(true).append(true);
    let shown = folder.and_then(|folder| options.open(folder.join("btl-rs-topics")).ok());
    Help::callback(move |message| {
        let topic = format!("[{}] {}\n", message.catalog(), message.topic());
        if !(shown.as_ref()).is_some_and(|file| is_repeat(file, &topic).unwrap_or(false)) {
            write_line(message);
        }
    })
}

/// Appends the line, and returns whether the file had it before.
fn is_repeat(mut file: &File, line: &str) -> io::Result<bool> {
    file.write_all(line.as_bytes())?;
    let mut earlier = vec![0; (file.stream_position()? as usize).saturating_sub(line.len())];
    file.read_exact_at(&mut earlier, 0)?;
    Ok(String::from_utf8_lossy(&earlier).contains(line))
}

pub(crate) fn say(line: impl Display) {
    write_line(format_args!("btl rs: {}: {line}", Proc::own()));
}

/// One write keeps the ranks' lines apart.
fn write_line(line: impl Display) {
    let _ = io::stderr().write_all(format!("{line}\n").as_bytes());
}
