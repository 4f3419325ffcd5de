//! Turns `[[projects]]`, their job files and `[trigger]` into what the run queue needs. Nothing
//! here reaches a service.

use std::hash::{DefaultHasher, Hash, Hasher};
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use forebay_core::connector::Role;
use forebay_core::settings::{SettingError, Settings};
use forebay_core::{Database, Destination, Made};
use forebay_jobs::{
    Catalog, Job, JobError, LaneJob, Need, Project, ProjectName, ResultTopic, Services, Setup,
};
use forebay_stores::Service;
use indexmap::IndexMap;
use serde_json::Value;

use super::connect;
use crate::Failure;
use crate::config::{Config, Document, JobKeys, TRIGGER, under};

const DEFAULT_MAX_RUNNING: usize = 16;
const DEFAULT_KEEP_HISTORY: Duration = Duration::from_secs(30 * 24 * 3600);

/// The projects with those of their jobs that are valid.
pub struct Loaded {
    pub catalog: Catalog,
    pub problems: Vec<Problem>,
    digest: DefaultHasher,
}

/// What is wrong with a job file, or with a version's folder.
pub struct Problem {
    pub project: ProjectName,
    pub version: String,
    pub failure: Failure,
}

/// Result topics are made only if `is_triggered`, so `job run` needs none of their secrets.
pub fn setup(config: &Config, is_triggered: bool) -> Result<Setup, Failure> {
    let loaded = load(config)?;
    match loaded.problems.first() {
        Some(problem) => Err(problem.failure.clone()),
        None => loaded.into_setup(config, is_triggered),
    }
}

/// For an edit of the config, which a bad job file must not block. Its version stays as `running`
/// has it. If there is no such copy, that is a failure only where jobs would start by themselves.
pub fn setup_beside(
    config: &Config,
    is_triggered: bool,
    running: Option<&Setup>,
) -> Result<Setup, Failure> {
    let mut loaded = load(config)?;
    for Problem { project, version, failure } in &loaded.problems {
        let is_kept =
            running.is_some_and(|it| loaded.catalog.keep_version(&it.catalog, project, version));
        if !is_kept && (is_triggered || starts_runs_itself(config)) {
            return Err(failure.clone());
        }
        // It is not what the files have.
        version.hash(&mut loaded.digest);
    }
    loaded.into_setup(config, is_triggered)
}

/// Whether the config has a schedule, or a target with `run_job`.
pub fn starts_runs_itself(config: &Config) -> bool {
    let projects = config.document.root.get("projects").and_then(Value::as_array);
    projects.into_iter().flatten().any(|it| it["schedules"].get(0).is_some())
        || with_run_job(config).next().is_some()
}

fn with_run_job(config: &Config) -> impl Iterator<Item = &String> {
    config.consumer_names.iter().filter(|name| {
        let targets = config.document.get(&["consumers", name, "to"]).and_then(Value::as_array);
        targets.into_iter().flatten().any(|target| target.get("run_job").is_some())
    })
}

/// A line for each project whose schedules or targets start nothing, as its switch is off.
pub fn warnings(setup: &Setup) -> Vec<String> {
    let is_used = |project: &&Project| {
        project.schedule_statuses(false).next().is_some()
            || setup.lane_jobs.iter().any(|it| it.request.project == project.name)
    };
    let off = setup.catalog.projects().filter(|it| !it.schedules_enabled).filter(is_used);
    let remedy = "set `schedules_enabled = true` on it";
    off.map(|it| format!("no schedule or `run_job` of the project {} runs; {remedy}", it.name))
        .collect()
}

impl Loaded {
    pub fn digest(&self) -> u64 {
        self.digest.finish()
    }

    fn into_setup(self, config: &Config, is_triggered: bool) -> Result<Setup, Failure> {
        let keys = JobKeys::read(&config.document).map_err(|error| config.explain(error))?;
        let topic = |key| -> Result<_, SettingError> {
            let found = if is_triggered { keys.topic(&config.document, key)? } else { None };
            let Some((address, compress)) = found else { return Ok(None) };
            let destination = connect::destination(config, &address)?;
            let from = config.consumer(TRIGGER).ok().map(|trigger| trigger.from);
            if from.is_some_and(|it| (&it.prefix, &it.name) == (&address.prefix, &address.name))
                && !config.connector(&address.prefix).is_ok_and(|it| it.kind == "pubsub")
            {
                return Err(address.locate(feeds_requests()));
            }
            Ok(Some(ResultTopic { address: address.shown, destination, compress }))
        };
        self.catalog.check_schedules().map_err(|error| config.explain(error.at("projects")))?;
        Ok(Setup {
            lane_jobs: lane_jobs(config, &self.catalog)?,
            digest: self.digest(),
            catalog: self.catalog,
            is_triggered,
            is_for_command: false,
            success: topic("success").map_err(|error| config.explain(error))?,
            failure: topic("failure").map_err(|error| config.explain(error))?,
            max_running: keys.max_running_jobs.map_or(DEFAULT_MAX_RUNNING, usize::from),
            keep_history: keys.keep_history.map_or(DEFAULT_KEEP_HISTORY, |span| span.0),
        })
    }
}

/// A queue that starts nothing, for ending a run whatever the job files are like.
pub fn setup_without_jobs() -> Setup {
    Setup {
        catalog: Catalog::new(Vec::new(), Arc::new(Connections(IndexMap::new()))),
        lane_jobs: Vec::new(),
        digest: 0,
        is_triggered: false,
        is_for_command: true,
        success: None,
        failure: None,
        max_running: 0,
        keep_history: Duration::MAX,
    }
}

pub(super) fn feeds_requests() -> SettingError {
    SettingError::new("each result would come back as a request")
        .help("send results to a topic that does not feed the trigger's source")
}

fn lane_jobs(config: &Config, catalog: &Catalog) -> Result<Vec<LaneJob>, Failure> {
    let mut jobs = Vec::new();
    // A consumer that cannot be read here does not run here, or fails with its own error.
    for consumer in with_run_job(config).filter_map(|name| config.consumer(name).ok()) {
        for lane in &consumer.lanes {
            let Some(call) = &lane.run_job else { continue };
            let request = call.request(catalog.projects());
            let request = request.and_then(|it| catalog.check(&it).map(|()| it));
            jobs.push(LaneJob {
                request: request
                    .map_err(|it| config.explain(lane.address.locate(it.at("run_job"))))?,
                consumer: consumer.name.clone(),
                target: lane.name.clone(),
                has_window: lane.has("window"),
            });
        }
    }
    Ok(jobs)
}

pub fn projects(config: &Config) -> Result<Vec<Project>, Failure> {
    let list = config.document.resolved(&["projects"]);
    let projects = list.and_then(|list| Project::parse_all(&list).map_err(|it| it.at("projects")));
    projects.map_err(|error| config.explain(error))
}

/// Every version's folder.
pub fn folders(config: &Config) -> Result<Vec<PathBuf>, Failure> {
    let projects = config.document.root.get("projects").and_then(Value::as_array);
    let versions = projects.into_iter().flatten().filter_map(|it| it["versions"].as_object());
    let folder = |written: &Value| {
        let folder =
            config.document.resolve(written).map_err(|it| config.explain(it.at("projects")))?;
        Ok(config.document.base_dir().join(folder.as_str().unwrap_or("")))
    };
    versions.flat_map(|versions| versions.values()).map(folder).collect()
}

/// The job files that can be read, unchecked.
pub fn documents(config: &Config) -> Result<Vec<Document>, Failure> {
    let files = folders(config)?.into_iter().flat_map(|it| job_files(&it).unwrap_or_default());
    Ok(files.filter_map(|path| Document::read(&path).ok()).collect())
}

pub fn load(config: &Config) -> Result<Loaded, Failure> {
    let catalog = Catalog::new(projects(config)?, Arc::new(Connections::of(config)));
    let versions =
        Vec::from_iter(catalog.projects().map(|it| (it.name.clone(), it.versions.clone())));
    let mut loaded = Loaded { catalog, problems: Vec::new(), digest: DefaultHasher::new() };
    config
        .document
        .resolved(&["projects"])
        .unwrap_or_default()
        .to_string()
        .hash(&mut loaded.digest);
    for (index, (project, versions)) in versions.into_iter().enumerate() {
        for (version, folder) in versions {
            let failures = loaded.add_version(config, index, &version, &folder);
            let problem =
                |failure| Problem { project: project.clone(), version: version.clone(), failure };
            loaded.problems.extend(failures.into_iter().map(problem));
        }
    }
    Ok(loaded)
}

impl Loaded {
    /// Leaves out each file that is wrong, and gives their failures.
    fn add_version(
        &mut self,
        config: &Config,
        project: usize,
        name: &str,
        folder: &Path,
    ) -> Vec<Failure> {
        let (folder, mut failures) = (config.document.base_dir().join(folder), Vec::new());
        let paths = job_files(&folder).unwrap_or_else(|error| {
            let error = SettingError::new(format!("cannot list {}: {error}", folder.display()));
            let path = ["projects", &project.to_string(), "versions", name];
            failures.push(config.explain(under(&path, error.help("name a folder of job files"))));
            Vec::new()
        });
        let read = |path: &PathBuf| Document::read(path).map_err(|it| failures.push(it)).ok();
        let mut files = Vec::from_iter(paths.iter().filter_map(read));
        paths.hash(&mut self.digest);
        files.iter().for_each(|file| file.text.hash(&mut self.digest));
        let secrets = config.document.referenced_texts(&["projects"]);
        loop {
            let jobs = files.iter().enumerate().map(|(index, file)| {
                read_job(file, secrets.clone()).map_err(|error| JobError { index, error })
            });
            let added = jobs.collect::<Result<_, _>>();
            match added.and_then(|jobs| self.catalog.add_version(project, name, jobs)) {
                Ok(()) => return failures,
                Err(JobError { index, error }) => failures.push(files.remove(index).explain(error)),
            }
        }
    }
}

fn job_files(folder: &Path) -> std::io::Result<Vec<PathBuf>> {
    let mut paths = Vec::new();
    for entry in std::fs::read_dir(folder)? {
        let entry = entry?;
        let name = entry.file_name().to_string_lossy().to_lowercase();
        if name.ends_with(".toml") && !name.starts_with('.') {
            paths.push(entry.path());
        }
    }
    paths.sort();
    Ok(paths)
}

fn read_job(file: &Document, mut secrets: Vec<String>) -> Result<Job, SettingError> {
    let mut table = file.root.clone();
    for (key, value) in &mut table {
        *value = file.resolved(&[key])?;
        secrets.extend(file.referenced_texts(&[key]));
    }
    Job::parse(&file.settings(table), secrets)
}

/// The config's connections. One that lacks a secret here, as another environment's may, fails
/// only the task that uses it.
struct Connections(IndexMap<String, (Option<Role>, Made<dyn Service>)>);

impl Connections {
    fn of(config: &Config) -> Self {
        let connection = |name: &String| {
            let role = config.connector(name).ok().map(|connector| connector.role);
            (name.clone(), (role, connect::service(config, name)))
        };
        Self(config.connection_names.iter().map(connection).collect())
    }

    fn service(&self, name: &str, need: Need) -> Made<dyn Service> {
        self.check(name, need)?;
        self.0[name].1.clone()
    }
}

impl Services for Connections {
    fn check(&self, name: &str, need: Need) -> Result<(), SettingError> {
        let Some((role, _)) = self.0.get(name) else {
            return Err(SettingError::unknown("connection", name, self.0.keys()));
        };
        // Its `type` may be in a reference that cannot be looked up here.
        let Some(role) = role else { return Ok(()) };
        let wanted = match (need, role) {
            (Need::Database, Role::Database(_)) | (Need::Broker, Role::Broker) => return Ok(()),
            (Need::Database, _) => "a Postgres connection",
            (Need::Broker, _) => "a broker",
        };
        Err(SettingError::new(format!("`{name}` is not {wanted}")))
    }

    fn database(&self, name: &str) -> Result<Arc<dyn Database>, String> {
        let database = self.service(name, Need::Database).and_then(|it| it.database());
        database.map_err(|error| error.to_string())
    }

    fn destination(&self, connection: &str, name: &str) -> Result<Arc<dyn Destination>, String> {
        let service = self.service(connection, Need::Broker);
        let destination = service.and_then(|it| it.destination(name, &Settings::default()));
        destination.map_err(|error| error.to_string())
    }
}
