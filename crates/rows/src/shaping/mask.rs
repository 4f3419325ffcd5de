//! Masks in documents. A mask's path is matched against every key on the way down, so it holds for
//! each item of a list, for a key that repeats or has another case, and whatever column comes of it.

use std::sync::atomic::{AtomicBool, Ordering};

use aws_lc_rs::hmac;
use forebay_core::Rejection;
use forebay_core::settings::SettingError;
use serde_json::value::RawValue;

use super::cells::put_json;
use super::documents::{Documents, Row, is_alike, name_of, starts_otherwise};
use crate::avro::TAG;
use crate::embedded::{ENTER_STRING, is_meant_as_rows};
use crate::infer::Syntax;
use crate::reader::{KeyKind, Kind, Read, Reader, Scalar, each_field, each_item};
use crate::schema::{Path, PathStep, ROOT};
use crate::table::{Inherited, Source, TEXT, VALUE};
use crate::tape::Tape;
use crate::write_bare;

/// Where several apply, the greatest wins.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Action {
    Last(std::cmp::Reverse<usize>),
    Hash,
    Null,
    Drop,
}

#[derive(Debug, Clone, PartialEq)]
pub(super) enum Segment {
    Key(String),
    /// `*`: any one key.
    Any,
    /// `**`: any number of keys, or none.
    Deep,
}

pub(super) struct Mask {
    /// Its path as the config has it.
    pub(super) name: String,
    pub(super) path: Vec<Segment>,
    pub(super) action: Action,
    pub(super) has_matched: AtomicBool,
}

/// A mask, and how much of its path the keys so far have matched.
pub(super) type State = (usize, usize);

#[derive(Default)]
pub(super) struct Masks {
    pub(super) all: Vec<Mask>,
    pub(super) key: Option<hmac::Key>,
    /// The keys that masks end in, wherever a document may have them.
    pub(super) leaves: Vec<(String, Action)>,
    /// Whether a path from the root starts with an element that no mask names.
    pub(super) skips_root: bool,
}

impl Action {
    pub(super) fn parse(text: &str) -> Result<Self, SettingError> {
        let count =
            text.strip_prefix("last(").and_then(|it| it.strip_suffix(')')?.trim().parse().ok());
        match (text, count) {
            ("hash", _) => Ok(Self::Hash),
            ("null", _) => Ok(Self::Null),
            ("drop", _) => Ok(Self::Drop),
            (_, Some(count)) => Ok(Self::Last(std::cmp::Reverse(count))),
            _ => Err(SettingError::unknown("mask", text, ["hash", "null", "drop", "last(4)"])),
        }
    }
}

impl Mask {
    pub(super) fn new(name: &str, path: Vec<Segment>, action: Action) -> Self {
        Self { name: name.to_owned(), path, action, has_matched: AtomicBool::new(false) }
    }

    /// Names with dots between, or slashes for XML. A list needs no step, so an index is left out.
    pub(super) fn parse_path(text: &str, xml: bool) -> Result<Vec<Segment>, SettingError> {
        let is_separator = |it: char| it == '.' || (xml && it == '/');
        let wrong = || {
            SettingError::new("this is not a path to a field")
                .help("write it like `customer.phone`, `**.email` or `labels['a.b']`")
        };
        let (mut rest, mut path) = (text.strip_prefix("$.").unwrap_or(text), Vec::new());
        while !rest.is_empty() {
            if let Some(quoted) = rest.strip_prefix("['") {
                let (key, after) = quoted.split_once("']").ok_or_else(wrong)?;
                path.push(Segment::Key(key.to_owned()));
                rest = after;
            } else if let Some(index) = rest.strip_prefix('[') {
                let (index, after) = index.split_once(']').ok_or_else(wrong)?;
                rest = index
                    .chars()
                    .all(|it| it == '*' || it.is_ascii_digit())
                    .then_some(after)
                    .ok_or_else(wrong)?;
            } else {
                let (key, after) = rest
                    .split_at(rest.find(|it| is_separator(it) || it == '[').unwrap_or(rest.len()));
                path.push(match key {
                    "" => return Err(wrong()),
                    "*" => Segment::Any,
                    "**" => Segment::Deep,
                    _ if key.contains('*') => return Err(wrong()),
                    _ => Segment::Key(key.to_owned()),
                });
                rest = after;
            }
            rest = rest.strip_prefix(is_separator).unwrap_or(rest);
        }
        path.dedup_by(|next, last| *next == Segment::Deep && *last == Segment::Deep);
        if path.last().is_none_or(|it| *it == Segment::Deep) { Err(wrong()) } else { Ok(path) }
    }

    pub(super) fn leaf(&self) -> Option<&str> {
        self.path
            .iter()
            .rev()
            .find_map(|it| if let Segment::Key(key) = it { Some(key.as_str()) } else { None })
    }

    fn dead_end(&self, value: Scalar<'_>) -> Rejection {
        match value {
            Scalar::Text(text) if is_meant_as_rows(text) => Rejection::new(format!(
                "the mask `{}` leads into a string that holds JSON; {ENTER_STRING}",
                self.name
            )),
            _ => self.refusal("there is a single value where its path has an object"),
        }
    }

    fn refusal(&self, why: &str) -> Rejection {
        let name = &self.name;
        Rejection::new(format!(
            "the mask `{name}` cannot be applied: {why}; give the whole field the mask \"drop\", \"null\" or \"hash\""
        ))
    }
}

/// Whether a key is the name, also as an XML attribute or in another namespace. A column gets a
/// suffix where its name is taken, so that is no difference either.
#[inline]
pub(super) fn is_spelling_of(key: &str, name: &str) -> bool {
    let is_plain = |it: &str| it.as_bytes().first().is_some_and(u8::is_ascii_alphanumeric);
    if is_plain(key) && is_plain(name) && starts_otherwise(key, name) {
        return false;
    }
    let key = if key.starts_with('{') { key.rsplit('}').next().unwrap_or(key) } else { key };
    let (key, name) = (key.trim_ascii().trim_start_matches('@'), name.trim_start_matches('@'));
    is_alike(key, name) || name.strip_suffix("_2").is_some_and(|stem| is_alike(key, stem))
}

impl Masks {
    pub(super) fn start(&self) -> Vec<State> {
        (0..self.all.len()).map(|mask| (mask, 0)).collect()
    }

    /// The mask that ends at this key, and the states of those that go on inside its value.
    pub(super) fn step(&self, states: &[State], key: &str) -> (Option<&Mask>, Vec<State>) {
        self.advance(states, key, true)
    }

    /// The same for a key of the config, which does not count as a match.
    pub(super) fn peek(&self, states: &[State], key: &str) -> (Option<&Mask>, Vec<State>) {
        self.advance(states, key, false)
    }

    fn advance(&self, states: &[State], key: &str, counts: bool) -> (Option<&Mask>, Vec<State>) {
        let (mut ended, mut next) = (None::<&Mask>, Vec::new());
        for &(index, mut at) in states {
            let mask = &self.all[index];
            if mask.path[at] == Segment::Deep {
                next.push((index, at));
                at += 1;
            }
            match &mask.path[at] {
                Segment::Key(name) if !is_spelling_of(key, name) => {}
                _ if at + 1 < mask.path.len() => next.push((index, at + 1)),
                _ => {
                    if counts {
                        mask.has_matched.store(true, Ordering::Relaxed);
                    }
                    ended = Some(ended.filter(|it| it.action > mask.action).unwrap_or(mask));
                }
            }
        }
        // A sender may have flattened the path into one key.
        if ended.is_none() && key.bytes().any(|it| it == b'.') {
            let mut inner = states.to_vec();
            for part in key.split('.') {
                let stepped;
                (stepped, inner) = self.advance(&inner, part, counts);
                ended = ended.or(stepped);
            }
            next.extend(inner);
        }
        if next.len() > 1 {
            next.sort_unstable();
            next.dedup();
        }
        (ended, next)
    }

    /// The same for a value around the row, which a mask may name as its column or by its path.
    fn step_around(&self, start: &[State], outer: &Inherited) -> (Option<&Mask>, Vec<State>) {
        let (mut ended, mut inside) = self.step(start, name_of(outer).0);
        let Source::Field { path, .. } = &outer.source else { return (ended, inside) };
        let steps =
            Path::parse(&path.replacen(ROOT, "$", 1), false).map(|it| it.steps).unwrap_or_default();
        let (mut states, mut last) = (start.to_vec(), "");
        for step in steps.iter().skip(self.skips_root.into()) {
            let (mask, next) = match step {
                PathStep::Key(key) => self.step(&states, key),
                _ => (None, self.past_items(&states)),
            };
            last = if let PathStep::Key(key) = step { key } else { "" };
            (ended, states) = (ended.into_iter().chain(mask).max_by_key(|it| it.action), next);
        }
        // In a change stream, this is the row itself as it was.
        if last == "before" {
            states.extend(start);
        }
        inside.extend(states);
        (ended, inside)
    }

    /// The states for the items of a list, which a `*` may stand for.
    fn past_items(&self, states: &[State]) -> Vec<State> {
        let is_any = |(mask, at): &&State| {
            self.all[*mask].path[*at..].len() > 1 && self.all[*mask].path[*at] == Segment::Any
        };
        states
            .iter()
            .copied()
            .chain(states.iter().filter(is_any).map(|(mask, at)| (*mask, at + 1)))
            .collect()
    }

    /// Lets a path also start at the document's root, and lead through `rows`.
    pub(super) fn anchor(&mut self, rows: &[PathStep], xml: bool) {
        self.skips_root = xml;
        let (mut states, mut added) = (self.start(), Vec::new());
        for step in rows.iter().skip(xml.into()) {
            let (ended, next) = match step {
                PathStep::Key(key) => self.step(&states, key),
                _ => (None, self.past_items(&states)),
            };
            added.extend(ended.map(|mask| Mask::new(&mask.name, vec![Segment::Any], mask.action)));
            states = next;
        }
        let rest = states.iter().filter(|it| it.1 > 0).map(|(mask, at)| (&self.all[*mask], *at));
        added.extend(
            rest.map(|(mask, at)| Mask::new(&mask.name, mask.path[at..].to_vec(), mask.action)),
        );
        self.all.extend(added);
    }

    /// The names of the masks that no field has matched.
    pub(super) fn unmatched(&self) -> impl Iterator<Item = &str> {
        let has_matched = |name: &&str| {
            self.all.iter().any(|it| it.name == *name && it.has_matched.load(Ordering::Relaxed))
        };
        self.all.iter().map(|it| it.name.as_str()).filter(move |name| !has_matched(name))
    }

    /// Adds a masked copy of a row to other documents. `shared` is the last row's outer values.
    pub(super) fn row(
        &self,
        from: &Documents,
        row: &Row,
        states: &[State],
        out: &mut Documents,
        shared: Option<&Row>,
    ) -> Read<Row> {
        let mut copier = Copier { masks: self, out: &mut out.tape, is_xml: from.is_xml, masked: 0 };
        let at = copier.out.len();
        let mut reader = from.tape.reader_at(row.at);
        if row.is_bare && self.step(states, VALUE).0.is_none() {
            let (_, mut inside) = self.step(states, VALUE);
            inside.extend(states);
            copier.out.begin(Kind::Object)?;
            each_field(&mut reader, |reader| {
                copier.out.key(reader.key()?.0, KeyKind::Plain);
                copier.value(reader, &inside)
            })?;
            copier.out.end();
        } else {
            copier.value(&mut reader, states)?;
        }
        let first = out.outer.len();
        for outer in from.outer[row.outer.clone()].iter().filter(|_| shared.is_none()) {
            let ((mask, inside), mut reader) =
                (self.step_around(states, outer), from.tape.reader_at(outer.place.at));
            let (place, before_bytes) = (copier.out.place(), copier.out.size_bytes());
            match mask {
                Some(mask) if mask.action == Action::Drop => continue,
                Some(mask) => copier.apply(&mut reader, mask)?,
                None => copier.value(&mut reader, &inside)?,
            }
            let size_bytes = outer.size_bytes.min(copier.out.size_bytes() - before_bytes);
            out.outer.push(Inherited { place, size_bytes, ..outer.clone() });
        }
        let outer = shared.map_or(first..out.outer.len(), |it| it.outer.clone());
        let first = out.rescued.len();
        for (path, value) in &from.rescued[row.rescued.clone()] {
            out.rescued.extend(self.rescued(path, value)?.map(|value| (path.clone(), value)));
        }
        Ok(Row { at, outer, rescued: first..out.rescued.len(), ..row.clone() })
    }

    /// No column says which field a rescued value was, so any key that a mask ends in counts.
    fn rescued(&self, path: &str, value: &RawValue) -> Read<Option<Box<RawValue>>> {
        let anywhere = |(leaf, action): &(String, Action)| {
            Mask::new(leaf, vec![Segment::Deep, Segment::Key(leaf.clone())], *action)
        };
        let loose = Self {
            all: self.leaves.iter().map(anywhere).collect(),
            key: self.key.clone(),
            ..Self::default()
        };
        let path = path.to_lowercase();
        let is_in_path = |mask: &&Mask| {
            let is_word = |it: char| it.is_alphanumeric() || it == '_';
            let leaf = mask.name.trim_start_matches('@').to_lowercase();
            path.match_indices(&leaf).any(|(at, _)| {
                !path[..at].ends_with(is_word) && !path[at + leaf.len()..].starts_with(is_word)
            })
        };
        let (mut clear, mut masked, mut json) = (Tape::default(), Tape::default(), Vec::new());
        put_json(&mut clear, value.get().as_bytes())?;
        let mut copier = Copier { masks: &loose, out: &mut masked, is_xml: false, masked: 0 };
        match loose.all.iter().filter(is_in_path).max_by_key(|it| it.action) {
            Some(mask) if mask.action >= Action::Null => return Ok(None),
            Some(mask) => copier.apply(&mut clear.reader(), mask)?,
            None => copier.value(&mut clear.reader(), &loose.start())?,
        }
        masked.reader().copy_json(&mut json)?;
        Ok(serde_json::from_slice(&json).ok())
    }

    /// What `hash` or `last` makes of a value's text.
    pub(super) fn with_masked<T>(
        &self,
        action: Action,
        clear: &[u8],
        take: impl FnOnce(&str) -> T,
    ) -> T {
        if let Action::Last(std::cmp::Reverse(count)) = action {
            let text = String::from_utf8_lossy(clear);
            let length = text.chars().count();
            // A value that is no longer than what is kept would be shown whole.
            let hidden = if length > count { length - count } else { length };
            return take(
                &std::iter::repeat_n('*', hidden)
                    .chain(text.chars().skip(hidden))
                    .collect::<String>(),
            );
        }
        let (key, mut digits) =
            (self.key.as_ref().expect("`hash` is refused without a key"), [0; 64]);
        hex::encode_to_slice(hmac::sign(key, clear), &mut digits).expect("a digest has 32 bytes");
        take(str::from_utf8(&digits).expect("digits are ASCII"))
    }
}

struct Copier<'a> {
    masks: &'a Masks,
    out: &'a mut Tape,
    is_xml: bool,
    /// How many values have been masked.
    masked: usize,
}

impl Copier<'_> {
    fn value(&mut self, reader: &mut impl Reader, states: &[State]) -> Read {
        match reader.peek()? {
            _ if states.is_empty() => self.out.copy_from(reader),
            Kind::Object => self.object(reader, states),
            Kind::Array => {
                let masks = self.masks;
                let is_for_items =
                    |(mask, at): &&State| masks.all[*mask].path[*at..] == [Segment::Any];
                if let Some((mask, _)) = states.iter().find(is_for_items) {
                    return self.apply(reader, &masks.all[*mask]);
                }
                let states = masks.past_items(states);
                self.out.begin(Kind::Array)?;
                each_item(reader, |reader, _| self.value(reader, &states))?;
                self.out.end();
                Ok(())
            }
            Kind::Null | Kind::Scalar => {
                let value = reader.scalar()?;
                if let Some(&(mask, _)) = states.iter().find(|state| self.may_hide(value, **state))
                {
                    return Err(self.masks.all[mask].dead_end(value).into());
                }
                self.out.scalar(value);
                Ok(())
            }
        }
    }

    /// Whether a scalar on a mask's way could be, or hold, the value that it is for.
    fn may_hide(&self, value: Scalar<'_>, (mask, at): State) -> bool {
        let mask = &self.masks.all[mask];
        let is_searching =
            mask.path[at] == Segment::Deep || at > 0 && mask.path[at - 1] == Segment::Any;
        match value {
            Scalar::Null | Scalar::Bool(_) => false,
            Scalar::Text(text) if is_searching => {
                text.trim_ascii_start().starts_with(['{', '[', '<'])
                    && mask.leaf().is_some_and(|leaf| {
                        let (text, leaf) = (text.to_lowercase(), leaf.to_lowercase());
                        [format!("\"{leaf}\""), format!("<{leaf}")]
                            .iter()
                            .any(|key| text.contains(key))
                    })
            }
            Scalar::Text(text) => !Syntax::Json.is_placeholder(text) && !self.is_attribute(mask),
            _ => !is_searching,
        }
    }

    /// An element that is only its text has no attribute.
    fn is_attribute(&self, mask: &Mask) -> bool {
        self.is_xml && mask.leaf().is_some_and(|leaf| leaf.starts_with('@'))
    }

    fn object(&mut self, reader: &mut impl Reader, states: &[State]) -> Read {
        let (mut has_text, mut has_masked_child, mut is_branch) = (false, false, false);
        self.out.begin(Kind::Object)?;
        each_field(reader, |reader| {
            let ((key, kind), before) = (reader.key()?, self.masked);
            let (mask, mut inside) = self.masks.step(states, key);
            // Each of these stands for the object itself: an element's text, and an Avro union's branch.
            if key == TEXT {
                inside.extend(states.iter().filter(|it| it.1 > 0));
            } else if is_branch && key == VALUE {
                inside.extend(states);
            }
            is_branch |= key == TAG;
            let is_child = key != TEXT && !key.starts_with('@');
            has_text |= key == TEXT && mask.is_none();
            self.masked += usize::from(mask.is_some());
            if mask.is_some_and(|it| it.action == Action::Drop) {
                reader.skip()?;
            } else {
                self.out.key(key, kind);
                match mask {
                    Some(mask) => self.apply(reader, mask)?,
                    // Protobuf's unknown fields have no names, so any may be the masked one.
                    None if kind == KeyKind::Foreign && !self.is_xml => {
                        reader.skip()?;
                        self.out.scalar(Scalar::Text("masked"));
                    }
                    None if inside.is_empty() => self.out.copy_from(reader)?,
                    None => self.value(reader, &inside)?,
                }
            }
            has_masked_child |= is_child && self.masked > before;
            Ok(())
        })?;
        self.out.end();
        if has_text && has_masked_child {
            return Err(self.masks.all[states[0].0]
                .refusal("its element is a part of the text around it")
                .into());
        }
        Ok(())
    }

    /// Passes a value, and adds what the mask makes of it.
    fn apply(&mut self, reader: &mut impl Reader, mask: &Mask) -> Read {
        let (masks, mut text) = (self.masks, Vec::new());
        let clear = match reader.peek()? {
            kind if kind == Kind::Null || mask.action >= Action::Null => {
                self.out.scalar(Scalar::Null);
                return reader.skip();
            }
            Kind::Array => {
                self.out.begin(Kind::Array)?;
                each_item(reader, |reader, _| self.apply(reader, mask))?;
                self.out.end();
                return Ok(());
            }
            // The names of elements and attributes are no data, as the keys of JSON may be.
            Kind::Object if self.is_xml => {
                self.out.begin(Kind::Object)?;
                each_field(reader, |reader| {
                    let (key, kind) = reader.key()?;
                    self.out.key(key, kind);
                    self.apply(reader, mask)
                })?;
                self.out.end();
                return Ok(());
            }
            Kind::Object if mask.action == Action::Hash => {
                reader.copy_json(&mut text).map(|()| &text[..])?
            }
            Kind::Object => return Err(mask.refusal("the value is an object").into()),
            Kind::Null | Kind::Scalar => match reader.scalar()? {
                Scalar::Text(text) => text.as_bytes(),
                Scalar::Bytes(bytes) => bytes,
                other => {
                    write_bare(other, &mut text);
                    &text
                }
            },
        };
        masks.with_masked(mask.action, clear, |text| self.out.scalar(Scalar::Text(text)));
        Ok(())
    }
}
