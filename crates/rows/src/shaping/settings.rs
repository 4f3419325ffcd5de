//! What a target's keys say about shaping, checked before any message.

use std::sync::atomic::Ordering;

use aws_lc_rs::hmac;
use forebay_core::Timestamp;
use forebay_core::access::{Access, plain_keys};
use forebay_core::settings::{Secret, SettingError};
use forebay_sql::{Context, Expression, Reference, Step};
use schemars::JsonSchema;
use serde::Deserialize;
use serde_json::{Map, Value as Json};

use super::changes::ChangeRules;
use super::documents::is_alike;
use super::evaluate::Formula;
use super::input::{Input, Scope};
use super::mask::{Action, Mask, Masks, Segment};
use super::mask_message::PartMask;
use super::select::{Column, Selection, Value};
use crate::RowSpec;
use crate::envelope::Part;
use crate::infer::{Role, Shape, Syntax};
use crate::spec::{Mode, PayloadSpec};
use crate::types::{Field, Type};

const MAX_MASKS: usize = 1000;

#[derive(Default, Deserialize, JsonSchema)]
#[serde(default)]
#[schemars(transform = plain_keys)]
pub(crate) struct ShapingKeys {
    /// An SQL condition. Only the rows for which it is true go on.
    #[serde(rename = "where")]
    filter: Option<String>,
    /// For each field to hide: `hash`, `null`, `drop` or `last(N)`.
    #[schemars(with = "Option<std::collections::BTreeMap<String, String>>")]
    mask: Option<Map<String, Json>>,
    /// The key of the mask `hash`.
    #[schemars(transform = Access::Secret)]
    mask_key: Option<Secret>,
    /// The columns to give, in SQL: names, `EXPRESSION as NAME`, `*` or `* except (a, b)`.
    select: Option<Vec<String>>,
}

pub(crate) struct Shaping {
    /// How the body's rows are read. `None` if nothing is needed from it.
    pub(super) unshaped: Option<RowSpec>,
    /// Whether a message goes on whole if any of its rows does.
    pub(super) is_whole_messages: bool,
    pub(super) filter: Option<Formula>,
    pub(super) masks: Masks,
    pub(super) part_masks: Vec<PartMask>,
    pub(super) selection: Option<Selection>,
    /// Each `{column}` of the address, with its place among the selected columns if it is one.
    pub(super) routes: Vec<(Input, Option<usize>)>,
    /// Set for a keyed target, and for Debezium's events.
    pub(super) changes: Option<ChangeRules>,
    /// The fields of the body that are read, unless all are.
    pub(super) needed: Option<Vec<String>>,
    zone: String,
}

/// The columns that are left.
pub(crate) struct Shaped {
    /// `None` if they are inferred.
    pub(crate) fields: Option<Vec<Field>>,
    pub(crate) parts: Vec<(Field, Part)>,
    /// Whether what the unshaped rows have in `_rescued` is kept.
    pub(crate) keeps_rescued: bool,
}

impl ShapingKeys {
    pub(crate) fn is_empty(&self) -> bool {
        self.filter.is_none() && self.mask.is_none() && self.select.is_none()
    }

    fn check_mode(&self, mode: Mode) -> Result<(), SettingError> {
        let given = [("mask", self.mask.is_some()), ("select", self.select.is_some())];
        let Some((key, _)) = given.into_iter().find(|it| it.1 && mode == Mode::Passthrough) else {
            return Ok(());
        };
        let problem =
            format!("a passthrough target gets whole messages, which `{key}` cannot change");
        let remedy =
            format!("add mode = \"payload\", or give `{key}` only to the targets that take rows");
        Err(SettingError::new(problem).help(remedy).at(key))
    }

    /// The keys of a row that masks name.
    pub(crate) fn masked_keys(&self) -> Vec<String> {
        let mut given = Vec::new();
        _ = Self::masks(&self.mask.clone().unwrap_or_default(), "", &mut given);
        let key = |(path, _): (String, Action)| match &Mask::parse_path(&path, false).ok()?[..] {
            [Segment::Key(key)] | [Segment::Deep, Segment::Key(key)] => Some(key.clone()),
            _ => None,
        };
        given.into_iter().filter_map(key).filter(|it| !it.starts_with('_')).collect()
    }

    /// Each path with its mask. TOML makes a table of a dotted key that is not quoted.
    fn masks(
        table: &Map<String, Json>,
        prefix: &str,
        found: &mut Vec<(String, Action)>,
    ) -> Result<(), SettingError> {
        for (key, value) in table {
            let path = format!("{prefix}{key}");
            match value {
                Json::Object(inner) => Self::masks(inner, &format!("{path}."), found),
                _ => Action::parse(value.as_str().unwrap_or(&value.to_string()))
                    .map(|it| found.push((path, it))),
            }
            .map_err(|error| error.at(key))?;
        }
        Ok(())
    }
}

impl Shaping {
    /// `unshaped` reads the body in payload mode, and `parts` are the message's own columns.
    pub(crate) fn new(
        keys: &ShapingKeys,
        (mode, parts): (Mode, &[(Field, Part)]),
        unshaped: RowSpec,
        route_columns: &[String],
        zone: &str,
    ) -> Result<(Self, Shaped), SettingError> {
        keys.check_mode(mode)?;
        let payload = unshaped.decoding.payload.clone().expect("it is in payload mode");
        let declared = payload.declared.as_ref().map(|it| &it.fields[..]);
        let (of_envelopes, keying) =
            (&payload.envelope_parts()[..], unshaped.decoding.keying.clone());
        let mut shaping = Self {
            unshaped: Some(unshaped),
            is_whole_messages: mode != Mode::Payload,
            filter: None,
            masks: Masks::default(),
            part_masks: Vec::new(),
            selection: None,
            routes: Vec::new(),
            changes: None,
            needed: None,
            zone: zone.to_owned(),
        };
        let (context, clear) = (
            shaping.context(Timestamp::now()),
            Scope { mode, parts, fields: declared, of_envelopes },
        );
        let filter = keys
            .filter
            .as_deref()
            .map(|text| Formula::condition(Expression::parse(text)?, "where", &clear, &context));
        shaping.filter = filter.transpose().map_err(|error| error.at("where"))?;

        let own = if mode == Mode::Payload { declared } else { Some(&[][..]) };
        let mut shaped = shaping.add_masks(keys, &Scope { fields: own, ..clear }, &payload)?;
        let masked =
            Scope { mode, parts: &shaped.parts, fields: shaped.fields.as_deref(), of_envelopes };
        let selection = keys.select.as_ref().map(|it| Selection::new(it, &masked, &context));
        shaping.selection = selection.transpose().map_err(|error| error.at("select"))?;
        shaping.check_selected_names()?;
        // A whole message may be routed by a field of its body, which no mask can have named.
        let routed = if mode == Mode::Payload { masked } else { clear };
        for name in route_columns {
            let route = shaping.route(name, &routed).map_err(|error| error.at("address"))?;
            shaping.routes.push(route);
        }
        if let Some(selection) = &shaping.selection {
            shaped.fields = shaped.fields.map(|fields| selection.fields(&fields));
            (shaped.parts, shaped.keeps_rescued) = (selection.parts.clone(), selection.has_rest());
        }
        if keying.is_some() || payload.is_debezium() {
            shaping.changes = Some(ChangeRules::new(keying.as_ref(), &shaping, &clear, &context)?);
        }
        shaping.find_needs();
        Ok((shaping, shaped))
    }

    fn add_masks(
        &mut self,
        keys: &ShapingKeys,
        scope: &Scope<'_>,
        payload: &PayloadSpec,
    ) -> Result<Shaped, SettingError> {
        let (mut given, mut parts) = (Vec::new(), scope.parts.to_vec());
        ShapingKeys::masks(&keys.mask.clone().unwrap_or_default(), "", &mut given)
            .map_err(|it| it.at("mask"))?;
        if given.len() > MAX_MASKS {
            return Err(SettingError::new(format!("there are over {MAX_MASKS} masks")).at("mask"));
        }
        let key = keys.mask_key.as_ref().map(|it| it.expose()).filter(|it| !it.is_empty());
        self.masks.key = key.map(|key| hmac::Key::new(hmac::HMAC_SHA256, key.as_bytes()));
        for (name, action) in given {
            let here = |error: SettingError| error.at(&name).at("mask");
            if action == Action::Hash && key.is_none() {
                let error =
                    SettingError::new("`hash` needs a key, or anyone could try likely values");
                return Err(here(error.help("add mask_key = { env = \"MASK_KEY\" }")));
            }
            let path = Mask::parse_path(&name, payload.rules.xml()).map_err(here)?;
            let column = if let Segment::Key(column) = &path[0] { column.as_str() } else { "" };
            let mask = Mask::new(&name, path.clone(), action);
            if let Some(part) = scope.part(column) {
                self.part_masks.push(PartMask::new(part, &path[1..], action).map_err(here)?);
                parts.retain(|it| !(action == Action::Drop && path.len() == 1 && it.1 == part));
                // A replayed row has such columns as fields, and no other need have.
                mask.has_matched.store(true, Ordering::Relaxed);
            } else if scope.mode != Mode::Payload {
                return Err(here(
                    SettingError::unknown("column", column, scope.names())
                        .help("to mask a field of the body, use mode = \"payload\""),
                ));
            }
            if scope.mode == Mode::Payload {
                self.masks.leaves.extend(mask.leaf().map(|leaf| (leaf.to_owned(), action)));
                self.masks.all.push(mask);
            }
        }
        let fields = match payload.declared.as_ref().filter(|_| scope.mode == Mode::Payload) {
            Some(it) => Some(
                self.masks
                    .declare(payload, &it.settings.columns, &it.fields)
                    .map_err(|it| it.at("mask"))?,
            ),
            None => {
                self.masks.anchor(&payload.rows, payload.rules.xml());
                scope.fields.map(<[_]>::to_vec)
            }
        };
        Ok(Shaped { fields, parts, keeps_rescued: true })
    }

    /// A mask for a name that only `select` gives would hide nothing.
    fn check_selected_names(&self) -> Result<(), SettingError> {
        let is_masked = |input: &Input| {
            let keys = input
                .reference
                .steps
                .iter()
                .filter_map(|it| if let Step::Key(key) = it { Some(key) } else { None });
            let mut keys = std::iter::once(&input.reference.column).chain(keys);
            let walk = |states: Vec<_>, key: &String| {
                Some(self.masks.peek(&states, key)).filter(|it| it.0.is_none()).map(|it| it.1)
            };
            input.part.is_some() || keys.try_fold(self.masks.start(), walk).is_none()
        };
        for (name, value, _) in self.selection.iter().flat_map(Selection::named) {
            let inputs = value.inputs();
            let is_its =
                |mask: &&Mask| matches!(&mask.path[..], [Segment::Key(key)] if is_alike(key, name));
            if let Some((mask, input)) = self.masks.all.iter().find(is_its).zip(inputs.first())
                && !inputs.iter().any(is_masked)
            {
                let error = SettingError::new(format!(
                    "masks come before `select`, so its column `{name}` would be clear"
                ));
                return Err(error
                    .help(format!("mask `{}`", input.reference))
                    .at(&mask.name)
                    .at("mask"));
            }
        }
        Ok(())
    }

    fn route(&self, name: &str, scope: &Scope<'_>) -> Result<(Input, Option<usize>), SettingError> {
        if name.contains('(') {
            return Err(SettingError::new(format!("`{{{name}}}` is no column"))
                .help("compute it in `select`, and name it here"));
        }
        let mut names = name.split('.').map(str::to_owned);
        let reference = Reference {
            column: names.next().unwrap_or_default(),
            steps: names.map(Step::Key).collect(),
        };
        let mut columns = self.selection.iter().flat_map(|it| &it.columns);
        let selected = columns
            .position(|it| matches!(it, Column::Named { name: own, .. } if is_alike(own, name)));
        let input = Scope { fields: scope.fields.filter(|_| selected.is_none()), ..*scope }
            .resolve(&reference)?;
        let is_masked = |mask: &PartMask| matches!(mask.part, Part::BodyText | Part::BodyBytes);
        if input.part.is_none() && selected.is_none() && self.part_masks.iter().any(is_masked) {
            return Err(SettingError::new(format!(
                "`{{{name}}}` would show a field of the masked body"
            )));
        }
        Ok((input, selected))
    }

    pub(super) fn inputs(&self) -> impl Iterator<Item = &Input> {
        let selected =
            self.selection.iter().flat_map(Selection::named).flat_map(|it| it.1.inputs());
        let routes = self.routes.iter().filter(|it| it.1.is_none()).map(|it| &it.0);
        let of_changes = self.changes.iter().flat_map(ChangeRules::inputs);
        self.filter.iter().flat_map(|it| &it.inputs).chain(selected).chain(routes).chain(of_changes)
    }

    fn find_needs(&mut self) {
        let is_in_body = |input: &Input| matches!(input.part, None | Some(Part::Change(_)));
        if self.is_whole_messages && !self.inputs().any(is_in_body) {
            (self.unshaped, self.changes) = (None, None);
        }
        if self.is_whole_messages || self.selection.as_ref().is_some_and(|it| !it.has_rest()) {
            // What is masked is read too, to tell a field that is not selected from a misspelt mask.
            let masked = self.masks.all.iter().filter_map(|it| {
                if let Segment::Key(key) = &it.path[0] { Some(key.as_str()) } else { None }
            });
            let names = self.inputs().map(|it| it.reference.column.as_str()).chain(masked);
            let names =
                names.chain(self.changes.iter().flat_map(|it| &it.required).map(String::as_str));
            let mut names: Vec<String> =
                names.flat_map(|it| [it, it.trim_end_matches("_2")]).map(str::to_owned).collect();
            names.sort();
            names.dedup();
            self.needed = Some(names);
        }
    }

    /// Whether a field of a row, or one around it, has a bearing on the result.
    #[inline]
    pub(super) fn needs(&self, name: &str) -> bool {
        self.needed.as_ref().is_none_or(|needed| needed.iter().any(|it| is_alike(name, it)))
    }

    pub(super) fn context(&self, now: Timestamp) -> Context {
        Context {
            now,
            zone: self.zone.clone(),
            is_placeholder: |text| Syntax::Json.is_placeholder(text),
        }
    }

    /// How the body's rows are read, if they are.
    pub(crate) fn payload(&self) -> Option<&PayloadSpec> {
        self.unshaped.as_ref()?.decoding.payload.as_deref()
    }

    pub(crate) fn reads(&self, part: Part) -> bool {
        self.inputs().any(|it| it.part == Some(part))
    }

    /// The selected columns whose types are settled, though the others' are inferred.
    pub(crate) fn typed_columns(&self) -> impl Iterator<Item = Field> {
        let named = self.selection.iter().flat_map(Selection::named);
        named.filter_map(|(name, _, kind)| Some(Field::new(name, kind?.clone())))
    }

    pub(crate) fn computes(&self, column: &str) -> bool {
        let mut named = self.selection.iter().flat_map(Selection::named);
        named.any(|(name, value, _)| is_alike(name, column) && matches!(value, Value::Computed(_)))
    }

    /// `None` unless `select` names every column.
    pub(crate) fn selected_names(&self) -> Option<Vec<String>> {
        let selection = self.selection.as_ref().filter(|it| !it.has_rest())?;
        Some(selection.named().map(|it| it.0.to_owned()).collect())
    }

    /// Whether `select` makes a row's own field of this name, wherever its value comes from.
    pub(crate) fn names(&self, column: &str) -> bool {
        self.selection.iter().flat_map(Selection::named).any(|(name, ..)| is_alike(name, column))
    }

    /// A struct of what is left of the fields whose types a writer has given.
    pub(super) fn writer_type(&self, row: &[Shape]) -> Type {
        let own: Vec<_> = row.iter().filter(|it| it.role == Role::Own).map(Shape::field).collect();
        let masked = self.masks.fields(&own, &self.masks.start());
        Type::Struct(self.selection.as_ref().map(|it| it.fields(&masked)).unwrap_or(masked))
    }

    /// The notice of names that no message has had, which may be misspelt.
    pub(super) fn absent_fields(&self, has_passed_rows: bool) -> Option<String> {
        self.payload().filter(|it| it.declared.is_none())?;
        // Only `where` sees the rows that it drops.
        let count = if has_passed_rows {
            usize::MAX
        } else {
            self.filter.as_ref().map_or(0, |it| it.inputs.len())
        };
        let inputs = self
            .inputs()
            .take(count)
            .filter(|it| it.part.is_none() && !it.was_found.load(Ordering::Relaxed));
        let masks = self
            .masks
            .unmatched()
            .filter(|_| has_passed_rows)
            .map(|it| format!("the masked `{it}`"));
        let names = inputs.map(|it| format!("`{}`", it.reference)).chain(masks);
        let names = Vec::from_iter(indexmap::IndexSet::<String>::from_iter(names)).join(", ");
        (!names.is_empty()).then(|| {
            format!(
                "no row has had {names}; check the spelling, and that text is in 'single quotes'"
            )
        })
    }
}
