//! A writer's schema, compiled for reading: a flat list of nodes in which names are resolved.
//!
//! Every id in a plan is a valid index. A plan may be cyclic, and may describe far more than its
//! own size, so whatever walks one is bounded by its input or by a budget.

use std::collections::HashMap;
use std::sync::Arc;

use apache_avro::Schema;
use apache_avro::schema::{InnerDecimalSchema, Name, UuidSchema};
use serde_json::Value;

use super::{columns, resolve, schema};
use crate::logical::{BytesMeaning, NumberMeaning};
use crate::types::Type;

pub type NodeId = usize;

pub enum Node {
    Null,
    Boolean,
    /// An `int` or a `long`, which are written alike.
    Number(NumberMeaning),
    Float,
    Double,
    String,
    /// `bytes`, or with a size, `fixed`.
    Bytes(Option<usize>, BytesMeaning),
    Enum(Vec<String>),
    Array(NodeId),
    Map(NodeId),
    Union(Vec<Branch>),
    Record(Vec<Member>),
}

#[derive(Clone)]
pub struct Branch {
    /// What the JSON encoding calls it.
    pub name: String,
    pub node: NodeId,
    /// Its name as a value, where another branch's values could pass for its own.
    pub tag: Option<String>,
}

/// The field that holds a branch's tag.
pub const TAG: &str = "_type";

#[derive(Clone)]
pub struct Member {
    pub name: String,
    pub aliases: Vec<String>,
    pub node: NodeId,
    pub default: Option<Value>,
    /// False for a field that only the reader's schema has.
    pub is_written: bool,
}

pub struct Plan {
    pub nodes: Vec<Node>,
    pub root: NodeId,
    /// The columns' types.
    pub kind: Arc<Type>,
}

impl Plan {
    /// `writer` ends with the schema itself, after any whose names it uses.
    pub fn new(writer: Vec<Value>, reader: Option<&Value>) -> Result<Self, String> {
        let mut nodes = Vec::new();
        let root = compile(writer, &mut nodes)?;
        let mut typed_root = root;
        if let Some(reader) = reader {
            typed_root = compile(vec![reader.clone()], &mut nodes)?;
            resolve::apply(&mut nodes, root, typed_root);
        }
        let kind = Arc::new(columns::type_of(&nodes, typed_root));
        Ok(Self { nodes, root, kind })
    }
}

fn compile(schemas: Vec<Value>, nodes: &mut Vec<Node>) -> Result<NodeId, String> {
    let mut compiler = Compiler { nodes, named: HashMap::new() };
    let mut last = Err("there is no schema".to_owned());
    for schema in schema::parse_all(schemas)? {
        last = Ok(compiler.add(&schema)?);
    }
    last
}

struct Compiler<'a> {
    nodes: &'a mut Vec<Node>,
    named: HashMap<Name, NodeId>,
}

impl Compiler<'_> {
    fn add(&mut self, schema: &Schema) -> Result<NodeId, String> {
        if let Schema::Ref { name } = schema {
            return self.named.get(name).copied().ok_or_else(|| format!("`{name}` is not defined"));
        }
        // Its id is reserved first, since a record may refer to itself.
        let id = self.nodes.len();
        self.nodes.push(Node::Null);
        self.named.extend(schema.name().map(|name| (name.clone(), id)));
        self.nodes[id] = match schema {
            Schema::Array(array) => Node::Array(self.add(&array.items)?),
            Schema::Map(map) => Node::Map(self.add(&map.types)?),
            Schema::Union(union) => {
                let branches = union.variants().iter().map(|variant| self.branch(variant));
                let mut branches = branches.collect::<Result<Vec<_>, _>>()?;
                tag_lookalikes(&mut branches, union.variants(), self.nodes);
                Node::Union(branches)
            }
            Schema::Record(record) => {
                let members = record.fields.iter().map(|field| {
                    Ok(Member {
                        name: field.name.clone(),
                        aliases: field.aliases.clone(),
                        node: self.add(&field.schema)?,
                        default: field.custom_attributes.get(schema::DEFAULT_ATTRIBUTE).cloned(),
                        is_written: true,
                    })
                });
                Node::Record(members.collect::<Result<_, String>>()?)
            }
            _ => leaf(schema),
        };
        Ok(id)
    }

    fn branch(&mut self, schema: &Schema) -> Result<Branch, String> {
        let node = self.add(schema)?;
        let unnamed = match &self.nodes[node] {
            Node::Boolean => "boolean",
            Node::Number(meaning) if meaning.is_int() => "int",
            Node::Number(_) => "long",
            Node::Float => "float",
            Node::Double => "double",
            Node::String => "string",
            Node::Bytes(..) => "bytes",
            Node::Array(_) => "array",
            Node::Map(_) => "map",
            _ => "null",
        };
        let name = schema.name().map_or(unnamed.into(), |name| name.fullname(None));
        Ok(Branch { name, node, tag: None })
    }
}

/// Tags records where a union has several, or a map too, and likewise enums and bytes.
fn tag_lookalikes(branches: &mut [Branch], schemas: &[Schema], nodes: &[Node]) {
    let short = |name: &str| name.rsplit('.').next().unwrap_or(name).to_owned();
    // A record within itself has no node yet.
    let look = |(branch, schema): (&Branch, &Schema)| match &nodes[branch.node] {
        Node::Null if !matches!(schema, Schema::Null) => Some(Look::Object),
        Node::Record(_) | Node::Map(_) => Some(Look::Object),
        Node::Enum(_) => Some(Look::Symbol),
        Node::Bytes(_, BytesMeaning::Plain) => Some(Look::Bytes),
        Node::String => Some(Look::Text),
        _ => None,
    };
    let looks: Vec<_> = branches.iter().zip(schemas).map(look).collect();
    let count = |look| looks.iter().filter(|it| **it == Some(look)).count();
    let [objects, symbols, bytes, texts] =
        [Look::Object, Look::Symbol, Look::Bytes, Look::Text].map(count);
    let mut short_names: HashMap<String, usize> = HashMap::new();
    branches.iter().for_each(|it| *short_names.entry(short(&it.name)).or_default() += 1);
    for (branch, look) in branches.iter_mut().zip(looks) {
        let is_tagged = match look {
            Some(Look::Object) => objects > 1,
            Some(_) => symbols > 1 || (bytes > 0 && symbols + bytes + texts > 1),
            None => false,
        };
        let name = Some(short(&branch.name)).filter(|it| short_names[it] == 1);
        branch.tag = is_tagged.then(|| name.unwrap_or_else(|| branch.name.clone()));
    }
}

/// What a branch's values look like in a row.
#[derive(Clone, Copy, PartialEq)]
enum Look {
    Object,
    Symbol,
    Bytes,
    Text,
}

impl Node {
    /// The fields of a record that can have a tag beside them. Any other tagged value is wrapped.
    pub fn taggable(&self) -> Option<&[Member]> {
        let Self::Record(members) = self else { return None };
        members.iter().all(|it| !it.name.eq_ignore_ascii_case(TAG)).then_some(members)
    }
}

fn leaf(schema: &Schema) -> Node {
    use NumberMeaning::{Date, Int, Long, Time, Timestamp};
    const MILLIS: u32 = 3;
    const MICROS: u32 = 6;
    const NANOS: u32 = 9;
    let timestamp = |digits, is_local| Node::Number(Timestamp { digits, is_local });
    match schema {
        Schema::Boolean => Node::Boolean,
        Schema::Int => Node::Number(Int),
        Schema::Long => Node::Number(Long),
        Schema::Date => Node::Number(Date),
        Schema::TimeMillis => Node::Number(Time { digits: MILLIS }),
        Schema::TimeMicros => Node::Number(Time { digits: MICROS }),
        Schema::TimestampMillis => timestamp(MILLIS, false),
        Schema::TimestampMicros => timestamp(MICROS, false),
        Schema::TimestampNanos => timestamp(NANOS, false),
        Schema::LocalTimestampMillis => timestamp(MILLIS, true),
        Schema::LocalTimestampMicros => timestamp(MICROS, true),
        Schema::LocalTimestampNanos => timestamp(NANOS, true),
        Schema::Float => Node::Float,
        Schema::Double => Node::Double,
        Schema::String | Schema::Uuid(UuidSchema::String) => Node::String,
        Schema::Bytes => Node::Bytes(None, BytesMeaning::Plain),
        Schema::Fixed(fixed) => Node::Bytes(Some(fixed.size), BytesMeaning::Plain),
        Schema::Uuid(UuidSchema::Bytes) => Node::Bytes(None, BytesMeaning::Uuid),
        Schema::Uuid(UuidSchema::Fixed(fixed)) => Node::Bytes(Some(fixed.size), BytesMeaning::Uuid),
        Schema::Duration(fixed) => Node::Bytes(Some(fixed.size), BytesMeaning::Duration),
        Schema::BigDecimal => Node::Bytes(None, BytesMeaning::BigDecimal),
        Schema::Decimal(decimal) => {
            let size = match &decimal.inner {
                InnerDecimalSchema::Bytes => None,
                InnerDecimalSchema::Fixed(fixed) => Some(fixed.size),
            };
            Node::Bytes(size, BytesMeaning::decimal(decimal.precision.get(), decimal.scale))
        }
        Schema::Enum(listed) => Node::Enum(listed.symbols.clone()),
        _ => Node::Null,
    }
}
