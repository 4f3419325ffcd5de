//! A message type, compiled for reading, and the columns that it gives.

use std::collections::HashMap;
use std::sync::Arc;

use prost_reflect::{Cardinality, FieldDescriptor, Kind, MessageDescriptor, Value};

use super::known::WellKnown;
use crate::limits::{MAX_COLUMNS, MAX_TYPE_DEPTH};
use crate::types::{Field, Type};

pub(crate) struct Plan {
    pub(super) descriptor: MessageDescriptor,
    /// The message itself comes first.
    pub(super) nodes: Vec<Node>,
    pub(super) kind: Arc<Type>,
}

pub(super) struct Node {
    pub(super) members: Vec<Member>,
    /// The members' numbers in order, each with its member's place.
    numbers: Vec<(u32, usize)>,
    pub(super) well_known: Option<WellKnown>,
    pub(super) has_oneofs: bool,
}

pub(super) struct Member {
    pub(super) name: String,
    pub(super) kind: Kind,
    /// The node of a message or a map's entry.
    pub(super) node: usize,
    pub(super) form: Form,
    /// Set only for a `oneof` of several fields.
    pub(super) oneof: Option<usize>,
}

pub(super) enum Form {
    /// Null when it is absent.
    Optional,
    Defaulted(Value),
    Required,
    List,
    Map,
}

impl Plan {
    pub(super) fn new(descriptor: MessageDescriptor) -> Self {
        let mut messages = vec![descriptor.clone()];
        let mut places = HashMap::from([(descriptor.full_name().to_owned(), 0)]);
        let mut nodes = Vec::new();
        while let Some(message) = messages.get(nodes.len()).cloned() {
            nodes.push(Node::new(&message, |inner| {
                *places.entry(inner.full_name().to_owned()).or_insert_with(|| {
                    messages.push(inner.clone());
                    messages.len() - 1
                })
            }));
        }
        let kind = Typing { nodes: &nodes, open: Vec::new(), room: MAX_COLUMNS }.message(0, 0);
        Self { descriptor, nodes, kind: Arc::new(kind) }
    }
}

impl Node {
    fn new(
        message: &MessageDescriptor,
        mut node_of: impl FnMut(&MessageDescriptor) -> usize,
    ) -> Self {
        let declared = message.descriptor_proto().field.iter();
        let fields: Vec<_> =
            declared.filter_map(|it| message.get_field_by_name(it.name())).collect();
        let member = |field: &FieldDescriptor| {
            let is_choice = field.containing_oneof().is_some_and(|it| it.fields().len() > 1);
            Member {
                name: field.name().to_owned(),
                node: field.kind().as_message().map_or(0, &mut node_of),
                kind: field.kind(),
                form: form_of(field),
                oneof: is_choice.then(|| field.field_descriptor_proto().oneof_index() as usize),
            }
        };
        let members: Vec<_> = fields.iter().map(member).collect();
        let mut numbers: Vec<_> = fields.iter().map(FieldDescriptor::number).zip(0..).collect();
        numbers.sort_unstable();
        let has_oneofs = members.iter().any(|it| it.oneof.is_some());
        Self { members, numbers, well_known: WellKnown::of(message), has_oneofs }
    }

    /// The place of the member with this number.
    #[inline]
    pub(super) fn find(&self, number: u32) -> Option<usize> {
        match self.numbers.get(number as usize - 1) {
            Some(it) if it.0 == number => Some(it.1),
            _ => Some(self.numbers[self.numbers.binary_search_by_key(&number, |it| it.0).ok()?].1),
        }
    }
}

fn form_of(field: &FieldDescriptor) -> Form {
    let has_default = field.field_descriptor_proto().default_value.is_some()
        && field.containing_oneof().is_none();
    let is_of_entry = field.parent_message().is_map_entry() && field.kind().as_message().is_none();
    match field.cardinality() {
        _ if field.is_map() => Form::Map,
        Cardinality::Repeated => Form::List,
        Cardinality::Required => Form::Required,
        _ if field.supports_presence() && !has_default && !is_of_entry => Form::Optional,
        _ => Form::Defaulted(field.default_value()),
    }
}

/// A message within itself is `json`, and so is one past the limits on depth and columns.
struct Typing<'a> {
    nodes: &'a [Node],
    open: Vec<usize>,
    room: usize,
}

impl Typing<'_> {
    fn message(&mut self, place: usize, depth: usize) -> Type {
        let Node { members, well_known, .. } = &self.nodes[place];
        match well_known {
            Some(WellKnown::Wrapper) => return self.value(&members[0], depth),
            Some(known) => return known.column_type(),
            None => {}
        }
        let fits = depth < MAX_TYPE_DEPTH - 1 && (members.len() <= self.room || depth == 0);
        if members.is_empty() || self.open.contains(&place) || !fits {
            return Type::Json;
        }
        self.room = self.room.saturating_sub(members.len());
        self.open.push(place);
        let fields =
            members.iter().map(|it| Field::new(&it.name, self.member(it, depth + 1))).collect();
        self.open.pop();
        Type::Struct(fields)
    }

    fn member(&mut self, member: &Member, depth: usize) -> Type {
        match (&member.form, &self.nodes[member.node].members[..]) {
            (Form::List, _) => Type::Array(Box::new(self.value(member, depth + 1))),
            (Form::Map, [_, value]) => Type::Map(Box::new(self.value(value, depth + 1))),
            _ => self.value(member, depth),
        }
    }

    fn value(&mut self, member: &Member, depth: usize) -> Type {
        match member.kind {
            Kind::Double => Type::Double,
            Kind::Float => Type::Float,
            Kind::Int32 | Kind::Sint32 | Kind::Sfixed32 => Type::Int,
            Kind::Int64 | Kind::Sint64 | Kind::Sfixed64 | Kind::Uint32 | Kind::Fixed32 => {
                Type::BigInt
            }
            Kind::Uint64 | Kind::Fixed64 => Type::Decimal { precision: 20, scale: 0 },
            Kind::Bool => Type::Boolean,
            Kind::String | Kind::Enum(_) => Type::String,
            Kind::Bytes => Type::Binary,
            Kind::Message(_) => self.message(member.node, depth),
        }
    }
}
