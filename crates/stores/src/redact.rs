//! Turns a client's error into words that hold no secret.

use std::error::Error;

/// The error with those of its causes that it does not quote already.
pub(crate) fn describe(error: &dyn Error) -> String {
    let mut text = error.to_string();
    for cause in std::iter::successors(error.source(), |error| (*error).source()) {
        let cause = cause.to_string();
        if !text.contains(&cause) {
            text = format!("{text}: {cause}");
        }
    }
    text
}

/// One line of `text`, without any of `secrets` and without the query of any URL.
pub(crate) fn without_secrets(text: &str, secrets: &[String]) -> String {
    // A shorter one would blank out parts of ordinary words.
    const SHORTEST_SECRET_BYTES: usize = 4;
    let mut secrets: Vec<_> =
        secrets.iter().filter(|it| it.len() >= SHORTEST_SECRET_BYTES).collect();
    secrets.sort_by_key(|secret| std::cmp::Reverse(secret.len()));
    let text = secrets.iter().fold(text.to_owned(), |text, secret| text.replace(*secret, "***"));
    let words = text.split(|it: char| it.is_whitespace() || it.is_control());
    let words = words.filter(|word| !word.is_empty()).map(|word| match word.split_once('?') {
        Some((url, _)) if url.contains("://") => url,
        _ => word,
    });
    words.collect::<Vec<_>>().join(" ")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn secrets_queries_and_control_characters_are_left_out() {
        let text = "PUT https://host/a?sig=abc failed\n\u{1b}for hunter2; why?";
        assert_eq!(
            without_secrets(text, &["hunter2".to_owned()]),
            "PUT https://host/a failed for ***; why?"
        );
    }
}
