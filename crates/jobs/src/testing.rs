//! Small jobs for unit tests.

use std::path::Path;
use std::sync::Arc;

use forebay_core::Destination;
use forebay_core::settings::{SettingError, Settings};
use serde_json::json;

use crate::flow::Flow;
use crate::{Catalog, Ending, Job, Need, Project, Request, Services, TaskKind};

struct NoServices;

impl Services for NoServices {
    fn check(&self, name: &str, _: Need) -> Result<(), SettingError> {
        Err(SettingError::unknown("connection", name, [""; 0]))
    }

    fn database(&self, name: &str) -> Result<Arc<dyn forebay_core::Database>, String> {
        Err(format!("no {name}"))
    }

    fn destination(&self, name: &str, _: &str) -> Result<Arc<dyn Destination>, String> {
        Err(format!("no {name}"))
    }
}

fn parse_in(dir: &Path, name: &str, components: &str) -> Result<Job, SettingError> {
    let table = toml::from_str(&format!("name = {name:?}\ncomponents = [{components}]")).unwrap();
    Job::parse(&Settings { table, base_dir: dir.to_owned() }, Vec::new())
}

pub(crate) fn parse_job(name: &str, components: &str) -> Result<Job, SettingError> {
    parse_in(Path::new(""), name, components)
}

pub(crate) fn request() -> Request {
    let body = r#"{"group": "G", "project": "P", "version": "v", "environment": "e", "job": "J0"}"#;
    Request::parse(body.as_bytes()).0
}

/// Runs the first of the jobs `J0`, `J1`…, each of which starts at its component `A`.
pub(crate) async fn run(jobs: &[&str]) -> Ending {
    let dir = tempfile::tempdir().unwrap();
    let project = json!([{
        "group": "G", "name": "P", "environments": ["e"], "versions": {"v": "."},
        "variables": {
            "region": {"type": "text", "defaults": {"e": "eu"}},
            "limit": {"type": "numeric", "defaults": {"e": 10}},
        },
    }]);
    let mut catalog = Catalog::new(Project::parse_all(&project).unwrap(), Arc::new(NoServices));
    let jobs = jobs.iter().enumerate().map(|(index, rest)| {
        let components = format!(r#"{{ name = "S", type = "start", next = ["A"] }}, {rest}"#);
        parse_in(dir.path(), &format!("J{index}"), &components).unwrap()
    });
    catalog.add_version(0, "v", jobs.collect()).unwrap();
    let flow = Flow::new(catalog.resolve(&request()).unwrap());
    let outcome = flow.run().await;
    flow.log.ending(outcome)
}

pub(crate) fn executed(ending: &Ending) -> Vec<&str> {
    let tasks = ending.tasks.iter().filter(|task| task.kind == TaskKind::Execute);
    tasks.map(|task| task.component.as_str()).collect()
}
