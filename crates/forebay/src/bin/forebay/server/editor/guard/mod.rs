//! Keeps the token from amounting to a shell, and secrets from being shown or sent elsewhere.
//!
//! Every table that comes from a request passes [`Guard::admit`] before anything parses it, since
//! parsing alone may read a file or load a library. Every table in a reply passes [`show`].
//! What is as the file has it is never refused.

mod hosts;
mod paths;
mod rules;

use forebay_core::settings::SettingError;
use serde_json::{Map, Value, json};

use self::hosts::{Objection, check_machine_credentials};
use self::paths::{Paths, Use};
pub use self::rules::{Rule, Table};
use crate::config::{Config, NewSecrets, as_reference, under};
use crate::failure::Failure;
use crate::server::ApiError;

const IN_THE_FILE: &str = "edit the config file";

pub struct Guard<'a> {
    config: &'a Config,
    secrets: &'a mut NewSecrets,
    paths: Paths,
    /// From the root of the request's table to the one being read.
    outer: Vec<String>,
}

/// What the reading of one table has found.
struct Pass {
    table: Table,
    path: Vec<String>,
    is_aimed_anew: bool,
    /// Credentials that stay as they were, and the objection if they would go elsewhere.
    kept: Vec<SettingError>,
}

/// A table as it may be saved.
pub struct Admitted {
    pub value: Value,
    pub is_aimed_anew: bool,
}

pub fn edit_in_the_file(problem: impl Into<String>) -> SettingError {
    SettingError::new(problem).help(IN_THE_FILE)
}

pub fn refusal(error: SettingError) -> ApiError {
    let ApiError { error, field, .. } = error.into();
    ApiError::refused(error).field(field.unwrap_or_default())
}

impl<'a> Guard<'a> {
    pub fn new(config: &'a Config, secrets: &'a mut NewSecrets) -> Result<Self, Failure> {
        Ok(Self { config, secrets, paths: Paths::of(config)?, outer: Vec::new() })
    }

    /// Compares `new` with what the file has. Hidden values are put back, and new secrets are
    /// replaced by references.
    pub fn admit(
        &mut self,
        table: Table,
        old: Option<&Value>,
        new: &Value,
    ) -> Result<Admitted, ApiError> {
        let mut pass = Pass { table, path: Vec::new(), is_aimed_anew: false, kept: Vec::new() };
        let value = self.walk(&mut pass, old, Some(&without_nulls(new)))?.unwrap_or_default();
        let mut objection = pass.kept.into_iter().next().filter(|_| pass.is_aimed_anew);
        // Taking a connection's own keys away would bring in the machine's, with no new aim.
        let is_as_in_file = |old| !pass.is_aimed_anew && check_machine_credentials(old).is_err();
        if table == Table::Connection && !old.is_some_and(is_as_in_file) {
            objection = objection.or(check_machine_credentials(&value).err());
        }
        objection.map_or(Ok(()), |error| Err(refusal(under(&self.outer, error))))?;
        Ok(Admitted { value, is_aimed_anew: pass.is_aimed_anew })
    }

    fn walk(
        &mut self,
        pass: &mut Pass,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let rule = pass.table.rule(&pass.path);
        if let Rule::Nested(table) = rule {
            return new.map(|new| self.nested(pass, table, old, new)).transpose();
        }
        let (old_leaf, new_leaf) = (old.filter(|it| is_leaf(it)), new.filter(|it| is_leaf(it)));
        let (old_parts, new_parts) = (old.filter(|it| !is_leaf(it)), new.filter(|it| !is_leaf(it)));
        let leaf = self.leaf(pass, rule, old_leaf, new_leaf).map_err(|it| self.object(pass, it))?;
        pass.is_aimed_anew |= rule.aims() && old_parts.is_some() != new_parts.is_some();
        let parts = self.parts(pass, old_parts, new_parts)?;
        // Two steps that are each allowed could leave a table of one key that reads as a reference.
        let is_reference = parts.as_ref().is_some_and(|it| as_reference(it).is_some());
        if is_reference || rule == Rule::FileOnly && old_parts.is_none() && new_parts.is_some() {
            return Err(self.object(pass, file_only(&pass.path).into()));
        }
        Ok(leaf.or(parts))
    }

    fn object(&self, pass: &Pass, objection: Objection) -> ApiError {
        let place = |error| under(&self.outer, under(&pass.path, error));
        match objection {
            Objection::Invalid(error) => place(error).into(),
            Objection::Refused(error) => refusal(place(error)),
        }
    }

    /// The members of two tables or lists, either of which may be missing.
    fn parts(
        &mut self,
        pass: &mut Pass,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let (mut old_members, mut kept) = (members(old), Map::new());
        let new_members = members(new);
        if pass.table == Table::Consumer && pass.path == ["to"] {
            old_members = self.same_targets(old_members, &new_members);
        }
        for (key, new) in new_members {
            let old =
                old_members.iter().position(|it| it.0 == key).map(|it| old_members.remove(it).1);
            pass.path.push(key.clone());
            kept.extend(self.walk(pass, old, Some(new))?.map(|value| (key, value)));
            pass.path.pop();
        }
        for (key, old) in old_members {
            pass.path.push(key);
            self.walk(pass, Some(old), None)?;
            pass.path.pop();
        }
        Ok(new.map(|new| if new.is_array() { kept.into_values().collect() } else { kept.into() }))
    }

    /// Gives each old target the place of the new one that it is, so that targets may move. Those
    /// that look alike without their secrets are matched only if all of them stay.
    fn same_targets<'v>(
        &self,
        old: Vec<(String, &'v Value)>,
        new: &[(String, &Value)],
    ) -> Vec<(String, &'v Value)> {
        let shown = |old| as_table(&show(self.config, Table::Address, old));
        let mut free: Vec<(Value, &Value)> =
            old.into_iter().map(|it| (shown(it.1), it.1)).collect();
        let mut open: Vec<(&String, Value)> =
            new.iter().map(|it| (&it.0, as_table(it.1))).collect();
        let likenesses: [fn(&Value, &Value) -> bool; 3] = [
            |a, b| a == b,
            |a, b| a["address"] == b["address"] && a["name"] == b["name"],
            |a, b| a["address"] == b["address"],
        ];
        let mut placed = Vec::new();
        for is_like in likenesses {
            for (place, new) in open.clone() {
                let mut olds = (0..free.len()).filter(|at| is_like(&free[*at].0, &new));
                let news = open.iter().filter(|it| is_like(&it.1, &new)).count();
                if let Some(found) = olds.next().filter(|_| olds.count() < news) {
                    placed.push((place.clone(), free.remove(found).1));
                    open.retain(|it| it.0 != place);
                }
            }
        }
        placed
    }

    fn nested(
        &mut self,
        pass: &Pass,
        table: Table,
        old: Option<&Value>,
        new: &Value,
    ) -> Result<Value, ApiError> {
        let (is_address, depth) = (table == Table::Address, self.outer.len());
        let is_bare = is_address && (is_leaf(new) || new.is_array());
        let whole = |value: &Value| if is_address { as_table(value) } else { value.clone() };
        let (old, new) = (old.map(whole), whole(new));
        // With another address it is another source or target, which inherits nothing.
        let is_same = |old: &Value| is_hidden(&new["address"]) || old["address"] == new["address"];
        let old = old.filter(|old| !is_address || is_same(old));
        self.outer.extend(pass.path.iter().cloned());
        let admitted = self.admit(table, old.as_ref(), &new);
        self.outer.truncate(depth);
        match admitted {
            Ok(mut admitted) if is_bare => Ok(admitted.value["address"].take()),
            Ok(admitted) => Ok(admitted.value),
            Err(error) if is_bare => Err(error.field(pass.path.join("."))),
            Err(error) => Err(error),
        }
    }

    fn leaf(
        &mut self,
        pass: &mut Pass,
        rule: Rule,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, Objection> {
        let key = pass.path.last().map_or("", String::as_str);
        let enter_again = |problem: &str| SettingError::new(problem).help("enter it again");
        let is_kept = new.is_some_and(is_hidden);
        if is_kept && !old.is_some_and(|old| is_concealed(rule, key, old)) {
            return Err(enter_again("no secret is saved for this key and this address").into());
        }
        if let Some(old) = old.filter(|_| is_kept || old == new) {
            let is_credential = rule == Rule::FileOnly && key != "ca_file";
            let objection = if is_env_or_file(old) || is_credential {
                edit_in_the_file("this is set in the file, and the change would send it elsewhere")
            } else if is_kept || as_reference(old).is_some() {
                enter_again("the change could send this secret to another host")
            } else {
                return Ok(Some(self.sealed(rule, key, old)));
            };
            pass.kept.push(under(&pass.path, objection));
            return Ok(Some(old.clone()));
        }
        if old.is_some_and(is_env_or_file) || new.is_some_and(|it| as_reference(it).is_some()) {
            return Err(
                edit_in_the_file("a reference cannot be added, changed or removed here").into()
            );
        }
        if old != new {
            if rule == Rule::FileOnly {
                return Err(file_only(&pass.path).into());
            }
            pass.is_aimed_anew |= rule.aims();
        }
        new.and_then(Value::as_str).map_or(Ok(()), |text| self.check_text(rule, text))?;
        Ok(new.map(|new| self.sealed(rule, key, new)))
    }

    fn check_text(&self, rule: Rule, text: &str) -> Result<(), Objection> {
        let is_source = self.outer.first().is_some_and(|key| key == "from");
        match (rule, text.split_once(':')) {
            (Rule::Path, _) => Ok(self.paths.check(text, Use::Parsed)?),
            (Rule::Address, Some(("file", path))) if !is_source => {
                Ok(self.paths.check(path, Use::Appended)?)
            }
            (Rule::Address, Some(("file" | "changelog", path))) => {
                Ok(self.paths.check(path, Use::Messages)?)
            }
            (Rule::Address, Some(("http" | "https", _))) => hosts::check_url(text),
            _ => hosts::check_text(rule, text),
        }
    }

    fn sealed(&mut self, rule: Rule, key: &str, value: &Value) -> Value {
        match value.as_str() {
            Some(text) if rule.conceals(key, text) => self.secrets.add(text),
            _ => value.clone(),
        }
    }
}

fn file_only(path: &[String]) -> SettingError {
    let key = path.last().map_or("", String::as_str);
    SettingError::new(format!("`{key}` is not one of the keys that can be changed here"))
        .help(format!("check its spelling, or {IN_THE_FILE}"))
}

/// A table of the file, without its secrets.
pub fn show(config: &Config, table: Table, value: &Value) -> Value {
    show_at(config, table, &[], value)
}

fn show_at(config: &Config, table: Table, path: &[&str], value: &Value) -> Value {
    let (rule, key) = (table.rule(path), path.last().copied().unwrap_or(""));
    match rule {
        _ if table == Table::Address && path.is_empty() && is_leaf(value) => {
            show_at(config, table, &["address"], value)
        }
        Rule::Nested(table) => show(config, table, value),
        _ if !is_leaf(value) => {
            let shown = members(Some(value)).into_iter().map(|(key, member)| {
                let shown = show_at(config, table, &[path, &[&key]].concat(), member);
                (key, shown)
            });
            if value.is_array() { shown.map(|it| it.1).collect() } else { shown.collect() }
        }
        _ if is_concealed(rule, key, value) => {
            let is_url = matches!(rule, Rule::Url | Rule::Address);
            let text = is_url.then(|| config.document.resolve(value).ok()).flatten();
            match text.as_ref().and_then(Value::as_str).and_then(rules::outline_of_url) {
                Some(shown) => json!({"hidden": true, "shown": shown}),
                None => json!({"hidden": true}),
            }
        }
        _ => value.clone(),
    }
}

fn is_concealed(rule: Rule, key: &str, value: &Value) -> bool {
    match value {
        Value::String(text) => rule.conceals(key, text),
        Value::Number(_) => matches!(rule, Rule::Secret | Rule::SecretAim),
        _ => as_reference(value).is_some_and(|(kind, _)| kind == "secret"),
    }
}

pub fn is_env_or_file(value: &Value) -> bool {
    as_reference(value).is_some_and(|(kind, _)| kind != "secret")
}

fn is_hidden(value: &Value) -> bool {
    value.get("hidden") == Some(&Value::Bool(true))
}

fn is_leaf(value: &Value) -> bool {
    !(value.is_array() || value.is_object()) || is_hidden(value) || as_reference(value).is_some()
}

/// By key or index.
fn members(value: Option<&Value>) -> Vec<(String, &Value)> {
    match value {
        Some(Value::Object(table)) => table.iter().map(|(key, it)| (key.clone(), it)).collect(),
        Some(Value::Array(items)) => {
            items.iter().enumerate().map(|(at, it)| (at.to_string(), it)).collect()
        }
        _ => Vec::new(),
    }
}

/// Visits each string, number and reference, with the key that it or its list stands under.
pub fn each_leaf(key: &str, value: &Value, visit: &mut impl FnMut(&str, &Value)) {
    match value {
        Value::Object(table) if !is_leaf(value) => {
            table.iter().for_each(|(key, it)| each_leaf(key, it, visit));
        }
        Value::Array(items) => items.iter().for_each(|it| each_leaf(key, it, visit)),
        _ => visit(key, value),
    }
}

/// An address in its long form.
pub fn as_table(address: &Value) -> Value {
    if address.is_object() && !is_leaf(address) {
        address.clone()
    } else {
        json!({"address": address})
    }
}

fn without_nulls(value: &Value) -> Value {
    match value {
        Value::Object(table) => {
            let members = table.iter().filter(|(_, it)| !it.is_null());
            members.map(|(key, it)| (key, without_nulls(it))).collect()
        }
        Value::Array(items) => items.iter().filter(|it| !it.is_null()).map(without_nulls).collect(),
        _ => value.clone(),
    }
}
