//! Reads dates and times. Nothing here looks at the host's zone or clock.

use chrono::format::{Fixed, Item, Parsed, StrftimeItems};
use chrono::{
    Datelike, FixedOffset, NaiveDate, NaiveDateTime, NaiveTime, Offset, TimeDelta, TimeZone,
};

use super::number::Digits;
use crate::reader::Scalar;

/// The years 1 to 9999. An epoch number outside them is in another unit than the pattern says.
const EPOCH_MICROS: std::ops::Range<i64> = -62_135_596_800_000_000..253_402_300_800_000_000;

/// The zone of times that name none.
#[derive(Debug, Clone, Copy, Default, derive_more::Display)]
pub(crate) enum Zone {
    #[default]
    #[display("UTC")]
    Utc,
    Fixed(FixedOffset),
    Named(chrono_tz::Tz),
}

impl Zone {
    pub(crate) fn parse(text: &str) -> Option<Self> {
        let fixed = || FixedOffset::east_opt(offset_seconds(text.as_bytes())?).map(Self::Fixed);
        text.parse().map(Self::Named).ok().or_else(fixed)
    }

    /// A time that a change of the clocks skips or repeats gets the offset from before the change,
    /// as in Spark.
    pub(super) fn to_utc(self, local: NaiveDateTime) -> Option<i64> {
        let offset = match self {
            Self::Utc => 0,
            Self::Fixed(offset) => offset.local_minus_utc(),
            Self::Named(zone) => {
                let offset = match zone.offset_from_local_datetime(&local).earliest() {
                    Some(offset) => offset,
                    None => zone
                        .offset_from_utc_datetime(&local.checked_sub_signed(TimeDelta::days(1))?),
                };
                offset.fix().local_minus_utc()
            }
        };
        Some(shifted(local, offset))
    }
}

fn shifted(local: NaiveDateTime, offset_seconds: i32) -> i64 {
    local.and_utc().timestamp_micros() - i64::from(offset_seconds) * 1_000_000
}

/// How a column's values are written.
#[derive(Debug)]
pub(crate) enum Pattern {
    /// A count since 1970 in units of ten to this power of microseconds.
    Epoch(u8),
    EpochDays,
    EpochNanos,
    Strftime(Vec<Item<'static>>),
    DecimalComma,
}

impl Pattern {
    pub(crate) fn parse(text: &str) -> Result<Self, &'static str> {
        match text {
            "epoch_days" => return Ok(Self::EpochDays),
            "epoch_ns" => return Ok(Self::EpochNanos),
            "epoch_s" => return Ok(Self::Epoch(6)),
            "epoch_ms" => return Ok(Self::Epoch(3)),
            "epoch_us" => return Ok(Self::Epoch(0)),
            _ if !text.contains('%') => return Err("the pattern has no `%` field"),
            _ => {}
        }
        // To chrono `%f` counts nanoseconds, so that ".5" would be read as five of them.
        let text = text.replace(".%f", "%.f");
        let items = StrftimeItems::new(&text).parse_to_owned();
        let items = items.map_err(|_| "the pattern has an unknown `%` field")?;
        if text.contains("%f") {
            return Err("`%f` needs a point before it; without one, write `%3f`, `%6f` or `%9f`");
        }
        if items.contains(&Item::Fixed(Fixed::TimezoneName)) {
            return Err(
                "`%Z` is ambiguous; write the name itself and set `time_zone`, or use `%z`",
            );
        }
        Ok(Self::Strftime(items))
    }
}

/// A time as it was written.
#[derive(Clone, Copy)]
pub(super) enum Moment {
    Local(NaiveDateTime),
    Offset(NaiveDateTime, i32),
    Epoch(i64),
}

impl Moment {
    /// Without a pattern, reads ISO 8601.
    pub(super) fn parse(text: &str, pattern: Option<&Pattern>) -> Option<Self> {
        let micros = match pattern {
            None | Some(Pattern::DecimalComma) => return iso(text.as_bytes()),
            Some(Pattern::Strftime(items)) => return by_pattern(text, items),
            Some(Pattern::EpochDays) => {
                let date =
                    NaiveDate::from_epoch_days(Digits::parse(text)?.exact(0)?.try_into().ok()?)?;
                return (1..10_000).contains(&date.year()).then(|| Self::Local(date.into()));
            }
            Some(Pattern::EpochNanos) => Digits::parse(text)?.floor(0)?.div_euclid(1000),
            Some(Pattern::Epoch(scale)) => Digits::parse(text)?.floor(*scale)?,
        };
        i64::try_from(micros).ok().filter(|it| EPOCH_MICROS.contains(it)).map(Self::Epoch)
    }

    pub(super) fn utc_micros(self, zone: Zone) -> Option<i64> {
        match self {
            Self::Local(local) => zone.to_utc(local),
            Self::Offset(local, offset) => Some(shifted(local, offset)),
            Self::Epoch(micros) => Some(micros),
        }
    }

    /// `None` if it has an offset, which would be lost.
    pub(super) fn local_micros(self) -> Option<i64> {
        match self {
            Self::Offset(..) => None,
            _ => self.utc_micros(Zone::Utc),
        }
    }

    /// `None` if it has a time of day, which would be lost.
    pub(super) fn days(self) -> Option<i32> {
        const DAY_MICROS: i64 = 86_400_000_000;
        let micros = match self {
            Self::Local(local) | Self::Offset(local, _) => shifted(local, 0),
            Self::Epoch(micros) => micros,
        };
        i32::try_from(micros / DAY_MICROS).ok().filter(|_| micros % DAY_MICROS == 0)
    }
}

/// Reads ISO 8601 as a declared column does, cut to the microsecond.
pub fn parse_time(text: &str) -> Option<Scalar<'static>> {
    Some(match iso(text.as_bytes())? {
        moment @ Moment::Local(_) if !text.contains(':') => Scalar::Date(moment.days()?),
        moment @ Moment::Local(_) => Scalar::LocalTimestamp(moment.local_micros()?),
        moment => Scalar::Timestamp(moment.utc_micros(Zone::Utc)?),
    })
}

fn number(digits: &[u8]) -> Option<u32> {
    digits.iter().try_fold(0, |sum, digit| Some(sum * 10 + char::from(*digit).to_digit(10)?))
}

/// A year before 0 or after 9999 has a sign, and may have more than four digits.
fn split_year(text: &[u8]) -> Option<(i32, &[u8])> {
    let (sign, unsigned) = match text {
        [b'+', rest @ ..] => (1, rest),
        [b'-', rest @ ..] => (-1, rest),
        _ => return Some((number(text.get(..4)?)? as i32, &text[4..])),
    };
    let len = unsigned.iter().position(|it| *it == b'-').filter(|len| (4..=6).contains(len))?;
    Some((sign * number(&unsigned[..len])? as i32, &unsigned[len..]))
}

fn iso(text: &[u8]) -> Option<Moment> {
    let (year, rest) = split_year(text)?;
    let (&[b'-', m0, m1, b'-', d0, d1], mut rest) = rest.split_first_chunk()? else { return None };
    let date = NaiveDate::from_ymd_opt(year, number(&[m0, m1])?, number(&[d0, d1])?)?;
    let mut time = NaiveTime::MIN;
    if let &[b'T' | b't' | b' ', h0, h1, b':', m0, m1, ref after @ ..] = rest {
        let (mut second, mut micros) = (0, 0);
        rest = after;
        if let &[b':', s0, s1, ref after @ ..] = rest {
            (second, rest) = (number(&[s0, s1])?, after);
            if let [b'.' | b',', after @ ..] = rest {
                let len = after.iter().position(|it| !it.is_ascii_digit()).unwrap_or(after.len());
                let kept = &after[..len.min(6)];
                micros = number(kept).filter(|_| len > 0)? * 10_u32.pow(6 - kept.len() as u32);
                rest = &after[len..];
            }
        }
        time =
            NaiveTime::from_hms_micro_opt(number(&[h0, h1])?, number(&[m0, m1])?, second, micros)?;
    }
    let local = date.and_time(time);
    Some(match rest {
        [] => Moment::Local(local),
        _ => Moment::Offset(local, offset_seconds(rest.strip_prefix(b" ").unwrap_or(rest))?),
    })
}

fn offset_seconds(text: &[u8]) -> Option<i32> {
    let (sign, hours, minutes) = match *text {
        [b'Z' | b'z'] | [b'U', b'T', b'C'] => return Some(0),
        [sign, h0, h1] => (sign, [h0, h1], *b"00"),
        [sign, h0, h1, m0, m1] | [sign, h0, h1, b':', m0, m1] => (sign, [h0, h1], [m0, m1]),
        _ => return None,
    };
    let hours = number(&hours).filter(|hours| *hours < 24)?;
    let seconds = (hours * 60 + number(&minutes).filter(|minutes| *minutes < 60)?) as i32 * 60;
    match sign {
        b'+' => Some(seconds),
        b'-' => Some(-seconds),
        _ => None,
    }
}

fn by_pattern(text: &str, items: &[Item<'static>]) -> Option<Moment> {
    let mut parsed = Parsed::new();
    chrono::format::parse(&mut parsed, text, items.iter()).ok()?;
    if parsed.timestamp().is_some() {
        let micros = shifted(parsed.to_naive_datetime_with_offset(0).ok()?, 0);
        return EPOCH_MICROS.contains(&micros).then_some(Moment::Epoch(micros));
    }
    let date = parsed.to_naive_date().ok()?;
    // `%Y` would take "1/2/25" for the year 25.
    if date.year() < 1000 && !text.contains(&format!("{:04}", date.year())) {
        return None;
    }
    let time = match (parsed.hour_mod_12(), parsed.minute()) {
        (None, None) => NaiveTime::MIN,
        (_, minute) => {
            parsed.set_minute(minute.unwrap_or(0).into()).ok()?;
            parsed.to_naive_time().ok().filter(|_| parsed.second() != Some(60))?
        }
    };
    let local = date.and_time(time);
    Some(parsed.offset().map_or(Moment::Local(local), |offset| Moment::Offset(local, offset)))
}
