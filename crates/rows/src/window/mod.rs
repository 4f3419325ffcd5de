//! Watermarks and windows, by Spark's rules.
//!
//! - The watermark moves only between batches, so a batch's rows never make each other late.
//! - It does not pass a partition that has a backlog.
//! - A window leaves with the batch that moves the watermark to its end, and with that batch's mark.
//! - A row ends in a window or among the late rows. So does a window that cannot be delivered.
//! - The same state, messages and planning time give the same rows in the same order.

mod codec;
mod event_time;
mod facts;
mod fixed;
mod keys;
mod layout;
mod open;
mod output;
mod run;
mod scalar;
mod session_list;
mod sessions;
mod settings;
mod stage;
mod stored;
#[cfg(test)]
mod tests;
mod totals;
mod triage;
mod typing;

use forebay_core::settings::SettingError;

pub use facts::{WindowStatus, reset_watermark, set_aside};
use settings::BOUND_NAMES;
pub use settings::{Aggregate, Function, Shape, Watermark, Window};
pub(crate) use settings::{WatermarkSettings, WindowSettings};
pub(crate) use stage::WindowStage;

/// A consumer's checked `watermark`, and its `window` if it has one.
#[derive(Debug, Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Windowing {
    pub watermark: Watermark,
    pub window: Option<Window>,
}

impl Windowing {
    pub(crate) fn new(
        watermark: Option<&WatermarkSettings>,
        window: Option<&WindowSettings>,
    ) -> Result<Option<Self>, SettingError> {
        let window = window.map(|it| it.check().map_err(|error| error.at("window"))).transpose()?;
        let watermark = watermark.map(|it| it.check().map_err(|error| error.at("watermark")));
        match (watermark.transpose()?, window) {
            (None, None) => Ok(None),
            (None, Some(_)) => {
                Err(SettingError::new("without a `watermark` no window would ever close")
                    .help("add watermark = { column = \"…\", delay = \"10m\" }")
                    .at("window"))
            }
            (Some(Watermark { idle: Some(_), .. }), None) => {
                let error = SettingError::new("`idle` closes windows, and there are none");
                Err(error.help("add a `window`, or remove it").at("idle").at("watermark"))
            }
            (Some(watermark), window) => Ok(Some(Self { watermark, window })),
        }
    }
}
