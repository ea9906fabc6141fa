//! The `openib.receive_queues` notation, which is Open MPI's.
//!
//! Classes in rising size are joined by colons. Each is `P,size,num[,low[,window[,reserve]]]`
//! for buffers kept per peer, or `S,size,num[,low[,max_sends]]` for buffers all peers share.

use std::fmt;
use std::ops::{Range, RangeInclusive};
use std::str::FromStr;

use btl::params::Param;
use btl_help_text::printable;

use crate::verbs::DeviceLimits;

/// The most classes: each costs a queue pair per connection.
pub(crate) const MAX_CLASSES: usize = 8;
const MAX_TEXT: usize = 1024;
const MAX_SIZE: u32 = 1 << 30;
const MAX_COUNT: u32 = 1 << 24;

pub(crate) static RECEIVE_QUEUES: Param<ReceiveQueues> = Param::custom(
    "openib.receive_queues",
    "P,256,128,96,32:S,4096,512:S,12288,256:S,65536,64",
    &ReceiveQueues::from_str,
    "Classes of receive buffers in rising size, joined by colons: \
     P,size,num[,low[,window[,reserve]]] for each peer, or S,size,num[,low[,max_sends]] shared. \
     Unless it is set, the buffers are cut down to the locked-memory limit.",
);

/// The receive buffers of one size.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) struct Class {
    /// Bytes in a buffer.
    pub(crate) size: u32,
    /// `num`: buffers kept posted.
    pub(crate) buffers: u32,
    /// Used buffers are posted again once only this many remain.
    pub(crate) low: u32,
    /// Whose buffers they are.
    pub(crate) kind: Kind,
}

/// Whose buffers a class describes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Kind {
    /// Every peer has its own, guarded by credits.
    PerPeer {
        /// Credits that gather before they are returned in a message of their own.
        window: u32,
        /// Further buffers, kept for those messages.
        reserve: u32,
    },
    /// All peers use one shared receive queue.
    Shared {
        /// Sends of this class outstanding at once, to all peers together.
        max_sends: u32,
    },
}

impl Class {
    /// Whether all peers use one shared receive queue.
    pub(crate) fn is_shared(&self) -> bool {
        matches!(self.kind, Kind::Shared { .. })
    }
}

/// One to [`MAX_CLASSES`] classes, in rising size.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct ReceiveQueues(Vec<Class>);

impl ReceiveQueues {
    /// The classes, smallest first.
    pub(crate) fn classes(&self) -> &[Class] {
        &self.0
    }

    /// The classes for a device. Shared ones become per-peer where it has no queue for them, with
    /// about 64 KiB of buffers for each peer.
    pub(crate) fn on(&self, limits: &DeviceLimits) -> Self {
        let mut shared = 0;
        let adapt = |class: &Class| {
            shared += u32::from(class.is_shared());
            if !class.is_shared() || shared <= limits.max_srq {
                return *class;
            }
            let buffers = ((64 << 10) / class.size).clamp(4, 128).min(class.buffers);
            let window = buffers.div_ceil(2);
            Class {
                buffers,
                low: buffers - window,
                kind: Kind::PerPeer { window, reserve: 2 },
                ..*class
            }
        };
        Self(self.0.iter().map(adapt).collect())
    }

    /// Checks that a device can make the queues of every class.
    pub(crate) fn check(&self, limits: &DeviceLimits) -> Result<(), Unsupported> {
        for (class, number) in self.on(limits).0.iter().zip(1..) {
            let at_most = |what, needed, limit_name, limit| match needed <= limit {
                true => Ok(()),
                false => Err(Unsupported {
                    class: number,
                    what,
                    needed,
                    limit_name,
                    limit,
                }),
            };
            match class.kind {
                Kind::PerPeer { reserve, .. } => {
                    let depth = class.buffers + reserve;
                    at_most(
                        "work requests (num + reserve)",
                        depth,
                        "max_qp_wr",
                        limits.max_qp_wr,
                    )?;
                }
                Kind::Shared { max_sends } => {
                    at_most(
                        "receives (num)",
                        class.buffers,
                        "max_srq_wr",
                        limits.max_srq_wr,
                    )?;
                    at_most(
                        "sends (max_sends)",
                        max_sends,
                        "max_qp_wr",
                        limits.max_qp_wr,
                    )?;
                }
            }
        }
        Ok(())
    }
}

/// A class asks for more than a device has.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "class {class} of openib.receive_queues needs {needed} {what}, but the device's {limit_name} \
     is {limit}; lower or remove that class"
)]
pub(crate) struct Unsupported {
    class: usize,
    what: &'static str,
    needed: u32,
    limit_name: &'static str,
    limit: u32,
}

/// Writes every default out, so two values print alike exactly when they mean the same.
impl fmt::Display for ReceiveQueues {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        for (
            index,
            Class {
                size,
                buffers,
                low,
                kind,
            },
        ) in self.0.iter().enumerate()
        {
            let colon = if index == 0 { "" } else { ":" };
            match kind {
                Kind::PerPeer { window, reserve } => {
                    write!(f, "{colon}P,{size},{buffers},{low},{window},{reserve}")?;
                }
                Kind::Shared { max_sends } => {
                    write!(f, "{colon}S,{size},{buffers},{low},{max_sends}")?;
                }
            }
        }
        Ok(())
    }
}

impl FromStr for ReceiveQueues {
    type Err = ParseError;

    fn from_str(text: &str) -> Result<Self, ParseError> {
        if text.len() > MAX_TEXT {
            let length = text.len();
            return Err(ParseError(format!(
                "{length} bytes is longer than the limit of {MAX_TEXT}"
            )));
        }
        let mut classes: Vec<Class> = Vec::new();
        for (span, number) in split(text, 0..text.len(), ':').zip(1..) {
            let mut fields = Fields::new(text, span, number);
            let class = fields.class(classes.last())?;
            classes.push(class);
        }
        Ok(Self(classes))
    }
}

/// A value is not in the notation. The message names the class and field and quotes the place.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub(crate) struct ParseError(String);

/// The spans of `text[within]` between separators.
fn split(text: &str, within: Range<usize>, separator: char) -> impl Iterator<Item = Range<usize>> {
    let mut start = within.start;
    text[within].split(separator).map(move |part| {
        let span = start..start + part.len();
        start = span.end + 1;
        span
    })
}

/// Reads the fields of one class from left to right, remembering the place for errors.
struct Fields<'a> {
    text: &'a str,
    class: Range<usize>,
    class_number: usize,
    spans: Vec<Range<usize>>,
    taken: usize,
    name: &'static str,
}

impl<'a> Fields<'a> {
    fn new(text: &'a str, class: Range<usize>, class_number: usize) -> Self {
        let spans = split(text, class.clone(), ',').collect();
        Self {
            text,
            class,
            class_number,
            spans,
            taken: 0,
            name: "",
        }
    }

    fn class(&mut self, previous: Option<&Class>) -> Result<Class, ParseError> {
        let shared = match self.next("type").unwrap_or_default() {
            "P" | "p" => false,
            "S" | "s" => true,
            "X" | "x" => return Err(self.error("X (XRC) classes are not supported; use S instead")),
            _ => return Err(self.error("expected P (per peer) or S (shared)")),
        };
        if self.class_number > MAX_CLASSES {
            return Err(self.error(format_args!("at most {MAX_CLASSES} classes are allowed")));
        }
        let size = self.required("size", 1..=MAX_SIZE)?;
        if let Some(before) = previous
            .map(|class| class.size)
            .filter(|before| size <= *before)
        {
            return Err(self.error(format_args!(
                "sizes must rise, and the one before is {before}"
            )));
        }
        let buffers = self.required("num", 1..=MAX_COUNT)?;
        // The floors of 1 only matter below 4 buffers, where the formulas would give 0.
        let low = self
            .optional("low", 0..=buffers - 1)?
            .unwrap_or(buffers - (buffers / 4).max(1));
        let kind = if shared {
            let max_sends = self
                .optional("max_sends", 1..=MAX_COUNT)?
                .unwrap_or((low / 4).max(1));
            // Open MPI grows a shared queue by these two. Here it is filled from the start.
            self.optional("initial", 0..=MAX_COUNT)?;
            self.optional("limit", 0..=MAX_COUNT)?;
            Kind::Shared { max_sends }
        } else {
            let window = self
                .optional("window", 1..=2 * MAX_COUNT)?
                .unwrap_or(2 * (buffers - low));
            let reserve = self.optional("reserve", 1..=2 * MAX_COUNT)?;
            Kind::PerPeer {
                window,
                reserve: reserve.unwrap_or((2 * buffers / window).max(1)),
            }
        };
        let allowed = self.taken;
        if self.next("extra").is_some() {
            return Err(self.error(format_args!(
                "this type of class has at most {allowed} fields"
            )));
        }
        Ok(Class {
            size,
            buffers,
            low,
            kind,
        })
    }

    fn next(&mut self, name: &'static str) -> Option<&'a str> {
        let span = self.spans.get(self.taken).cloned();
        self.taken += 1;
        self.name = name;
        span.map(|span| self.text[span].trim())
    }

    fn required(
        &mut self,
        name: &'static str,
        range: RangeInclusive<u32>,
    ) -> Result<u32, ParseError> {
        self.optional(name, range)?
            .ok_or_else(|| self.error("this field is missing"))
    }

    fn optional(
        &mut self,
        name: &'static str,
        range: RangeInclusive<u32>,
    ) -> Result<Option<u32>, ParseError> {
        let Some(field) = self.next(name) else {
            return Ok(None);
        };
        let value = if name == "size" {
            parse_size(field)
        } else {
            field.parse().ok()
        };
        match value.filter(|value| range.contains(value)) {
            Some(value) => Ok(Some(value)),
            None => Err(self.error(format_args!(
                "expected a whole number from {} to {}",
                range.start(),
                range.end()
            ))),
        }
    }

    /// An error about the field taken last. One line, since help messages hold no more.
    fn error(&self, problem: impl fmt::Display) -> ParseError {
        let Range { start, end } = self.class;
        let (field, comma) = match self.spans.get(self.taken - 1) {
            Some(span) => (span.clone(), ""),
            None => (end..end, ","),
        };
        ParseError(format!(
            "class {}, field {} ({}), at {}{comma}>>{}<<{}: {problem}",
            self.class_number,
            self.taken,
            self.name,
            printable(&self.text[start..field.start]),
            printable(&self.text[field.clone()]),
            printable(&self.text[field.end..end]),
        ))
    }
}

fn parse_size(field: &str) -> Option<u32> {
    let digits = field
        .find(|c: char| !c.is_ascii_digit())
        .unwrap_or(field.len());
    let unit = match field[digits..].trim_start().to_ascii_lowercase().as_str() {
        "" | "b" => 1,
        "k" | "kib" => 1 << 10,
        "m" | "mib" => 1 << 20,
        "g" | "gib" => 1 << 30,
        _ => return None,
    };
    field[..digits].parse::<u32>().ok()?.checked_mul(unit)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn spelled_out(text: &str) -> String {
        text.parse::<ReceiveQueues>().unwrap().to_string()
    }

    #[test]
    fn defaults_follow_the_formulas() {
        assert_eq!(spelled_out("P,128,256"), "P,128,256,192,128,4");
        assert_eq!(spelled_out("P,128,256,128"), "P,128,256,128,256,2");
        assert_eq!(spelled_out("P,128,256,192,16"), "P,128,256,192,16,32");
        assert_eq!(spelled_out("S,2048,256"), "S,2048,256,192,48");
        assert_eq!(spelled_out("P,64,1:S,128,2"), "P,64,1,0,2,1:S,128,2,1,1");
    }

    #[test]
    fn accepts_what_people_write() {
        assert_eq!(
            spelled_out("S,2048,1024,1008,64,256,48"),
            "S,2048,1024,1008,64"
        );
        assert_eq!(
            spelled_out(" p, 4k ,8 : s,64 KiB,8"),
            "P,4096,8,6,4,4:S,65536,8,6,1"
        );
    }

    #[test]
    fn errors_point_at_the_field() {
        let nine = (1..=9)
            .map(|size| format!("S,{size},4"))
            .collect::<Vec<_>>()
            .join(":");
        for (text, expected) in [
            ("", "class 1, field 1 (type), at >><<: expected P"),
            ("P,128,8:", "class 2, field 1 (type)"),
            (
                "P,128,8:X,4096,8",
                "class 2, field 1 (type), at >>X<<,4096,8: X (XRC)",
            ),
            (
                "P,128",
                "class 1, field 3 (num), at P,128,>><<: this field is missing",
            ),
            (
                "P,128,8:S,2048,many,4",
                "class 2, field 3 (num), at S,2048,>>many<<,4: expected",
            ),
            ("P,0,8", "field 2 (size)"),
            ("P,5g,8", "field 2 (size)"),
            ("P,128,-1", "field 3 (num)"),
            ("P,128,99999999999999999999", "field 3 (num)"),
            (
                "P,128,8,8",
                "field 4 (low), at P,128,8,>>8<<: expected a whole number from 0 to 7",
            ),
            ("P,128,8,,2", "field 4 (low)"),
            ("P,128,8,4,0", "field 5 (window)"),
            ("P,128,8,4,2,0", "field 6 (reserve)"),
            (
                "P,128,8,4,2,1,1",
                "field 7 (extra), at P,128,8,4,2,1,>>1<<: this type",
            ),
            ("S,128,8,4,0", "field 5 (max_sends)"),
            ("S,128,8,4,2,1,1,1", "at most 7 fields"),
            (
                "S,4096,8:P,128,8",
                "class 2, field 2 (size), at P,>>128<<,8: sizes must rise",
            ),
            (&nine, "class 9"),
            (&"P".repeat(2000), "limit of 1024"),
        ] {
            let error = text.parse::<ReceiveQueues>().unwrap_err().to_string();
            assert!(error.contains(expected), "{text:?} gave {error:?}");
        }
    }

    proptest! {
        #![proptest_config(crate::seeded(512))]

        #[test]
        fn any_text_is_refused_or_prints_back_to_itself(
            text in "([PSXé](,([0-9]{1,3}|[0-9]{7,8}|4k|\u{1b}|)){0,7}:?){1,3}",
        ) {
            match text.parse::<ReceiveQueues>() {
                Ok(queues) => prop_assert_eq!(queues.to_string().parse(), Ok(queues)),
                Err(error) => prop_assert!(!error.to_string().contains(char::is_control)),
            }
        }
    }
}
