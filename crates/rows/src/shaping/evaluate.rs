//! Works out an expression for every row of a chunk. Rows whose inputs have the same types go
//! through the engine together.

use std::collections::HashMap;
use std::ops::Range;
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::{Array, ArrayRef, NullArray, new_null_array};
use arrow_schema::DataType;
use forebay_core::settings::SettingError;
use forebay_core::{Record, Rejection};
use forebay_sql::{Compiled, Context, Expression};
use indexmap::IndexMap;

use super::cells::put_json;
use super::documents::{Documents, Found, Row};
use super::failures::Failures;
use super::input::{Input, Scope};
use crate::infer::{Hold, Shape, ShapeReader, Syntax};
use crate::limits::{fits, max_decoded_bytes, too_large};
use crate::reader::{Kind, Read, Reader, Scalar};
use crate::spec::Spec;
use crate::table::{Column, Rules, TEXT, Trail, Writer};
use crate::tape::{Tape, TapeReader};
use crate::types::{Field, Type};
use crate::{Digits, write_bare};

const MAX_PLANS: usize = 1000;
/// Up to this many inputs of unknown type, every mix of types is tried before any message comes.
const MAX_GUESSED_INPUTS: u32 = 3;

/// An expression of the config, with what its names stand for.
pub(super) struct Formula {
    pub(super) expression: Expression,
    pub(super) inputs: Vec<Input>,
    /// The config's key that has it.
    pub(super) key: &'static str,
}

/// The type of each input. `None` is a null.
type Signature = Vec<Option<Type>>;

/// What a value might be, for an input that is null or not known yet.
fn guesses() -> [Option<Type>; 6] {
    let list = |item| Type::Array(Box::new(item));
    let map = Type::Map(Box::new(Type::String));
    [
        None,
        Some(Type::String),
        Some(Type::BigInt),
        Some(Type::Timestamp),
        Some(list(Type::String)),
        Some(map),
    ]
}

fn data_type(kind: &Option<Type>) -> DataType {
    kind.as_ref()
        .map_or(DataType::Null, |it| Field::new("", it.clone()).to_arrow().data_type().clone())
}

impl Formula {
    pub(super) fn new(
        expression: Expression,
        key: &'static str,
        scope: &Scope<'_>,
    ) -> Result<Self, SettingError> {
        let inputs = expression.references().iter().map(|it| scope.resolve(it));
        let mut inputs = inputs.collect::<Result<Vec<_>, _>>()?;
        for input in inputs.iter_mut().filter(|it| it.kind == Some(Type::Json)) {
            input.kind = Some(Type::String);
        }
        Ok(Self { expression, inputs, key })
    }

    /// One that is true or false, and has been checked.
    pub(super) fn condition(
        expression: Expression,
        key: &'static str,
        scope: &Scope<'_>,
        context: &Context,
    ) -> Result<Self, SettingError> {
        let formula = Self::new(expression, key, scope)?;
        formula.check(context).map(|_| formula)
    }

    fn compile(&self, signature: &[Option<Type>], context: &Context) -> Result<Compiled, String> {
        let types: Vec<_> = signature.iter().map(data_type).collect();
        self.expression.compile(&types, self.key != "select", context)
    }

    /// Fails if it can work for no message. Gives its type, if it is the same for all.
    pub(super) fn check(&self, context: &Context) -> Result<Option<Type>, SettingError> {
        let (guesses, mut first_error) = (guesses(), None);
        let unknown = self.inputs.iter().filter(|it| it.kind.is_none()).count() as u32;
        let mixes = guesses.len().pow(unknown.min(MAX_GUESSED_INPUTS));
        for mut mix in 0..mixes {
            let mut guess = || {
                let guess = guesses[mix % guesses.len()].clone();
                mix /= guesses.len();
                guess
            };
            let signature: Signature =
                self.inputs.iter().map(|it| it.kind.clone().or_else(&mut guess)).collect();
            match self.compile(&signature, context) {
                Ok(_) if unknown > 0 && !self.expression.is_cast() => return Ok(None),
                Ok(compiled) => {
                    let field = arrow_schema::Field::new("", compiled.data_type().clone(), true);
                    return Ok(Some(Type::from_arrow(&field).unwrap_or(Type::String)));
                }
                Err(why) => _ = first_error.get_or_insert(why),
            }
        }
        match first_error.filter(|_| unknown <= MAX_GUESSED_INPUTS) {
            Some(why) => {
                Err(SettingError::new(format!("the expression cannot be worked out: {why}")))
            }
            None => Ok(None),
        }
    }

    fn failure(&self, why: &str) -> Rejection {
        let (key, text) = (self.key, self.expression.text());
        Rejection::new(format!(
            "`{key}` fails on `{text}`: {why}; let the expression allow for such a value, and \
             replay this message"
        ))
    }
}

/// An expression's value for each row.
pub(super) struct Values {
    arrays: Vec<ArrayRef>,
    /// For each row, its array and its place there. One that failed has none.
    places: Vec<Option<(u32, u32)>>,
}

impl Values {
    pub(super) fn get(&self, row: usize) -> Option<(&dyn Array, usize)> {
        self.places[row].map(|(array, at)| (&*self.arrays[array as usize], at as usize))
    }

    pub(super) fn size_bytes(&self) -> usize {
        let size = |array: &ArrayRef| {
            array
                .to_data()
                .get_slice_memory_size()
                .unwrap_or_else(|_| array.get_array_memory_size())
        };
        self.arrays.iter().map(size).sum()
    }

    /// Of a condition. `None` if it is null or has failed.
    pub(super) fn truth(&self, row: usize) -> Option<bool> {
        let (array, at) = self.get(row)?;
        array.is_valid(at).then(|| array.as_boolean().value(at))
    }
}

struct Group {
    rows: Vec<usize>,
    columns: Vec<Option<Column>>,
}

/// The rows of a chunk, with their messages.
#[derive(Clone, Copy)]
pub(super) struct Chunk<'a> {
    pub(super) documents: &'a Documents,
    pub(super) records: &'a [Record],
    pub(super) spec: &'a Spec,
}

/// Where an input's value is.
#[derive(Clone, Copy)]
enum Place {
    Nowhere,
    InRow(usize),
    InScratch(usize),
}

pub(super) struct Evaluator {
    context: Context,
    /// By the formula's address.
    plans: HashMap<(usize, Signature), Result<Arc<Compiled>, String>>,
    scratch: Tape,
    writer: Writer,
}

impl Evaluator {
    pub(super) fn new(context: Context) -> Self {
        let (plans, scratch) = Default::default();
        Self { context, plans, scratch, writer: Writer::new(Rules::default()) }
    }

    /// Only the rows at the places that are wanted get a value.
    pub(super) fn evaluate(
        &mut self,
        formula: &Formula,
        chunk: Chunk<'_>,
        is_wanted: &dyn Fn(usize) -> bool,
        failures: &mut Failures,
    ) -> Values {
        let rows = &chunk.documents.rows;
        let mut values = Values { arrays: Vec::new(), places: vec![None; rows.len()] };
        let groups = self.group(formula, chunk, is_wanted, failures);
        for (signature, Group { rows: members, columns }) in groups {
            let (len, types) = (members.len(), signature.iter().map(data_type));
            let finish = |(column, kind): (Option<Column>, DataType)| match column {
                Some(mut column) => column.finish(len, &kind),
                None => Arc::new(NullArray::new(len)) as ArrayRef,
            };
            let inputs: Vec<_> = columns.into_iter().zip(types).map(finish).collect();
            let plan = self.plan(formula, signature);
            // A part that fails is halved until its failing rows stand alone.
            let mut parts: Vec<Range<usize>> =
                Vec::from_iter(Some(0..len).filter(|it| !it.is_empty()));
            while let Some(part) = parts.pop() {
                let inputs: Vec<_> =
                    inputs.iter().map(|it| it.slice(part.start, part.len())).collect();
                match plan.clone().and_then(|plan| plan.evaluate(&inputs, part.len())) {
                    Ok(array) => {
                        for (at, row) in members[part].iter().enumerate() {
                            values.places[*row] = Some((values.arrays.len() as u32, at as u32));
                        }
                        values.arrays.push(array);
                    }
                    Err(_) if part.len() > 1 && plan.is_ok() => {
                        let middle = part.start + part.len() / 2;
                        parts.extend([middle..part.end, part.start..middle]);
                    }
                    Err(why) => {
                        members[part].iter().for_each(|row| {
                            failures.add(&rows[*row], formula.failure(&why).into())
                        });
                    }
                }
            }
        }
        values
    }

    fn plan(&mut self, formula: &Formula, signature: Signature) -> Result<Arc<Compiled>, String> {
        if self.plans.len() >= MAX_PLANS {
            self.plans.clear();
        }
        let plan = self.plans.entry((std::ptr::from_ref(formula).addr(), signature));
        let compile = |(_, signature): &(usize, Signature)| {
            // Some functions refuse a null that has no type, and some do so only when they run.
            let typed = |guess: Option<Type>| {
                let typed: Signature =
                    signature.iter().map(|it| it.clone().or(guess.clone())).collect();
                let compiled = formula.compile(&typed, &self.context).ok()?;
                let nulls: Vec<_> =
                    typed.iter().map(|it| new_null_array(&data_type(it), 1)).collect();
                compiled.evaluate(&nulls, 1).ok().map(|_| compiled)
            };
            let guesses = guesses().into_iter().filter(|_| signature.contains(&None));
            let compiled = guesses.filter_map(typed).next();
            compiled.map_or_else(|| formula.compile(signature, &self.context), Ok).map(Arc::new)
        };
        plan.or_insert_with_key(compile).clone()
    }

    fn group(
        &mut self,
        formula: &Formula,
        chunk: Chunk<'_>,
        is_wanted: &dyn Fn(usize) -> bool,
        failures: &mut Failures,
    ) -> IndexMap<Signature, Group, ahash::RandomState> {
        let mut groups = IndexMap::<Signature, Group, _>::default();
        let (mut signature, mut places, mut latest, mut size_bytes) =
            (Vec::new(), Vec::new(), 0, 0);
        let (mut message, mut earlier_bytes, max_bytes) = (0, 0, max_decoded_bytes());
        for (index, row) in chunk.documents.rows.iter().enumerate().filter(|it| is_wanted(it.0)) {
            if row.message != message {
                (message, earlier_bytes) = (row.message, size_bytes);
            }
            if !failures.has_room(message, earlier_bytes) {
                break;
            }
            let mut add = || {
                self.read_inputs(formula, chunk, row, (&mut signature, &mut places))?;
                if groups.get_index(latest).is_none_or(|(known, _)| *known != signature) {
                    latest = groups.get_index_of(&signature).unwrap_or_else(|| {
                        groups.insert_full(signature.clone(), Group::new(formula, &signature)).0
                    });
                }
                self.writer.begin_message(0);
                groups[latest].add(
                    index,
                    &places,
                    (&*chunk.documents.tape, &self.scratch),
                    &mut self.writer,
                )?;
                size_bytes += self.writer.size_bytes;
                if fits(size_bytes - earlier_bytes, max_bytes) {
                    Ok(())
                } else {
                    Err(too_large().into())
                }
            };
            if !failures.has(row)
                && let Err(stop) = add()
            {
                failures.add(row, stop);
            }
        }
        groups
    }

    fn read_inputs(
        &mut self,
        formula: &Formula,
        Chunk { documents, records, spec }: Chunk<'_>,
        row: &Row,
        (signature, places): (&mut Signature, &mut Vec<Place>),
    ) -> Read {
        self.scratch.clear();
        signature.clear();
        places.clear();
        let syntax = if row.writer_type.is_some() { Syntax::Typed } else { Syntax::Json };
        for input in &formula.inputs {
            let (record, start) = (&records[row.message], self.scratch.len());
            let place = match input.part_of(record, spec) {
                Some(part) => input
                    .put_part(part, record, spec, &mut self.scratch)
                    .map(|()| Place::InScratch(start))?,
                None => self.place_of(input.find(documents, row)?, documents)?,
            };
            signature.push(match (&input.kind, place.reader((&*documents.tape, &self.scratch))) {
                (None, Some(mut reader)) => type_of(&mut reader, syntax)?,
                (kind, _) => kind.clone(),
            });
            places.push(place);
        }
        Ok(())
    }

    fn place_of(&mut self, found: Found, documents: &Documents) -> Read<Place> {
        let start = self.scratch.len();
        match found {
            Found::Nothing => return Ok(Place::Nowhere),
            Found::One(at) if !documents.is_xml => return Ok(Place::InRow(at)),
            Found::One(at) => self.put_item(at, documents)?,
            Found::Many(items) => {
                self.scratch.begin(Kind::Array)?;
                items.into_iter().try_for_each(|at| self.put_item(at, documents))?;
                self.scratch.end();
            }
        }
        Ok(Place::InScratch(start))
    }

    /// An XML element is its text, unless it has children. Those that repeat become lists.
    fn put_item(&mut self, at: usize, documents: &Documents) -> Read {
        let (tape, mut json) = (&documents.tape, Vec::new());
        if !documents.is_xml || tape.reader_at(at).peek()? != Kind::Object {
            return self.scratch.copy_from(&mut tape.reader_at(at));
        }
        match tape.fields_at(at).find(|((key, _), _)| *key == TEXT) {
            Some((_, text)) => self.scratch.copy_from(&mut tape.reader_at(text)),
            None => tape
                .reader_at(at)
                .copy_json(&mut json)
                .and_then(|()| put_json(&mut self.scratch, &json)),
        }
    }
}

impl Place {
    fn reader<'a>(self, (rows, scratch): (&'a Tape, &'a Tape)) -> Option<TapeReader<'a>> {
        match self {
            Self::Nowhere => None,
            Self::InRow(at) => Some(rows.reader_at(at)),
            Self::InScratch(at) => Some(scratch.reader_at(at)),
        }
    }
}

fn type_of(reader: &mut impl Reader, syntax: Syntax) -> Read<Option<Type>> {
    if matches!(reader.peek()?, Kind::Object | Kind::Array) {
        return Ok(Some(ShapeReader::new(syntax).value(reader)?.kind()));
    }
    Ok(match reader.scalar()? {
        Scalar::Text(_) => Some(Type::String),
        Scalar::Long(_) => Some(Type::BigInt),
        Scalar::Decimal { scale, .. } if syntax == Syntax::Typed => {
            Some(Type::Decimal { precision: 38, scale })
        }
        value => syntax
            .type_of(value)
            .map(|(kind, _)| exact_type(value).filter(|_| kind == Type::Double).unwrap_or(kind)),
    })
}

/// The decimal for a JSON fraction that has more digits than a double holds.
fn exact_type(value: Scalar<'_>) -> Option<Type> {
    if !matches!(value, Scalar::Number(_))
        && !matches!(value, Scalar::Decimal { unscaled, .. } if unscaled.abs() >= 10_i128.pow(15))
    {
        return None;
    }
    let mut text = Vec::new();
    write_bare(value, &mut text);
    let text = str::from_utf8(&text).ok()?;
    let (sent, nearest) = (Digits::parse(text)?, format!("{:e}", text.parse::<f64>().ok()?));
    let scale =
        u8::try_from(-sent.exponent).ok().filter(|it| *it <= 38 && sent.digits().count() <= 38)?;
    (!Digits::parse(&nearest)?.digits().eq(sent.digits()))
        .then_some(Type::Decimal { precision: 38, scale })
}

impl Group {
    fn new(formula: &Formula, signature: &Signature) -> Self {
        let column = |(kind, input): (&Option<Type>, &Input)| {
            let mut shape = Shape::new(&input.reference.to_string(), kind.as_ref()?);
            // Such a column takes a list or an object as its text.
            if input.kind.is_some() {
                shape.hold(&Hold::UserMade);
            }
            Some(Column::of_shape(&shape, false))
        };
        Self {
            rows: Vec::new(),
            columns: signature.iter().zip(&formula.inputs).map(column).collect(),
        }
    }

    fn add(
        &mut self,
        row: usize,
        places: &[Place],
        tapes: (&Tape, &Tape),
        writer: &mut Writer,
    ) -> Read {
        let len = self.rows.len();
        writer.looks_ahead = true;
        let written = self.columns.iter_mut().zip(places).try_for_each(|(column, place)| {
            let Some((column, mut reader)) = column.as_mut().zip(place.reader(tapes)) else {
                return Ok(());
            };
            column.pad(len);
            writer.member(&mut reader, column, len, &Trail::ROW)
        });
        match written {
            Ok(()) => self.rows.push(row),
            Err(_) => self.columns.iter_mut().flatten().for_each(|it| it.truncate(len)),
        }
        written
    }
}
