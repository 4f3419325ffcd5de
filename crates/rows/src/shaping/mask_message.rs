//! Masks on a message's key, id, headers and properties, and on the body of message mode. They hold
//! for the columns, and for the messages that carry rows on.

use bytes::Bytes;
use forebay_core::settings::SettingError;
use forebay_core::{Header, Message, Value};

use super::documents::is_alike;
use super::mask::{Action, Masks, Segment};
use crate::envelope::Part;
use crate::unwrap::Attribute;

pub(super) struct PartMask {
    pub(super) part: Part,
    /// The one header or property that it is for.
    pub(super) name: Option<String>,
    pub(super) action: Action,
}

impl PartMask {
    /// `inside` is its path after the column.
    pub(super) fn new(
        part: Part,
        inside: &[Segment],
        action: Action,
    ) -> Result<Self, SettingError> {
        let is_map = matches!(part, Part::HeaderMap | Part::PropertyMap | Part::ChosenProperties);
        let keys = inside
            .iter()
            .map(|it| if let Segment::Key(key) = it { Some(key.as_str()) } else { None });
        let name =
            keys.collect::<Option<Vec<_>>>().map(|it| it.join(".")).filter(|it| !it.is_empty());
        match part {
            Part::Event(Attribute::Subject) if inside.is_empty() => Ok(Self { part, name, action }),
            _ if is_map => Ok(Self { part, name, action }),
            Part::BodyText | Part::BodyBytes if !inside.is_empty() => {
                Err(SettingError::new("in message mode the body is one value")
                    .help("use mode = \"payload\""))
            }
            Part::KeyText | Part::MessageId | Part::BodyText | Part::BodyBytes
                if inside.is_empty() =>
            {
                Ok(Self { part, name, action })
            }
            _ => Err(SettingError::new("this cannot be masked").help(
                "mask a field, `_key`, `_message_id`, or one of `_headers` or `_properties`",
            )),
        }
    }

    pub(super) fn apply(&self, masks: &Masks, message: &mut Message) {
        let masked = |clear: &[u8]| self.masked(masks, clear);
        let bytes = |clear: Option<Bytes>| masked(&clear?).map(Bytes::from);
        let named = match self.part {
            Part::KeyText => return message.key = bytes(message.key.take()),
            Part::MessageId => {
                return message.id = message.id.take().and_then(|id| masked(id.as_bytes()));
            }
            Part::Event(attribute) => {
                let is_it =
                    |it: &Header| it.name == attribute.property() || attribute.is_header(&it.name);
                self.mask_named(&mut message.headers, masks, is_it);
                return self.mask_named(&mut message.properties, masks, is_it);
            }
            Part::HeaderMap => {
                // Unwrapping has made a copy of this header.
                let subject = Attribute::Subject;
                if self.name.as_ref().is_some_and(|name| subject.is_header(name)) {
                    let is_copy = |it: &Header| it.name == subject.property();
                    self.mask_named(&mut message.properties, masks, is_copy);
                }
                &mut message.headers
            }
            Part::PropertyMap | Part::ChosenProperties => &mut message.properties,
            _ => return message.body = bytes(message.body.take()),
        };
        self.mask_named(named, masks, |it| {
            self.name.as_ref().is_none_or(|name| is_alike(&it.name, name))
        });
    }

    fn masked(&self, masks: &Masks, clear: &[u8]) -> Option<String> {
        (self.action < Action::Null).then(|| masks.with_masked(self.action, clear, str::to_owned))
    }

    fn mask_named(
        &self,
        named: &mut Vec<Header>,
        masks: &Masks,
        is_masked: impl Fn(&Header) -> bool,
    ) {
        let masked = |clear: &[u8]| self.masked(masks, clear);
        named.retain(|it| !(self.action == Action::Drop && is_masked(it)));
        for header in named.iter_mut().filter(|it| is_masked(it) && it.value != Value::Null) {
            let text = match &header.value {
                Value::Bytes(clear) => masked(clear),
                other => masked(other.to_text().as_bytes()),
            };
            header.value = text.map_or(Value::Null, Value::Text);
        }
    }
}
