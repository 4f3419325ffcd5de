//! `[[projects.schedules]]`: a cron line in a time zone.

use chrono::{DateTime, NaiveDateTime, TimeDelta, TimeZone, Timelike, Utc};
use chrono_tz::{TZ_VARIANTS, Tz};
use croner::Cron;
use croner::parser::{CronParser, Year};
use forebay_core::Timestamp;
use forebay_core::settings::{self, SettingError};
use indexmap::IndexMap;
use schemars::JsonSchema;
use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::run::now_ms;
use crate::variable::Literal;
use crate::{JobCallKeys, Project, Request};

/// A job that runs at set times.
#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
#[schemars(rename = "Schedule", transform = forebay_core::access::plain_keys)]
pub(crate) struct ScheduleKeys {
    /// The job's name.
    job: String,
    /// Minute, hour, day of the month, month and day of the week. Six fields start with seconds.
    cron: String,
    /// A name such as `Europe/Berlin`. Default: `UTC`.
    time_zone: Option<String>,
    /// The version, if there are several.
    version: Option<String>,
    /// The environment, if there are several.
    environment: Option<String>,
    /// Values in the place of the variables' defaults.
    #[serde(default)]
    #[schemars(with = "IndexMap<String, Value>")]
    variables: IndexMap<String, Literal>,
}

pub(crate) struct Schedule {
    pub request: Request,
    pub times: Times,
}

pub(crate) struct Times {
    pub line: String,
    cron: Cron,
    zone: Tz,
}

#[derive(Debug, Clone, PartialEq, Serialize, Deserialize, JsonSchema)]
pub struct ScheduleStatus {
    pub group: String,
    pub project: String,
    pub version: String,
    pub environment: String,
    pub job: String,
    pub cron: String,
    pub time_zone: String,
    /// Null while it is switched off.
    #[serde(with = "serde_with::As::<Option<forebay_core::Rfc3339>>")]
    #[schemars(with = "Option<String>")]
    pub next_run_at: Option<Timestamp>,
}

impl Schedule {
    pub fn new(keys: ScheduleKeys, project: &Project) -> Result<Self, SettingError> {
        let ScheduleKeys { job, cron, time_zone, version, environment, variables } = keys;
        let call = JobCallKeys { job, group: None, project: None, version, environment, variables };
        let times = Times::new(&cron, time_zone.as_deref().unwrap_or("UTC"))?;
        Ok(Self { request: call.request([project].into_iter())?, times })
    }

    /// Its name in the ledger. One that is edited is another, and has missed no run.
    pub fn name(&self) -> String {
        let request = serde_json::to_string(&self.request).expect("its keys are text");
        format!("schedule {} {} {request}", self.times.line, self.times.zone)
    }

    pub fn status(&self, is_on: bool) -> ScheduleStatus {
        let Request { project, version, environment, job, .. } = self.request.clone();
        let next_ms = self.times.next_after(now_ms()).filter(|_| is_on);
        ScheduleStatus {
            group: project.group,
            project: project.project,
            version,
            environment,
            job,
            cron: self.times.line.clone(),
            time_zone: self.times.zone.to_string(),
            next_run_at: next_ms.map(|ms| Timestamp::from_micros(ms * 1000)),
        }
    }
}

impl Times {
    fn new(line: &str, zone: &str) -> Result<Self, SettingError> {
        let line = Vec::from_iter(line.split_whitespace()).join(" ");
        let wrong = |why: String| {
            let help = "write minute, hour, day, month and weekday, such as \"30 2 * * MON-FRI\"";
            SettingError::new(why).help(help).at("cron")
        };
        let parser = CronParser::builder().year(Year::Disallowed).sloppy_ranges(true).build();
        if let Some(why) = fault_of_a_field(&line, &parser) {
            return Err(wrong(format!("this is not a cron line: {why}")));
        }
        let cron = parser.parse(&line).map_err(|why| {
            wrong(format!("this is not a cron line: {}", why.to_string().trim_end_matches('.')))
        })?;
        let times = Self { line, cron, zone: parse_zone(zone.trim())? };
        times.next_after(now_ms()).ok_or_else(|| wrong("no date has this day and month".into()))?;
        Ok(times)
    }

    /// A time of day that a change of clocks skips comes at that change, and one that it repeats
    /// comes the first time. A line for every hour goes on through both.
    pub fn next_after(&self, after_ms: i64) -> Option<i64> {
        let after = DateTime::from_timestamp_millis(after_ms)?.with_nanosecond(0)?;
        let after = after.with_timezone(&self.zone);
        if self.line == "@hourly" || self.line.rsplit(' ').nth(3) == Some("*") {
            return Some(self.cron.find_next_occurrence(&after, false).ok()?.timestamp_millis());
        }
        let on_the_clock = self.cron.iter_after(Utc.from_utc_datetime(&after.naive_local()));
        let mut instants = on_the_clock.filter_map(|time| self.first_instant_of(time.naive_utc()));
        instants.find(|it| *it > after).map(|it| it.timestamp_millis())
    }

    fn first_instant_of(&self, time: NaiveDateTime) -> Option<DateTime<Tz>> {
        let minute = time.with_second(0)?;
        let after_gap = (1..=24 * 60).map(|minutes| minute + TimeDelta::minutes(minutes));
        let mut candidates = [time].into_iter().chain(after_gap);
        candidates.find_map(|it| self.zone.from_local_datetime(&it).earliest())
    }
}

/// The parser names no field, and takes some lines that do not mean what they seem to.
fn fault_of_a_field(line: &str, parser: &CronParser) -> Option<String> {
    const FIELDS: [(&str, u32); 6] =
        [("second", 60), ("minute", 60), ("hour", 24), ("day", 31), ("month", 12), ("weekday", 7)];
    let written = Vec::from_iter(line.split(' '));
    let skipped = FIELDS.len().checked_sub(written.len()).filter(|it| *it <= 1)?;
    (skipped..).zip(&written).find_map(|(place, text)| {
        let ((name, count), mut alone) = (FIELDS[place], ["*"; 6]);
        alone[place] = text;
        let mut steps = text.split(',').filter_map(|it| it.split_once('/')?.1.parse::<u32>().ok());
        if parser.parse(&alone.join(" ")).is_err() {
            Some(format!("the {name} cannot be `{text}`"))
        } else if steps.any(|step| step > count) {
            Some(format!("a step counts within its field, so the {name} cannot be `{text}`"))
        } else if name == "weekday"
            && line.contains('?')
            && text.starts_with(|it: char| it.is_ascii_digit())
        {
            Some(format!(
                "Quartz and cron number the days differently, so name the weekday `{text}`"
            ))
        } else {
            None
        }
    })
}

fn parse_zone(text: &str) -> Result<Tz, SettingError> {
    TZ_VARIANTS.into_iter().find(|it| it.name().eq_ignore_ascii_case(text)).ok_or_else(|| {
        let known = TZ_VARIANTS.iter().map(|zone| zone.name());
        let city = format!("/{}", text.to_lowercase().replace(' ', "_"));
        let of_city = known.clone().find(|name| name.to_lowercase().ends_with(&city));
        // The name nearest to an offset such as `UTC+2` is hours away.
        let known = known.filter(|_| !text.contains(|it: char| it.is_ascii_digit()));
        let example = of_city.or_else(|| settings::nearest(text, known)).unwrap_or("Europe/Berlin");
        SettingError::new(format!("unknown time zone `{text}`"))
            .help(format!("write a name such as `{example}`"))
            .at("time_zone")
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The next four, as the day and time in UTC.
    fn next(line: &str, after: &str) -> String {
        let times = Times::new(line, "europe/berlin").unwrap();
        let first = times.next_after(after.parse::<DateTime<Utc>>().unwrap().timestamp_millis());
        let all = std::iter::successors(first, |ms| times.next_after(*ms + 999)).take(4);
        let shown = |ms| DateTime::from_timestamp_millis(ms).unwrap().format("%d %R").to_string();
        Vec::from_iter(all.map(shown)).join(", ")
    }

    #[test]
    fn a_time_that_the_clocks_skip_or_repeat_comes_once() {
        // They change at 01:00 UTC, on 29 March from 02:00 to 03:00, and on 25 October back.
        let (spring, autumn) = ("2026-03-28T12:00:00Z", "2026-10-24T12:00:00Z");
        assert_eq!(next("30 2 * * *", spring), "29 01:00, 30 00:30, 31 00:30, 01 00:30");
        assert_eq!(next("0,30 2,3 * * *", spring), "29 01:00, 29 01:30, 30 00:00, 30 00:30");
        assert_eq!(next("30 2 * * *", autumn), "25 00:30, 26 01:30, 27 01:30, 28 01:30");
        assert_eq!(next("0 30 2,3 * * *", autumn), "25 00:30, 25 02:30, 26 01:30, 26 02:30");
        assert!(next("30 2 * * *", "2026-10-25T01:10:00Z").starts_with("26 01:30"));
    }

    #[test]
    fn a_line_for_every_hour_keeps_its_interval_through_a_change() {
        for day in ["2026-03-29", "2026-10-25"] {
            let expected =
                ["00:30", "01:00", "01:30", "02:00"].map(|it| format!("{} {it}", &day[8..]));
            assert_eq!(next("*/30 * * * *", &format!("{day}T00:10:00Z")), expected.join(", "));
        }
    }

    #[test]
    fn a_wrong_line_or_zone_is_refused_at_its_key() {
        for (line, zone, start, end) in [
            ("*/90 * * * *", "UTC", "cron: this is not a cron line: a step", "MON-FRI\""),
            ("0 0 12 ? * 2", "UTC", "cron: this is not a cron line: Quartz", "MON-FRI\""),
            ("0 2 * * *", "UTC+2", "time_zone: unknown", "`Europe/Berlin`"),
            (
                "0 25 * * *",
                "UTC",
                "cron: this is not a cron line: the hour cannot be `25`",
                "MON-FRI\"",
            ),
            ("0 2 * *", "UTC", "cron: this is not a cron line", "MON-FRI\""),
            ("0 0 30 2 *", "UTC", "cron: no date has", "MON-FRI\""),
            (" 0  2 * * * ", "New York", "time_zone: unknown", "`America/New_York`"),
        ] {
            let error = Times::new(line, zone).err().unwrap().to_string();
            assert!(error.starts_with(start) && error.ends_with(end), "{error}");
        }
    }
}
