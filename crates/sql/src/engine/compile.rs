//! Plans an expression for the types of its inputs, and runs it.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use arrow_array::{ArrayRef, RecordBatch, RecordBatchOptions};
use arrow_schema::{ArrowError, DataType, Field, FieldRef, Schema, SchemaRef, TimeUnit};
use chrono::DateTime;
use datafusion_common::arrow::compute::{CastOptions, cast_with_options};
use datafusion_common::tree_node::{Transformed, TreeNode};
use datafusion_common::{DFSchema, DataFusionError, Result, plan_err};
use datafusion_expr::execution_props::ExecutionProps;
use datafusion_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion_expr::simplify::SimplifyContext;
use datafusion_expr::{ExprSchemable, cast};
use datafusion_optimizer::simplify_expressions::ExprSimplifier;
use datafusion_physical_expr::{PhysicalExpr, create_physical_expr};
use datafusion_sql::planner::{ParserOptions, PlannerContext, SqlToRel};

use super::catalog::Catalog;
use super::exact::Rules;
use super::{Expression, on_large_stack};
use crate::Context;

pub struct Compiled {
    plan: Arc<dyn PhysicalExpr>,
    /// The types to which the inputs are brought.
    inputs: SchemaRef,
    output: DataType,
}

impl Expression {
    /// `types` are those of its [`references`](Self::references). A condition gives booleans.
    pub fn compile(
        &self,
        types: &[DataType],
        is_condition: bool,
        context: &Context,
    ) -> Result<Compiled, String> {
        on_large_stack(|| guarded(|| self.plan(types, is_condition, context)))?
    }

    fn plan(&self, types: &[DataType], is_condition: bool, context: &Context) -> Result<Compiled> {
        let catalog = Catalog::new(&context.zone)?;
        let input = |(place, kind): (usize, &DataType)| {
            let kind = match kind {
                DataType::Int32 => DataType::Int64,
                DataType::Timestamp(_, Some(_)) => catalog.timestamp(),
                other => other.clone(),
            };
            Field::new(place.to_string(), kind, true)
        };
        let inputs = Arc::new(Schema::new(types.iter().enumerate().map(input).collect::<Vec<_>>()));
        let schema = Arc::new(DFSchema::try_from(inputs.clone())?);
        let options = ParserOptions::new()
            .with_parse_float_as_decimal(true)
            .with_map_string_types_to_utf8view(false);
        let planner = SqlToRel::new_with_options(&catalog, options);
        let expr = planner.sql_to_expr(self.tree.clone(), &schema, &mut PlannerContext::new())?;

        let known = SimplifyContext::builder()
            .with_schema(schema.clone())
            .with_config_options(catalog.options.clone())
            .with_query_execution_start_time(DateTime::from_timestamp_micros(
                context.now.as_micros(),
            ));
        let simplifier = ExprSimplifier::new(known.build());
        let rules = Rules { schema: &schema, simplifier: &simplifier, catalog: &catalog, context };
        let mut expr = expr.transform_up(|expr| rules.apply(expr).map(Transformed::yes))?.data;
        match expr.get_type(&schema)? {
            DataType::Null | DataType::Utf8 if is_condition => expr = cast(expr, DataType::Boolean),
            kind if is_condition && kind != DataType::Boolean => {
                return plan_err!("it gives {kind}, and not true or false");
            }
            _ => {}
        }
        let mut properties = ExecutionProps::new();
        properties.config_options = Some(catalog.options.clone());
        let expr = simplifier.simplify(expr)?;
        let plan =
            create_physical_expr(&expr, &schema, &properties, &PhysicalPlanningContext::default())?;
        let output = plain(&plan.data_type(&inputs)?);
        Ok(Compiled { plan, inputs, output })
    }
}

impl Compiled {
    /// One of the types that a schema can declare, or `Null`.
    pub fn data_type(&self) -> &DataType {
        &self.output
    }

    /// Fails if any of the `len` rows does.
    pub fn evaluate(&self, inputs: &[ArrayRef], len: usize) -> Result<ArrayRef, String> {
        let strict = CastOptions { safe: false, ..CastOptions::default() };
        guarded(|| {
            let columns = inputs.iter().zip(self.inputs.fields());
            let columns =
                columns.map(|(array, field)| cast_with_options(array, field.data_type(), &strict));
            let options = RecordBatchOptions::new().with_row_count(Some(len));
            let columns = columns.collect::<Result<_, _>>()?;
            let rows = RecordBatch::try_new_with_options(self.inputs.clone(), columns, &options)?;
            let values = self.plan.evaluate(&rows)?.into_array(len)?;
            Ok(cast_with_options(&values, &self.output, &strict)?)
        })
    }
}

/// A value that makes one of the engine's functions panic must not stop its lane.
fn guarded<T>(work: impl FnOnce() -> Result<T>) -> Result<T, String> {
    let done = catch_unwind(AssertUnwindSafe(work)).map_err(|_| "a value is out of range")?;
    done.map_err(|error| {
        let text = match error.find_root() {
            DataFusionError::ArrowError(error, _) => match &**error {
                ArrowError::DivideByZero => "division by zero".to_owned(),
                ArrowError::CastError(why) | ArrowError::ParseError(why) => why.clone(),
                other => other.to_string(),
            },
            // These quote the parser's tree.
            DataFusionError::NotImplemented(what) if what.contains('{') => {
                "its syntax is not supported".to_owned()
            }
            other => other.message().into_owned(),
        };
        text.lines().next().unwrap_or_default().trim_end_matches('.').to_owned()
    })
}

/// The nearest type that rows can have.
fn plain(kind: &DataType) -> DataType {
    use DataType as T;
    let field = |it: &FieldRef| Arc::new(it.as_ref().clone().with_data_type(plain(it.data_type())));
    match kind {
        T::Null | T::Boolean | T::Int32 | T::Int64 | T::Float32 | T::Float64 | T::Date32 => {
            kind.clone()
        }
        T::Int8 | T::Int16 | T::UInt8 | T::UInt16 => T::Int32,
        T::UInt32 | T::UInt64 => T::Int64,
        T::Decimal128(_, 0..) => kind.clone(),
        T::Decimal32(_, scale)
        | T::Decimal64(_, scale)
        | T::Decimal128(_, scale)
        | T::Decimal256(_, scale) => T::Decimal128(38, (*scale).clamp(0, 38)),
        T::Binary | T::LargeBinary | T::BinaryView | T::FixedSizeBinary(_) => T::Binary,
        T::Date64 => T::Date32,
        T::Timestamp(_, zone) => T::Timestamp(TimeUnit::Microsecond, zone.clone()),
        T::List(item) | T::LargeList(item) | T::FixedSizeList(item, _) => T::List(field(item)),
        T::Map(entry, is_sorted) => T::Map(field(entry), *is_sorted),
        T::Struct(fields) => T::Struct(fields.iter().map(field).collect()),
        T::Dictionary(_, values) => plain(values),
        _ => T::Utf8,
    }
}
