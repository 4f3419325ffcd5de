//! A peeked message, and the HTTP headers that carry its properties.

use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};

/// HTTP trims spaces, and an inbox takes a header with `token=` in it for a credential.
const ESCAPED: &AsciiSet = &CONTROLS.add(b' ').add(b'%').add(b'=');

#[derive(Debug, Clone, Default)]
pub struct Message {
    /// Its place in this queue, which never changes.
    pub lookup_id: u64,
    /// The sending machine's GUID and a number, as MSMQ lays them out.
    pub id: [u8; 20],
    pub correlation_id: [u8; 20],
    pub label: String,
    pub reply_to: String,
    pub class: u16,
    pub priority: u8,
    pub app_specific: u32,
    pub body_type: u32,
    pub sent_at_unix_s: u32,
    pub extension: Vec<u8>,
    pub body: Vec<u8>,
}

impl Message {
    pub(crate) fn headers(&self) -> Vec<(&'static str, String)> {
        let escaped = |text| utf8_percent_encode(text, ESCAPED).to_string();
        let (id, is_correlated) = (id_text(&self.id), self.correlation_id != [0; 20]);
        let correlation = is_correlated.then(|| id_text(&self.correlation_id));
        let mut headers = vec![
            // Messages that came by HTTP with no id of their own all share one.
            ("msmq-relay-id", format!("{id}/{}", self.lookup_id)),
            ("msmq-message-id", id),
            ("msmq-correlation-id", correlation.unwrap_or_default()),
            ("msmq-label", escaped(&self.label)),
            ("msmq-reply-to", escaped(&self.reply_to)),
            ("msmq-class", self.class.to_string()),
            ("msmq-priority", self.priority.to_string()),
            ("msmq-app-specific", self.app_specific.to_string()),
            ("msmq-body-type", self.body_type.to_string()),
            ("msmq-sent-at", self.sent_at_unix_s.to_string()),
            ("msmq-extension", hex::encode(&self.extension)),
        ];
        headers.retain(|(_, value)| !value.is_empty());
        headers
    }
}

/// `GUID\number`, as Windows shows it. The GUID's first three fields are little-endian.
fn id_text(id: &[u8; 20]) -> String {
    let mut id = *id;
    [0..4, 4..6, 6..8].into_iter().for_each(|field| id[field].reverse());
    let guid = [0..4, 4..6, 6..8, 8..10, 10..16].map(|field| hex::encode(&id[field])).join("-");
    format!("{guid}\\{}", u32::from_le_bytes([id[16], id[17], id[18], id[19]]))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_id_reads_as_windows_shows_it() {
        let id = std::array::from_fn(|at| at as u8 + 1);
        assert_eq!(id_text(&id), "04030201-0605-0807-090a-0b0c0d0e0f10\\336794129");
    }
}
