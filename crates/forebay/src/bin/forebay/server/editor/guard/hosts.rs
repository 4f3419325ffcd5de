//! Where the API may point a connection. Errors never quote a URL, which may hold a password.

use forebay_core::settings::SettingError;
use serde_json::Value;

use super::rules::Rule;
use super::{IN_THE_FILE, edit_in_the_file};

/// Others may name a file (`sslkey`) or a socket (`host`).
const URL_PARAMETERS: [&str; 10] = [
    "application_name",
    "auth_mechanism",
    "channel_binding",
    "connect_timeout",
    "connection_name",
    "connection_timeout",
    "heartbeat",
    "password",
    "sslmode",
    "target_session_attrs",
];

/// Only a spelling that every client reads alike passes, so that none finds a path in it.
pub fn check_url(text: &str) -> Result<(), Objection> {
    let malformed = |problem: &str| {
        let remedy = "write SCHEME://USER:PASSWORD@HOST:PORT/PATH, and percent-encode any space \
                      and : / ? # @ in the password";
        Objection::Invalid(SettingError::new(problem).help(remedy))
    };
    let parts = text.split_once("://").filter(|(scheme, _)| {
        scheme.chars().all(|it| it.is_ascii_alphanumeric()) && !text.contains(char::is_whitespace)
    });
    let (scheme, rest) = parts.ok_or_else(|| malformed("this is not a URL"))?;
    let (authority, rest) = rest.split_at(rest.find(['/', '?', '#']).unwrap_or(rest.len()));
    let host = authority.split_once('@').map_or(authority, |(_, host)| host);
    let is_web = matches!(scheme, "http" | "https");
    if host.contains('@') || rest.contains('@') && !is_web {
        return Err(malformed("this URL has a stray @"));
    }
    let is_of_host = |it: char| it.is_alphanumeric() || ".-_:[],".contains(it);
    if scheme.eq_ignore_ascii_case("file") || host.is_empty() || !host.chars().all(is_of_host) {
        return Err(
            edit_in_the_file("a URL that is set here names a host, not a file or socket").into()
        );
    }
    let parameters = rest.split_once('?').into_iter().flat_map(|(_, query)| query.split('&'));
    let mut names = parameters.map(|pair| pair.split('=').next().unwrap_or(pair));
    if !is_web && names.any(|name| !name.is_empty() && !URL_PARAMETERS.contains(&name)) {
        let known = URL_PARAMETERS.join("`, `");
        return Err(edit_in_the_file(format!(
            "a URL that is set here may have only the parameters `{known}`"
        ))
        .into());
    }
    Ok(())
}

/// A value that is merely wrong, or one that the guard refuses.
pub enum Objection {
    Invalid(SettingError),
    Refused(SettingError),
}

impl From<SettingError> for Objection {
    fn from(error: SettingError) -> Self {
        Self::Refused(error)
    }
}

pub fn check_text(rule: Rule, text: &str) -> Result<(), Objection> {
    let is_label = text.chars().all(|it| it.is_ascii_alphanumeric() || it == '-');
    match rule {
        Rule::Url => check_url(text),
        Rule::HostLabel if !is_label => {
            Err(SettingError::new("this may have only letters, digits and hyphens").into())
        }
        _ => Ok(()),
    }
}

/// A cloud client with no keys of its own uses the machine's, which must not reach a chosen host.
pub fn check_machine_credentials(connection: &Value) -> Result<(), SettingError> {
    let has = |table: &Value, keys: &[&str]| {
        keys.iter().all(|key| table.get(key).is_some_and(|it| it != ""))
    };
    let (options, aws) = (&connection["options"], ["access_key_id", "secret_access_key"]);
    let refusal = |remedy: &str| {
        SettingError::new("this would send the machine's own credentials to that host")
            .help(format!("{remedy}, or {IN_THE_FILE}"))
            .at("endpoint")
    };
    match connection["type"].as_str() {
        Some("sqs") if has(connection, &["endpoint"]) && !has(connection, &aws) => {
            Err(refusal("give `access_key_id` and `secret_access_key`"))
        }
        Some("store")
            if has(options, &["endpoint"])
                && ![&aws[..], &["access_key"], &["sas_key"]].iter().any(|it| has(options, it)) =>
        {
            Err(refusal("give the store's keys in `options`").at("options"))
        }
        Some("pubsub")
            if connection.get("endpoint").is_some_and(|it| !is_google_or_emulator(it)) =>
        {
            Err(refusal("name a host under googleapis.com, or an emulator by http://"))
        }
        _ => Ok(()),
    }
}

fn is_google_or_emulator(endpoint: &Value) -> bool {
    let endpoint = endpoint.as_str().unwrap_or("");
    let host = endpoint.strip_prefix("https://").unwrap_or("");
    let host = host.trim_end_matches('/').trim_end_matches(":443");
    let is_name = host.chars().all(|it| it.is_ascii_alphanumeric() || ".-".contains(it));
    endpoint.starts_with("http://") || is_name && host.ends_with(".googleapis.com")
}
