//! JSON has its times as text or as numbers. Text is read as a `timestamp` wherever one is needed,
//! and a number only by a function that names its unit.

use arrow_schema::DataType::{self, Date32, Float64, Int64};
use datafusion_common::{Result, ScalarValue, plan_err};
use datafusion_expr::expr::ScalarFunction;
use datafusion_expr::{Expr, cast, lit};

use super::exact::{Rules, is_text};

pub(super) fn is_time(kind: &DataType) -> bool {
    matches!(kind, Date32 | DataType::Timestamp(..))
}

impl Rules<'_> {
    pub(super) fn time_in(&self, value: Expr) -> Result<Expr> {
        Ok(if is_text(&self.kind(&value)?) { cast(value, self.catalog.timestamp()) } else { value })
    }

    /// What to give a cast to a date or time.
    pub(super) fn for_time(&self, value: Expr, to: &DataType) -> Result<Expr> {
        match self.kind(&value)? {
            kind if kind.is_numeric() => {
                plan_err!(
                    "a number is no time without a unit; use `to_timestamp` or `to_timestamp_millis`"
                )
            }
            _ if *to == Date32 => self.time_in(value),
            _ => Ok(value),
        }
    }

    pub(super) fn time_function(
        &self,
        ScalarFunction { func, mut args }: ScalarFunction,
    ) -> Result<Expr> {
        match (func.name(), &mut args[..]) {
            ("to_char", [_, Expr::Literal(ScalarValue::Utf8(Some(pattern)), _)])
                if !pattern.contains('%') =>
            {
                return plan_err!("write the pattern as strftime does, such as '%Y-%m-%d'");
            }
            ("date_part" | "date_trunc" | "date_bin", [_, time, ..])
            | ("to_char", [time, _])
            | ("to_unixtime", [time]) => {
                *time = self.time_in(time.clone())?;
            }
            // The engine's own gives nanoseconds, which end in 2262, and shifts whole numbers by the zone.
            ("to_timestamp", [seconds]) if self.kind(seconds)?.is_numeric() => {
                let micros = self.call("round", vec![cast(seconds.clone(), Float64) * lit(1e6)]);
                return Ok(self.call("to_timestamp_micros", vec![cast(micros, Int64)]));
            }
            ("to_timestamp", [text]) => return self.time_in(text.clone()),
            _ => {}
        }
        Ok(Expr::ScalarFunction(ScalarFunction { func, args }))
    }
}
