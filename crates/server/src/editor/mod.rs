//! The routes that read and change the config.

mod connections;
mod consumers;
mod edit;
mod forms;
mod guard;
mod preview;
mod review;
mod sample;
mod schemas;
mod trigger;

use forebay_core::blocking;
use forebay_node::config::{self, Config, is_read_only};
use forebay_node::runtime::Changes;
use schemars::JsonSchema;
use serde::Serialize;
use serde_json::{Map, Value};

pub use self::consumers::add_consumer;
use super::{Api, App, Json, Reply};

pub fn routes(api: &mut Api) {
    api.tag("Config");
    api.get("/config", "The config file's revision, and whether it can be changed", about);
    api.post("/config/reload", "Take up the config and the job files as they are now", reload);
    api.get("/config/schema", "The JSON Schema of the config file", json_schema);
    connections::routes(api);
    consumers::routes(api);
    schemas::routes(api);
    trigger::routes(api);
}

#[derive(Default, Serialize, JsonSchema)]
struct ConfigFile {
    revision: String,
    path: String,
    read_only: bool,
    /// The folder under which paths may be set, as the config writes it.
    files_root: String,
    /// Why the file cannot be read as it is.
    error: Option<String>,
    /// The consumers that do not run as the file has them, until a reload.
    outdated: Vec<String>,
}

async fn about(app: App) -> Reply<ConfigFile> {
    let path = &app.node.config_path;
    let mut file = ConfigFile {
        path: path.display().to_string(),
        read_only: is_read_only(path),
        ..ConfigFile::default()
    };
    let read = |config: Config| {
        Ok((edit::revision(&config), config.files_root()?, blocking(|| app.node.outdated(&config))))
    };
    match app.config().and_then(read) {
        Ok(read) => (file.revision, file.files_root, file.outdated) = read,
        Err(failure) => file.error = Some(failure.to_string()),
    }
    Ok(Json(file))
}

async fn reload(app: App) -> Reply<Changes> {
    Ok(Json(app.node.take_turn().await?.reload().await?))
}

async fn json_schema() -> Json<Map<String, Value>> {
    Json(config::json_schema().as_object().cloned().unwrap_or_default())
}
