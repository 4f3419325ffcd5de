//! `sql`: statements on a Postgres connection, with variables as bound parameters.

use forebay_core::settings::SettingError;
use forebay_core::units::Span;
use serde::{Deserialize, Deserializer};
use serde_json::Value;

use super::{Context, Need, TaskOutput, TaskResult};
use crate::template::Template;
use crate::variable::Variables;

#[derive(Deserialize)]
#[serde(deny_unknown_fields)]
pub(crate) struct Sql {
    connection: String,
    #[serde(deserialize_with = "one_or_more")]
    sql: Vec<Template>,
    pub(super) timeout: Option<Span>,
}

fn one_or_more<'de, D: Deserializer<'de>>(input: D) -> Result<Vec<Template>, D::Error> {
    let list = match Value::deserialize(input)? {
        list @ Value::Array(_) => list,
        one => Value::Array(vec![one]),
    };
    serde_json::from_value(list).map_err(serde::de::Error::custom)
}

impl Sql {
    pub(super) fn statements(
        &self,
        context: Context,
        variables: &Variables,
    ) -> Result<Vec<(String, Vec<String>)>, SettingError> {
        let connection = context.environment.connection(&self.connection);
        context.services.check(connection, Need::Database).map_err(|it| it.at("connection"))?;
        self.sql.iter().map(|sql| sql.sql(variables).map_err(|error| error.at("sql"))).collect()
    }

    pub(super) async fn run(&self, context: Context<'_>, variables: &Variables) -> TaskResult {
        let statements = self.statements(context, variables).map_err(|error| error.to_string())?;
        let database =
            context.services.database(context.environment.connection(&self.connection))?;
        let row_count = Some(database.execute(&statements).await?);
        Ok(TaskOutput { row_count, ..TaskOutput::new("") })
    }
}
