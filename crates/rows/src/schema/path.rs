//! Paths into a document: the parts of JSONPath and of XPath that name children.

use std::fmt::Write;

use forebay_core::settings::SettingError;

use crate::limits::MAX_DEPTH;

/// What the path of a value from around the row starts with.
pub(crate) const ROOT: &str = "$root";

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) enum PathStep {
    Key(String),
    Index(usize),
    Any,
}

impl PathStep {
    pub(crate) fn push_to(&self, path: &mut String) {
        match self {
            Self::Key(key) => push_key(path, key),
            Self::Index(index) => _ = write!(path, "[{index}]"),
            Self::Any => path.push_str("[*]"),
        }
    }
}

/// Adds a key to a JSONPath, in brackets unless it is a plain word.
pub(crate) fn push_key(path: &mut String, key: &str) {
    let is_word = key.chars().all(|it| it.is_alphanumeric() || it == '_')
        && key.starts_with(|it: char| !it.is_ascii_digit());
    if is_word {
        return path.extend([".", key]);
    }
    path.push_str("['");
    for character in key.chars() {
        match character {
            '\'' | '\\' => path.extend(['\\', character]),
            ..' ' => _ = write!(path, "\\u{:04x}", u32::from(character)),
            _ => path.push(character),
        }
    }
    path.push_str("']");
}

#[derive(Debug, Clone, PartialEq, Eq)]
pub(crate) struct Path {
    /// How many steps above the row it starts. `None` starts at the document's root.
    pub(crate) above_row: Option<usize>,
    pub(crate) steps: Vec<PathStep>,
    /// It ends in `*~`, and stands for the key at that step.
    pub(crate) is_key: bool,
}

impl Path {
    pub(crate) fn parse(text: &str, xml: bool) -> Result<Self, SettingError> {
        let keyed = text.strip_suffix('~').filter(|it| it.ends_with('*') || it.ends_with("*]"));
        let (parsed, help) = match xml {
            true => (
                xml_path(keyed.unwrap_or(text)),
                "write local names with `/` between, as in `/Order/Line/@id`",
            ),
            false => (
                json_path(keyed.unwrap_or(text)),
                "write JSONPath, as in `$.lines[*]` or `$['a b'].c[0]`",
            ),
        };
        let is_short = |path: Self| match path.steps.len() > MAX_DEPTH as usize {
            true => Err("it is deeper than any document"),
            false => Ok(Self { is_key: keyed.is_some(), ..path }),
        };
        parsed.and_then(is_short).map_err(|problem| {
            SettingError::new(format!("cannot use the path {text:?}: {problem}")).help(help)
        })
    }

    /// The path that declares an inferred outer column with this key.
    pub(crate) fn of_outer(key: &str, xml: bool) -> String {
        let json = key.replacen(ROOT, "$", 1);
        let Some(path) = Self::parse(&json, false).ok().filter(|_| xml) else { return json };
        let name = |step: &PathStep| match step {
            PathStep::Key(key) => format!("/{key}"),
            _ => "/*".to_owned(),
        };
        path.steps.iter().map(name).chain(path.is_key.then(|| "~".to_owned())).collect()
    }

    /// Splits it into how many steps of the row path it shares, and the steps after those.
    pub(crate) fn anchor(
        &self,
        rows: &[PathStep],
        xml: bool,
    ) -> Result<(usize, &[PathStep]), SettingError> {
        let (depth, mut rest) = match self.above_row {
            Some(above) => {
                let too_high = || SettingError::new("the path climbs above the document's root");
                (rows.len().checked_sub(above).ok_or_else(too_high)?, &self.steps[..])
            }
            None => {
                // An XML document has one root element, so `*` there is whatever the path names.
                let is_shared = |(depth, (own, row)): &(usize, (&PathStep, &PathStep))| {
                    own == row || (xml && *depth == 0 && **row == PathStep::Any)
                };
                let shared = self.steps.iter().zip(rows).enumerate().take_while(is_shared).count();
                (shared, &self.steps[shared..])
            }
        };
        // `rows = "$.lines"` is short for `$.lines[*]`.
        let spreads = matches!(rows.last(), None | Some(PathStep::Key(_)));
        if !xml && spreads && self.above_row.is_none() && depth == rows.len() {
            rest = rest.strip_prefix(&[PathStep::Any]).unwrap_or(rest);
        }
        if rest.contains(&PathStep::Any) {
            return Err(SettingError::new("a column's path has a `*` that `rows` does not have")
                .help("point it at the whole list, and give the column an `array<…>` type"));
        }
        Ok((depth, rest))
    }
}

fn json_path(text: &str) -> Result<Path, &'static str> {
    if text.starts_with('/') {
        return Err("it is a path for XML, and `format` is not \"xml\"");
    }
    let after =
        |sign| text.strip_prefix(sign).filter(|it| it.is_empty() || it.starts_with(['.', '[']));
    let dotted = format!(".{text}");
    let (above_row, mut rest) = match (after('$'), after('@')) {
        (Some(rest), _) => (None, rest),
        (_, Some(rest)) => (Some(0), rest),
        _ if text.starts_with('[') => (Some(0), text),
        _ => (Some(0), dotted.as_str()),
    };
    let mut steps = Vec::new();
    while !rest.is_empty() {
        if let Some(dotted) = rest.strip_prefix('.') {
            let key;
            (key, rest) = dotted.split_at(dotted.find(['.', '[']).unwrap_or(dotted.len()));
            steps.push(match key {
                "" => return Err("a `.` has no name after it, and `..` is not supported"),
                "*" => PathStep::Any,
                _ => PathStep::Key(key.to_owned()),
            });
        } else {
            rest = rest.strip_prefix('[').ok_or("`.` or `[` should follow `]`")?;
            steps.push(bracketed(&mut rest)?);
        }
    }
    Ok(Path { above_row, steps, is_key: false })
}

fn bracketed(rest: &mut &str) -> Result<PathStep, &'static str> {
    const UNCLOSED: &str = "a `[` is not closed";
    let mut characters = rest.trim_start().chars();
    let Some(quote @ ('\'' | '"')) = characters.next() else {
        let (inside, after) = rest.split_once(']').ok_or(UNCLOSED)?;
        *rest = after;
        return match inside.trim() {
            "*" => Ok(PathStep::Any),
            index => index.parse().map(PathStep::Index).map_err(
                |_| "brackets take `*`, an index from 0 or a quoted key, and no filter or slice",
            ),
        };
    };
    let mut key = String::new();
    loop {
        key.push(match characters.next().ok_or(UNCLOSED)? {
            '\\' => match characters.next().ok_or(UNCLOSED)? {
                'u' => {
                    let digits: String = characters.by_ref().take(4).collect();
                    let code = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
                    code.ok_or("`\\u` needs four hex digits")?
                }
                escaped @ ('\'' | '"' | '\\' | '/') => escaped,
                _ => return Err("a backslash starts no known escape"),
            },
            character if character == quote => break,
            character => character,
        });
    }
    *rest = characters.as_str().trim_start().strip_prefix(']').ok_or(UNCLOSED)?;
    Ok(PathStep::Key(key))
}

fn xml_path(text: &str) -> Result<Path, &'static str> {
    if text.starts_with('$') {
        return Err("it is JSONPath, and `format` is \"xml\"");
    }
    let (mut above_row, rest) = text.strip_prefix('/').map_or((Some(0), text), |rest| (None, rest));
    let mut steps = Vec::new();
    for part in rest.split('/') {
        let (at, name) = part.strip_prefix('@').map_or(("", part), |name| ("@", name));
        match (part, &mut above_row) {
            ("", _) => return Err("a `/` has no name after it, and `//` is not supported"),
            (".", _) => {}
            ("..", Some(above)) if steps.is_empty() => *above += 1,
            ("..", _) => return Err("`..` can only start a path"),
            ("*", _) => steps.push(PathStep::Any),
            ("text()", _) => steps.push(PathStep::Key("#text".to_owned())),
            _ if part.contains(['[', '(', '*', '|', ' ']) || part.contains("::") => {
                return Err("predicates, functions and axes are not supported");
            }
            _ => {
                let local = name.rsplit(':').next().unwrap_or(name);
                steps.push(PathStep::Key(format!("{at}{local}")));
            }
        }
    }
    Ok(Path { above_row, steps, is_key: false })
}
