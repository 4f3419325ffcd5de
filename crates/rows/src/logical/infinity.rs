//! The dates and times that are before and after all others.

use crate::reader::Scalar;

/// A column holds one as its greatest number, or as the negative of that. DuckDB does the same, so
/// it reads them from Parquet as its own.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Infinity {
    Past = -1,
    Future = 1,
}

impl Infinity {
    /// Of a date, a timestamp, or the [text](Self::text) of one.
    #[inline]
    pub fn of(value: Scalar<'_>) -> Option<Self> {
        [Self::Past, Self::Future].into_iter().find(|it| match value {
            Scalar::Date(days) => days == it.days(),
            Scalar::Timestamp(micros) | Scalar::LocalTimestamp(micros) => micros == it.micros(),
            Scalar::Text(text) => text == it.text(),
            _ => false,
        })
    }

    pub fn text(self) -> &'static str {
        match self {
            Self::Past => "-infinity",
            Self::Future => "infinity",
        }
    }

    pub(crate) fn days(self) -> i32 {
        self as i32 * i32::MAX
    }

    pub(crate) fn micros(self) -> i64 {
        self as i64 * i64::MAX
    }
}
