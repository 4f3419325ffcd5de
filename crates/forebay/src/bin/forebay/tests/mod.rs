//! A connector that is only its module and one entry in the catalog works everywhere.

#![allow(clippy::unwrap_used)]

mod lines;

use std::fs;
use std::io::Read;
use std::net::TcpListener;
use std::path::Path;
use std::time::Duration;

use forebay_node::config::{Config, json_schema};
use forebay_node::runtime::Node;
use forebay_node::{catalog, plan};
use forebay_server::Server;
use reqwest::Method;
use serde_json::{Value, json};

use crate::commands::{check, config};

const TOKEN: &str = "a-token";

/// Writes a config that uses the connector, with `more` in its connection.
fn configure(dir: &Path, host: &str, more: &str) -> Config {
    catalog::with(&[lines::LINES]);
    let text = format!(
        r#"server = {{ listen = "127.0.0.1:0", token = "{TOKEN}" }}
connections.out = {{ type = "lines", host = "{host}", passcode = "hunter2"{more} }}

[consumers.c]
from = "file:in"
to = [{{ address = "out:news", line_prefix = "> ", mode = "payload", rows = "$.lines[*]" }}]
"#
    );
    fs::write(dir.join("forebay.toml"), text).unwrap();
    fs::create_dir_all(dir.join("in")).unwrap();
    Config::load(&dir.join("forebay.toml")).unwrap()
}

fn line_server() -> (TcpListener, String) {
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let host = listener.local_addr().unwrap().to_string();
    (listener, host)
}

#[tokio::test(flavor = "multi_thread")]
async fn check_tests_it_and_masks_its_secret_in_an_error() {
    let (dir, (_listener, host)) = (tempfile::tempdir().unwrap(), line_server());
    let report = json!(check::report(&configure(dir.path(), &host, ""), true).await.unwrap());
    assert_eq!(report["consumers"]["c"]["targets"][0]["guarantee"], "at least once");
    let connection = &report["tests"][0];
    assert_eq!(
        (&connection["subject"], &connection["ok"]),
        (&json!("connection out"), &json!(true))
    );

    let misspelt = configure(dir.path(), &host, r#", plugn = "x""#);
    let error = check::report(&misspelt, false).await.err().unwrap().to_string();
    assert!(error.contains("did you mean `plugin`?"), "{error}");
    assert!(error.contains(&host) && !error.contains("hunter2"), "{error}");
}

#[test]
fn the_reference_and_the_json_schema_describe_it() {
    catalog::with(&[lines::LINES]);
    let reference = config::reference();
    assert!(reference.contains("### Line server: `type = \"lines\"`"));
    assert!(reference.contains("| `host` | string, required | The server, as `host:port`. |"));
    assert!(reference.contains("| `line_prefix` | string | What stands before each row. |"));
    let required = &json_schema()["definitions"]["connection.lines"]["required"];
    assert_eq!(*required, json!(["host", "passcode"]));
}

#[tokio::test(flavor = "multi_thread")]
async fn it_gets_the_rows_of_a_running_consumer() {
    let (dir, (listener, host)) = (tempfile::tempdir().unwrap(), line_server());
    let config = configure(dir.path(), &host, "");
    fs::write(dir.path().join("in/a.json"), r#"{"lines": [{"n": 1}, {"n": 2}]}"#).unwrap();
    let _lock = config.folder.access().await.unwrap();
    config.folder.keys_or_create().unwrap();
    let node = Node::new(&config, plan::all(&config, &config.consumer_names).unwrap(), &[]);
    node.open(&config.consumer_names).await.unwrap();
    node.until_idle(Duration::from_millis(500)).await.unwrap();
    node.close(Duration::ZERO).await;
    listener.set_nonblocking(true).unwrap();
    let mut received = String::new();
    listener.accept().unwrap().0.read_to_string(&mut received).unwrap();
    let rows = [r#"> {"n":1,"_rescued":null}"#, r#"> {"n":2,"_rescued":null}"#];
    assert_eq!(Vec::from_iter(received.lines()), ["hunter2 news", rows[0], rows[1]]);
}

#[tokio::test(flavor = "multi_thread")]
async fn the_api_has_its_form_and_guards_its_keys() {
    let (dir, (_listener, host)) = (tempfile::tempdir().unwrap(), line_server());
    let config = configure(dir.path(), &host, r#", plugin = "unmarked""#);
    let node = Node::new(&config, Vec::new(), &[]);
    let settings = config.server().unwrap().unwrap();
    let server = Server::bind(settings, &config.folder, &node.notices).await.unwrap();
    let url = format!("{}/api/v1", server.url());
    tokio::spawn(server.serve(node, crate::commands::run::MANAGER, std::future::pending()));
    let client = reqwest::Client::builder().no_proxy().build().unwrap();
    let call = async |method, path: &str, body: Value| {
        let request = client.request(method, format!("{url}{path}")).bearer_auth(TOKEN);
        let reply = request.json(&body).send().await.unwrap();
        (reply.status().as_u16(), reply.json::<Value>().await.unwrap())
    };

    let (_, types) = call(Method::GET, "/connection-types", json!({})).await;
    let form = types["types"].as_array().unwrap().iter().find(|it| it["type"] == "lines").unwrap();
    let fields = form["fields"].as_array().unwrap().iter();
    let fields: Value =
        fields.map(|it| json!([it["path"], it["secret"], it["editable"]])).collect();
    assert_eq!(
        fields,
        json!([["host", false, true], ["passcode", true, true], ["plugin", false, false]])
    );
    assert_eq!(form["target_options"][0]["path"], "line_prefix");

    let (_, saved) = call(Method::GET, "/connections/out", json!({})).await;
    let hidden = json!({"hidden": true});
    let shown = json!({"type": "lines", "host": host, "passcode": hidden, "plugin": hidden});
    assert_eq!(saved["settings"], shown);
    for (key, value, refused) in [
        ("host", "127.0.0.1:1", json!("passcode")),
        ("plugin", "mine", json!("plugin")),
        ("passcode", "new", Value::Null),
    ] {
        let mut settings = shown.clone();
        settings[key] = value.into();
        let trial = json!({"name": "out", "settings": settings});
        let (status, reply) = call(Method::POST, "/connection-test", trial).await;
        assert_eq!(
            (status, &reply["field"]),
            (if refused.is_null() { 200 } else { 403 }, &refused)
        );
    }
    let (_, consumer) = call(Method::GET, "/config/consumers/c", json!({})).await;
    assert_eq!(consumer["settings"]["to"][0]["line_prefix"], "> ");
}
