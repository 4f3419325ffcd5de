//! How the config or a command names a job to run. What has only one choice may be left out.

use forebay_core::settings::SettingError;
use indexmap::{IndexMap, IndexSet};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::Value;

use crate::variable::{Kind, Literal, Variable, Variables};
use crate::{Landed, Project, Request};

/// What a run is told of the commits that started it. Every job has these variables.
const LANDED: [(&str, Kind); 4] = [
    ("landed_consumer", Kind::Text),
    ("landed_target", Kind::Text),
    ("landed_messages", Kind::Numeric),
    ("landed_rows", Kind::Numeric),
];

/// A job to run after each commit to this target.
#[derive(Clone, Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "RunJob", transform = forebay_core::access::plain_keys)]
pub struct JobCallKeys {
    /// The job's name.
    pub job: String,
    /// The project's group, if there are several.
    pub group: Option<String>,
    /// The project, if there are several.
    pub project: Option<String>,
    /// The version, if there are several.
    pub version: Option<String>,
    /// The environment, if there are several.
    pub environment: Option<String>,
    /// Values in the place of the variables' defaults.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, Value>")]
    pub variables: IndexMap<String, Literal>,
}

/// A target with a `run_job`.
pub struct LaneJob {
    pub consumer: String,
    pub target: String,
    /// Whether its messages land only later, as the rows of a window.
    pub has_window: bool,
    pub request: Request,
}

impl JobCallKeys {
    /// The job and its variables are checked by [`Catalog::check`](crate::Catalog::check).
    pub fn request<'a>(
        &self,
        projects: impl Iterator<Item = &'a Project>,
    ) -> Result<Request, SettingError> {
        let mut projects = Vec::from_iter(projects);
        if projects.is_empty() {
            return Err(SettingError::new("the config has no project").help("add [[projects]]"));
        }
        projects.retain(|it| self.group.as_ref().is_none_or(|group| it.name.group == *group));
        if let (Some(group), []) = (&self.group, &projects[..]) {
            return Err(SettingError::new(format!("unknown group `{group}`"))
                .help("name the `group` of one of the [[projects]]")
                .at("group"));
        }
        let name = choose("project", &self.project, projects.iter().map(|it| &it.name.project))?;
        projects.retain(|it| it.name.project == name);
        choose("group", &self.group, projects.iter().map(|it| &it.name.group))?;
        let project = projects[0];
        let as_json = |(name, value): (&String, &Literal)| {
            (name.clone(), Value::from(value.0.as_str()).to_string())
        };
        Ok(Request {
            project: project.name.clone(),
            version: choose("version", &self.version, project.versions.keys())?,
            environment: choose("environment", &self.environment, project.environments.keys())?,
            job: self.job.clone(),
            variables: self.variables.iter().map(as_json).collect(),
        })
    }
}

fn choose<'a>(
    key: &str,
    given: &Option<String>,
    known: impl Iterator<Item = &'a String>,
) -> Result<String, SettingError> {
    let known = Vec::from_iter(IndexSet::<&str>::from_iter(known.map(String::as_str)));
    match (given, &known[..]) {
        (Some(name), _) if known.contains(&name.as_str()) => Ok(name.clone()),
        (Some(name), _) => Err(SettingError::unknown(key, name, &known).at(key)),
        (None, [only]) => Ok((*only).to_owned()),
        (None, _) => Err(SettingError::new(format!("there is more than one {key}"))
            .help(format!("name the `{key}`: `{}`", known.join("` or `")))),
    }
}

/// For a run that no commit has started.
pub(crate) fn nothing_landed() -> Variables {
    let empty = |kind| if kind == Kind::Text { String::new() } else { "0".to_owned() };
    LANDED.map(|(name, kind)| (name.to_owned(), Variable { kind, text: empty(kind) })).into()
}

impl LaneJob {
    pub(crate) fn request_for(&self, landed: Landed) -> Request {
        let (messages, rows) = (landed.messages.to_string(), landed.rows.to_string());
        let values = [&self.consumer, &self.target, &messages, &rows];
        let mut request = self.request.clone();
        for ((name, _), value) in LANDED.into_iter().zip(values) {
            request.variables.insert(name.to_owned(), Value::from(value.as_str()).to_string());
        }
        request
    }
}
