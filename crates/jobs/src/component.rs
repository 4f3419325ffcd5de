//! One `[[components]]` table of a job file.

use std::cmp::Ordering;

use forebay_core::settings::{self, SettingError, Settings};
use forebay_core::units::Span;
use indexmap::IndexMap;
use serde::Deserialize;
use serde_json::{Map, Value};

use crate::action::{Action, Context};
use crate::template::Template;
use crate::variable::{self, Kind, Literal, Variables, undeclared};

const TYPES: [&str; 11] = [
    "start",
    "end_success",
    "end_failure",
    "command",
    "sql",
    "http",
    "publish",
    "if",
    "and",
    "or",
    "run_job",
];
const COMMON_KEYS: [&str; 9] = [
    "name",
    "type",
    "next",
    "on_success",
    "on_failure",
    "on_true",
    "on_false",
    "retry",
    "for_each",
];

#[derive(Deserialize)]
struct CommonKeys {
    name: String,
    #[serde(rename = "type")]
    kind: String,
    #[serde(default)]
    next: Vec<String>,
    #[serde(default)]
    on_success: Vec<String>,
    #[serde(default)]
    on_failure: Vec<String>,
    #[serde(default)]
    on_true: Vec<String>,
    #[serde(default)]
    on_false: Vec<String>,
    retry: Option<Retry>,
    for_each: Option<ForEach>,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Retry {
    /// How many more attempts follow a failed one.
    pub(crate) times: u32,
    pub(crate) delay: Option<Span>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct ForEach {
    pub(crate) variable: String,
    pub(crate) values: Vec<Literal>,
}

/// When a link is followed. Each is named as its key.
#[derive(Debug, Clone, Copy, PartialEq, Eq, strum::IntoStaticStr)]
#[strum(serialize_all = "snake_case", const_into_str)]
pub(crate) enum When {
    Next,
    OnSuccess,
    OnFailure,
    OnTrue,
    OnFalse,
}

pub(crate) struct Component {
    pub(crate) name: String,
    pub(crate) kind: String,
    pub(crate) step: Step,
    pub(crate) links: Vec<(When, String)>,
    pub(crate) retry: Option<Retry>,
    pub(crate) for_each: Option<ForEach>,
}

pub(crate) enum Step {
    Start,
    EndSuccess,
    EndFailure(EndFailure),
    And,
    Or,
    If(Condition),
    RunJob(Call),
    Act(Action),
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct EndFailure {
    message: Option<Template>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Condition {
    variable: String,
    #[serde(default)]
    operator: Operator,
    value: Literal,
}

#[derive(Clone, Copy, Default, Deserialize)]
enum Operator {
    #[default]
    #[serde(rename = "==")]
    Equal,
    #[serde(rename = "!=")]
    Unequal,
    #[serde(rename = "<")]
    Less,
    #[serde(rename = "<=")]
    AtMost,
    #[serde(rename = ">")]
    Greater,
    #[serde(rename = ">=")]
    AtLeast,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Call {
    /// A name in the same version, never a template: no variable chooses what runs.
    pub(crate) job: String,
    #[serde(default)]
    variables: IndexMap<String, Literal>,
}

impl Component {
    pub(crate) fn parse(table: &Map<String, Value>) -> Result<Self, SettingError> {
        let common: CommonKeys = settings::parse(&Value::Object(table.clone()))?;
        let mut own = table.clone();
        own.retain(|key, _| !COMMON_KEYS.contains(&key.as_str()));
        let step = Step::parse(&common.kind, &Settings::from_json(Value::Object(own)))
            .map_err(|error| error.or_suggest(COMMON_KEYS))?;
        let lists = [
            (When::Next, common.next),
            (When::OnSuccess, common.on_success),
            (When::OnFailure, common.on_failure),
            (When::OnTrue, common.on_true),
            (When::OnFalse, common.on_false),
        ];
        let links =
            lists.into_iter().flat_map(|(when, to)| to.into_iter().map(move |to| (when, to)));
        let (name, retry, for_each) = (common.name, common.retry, common.for_each);
        let component =
            Self { name, kind: common.kind, step, links: links.collect(), retry, for_each };
        component.check_links().map(|()| component)
    }

    fn check_links(&self) -> Result<(), SettingError> {
        for (when, _) in &self.links {
            let remedy = match (&self.step, when) {
                (Step::EndSuccess | Step::EndFailure(_), _) => "nothing follows an end",
                (Step::If(_), When::OnSuccess | When::OnFailure) => "use `on_true` and `on_false`",
                (Step::If(_), _) => continue,
                (_, When::OnTrue | When::OnFalse) => "only an `if` has it; use `on_success`",
                _ => continue,
            };
            return Err(SettingError::new("this link cannot be here")
                .help(remedy)
                .at(when.into_str()));
        }
        Ok(())
    }

    /// The variables of each time that it runs: one set, or one for each value of `for_each`.
    pub(crate) fn rounds(&self, variables: &Variables) -> Result<Vec<Variables>, SettingError> {
        let Some(ForEach { variable: name, values }) = &self.for_each else {
            return Ok(vec![variables.clone()]);
        };
        variable::check_name(name).map_err(|error| error.at("variable").at("for_each"))?;
        let kind = variables.get(name).map_or(Kind::Text, |declared| declared.kind);
        let round = |(index, value): (usize, &Literal)| {
            let value = kind.check_setting(name, &value.0);
            let value = value.map_err(|error| error.at(index).at("values").at("for_each"))?;
            let mut variables = variables.clone();
            variables.insert(name.clone(), value);
            Ok(variables)
        };
        values.iter().enumerate().map(round).collect()
    }

    /// Does all that running it would, short of any effect.
    pub(crate) fn validate(
        &self,
        context: Context,
        variables: &Variables,
    ) -> Result<(), SettingError> {
        self.rounds(variables)?.iter().try_for_each(|variables| match &self.step {
            Step::Start | Step::EndSuccess | Step::And | Step::Or => Ok(()),
            Step::EndFailure(end) => end.text(variables).map(drop),
            Step::If(condition) => condition.holds(variables).map(drop),
            Step::RunJob(call) => call.variables(variables).map(drop),
            Step::Act(action) => action.validate(context, variables),
        })
    }
}

impl Step {
    fn parse(kind: &str, keys: &Settings) -> Result<Self, SettingError> {
        let bare = |step| keys.require_empty().map(|()| step);
        match kind {
            "start" => bare(Self::Start),
            "end_success" => bare(Self::EndSuccess),
            "and" => bare(Self::And),
            "or" => bare(Self::Or),
            "end_failure" => keys.parse().map(Self::EndFailure),
            "if" => keys.parse().map(Self::If),
            "run_job" => keys.parse().map(Self::RunJob),
            "command" => keys.parse().map(Action::Command).map(Self::Act),
            "sql" => keys.parse().map(Action::Sql).map(Self::Act),
            "http" => keys.parse().map(Action::Http).map(Self::Act),
            "publish" => keys.parse().map(Action::Publish).map(Self::Act),
            _ => Err(SettingError::unknown("component type", kind, &TYPES).at("type")),
        }
    }
}

impl EndFailure {
    pub(crate) fn text(&self, variables: &Variables) -> Result<String, SettingError> {
        let Some(message) = &self.message else { return Ok(String::new()) };
        message.text(variables).map_err(|error| error.at("message"))
    }
}

impl Condition {
    pub(crate) fn holds(&self, variables: &Variables) -> Result<bool, SettingError> {
        let name = &self.variable;
        let left = variables.get(name).ok_or_else(|| undeclared(name, variables).at("variable"))?;
        let right = left.kind.check_setting(name, &self.value.0).map_err(|it| it.at("value"))?;
        let test = match self.operator {
            Operator::Equal => Ordering::is_eq,
            Operator::Unequal => Ordering::is_ne,
            Operator::Less => Ordering::is_lt,
            Operator::AtMost => Ordering::is_le,
            Operator::Greater => Ordering::is_gt,
            Operator::AtLeast => Ordering::is_ge,
        };
        Ok(test(left.compare(&right)))
    }
}

impl Call {
    /// The caller's variables, with those that the call sets.
    pub(crate) fn variables(&self, caller: &Variables) -> Result<Variables, SettingError> {
        let mut variables = caller.clone();
        for (name, value) in &self.variables {
            let set = || {
                let kind = caller.get(name).ok_or_else(|| undeclared(name, caller))?.kind;
                let text = Template::parse(&value.0).map_err(SettingError::new)?.text(caller)?;
                kind.check_setting(name, &text)
            };
            variables.insert(name.clone(), set().map_err(|error| error.at(name).at("variables"))?);
        }
        Ok(variables)
    }
}
