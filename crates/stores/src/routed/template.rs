//! An address with `{columns}` in it. A value stays text: it cannot leave its folder or schema, name
//! something of Forebay's own, or give the name that another value gives.

use forebay_core::settings::SettingError;
use forebay_rows::Route;
use percent_encoding::percent_encode_byte;

const LONGEST_TABLE_BYTES: usize = 63;
const LONGEST_FILE_BYTES: usize = 255;

/// What an address names.
#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Naming {
    LocalPath,
    StorePath,
    Table,
    /// A table in a catalog, whose name also becomes a folder's.
    CatalogTable,
}

#[derive(Debug, Clone)]
pub struct Template {
    naming: Naming,
    /// What stands before the code of a byte that a name cannot have.
    escape: &'static str,
    /// The text before each column, and after the last.
    literals: Vec<String>,
    pub columns: Vec<String>,
}

impl Template {
    /// `None` if the name has no `{column}`.
    pub fn parse(name: &str, naming: Naming) -> Result<Option<Self>, SettingError> {
        let wrong = |problem: &str| {
            Err(SettingError::new(problem)
                .help("write it like \"changelog:lake/{type}\" or \"db:events.{type}\""))
        };
        let (mut literals, mut columns, mut rest) = (Vec::new(), Vec::new(), name);
        while let Some((before, after)) = rest.split_once('{') {
            let Some((column, after)) =
                after.split_once('}').filter(|it| !it.0.trim().is_empty() && !it.0.contains('{'))
            else {
                return wrong("a `{` needs a column's name and a `}`");
            };
            if !columns.is_empty()
                && !before.starts_with(|it: char| it.is_ascii_punctuation() && it != '%')
            {
                return wrong(
                    "two columns need a `/`, `_` or the like between them, or two routes could meet",
                );
            }
            literals.push(before.to_owned());
            columns.push(column.trim().to_owned());
            rest = after;
        }
        literals.push(rest.to_owned());
        if matches!(naming, Naming::Table | Naming::CatalogTable)
            && !columns.is_empty()
            && !literals[0].contains('.')
            && literals.concat().contains('.')
        {
            return wrong("a schema cannot come from a column");
        }
        Ok((!columns.is_empty()).then_some(Self { naming, escape: "%", literals, columns }))
    }

    /// Readers of lake tables disagree on what a percent sign in a name means.
    #[must_use]
    pub fn for_lake(self) -> Self {
        Self { escape: "__", ..self }
    }

    pub fn naming(&self) -> Naming {
        self.naming
    }

    /// The folder that has all of its paths.
    pub fn folder(&self) -> &str {
        self.literals[0].rfind('/').map_or("", |at| &self.literals[0][..=at])
    }

    /// One route's name, or why it can have none. A table with no schema starts with a dot, since its
    /// own name may have one.
    pub fn fill(&self, Route(values): &Route) -> Result<String, String> {
        let is_table = self.naming == Naming::Table;
        let mut name =
            String::from(if is_table && !self.literals[0].contains('.') { "." } else { "" });
        for (place, (literal, value)) in self.literals.iter().zip(values).enumerate() {
            name.push_str(literal);
            let separator =
                self.literals[place + 1].chars().next().filter(|_| place + 1 < values.len());
            self.push_value(value, separator, &mut name);
        }
        name.push_str(&self.literals[self.columns.len()]);
        let table = name.split_once('.').map_or("", |it| it.1);
        let problem = match self.naming {
            Naming::Table if table.len() > LONGEST_TABLE_BYTES => "is too long for a table's name",
            // The index may be made in the same batch, where no look-up sees it.
            Naming::Table if table.ends_with("_pkey") => "would name the index of a table",
            Naming::Table if table.contains('\0') => "has a NUL",
            Naming::Table
                if ["_forebay", "pg_"].iter().any(|own| table.to_lowercase().starts_with(own)) =>
            {
                "would name a table of Forebay's or of the database's own"
            }
            _ if name.split('/').any(|part| part.len() > LONGEST_FILE_BYTES) => {
                "is too long for a file's name"
            }
            _ => return Ok(name),
        };
        Err(format!(
            "the value of `{}` {problem}; `select` can make another of it",
            self.columns.join("`, `")
        ))
    }

    pub fn is_name_of(&self, name: &str, route: &Route) -> bool {
        route.0.len() == self.columns.len() && self.fill(route).is_ok_and(|own| own == name)
    }

    fn push_value(&self, value: &str, separator: Option<char>, name: &mut String) {
        // These file systems take `A` and `a` for one name.
        let folds_case =
            self.naming == Naming::LocalPath && cfg!(any(windows, target_os = "macos"));
        for character in value.chars() {
            let starts_name = name.is_empty() || name.ends_with('/');
            let is_kept = match character {
                _ if Some(character) == separator => false,
                '_' if self.escape != "%" && name.ends_with('_') => false,
                '.' if self.naming == Naming::CatalogTable => false,
                _ if self.naming == Naming::Table => character != '%' || self.columns.len() == 1,
                // Readers skip such a name, and `..` leads out.
                '.' | '_' => !starts_name,
                'A'..='Z' => !folds_case,
                _ => {
                    character == '-'
                        || character.is_ascii_alphanumeric()
                        || !(character.is_ascii() || character.is_control())
                }
            };
            if is_kept {
                name.push(character);
                continue;
            }
            for byte in character.to_string().bytes() {
                name.extend([self.escape, &percent_encode_byte(byte)[1..]]);
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn fill(template: &str, naming: Naming, values: &[&str]) -> Result<String, String> {
        let route = Route(values.iter().map(|it| (*it).to_owned()).collect());
        Template::parse(template, naming).unwrap().unwrap().fill(&route)
    }

    #[test]
    fn a_value_stays_one_name_inside_its_folder() {
        for (value, name) in [
            ("shop.Orders", "shop.Orders"),
            ("..", "%2E."),
            ("a/../b", "a%2F..%2Fb"),
            ("_forebay", "%5Fforebay"),
            ("a%2Fb", "a%252Fb"),
            ("k=ü\\", "k%3Dü%5C"),
        ] {
            assert_eq!(
                fill("lake/{t}", Naming::StorePath, &[value]).unwrap(),
                format!("lake/{name}")
            );
        }
        assert!(
            fill("lake/{t}", Naming::StorePath, &[&"/".repeat(86)])
                .unwrap_err()
                .contains("too long")
        );
    }

    #[test]
    fn a_value_stays_one_table_of_its_schema_and_none_of_ours() {
        assert_eq!(fill("{t}", Naming::Table, &["other.users"]).unwrap(), ".other.users");
        assert_eq!(fill("s.e_{t}", Naming::Table, &["a\"; --"]).unwrap(), "s.e_a\"; --");
        for value in ["_Forebay_marks", "pg_class", "a\0", &"x".repeat(64)] {
            assert!(fill("s.{t}", Naming::Table, &[value]).is_err(), "{value}");
        }
    }

    #[test]
    fn a_value_stays_one_table_of_its_namespace() {
        let template = Template::parse("s.{t}", Naming::CatalogTable).unwrap().unwrap().for_lake();
        for (value, name) in [("a_b-c", "a_b-c"), ("../a", "__2E__2E__2Fa"), ("__2E", "___5F2E")] {
            assert_eq!(template.fill(&Route(vec![value.into()])).unwrap(), format!("s.{name}"));
        }
    }

    #[test]
    fn two_columns_never_give_one_name_for_other_values() {
        for naming in [Naming::Table, Naming::LocalPath] {
            let names = [["x_y", "z"], ["x", "y_z"], ["x%5Fy", "z"]]
                .map(|it| fill("{a}_{b}", naming, &it).unwrap());
            assert_eq!(std::collections::HashSet::from(names).len(), 3);
        }
        for wrong in ["{a}{b}", "{a}x{b}", "{a", "{}", "{a}.t"] {
            assert!(Template::parse(wrong, Naming::Table).is_err(), "{wrong}");
        }
    }
}
