//! Edits the schemas in a config, and leaves its comments and layout as they are.

use std::collections::HashMap;
use std::fs::{self, File};
use std::io::{self, Write};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::PathBuf;

use forebay_rows::SchemaSettings;
use toml_edit::{DocumentMut, InlineTable, Item, RawString, Value};

use crate::config::{Config, Document};
use crate::failure::Failure;

pub struct Draft {
    path: PathBuf,
    toml: DocumentMut,
}

/// The comments that belong to one column of a list.
#[derive(Default)]
struct Comments {
    above: Vec<String>,
    beside: String,
}

impl Draft {
    pub fn of(document: &Document) -> Result<Self, Failure> {
        let toml = document.text().parse().map_err(Failure::usage)?;
        Ok(Self { path: document.path().to_owned(), toml })
    }

    /// A copy of the `columns` of the table at `path`, however they are written.
    fn columns(&self, path: &[impl AsRef<str>]) -> Result<Value, Failure> {
        let table = path.iter().try_fold(self.toml.as_item(), |item, key| item.get(key.as_ref()));
        let columns = table.and_then(|table| table.get("columns")?.clone().into_value().ok());
        columns.ok_or_else(|| Failure::usage("the schema has no `columns`"))
    }

    pub fn detach(&mut self, consumer: &str, schema: &str) -> Result<(), Failure> {
        let columns = self.columns(&["schemas", schema])?.decorated(" ", " ");
        let own = InlineTable::from_iter([("columns", columns)]);
        replace(&mut self.toml["consumers"][consumer]["schema"], own.into());
        Ok(())
    }

    /// A column keeps its comments, unless the table at `path` of `file` gives it others.
    pub fn replace_columns(
        &mut self,
        schema: &str,
        new: &SchemaSettings,
        file: &Self,
        path: &[String],
    ) -> Result<(), Failure> {
        let mut known = comments(&self.columns(&["schemas", schema])?);
        known.extend(comments(&file.columns(path)?));
        let mut text = "[\n".to_owned();
        for (column, line) in new.columns.iter().zip(new.columns_toml().lines().skip(1)) {
            let Comments { above, beside } = known.remove(&column.name).unwrap_or_default();
            text.extend(above.iter().map(|comment| format!("  {comment}\n")));
            text.extend([line, beside.trim_end(), "\n"]);
        }
        let columns = (text + "]").parse().map_err(Failure::runtime)?;
        replace(&mut self.toml["schemas"][schema]["columns"], columns);
        Ok(())
    }

    pub fn config(&self) -> Result<Config, Failure> {
        Config::of(Document::parse(&self.path, &self.toml.to_string())?)
    }

    /// Replaces the file, or the one that it links to, and keeps its owner, mode and line ends.
    pub fn save(&self) -> Result<(), Failure> {
        let write = || -> io::Result<()> {
            let path = fs::canonicalize(&self.path)?;
            let (before, mut text) = (fs::metadata(&path)?, self.toml.to_string());
            if fs::read(&path)?.contains(&b'\r') {
                text = text.replace('\n', "\r\n");
            }
            let partial = path.with_added_extension("tmp");
            _ = fs::remove_file(&partial);
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&partial)?;
            // Only root can give a file away; anyone else becomes its owner.
            _ = fchown(&file, Some(before.uid()), Some(before.gid()));
            file.set_permissions(before.permissions())?;
            file.write_all(text.as_bytes())?;
            file.sync_all()?;
            fs::rename(&partial, &path)?;
            path.parent().map_or(Ok(()), |folder| File::open(folder)?.sync_all())
        };
        write().map_err(|error| {
            Failure::runtime(format!("cannot write {}: {error}", self.path.display()))
        })
    }
}

/// Keeps the spacing and the comment around the old value.
fn replace(item: &mut Item, mut value: Value) {
    if let Some(old) = item.as_value() {
        *value.decor_mut() = old.decor().clone();
    }
    *item = Item::Value(value);
}

/// By column name. TOML hands a comment at the end of a line to the value on the next.
fn comments(columns: &Value) -> HashMap<String, Comments> {
    let Some(array) = columns.as_array() else { return HashMap::new() };
    let text = |raw: Option<&RawString>| raw.and_then(RawString::as_str).unwrap_or("").to_owned();
    let mut gaps: Vec<String> = array.iter().map(|column| text(column.decor().prefix())).collect();
    let last_suffix = text(array.iter().last().and_then(|column| column.decor().suffix()));
    gaps.push(last_suffix + &text(Some(array.trailing())));
    let commented = array.iter().enumerate().filter_map(|(index, column)| {
        let name = column.as_inline_table()?.get("name")?.as_str()?;
        let above = gaps[index].lines().skip(usize::from(index > 0)).map(str::trim);
        let above: Vec<String> = above.filter(|line| !line.is_empty()).map(String::from).collect();
        let beside = gaps[index + 1].lines().next().unwrap_or("").to_owned();
        (!above.is_empty() || beside.contains('#'))
            .then(|| (name.to_owned(), Comments { above, beside }))
    });
    commented.collect()
}
