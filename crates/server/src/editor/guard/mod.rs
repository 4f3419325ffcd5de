//! Keeps the token from amounting to a shell, and secrets from being shown or sent elsewhere.
//!
//! Every table that comes from a request passes [`Guard::admit`] before anything parses it, since
//! parsing alone may read a file or load a library. Every table in a reply passes [`show`].
//! A value that is the same as in the file is never refused. What each key allows is its [`Access`].

mod hosts;
mod paths;
mod secrets;
mod values;

use axum::http::StatusCode;
use forebay_auth::uses_machine_credentials;
use forebay_core::access::Access;
use forebay_core::connector::{Credentials, NameKind, Prefix};
use forebay_core::settings::SettingError;
use forebay_node::config::{Config, Key, NewSecrets, as_reference, under};
use forebay_node::{Failure, catalog};
use serde_json::{Map, Value, json};

use self::paths::{Paths, Use};
pub use self::secrets::show;
use self::secrets::{is_concealed, may_be_secret};
pub use self::values::{as_table, is_env_or_file};
use self::values::{is_hidden, is_leaf, members, without_nulls};
use crate::ApiError;

const IN_THE_FILE: &str = "edit the config file";

pub struct Guard<'a> {
    config: &'a Config,
    secrets: &'a mut NewSecrets,
    paths: Paths,
    /// From the root of the request's table to the one being read.
    outer: Vec<String>,
}

/// What the walk through one table has found so far.
#[derive(Default)]
struct Walk {
    path: Vec<String>,
    has_new_host: bool,
    /// Credentials that stay as they were, and the objection if they would go elsewhere.
    kept: Vec<SettingError>,
}

/// A table as it may be saved.
pub struct Admitted {
    pub value: Value,
    /// Whether its secrets would go to another host than before.
    pub has_new_host: bool,
}

pub fn edit_in_the_file(problem: impl Into<String>) -> SettingError {
    SettingError::new(problem).help(IN_THE_FILE)
}

pub fn refusal(error: SettingError) -> ApiError {
    ApiError::of_setting(StatusCode::FORBIDDEN, error)
}

impl<'a> Guard<'a> {
    pub fn new(config: &'a Config, secrets: &'a mut NewSecrets) -> Result<Self, Failure> {
        Ok(Self { config, secrets, paths: Paths::of(config)?, outer: Vec::new() })
    }

    /// Compares `new` with what the file has. Hidden values are put back, and new secrets are
    /// replaced by references.
    pub fn admit(
        &mut self,
        table: &Key,
        old: Option<&Value>,
        new: &Value,
    ) -> Result<Admitted, ApiError> {
        let mut walk = Walk::default();
        let value =
            self.compare(&mut walk, table, old, Some(&without_nulls(new)))?.unwrap_or_default();
        let is_as_in_file = !walk.has_new_host && old.is_some_and(uses_machine_credentials);
        if uses_machine_credentials(&value) && !is_as_in_file {
            let problem = "this signs in as the machine, so only the file can say where to";
            return Err(refusal(under(&self.outer, edit_in_the_file(problem).at("auth"))));
        }
        match walk.kept.into_iter().next() {
            Some(error) if walk.has_new_host => Err(refusal(under(&self.outer, error))),
            _ => Ok(Admitted { value, has_new_host: walk.has_new_host }),
        }
    }

    pub fn admit_connection(
        &mut self,
        old: Option<&Value>,
        new: &Value,
    ) -> Result<Admitted, ApiError> {
        let connector = catalog::by_type(&new["type"])
            .map_err(|it| ApiError::of_setting(StatusCode::BAD_REQUEST, it))?;
        // A key may mean something else to another connector, so none of the old ones is kept.
        let replaced = old.filter(|old| old["type"] != new["type"]);
        if let Some(old) = replaced {
            let old_keys = Key::connection(catalog::by_type(&old["type"]).ok());
            self.admit(&old_keys, Some(old), &json!({}))?;
        }
        let old = old.filter(|_| replaced.is_none());
        let admitted = self.admit(&Key::connection(Some(connector)), old, new)?;
        if let Prefix::Connection(_, Credentials::Machine(check)) = connector.prefix {
            let is_as_in_file =
                !admitted.has_new_host && old.is_some_and(|old| check(old).is_err());
            if !is_as_in_file {
                check(&admitted.value).map_err(refusal)?;
            }
        }
        Ok(admitted)
    }

    fn visit(
        &mut self,
        walk: &mut Walk,
        key: &Key,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        if key.access == Access::Scope {
            return new.map(|new| self.scope(walk, key, old, new)).transpose();
        }
        self.compare(walk, key, old, new)
    }

    fn compare(
        &mut self,
        walk: &mut Walk,
        key: &Key,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let (old_leaf, new_leaf) = (old.filter(|it| is_leaf(it)), new.filter(|it| is_leaf(it)));
        let (old_parts, new_parts) = (old.filter(|it| !is_leaf(it)), new.filter(|it| !is_leaf(it)));
        let leaf = self.leaf(walk, key, old_leaf, new_leaf).map_err(|it| self.locate(walk, it))?;
        walk.has_new_host |=
            key.access.chooses_host() && old_parts.is_some() != new_parts.is_some();
        let parts = self.parts(walk, key, old_parts, new_parts)?;
        // Two steps that are each allowed could leave a table of one key that reads as a reference.
        let is_reference = parts.as_ref().is_some_and(|it| as_reference(it).is_some());
        if is_reference || key.access.is_file_only() && old_parts.is_none() && new_parts.is_some() {
            return Err(self.locate(walk, file_only(&walk.path)));
        }
        Ok(leaf.or(parts))
    }

    /// Names the key that the walk has reached as the field of an error.
    fn locate(&self, walk: &Walk, error: ApiError) -> ApiError {
        error.field([&self.outer[..], &walk.path].concat().join("."))
    }

    /// The members of two tables or lists, either of which may be missing.
    fn parts(
        &mut self,
        walk: &mut Walk,
        key: &Key,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let (mut old_members, mut kept) = (members(old), Map::new());
        let new_members = members(new);
        if new.is_some_and(Value::is_array) && key.child("0").is_address() {
            old_members = self.same_targets(old_members, &new_members);
        }
        for (name, new) in new_members {
            let old =
                old_members.iter().position(|it| it.0 == name).map(|it| old_members.remove(it).1);
            walk.path.push(name.clone());
            let value = self.visit(walk, &key.child(&name), old, Some(new))?;
            kept.extend(value.map(|value| (name, value)));
            walk.path.pop();
        }
        for (name, old) in old_members {
            walk.path.push(name.clone());
            self.visit(walk, &key.child(&name), Some(old), None)?;
            walk.path.pop();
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
        let shown = |old| as_table(&show(self.config, &Key::table("Target"), old));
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

    /// A source, a target or a registry, whose secrets are bound to its own host.
    fn scope(
        &mut self,
        walk: &Walk,
        table: &Key,
        old: Option<&Value>,
        new: &Value,
    ) -> Result<Value, ApiError> {
        let (is_address, depth) = (table.is_address(), self.outer.len());
        let is_bare = is_address && (is_leaf(new) || new.is_array());
        let whole = |value: &Value| if is_address { as_table(value) } else { value.clone() };
        let (old, new) = (old.map(whole), whole(new));
        // With another address it is another source or target, which inherits nothing.
        let is_same = |old: &Value| is_hidden(&new["address"]) || old["address"] == new["address"];
        let old = old.filter(|old| !is_address || is_same(old));
        self.outer.extend(walk.path.iter().cloned());
        let admitted = self.admit(table, old.as_ref(), &new);
        self.outer.truncate(depth);
        match admitted {
            Ok(mut admitted) if is_bare => Ok(admitted.value["address"].take()),
            Ok(admitted) => Ok(admitted.value),
            Err(error) if is_bare => Err(error.field(walk.path.join("."))),
            Err(error) => Err(error),
        }
    }

    fn leaf(
        &mut self,
        walk: &mut Walk,
        key: &Key,
        old: Option<&Value>,
        new: Option<&Value>,
    ) -> Result<Option<Value>, ApiError> {
        let access = key.access;
        let enter_again = |problem: &str| SettingError::new(problem).help("enter it again");
        let is_kept = new.is_some_and(is_hidden);
        if is_kept && !old.is_some_and(|old| is_concealed(access, old)) {
            return Err(refusal(enter_again("no secret is saved for this key and this address")));
        }
        if let Some(old) = old.filter(|_| is_kept || old == new) {
            let is_credential = access.is_file_only() && access != Access::AuthorityFile;
            let objection = if is_env_or_file(old) || is_credential {
                edit_in_the_file("this is set in the file, and the change would send it elsewhere")
            } else if is_kept || as_reference(old).is_some() {
                enter_again("a saved secret is not kept when where or how it signs in changes")
            } else {
                return Ok(Some(self.sealed(access, old)));
            };
            walk.kept.push(under(&walk.path, objection));
            return Ok(Some(old.clone()));
        }
        if old.is_some_and(is_env_or_file) || new.is_some_and(|it| as_reference(it).is_some()) {
            let problem = "a reference cannot be added, changed or removed here";
            return Err(refusal(edit_in_the_file(problem)));
        }
        if old != new {
            if access.is_file_only() {
                return Err(file_only(&walk.path));
            }
            walk.has_new_host |= access.chooses_host();
        }
        new.and_then(Value::as_str).map_or(Ok(()), |text| self.check_text(key, text))?;
        Ok(new.map(|new| self.sealed(access, new)))
    }

    fn check_text(&self, key: &Key, text: &str) -> Result<(), ApiError> {
        match key.access {
            Access::Path | Access::PrivateKeyPath => self.paths.check(text, Use::Parsed),
            Access::Address => self.check_address(key, text),
            Access::Url => hosts::check_url(key, text),
            Access::HostLabel => hosts::check_label(text),
            _ => Ok(()),
        }
    }

    fn check_address(&self, key: &Key, text: &str) -> Result<(), ApiError> {
        let (prefix, name) = text.split_once(':').unwrap_or_default();
        let is_source = self.outer.first().is_some_and(|key| key == "from");
        match catalog::by_prefix(prefix).and_then(|it| it.source.or(it.target)).map(|it| it.name) {
            Some(NameKind::File) if !is_source => self.paths.check(name, Use::Appended),
            Some(NameKind::File | NameKind::Folder) => self.paths.check(name, Use::Messages),
            Some(NameKind::Url) => hosts::check_url(key, text),
            Some(NameKind::Plain | NameKind::RemoteFolder | NameKind::Route) | None => Ok(()),
        }
    }

    /// The value as it goes into the file, where a reference stands for a secret.
    fn sealed(&mut self, access: Access, value: &Value) -> Value {
        match value.as_str() {
            Some(text) if may_be_secret(access, text) => self.secrets.add(text),
            _ => value.clone(),
        }
    }
}

fn file_only(path: &[String]) -> ApiError {
    let key = path.last().map_or("", String::as_str);
    let problem = format!("`{key}` is not one of the keys that can be changed here");
    refusal(SettingError::new(problem).help(format!("check its spelling, or {IN_THE_FILE}")))
}
