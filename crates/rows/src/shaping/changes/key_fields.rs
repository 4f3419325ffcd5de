//! Gives a row the key's fields that it lacks, from its message's key.

use std::sync::Arc;

use forebay_core::{Message, Rejection};
use forebay_sql::{Reference, Step};

use super::message_key::{Form, MessageKeys};
use super::rules::{ChangeRules, KeyInput};
use crate::debezium::{NEW_KEY, as_declared};
use crate::infer::Syntax;
use crate::is_json;
use crate::keyed::{Facts, Op};
use crate::reader::{KeyKind, Kind, Read, Reader, Stop};
use crate::shaping::cells::{Manner, put_field};
use crate::shaping::documents::{Documents, Row, is_alike};
use crate::shaping::settings::Shaping;
use crate::shaping::source::{Reading, RowTypes};
use crate::table::{Members, Trail, Writer};
use crate::tape::Tape;

#[derive(Default)]
pub(in crate::shaping) struct KeyFiller {
    auto: Option<Arc<AutoKey>>,
    /// The declared columns, which give a key's values the types of a body's.
    columns: Option<Members>,
    types: RowTypes,
    scratch: Tape,
}

/// What the fields of the latest key stand for.
struct AutoKey {
    names: Arc<[String]>,
    inputs: Vec<KeyInput>,
    columns: Arc<[String]>,
}

/// The message of the row at hand.
struct Around<'a> {
    shaping: &'a Shaping,
    rules: &'a ChangeRules,
    message: &'a Message,
    keys: &'a mut MessageKeys,
    facts: &'a mut Facts,
}

impl KeyFiller {
    pub(in crate::shaping) fn fill(&mut self, reading: &mut Reading<'_>, rules: &ChangeRules) {
        let Reading { shaping, records, documents, failures, facts, keys, .. } = reading;
        let mut rows = std::mem::take(&mut documents.rows);
        rows.retain_mut(|row| {
            let (message, facts) = (&records[row.message].message, &mut facts[row.message]);
            let around = &mut Around { shaping, rules, message, keys, facts };
            self.fill_row(row, documents, around).unwrap_or_else(|stop| {
                failures.add(row, stop);
                false
            })
        });
        documents.rows = rows;
    }

    /// Says whether the row stays.
    fn fill_row(
        &mut self,
        row: &mut Row,
        documents: &mut Documents,
        around: &mut Around,
    ) -> Read<bool> {
        let rules = around.rules;
        around.facts.is_tombstone |= !rules.is_debezium && row.op == Op::Delete;
        let is_only_key = around.facts.is_tombstone || row.op == Op::Move;
        let lacks = |input: &&KeyInput| documents.root(row, &input.reference.column).is_none();
        let lacking = rules.key_inputs.iter().find(lacks);
        let may_take = rules.trusts_message_key || rules.is_debezium;
        if row.op == Op::Truncate || !(rules.is_auto() || may_take && lacking.is_some()) {
            return Ok(true);
        }
        let form = around.keys.read(row.message, &rules.key_schemas, rules.uses_types)?;
        let auto = if rules.is_auto() { Some(self.auto_key(form, around)?) } else { None };
        let inputs = auto.as_ref().map_or(&rules.key_inputs, |it| &it.inputs);
        around.facts.key = auto.as_ref().map(|it| it.columns.clone());
        if let Some(lacking) = lacking.filter(|_| !is_usable(form, around)) {
            return match (rules.is_debezium, is_only_key, row.op) {
                (true, true, _) => Ok(false),
                (true, false, Op::Delete) => Err(unknown_delete(lacking).into()),
                (false, true, _) => Err(unknown_tombstone(form).into()),
                _ => Ok(true),
            };
        }
        if row.op == Op::Move {
            let header = around.message.header(NEW_KEY);
            let read = |text: &str| around.keys.read_other(text, &rules.key_schemas);
            if header.map(|it| it.to_text()).as_deref().and_then(read).is_none() {
                return Ok(false);
            }
        }
        if !inputs.iter().any(|it| lacks(&it)) {
            return Ok(true);
        }
        self.scratch.clear();
        self.scratch.begin(Kind::Object)?;
        documents.copy_fields(row, &mut self.scratch, |_| true)?;
        for input in inputs.iter().filter(lacks) {
            let at = if form == Form::Bare { Some(0) } else { field(&around.keys.tape, input) };
            at.into_iter().try_for_each(|at| self.put(&input.reference, at, around))?;
        }
        self.scratch.end();
        row.at = documents.append(&self.scratch)?;
        if is_only_key && row.writer_type.is_none() && self.columns.is_none() && form != Form::Bare
        {
            row.writer_type = around.keys.kind.as_ref().map(|it| self.types.of(it, around.shaping));
        }
        Ok(true)
    }

    fn auto_key(&mut self, form: Form, around: &Around) -> Result<Arc<AutoKey>, Rejection> {
        let Around { shaping, rules, keys, .. } = around;
        if form != Form::Fields {
            return Err(no_fields(form, rules.is_debezium));
        }
        if let Some(known) = self.auto.as_ref().filter(|it| Arc::ptr_eq(&it.names, &keys.names)) {
            return Ok(known.clone());
        }
        let followed = keys.names.iter().map(|it| rules.follow(it, shaping));
        let (inputs, columns): (_, Vec<_>) = followed.collect::<Result<_, _>>()?;
        let auto = AutoKey { names: keys.names.clone(), inputs, columns: columns.into() };
        Ok(self.auto.insert(Arc::new(auto)).clone())
    }

    /// Adds the key's value at `at` to the open row, where `reference` finds it.
    fn put(&mut self, reference: &Reference, at: usize, around: &Around) -> Read {
        let (out, mut reader) = (&mut self.scratch, around.keys.tape.reader_at(at));
        let payload = around.shaping.payload().expect("its body is read");
        let declared = payload.declared.as_ref().filter(|_| reference.steps.is_empty());
        let Some(declared) = declared else {
            out.key(&reference.column, KeyKind::Plain);
            for step in &reference.steps {
                out.begin(if let Step::Key(_) = step { Kind::Object } else { Kind::Array })?;
                if let Step::Key(key) = step {
                    out.key(key, KeyKind::Plain);
                }
            }
            out.copy_from(&mut reader)?;
            reference.steps.iter().for_each(|_| out.end());
            return Ok(());
        };
        let place = declared.fields.iter().position(|it| is_alike(&it.name, &reference.column));
        let Some(place) = place else { return Ok(()) };
        let (field, mut writer) = (&declared.fields[place], Writer::new(payload.rules));
        let is_plain = declared.settings.columns[place].pattern.is_none();
        let meant;
        if around.keys.kind.is_some() {
            writer.rules.syntax = Syntax::Typed;
        } else if around.rules.is_debezium && is_plain && reader.peek()? == Kind::Scalar {
            meant = Tape::of(as_declared(reader.scalar()?, &field.kind));
            reader = meant.reader();
        }
        let column = &mut self.columns.get_or_insert_with(|| declared.members()).columns[place];
        column.truncate(0);
        let written = writer.member(&mut reader, column, 0, &Trail::Root("the message's key"));
        written.map_err(|it: Stop| it.within(&format!("column `{}`", field.name)))?;
        let field = field.to_arrow();
        let manner = Manner { is_json: is_json(&field), ..Manner::default() };
        put_field(out, field.name(), &column.finish(1, field.data_type()), 0, manner)
    }
}

fn field(key: &Tape, input: &KeyInput) -> Option<usize> {
    let named = |name: &String| key.fields_at(0).find(|it| is_alike(it.0.0, name));
    input.names.iter().find_map(named).map(|it| it.1)
}

/// Whether the message's key can stand for the key's named columns.
fn is_usable(form: Form, Around { rules, keys, .. }: &Around) -> bool {
    let inputs = &rules.key_inputs;
    let is_own = |input: &KeyInput| keys.names.iter().any(|it| is_alike(it, &input.names[0]));
    match form {
        Form::Missing => false,
        Form::Bare => rules.trusts_message_key && inputs.len() == 1,
        Form::Fields if rules.trusts_message_key => true,
        Form::Fields => keys.names.len() == inputs.len() && inputs.iter().all(is_own),
    }
}

fn no_fields(form: Form, is_debezium: bool) -> Rejection {
    Rejection::new(match form {
        Form::Missing if is_debezium => {
            "the event has no key, which `key = \"auto\"` needs; give the source table a primary \
             key, set Debezium's `message.key.columns`, or name the columns, as in key = [\"id\"]"
        }
        Form::Missing => {
            "the message has no key, which `key = \"auto\"` needs; send one, or name the columns, \
             as in key = [\"id\"]"
        }
        _ => {
            "the message's key is a single value, so `key = \"auto\"` cannot tell its column; name \
             that, as in key = [\"id\"], and set `tombstones = \"delete\"`"
        }
    })
}

fn unknown_tombstone(form: Form) -> Rejection {
    Rejection::new(match form {
        Form::Missing => "the tombstone has no key, so it names no row; send one, or drop it",
        _ => {
            "the tombstone's key is a single value, and the target's key has several columns; \
             send the key as a JSON object"
        }
    })
}

fn unknown_delete(lacking: &KeyInput) -> Rejection {
    let name = &lacking.reference.column;
    Rejection::new(format!(
        "the delete does not say what `{name}` was, which is a part of the key; give the source \
         table `REPLICA IDENTITY FULL`, or use `key = \"auto\"`"
    ))
    .in_column(name)
}
