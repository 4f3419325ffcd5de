//! The shape of one row of a document.

use indexmap::IndexMap;

use super::{Form, Joiner, Role, Shape, Syntax};
use crate::limits::{MAX_COLUMNS, MAX_DEPTH, MAX_FIELDS};
use crate::reader::{KeyKind, Kind, Read, Reader, each_field, each_item};
use crate::table::{Inherited, Source, VALUE};
use crate::types::Type;

/// How many fields one row's shape may hold in memory. Objects past that count as `json`.
const MAX_NODES: usize = 25 * MAX_COLUMNS;

pub(crate) struct ShapeReader {
    syntax: Syntax,
    /// Joins the items of a list, and the repeats of an element.
    joiner: Joiner,
    nodes: usize,
}

impl ShapeReader {
    pub(crate) fn new(syntax: Syntax) -> Self {
        let joiner = Joiner {
            max_depth: MAX_DEPTH as usize,
            keeps_nulls: true,
            // Only the table knows which keys it keeps apart.
            minds_case: true,
            ..Joiner::forced(syntax == Syntax::Xml)
        };
        Self { syntax, joiner, nodes: 0 }
    }

    /// Passes a row, and gives its own fields and then those that it inherits.
    pub(crate) fn row(
        &mut self,
        reader: &mut impl Reader,
        outer: &[Inherited],
    ) -> Read<Vec<Shape>> {
        (self.nodes, self.joiner.room) = (0, MAX_NODES);
        let mut own = IndexMap::new();
        if reader.peek()? == Kind::Object {
            each_field(reader, |reader| self.field(reader, &mut own))?;
        } else {
            let shape = self.value(reader)?;
            self.add(&mut own, (VALUE.to_owned(), KeyKind::Plain), shape);
        }
        let (end, mut inherited) = (reader.place(), IndexMap::new());
        for Inherited { source, place, is_key, .. } in outer {
            let Source::Field { path, name, kind } = source else { continue };
            reader.seek(*place);
            let shape =
                if *is_key { Shape::one(Form::Scalar(Type::String)) } else { self.value(reader)? };
            if let Some(shape) = self.add(&mut inherited, (path.clone(), *kind), shape) {
                (shape.name, shape.key, shape.role) =
                    (name.clone(), Some(path.clone()), Role::Outer);
            }
        }
        reader.seek(end);
        Ok(own.into_values().chain(inherited.into_values()).collect())
    }

    fn field(&mut self, reader: &mut impl Reader, fields: &mut IndexMap<String, Shape>) -> Read {
        let key = reader.key().map(|(text, kind)| (text.to_owned(), kind))?;
        if fields.len() > 2 * MAX_COLUMNS && !fields.contains_key(&key.0) {
            return reader.skip();
        }
        let shape = self.value(reader)?;
        self.add(fields, key, shape);
        Ok(())
    }

    /// Of a key that JSON repeats, the last value counts. In XML the repeats make a list.
    fn add<'a>(
        &mut self,
        fields: &'a mut IndexMap<String, Shape>,
        (key, kind): (String, KeyKind),
        mut shape: Shape,
    ) -> Option<&'a mut Shape> {
        if kind == KeyKind::Foreign {
            return None;
        }
        let is_repeat = fields.contains_key(&key);
        if kind == KeyKind::List || (is_repeat && self.joiner.xml) {
            shape = Shape { form: Form::Array(Box::new(shape)), ..Shape::default() };
            shape.seen.values = u64::from(!is_repeat);
        }
        self.nodes += usize::from(!is_repeat);
        let field = fields
            .entry(key)
            .or_insert_with_key(|key| Shape { name: key.clone(), ..Shape::default() });
        if is_repeat && self.joiner.xml {
            self.joiner.join(field, shape, 0);
        } else {
            (field.form, field.seen) = (shape.form, shape.seen);
        }
        Some(field)
    }

    pub(crate) fn value(&mut self, reader: &mut impl Reader) -> Read<Shape> {
        let form = match reader.peek()? {
            Kind::Null | Kind::Scalar => return Ok(self.syntax.shape_of(reader.scalar()?)),
            Kind::Object if self.nodes > MAX_NODES => {
                reader.skip()?;
                Form::Scalar(Type::Json)
            }
            Kind::Object => self.object(reader)?,
            Kind::Array => {
                let mut items = Shape::default();
                each_item(reader, |reader, _| self.item(reader, &mut items))?;
                Form::Array(Box::new(items))
            }
        };
        Ok(Shape::one(form))
    }

    fn item(&mut self, reader: &mut impl Reader, items: &mut Shape) -> Read {
        let nodes = self.nodes;
        let item = self.value(reader)?;
        self.joiner.join(items, item, 0);
        self.nodes = nodes;
        Ok(())
    }

    fn object(&mut self, reader: &mut impl Reader) -> Read<Form> {
        let (mut fields, mut more) = (IndexMap::new(), reader.open()?);
        while more && (fields.len() <= MAX_FIELDS || self.joiner.xml) {
            let (nodes, count) = (self.nodes, fields.len());
            self.field(reader, &mut fields)?;
            if fields.len() == count {
                self.nodes = nodes;
            }
            more = reader.more_fields()?;
        }
        if !more {
            return Ok(Form::Struct(fields.into_values().collect()));
        }
        // It can only be a map, so its keys need not be kept.
        let mut values = Shape::default();
        fields.into_values().for_each(|field| self.joiner.join(&mut values, field, 0));
        while more {
            reader.key()?;
            self.item(reader, &mut values)?;
            more = reader.more_fields()?;
        }
        Ok(Form::Map(Box::new(values)))
    }
}
