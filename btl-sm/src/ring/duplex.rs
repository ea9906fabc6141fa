//! Both directions of a connection: two rings and the mailbox, joined into one order each way.
//!
//! At most one frame waits in the mailbox, and each record of a ring says whether an odd or an even
//! number went by the mailbox before it. That is enough to tell where the waiting one belongs.

use btl::transport::Label;

use super::mailbox::{Mailbox, Side};
use super::parking::{Parker, Unparker};
use super::{Corrupt, Payload, Reader, Recipient, RingSize, SHORT, Stop, Writer};
use crate::segment::Segment;

pub(crate) struct Duplex {
    mailbox: Mailbox,
    pub(crate) reader: Reader,
    pub(crate) parker: Parker,
    pub(crate) writer: Writer,
    pub(crate) unparker: Unparker,
    /// Whether this end has written since it last read, as in a ping-pong.
    spoke_last: bool,
}

impl Duplex {
    pub(crate) fn new(
        side: Side,
        (outgoing, outgoing_size): (Segment, RingSize),
        (incoming, incoming_size): (Segment, RingSize),
    ) -> Self {
        let with_mailbox = match side {
            Side::First => outgoing.clone(),
            Side::Second => incoming.clone(),
        };
        Self {
            mailbox: Mailbox::new(with_mailbox, side),
            parker: Parker::new(incoming.clone()),
            reader: Reader::new(incoming, incoming_size),
            unparker: Unparker::new(outgoing.clone()),
            writer: Writer::new(outgoing, outgoing_size),
            spoke_last: false,
        }
    }

    #[cfg(test)]
    pub(crate) fn pair(size: RingSize) -> [Self; 2] {
        let [one, other] = [(); 2].map(|()| (Segment::for_tests(size.segment_len()), size));
        [
            Self::new(Side::First, one.clone(), other.clone()),
            Self::new(Side::Second, other, one),
        ]
    }

    /// Publishes a frame by the mailbox, if it fits and the mailbox is free.
    #[inline(always)]
    pub(crate) fn post<'a>(&mut self, label: Label, payload: impl Payload<'a>) -> bool {
        let posted = payload.len() <= Mailbox::MAX_FRAME && self.mailbox.post(label, payload);
        if posted {
            self.writer.note_mail();
        }
        posted
    }

    /// Publishes a frame in the ring, if there is room.
    #[inline(always)]
    pub(crate) fn write<'a>(&mut self, label: Label, payload: impl Payload<'a>) -> bool {
        self.spoke_last = payload.len() <= SHORT;
        self.writer.write(label, payload)
    }

    /// Asks the writer to ring the bell for its next frame. `false` if there is a frame already.
    pub(crate) fn park(&mut self) -> bool {
        self.parker.park();
        !self.has_frame()
    }

    #[inline]
    pub(crate) fn has_frame(&self) -> bool {
        self.mailbox.peek().is_some() || self.reader.has_frame()
    }

    /// [`Duplex::read_to`] for a recipient that takes all.
    #[cfg(test)]
    pub(crate) fn read(
        &mut self,
        mut deliver: impl FnMut(Label, &[u8]),
        wake_writer: impl FnMut(),
    ) -> Result<(), Corrupt> {
        self.read_to(&mut deliver, wake_writer)
    }

    /// Lends frames until there is none, a ringful has been read on one side of the mailbox's, or
    /// `to` has had enough. Calls `wake_writer` if the other end sleeps and there is now more room.
    #[inline]
    pub(crate) fn read_to(
        &mut self,
        to: &mut impl Recipient,
        wake_writer: impl FnMut(),
    ) -> Result<(), Corrupt> {
        self.unparker.end_run();
        // Once the mail is seen, so are the records that were written before it.
        match self.mailbox.peek() {
            Some(mail) if !self.reader.has_frame() => {
                self.reader.note_mail();
                self.mailbox.take(mail, |label, data| to.frame(label, data))
            }
            _ => self.read_ring(to, wake_writer),
        }
    }

    #[inline(never)]
    fn read_ring(
        &mut self,
        to: &mut impl Recipient,
        mut wake_writer: impl FnMut(),
    ) -> Result<(), Corrupt> {
        if std::mem::take(&mut self.spoke_last) {
            // Prefetch the line of the next write, so that it is ready if the handler replies.
            self.writer.expect_frame();
        }
        let seen = self.mailbox.peek();
        let mail = match (self.reader.read(to, &mut wake_writer)?, seen) {
            (Stop::Enough, _) | (Stop::Empty, None) => return Ok(()),
            (Stop::Empty, Some(mail)) => mail,
            (Stop::Mail, _) => self.mailbox.peek().ok_or(Corrupt)?,
        };
        self.reader.note_mail();
        self.mailbox
            .take(mail, |label, data| to.frame(label, data))?;
        // The mailbox is not free again before this end has written.
        match self.reader.read(to, wake_writer)? {
            Stop::Mail => Err(Corrupt),
            Stop::Empty | Stop::Enough => Ok(()),
        }
    }
}
