//! What happens to every message between the spool and a target: the size limit, decompression
//! and the choice of headers.

use std::io::Read;
use std::sync::Arc;

use crate::units::ByteSize;
use crate::{Header, Message, Rejection, Value, blocking, memory};

pub const DEFAULT_MAX_MESSAGE_BYTES: usize = 32 << 20;

const GZIP_MAGIC: &[u8] = b"\x1F\x8B\x08";

/// Takes a message out of its envelopes while its batch is read.
pub trait Opener: Send + Sync {
    fn open(&self, message: &mut Message, preprocessor: &Preprocessor) -> Result<(), Rejection>;
}

#[derive(Debug, Clone)]
pub struct Preprocessor {
    /// Applies to the body as it came, and again after decompression.
    pub max_message_bytes: usize,
    pub gunzip: bool,
    pub headers: HeaderFilter,
}

#[derive(Clone, derive_more::Debug)]
pub enum HeaderFilter {
    All,
    #[debug("Matching")]
    Matching(Arc<dyn Fn(&str) -> bool + Send + Sync>),
}

impl Default for Preprocessor {
    fn default() -> Self {
        Self {
            max_message_bytes: DEFAULT_MAX_MESSAGE_BYTES,
            gunzip: false,
            headers: HeaderFilter::All,
        }
    }
}

impl Preprocessor {
    pub(crate) fn apply(&self, message: &mut Message) -> Result<(), Rejection> {
        match message.body.as_ref().map_or(0, |body| body.len()) {
            size if size > self.max_message_bytes => {
                Err(self.too_large(&format!("is {size} bytes, which is")))
            }
            size if size > self.most_bytes() => Err(beyond_memory()),
            _ if self.gunzip => self.gunzip(message, false),
            _ => Ok(()),
        }
    }

    /// Decompresses a body that starts as gzip does, and leaves any other. With `may_be_plain`, so
    /// it does one that only starts so and has no label.
    #[inline]
    pub fn gunzip(&self, message: &mut Message, may_be_plain: bool) -> Result<(), Rejection> {
        let is_gzip = message.body.as_ref().is_some_and(|body| body.starts_with(GZIP_MAGIC));
        if is_gzip { self.inflate(message, may_be_plain) } else { Ok(()) }
    }

    /// One with no limit of its own has messages that have passed it already.
    fn most_bytes(&self) -> usize {
        match self.max_message_bytes {
            usize::MAX => usize::MAX,
            own => own.min(memory::max_message_bytes()),
        }
    }

    pub(crate) fn choose_headers(&self, message: &mut Message) {
        if let HeaderFilter::Matching(wanted) = &self.headers {
            message.headers.retain(|header| wanted(&header.name));
        }
    }

    fn inflate(&self, message: &mut Message, may_be_plain: bool) -> Result<(), Rejection> {
        const QUICK_BYTES: usize = 16 << 10;
        let (body, mut inflated) = (message.body.as_deref().unwrap_or_default(), Vec::new());
        let mut decoder = flate2::bufread::MultiGzDecoder::new(body)
            .take((self.most_bytes() as u64).saturating_add(1));
        let mut read = || decoder.read_to_end(&mut inflated);
        let is_labelled = || message.headers.iter().chain(&message.properties).any(announces_gzip);
        match if body.len() > QUICK_BYTES { blocking(read) } else { read() } {
            Err(_) if may_be_plain && !is_labelled() => return Ok(()),
            Err(error) => {
                let reason = format!(
                    "the body is gzip that is damaged or cut short ({error}); send it again"
                );
                return Err(Rejection::new(reason));
            }
            Ok(size) if size > self.max_message_bytes => {
                return Err(self.too_large("decompresses to"));
            }
            Ok(size) if size > self.most_bytes() => return Err(beyond_memory()),
            Ok(_) => message.body = Some(inflated.into()),
        }
        // Left in place, the label would make the next reader decompress it again.
        message.headers.retain(|header| !announces_gzip(header));
        message.properties.retain(|header| !announces_gzip(header));
        Ok(())
    }

    fn too_large(&self, what: &str) -> Rejection {
        Rejection::new(format!(
            "the body {what} more than the size limit of {}; raise `max_message_size` and replay it",
            ByteSize(self.max_message_bytes as u64)
        ))
    }
}

fn beyond_memory() -> Rejection {
    Rejection::new(format!("the body {}", memory::message_remedy()))
}

fn announces_gzip(header: &Header) -> bool {
    ["content-encoding", "content_encoding"].iter().any(|it| header.name.eq_ignore_ascii_case(it))
        && matches!(&header.value, Value::Text(text) if text.eq_ignore_ascii_case("gzip"))
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn gzipped(body: &[u8]) -> Message {
        let mut encoder = flate2::write::GzEncoder::new(Vec::new(), flate2::Compression::fast());
        encoder.write_all(body).unwrap();
        Message::new(encoder.finish().unwrap()).with_header("Content-Encoding", "gzip")
    }

    fn preprocessor() -> Preprocessor {
        Preprocessor { max_message_bytes: 1024, gunzip: true, ..Preprocessor::default() }
    }

    #[test]
    fn a_body_is_decompressed_and_loses_its_gzip_label() {
        let mut message = gzipped(&[b'a'; 1024]);
        preprocessor().apply(&mut message).unwrap();
        assert_eq!(message, Message::new(vec![b'a'; 1024]));
    }

    #[test]
    fn the_size_limit_holds_before_and_after_decompression() {
        for mut message in [Message::new(vec![0; 1025]), gzipped(&[b'a'; 1025])] {
            let rejection = preprocessor().apply(&mut message).unwrap_err();
            assert!(rejection.reason.contains("size limit of 1KiB"), "{rejection}");
        }
    }

    #[test]
    fn a_plain_body_passes_and_damaged_gzip_does_not() {
        let mut message = Message::new("plain");
        preprocessor().apply(&mut message).unwrap();
        assert_eq!(message, Message::new("plain"));

        let cut = Message::new(gzipped(b"text").body.unwrap().slice(..12));
        let rejection = preprocessor().apply(&mut cut.clone()).unwrap_err();
        assert!(rejection.reason.contains("damaged or cut short"), "{rejection}");
        assert!(preprocessor().gunzip(&mut cut.clone(), true).is_ok());
        assert!(
            preprocessor()
                .gunzip(&mut cut.with_property("content_encoding", "gzip"), true)
                .is_err()
        );
    }
}
