//! The `spark` connection.

use std::net::{Ipv4Addr, SocketAddr};
use std::path::PathBuf;
use std::process::Stdio;

use forebay_core::access::{Access, Entries};
use forebay_core::settings::{Secret, SettingError, Settings};
use forebay_core::{Cause, Fault};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::Deserialize;
use tokio::net::TcpStream;
use tokio::process::Command;

const OLDEST_SPARK: (u32, u32) = (4, 2);
/// The settings that are read before the driver's Python runs, and so go on the command line.
const LAUNCH_KEYS: [&str; 11] = [
    "spark.driver.memory",
    "spark.driver.extraClassPath",
    "spark.driver.extraJavaOptions",
    "spark.driver.extraLibraryPath",
    "spark.jars",
    "spark.jars.packages",
    "spark.jars.ivySettings",
    "spark.kerberos.keytab",
    "spark.kerberos.principal",
    "spark.pyspark.python",
    "spark.pyspark.driver.python",
];
const OWN_KEYS: [&str; 2] = ["spark.master", "spark.submit.deployMode"];
/// The rest of Forebay's environment may hold its key and its brokers' passwords.
const INHERITED: [&str; 7] = ["PATH", "HOME", "USER", "LANG", "TZ", "TMPDIR", "KUBECONFIG"];
const INHERITED_PREFIXES: [&str; 10] = [
    "SPARK_",
    "PYSPARK_",
    "PYTHON",
    "JAVA_",
    "HADOOP_",
    "YARN_",
    "KRB5",
    "LC_",
    "LD_",
    "SSL_CERT_",
];

/// Any other setting may be a password, and is hidden.
const CONF: Entries = Entries(&[
    (Access::CredentialFile, "*.keytab *.location *_file"),
    (
        Access::Shown,
        "*.cores *.dir *.file *.home *.jars *.java *.max *.memory *.packages *.partitions *.path \
         *.python *.url",
    ),
]);

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub struct ClusterSettings {
    /// As `spark-submit --master` takes it, such as `spark://host:7077` or `local[2]`.
    #[schemars(transform = Access::Shown)]
    master: String,
    /// Spark's own settings, such as `"spark.cores.max" = "4"`.
    #[serde(default)]
    #[schemars(transform = &CONF)]
    conf: IndexMap<String, Secret>,
    /// The `spark-submit` to run. The default is the one on the PATH.
    #[schemars(transform = Access::Shown)]
    submit: Option<PathBuf>,
    /// Where executors reach this node's server. The default comes from `server.listen`.
    #[schemars(transform = Access::Shown)]
    forebay_url: Option<String>,
    /// The URLs of all nodes, for one query over their rows. The first node runs it.
    #[schemars(transform = Access::Shown)]
    nodes: Option<Vec<String>>,
    /// With `nodes`: the secret by which the query reads them. It is the same on every node.
    token: Option<Secret>,
    /// The certificate authority of this node's server, if the machines do not trust it already.
    #[schemars(transform = Access::AuthorityFile)]
    ca_file: Option<PathBuf>,
}

/// A Spark cluster. Creating this value does not connect to it.
#[derive(Clone)]
pub struct Cluster {
    master: String,
    conf: IndexMap<String, Secret>,
    submit: PathBuf,
    forebay_url: Option<String>,
    pub(super) ca_file: Option<PathBuf>,
    /// Their URLs, and the token that opens their lanes.
    pub(super) nodes: Option<(Vec<String>, Secret)>,
}

impl Cluster {
    /// `settings` is the connection's table without its `type`.
    pub fn new(settings: &Settings) -> Result<Self, SettingError> {
        let ClusterSettings { master, conf, submit, forebay_url, nodes, token, ca_file } =
            settings.parse().map_err(advise_on_conf)?;
        let is_master = ["local", "spark://", "yarn", "k8s://"].map(|it| master.starts_with(it));
        if !is_master.contains(&true) || master.contains(char::is_whitespace) {
            let remedy = "write \"spark://HOST:7077\", \"yarn\", \"k8s://…\" or \"local[2]\"";
            return Err(SettingError::new("this is not a Spark master").help(remedy).at("master"));
        }
        for key in conf.keys() {
            let error = if OWN_KEYS.contains(&key.as_str()) {
                SettingError::new("Forebay sets this itself").help("remove it")
            } else if !key.starts_with("spark.") {
                SettingError::new("Spark would ignore this")
                    .help("its settings start with `spark.`")
            } else {
                continue;
            };
            return Err(error.at(key).at("conf"));
        }
        let forebay_url =
            forebay_url.map(node_url).transpose().map_err(|it| it.at("forebay_url"))?;
        let nodes = read_nodes(nodes, token)?;
        // The driver runs in a folder of its own.
        let in_full = |path: PathBuf| std::path::absolute(settings.resolve(&path)).unwrap_or(path);
        let submit = submit.map_or_else(|| "spark-submit".into(), in_full);
        Ok(Self { master, conf, submit, forebay_url, ca_file: ca_file.map(in_full), nodes })
    }

    /// Where executors reach a server that listens here.
    pub fn url_of(&self, listen: SocketAddr, has_tls: bool) -> Result<String, SettingError> {
        let url = self.own_url(listen, has_tls)?;
        if self.nodes.iter().any(|(urls, _)| !urls.contains(&url)) {
            let problem =
                format!("this node is {url}, which is not among the connection's `nodes`");
            return Err(
                SettingError::new(problem).help("add it there, or set `forebay_url` to its entry")
            );
        }
        Ok(url)
    }

    fn own_url(&self, mut listen: SocketAddr, has_tls: bool) -> Result<String, SettingError> {
        if let Some(url) = &self.forebay_url {
            return Ok(url.clone());
        }
        if listen.ip().is_unspecified() && self.master.starts_with("local") {
            listen.set_ip(Ipv4Addr::LOCALHOST.into());
        }
        if listen.ip().is_unspecified() || listen.port() == 0 {
            return Err(SettingError::new("`server.listen` does not say where executors reach it")
                .help("add forebay_url = \"http://HOST:PORT\" to the Spark connection"));
        }
        Ok(format!("{}://{listen}", if has_tls { "https" } else { "http" }))
    }

    pub(super) fn session_conf(&self) -> IndexMap<&str, &str> {
        self.conf.iter().map(|(key, value)| (key.as_str(), value.expose())).collect()
    }

    /// The values of the settings that Spark itself would redact.
    pub(super) fn secrets(&self) -> impl Iterator<Item = &str> {
        let is_secret = |key: &str| {
            ["secret", "password", "token", "key"].iter().any(|it| key.to_lowercase().contains(it))
        };
        self.conf.iter().filter(move |(key, _)| is_secret(key)).map(|(_, value)| value.expose())
    }

    fn command(&self) -> Command {
        let inherited = std::env::vars_os().filter(|(name, _)| {
            let name = name.to_string_lossy();
            INHERITED.contains(&&*name) || INHERITED_PREFIXES.iter().any(|it| name.starts_with(it))
        });
        let mut command = Command::new(&self.submit);
        command.env_clear().envs(inherited).stdin(Stdio::null()).kill_on_drop(true);
        command
    }

    /// `spark-submit`, ready for the program's name.
    pub(super) fn submission(&self) -> Command {
        let mut command = self.command();
        command.args(["--master", &self.master, "--deploy-mode", "client"]);
        for (key, value) in self.conf.iter().filter(|(key, _)| LAUNCH_KEYS.contains(&key.as_str()))
        {
            command.arg("--conf").arg(format!("{key}={}", value.expose()));
        }
        command
    }

    pub(super) fn cannot_run(&self, error: std::io::Error) -> Fault {
        Fault::halt(format!(
            "cannot run {}: {error}; install PySpark 4.2 or later and pyarrow, or set the \
             connection's `submit`",
            self.submit.display()
        ))
    }

    /// Checks Spark's version, and that a standalone master listens. It submits nothing.
    pub async fn test(&self) -> Result<(), Fault> {
        let output = self.command().arg("--version").output().await;
        let output = output.map_err(|error| self.cannot_run(error))?;
        let said = String::from_utf8_lossy(&[output.stdout, output.stderr].concat()).into_owned();
        match version_in(&said) {
            Some(found) if found >= OLDEST_SPARK => {}
            Some((major, minor)) => {
                return Err(Fault::halt(format!(
                    "this is Spark {major}.{minor}; install 4.2 or later"
                )));
            }
            None => {
                let last_line = said.trim().lines().last().unwrap_or("it printed nothing");
                return Err(Fault::halt(format!("{} fails: {last_line}", self.submit.display())));
            }
        }
        let mut reached = Ok(());
        for address in self.master.strip_prefix("spark://").into_iter().flat_map(|it| it.split(','))
        {
            reached = TcpStream::connect(address).await.map(drop).map_err(|error| {
                Fault::retry(format!("cannot reach the master at {address}: {error}"))
                    .because(Cause::Network)
            });
            if reached.is_ok() {
                break;
            }
        }
        reached
    }
}

fn node_url(url: String) -> Result<String, SettingError> {
    if (url.starts_with("http://") || url.starts_with("https://")) && !url.contains([',', '@']) {
        return Ok(url.trim_end_matches('/').to_owned());
    }
    Err(SettingError::new("this is not the URL of one node")
        .help("write it like \"http://10.0.0.5:7411\""))
}

fn read_nodes(
    urls: Option<Vec<String>>,
    token: Option<Secret>,
) -> Result<Option<(Vec<String>, Secret)>, SettingError> {
    let (urls, token) = match (urls, token) {
        (None, None) => return Ok(None),
        (Some(urls), Some(token)) if !token.expose().trim().is_empty() => (urls, token),
        (Some(_), _) => {
            let error = SettingError::new("the query needs a `token` to read the other nodes");
            return Err(error
                .help("add token = { env = \"NAME\" }, the same on every node")
                .at("nodes"));
        }
        (None, Some(_)) => {
            return Err(SettingError::new("this has no effect without `nodes`")
                .help("remove it")
                .at("token"));
        }
    };
    let mut nodes = Vec::new();
    for (index, url) in urls.into_iter().enumerate() {
        let url = node_url(url).map_err(|error| error.at(index).at("nodes"))?;
        if nodes.contains(&url) {
            return Err(SettingError::new("this node is listed twice").at(index).at("nodes"));
        }
        nodes.push(url);
    }
    Ok(Some((nodes, token)))
}

/// In TOML, a dotted key without quotes is a table.
fn advise_on_conf(error: SettingError) -> SettingError {
    match &error.path[..] {
        [conf, _] if conf == "conf" => error.help("quote both sides: \"spark.cores.max\" = \"4\""),
        _ => error,
    }
}

/// The banner's last line ends in `version 4.3.0`.
fn version_in(banner: &str) -> Option<(u32, u32)> {
    let mut numbers = banner.split_once("\\   version ")?.1.split('.').map(str::parse);
    Some((numbers.next()?.ok()?, numbers.next()?.ok()?))
}
