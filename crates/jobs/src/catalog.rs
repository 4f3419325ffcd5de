//! Every project with its jobs, checked together, and the matching of a request against them.

use std::collections::BTreeSet;
use std::sync::Arc;

use forebay_core::settings::SettingError;
use indexmap::IndexMap;

use crate::action::Context;
use crate::component::Step;
use crate::graph::{at_component, find_cycle};
use crate::project::Environment;
use crate::variable::Variables;
use crate::{Job, Project, ProjectName, Request, Services, VersionOutline};

/// A version's jobs by name.
pub(crate) type Version = IndexMap<String, Job>;

pub struct Catalog {
    projects: Vec<(Project, IndexMap<String, Arc<Version>>)>,
    services: Arc<dyn Services>,
}

/// What is wrong in one of the jobs that were given for a version.
#[derive(Debug)]
pub struct JobError {
    pub index: usize,
    pub error: SettingError,
}

/// A request that can run.
pub(crate) struct ResolvedRequest<'a> {
    pub(crate) job: &'a Job,
    pub(crate) version: &'a Version,
    pub(crate) environment: &'a Environment,
    pub(crate) services: &'a dyn Services,
    pub(crate) variables: Variables,
}

impl Catalog {
    pub fn new(projects: Vec<Project>, services: Arc<dyn Services>) -> Self {
        Self { projects: projects.into_iter().map(|it| (it, IndexMap::new())).collect(), services }
    }

    pub fn projects(&self) -> impl Iterator<Item = &Project> {
        self.projects.iter().map(|(project, _)| project)
    }

    /// Each project with the shape of its jobs.
    pub fn outlines(&self) -> impl Iterator<Item = (&Project, Vec<VersionOutline>)> {
        let outline = |(name, jobs): (&String, &Arc<Version>)| VersionOutline::of(name, jobs);
        self.projects.iter().map(move |(it, versions)| (it, versions.iter().map(outline).collect()))
    }

    /// Adds a version to the project at this index, once its jobs are valid in every environment.
    pub fn add_version(
        &mut self,
        project: usize,
        name: &str,
        jobs: Vec<Job>,
    ) -> Result<(), JobError> {
        let mut version = Version::new();
        for (index, job) in jobs.into_iter().enumerate() {
            if version.contains_key(&job.name) {
                let error = SettingError::new(format!("another job is named `{}`", job.name));
                return Err(JobError { index, error: error.help("rename one").at("name") });
            }
            version.insert(job.name.clone(), job);
        }
        let (project, versions) = &mut self.projects[project];
        for (index, job) in version.values().enumerate() {
            let in_job = |error| JobError { index, error };
            check_calls(&version, index).map_err(in_job)?;
            for environment in project.environments.values() {
                validate(Context { job, environment, services: &*self.services })
                    .map_err(in_job)?;
            }
        }
        versions.insert(name.to_owned(), version.into());
        Ok(())
    }

    /// Takes a version as an earlier catalog has it. False if that has none.
    pub fn keep_version(&mut self, earlier: &Self, project: &ProjectName, name: &str) -> bool {
        let theirs = earlier.projects.iter().find(|it| it.0.name == *project);
        let ours = self.projects.iter_mut().find(|it| it.0.name == *project);
        let found = ours.zip(theirs.and_then(|it| it.1.get(name)));
        found.map(|(ours, version)| ours.1.insert(name.to_owned(), version.clone())).is_some()
    }

    /// Checks the job and the variables of a request that the config makes.
    pub fn check(&self, request: &Request) -> Result<(), SettingError> {
        let plain = Request { variables: IndexMap::new(), ..request.clone() };
        self.resolve(&plain).map_err(|why| SettingError::new(why).at("job"))?;
        self.resolve(request).map(drop).map_err(|why| SettingError::new(why).at("variables"))
    }

    /// The error's path starts in the list of projects.
    pub fn check_schedules(&self) -> Result<(), SettingError> {
        for (place, project) in self.projects().enumerate() {
            for (index, schedule) in project.schedules.iter().enumerate() {
                self.check(&schedule.request)
                    .map_err(|it| it.at(index).at("schedules").at(place))?;
            }
        }
        Ok(())
    }

    /// Whether the project exists and takes no requests at present.
    pub(crate) fn holds_requests(&self, name: &ProjectName) -> bool {
        self.projects().any(|project| project.name == *name && !project.schedules_enabled)
    }

    /// The error names what does not match, and the nearest name that would.
    pub(crate) fn resolve(&self, request: &Request) -> Result<ResolvedRequest<'_>, String> {
        let ProjectName { group, project } = &request.project;
        let mut groups: IndexMap<&str, IndexMap<&str, _>> = IndexMap::new();
        for entry in &self.projects {
            groups.entry(&entry.0.name.group).or_default().insert(&entry.0.name.project, entry);
        }
        let (project, versions) = *named("project", project, named("group", group, &groups)?)?;
        let version = named("version", &request.version, versions)?;
        let environment = named("environment", &request.environment, &project.environments)?;
        let job = named("job", &request.job, version)?;
        let variables = request.variables_over(&environment.defaults)?;
        Ok(ResolvedRequest { job, version, environment, services: &*self.services, variables })
    }
}

fn named<'a, K: AsRef<str>, V>(
    noun: &str,
    name: &str,
    known: &'a IndexMap<K, V>,
) -> Result<&'a V, String> {
    known
        .iter()
        .find(|(key, _)| key.as_ref() == name)
        .map(|(_, value)| value)
        .ok_or_else(|| SettingError::unknown(noun, name, known.keys()).to_string())
}

fn validate(context: Context) -> Result<(), SettingError> {
    for (index, component) in context.job.components.iter().enumerate() {
        let checked = component.validate(context, &context.environment.defaults);
        checked.map_err(|error| at_component(index, error))?;
    }
    Ok(())
}

fn calls(job: &Job) -> impl Iterator<Item = (usize, &String)> {
    job.components.iter().enumerate().filter_map(|(index, component)| match &component.step {
        Step::RunJob(call) => Some((index, &call.job)),
        _ => None,
    })
}

fn check_calls(version: &Version, job: usize) -> Result<(), SettingError> {
    let names: Vec<&str> = version.keys().map(String::as_str).collect();
    let followers =
        |job: usize| calls(&version[job]).filter_map(|it| version.get_index_of(it.1)).collect();
    for (index, callee) in calls(&version[job]) {
        let error = match version.get_index_of(callee) {
            None => SettingError::unknown("job", callee, &names),
            Some(callee) => {
                let Some(cycle) = find_cycle(callee, &followers, &mut BTreeSet::new()) else {
                    continue;
                };
                let cycle: Vec<&str> = cycle.into_iter().map(|job| names[job]).collect();
                let cycle = cycle.join(" → ");
                SettingError::new(format!("the jobs call each other in a cycle: {cycle}"))
            }
        };
        return Err(at_component(index, error.at("job")));
    }
    Ok(())
}
