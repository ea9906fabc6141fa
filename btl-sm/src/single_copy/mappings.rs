//! Registered buffers that one side of a connection has let the other map, read-only.
//!
//! A buffer is shown with its first long message, and stays mapped until its last piece is dropped.

use std::collections::{HashMap, HashSet};
use std::io;
use std::os::fd::{AsFd, OwnedFd};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use btl::Buffer;
use btl::transport::Volatile;
use rustix::io::Errno;

use crate::control::ControlMessage;

/// The most buffers that one side maps of the other's. Further ones travel as ordinary memory.
const MAX_BUFFERS: usize = 1024;

/// A place in one of a node's registered buffers.
#[derive(Clone, Copy)]
pub(crate) struct Place {
    pub(crate) buffer: u64,
    pub(crate) offset: u64,
}

pub(crate) struct Mappings {
    /// Whichever thread drops a buffer uses it too.
    shown: Arc<Mutex<Shown>>,
    mapped: HashMap<u64, Buffer<Volatile>>,
}

struct Shown {
    /// `None` if the peer is another user's, and once the connection has ended.
    socket: Option<Arc<OwnedFd>>,
    buffers: HashSet<u64>,
    /// Those of them that have been dropped, and whose control messages have found no room in the socket.
    dropped: Vec<u64>,
}

fn lock(shown: &Mutex<Shown>) -> MutexGuard<'_, Shown> {
    shown.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Shown {
    fn report_dropped(&mut self) {
        while let (Some(&id), Some(socket)) = (self.dropped.last(), &self.socket)
            && ControlMessage::BufferDropped(id).send(socket, &[]).is_ok()
        {
            self.dropped.pop();
            self.buffers.remove(&id);
        }
    }
}

impl Mappings {
    /// Nothing is shown without a `socket`.
    pub(crate) fn new(socket: Option<Arc<OwnedFd>>) -> Self {
        let shown = Shown {
            socket,
            buffers: HashSet::new(),
            dropped: Vec::new(),
        };
        Self {
            shown: Arc::new(Mutex::new(shown)),
            mapped: HashMap::new(),
        }
    }

    /// Where the peer finds `source` among its mappings, after this has sent it the file if need be.
    pub(crate) fn show(&mut self, source: &Buffer) -> Option<Place> {
        let whole = source.registered()?;
        let (id, file, bytes) = (whole.id(), whole.file()?, whole.bytes());
        let mut shown = lock(&self.shown);
        if !shown.buffers.contains(&id) {
            let socket = shown
                .socket
                .as_ref()
                .filter(|_| shown.buffers.len() < MAX_BUFFERS)?;
            let len = bytes.len() as u64;
            ControlMessage::Buffer { id, len }
                .send(socket, &[file])
                .ok()?;
            shown.buffers.insert(id);
            whole.on_release(&self.shown, move |shown| {
                let mut shown = lock(shown);
                shown.dropped.push(id);
                shown.report_dropped();
            });
        }
        Some(Place {
            buffer: id,
            offset: (source.as_ptr().addr() - bytes.addr().get()) as u64,
        })
    }

    /// Tries again to tell the peer of dropped buffers.
    pub(crate) fn report_dropped(&self) {
        lock(&self.shown).report_dropped();
    }

    /// Lets go of the socket.
    pub(crate) fn close(self) {
        lock(&self.shown).socket = None;
    }

    /// The kernel drops the `file` of a control message if this process has no room for it.
    pub(crate) fn map(&mut self, id: u64, len: u64, file: Option<OwnedFd>) -> io::Result<()> {
        let file = file
            .filter(|_| self.mapped.len() < MAX_BUFFERS)
            .ok_or(Errno::MFILE)?;
        let mapping = Buffer::map(file.as_fd(), len as usize, false)?;
        self.mapped.insert(id, mapping);
        Ok(())
    }

    pub(crate) fn unmap(&mut self, id: u64) {
        self.mapped.remove(&id);
    }

    pub(crate) fn get(&self, id: u64) -> Option<&Buffer<Volatile>> {
        self.mapped.get(&id)
    }
}
