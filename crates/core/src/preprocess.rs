//! What happens to every message between the spool and a target: the size limit, decompression
//! and the choice of headers.

use std::io::Read;
use std::sync::Arc;

use crate::units::ByteSize;
use crate::{Header, Message, Rejection, Value};

pub const DEFAULT_MAX_MESSAGE_BYTES: usize = 32 << 20;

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
        if let Some(body) = &message.body {
            if body.len() > self.max_message_bytes {
                return Err(self.too_large(&format!("is {} bytes, which is", body.len())));
            }
            if self.gunzip {
                message.body = Some(self.inflate(body)?.into());
                // Left in place, the label would make the next reader decompress it again.
                message.headers.retain(|header| !announces_gzip(header));
                message.properties.retain(|header| !announces_gzip(header));
            }
        }
        Ok(())
    }

    pub(crate) fn choose_headers(&self, message: &mut Message) {
        if let HeaderFilter::Matching(wanted) = &self.headers {
            message.headers.retain(|header| wanted(&header.name));
        }
    }

    fn inflate(&self, body: &[u8]) -> Result<Vec<u8>, Rejection> {
        let mut inflated = Vec::new();
        flate2::bufread::MultiGzDecoder::new(body)
            .take((self.max_message_bytes as u64).saturating_add(1))
            .read_to_end(&mut inflated)
            .map_err(|error| {
                Rejection::new(format!(
                    "the body is not gzip ({error}); remove `decompress` if it is not compressed"
                ))
            })?;
        if inflated.len() > self.max_message_bytes {
            return Err(self.too_large("decompresses to"));
        }
        Ok(inflated)
    }

    fn too_large(&self, what: &str) -> Rejection {
        Rejection::new(format!(
            "the body {what} more than the size limit of {}; raise `max_message_size` and replay it",
            ByteSize(self.max_message_bytes as u64)
        ))
    }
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
    fn a_body_that_is_not_gzip_is_rejected() {
        let rejection = preprocessor().apply(&mut Message::new("plain")).unwrap_err();
        assert!(rejection.reason.contains("not gzip"), "{rejection}");
    }
}
