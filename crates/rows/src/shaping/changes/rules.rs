//! What the config says about changes, in the names that each step of shaping knows.

use forebay_core::Rejection;
use forebay_core::settings::SettingError;
use forebay_sql::{Context, Expression, Reference, Step};

use crate::debezium::Fact;
use crate::envelope::Part;
use crate::json::{ConnectSchemas, Content};
use crate::keyed::{Key, Keying, Sharing};
use crate::shaping::documents::is_alike;
use crate::shaping::evaluate::Formula;
use crate::shaping::input::{Input, Scope};
use crate::shaping::select::{Selection, Value};
use crate::shaping::settings::Shaping;
use crate::spec::{PayloadSpec, Tombstones};
use crate::unwrap::Wrapper;

pub(in crate::shaping) struct ChangeRules {
    /// `None` for a target that takes every Debezium event as a row.
    pub(in crate::shaping) keying: Option<Keying>,
    pub(in crate::shaping) is_debezium: bool,
    /// Whether a message's key stands for the target's, whatever its fields are called.
    pub(super) trusts_message_key: bool,
    /// Whether bodies get their types from a Kafka Connect schema, so that keys should too.
    pub(super) uses_types: bool,
    /// What the key's named columns are made of.
    pub(super) key_inputs: Vec<KeyInput>,
    pub(in crate::shaping) delete_when: Option<Formula>,
    /// The conditions of `where` that read nothing of the row, and so hold for a delete too.
    pub(super) message_filters: Vec<Formula>,
    /// For each declared column, the field with which its path starts.
    pub(super) fields: Vec<(String, String)>,
    /// The declared columns in which a row that is no delete must have a value.
    pub(in crate::shaping) required: Vec<String>,
    pub(in crate::shaping) sharing: Sharing,
    pub(super) key_schemas: ConnectSchemas,
    pub(super) event_schemas: ConnectSchemas,
}

/// A value that the key needs, before `select`.
#[derive(Clone)]
pub(super) struct KeyInput {
    pub(super) reference: Reference,
    /// What a message's key may call it. The first is the body's own name for it.
    pub(super) names: Vec<String>,
}

impl ChangeRules {
    /// `scope` has the columns before any mask, and `shaping` all else but these rules.
    pub(in crate::shaping) fn new(
        keying: Option<&Keying>,
        shaping: &Shaping,
        scope: &Scope<'_>,
        context: &Context,
    ) -> Result<Self, SettingError> {
        let payload = shaping.payload().expect("its body is read");
        let is_debezium = payload.is_debezium();
        let mut rules = Self {
            keying: keying.cloned(),
            is_debezium,
            trusts_message_key: !is_debezium && payload.tombstones == Tombstones::Delete,
            uses_types: is_debezium || payload.wrappers.contains(&Wrapper::Connect),
            key_inputs: Vec::new(),
            delete_when: None,
            message_filters: Vec::new(),
            fields: payload.declared.iter().flat_map(|it| it.first_fields()).collect(),
            required: required_columns(payload),
            sharing: Sharing::default(),
            key_schemas: ConnectSchemas::new(Content::Whole { is_debezium }),
            event_schemas: ConnectSchemas::new(Content::Event),
        };
        let Some(keying) = keying else { return Ok(rules) };
        for column in keying.key.columns() {
            rules.add_key_column(column, shaping.selection.as_ref(), scope);
        }
        let delete_when = keying.delete_when.as_deref().map(|text| {
            Formula::condition(Expression::parse(text)?, "delete_when", scope, context)
        });
        rules.delete_when = delete_when.transpose().map_err(|it| it.at("delete_when"))?;
        if let Some(filter) = shaping.filter.as_ref().filter(|_| payload.has_changes) {
            rules.split(filter, scope, context).map_err(|it| it.at("where"))?;
        }
        Ok(rules)
    }

    fn add_key_column(&mut self, column: &str, selection: Option<&Selection>, scope: &Scope<'_>) {
        let mut named = selection.into_iter().flat_map(Selection::named);
        let value = named.find(|it| is_alike(it.0, column)).map(|it| it.1);
        let own = Reference { column: column.to_owned(), steps: Vec::new() };
        let inputs = match value {
            Some(value) => value.inputs().iter().map(|it| (&it.reference, it.part)).collect(),
            None => vec![(&own, scope.part(column))],
        };
        for (reference, part) in inputs {
            if let Some(part) = part {
                self.sharing.chosen.extend(table_facts(part));
                self.sharing.is_in_key |= !table_facts(part).is_empty();
                continue;
            }
            let name = match reference.steps.last() {
                Some(Step::Key(key)) => key,
                _ => &reference.column,
            };
            let mut names = vec![self.field_of(name).to_owned(), name.clone()];
            if matches!(value, Some(Value::Copied(_))) {
                names.push(column.to_owned());
            }
            if self.key_inputs.iter().all(|it| it.reference != *reference) {
                self.key_inputs.push(KeyInput { reference: reference.clone(), names });
            }
        }
    }

    /// A row that stops matching is deleted, so another table's row must not seem to be one.
    fn split(
        &mut self,
        filter: &Formula,
        scope: &Scope<'_>,
        context: &Context,
    ) -> Result<(), SettingError> {
        for expression in filter.expression.conjuncts()? {
            let formula = Formula::condition(expression, "where", scope, context)?;
            let parts = formula.inputs.iter().filter_map(|it| it.part);
            let facts: Vec<_> = parts.flat_map(table_facts).collect();
            if formula.inputs.iter().all(|it| it.part.is_some()) {
                self.sharing.chosen.extend(facts);
                self.message_filters.push(formula);
            } else if self.is_debezium && !facts.is_empty() {
                return Err(SettingError::new(format!(
                    "`{}` chooses both tables and rows, so it cannot tell whose a delete is",
                    formula.expression.text()
                ))
                .help("write the two conditions apart, with `and` between them"));
            }
        }
        Ok(())
    }

    pub(in crate::shaping) fn inputs(&self) -> impl Iterator<Item = &Input> {
        self.delete_when.iter().flat_map(|it| &it.inputs)
    }

    pub(super) fn is_auto(&self) -> bool {
        self.keying.as_ref().is_some_and(|it| it.key == Key::Auto)
    }

    fn field_of<'a>(&'a self, column: &'a str) -> &'a str {
        self.fields.iter().find(|it| is_alike(&it.0, column)).map_or(column, |it| &it.1)
    }

    /// The declared columns that read a field of the body.
    pub(super) fn columns_of(&self, field: &str) -> impl Iterator<Item = &String> {
        self.fields.iter().filter(move |it| is_alike(&it.1, field)).map(|it| &it.0)
    }

    /// For a field of the message's key: the value before `select`, and the column after it.
    pub(super) fn follow(
        &self,
        field: &str,
        shaping: &Shaping,
    ) -> Result<(KeyInput, String), Rejection> {
        let lost = |key: &str| {
            Rejection::new(format!(
                "the message's key has the field `{field}`, and `{key}` gives it no column; add \
                 one, or name the key's columns in `key`"
            ))
        };
        let column = match shaping.payload().and_then(|it| it.declared.as_ref()) {
            None => field,
            Some(declared) => {
                let mut names = declared.fields.iter().map(|it| &it.name);
                let named = names.find(|it| is_alike(it, field));
                named.or_else(|| self.columns_of(field).next()).ok_or_else(|| lost("schema"))?
            }
        };
        let selected = shaping.selection.as_ref().map_or(Some(column), |it| it.name_of(column));
        let selected = selected.ok_or_else(|| lost("select"))?.to_owned();
        let reference = Reference { column: column.to_owned(), steps: Vec::new() };
        Ok((KeyInput { reference, names: vec![field.to_owned()] }, selected))
    }
}

/// The parts of a source table's name that this tells.
fn table_facts(part: Part) -> Vec<Fact> {
    let tells = |fact: &Fact| part == Part::Topic || part == Part::Change(*fact);
    Fact::ALL.into_iter().filter(|it| it.names_table() && tells(it)).collect()
}

/// Those that the decoder lets be null, since it cannot tell a delete.
fn required_columns(payload: &PayloadSpec) -> Vec<String> {
    let declared = payload.declared.iter().filter(|_| payload.has_changes);
    let columns = declared.flat_map(|it| &it.settings.columns);
    columns.filter(|it| it.nullable == Some(false)).map(|it| it.name.clone()).collect()
}
