//! Finds a document's rows, and the values around each that it inherits.

use forebay_core::Rejection;
use forebay_core::settings::nearest;

use super::misfit::located;
use super::route::Route;
use super::{TEXT, VALUE};
use crate::embedded::{is_meant_as_rows, may_be_nested};
use crate::infer::{Role, Shape};
use crate::limits::MAX_COLUMNS;
use crate::reader::{
    KeyKind, Kind, Read, ReadPosition, Reader, Scalar, Stop, each_field, each_item,
};
use crate::schema::{Path, PathStep, ROOT, push_key};
use crate::spec::{MissingRows, PayloadSpec};
use crate::types::Type;

/// A value outside a row that is repeated on it.
#[derive(Clone)]
pub(crate) struct Inherited {
    pub(crate) source: Source,
    pub(crate) place: ReadPosition,
    /// What reading it again costs.
    pub(crate) size_bytes: usize,
    /// Whether `place` is that of a key, which is the value.
    pub(crate) is_key: bool,
}

#[derive(Clone)]
pub(crate) enum Source {
    Column(usize),
    /// An inferred field: its path from the root, and the name that its column should have.
    Field {
        path: String,
        name: String,
        kind: KeyKind,
    },
}

pub(crate) enum Parents {
    /// Every other field of the objects on the way to a row.
    All,
    /// The declared paths that start at each step of the way.
    Declared(Vec<Route>),
}

pub(crate) struct Selector {
    steps: Vec<PathStep>,
    ends_in_items: bool,
    enters_rows: bool,
    parents: Parents,
    xml: bool,
    skips_missing: bool,
    inherited: Vec<Inherited>,
    /// Whether the document had a row, or an empty list where rows would be.
    has_found: bool,
    /// How many steps the path came, and the value there.
    furthest: (usize, ReadPosition),
}

impl Selector {
    pub(crate) fn new(spec: &PayloadSpec, parents: Parents) -> Self {
        Self {
            steps: spec.rows.clone(),
            ends_in_items: spec.ends_in_items,
            enters_rows: spec.format.reach.enters_rows,
            parents,
            xml: spec.rules.xml(),
            skips_missing: spec.missing_rows == MissingRows::Skip,
            inherited: Vec::new(),
            has_found: false,
            furthest: (0, ReadPosition { at: 0, depth: 0 }),
        }
    }

    /// Passes a document. `on_row` has to pass each row.
    #[inline]
    pub(crate) fn each_row<R: Reader>(
        &mut self,
        reader: &mut R,
        on_row: &mut impl FnMut(&mut R, &[Inherited]) -> Read,
    ) -> Read {
        self.inherited.clear();
        match self.steps.first() {
            None => self.descend(reader, 0, on_row),
            // Senders put several documents into one array.
            Some(PathStep::Key(_)) if reader.peek()? == Kind::Array => {
                each_item(reader, |reader, _| self.search(reader, on_row))
            }
            Some(_) => self.search(reader, on_row),
        }
    }

    fn search<R: Reader>(
        &mut self,
        reader: &mut R,
        on_row: &mut impl FnMut(&mut R, &[Inherited]) -> Read,
    ) -> Read {
        (self.has_found, self.furthest) = (false, (0, reader.place()));
        self.descend(reader, 0, on_row)?;
        if self.has_found || self.skips_missing { Ok(()) } else { self.refuse_missing(reader) }
    }

    /// The keys around the rows that no declared path takes.
    pub(crate) fn unknown_keys<'a>(&'a self, found: &mut Vec<&'a str>) {
        if let Parents::Declared(routes) = &self.parents {
            routes.iter().for_each(|route| route.unknown_keys(found));
        }
    }

    /// Whether an array where the path ends gives a row for each item, rather than one row.
    fn spreads_arrays(&self) -> bool {
        matches!(self.steps.last(), None | Some(PathStep::Key(_)))
    }

    /// Whether this step is a final `[*]`. Senders write a list of one as the bare object.
    fn takes_object_whole(&self, depth: usize) -> bool {
        self.ends_in_items && depth + 1 == self.steps.len()
    }

    fn descend<R: Reader>(
        &mut self,
        reader: &mut R,
        depth: usize,
        on_row: &mut impl FnMut(&mut R, &[Inherited]) -> Read,
    ) -> Read {
        let kind = reader.peek()?;
        if depth >= self.furthest.0 {
            self.furthest = (depth, reader.place());
        }
        let Some(step) = self.steps.get(depth) else {
            if kind == Kind::Null && depth > 0 && !self.xml && self.spreads_arrays() {
                return reader.skip();
            }
            self.has_found = true;
            return match kind {
                Kind::Array if self.spreads_arrays() => each_item(reader, |reader, _| {
                    self.check_row(reader)?;
                    on_row(reader, &self.inherited)
                }),
                Kind::Scalar => {
                    self.check_row(reader).and_then(|()| on_row(reader, &self.inherited))
                }
                _ => on_row(reader, &self.inherited),
            };
        };
        let wanted_index = if let PathStep::Index(index) = step { Some(*index) } else { None };
        let is_keyed = matches!(step, PathStep::Key(_));
        // In XML, a parent with no such child is an empty list.
        self.has_found |= self.xml && depth > 0 && depth + 1 == self.steps.len();
        match (step, kind) {
            (PathStep::Key(_) | PathStep::Any, Kind::Object) | (_, Kind::Array) => {}
            _ if kind == Kind::Null || self.xml => return reader.skip(),
            _ => return self.refuse(reader, depth),
        }
        let outer = self.inherited.len();
        if kind == Kind::Object || !is_keyed {
            self.inherit(reader, depth)?;
        }
        let mut is_empty = kind == Kind::Array || !is_keyed;
        if kind == Kind::Array {
            each_item(reader, |reader, index| {
                is_empty = false;
                match wanted_index {
                    Some(wanted) if wanted != index => reader.skip(),
                    _ => self.descend(reader, depth + usize::from(!is_keyed), on_row),
                }
            })?;
        } else if self.takes_object_whole(depth) {
            on_row(reader, &self.inherited)?;
        } else {
            let (start, mut has_key) = (reader.place(), false);
            each_field(reader, |reader| {
                is_empty = false;
                self.field(reader, depth, on_row).map(|leads| has_key |= leads)
            })?;
            if !has_key && !self.skips_missing {
                self.refuse_other_case(reader, depth, start)?;
            }
        }
        self.has_found |= is_empty;
        self.inherited.truncate(outer);
        Ok(())
    }

    /// Stops at a row that is a string of JSON. The reader stays before the row.
    #[inline]
    fn check_row(&self, reader: &mut impl Reader) -> Read {
        if !self.enters_rows || reader.peek()? != Kind::Scalar {
            return Ok(());
        }
        let start = reader.place();
        let is_json = matches!(reader.scalar()?, Scalar::Text(text) if is_meant_as_rows(text));
        reader.seek(start);
        let reason = "a row is a string that starts as JSON does, and is not valid JSON; correct the \
                      sender, or declare a `schema` whose one column is `value`";
        if is_json { Err(Stop::Embedded(Rejection::new(reason).into())) } else { Ok(()) }
    }

    /// An object may lack the next key, but rows under another spelling of it must not vanish.
    #[cold]
    fn refuse_other_case(
        &mut self,
        reader: &mut impl Reader,
        depth: usize,
        start: ReadPosition,
    ) -> Read {
        let (PathStep::Key(wanted), mut has_it) = (&self.steps[depth], false) else {
            return Ok(());
        };
        reader.seek(start);
        each_field(reader, |reader| {
            let (key, kind) = reader.key()?;
            has_it |= kind != KeyKind::Foreign && key.eq_ignore_ascii_case(wanted);
            reader.skip()
        })?;
        if !has_it {
            return Ok(());
        }
        self.furthest = (depth, start);
        self.refuse_missing(reader)
    }

    /// Passes a key and its value, and says whether it leads to rows. Under a `*`, they inherit it.
    fn field<R: Reader>(
        &mut self,
        reader: &mut R,
        depth: usize,
        on_row: &mut impl FnMut(&mut R, &[Inherited]) -> Read,
    ) -> Read<bool> {
        let (place, outer) = (reader.place(), self.inherited.len());
        let key = reader.key()?;
        if !self.leads_to_rows(key, depth) {
            return reader.skip().map(|()| false);
        }
        let inherit = |source| Inherited { source, place, size_bytes: key.0.len(), is_key: true };
        match &self.parents {
            _ if self.steps[depth] != PathStep::Any => {}
            Parents::Declared(routes) => {
                let columns = routes[depth].key_columns.iter();
                self.inherited.extend(columns.map(|it| inherit(Source::Column(*it))));
            }
            Parents::All if self.xml && depth == 0 => {}
            Parents::All => {
                let (path, name) =
                    (self.path_to(ROOT, depth + 1) + "~", self.outer_name(depth, "key"));
                self.inherited.push(inherit(Source::Field { path, name, kind: KeyKind::Plain }));
            }
        }
        self.descend(reader, depth + 1, on_row)?;
        self.inherited.truncate(outer);
        Ok(true)
    }

    fn leads_to_rows(&self, (key, kind): (&str, KeyKind), depth: usize) -> bool {
        match &self.steps[depth] {
            PathStep::Key(wanted) => wanted == key && kind != KeyKind::Foreign,
            _ => !(self.xml && key.starts_with(['@', '#'])),
        }
    }

    #[cold]
    fn refuse(&self, reader: &mut impl Reader, depth: usize) -> Read {
        let start = reader.place();
        let may_enter = reader.peek()? == Kind::Scalar
            && matches!(reader.scalar()?, Scalar::Text(text) if may_be_nested(text));
        reader.seek(start);
        reader.skip()?;
        let path = self.path_to("$", depth);
        let wanted =
            if let PathStep::Key(_) = self.steps[depth] { "an object" } else { "an array" };
        if may_enter {
            let reason = format!(
                "`rows` leads into the string at {path}, which is not valid JSON; correct the sender, or `rows`"
            );
            return Err(Stop::Embedded(Rejection::new(reason).into()));
        }
        let reason = format!("the value at {path} is not {wanted}; check the consumer's `rows`");
        Err(located(Rejection::new(reason), reader, start))
    }

    /// Rejects a document in which the path found nothing.
    #[cold]
    fn refuse_missing(&self, reader: &mut impl Reader) -> Read {
        let (depth, place) = self.furthest;
        reader.seek(place);
        let path = self.path_to("$", depth);
        let path = if self.xml { Path::of_outer(&path, true) } else { path };
        let path = if depth == 0 { "the document" } else { &path };
        let problem = match (self.steps.get(depth), reader.peek()?) {
            (Some(PathStep::Key(wanted)), Kind::Object) => {
                let mut keys = Vec::new();
                each_field(reader, |reader| {
                    keys.push(reader.key()?.0.to_owned());
                    keys.truncate(MAX_COLUMNS);
                    reader.skip()
                })?;
                let near = nearest(wanted, keys.iter().map(String::as_str));
                let hint = near.map(|it| format!(" (it has `{it}`)")).unwrap_or_default();
                format!("{path} has no `{wanted}`{hint}")
            }
            (None, _) if self.steps.last() == Some(&PathStep::Key("after".into())) => {
                let reason = format!(
                    "`rows` finds nothing: {path} is null, as in a Debezium delete; write `unwrap = \
                     \"debezium\"` in place of `rows`, and replay this message"
                );
                return Err(located(Rejection::new(reason), reader, place));
            }
            (_, Kind::Null) => format!("{path} is null"),
            _ => format!("{path} has nothing at the next step"),
        };
        let reason = format!(
            "`rows` finds nothing: {problem}; correct `rows`, or accept such messages with \
             `missing_rows = \"skip\"`"
        );
        Err(located(Rejection::new(reason), reader, place))
    }

    /// Notes what the rows inside the next value inherit from it. The reader stays before it.
    fn inherit(&mut self, reader: &mut impl Reader, depth: usize) -> Read {
        let start = reader.place();
        match (&mut self.parents, &self.steps[depth]) {
            (Parents::Declared(routes), _) if !routes[depth].is_empty() => {
                routes[depth].locate(reader, self.xml, &mut self.inherited)?;
            }
            (Parents::All, step) if self.xml || matches!(step, PathStep::Key(_)) => {
                each_field(reader, |reader| {
                    let (key, kind) = reader.key()?;
                    // The text of an element around the rows would hold them all.
                    let is_outer =
                        !(self.leads_to_rows((key, kind), depth) || self.xml && key == TEXT);
                    let field = is_outer.then(|| self.outer(depth, key));
                    let place = reader.place();
                    reader.skip()?;
                    if let Some((path, name)) = field {
                        let size_bytes = path.len() + reader.place().at - place.at;
                        let source = Source::Field { path, name, kind };
                        self.inherited.push(Inherited { source, place, size_bytes, is_key: false });
                    }
                    Ok(())
                })?;
            }
            _ => {}
        }
        reader.seek(start);
        Ok(())
    }

    fn path_to(&self, root: &str, depth: usize) -> String {
        let mut path = String::with_capacity(32) + root;
        self.steps[..depth].iter().for_each(|step| step.push_to(&mut path));
        path
    }

    /// The path and the column name of a field of the object that is `depth` steps down.
    fn outer(&self, depth: usize, key: &str) -> (String, String) {
        let mut path = self.path_to(ROOT, depth);
        push_key(&mut path, key);
        (path, self.outer_name(depth, key))
    }

    /// The fields of the root keep their names, and deeper ones get their path as a prefix.
    fn outer_name(&self, depth: usize, key: &str) -> String {
        let mut name = String::new();
        for step in self.steps[..depth].iter().skip(self.xml.into()) {
            if let PathStep::Key(outer) = step {
                name.extend([outer, "_"]);
            }
        }
        name + key
    }

    /// The fields of the rows in a document of type `kind`, and then those that they inherit.
    pub(crate) fn row_of(&self, mut kind: &Type) -> Option<Vec<Shape>> {
        let mut outer = Vec::new();
        for (depth, step) in self.steps.iter().enumerate() {
            while let (PathStep::Key(_), Type::Array(item)) = (step, kind) {
                kind = item;
            }
            kind = match (step, kind) {
                (PathStep::Key(key), Type::Struct(fields)) => {
                    outer.extend(fields.iter().filter(|field| field.name != *key).map(|field| {
                        let (path, name) = self.outer(depth, &field.name);
                        Shape {
                            key: Some(path),
                            role: Role::Outer,
                            ..Shape::new(&name, &field.kind)
                        }
                    }));
                    &fields.iter().find(|field| field.name == *key)?.kind
                }
                (_, Type::Struct(_) | Type::Map(_)) if self.takes_object_whole(depth) => kind,
                (_, Type::Array(item) | Type::Map(item)) => item,
                _ => return None,
            };
        }
        if let (Type::Array(item), true) = (kind, self.spreads_arrays()) {
            kind = item;
        }
        let own = match kind {
            Type::Struct(fields) => fields.iter().map(Shape::of_field).collect(),
            // The values of these tell which columns they need.
            Type::Map(_) | Type::Json => Vec::new(),
            _ => vec![Shape::new(VALUE, kind)],
        };
        Some([own, outer].concat())
    }
}
