//! Refuses the keys for changes where they could not do what they say.

use forebay_core::settings::SettingError;

use super::PayloadSpec;
use super::keys::{Mode, RowSettings, Tombstones};
use crate::keyed::{Key, Keying};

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
