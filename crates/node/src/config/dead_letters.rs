//! `dead_letters_to`: a target that takes whole messages, with their reasons in headers.

use forebay_core::connector::NameKind;
use forebay_core::settings::SettingError;
use serde_json::{Map, Value};

use super::ConsumerConfig;
use super::address::Address;
use super::document::Document;
use super::key::Key;
use super::lane::{Inherited, LaneConfig};

const KEY: &str = "dead_letters_to";

pub(super) fn read(
    document: &Document,
    consumer_path: &[&str],
    entry: Option<&Value>,
) -> Result<Option<LaneConfig>, SettingError> {
    let Some(entry) = entry else { return Ok(None) };
    let address = Address::read(document, &[consumer_path, &[KEY]].concat(), entry)?;
    let keys = [Key::table("RowSettings").names(), Key::table("TargetKeys").names()].concat();
    if let Some(key) = keys.iter().find(|key| address.options.table.contains_key(**key)) {
        let error =
            SettingError::new(format!("dead letters go on as they came, so `{key}` has no effect"));
        return Err(address.locate(error.help("remove it").at(key)));
    }
    // A line of a file or of a request has no place for headers.
    let mut table = Map::new();
    if address.built_in_name_kind() == Some(NameKind::File) || address.name.starts_with("//") {
        table.extend([("mode".into(), "message".into()), ("format".into(), "bytes".into())]);
    }
    let table = &document.settings(table);
    let inherited =
        Inherited { path: consumer_path, table, batch: None, ignores_header_case: false };
    let lane = LaneConfig::read(address, &inherited)?;
    if lane.run_job.is_some() {
        let error = SettingError::new("only a target in `to` can run a job");
        return Err(lane.address.locate(error.help("remove it").at("run_job")));
    }
    Ok(Some(lane))
}

/// A dead letter may be unreadable, and then no mask can be applied to it.
pub(super) fn check_masks(consumer: &ConsumerConfig, is_allowed: bool) -> Result<(), SettingError> {
    let masked = consumer.lanes.iter().find(|lane| lane.has("mask"));
    match (&consumer.dead_letters_to, masked) {
        (Some(to), Some(lane)) if !is_allowed => Err(SettingError::new(format!(
            "`{}` would get whole messages, with the fields that the `mask` of `{}` hides",
            to.name, lane.name
        ))
        .help("remove it, or if that target may hold them, add dead_letters_unmasked = true")
        .at(KEY)),
        (None, _) if is_allowed => {
            Err(SettingError::new(format!("this has no effect without `{KEY}`"))
                .help("remove it")
                .at("dead_letters_unmasked"))
        }
        _ => Ok(()),
    }
}
