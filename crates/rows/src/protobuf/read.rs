//! Puts a message on the tape, with every field of its type in order.
//!
//! On the wire, fields come in any order and may repeat. So each message's fields are first listed
//! and sorted. `prost-reflect`'s own reader is not used, since it has no bound on its memory.

use std::fmt::Write;
use std::ops::Range;

use forebay_core::Rejection;
use prost_reflect::{Kind as Proto, Value};

use super::known::WellKnown;
use super::plan::{Form, Member, Node, Plan};
use super::wire::{self, Raw};
use crate::output::Output;
use crate::reader::{Kind, Scalar};
use crate::write_bare;

type Outcome<T = ()> = Result<T, Rejection>;

/// Stands for the place of a field that the schema lacks.
const UNKNOWN: u32 = u32::MAX;

#[derive(Clone, Copy)]
struct Entry<'a> {
    member: u32,
    number: u32,
    raw: Raw<'a>,
}

struct Walker<'a, 'b, 'c> {
    nodes: &'a [Node],
    /// The fields of the messages that are open, the innermost last.
    entries: Vec<Entry<'a>>,
    out: &'b mut Output<'c>,
    /// The members on the way to a fault, the innermost first.
    trail: Vec<&'a str>,
}

pub(super) fn read(plan: &Plan, datum: &[u8], out: &mut Output) -> Outcome {
    let mut entries = Vec::with_capacity(64);
    entries.push(Entry { member: 0, number: 0, raw: Raw::Bytes(datum) });
    let mut walker = Walker { nodes: &plan.nodes, entries, out, trail: Vec::new() };
    walker.message(0, 0..1).map_err(|rejection| {
        let trail: Vec<_> = walker.trail.iter().rev().take(8).copied().collect();
        match trail.is_empty() {
            true => rejection,
            false => Rejection::new(format!("in `{}`, {rejection}", trail.join("."))),
        }
    })
}

impl<'a> Walker<'a, '_, '_> {
    /// Lists the fields of the entries at `parts`, which merge into one message.
    #[inline]
    fn list(&mut self, node: &Node, parts: Range<usize>) -> Outcome<Range<usize>> {
        let first = self.entries.len();
        for part in parts {
            let (Raw::Bytes(mut rest) | Raw::Group(mut rest)) = self.entries[part].raw else {
                return Err(other_type(self.entries[part].raw));
            };
            while !rest.is_empty() {
                let (number, raw) = wire::field(&mut rest)?;
                self.out.count(size_of::<Entry>())?;
                let member = node.find(number).map_or(UNKNOWN, |it| it as u32);
                self.entries.push(Entry { member, number, raw });
            }
        }
        if node.has_oneofs {
            self.keep_last_choices(node, first);
        }
        let order = |it: &Entry| (it.member, it.number);
        if !self.entries[first..].is_sorted_by_key(order) {
            self.entries[first..].sort_by_key(order);
        }
        Ok(first..self.entries.len())
    }

    /// Each field of a `oneof` clears what came before it of the others.
    fn keep_last_choices(&mut self, node: &Node, first: usize) {
        let (mut choices, mut kept) = (Vec::<(usize, Option<u32>)>::new(), self.entries.len());
        for index in (first..self.entries.len()).rev() {
            let entry = self.entries[index];
            if let Some(oneof) = node.members.get(entry.member as usize).and_then(|it| it.oneof) {
                match choices.iter_mut().find(|it| it.0 == oneof) {
                    None => choices.push((oneof, Some(entry.member))),
                    Some((_, choice)) if *choice == Some(entry.member) => {}
                    Some((_, choice)) => {
                        *choice = None;
                        continue;
                    }
                }
            }
            kept -= 1;
            self.entries[kept] = entry;
        }
        self.entries.drain(first..kept);
    }

    /// Takes the entries of this member from the front of `rest`.
    #[inline]
    fn take(&self, rest: &mut Range<usize>, member: usize) -> Range<usize> {
        let start = rest.start;
        while rest.start < rest.end && self.entries[rest.start].member as usize == member {
            rest.start += 1;
        }
        start..rest.start
    }

    fn message(&mut self, place: usize, parts: Range<usize>) -> Outcome {
        let (node, is_root) = (&self.nodes[place], self.entries.len() == 1);
        let listed = self.list(node, parts)?;
        let mut rest = listed.clone();
        if let Some(known) = node.well_known {
            self.well_known(known, node, rest)?;
            self.entries.truncate(listed.start);
            return Ok(());
        }
        if is_root && self.entries.get(rest.start).is_some_and(|it| it.member == UNKNOWN) {
            return Err(Rejection::new("none of its fields is in the schema"));
        }
        self.out.begin(Kind::Object)?;
        for (index, member) in node.members.iter().enumerate() {
            let own = self.take(&mut rest, index);
            if is_root || !own.is_empty() || !matches!(member.form, Form::Optional) {
                self.out.key(&member.name)?;
                self.member(member, own).inspect_err(|_| self.trail.push(&member.name))?;
            }
        }
        if !rest.is_empty() {
            self.unknown(rest)?;
        }
        self.out.end();
        self.entries.truncate(listed.start);
        Ok(())
    }

    #[inline]
    fn member(&mut self, member: &'a Member, own: Range<usize>) -> Outcome {
        match &member.form {
            Form::List => self.items(member, own),
            Form::Map => self.map(member, own),
            _ if !own.is_empty() => self.value(member, own),
            Form::Optional => self.out.scalar(Scalar::Null),
            Form::Required => Err(Rejection::new("a required field is missing")),
            Form::Defaulted(Value::EnumNumber(number)) => {
                self.scalar(member, Raw::Varint(i64::from(*number) as u64))
            }
            Form::Defaulted(value) => self.out.scalar(of_default(value)),
        }
    }

    /// Of a field that comes again the last value counts, or the messages merge.
    #[inline]
    fn value(&mut self, member: &'a Member, own: Range<usize>) -> Outcome {
        match member.kind {
            Proto::Message(_) => self.message(member.node, own),
            _ => self.scalar(member, self.entries[own.end - 1].raw),
        }
    }

    #[inline]
    fn scalar(&mut self, member: &Member, raw: Raw<'_>) -> Outcome {
        let (Proto::Enum(names), Raw::Varint(number)) = (&member.kind, raw) else {
            return self.out.scalar(scalar_of(&member.kind, raw)?);
        };
        match names.get_value(number as i32) {
            Some(value) => self.out.scalar(Scalar::Text(value.name())),
            None => self.out.text(|text| write!(text, "{}", number as i32)),
        }
    }

    fn items(&mut self, member: &'a Member, own: Range<usize>) -> Outcome {
        self.out.begin(Kind::Array)?;
        for index in own {
            match (self.entries[index].raw, wire::packed_type(&member.kind)) {
                (Raw::Bytes(mut rest), Some(wire_type)) => {
                    while !rest.is_empty() {
                        self.scalar(member, wire::value(&mut rest, wire_type)?)?;
                    }
                }
                _ => self.value(member, index..index + 1)?,
            }
        }
        self.out.end();
        Ok(())
    }

    fn map(&mut self, member: &'a Member, own: Range<usize>) -> Outcome {
        let (node, mut text) = (&self.nodes[member.node], Vec::new());
        let [key, value] = &node.members[..] else {
            return Err(Rejection::new("the schema's map has no key and value"));
        };
        self.out.begin(Kind::Object)?;
        for index in own {
            let mut rest = self.list(node, index..index + 1)?;
            let (keys, values) = (self.take(&mut rest, 0), self.take(&mut rest, 1));
            let scalar = match (keys.clone().last(), &key.form) {
                (Some(last), _) => scalar_of(&key.kind, self.entries[last].raw)?,
                (None, Form::Defaulted(value)) => of_default(value),
                (None, _) => Scalar::Null,
            };
            text.clear();
            write_bare(scalar, &mut text);
            self.out.key(&String::from_utf8_lossy(&text))?;
            match value.kind {
                Proto::Message(_) => self.message(value.node, values)?,
                _ => self.member(value, values)?,
            }
            self.entries.truncate(keys.start);
        }
        self.out.end();
        Ok(())
    }

    /// Each gets a key such as `#7`, which can have no column.
    #[cold]
    fn unknown(&mut self, entries: Range<usize>) -> Outcome {
        for field in self.entries[entries].chunk_by(|a, b| a.number == b.number) {
            self.out.foreign_key(&format!("#{}", field[0].number))?;
            if field.len() > 1 {
                self.out.begin(Kind::Array)?;
            }
            for entry in field {
                self.out.scalar(match entry.raw {
                    Raw::Varint(number) | Raw::Fixed64(number) => Scalar::Long(number as i64),
                    Raw::Fixed32(number) => Scalar::Long(number.into()),
                    Raw::Bytes(bytes) | Raw::Group(bytes) => Scalar::Bytes(bytes),
                })?;
            }
            if field.len() > 1 {
                self.out.end();
            }
        }
        Ok(())
    }

    fn well_known(&mut self, known: WellKnown, node: &'a Node, mut rest: Range<usize>) -> Outcome {
        match known {
            WellKnown::Wrapper | WellKnown::Collection => {
                let own = self.take(&mut rest, 0);
                self.member(&node.members[0], own)
            }
            WellKnown::Value => {
                let first = self.entries[rest.clone()].first().map(|it| it.member as usize);
                // The first member stands for null.
                let Some(index) = first.filter(|it| (1..node.members.len()).contains(it)) else {
                    return self.out.scalar(Scalar::Null);
                };
                let own = self.take(&mut rest, index);
                self.value(&node.members[index], own)
            }
            _ => {
                let mut fields = Vec::with_capacity(rest.len());
                for entry in self.entries[rest].iter().filter(|it| it.member != UNKNOWN) {
                    fields.push((
                        entry.number,
                        scalar_of(&node.members[entry.member as usize].kind, entry.raw)?,
                    ));
                }
                known.write(&fields, self.out)
            }
        }
    }
}

#[inline]
fn scalar_of<'a>(kind: &Proto, raw: Raw<'a>) -> Outcome<Scalar<'a>> {
    let unzigzag = |it: u64| (it >> 1) as i64 ^ -((it & 1) as i64);
    Ok(match (kind, raw) {
        (Proto::String, Raw::Bytes(bytes)) => Scalar::Text(
            simdutf8::basic::from_utf8(bytes)
                .map_err(|_| Rejection::new("a string is not UTF-8"))?,
        ),
        (Proto::Int64, Raw::Varint(it)) | (Proto::Sfixed64, Raw::Fixed64(it)) => {
            Scalar::Long(it as i64)
        }
        (Proto::Double, Raw::Fixed64(it)) => Scalar::Double(f64::from_bits(it)),
        (Proto::Float, Raw::Fixed32(it)) => Scalar::Float(f32::from_bits(it)),
        (Proto::Bool, Raw::Varint(it)) => Scalar::Bool(it != 0),
        (Proto::Bytes, Raw::Bytes(bytes)) => Scalar::Bytes(bytes),
        // Libraries cut a number to 32 bits. It is kept whole here, so that its column widens.
        (Proto::Int32, Raw::Varint(it)) => narrow(it as i64),
        (Proto::Sint32, Raw::Varint(it)) => narrow(unzigzag(it)),
        (Proto::Sint64, Raw::Varint(it)) => Scalar::Long(unzigzag(it)),
        (Proto::Sfixed32, Raw::Fixed32(it)) => Scalar::Int(it as i32),
        (Proto::Fixed32, Raw::Fixed32(it)) => Scalar::Long(it.into()),
        (Proto::Uint32, Raw::Varint(it)) => i64::try_from(it).map_or(unsigned(it), Scalar::Long),
        (Proto::Uint64, Raw::Varint(it)) | (Proto::Fixed64, Raw::Fixed64(it)) => unsigned(it),
        _ => return Err(other_type(raw)),
    })
}

fn narrow(number: i64) -> Scalar<'static> {
    i32::try_from(number).map_or(Scalar::Long(number), Scalar::Int)
}

fn unsigned(number: u64) -> Scalar<'static> {
    Scalar::Decimal { unscaled: number.into(), scale: 0 }
}

fn of_default(value: &Value) -> Scalar<'_> {
    match value {
        Value::Bool(it) => Scalar::Bool(*it),
        Value::I32(it) => Scalar::Int(*it),
        Value::I64(it) => Scalar::Long(*it),
        Value::U32(it) => Scalar::Long((*it).into()),
        Value::U64(it) => unsigned(*it),
        Value::F32(it) => Scalar::Float(*it),
        Value::F64(it) => Scalar::Double(*it),
        Value::String(it) => Scalar::Text(it),
        Value::Bytes(it) => Scalar::Bytes(it),
        _ => Scalar::Null,
    }
}

/// Libraries pass over such a field, and its column would then have a false default.
#[cold]
fn other_type(raw: Raw<'_>) -> Rejection {
    Rejection::new(format!("the field is {}, which its type cannot be", raw.name()))
}
