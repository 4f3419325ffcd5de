//! A topic's retention counts from each record's own time. A broker accepts a record that is older
//! than that, and deletes it within minutes. So such a record gets the present, and its time goes
//! in a header.

use std::collections::HashMap;
use std::time::Duration;

use forebay_core::Timestamp;

pub(super) const TIME_HEADER: &str = "forebay-published-at";
/// The default of Kafka, for a topic whose settings cannot be read.
const USUAL: Duration = Duration::from_secs(7 * 24 * 3600);
/// The least time that readers get, unless that is over half the retention.
const MARGIN: Duration = Duration::from_secs(3600);

/// How old a record may be and keep its time. `None` for any age.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub(super) struct MaxAge(Option<Duration>);

impl MaxAge {
    pub fn of(settings: &HashMap<String, String>) -> Self {
        let setting = |name: &str| settings.get(name).map(String::as_str);
        let deletes_by_record_time = setting("cleanup.policy")
            .is_none_or(|it| it.contains("delete"))
            && setting("message.timestamp.type") != Some("LogAppendTime");
        // -1 keeps records for ever.
        let retention = setting("retention.ms")
            .map_or(Some(USUAL), |ms| ms.parse().ok().map(Duration::from_millis));
        Self(retention.filter(|_| deletes_by_record_time).map(|it| it - MARGIN.min(it / 2)))
    }

    pub fn is_past(self, time: Timestamp, now: Timestamp) -> bool {
        self.0.is_some_and(|max_age| now.since(time) > max_age)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_a_topic_that_deletes_by_a_records_time_limits_its_age() {
        let of = |name: &str, value: &str| MaxAge::of(&[(name.into(), value.into())].into()).0;
        assert_eq!(MaxAge::of(&HashMap::new()).0, Some(USUAL - MARGIN));
        assert_eq!(of("retention.ms", "60000"), Some(Duration::from_secs(30)));
        assert_eq!(of("retention.ms", "-1"), None);
        assert_eq!(of("cleanup.policy", "compact"), None);
        assert_eq!(of("message.timestamp.type", "LogAppendTime"), None);
    }
}
