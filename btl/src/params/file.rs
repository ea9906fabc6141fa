//! Reading a configuration file as editors really save it.

use std::collections::HashMap;
use std::fs::File;
use std::io::Read;
use std::path::Path;
use std::sync::Arc;

use toml::de::{DeTable, DeValue};

use super::{FileError, Origin, ParamError, names};

const MAX_BYTES: usize = 1 << 20;

/// One `key = value` of a file.
pub(super) struct Setting {
    /// In canonical form.
    pub(super) name: String,
    /// As it would be written in the environment.
    pub(super) value: String,
    pub(super) shape: Shape,
    pub(super) origin: Origin,
}

#[derive(Clone, Copy)]
pub(super) enum Shape {
    Single,
    Array,
    /// An array that holds arrays or tables.
    Nested,
}

/// The settings of a file, in the order of its lines.
pub(super) fn read(path: &Path) -> Result<Vec<Setting>, ParamError> {
    let fail = |line, cause| ParamError::File {
        path: path.to_owned(),
        line,
        cause,
    };

    let mut bytes = Vec::new();
    File::open(path)
        .and_then(|file| file.take(MAX_BYTES as u64 + 1).read_to_end(&mut bytes))
        .map_err(|error| fail(None, FileError::Unreadable(Arc::new(error))))?;
    if bytes.len() > MAX_BYTES {
        return Err(fail(None, FileError::TooLarge { limit: MAX_BYTES }));
    }

    // Bytes that do not decode become U+FFFD: harmless in a comment, refused in a value.
    let (written, ..) = encoding_rs::UTF_8.decode(&bytes);
    let written = written.replace("\r\n", "\n").replace('\r', "\n");
    let text = if DeTable::parse(&written).is_ok() {
        written.clone()
    } else {
        repair(&written)
    };
    let newlines: Vec<_> = text.match_indices('\n').map(|(offset, _)| offset).collect();
    let line_at = |offset| newlines.partition_point(|&newline| newline < offset) + 1;

    let table = DeTable::parse(&text).map_err(|error| {
        if written.contains('\0') {
            return fail(None, FileError::NotText);
        }
        let line = error.span().map(|span| line_at(span.start));
        let text = line
            .and_then(|line| written.lines().nth(line - 1))
            .unwrap_or_default();
        let text = text.trim().chars().take(200).collect();
        fail(
            line,
            FileError::Syntax {
                problem: error.message().to_owned(),
                text,
            },
        )
    })?;
    let mut leaves = Vec::new();
    flatten(table.get_ref(), "", &mut leaves);
    leaves.sort_by_key(|leaf| leaf.offset);

    let shared_path = Arc::<Path>::from(path);
    let mut first_lines = HashMap::new();
    let mut settings = Vec::new();
    for leaf in leaves {
        let (name, line) = (names::canonical(&leaf.name), line_at(leaf.offset));
        if let Some(first_line) = first_lines.insert(name.clone(), line) {
            return Err(fail(Some(line), FileError::SetTwice { name, first_line }));
        }
        let (value, shape) = as_text(leaf.value);
        let origin = Origin::File {
            path: Arc::clone(&shared_path),
            line,
        };
        settings.push(Setting {
            name,
            value,
            shape,
            origin,
        });
    }
    Ok(settings)
}

/// Mends what TOML refuses but can mean only one thing, keeping every line in its place.
fn repair(text: &str) -> String {
    // Each tool that saves a file may add a byte-order mark of its own.
    let text = text.trim_start_matches('\u{feff}');
    if text.contains("\"\"\"") || text.contains("'''") {
        // Inside a string of several lines, `a = b` is not a setting.
        return text.to_owned();
    }
    let lines: Vec<_> = text.split('\n').map(repair_line).collect();
    lines.join("\n")
}

/// Drops the no-break spaces that come with text pasted from a page, and quotes values such as
/// `64k` and `True`.
fn repair_line(line: &str) -> String {
    let line = line.trim();
    let is_key = |key: &str| {
        !key.contains(['#', '[', '{']) && key.matches(['"', '\'']).count().is_multiple_of(2)
    };
    let Some((key, rest)) = line.split_once('=').filter(|(key, _)| is_key(key)) else {
        return line.to_owned();
    };
    let (key, rest) = (key.trim(), rest.trim());
    let value = rest.split_once('#').map_or(rest, |(value, _)| value.trim());
    let is_simple = |c: char| c.is_alphanumeric() || c.is_whitespace() || ".,:/_+-^".contains(c);
    if !value.is_empty() && value.chars().all(is_simple) && DeValue::parse(value).is_err() {
        format!("{key} = '{value}'")
    } else {
        format!("{key} = {rest}")
    }
}

struct Leaf<'a> {
    name: String,
    offset: usize,
    value: &'a DeValue<'a>,
}

/// The parser bounds the depth of tables, and so this recursion.
fn flatten<'a>(table: &'a DeTable<'a>, prefix: &str, leaves: &mut Vec<Leaf<'a>>) {
    for (key, value) in table {
        // Clipped, or one huge heading would be copied for each of many keys.
        let name = prefix
            .chars()
            .take(256)
            .chain(key.get_ref().trim().chars())
            .collect::<String>();
        match value.get_ref() {
            DeValue::Table(inner) => flatten(inner, &format!("{name}."), leaves),
            value => leaves.push(Leaf {
                name,
                offset: key.span().start,
                value,
            }),
        }
    }
}

fn as_text(value: &DeValue<'_>) -> (String, Shape) {
    let single = match value {
        DeValue::String(text) => text.to_string(),
        DeValue::Integer(number) => i128::from_str_radix(number.as_str(), number.radix())
            .map_or_else(|_| number.to_string(), |number| number.to_string()),
        DeValue::Float(number) => number.as_str().to_owned(),
        DeValue::Boolean(flag) => flag.to_string(),
        DeValue::Datetime(time) => time.to_string(),
        DeValue::Table(_) => return ("{...}".to_owned(), Shape::Nested),
        DeValue::Array(items) => {
            let (texts, shapes): (Vec<_>, Vec<_>) =
                items.iter().map(|item| as_text(item.get_ref())).unzip();
            let flat = shapes.iter().all(|shape| matches!(shape, Shape::Single));
            return (
                texts.join(","),
                if flat { Shape::Array } else { Shape::Nested },
            );
        }
    };
    (single, Shape::Single)
}
