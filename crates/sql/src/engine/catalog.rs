//! The functions and types that an expression may name.

use std::collections::BTreeMap;
use std::sync::{Arc, LazyLock};

use arrow_schema::{DataType, TimeUnit};
use datafusion_common::config::ConfigOptions;
use datafusion_common::{Result, TableReference, plan_err};
use datafusion_expr::planner::{ContextProvider, ExprPlanner, TypePlanner};
use datafusion_expr::{
    AggregateUDF, HigherOrderUDF, ScalarUDF, TableSource, Volatility, WindowUDF,
};
use datafusion_functions::{core, datetime, unicode};
use datafusion_functions_nested::planner::{FieldAccessPlanner, NestedFunctionPlanner};
use datafusion_sql::sqlparser::ast;

/// A number in a message could make the first kind fill the memory. The rest tell of the engine.
const LEFT_OUT: &str = "array_repeat array_resize generate_series range repeat arrow_cast \
    arrow_field arrow_metadata arrow_try_cast arrow_typeof cast_to_type file_row_index \
    input_file_name try_cast_to_type union_extract union_tag version with_metadata";

/// By name and by alias.
pub(super) static FUNCTIONS: LazyLock<BTreeMap<String, Arc<ScalarUDF>>> = LazyLock::new(|| {
    let mut all = datafusion_functions::all_default_functions();
    all.extend(datafusion_functions_nested::all_default_nested_functions());
    all.retain(|function| {
        function.signature().volatility != Volatility::Volatile
            && !LEFT_OUT.split(' ').any(|name| name == function.name())
    });
    let names = |function: &Arc<ScalarUDF>| {
        let names = function.aliases().iter().cloned().chain([function.name().to_owned()]);
        names.map(|name| (name, function.clone())).collect::<Vec<_>>()
    };
    all.iter().flat_map(names).collect()
});

pub(super) struct Catalog {
    pub(super) options: Arc<ConfigOptions>,
    planners: Vec<Arc<dyn ExprPlanner>>,
    times: Arc<Times>,
}

impl Catalog {
    pub(super) fn new(zone: &str) -> Result<Self> {
        let mut options = ConfigOptions::new();
        options.execution.time_zone = Some(zone.parse()?);
        let planners: Vec<Arc<dyn ExprPlanner>> = vec![
            Arc::new(core::planner::CoreFunctionPlanner::default()),
            Arc::new(NestedFunctionPlanner),
            Arc::new(FieldAccessPlanner),
            Arc::new(datetime::planner::DatetimeFunctionPlanner),
            Arc::new(unicode::planner::UnicodeFunctionPlanner),
        ];
        Ok(Self { options: Arc::new(options), planners, times: Arc::new(Times(zone.into())) })
    }

    pub(super) fn timestamp(&self) -> DataType {
        self.times.instant()
    }
}

/// As in a schema, `timestamp` is an instant in microseconds. It has the zone in which days begin.
#[derive(Debug)]
struct Times(Arc<str>);

impl Times {
    fn instant(&self) -> DataType {
        DataType::Timestamp(TimeUnit::Microsecond, Some(self.0.clone()))
    }
}

impl TypePlanner for Times {
    fn plan_type(&self, kind: &ast::DataType) -> Result<Option<DataType>> {
        Ok(match kind {
            ast::DataType::Timestamp(_, ast::TimezoneInfo::WithoutTimeZone)
            | ast::DataType::TimestampNtz(_) => {
                Some(DataType::Timestamp(TimeUnit::Microsecond, None))
            }
            ast::DataType::Timestamp(..) => Some(self.instant()),
            _ => None,
        })
    }
}

impl ContextProvider for Catalog {
    fn get_table_source(&self, _: TableReference) -> Result<Arc<dyn TableSource>> {
        plan_err!("an expression cannot read a table")
    }

    fn get_expr_planners(&self) -> &[Arc<dyn ExprPlanner>] {
        &self.planners
    }

    fn get_type_planner(&self) -> Option<Arc<dyn TypePlanner>> {
        Some(self.times.clone())
    }

    fn get_function_meta(&self, name: &str) -> Option<Arc<ScalarUDF>> {
        let function = FUNCTIONS.get(&name.to_lowercase())?;
        Some(function.inner().with_updated_config(&self.options).map_or(function.clone(), Arc::new))
    }

    fn get_higher_order_meta(&self, _: &str) -> Option<Arc<HigherOrderUDF>> {
        None
    }

    fn get_aggregate_meta(&self, _: &str) -> Option<Arc<AggregateUDF>> {
        None
    }

    fn get_window_meta(&self, _: &str) -> Option<Arc<WindowUDF>> {
        None
    }

    fn get_variable_type(&self, _: &[String]) -> Option<DataType> {
        None
    }

    fn options(&self) -> &ConfigOptions {
        &self.options
    }

    fn udf_names(&self) -> Vec<String> {
        FUNCTIONS.keys().cloned().collect()
    }

    fn higher_order_function_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udaf_names(&self) -> Vec<String> {
        Vec::new()
    }

    fn udwf_names(&self) -> Vec<String> {
        Vec::new()
    }
}
