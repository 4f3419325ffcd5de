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
use crate::logical::{BytesMeaning, ConnectType, NumberMeaning, TextMeaning};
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
    /// A `string` that stands for something else.
    Text(TextMeaning),
    /// A record of an `int` for the scale, and `bytes`.
    VariableDecimal,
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

/// What a consumer asks of every writer's records.
#[derive(Default, Clone)]
pub struct Reading {
    /// The schema that they are brought to.
    pub reader: Option<Value>,
    /// Whether the names that Kafka Connect's converter gives to types count.
    pub is_debezium: bool,
}

impl Plan {
    /// `writer` ends with the schema itself, after any whose names it uses.
    pub fn new(writer: Vec<Value>, reading: &Reading) -> Result<Self, String> {
        let mut nodes = Vec::new();
        let root = compile(writer, reading.is_debezium, &mut nodes)?;
        let mut typed_root = root;
        if let Some(reader) = &reading.reader {
            typed_root = compile(vec![reader.clone()], reading.is_debezium, &mut nodes)?;
            resolve::apply(&mut nodes, root, typed_root);
        }
        let kind = Arc::new(columns::type_of(&nodes, typed_root));
        Ok(Self { nodes, root, kind })
    }
}

fn compile(
    schemas: Vec<Value>,
    is_debezium: bool,
    nodes: &mut Vec<Node>,
) -> Result<NodeId, String> {
    let spellings = if is_debezium { Value::Array(schemas.clone()) } else { Value::Null };
    let mut compiler = Compiler { nodes, named: HashMap::new() };
    let mut last = Err("there is no schema".to_owned());
    for (at, schema) in schema::parse_all(schemas)?.iter().enumerate() {
        last = Ok(compiler.add(schema, &spellings[at])?);
    }
    last
}

struct Compiler<'a> {
    nodes: &'a mut Vec<Node>,
    named: HashMap<Name, NodeId>,
}

impl Compiler<'_> {
    /// The library drops Kafka Connect's attributes, so they are taken from the JSON in `spelt`.
    fn add(&mut self, schema: &Schema, spelt: &Value) -> Result<NodeId, String> {
        if let Schema::Ref { name } = schema {
            return self.named.get(name).copied().ok_or_else(|| format!("`{name}` is not defined"));
        }
        // Its id is reserved first, since a record may refer to itself.
        let id = self.nodes.len();
        self.nodes.push(Node::Null);
        self.named.extend(schema.name().map(|name| (name.clone(), id)));
        let node = match schema {
            Schema::Array(array) => Node::Array(self.add(&array.items, &spelt["items"])?),
            Schema::Map(map) => Node::Map(self.add(&map.types, &spelt["values"])?),
            Schema::Union(union) => {
                let variants = union.variants().iter().enumerate();
                let branches = variants.map(|(at, variant)| self.branch(variant, &spelt[at]));
                let mut branches = branches.collect::<Result<Vec<_>, _>>()?;
                tag_lookalikes(&mut branches, union.variants(), self.nodes);
                Node::Union(branches)
            }
            Schema::Record(record) => {
                let members = record.fields.iter().enumerate().map(|(at, field)| {
                    Ok(Member {
                        name: field.name.clone(),
                        aliases: field.aliases.clone(),
                        node: self.add(&field.schema, &spelt["fields"][at]["type"])?,
                        default: field.custom_attributes.get(schema::DEFAULT_ATTRIBUTE).cloned(),
                        is_written: true,
                    })
                });
                Node::Record(members.collect::<Result<_, String>>()?)
            }
            _ => leaf(schema),
        };
        self.nodes[id] = self.connect_type(&node, spelt).unwrap_or(node);
        Ok(id)
    }

    /// What a node stands for, if it has a logical type's name and is written as that type is.
    fn connect_type(&self, node: &Node, spelt: &Value) -> Option<Node> {
        let name = spelt["connect.name"].as_str()?;
        match (ConnectType::named(name, &spelt["connect.parameters"], true)?, node) {
            (ConnectType::Number(meaning), Node::Number(_)) => Some(Node::Number(meaning)),
            (ConnectType::Bytes(meaning), Node::Bytes(size, _)) => {
                Some(Node::Bytes(*size, meaning))
            }
            (ConnectType::Text(meaning), Node::String) => Some(Node::Text(meaning)),
            (ConnectType::VariableDecimal, Node::Record(members)) => {
                let parts: Vec<_> = members.iter().map(|it| &self.nodes[it.node]).collect();
                let is_usual = matches!(parts[..], [Node::Number(_), Node::Bytes(None, _)]);
                is_usual.then_some(Node::VariableDecimal)
            }
            _ => None,
        }
    }

    fn branch(&mut self, schema: &Schema, spelt: &Value) -> Result<Branch, String> {
        let node = self.add(schema, spelt)?;
        let unnamed = match &self.nodes[node] {
            Node::Boolean => "boolean",
            Node::Number(meaning) if meaning.is_int() => "int",
            Node::Number(_) => "long",
            Node::Float => "float",
            Node::Double => "double",
            Node::String | Node::Text(_) => "string",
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
        Node::String | Node::Text(_) => Some(Look::Text),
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
