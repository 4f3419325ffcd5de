//! Refuses the keys for changes where they could not do what they say.

use forebay_core::settings::SettingError;

use super::keys::{Mode, RowSettings, Tombstones};
use super::{PayloadSpec, RowSpec};
use crate::envelope::ORIGIN_NAMES;
use crate::keyed::{Key, Keying};
use crate::types::Field;

pub(super) fn check(
    keys: &RowSettings,
    keying: Option<&Keying>,
    payload: &PayloadSpec,
) -> Result<(), SettingError> {
    let refuse = |key: &str, problem: &str, remedy: &str| {
        Err(SettingError::new(problem).help(remedy).at(key))
    };
    if payload.is_debezium() && keys.rows.is_some() {
        return refuse("rows", "`unwrap = \"debezium\"` finds the rows itself", "remove `rows`");
    }
    let deletes_tombstones = keys.tombstones == Some(Tombstones::Delete);
    let Some(keying) = keying else {
        return if deletes_tombstones { Err(Keying::needed_by("tombstones")) } else { Ok(()) };
    };
    if keying.is_partial && payload.is_debezium() {
        let problem = "`partial` is needless, since Debezium says which values it leaves out";
        return refuse("partial", problem, "remove it");
    }
    let given = [
        ("key", "`key = \"auto\"`", keying.key == Key::Auto),
        ("delete_when", "`delete_when`", keying.delete_when.is_some()),
        ("partial", "`partial`", keying.is_partial),
        ("tombstones", "`tombstones = \"delete\"`", deletes_tombstones),
        (
            "key",
            "`key` with Debezium's deletes",
            payload.is_debezium() && keys.mode == Mode::Payload,
        ),
    ];
    let Some((key, shown, _)) = given.into_iter().find(|it| it.2) else { return Ok(()) };
    if keys.mode != Mode::Payload {
        let problem =
            format!("{shown} needs the rows in the body, and the target gets whole messages");
        return refuse(key, &problem, "add mode = \"payload\"");
    }
    if keys.watermark.is_some() || keys.window.is_some() {
        let problem =
            format!("{shown} cannot go with a watermark or window, which takes only whole rows");
        return refuse(key, &problem, "give the watermark and the window a target of their own");
    }
    Ok(())
}

/// Refuses a `key` or `version` that no row can have.
pub(super) fn check_columns(spec: &RowSpec) -> Result<(), SettingError> {
    let Some((keying, known)) = spec.decoding.keying.as_ref().zip(column_names(spec)) else {
        return Ok(());
    };
    let check = |name: &String| {
        let is_it = |it: &String| it.to_lowercase() == name.to_lowercase();
        if known.iter().any(is_it) || ORIGIN_NAMES.contains(&name.as_str()) {
            return Ok(());
        }
        let error = SettingError::unknown("column", name, &known);
        Err(match spec.mode() {
            Mode::Payload => error,
            _ => error.help("add mode = \"payload\" if it is a field of the body"),
        })
    };
    for (index, name) in keying.key.columns().iter().enumerate() {
        check(name).map_err(|it| it.at(index).at("key"))?;
    }
    keying.version.iter().try_for_each(check).map_err(|it| it.at("version"))
}

/// `None` if messages may bring others.
fn column_names(spec: &RowSpec) -> Option<Vec<String>> {
    let names = |fields: Vec<Field>| fields.into_iter().map(|it| it.name).collect();
    spec.stage_columns().or_else(|| spec.known_fields().map(names)).or_else(|| {
        let selected = spec.decoding.shaping.as_ref()?.selected_names()?;
        Some([selected, names(spec.decoding.part_fields())].concat())
    })
}
