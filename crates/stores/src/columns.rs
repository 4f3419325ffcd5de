//! The column names in a target's options.

use arrow_schema::Fields;
use forebay_core::settings::SettingError;
use forebay_rows::RowSpec;

/// The field with this name, or else one that differs only by case, since a column has the
/// spelling that came first.
pub(crate) fn place_of(fields: &Fields, name: &str) -> Option<usize> {
    let alike = || fields.iter().position(|it| it.name().to_lowercase() == name.to_lowercase());
    fields.find(name).map(|(place, _)| place).or_else(alike)
}

/// Refuses a name that the config's columns lack. It may also lead into a struct, or be one of Forebay's own, which start with `_`.
pub(crate) fn check_column(spec: &RowSpec, name: &str) -> Result<(), SettingError> {
    if let Some(columns) = spec.stage_columns() {
        let known: Vec<&str> = columns.iter().map(String::as_str).collect();
        let is_known = known.contains(&name) || ["_spool", "_seq", "_row"].contains(&name);
        return if is_known { Ok(()) } else { Err(SettingError::unknown("column", name, &known)) };
    }
    let Some(schema) = spec.declared_schema() else { return Ok(()) };
    let known: Vec<&str> = schema.columns.iter().map(|column| column.name.as_str()).collect();
    let root = name.split('.').next().unwrap_or(name);
    if name.starts_with('_') || known.contains(&name) || known.contains(&root) {
        return Ok(());
    }
    Err(SettingError::unknown("column", name, &known))
}
