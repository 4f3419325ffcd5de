//! Hides secrets in a line of the config before an error shows it.
//!
//! The line may not be valid TOML and a secret may stand under a misspelt key, so a value is
//! hidden unless its key is known to be harmless. Byte offsets stay as they were.

use std::{collections::HashSet, sync::LazyLock};

use forebay_core::access::Access;

use super::key::{Key, Kind};
use crate::catalog;

/// The schema shows these, but people also write credentials under them, as in a job file.
const DOUBTFUL_KEYS: [&str; 3] = ["body", "headers", "key"];

/// The names under which no table of the config holds a secret.
static HARMLESS_KEYS: LazyLock<HashSet<&str>> = LazyLock::new(|| {
    let own = [
        "TopKeys",
        "Server",
        "Consumer",
        "Source",
        "Target",
        "ColumnSettings",
        "Trigger",
        "Schedule",
    ];
    let connections = catalog::connections().map(|connector| Key::connection(Some(connector)));
    let (mut shown, mut hidden) = (HashSet::from(["env", "file"]), HashSet::from(DOUBTFUL_KEYS));
    for field in own.map(Key::table).into_iter().chain(connections).flat_map(|it| it.fields()) {
        let may_be_secret = field.access.is_secret()
            || matches!(field.access, Access::Url | Access::FileOnly)
            || matches!(field.kind, Kind::Table | Kind::Map);
        let names = if may_be_secret { &mut hidden } else { &mut shown };
        names.extend(field.path.last());
    }
    &shown - &hidden
});

/// `key` is the one that the line's first value belongs to, if the line goes on from another.
pub fn mask<'a>(line: &'a str, mut key: &'a str) -> String {
    if is_table_heading(line) {
        return line.split('#').next().unwrap_or(line).trim_end().to_owned();
    }
    let (mut masked, mut rest, mut key_may_follow) = (String::new(), line, true);
    while let Some(first) = rest.chars().next().filter(|it| *it != '#') {
        let (token, after) = rest.split_at(token_length(rest, first));
        if is_punctuation(first) {
            key_may_follow = matches!(first, '{' | ',') || key_may_follow && first.is_whitespace();
            masked.push_str(token);
        } else if key_may_follow && is_key(token) && starts_value(after) {
            key = token.rsplit('.').next().unwrap_or(token);
            masked.push_str(token);
        } else {
            let shown = mask_value(token, HARMLESS_KEYS.contains(key));
            // Where quotes do not pair up, what follows may be the rest of a secret.
            if shown != token || after.starts_with(|it| !is_punctuation(it)) {
                key = "";
            }
            masked.push_str(&shown);
            key_may_follow = false;
        }
        rest = after;
    }
    masked.trim_end().to_owned()
}

fn is_table_heading(line: &str) -> bool {
    let line = line.split('#').next().unwrap_or(line).trim();
    let name = line.trim_matches(['[', ']']);
    line.starts_with('[') && !name.starts_with(['"', '\'']) && !name.contains(['=', ':', ','])
}

fn is_punctuation(character: char) -> bool {
    character.is_whitespace() || matches!(character, '{' | '}' | '[' | ']' | ',' | '=')
}

fn is_quote(character: char) -> bool {
    matches!(character, '"' | '\'' | '“' | '”' | '‘' | '’')
}

fn is_key(token: &str) -> bool {
    token.chars().all(|it| it.is_alphanumeric() || matches!(it, '_' | '-' | '.' | '"'))
}

/// Base64 ends in `=` too, but no value follows it.
fn starts_value(after_key: &str) -> bool {
    let value = after_key.trim_start().strip_prefix('=').map(str::trim_start);
    value.is_some_and(|value| !value.is_empty() && !value.starts_with('='))
}

fn token_length(rest: &str, first: char) -> usize {
    if is_punctuation(first) {
        return first.len_utf8();
    }
    if !is_quote(first) {
        return rest.find(is_punctuation).unwrap_or(rest.len());
    }
    if rest.starts_with("\"\"\"") || rest.starts_with("'''") {
        return rest.len();
    }
    let mut is_escaped = false;
    for (index, character) in rest.char_indices().skip(1) {
        if character == first && !is_escaped {
            return index + character.len_utf8();
        }
        is_escaped = first == '"' && character == '\\' && !is_escaped;
    }
    rest.len()
}

fn mask_value(token: &str, is_harmless: bool) -> String {
    if matches!(token, "true" | "false") {
        return token.to_owned();
    }
    // A URL may hold a password, and a string that never ends may run into the next value.
    let shown = match (token.find("://"), token.find(['=', '@'])) {
        _ if !is_harmless => 0,
        (Some(scheme), _) => scheme + "://".len(),
        (None, Some(sign)) if !token[..sign].ends_with(['/', '"', '[']) => sign + 1,
        (None, _) => start_of_url_path(token).unwrap_or(token.len()),
    };
    let hide = |it: char| if is_quote(it) { it.to_string() } else { "*".repeat(it.len_utf8()) };
    token[..shown].to_owned() + &token[shown..].chars().map(hide).collect::<String>()
}

/// For a URL that lacks its scheme.
fn start_of_url_path(token: &str) -> Option<usize> {
    let (authority, _) = token.split_once('/')?;
    let host = authority.trim_start_matches(is_quote).split(':').next()?;
    let is_host = host == "localhost" || (host.contains('.') && !host.starts_with('.'));
    is_host.then_some(authority.len() + 1)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_spelling_of_a_line_shows_its_secret() {
        for line in [
            r#"url = "amqp://u:hunter2@h""#,
            r#"pasword = 'hunter2'"#,
            r#"url = amqp://u:hunter2@h?x=1"#,
            r#"token = “hunter2”"#,
            r#"token = "a\"hunter2"#,
            r#"token = """a"hunter2""""#,
            r#"to = ["https://u:hunter2@h/", "file:x"]"#,
            r#"from = { address = "inbox:a", tokn = "hunter2" }"#,
            r#"from = { address = "inbox:a, token = 'hunter2' }"#,
            r#"from = { address = "inbox:a, token = "hunter2" }"#,
            r#"mode = 1 # was hunter2"#,
            r#"  ["https://h/hunter2"]"#,
            r#"from = { address = "inbox:a token "hunter2" }"#,
            "to = [https://u:a,hunter2@h]",
            r#"public_url = "https://u:hunter2@h""#,
            r#"to = ["127.0.0.1:80/hunter2", "hooks.example.com/a/hunter2"]"#,
            "token: hunter2",
            r#"options = "hunter2""#,
            r#"to = [{ address = "db:t", key = "hunter2" }]"#,
            "hunter2==",
        ] {
            let masked = mask(line, "");
            assert!(!masked.contains("hunter2"), "{masked}");
        }
    }

    #[test]
    fn harmless_values_stay_and_offsets_do_not_move() {
        let line = r#"from = { token = "é1", address = "inbox:a" }"#;
        assert_eq!(mask(line, ""), r#"from = { token = "***", address = "inbox:a" }"#);
        assert_eq!(mask(r#"  "file:out","#, "to"), r#"  "file:out","#);
        assert_eq!(mask("[consumers.orders]", ""), "[consumers.orders]");
    }
}
