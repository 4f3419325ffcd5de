//! The `[[projects]]` of the config.

use std::path::PathBuf;

use derive_more::Display;
use forebay_core::settings::{self, SettingError};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::ScheduleStatus;
use crate::call::nothing_landed;
use crate::schedule::{Schedule, ScheduleKeys};
use crate::variable::{self, Kind, Literal, Variables};

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Project")]
pub struct ProjectKeys {
    /// The group that requests name.
    group: String,
    /// The project that requests name.
    name: String,
    /// While it is off, requests and commits wait on disk, and no schedule runs. Default: `false`.
    #[serde(default)]
    schedules_enabled: bool,
    /// The environments that requests may name.
    environments: Vec<String>,
    /// Each version's folder of job files.
    versions: IndexMap<String, PathBuf>,
    /// Each variable's `type`, and its `defaults` by environment.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, Value>")]
    variables: IndexMap<String, Declaration>,
    /// By environment, the connection to use for one that a job names.
    #[serde(default)]
    connections: IndexMap<String, IndexMap<String, String>>,
    /// The jobs that run at set times.
    #[serde(default)]
    schedules: Vec<ScheduleKeys>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
struct Declaration {
    #[serde(rename = "type")]
    kind: Kind,
    #[serde(default)]
    defaults: IndexMap<String, Literal>,
}

#[derive(
    Debug, Clone, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize, Display,
)]
#[display("{group}/{project}")]
pub struct ProjectName {
    pub group: String,
    pub project: String,
}

pub struct Project {
    pub name: ProjectName,
    pub schedules_enabled: bool,
    /// Each version's folder of job files, as the config writes it.
    pub versions: IndexMap<String, PathBuf>,
    pub(crate) environments: IndexMap<String, Environment>,
    pub(crate) schedules: Vec<Schedule>,
}

pub(crate) struct Environment {
    pub(crate) defaults: Variables,
    connections: IndexMap<String, String>,
}

impl Environment {
    /// The connection that a job's name for one means here.
    pub(crate) fn connection<'a>(&'a self, name: &'a str) -> &'a str {
        self.connections.get(name).map_or(name, String::as_str)
    }
}

impl Project {
    /// Reads the list of projects. Null is none.
    pub fn parse_all(list: &Value) -> Result<Vec<Self>, SettingError> {
        let mut projects: Vec<Self> = Vec::new();
        let list: Option<Vec<ProjectKeys>> = settings::parse(list)?;
        for (index, keys) in list.into_iter().flatten().enumerate() {
            let project = Self::of(keys).map_err(|error| error.at(index))?;
            if projects.iter().any(|other| other.name == project.name) {
                let error = SettingError::new(format!("`{}` is defined twice", project.name));
                return Err(error.help("rename one").at("name").at(index));
            }
            projects.push(project);
        }
        Ok(projects)
    }

    pub fn environment_names(&self) -> Vec<&str> {
        self.environments.keys().map(String::as_str).collect()
    }

    /// `is_kept` is false on a node that leaves schedules to another.
    pub fn schedule_statuses(&self, is_kept: bool) -> impl Iterator<Item = ScheduleStatus> {
        self.schedules.iter().map(move |it| it.status(is_kept && self.schedules_enabled))
    }

    fn of(keys: ProjectKeys) -> Result<Self, SettingError> {
        let lists = [("environments", keys.environments.len()), ("versions", keys.versions.len())];
        if let Some((key, _)) = lists.iter().find(|(_, length)| *length == 0) {
            return Err(SettingError::new("this is empty").help("name at least one").at(key));
        }
        let known: Vec<&str> = keys.environments.iter().map(String::as_str).collect();
        require_known(keys.connections.keys(), &known).map_err(|error| error.at("connections"))?;
        let mut environments: IndexMap<String, Environment> = IndexMap::new();
        for name in &keys.environments {
            let connections = keys.connections.get(name).cloned().unwrap_or_default();
            environments
                .insert(name.clone(), Environment { connections, defaults: nothing_landed() });
        }
        for (name, declaration) in &keys.variables {
            declare(name, declaration, &known, &mut environments)
                .map_err(|error| error.at(name).at("variables"))?;
        }
        let mut project = Self {
            name: ProjectName { group: keys.group, project: keys.name },
            schedules_enabled: keys.schedules_enabled,
            versions: keys.versions,
            environments,
            schedules: Vec::new(),
        };
        for (index, keys) in keys.schedules.into_iter().enumerate() {
            let schedule = Schedule::new(keys, &project);
            project.schedules.push(schedule.map_err(|error| error.at(index).at("schedules"))?);
        }
        Ok(project)
    }
}

fn declare(
    name: &str,
    declaration: &Declaration,
    known: &[&str],
    environments: &mut IndexMap<String, Environment>,
) -> Result<(), SettingError> {
    variable::check_name(name)?;
    require_known(declaration.defaults.keys(), known).map_err(|error| error.at("defaults"))?;
    for (environment_name, environment) in environments {
        let default = declaration.defaults.get(environment_name).ok_or_else(|| {
            SettingError::new(format!("`{name}` has no default for `{environment_name}`"))
                .help("give it one for each environment")
                .at("defaults")
        })?;
        let value = declaration.kind.check_setting(name, &default.0);
        let value = value.map_err(|error| error.at(environment_name).at("defaults"))?;
        environment.defaults.insert(name.to_owned(), value);
    }
    Ok(())
}

fn require_known<'a>(
    mut names: impl Iterator<Item = &'a String>,
    known: &[&str],
) -> Result<(), SettingError> {
    match names.find(|name| !known.contains(&name.as_str())) {
        Some(name) => Err(SettingError::unknown("environment", name, known).at(name)),
        None => Ok(()),
    }
}
