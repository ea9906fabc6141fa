//! How names are spelled, and what an unknown one was probably meant to be.

/// The start of every environment variable that is looked at.
pub(super) const PREFIX: &str = "BTL_";

/// The variable that names a configuration file.
pub(super) const CONFIG: &str = "BTL_CONFIG";

/// Variables with the prefix that are not parameters.
pub(super) const RESERVED: [&str; 5] = [CONFIG, "BTL_RANK", "BTL_SIZE", "BTL_ROOT", "BTL_KEY"];

/// The section of the node's own parameters.
const NODE: &str = "btl";

/// No declared name is longer, and comparing names takes quadratic time.
const LONGEST_COMPARED: usize = 128;

/// `section.key` in lower case with underscores.
pub(super) fn canonical(name: &str) -> String {
    let name = name.trim().to_ascii_lowercase().replace('-', "_");
    if name.contains('.') {
        name
    } else {
        format!("{NODE}.{name}")
    }
}

pub(super) fn variable(name: &str) -> String {
    let name = match name.split_once('.') {
        Some((NODE, key)) => key,
        _ => name,
    };
    format!(
        "{PREFIX}{}",
        name.replace(['.', '-'], "_").to_ascii_uppercase()
    )
}

/// The position of the name in `known` that is most like `name`.
pub(super) fn nearest(name: &str, known: &[String]) -> Option<usize> {
    let name: String = name.chars().take(LONGEST_COMPARED).collect();
    // The right key under a wrong or missing section is the likeliest mistake of all.
    let rank = |candidate: &str| {
        (
            key(candidate) != key(&name),
            strsim::osa_distance(&name, candidate),
        )
    };
    (0..known.len()).min_by_key(|&index| rank(&known[index]))
}

/// Whether an unknown `section.key` was meant for this program, whose names are `known`.
pub(super) fn name_is_ours(name: &str, known: &[String]) -> bool {
    let given = section(name);
    given == NODE || known.iter().any(|name| is_slip(given, section(name)))
}

/// Whether an unknown variable was meant for this program, whose names are `known`.
pub(super) fn variable_is_ours(given: &str, known: &[String]) -> bool {
    let given = given[PREFIX.len()..].to_ascii_lowercase();
    let first_word = given.split_once('_').map(|(word, _)| word);
    known.iter().any(|name| {
        let section = section(name);
        given
            .strip_prefix(section)
            .is_some_and(|rest| rest.starts_with('_'))
            || first_word.is_some_and(|word| is_slip(word, section))
            || (section == NODE && is_slip(&given, key(name)))
    })
}

/// Whether `given` is `known` or a slip of the keyboard away. Short names must match, because
/// `sm` and `shm`, or `tcp` and `sctp`, may well be different transports.
fn is_slip(given: &str, known: &str) -> bool {
    let slips = match known.len() {
        ..5 => 0,
        5..10 => 1,
        _ => 2,
    };
    given.len().abs_diff(known.len()) <= slips && strsim::osa_distance(given, known) <= slips
}

fn section(name: &str) -> &str {
    name.split_once('.').map_or(name, |(section, _)| section)
}

fn key(name: &str) -> &str {
    name.rsplit_once('.').map_or(name, |(_, key)| key)
}
