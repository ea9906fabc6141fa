//! The template grammar, written as `const fn` so that the compiler and the renderer share it.

/// One line of a catalog.
pub(crate) enum Line<'a> {
    Heading(&'a str),
    Comment,
    Text(&'a str),
}

/// One piece of a line of text.
pub(crate) enum Piece<'a> {
    Literal(&'a str),
    Placeholder(&'a str),
    /// A brace that is neither doubled nor part of a placeholder.
    StrayBrace,
}

/// Takes the first line off `text`.
pub(crate) const fn next_line<'a>(text: &mut &'a str) -> Option<Line<'a>> {
    let bytes = text.as_bytes();
    let length = bytes.len();
    if length == 0 {
        return None;
    }
    let mut end = 0;
    while end < length && bytes[end] != b'\n' {
        end += 1;
    }
    let (line, rest) = text.split_at(if end < length { end + 1 } else { end });
    *text = rest;
    let line = line.trim_ascii_end();
    Some(match line.as_bytes() {
        [b'#', ..] => Line::Comment,
        [b'[', .., b']'] => Line::Heading(between(line, 1, line.len() - 1).trim_ascii()),
        _ => Line::Text(line),
    })
}

/// Takes the first piece off `line`.
pub(crate) const fn next_piece<'a>(line: &mut &'a str) -> Option<Piece<'a>> {
    let bytes = line.as_bytes();
    let length = bytes.len();
    let mut end = 1;
    let piece = match bytes {
        [] => return None,
        [b'{', b'{', ..] | [b'}', b'}', ..] => {
            end = 2;
            Piece::Literal(between(line, 0, 1))
        }
        [b'}', ..] => Piece::StrayBrace,
        [b'{', ..] => {
            while end < length && (bytes[end].is_ascii_alphanumeric() || bytes[end] == b'_') {
                end += 1;
            }
            if end > 1 && end < length && bytes[end] == b'}' {
                end += 1;
                Piece::Placeholder(between(line, 1, end - 1))
            } else {
                Piece::StrayBrace
            }
        }
        _ => {
            while end < length && !matches!(bytes[end], b'{' | b'}') {
                end += 1;
            }
            Piece::Literal(between(line, 0, end))
        }
    };
    *line = line.split_at(end).1;
    Some(piece)
}

/// Takes the first topic off `text`, as its name and the lines under it.
pub(crate) const fn next_topic<'a>(text: &mut &'a str) -> Option<(&'a str, &'a str)> {
    let name = loop {
        match next_line(text) {
            Some(Line::Heading(name)) => break name,
            Some(_) => {}
            None => return None,
        }
    };
    let body = *text;
    let mut ahead = body;
    while let Some(Line::Comment | Line::Text(_)) = next_line(&mut ahead) {
        *text = ahead;
    }
    Some((name, between(body, 0, body.len() - text.len())))
}

/// Walks the placeholders of a topic's body.
pub(crate) struct Placeholders<'a> {
    line: &'a str,
    rest: &'a str,
}

impl<'a> Placeholders<'a> {
    pub(crate) const fn of(body: &'a str) -> Self {
        Self {
            line: "",
            rest: body,
        }
    }

    pub(crate) const fn advance(&mut self) -> Option<&'a str> {
        loop {
            match next_piece(&mut self.line) {
                Some(Piece::Placeholder(name)) => return Some(name),
                Some(_) => {}
                None => match next_line(&mut self.rest) {
                    Some(Line::Text(line)) => self.line = line,
                    Some(_) => {}
                    None => return None,
                },
            }
        }
    }
}

/// `==` on strings, which is not yet `const`.
pub(crate) const fn same(left: &str, right: &str) -> bool {
    let (mut left, mut right) = (left.as_bytes(), right.as_bytes());
    while let ([a, left_rest @ ..], [b, right_rest @ ..]) = (left, right) {
        if *a != *b {
            return false;
        }
        (left, right) = (left_rest, right_rest);
    }
    left.is_empty() && right.is_empty()
}

const fn between(text: &str, start: usize, end: usize) -> &str {
    text.split_at(end).0.split_at(start).1
}
