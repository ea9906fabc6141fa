//! Reading sizes, counts, flags, durations and lists from text.

use std::fmt;
use std::ops::RangeInclusive;
use std::time::Duration;

use super::ValueError;

/// The type of a parameter's value. `Display` gives its name in lower case.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kind {
    /// See [`Param::size`](super::Param::size).
    Size,
    /// See [`Param::count`](super::Param::count).
    Count,
    /// See [`Param::flag`](super::Param::flag).
    Flag,
    /// See [`Param::duration`](super::Param::duration).
    Duration,
    /// See [`Param::text`](super::Param::text) and [`Param::custom`](super::Param::custom).
    Text,
    /// See [`Param::list`](super::Param::list).
    List,
}

impl fmt::Display for Kind {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.pad(match self {
            Self::Size => "size",
            Self::Count => "count",
            Self::Flag => "flag",
            Self::Duration => "duration",
            Self::Text => "text",
            Self::List => "list",
        })
    }
}

/// Units with their spellings, smallest first. The first spelling is the one printed.
type Units = [(&'static [&'static str], u128)];

const BYTES: &Units = &[
    (&["", "b", "byte", "bytes"], 1),
    (&["k", "kb", "ki", "kib"], 1 << 10),
    (&["m", "mb", "mi", "mib"], 1 << 20),
    (&["g", "gb", "gi", "gib"], 1 << 30),
    (&["t", "tb", "ti", "tib"], 1 << 40),
];

const NANOSECONDS: &Units = &[
    (&["ns"], 1),
    (&["us", "µs", "μs", "usec"], 1_000),
    (&["ms", "msec"], 1_000_000),
    (&["s", "sec", "secs", "second", "seconds"], 1_000_000_000),
    (&["min", "m", "mins", "minute", "minutes"], 60_000_000_000),
    (&["h", "hour", "hours"], 3_600_000_000_000),
];

/// A parameter's kind together with the values it allows.
pub(super) enum Rule {
    Size(RangeInclusive<usize>),
    Count(RangeInclusive<u32>),
    Flag,
    Duration(RangeInclusive<Duration>),
    Text,
    /// No choices means any item.
    List(&'static [&'static str]),
    Custom,
}

impl Rule {
    pub(super) fn kind(&self) -> Kind {
        match self {
            Self::Size(_) => Kind::Size,
            Self::Count(_) => Kind::Count,
            Self::Flag => Kind::Flag,
            Self::Duration(_) => Kind::Duration,
            Self::Text | Self::Custom => Kind::Text,
            Self::List(_) => Kind::List,
        }
    }

    pub(super) fn range(&self) -> Option<String> {
        let (units, unbounded) = match self {
            Self::Size(range) => (BYTES, *range.end() == usize::MAX),
            Self::Count(_) => (&BYTES[..1], false),
            Self::Duration(range) => (NANOSECONDS, *range.end() == Duration::MAX),
            Self::List(choices @ [_, ..]) => return Some(choices.join(", ")),
            Self::Flag | Self::Text | Self::List(_) | Self::Custom => return None,
        };
        let (low, high) = self.bounds().into_inner();
        Some(match unbounded {
            true => format!("{} or more", print(low, units)),
            false => format!("{} to {}", print(low, units), print(high, units)),
        })
    }

    /// In bytes, items or nanoseconds.
    fn bounds(&self) -> RangeInclusive<u128> {
        match self {
            Self::Size(range) => *range.start() as u128..=*range.end() as u128,
            Self::Count(range) => (*range.start()).into()..=(*range.end()).into(),
            Self::Duration(range) => range.start().as_nanos()..=range.end().as_nanos(),
            _ => 0..=u128::MAX,
        }
    }

    /// Reads a number within the bounds, so that the caller's narrowing cast loses nothing.
    fn number(
        &self,
        text: &str,
        units: &Units,
        expected: &'static str,
    ) -> Result<u128, ValueError> {
        let negative = text.strip_prefix('-');
        match scaled(negative.unwrap_or(text), units) {
            Some(number) if negative.is_none() && self.bounds().contains(&number) => Ok(number),
            Some(_) => Err(ValueError::OutOfRange {
                allowed: self.range().unwrap_or_default(),
            }),
            None => Err(ValueError::Malformed {
                expected,
                allowed: self.range(),
            }),
        }
    }
}

/// Reads a number of bytes: `65536`, `64k`, `64K`, `64 KiB` or `1.5m`.
///
/// The units `k`, `m`, `g` and `t` are powers of 1024 however they are spelled, `kB` included.
///
/// ```
/// assert_eq!(btl::params::parse_size("64 KiB")?, 65536);
/// assert!(btl::params::parse_size("1,000").is_err());
/// # Ok::<(), btl::params::ValueError>(())
/// ```
pub fn parse_size(text: &str) -> Result<usize, ValueError> {
    const ANY: Rule = Rule::Size(0..=usize::MAX);
    size(&ANY, text.trim()).map_err(|error| match error {
        ValueError::Malformed { expected, .. } => ValueError::Malformed {
            expected,
            allowed: None,
        },
        _ => ValueError::OutOfRange {
            allowed: format!("0 to {}", usize::MAX),
        },
    })
}

pub(super) fn size(rule: &Rule, text: &str) -> Result<usize, ValueError> {
    Ok(rule.number(text, BYTES, "a whole number of bytes, such as 65536 or 64k")? as usize)
}

pub(super) fn count(rule: &Rule, text: &str) -> Result<u32, ValueError> {
    Ok(rule.number(text, &[(&[""], 1)], "a whole number, such as 1000")? as u32)
}

pub(super) fn duration(rule: &Rule, text: &str) -> Result<Duration, ValueError> {
    let text = if text == "0" { "0s" } else { text };
    let nanos = rule.number(
        text,
        NANOSECONDS,
        "a time with its unit, such as 30s or 250ms",
    )?;
    Ok(Duration::new(
        (nanos / 1_000_000_000) as u64,
        (nanos % 1_000_000_000) as u32,
    ))
}

pub(super) fn flag(_: &Rule, text: &str) -> Result<bool, ValueError> {
    match text.to_ascii_lowercase().as_str() {
        "true" | "yes" | "on" | "1" => Ok(true),
        "false" | "no" | "off" | "0" => Ok(false),
        _ => Err(ValueError::Malformed {
            expected: "true or false",
            allowed: None,
        }),
    }
}

pub(super) fn text(_: &Rule, text: &str) -> Result<String, ValueError> {
    Ok(text.to_owned())
}

pub(super) fn list(rule: &Rule, text: &str) -> Result<Vec<String>, ValueError> {
    let items = text
        .split(',')
        .map(str::trim)
        .filter(|item| !item.is_empty());
    let Rule::List(choices @ [_, ..]) = rule else {
        return Ok(items.map(str::to_owned).collect());
    };
    items
        .map(|item| {
            match choices
                .iter()
                .find(|choice| choice.eq_ignore_ascii_case(item))
            {
                Some(choice) => Ok((*choice).to_owned()),
                None => Err(ValueError::NotAChoice {
                    item: item.to_owned(),
                    choices,
                }),
            }
        })
        .collect()
}

/// Reads a number and its unit. A product too large saturates, which no range allows.
fn scaled(text: &str, units: &Units) -> Option<u128> {
    let text = text.strip_prefix('+').unwrap_or(text).to_lowercase();
    let factor = |unit: &str| Some(units.iter().find(|(names, _)| names.contains(&unit))?.1);
    if let Some(hex) = text.strip_prefix("0x") {
        return Some(digits(hex, 16)?.saturating_mul(factor("")?));
    }
    let end = text
        .find(|c| !matches!(c, '0'..='9' | '.' | '_'))
        .unwrap_or(text.len());
    let (number, unit) = text.split_at(end);
    let factor = factor(unit.trim_start())?;
    let Some((whole, fraction)) = number.split_once('.') else {
        return Some(digits(number, 10)?.saturating_mul(factor));
    };
    // Without a unit, "1.000" is one in some countries and a thousand in others.
    if (unit.is_empty() && fraction.len() == 3) || fraction.contains('_') {
        return None;
    }
    let scale = 10u128.checked_pow(fraction.len().try_into().ok()?)?;
    let part = digits(fraction, 10)?.checked_mul(factor)?;
    (part % scale == 0).then_some(
        digits(whole, 10)?
            .saturating_mul(factor)
            .saturating_add(part / scale),
    )
}

fn digits(text: &str, radix: u32) -> Option<u128> {
    text.chars().next()?.to_digit(radix)?;
    text.chars()
        .filter(|c| *c != '_')
        .try_fold(0u128, |sum, c| {
            Some(
                sum.saturating_mul(radix.into())
                    .saturating_add(c.to_digit(radix)?.into()),
            )
        })
}

/// Prints `number` in the largest unit that divides it.
fn print(number: u128, units: &Units) -> String {
    match units
        .iter()
        .rfind(|(_, factor)| number != 0 && number.is_multiple_of(*factor))
    {
        Some((names, factor)) => format!("{}{}", number / factor, names[0]),
        None => number.to_string(),
    }
}
