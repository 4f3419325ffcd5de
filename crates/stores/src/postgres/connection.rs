//! The `postgres` connection, and what its errors mean for a lane.

use std::num::NonZeroU16;
use std::time::{Duration, Instant};

use forebay_auth::{Audience, AuthSettings, Tokens};
use forebay_core::access::{Access, Entries};
use forebay_core::redact::describe;
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::tls::TlsSettings;
use forebay_core::units::Span;
use forebay_core::{Cause, Fault, Notices, blocking, network};
use percent_encoding::percent_decode_str;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::task::JoinHandle;
use tokio::time::timeout;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{ToSql, Type};
use tokio_postgres::{Client, Config, Error, Row};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::verifier::{self, Verify};
use crate::waiting::{DEFAULT_PATIENCE, StallDetector};

const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const DEFAULT_MAX_CONNECTIONS: usize = 20;
/// Other parameters may name a file (`sslkey`) or a socket (`host`).
const URL_PARAMETERS: Entries = Entries(&[(
    Access::Plain,
    "application_name channel_binding connect_timeout password sslmode target_session_attrs",
)]);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct PostgresSettings {
    /// `postgres://USER:PASSWORD@HOST:5432/DATABASE`, with libpq's parameters.
    #[schemars(transform = Access::Url, transform = &URL_PARAMETERS)]
    url: Secret,
    /// Requires TLS, and verifies the server's certificate.
    tls: Option<TlsSettings>,
    /// Signs in with a token, in the place of a password in `url`.
    auth: Option<AuthSettings>,
    /// How long a statement may go unanswered before the connection is made again.
    #[schemars(transform = Access::Plain)]
    timeout: Option<Span>,
    /// The most connections that this node's lanes share. Default: 20.
    #[schemars(transform = Access::Plain)]
    max_connections: Option<NonZeroU16>,
}

/// A database. Creating this value does not connect to it.
#[derive(Clone)]
pub(super) struct Postgres {
    config: Config,
    /// Each connection takes its password from these.
    tokens: Option<Tokens>,
    tls: TlsSettings,
    verify: Verify,
    timeout: Duration,
    /// The time limit for connecting to one address.
    connect_timeout: Duration,
    /// For errors: `Postgres at db:5432`.
    label: String,
    pub(super) max_connections: usize,
}

/// Moves the TLS parameters that the client does not know from `url` to `tls`. Returns the rest
/// of the URL, and what is checked of the server, if the URL says.
fn split_tls(url: &str, tls: &mut TlsSettings) -> (String, Option<Verify>) {
    let Some((base, query)) = url.split_once('?') else { return (url.to_owned(), None) };
    let (mut kept, mut by_mode, mut by_roots) = (Vec::new(), None, None);
    for pair in query.split('&') {
        let (key, value) = pair.split_once('=').unwrap_or((pair, ""));
        let path = || Some(percent_decode_str(value).decode_utf8_lossy().into_owned().into());
        match (key, value) {
            ("sslmode", "verify-ca") => by_mode = Some(Verify::Authority),
            ("sslmode", "verify-full") => by_mode = Some(Verify::AuthorityAndName),
            ("sslmode", "allow") => {}
            ("sslrootcert", "system") => by_roots = Some(Verify::AuthorityAndName),
            ("sslrootcert", _) => (tls.ca_file, by_roots) = (path(), Some(Verify::Authority)),
            ("sslcert", _) => tls.cert_file = path(),
            ("sslkey", _) => tls.key_file = path(),
            _ => kept.push(pair),
        }
    }
    (format!("{base}?{}", kept.join("&")), by_mode.or(by_roots))
}

impl Postgres {
    /// `settings` is the connection's table without its `type`.
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let PostgresSettings { url, tls, auth, timeout, max_connections } = settings.parse()?;
        let has_tls_table = tls.is_some();
        let mut tls = tls.unwrap_or_default();
        let (url, verify) = split_tls(url.expose(), &mut tls);
        // The parser's error is not shown, since it could quote a part of the password.
        let config = url.parse::<Config>().ok().filter(|config| {
            let has_stray_at = |host: &Host| matches!(host, Host::Tcp(it) if it.contains('@'));
            !config.get_hosts().is_empty() && !config.get_hosts().iter().any(has_stray_at)
        });
        let mut config = config.ok_or_else(|| {
            SettingError::new("this is not a Postgres URL, or it has an unknown parameter")
                .help("write postgres://USER:PASSWORD@HOST:5432/DATABASE, percent-encoding `@`, `/` and `?` in the password")
                .at("url")
        })?;
        // A token crosses the connection as it is, and may open more than this database.
        let guards_token = auth.is_some() && config.get_ssl_mode() == SslMode::Prefer;
        let unsaid =
            if has_tls_table || guards_token { Verify::AuthorityAndName } else { Verify::Nothing };
        let verify = verify.unwrap_or(unsaid);
        let verifies = verify != Verify::Nothing;
        if verifies && config.get_ssl_mode() == SslMode::Disable {
            let error = SettingError::new("`sslmode=disable` contradicts the TLS settings");
            return Err(error.help("remove one of them").at("url"));
        }
        if verifies {
            config.ssl_mode(SslMode::Require);
        }
        if config.get_application_name().is_none() {
            config.application_name("forebay");
        }
        let connect_timeout = *config.get_connect_timeout().unwrap_or(&DEFAULT_PATIENCE);
        config.connect_timeout(connect_timeout);
        config.keepalives_idle(config.get_keepalives_idle().min(Duration::from_secs(60)));
        let host = match &config.get_hosts()[0] {
            Host::Tcp(name) => name.clone(),
            Host::Unix(path) => path.display().to_string(),
        };
        let port = *config.get_ports().first().unwrap_or(&5432);
        let label = format!("Postgres at {host}:{port}");
        let tokens = auth.map(|auth| match (config.get_user(), config.get_password()) {
            (_, Some(_)) => Err(AuthSettings::conflict("a password in `url`")),
            (Some(user), _) => {
                auth.tokens(Audience::Postgres { host: &host, port, user }, settings)
            }
            (None, _) => Err(SettingError::new("this names no user to sign in as")
                .help("write postgres://USER@HOST:5432/DATABASE")
                .at("url")),
        });
        let tokens = tokens.transpose()?;
        let timeout = timeout.map_or(DEFAULT_TIMEOUT, |span| span.0);
        if timeout.is_zero() {
            return Err(SettingError::new("no statement is answered in no time").at("timeout"));
        }
        let tls = tls.resolved(settings);
        let max_connections = max_connections.map_or(DEFAULT_MAX_CONNECTIONS, |it| it.get().into());
        Ok(Self { config, tokens, tls, verify, timeout, connect_timeout, label, max_connections })
    }

    /// The first thousand tables that the user may insert into, as an address names them.
    pub async fn tables(&self) -> Result<Vec<String>, Fault> {
        const TABLES: &str = "SELECT CASE WHEN pg_table_is_visible(c.oid) THEN c.relname::text \
            ELSE n.nspname || '.' || c.relname END \
            FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace \
            WHERE c.relkind IN ('r', 'p') AND NOT c.relispartition \
            AND c.relname NOT IN ('_forebay_marks', '_forebay_versions') \
            AND n.nspname !~ '^(pg_|information_schema$)' \
            AND has_table_privilege(c.oid, 'INSERT') ORDER BY 1 LIMIT 1000";
        let session = self.connect().await?;
        let rows = session.rows(TABLES, &[]).await?;
        rows.iter().map(|row| row.try_get(0).map_err(|error| session.fault(&error))).collect()
    }

    pub(super) async fn connect(&self) -> Result<Session, Fault> {
        let tls = blocking(|| verifier::client_config(&self.tls, self.verify));
        let tls = MakeRustlsConnect::new(tls.map_err(|error| {
            Fault::halt(format!("cannot use TLS with {}: {error}", self.label)).because(Cause::Tls)
        })?);
        // The client's own limit is for each address, and ends with the TCP handshake.
        let limit = self.connect_timeout * (self.config.get_hosts().len() as u32 + 1);
        let (config, started) = (self.login().await?, Instant::now());
        let connected = timeout(limit, config.connect(tls.clone())).await;
        let connected =
            connected.map_err(|_| self.no_answer(limit, "set by `connect_timeout` in `url`"));
        let (client, connection) = connected?.map_err(|error| self.fault(&error))?;
        // A probe takes as long as this did, which is long if a first address is down.
        let patience = self.connect_timeout + Duration::from_secs(started.elapsed().as_secs());
        let stall_detector = StallDetector::new(&self.label, patience);
        // Its error also reaches the statement that was running.
        let driver = tokio::spawn(async { drop(connection.await) });
        Ok(Session { client, driver, server: self.clone(), tls, stall_detector })
    }

    async fn login(&self) -> Result<Config, Fault> {
        let mut config = self.config.clone();
        if let Some(tokens) = &self.tokens {
            config.password(tokens.get().await?.expose());
        }
        Ok(config)
    }

    fn no_answer(&self, limit: Duration, setting: &str) -> Fault {
        Fault::retry(format!("{} gave no answer in {} ({setting})", self.label, Span(limit)))
            .because(Cause::Network)
    }

    /// Ends once the server has answered a login, if only with a refusal.
    async fn probe(&self, tls: MakeRustlsConnect) {
        let config = self.login().await.unwrap_or_else(|_| self.config.clone());
        if let Ok((client, connection)) = config.connect(tls).await {
            drop(client);
            let _ = connection.await;
        }
    }

    fn fault(&self, error: &Error) -> Fault {
        let Some(refusal) = error.as_db_error() else {
            let reason = describe(error);
            let halt = |remedy| Fault::halt(format!("{}: {reason}; {remedy}", self.label));
            return if reason.contains("does not support TLS") {
                halt("turn on `ssl` there, or do not require it").because(Cause::Tls)
            } else if reason.contains("password missing") {
                halt("add the password to `url`").because(Cause::Credentials)
            } else {
                network::fault(&self.label, error)
            };
        };
        let what = format!("{}: {}", self.label, refusal.message());
        let halt = |remedy| Fault::halt(format!("{what}; {remedy}"));
        let code = refusal.code().code();
        match (code.get(..2).unwrap_or(""), code) {
            ("28", _) if let Some(tokens) = &self.tokens => {
                tokens.forget();
                halt("it refused the token; check that the user in `url` may sign in by `auth`")
                    .because(Cause::Credentials)
            }
            ("28", _) => halt("check the user and password in `url`").because(Cause::Credentials),
            (_, "42501") => halt("grant that to the user in `url`").because(Cause::Permissions),
            (_, "3D000" | "3F000") => halt("create it, or correct the name").because(Cause::Name),
            (_, "42P10") => halt("add a unique index on the columns of `key`"),
            (_, "25006") => {
                halt("connect to a server that takes writes").because(Cause::Permissions)
            }
            (_, "2200H") => halt("restart the sequence, or give it a wider type"),
            (_, "53100") => halt("make room on the server"),
            // Connections, deadlocks, resources, locks, shutdowns and the server's own I/O.
            ("08" | "25" | "40" | "53" | "55" | "57" | "58", _) => Fault::retry(what),
            _ => Fault::halt(format!("{what} (SQLSTATE {code})")),
        }
    }
}

/// An open connection. Dropping it closes the socket at once, which ends any open transaction.
#[derive(derive_more::Deref)]
pub(super) struct Session {
    #[deref]
    client: Client,
    driver: JoinHandle<()>,
    server: Postgres,
    tls: MakeRustlsConnect,
    stall_detector: StallDetector,
}

impl Session {
    /// Has it show its long waits among `notices`.
    pub(super) fn report_to(&mut self, notices: &Notices) {
        self.stall_detector = self.stall_detector.reporting_to(notices);
    }

    /// Awaits a statement within the connection's `timeout`, and classifies its error.
    pub(super) async fn run<T>(
        &self,
        statement: impl Future<Output = Result<T, Error>>,
    ) -> Result<T, Fault> {
        self.attempt(statement).await?.map_err(|error| self.fault(&error))
    }

    /// Like [`run`](Self::run), for a caller that looks at the error itself.
    pub(super) async fn attempt<T>(&self, statement: impl Future<Output = T>) -> Result<T, Fault> {
        let limit = self.server.timeout;
        let answer = timeout(limit, self.wait(statement)).await;
        answer.map_err(|_| self.server.no_answer(limit, "the connection's `timeout`"))?
    }

    /// Awaits a statement however long it runs, unless the server goes silent.
    pub(super) async fn wait<T>(&self, statement: impl Future<Output = T>) -> Result<T, Fault> {
        self.stall_detector.wait(statement, || self.server.probe(self.tls.clone())).await
    }

    /// The rows of a query whose parameters are all text.
    pub(super) async fn rows(&self, sql: &str, parameters: &[&str]) -> Result<Vec<Row>, Fault> {
        let typed = parameters.iter().map(|text| (text as &(dyn ToSql + Sync), Type::TEXT));
        self.run(self.query_typed(sql, &typed.collect::<Vec<_>>())).await
    }

    /// Says what an error means, in words that hold no secret.
    pub(super) fn fault(&self, error: &Error) -> Fault {
        self.server.fault(error)
    }

    pub(super) async fn run_script(&self, sql: &str) -> Result<(), Fault> {
        self.run(self.batch_execute(sql)).await
    }
}

impl Drop for Session {
    fn drop(&mut self) {
        self.driver.abort();
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    fn postgres(url: &str) -> Result<Postgres, SettingError> {
        Postgres::new(&Settings::from_json(json!({"url": url})))
    }

    #[test]
    fn libpq_parameters_choose_whether_the_server_is_verified() {
        let verify = |query: &str| postgres(&format!("postgres://u@db/x?{query}")).unwrap().verify;
        assert_eq!(verify("sslmode=require"), Verify::Nothing);
        assert_eq!(verify("sslmode=require&sslrootcert=ca.pem"), Verify::Authority);
        assert_eq!(verify("sslmode=verify-full&sslrootcert=ca.pem"), Verify::AuthorityAndName);
    }

    #[test]
    fn a_token_goes_only_to_a_verified_server_unless_the_url_says_otherwise() {
        for (query, verify, mode) in [
            ("", Verify::AuthorityAndName, SslMode::Require),
            ("?sslmode=prefer", Verify::AuthorityAndName, SslMode::Require),
            ("?sslmode=require", Verify::Nothing, SslMode::Require),
            ("?sslmode=disable", Verify::Nothing, SslMode::Disable),
        ] {
            let url = format!("postgres://u@db/x{query}");
            let table = json!({"url": url, "auth": {"type": "token", "token": "t"}});
            let server = Postgres::new(&Settings::from_json(table)).unwrap();
            assert_eq!((server.verify, server.config.get_ssl_mode()), (verify, mode));
        }
    }

    #[test]
    fn a_bad_url_is_refused_without_quoting_it() {
        for url in ["postgres://u:hunter2@db:port/x", "postgres://u:a@hunter2@db/x", "hunter2"] {
            let error = postgres(url).err().unwrap().to_string();
            assert!(error.starts_with("url: ") && !error.contains("hunter2"), "{error}");
        }
    }
}
