//! Avro's JSON encoding, which Pub/Sub offers, and in which defaults are written.
//!
//! Fields may come in any order or be left to their defaults, so this reads from a parsed tree.

use forebay_core::Rejection;
use forebay_core::text::UTF8_MARK;
use serde_json::{Map, Value};

use super::binary::{within, write_text};
use super::plan::{Branch, Member, Node, NodeId, Plan};
use crate::logical::BytesMeaning;
use crate::output::Output;
use crate::reader::{Kind, Scalar};

/// The body as JSON, if it is an object with at least one field. A binary record would have to
/// be crafted to look like that.
pub fn recognise(body: &[u8]) -> Option<Value> {
    let text = body.strip_prefix(UTF8_MARK).unwrap_or(body).trim_ascii();
    if !matches!(text, [b'{', .., b'}']) {
        return None;
    }
    serde_json::from_slice(text).ok().filter(|it: &Map<_, _>| !it.is_empty()).map(Value::Object)
}

pub fn read(plan: &Plan, id: NodeId, value: &Value, out: &mut Output) -> Result<(), Rejection> {
    let mismatch = || {
        let mut shown = value.to_string();
        shown.truncate(shown.floor_char_boundary(60));
        Rejection::new(format!("`{shown}` is not of the type that the Avro schema has for it"))
    };
    match (&plan.nodes[id], value) {
        (Node::Null, Value::Null) => out.scalar(Scalar::Null),
        (Node::Boolean, Value::Bool(truth)) => out.scalar(Scalar::Bool(*truth)),
        (Node::Number(meaning), _) => meaning.write(value.as_i64().ok_or_else(mismatch)?, out),
        (Node::Double, _) => out.scalar(Scalar::Double(real(value).ok_or_else(mismatch)?)),
        (Node::Float, _) => {
            let fits = |real: &f64| !real.is_finite() || (*real as f32).is_finite();
            out.scalar(Scalar::Float(real(value).filter(fits).ok_or_else(mismatch)? as f32))
        }
        (Node::String, Value::String(text)) => out.scalar(Scalar::Text(text)),
        (Node::Text(meaning), Value::String(text)) => write_text(*meaning, text, out),
        (Node::VariableDecimal, _) => {
            let parts = value["scale"].as_i64().zip(value["value"].as_str().and_then(bytes_of));
            let (scale, unscaled) = parts.ok_or_else(mismatch)?;
            BytesMeaning::WideDecimal { scale }.write(&unscaled, out)
        }
        (Node::Enum(symbols), Value::String(symbol)) if symbols.contains(symbol) => {
            out.scalar(Scalar::Text(symbol))
        }
        (Node::Bytes(size, meaning), Value::String(text)) => {
            let bytes = bytes_of(text).filter(|bytes| size.is_none_or(|size| size == bytes.len()));
            meaning.write(&bytes.ok_or_else(mismatch)?, out)
        }
        (Node::Union(branches), _) => {
            let (branch, value) = branch_of(plan, branches, value).ok_or_else(mismatch)?;
            match (&branch.tag, plan.nodes[branch.node].taggable().zip(value.as_object())) {
                (None, _) => read(plan, branch.node, value, out),
                (Some(tag), Some((members, fields))) => {
                    out.tagged(tag, false, |out| read_fields(plan, members, fields, out))
                }
                (Some(tag), None) => {
                    out.tagged(tag, true, |out| read(plan, branch.node, value, out))
                }
            }
        }
        (Node::Array(item), Value::Array(values)) => out.nested(Kind::Array, |out| {
            values.iter().try_for_each(|value| read(plan, *item, value, out))
        }),
        (Node::Map(item), Value::Object(entries)) => out.nested(Kind::Object, |out| {
            entries.iter().try_for_each(|(key, value)| {
                out.key(key)?;
                read(plan, *item, value, out)
            })
        }),
        (Node::Record(members), Value::Object(fields)) => {
            out.nested(Kind::Object, |out| read_fields(plan, members, fields, out))
        }
        _ => Err(mismatch()),
    }
}

fn read_fields(
    plan: &Plan,
    members: &[Member],
    fields: &Map<String, Value>,
    out: &mut Output,
) -> Result<(), Rejection> {
    let mut used = 0;
    for member in members {
        let given = fields.get(&member.name).inspect(|_| used += 1);
        out.key(&member.name)?;
        match given.or(member.default.as_ref()) {
            Some(value) => read(plan, member.node, value, out),
            None => Err(Rejection::new("the field is missing, and has no default")),
        }
        .map_err(|rejection| within(member, rejection))?;
    }
    let is_unknown = |name: &&String| members.iter().all(|member| member.name != **name);
    if used < fields.len()
        && let Some(name) = fields.keys().find(is_unknown)
    {
        return Err(Rejection::new(format!("the field `{name}` is not in the Avro schema")));
    }
    Ok(())
}

/// A value is wrapped as `{"its type": value}`, unless it is null or a default.
fn branch_of<'a>(
    plan: &Plan,
    branches: &'a [Branch],
    value: &'a Value,
) -> Option<(&'a Branch, &'a Value)> {
    let wrapper = value.as_object().filter(|it| it.len() == 1).and_then(|it| it.iter().next());
    let wrapped = wrapper.and_then(|(name, inner)| {
        let by_last_part = || branches.iter().find(|it| it.name.rsplit('.').next() == Some(name));
        Some((branches.iter().find(|it| it.name == *name).or_else(by_last_part)?, inner))
    });
    let takes_it =
        |branch: &&Branch| matches!(plan.nodes[branch.node], Node::Null) == value.is_null();
    wrapped.or_else(|| Some((branches.iter().find(takes_it)?, value)))
}

fn bytes_of(text: &str) -> Option<Vec<u8>> {
    text.chars().map(|it| it.try_into().ok()).collect()
}

fn real(value: &Value) -> Option<f64> {
    match value.as_str() {
        Some("NaN") => Some(f64::NAN),
        Some("Infinity") => Some(f64::INFINITY),
        Some("-Infinity") => Some(f64::NEG_INFINITY),
        _ => value.as_f64(),
    }
}
