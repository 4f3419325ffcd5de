//! Watermarks and windows, by Spark's rules.

mod settings;
mod typing;

use forebay_core::settings::SettingError;

pub use settings::{Aggregate, BOUND_NAMES, Function, Shape, Watermark, Window};
pub(crate) use settings::{WatermarkSettings, WindowSettings};

use crate::types::Field;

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
        match watermark {
            Some(watermark) => {
                let watermark = watermark.check().map_err(|error| error.at("watermark"))?;
                Ok(Some(Self { watermark, window }))
            }
            None if window.is_none() => Ok(None),
            None => Err(SettingError::new("without a `watermark` no window would ever close")
                .help("add watermark = { column = \"…\", delay = \"10m\" }")
                .at("window")),
        }
    }

    /// Says why it cannot work on rows with these columns.
    pub(crate) fn check(&self, fields: &[Field]) -> Result<(), SettingError> {
        self.watermark.check(fields)?;
        self.window.as_ref().map_or(Ok(()), |window| window.output(fields).map(drop))
    }
}
