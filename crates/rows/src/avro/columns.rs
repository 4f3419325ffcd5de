//! Between Avro's types and the columns', in both directions.

use serde_json::{Value, json};

use super::plan::{Branch, Node, NodeId, TAG};
use crate::table::VALUE;
use crate::types::{Field, Type};

/// Named types that each hold several of the next would give a type of exponential size.
const MAX_TYPES: usize = 20_000;
const MAX_DEPTH: usize = 32;

/// What has no one column type is `json`: a mixed union, a record within itself, or an empty one.
pub fn type_of(nodes: &[Node], root: NodeId) -> Type {
    Typing { nodes, enclosing: Vec::new(), types_left: MAX_TYPES }.type_of(root)
}

struct Typing<'a> {
    nodes: &'a [Node],
    enclosing: Vec<NodeId>,
    types_left: usize,
}

impl Typing<'_> {
    fn type_of(&mut self, id: NodeId) -> Type {
        if self.types_left == 0 || self.enclosing.len() > MAX_DEPTH || self.enclosing.contains(&id)
        {
            return Type::Json;
        }
        self.types_left -= 1;
        self.enclosing.push(id);
        let nodes = self.nodes;
        let kind = match &nodes[id] {
            Node::Null => Type::Json,
            Node::Boolean => Type::Boolean,
            Node::Number(meaning) => meaning.column_type(),
            Node::Float => Type::Float,
            Node::Double => Type::Double,
            Node::String | Node::Enum(_) | Node::VariableDecimal => Type::String,
            Node::Text(meaning) => meaning.column_type(),
            Node::Bytes(_, meaning) => meaning.column_type(),
            Node::Array(item) => Type::Array(Box::new(self.type_of(*item))),
            Node::Map(value) => Type::Map(Box::new(self.type_of(*value))),
            Node::Union(branches) => self.union_type(branches),
            Node::Record(members) => {
                // A field that is always null settles nothing, so a later version may type it.
                let typed = members.iter().filter(|it| !matches!(nodes[it.node], Node::Null));
                let fields: Vec<Field> =
                    typed.map(|it| Field::new(it.name.clone(), self.type_of(it.node))).collect();
                if fields.is_empty() { Type::Json } else { Type::Struct(fields) }
            }
        };
        self.enclosing.pop();
        kind
    }

    fn branch_type(&mut self, branch: &Branch) -> Type {
        let (kind, tag) = (self.type_of(branch.node), Field::new(TAG, Type::String));
        match (kind, self.nodes[branch.node].taggable()) {
            (kind, _) if branch.tag.is_none() => kind,
            (Type::Struct(fields), Some(_)) => Type::Struct([vec![tag], fields].concat()),
            (kind, Some(_)) => kind,
            (kind, None) => Type::Struct(vec![tag, Field::new(VALUE, kind)]),
        }
    }

    fn union_type(&mut self, branches: &[Branch]) -> Type {
        let nodes = self.nodes;
        let present = branches.iter().filter(|it| !matches!(nodes[it.node], Node::Null));
        let kinds: Vec<Type> = present.map(|branch| self.branch_type(branch)).collect();
        match &kinds[..] {
            [first, rest @ ..] if rest.iter().all(|kind| kind == first) => first.clone(),
            [Type::Int, Type::BigInt] | [Type::BigInt, Type::Int] => Type::BigInt,
            [Type::Float, Type::Double] | [Type::Double, Type::Float] => Type::Double,
            _ => Type::Json,
        }
    }
}

/// The writer's schema that a consumer's own columns stand for.
pub fn schema_of(columns: &[Field]) -> Value {
    record_schema(columns, &mut 0)
}

fn record_schema(fields: &[Field], records: &mut usize) -> Value {
    *records += 1;
    let name = format!("Record{records}");
    let field = |field: &Field| {
        let schema = type_schema(&field.kind, records);
        let schema = if field.nullable { json!(["null", schema]) } else { schema };
        json!({"name": field.name, "type": schema})
    };
    json!({"type": "record", "name": name, "fields": fields.iter().map(field).collect::<Vec<_>>()})
}

fn type_schema(kind: &Type, records: &mut usize) -> Value {
    let logical = |base: &str, name: &str| json!({"type": base, "logicalType": name});
    match kind {
        Type::Boolean => json!("boolean"),
        Type::Int => json!("int"),
        Type::BigInt => json!("long"),
        Type::Float => json!("float"),
        Type::Double => json!("double"),
        Type::Decimal { precision, scale } => {
            json!({"type": "bytes", "logicalType": "decimal", "precision": precision, "scale": scale})
        }
        Type::String | Type::Json => json!("string"),
        Type::Binary => json!("bytes"),
        Type::Date => logical("int", "date"),
        Type::Timestamp => logical("long", "timestamp-micros"),
        Type::TimestampNtz => logical("long", "local-timestamp-micros"),
        Type::Array(item) => json!({"type": "array", "items": type_schema(item, records)}),
        Type::Map(value) => json!({"type": "map", "values": type_schema(value, records)}),
        Type::Struct(fields) => record_schema(fields, records),
    }
}
