//! Avro's binary encoding, read straight onto the tape.
//!
//! This reader is ours because `arrow-avro` fails a whole batch for one bad message, and
//! `apache-avro` builds a tree of values for each.

use forebay_core::Rejection;

use super::cursor::{Cursor, Malformed};
use super::json;
use super::plan::{Branch, Member, Node, NodeId, Plan};
use crate::logical::{BytesMeaning, TextMeaning};
use crate::output::Output;
use crate::reader::{Kind, Scalar};

pub fn read_record(plan: &Plan, cursor: &mut Cursor, out: &mut Output) -> Result<(), Rejection> {
    out.begin_record();
    read(plan, plan.root, cursor, out)
}

/// The tape bounds the depth, as a union cannot directly hold another.
fn read(plan: &Plan, id: NodeId, cursor: &mut Cursor, out: &mut Output) -> Result<(), Rejection> {
    match &plan.nodes[id] {
        Node::Null => out.scalar(Scalar::Null),
        Node::Boolean => match cursor.array()? {
            [byte @ (0 | 1)] => out.scalar(Scalar::Bool(byte == 1)),
            _ => Err(Malformed(&"a boolean is neither 0 nor 1").into()),
        },
        Node::Number(meaning) => meaning.write(cursor.long()?, out),
        Node::Float => out.scalar(Scalar::Float(f32::from_le_bytes(cursor.array()?))),
        Node::Double => out.scalar(Scalar::Double(f64::from_le_bytes(cursor.array()?))),
        Node::String => out.scalar(Scalar::Text(cursor.string()?)),
        Node::Text(meaning) => write_text(*meaning, cursor.string()?, out),
        Node::VariableDecimal => {
            BytesMeaning::WideDecimal { scale: cursor.long()? }.write(cursor.bytes()?, out)
        }
        Node::Bytes(None, meaning) => meaning.write(cursor.bytes()?, out),
        Node::Bytes(Some(size), meaning) => meaning.write(cursor.take(*size)?, out),
        Node::Enum(symbols) => out.scalar(Scalar::Text(cursor.choice(symbols)?)),
        Node::Union(branches) => match cursor.choice(branches)? {
            Branch { node, tag: None, .. } => read(plan, *node, cursor, out),
            Branch { node, tag: Some(tag), .. } => match plan.nodes[*node].taggable() {
                Some(members) => {
                    out.tagged(tag, false, |out| read_fields(plan, members, cursor, out))
                }
                None => out.tagged(tag, true, |out| read(plan, *node, cursor, out)),
            },
        },
        Node::Array(item) => {
            out.nested(Kind::Array, |out| cursor.items(|cursor| read(plan, *item, cursor, out)))
        }
        Node::Map(value) => out.nested(Kind::Object, |out| {
            cursor.items(|cursor| {
                out.key(cursor.string()?)?;
                read(plan, *value, cursor, out)
            })
        }),
        Node::Record(members) => {
            out.nested(Kind::Object, |out| read_fields(plan, members, cursor, out))
        }
    }
}

/// Text that is not of its type is passed on as it is.
pub fn write_text(meaning: TextMeaning, text: &str, out: &mut Output) -> Result<(), Rejection> {
    if meaning.write(text, out)? { Ok(()) } else { out.scalar(Scalar::Text(text)) }
}

#[inline]
fn read_fields(
    plan: &Plan,
    members: &[Member],
    cursor: &mut Cursor,
    out: &mut Output,
) -> Result<(), Rejection> {
    members.iter().try_for_each(|member| {
        out.key(&member.name)?;
        match &member.default {
            Some(default) if !member.is_written => json::read(plan, member.node, default, out),
            _ => read(plan, member.node, cursor, out),
        }
        .map_err(|rejection| within(member, rejection))
    })
}

/// Names the field; called from the innermost record outwards.
#[cold]
pub fn within(member: &Member, rejection: Rejection) -> Rejection {
    const MAX_PATH_BYTES: usize = 256;
    let mut path = member.name.clone();
    path.extend(rejection.column.iter().flat_map(|inner| [".", inner]));
    path.truncate(path.floor_char_boundary(MAX_PATH_BYTES));
    rejection.in_column(path)
}

/// Finds the end of a value without looking at its content.
pub struct Skipper<'a> {
    pub plan: &'a Plan,
    /// Values take no bytes if they are null, so the input does not bound the work.
    pub values_left: usize,
}

impl Skipper<'_> {
    /// Twice the tape's limit, as unions count here.
    const MAX_DEPTH: usize = 256;

    pub fn skip(&mut self, id: NodeId, depth: usize, cursor: &mut Cursor) -> Result<(), Malformed> {
        if self.values_left == 0 || depth > Self::MAX_DEPTH {
            return Err(Malformed(&"a record is nested too deeply, or has too many values"));
        }
        self.values_left -= 1;
        let (plan, depth) = (self.plan, depth + 1);
        match &plan.nodes[id] {
            Node::Null => Ok(()),
            Node::Boolean => cursor.take(1).map(drop),
            Node::Number(_) | Node::Enum(_) => cursor.long().map(drop),
            Node::Float => cursor.take(4).map(drop),
            Node::Double => cursor.take(8).map(drop),
            Node::String | Node::Text(_) | Node::Bytes(None, _) => cursor.bytes().map(drop),
            Node::VariableDecimal => cursor.long().and_then(|_| cursor.bytes()).map(drop),
            Node::Bytes(Some(size), _) => cursor.take(*size).map(drop),
            Node::Union(branches) => self.skip(cursor.choice(branches)?.node, depth, cursor),
            Node::Array(item) => cursor.items(|cursor| self.skip(*item, depth, cursor)),
            Node::Map(value) => cursor.items(|cursor| {
                cursor.bytes()?;
                self.skip(*value, depth, cursor)
            }),
            Node::Record(members) => {
                members.iter().try_for_each(|member| self.skip(member.node, depth, cursor))
            }
        }
    }
}
