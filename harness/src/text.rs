//! Numbers as people read them.

/// `rank 3`, or `ranks 0-2, 7`.
pub(crate) fn ranks(ranks: impl IntoIterator<Item = usize>) -> String {
    let mut ranks: Vec<_> = ranks.into_iter().collect();
    ranks.sort_unstable();
    ranks.dedup();
    let runs = ranks.chunk_by(|a, b| a + 1 == *b).map(|run| match run {
        [first, .., last] => format!("{first}-{last}"),
        _ => run[0].to_string(),
    });
    let noun = if ranks.len() == 1 { "rank" } else { "ranks" };
    format!("{noun} {}", runs.collect::<Vec<_>>().join(", "))
}

/// Lines from another process, made safe for a terminal.
pub(crate) fn foreign(text: &str) -> String {
    Vec::from_iter(text.lines().map(btl::help::printable)).join("\n")
}

const UNITS: [(&str, u64); 4] = [
    ("TiB", 1 << 40),
    ("GiB", 1 << 30),
    ("MiB", 1 << 20),
    ("KiB", 1 << 10),
];

/// A size in the largest unit that gives it exactly.
pub(crate) fn size(bytes: u64) -> String {
    match UNITS
        .iter()
        .find(|(_, unit)| bytes >= *unit && bytes.is_multiple_of(*unit))
    {
        Some((name, unit)) => format!("{} {name}", bytes / unit),
        None => format!("{bytes} B"),
    }
}

/// A size to one decimal.
pub(crate) fn rough_size(bytes: u64) -> String {
    match UNITS.iter().find(|(_, unit)| bytes >= *unit) {
        Some((name, unit)) => format!("{:.1} {name}", bytes as f64 / *unit as f64),
        None => format!("{bytes} B"),
    }
}

/// A measurement to at least four significant digits.
pub(crate) fn figure(value: f64) -> String {
    let decimals = if value > 0.0 {
        3.0 - value.log10().floor()
    } else {
        0.0
    };
    format!("{value:.*}", decimals.clamp(0.0, 9.0) as usize)
}

#[test]
fn numbers_read_well() {
    assert_eq!(ranks([3]), "rank 3");
    assert_eq!(ranks([7, 1, 0, 2, 1]), "ranks 0-2, 7");
    assert_eq!([0, 4096, 4097].map(size), ["0 B", "4 KiB", "4097 B"]);
    assert_eq!(rough_size(3 << 19), "1.5 MiB");
    assert_eq!(
        [0.0, 0.081234, 15432.1].map(figure),
        ["0", "0.08123", "15432"]
    );
}
