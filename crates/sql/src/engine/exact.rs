//! Where this dialect departs from DataFusion's: numbers never wrap or compare by a rounded copy,
//! `/` keeps the fraction, and text beside a number is read as one.

use arrow_schema::DataType::{self, Boolean, Date32, Decimal128, Float64, Int64, Null, Utf8};
use datafusion_common::arrow::compute::can_cast_types;
use datafusion_common::{DFSchema, Result, ScalarValue, plan_err};
use datafusion_expr::expr::{InList, ScalarFunction};
use datafusion_expr::planner::ContextProvider;
use datafusion_expr::{
    Between, BinaryExpr, Expr, ExprSchemable, Operator, binary_expr, cast, lit, try_cast,
};
use datafusion_optimizer::simplify_expressions::ExprSimplifier;

use super::catalog::Catalog;
use super::kernels::Kernel;
use super::times::is_time;
use crate::Context;

/// What text is read as beside an integer or a decimal.
const EXACT: DataType = Decimal128(38, 18);

pub(super) struct Rules<'a> {
    pub(super) schema: &'a DFSchema,
    pub(super) simplifier: &'a ExprSimplifier,
    pub(super) catalog: &'a Catalog,
    pub(super) context: &'a Context,
}

pub(super) fn is_text(kind: &DataType) -> bool {
    matches!(kind, Utf8 | DataType::Utf8View | DataType::LargeUtf8)
}

fn is_comparison(op: Operator) -> bool {
    use Operator::{Eq, Gt, GtEq, IsDistinctFrom, IsNotDistinctFrom, Lt, LtEq, NotEq};
    matches!(op, Eq | NotEq | Lt | LtEq | Gt | GtEq | IsDistinctFrom | IsNotDistinctFrom)
}

impl Rules<'_> {
    /// Rewrites one node, whose children are done, and settles its types.
    pub(super) fn apply(&self, expr: Expr) -> Result<Expr> {
        let expr = match expr {
            Expr::BinaryExpr(BinaryExpr { left, op, right }) if is_comparison(op) => {
                self.comparison(*left, op, *right)?
            }
            Expr::BinaryExpr(BinaryExpr { left, op, right })
                if op.is_numerical_operators() || op == Operator::IntegerDivide =>
            {
                self.arithmetic(*left, op, *right)?
            }
            Expr::Negative(value) if !matches!(self.kind(&value)?, DataType::Interval(_)) => {
                self.arithmetic(lit(0_i64), Operator::Minus, *value)?
            }
            Expr::Between(Between { expr, negated, low, high }) => {
                let low = self.comparison((*expr).clone(), Operator::GtEq, *low)?;
                negate_if(negated, low.and(self.comparison(*expr, Operator::LtEq, *high)?))
            }
            Expr::InList(list) if self.is_mixed(&list)? => {
                negate_if(list.negated, self.equals_any(&list.expr, &list.list)?)
            }
            Expr::BinaryExpr(BinaryExpr { op: Operator::BitwiseXor, .. }) => {
                return plan_err!("dialects disagree on `^`; write `power(a, b)`");
            }
            Expr::Cast(it) => {
                cast(self.for_cast(*it.expr, it.field.data_type())?, it.field.data_type().clone())
            }
            Expr::TryCast(it) => match it.field.data_type() {
                kind if !can_cast_types(&self.kind(&it.expr)?, kind) => {
                    lit(ScalarValue::try_from(kind)?)
                }
                kind if is_time(kind) && is_text(&self.kind(&it.expr)?) => {
                    try_cast(try_cast(*it.expr, self.catalog.timestamp()), kind.clone())
                }
                kind => try_cast(self.for_cast(*it.expr, kind)?, kind.clone()),
            },
            Expr::ScalarFunction(call) => self.function(call)?,
            other => other,
        };
        self.simplifier.coerce(expr, self.schema)
    }

    pub(super) fn kind(&self, expr: &Expr) -> Result<DataType> {
        expr.get_type(self.schema)
    }

    pub(super) fn call(&self, name: &str, arguments: Vec<Expr>) -> Expr {
        self.catalog.get_function_meta(name).expect("the engine has it").call(arguments)
    }

    /// A fraction is rounded to a whole number, and becomes a decimal by the digits that it was sent with.
    fn for_cast(&self, value: Expr, to: &DataType) -> Result<Expr> {
        let from = self.kind(&value)?;
        match to {
            _ if is_time(to) => self.for_time(value, to),
            Decimal128(..) if from.is_floating() => Ok(cast(value, Utf8)),
            _ if to.is_integer() && (from.is_floating() || matches!(from, Decimal128(_, 1..))) => {
                Ok(self.call("round", vec![value]))
            }
            _ => Ok(value),
        }
    }

    fn function(&self, mut call: ScalarFunction) -> Result<Expr> {
        let kinds = call.args.iter().map(|it| self.kind(it)).collect::<Result<Vec<_>>>()?;
        match call.func.name() {
            "character_length" if matches!(kinds[..], [DataType::List(_)]) => {
                return Ok(self.call("array_length", call.args));
            }
            "coalesce" | "nvl"
                if kinds.iter().any(is_text) && kinds.iter().any(DataType::is_numeric) =>
            {
                let has_word = call.args.iter().any(is_word);
                let alike = |(value, kind): (Expr, &DataType)| match is_text(kind) {
                    _ if has_word => cast(value, Utf8),
                    true => self.number_in(value, Float64),
                    false => value,
                };
                call.args = call.args.into_iter().zip(&kinds).map(alike).collect();
            }
            _ => {}
        }
        self.time_function(call)
    }

    fn is_mixed(&self, list: &InList) -> Result<bool> {
        let kind = self.kind(&list.expr)?;
        let kinds = list.list.iter().map(|it| self.kind(it)).collect::<Result<Vec<_>>>()?;
        Ok(kinds.iter().any(|it| *it != kind))
    }

    /// By halves, so that a long list is not deep.
    fn equals_any(&self, value: &Expr, list: &[Expr]) -> Result<Expr> {
        if let [only] = list {
            return self.comparison(value.clone(), Operator::Eq, only.clone());
        }
        let (first, second) = list.split_at(list.len() / 2);
        Ok(self.equals_any(value, first)?.or(self.equals_any(value, second)?))
    }

    fn number_in(&self, text: Expr, kind: DataType) -> Expr {
        cast(Kernel::Numeral(self.context.is_placeholder).call(vec![cast(text, Utf8)], Utf8), kind)
    }

    fn comparison(&self, left: Expr, op: Operator, right: Expr) -> Result<Expr> {
        let (left_kind, right_kind) = (self.kind(&left)?, self.kind(&right)?);
        // From here on the right side is the one that is text, or else a float.
        let rank = |kind: &DataType| (is_text(kind), kind.is_floating());
        if rank(&left_kind) > rank(&right_kind) {
            return self.comparison(right, op.swap().unwrap_or(op), left);
        }
        let is_small = matches!(left, Expr::Literal(ScalarValue::Int64(Some(it)), _) if it.unsigned_abs() < 1 << 24);
        let is_whole = left_kind.is_integer() || matches!(left_kind, Decimal128(_, 0));
        Ok(match (&left_kind, &right_kind) {
            (Boolean, text) if is_text(text) => binary_expr(cast(left, Utf8), op, right),
            (Date32, text) if is_text(text) => {
                binary_expr(left, op, cast(self.time_in(right)?, Date32))
            }
            (DataType::Timestamp(_, Some(_)), _) => binary_expr(left, op, self.time_in(right)?),
            (number, _) if !number.is_numeric() => binary_expr(left, op, right),
            _ if is_word(&right) => binary_expr(cast(left, Utf8), op, right),
            (number, text) if is_text(text) => {
                let kind = if number.is_floating() { number.clone() } else { EXACT };
                binary_expr(left, op, self.number_in(right, kind))
            }
            (_, float) if float.is_floating() && is_whole && !is_small => {
                let arguments = vec![cast(left, Decimal128(38, 0)), cast(right, Float64)];
                let float = arguments[1].clone();
                binary_expr(Kernel::BesideFloat.call(arguments, Float64), op, float)
            }
            (exact, float) if float.is_floating() && !exact.is_floating() => {
                binary_expr(cast(left, right_kind), op, right)
            }
            _ => binary_expr(left, op, right),
        })
    }

    fn arithmetic(&self, left: Expr, op: Operator, right: Expr) -> Result<Expr> {
        let kinds = [self.kind(&left)?, self.kind(&right)?];
        if !kinds.iter().all(|it| it.is_numeric() || is_text(it) || *it == Null) {
            return Ok(binary_expr(self.time_in(left)?, op, self.time_in(right)?));
        }
        let is_whole = kinds.iter().all(|it| it.is_signed_integer() || *it == Null);
        let is_float = kinds.iter().any(|it| it.is_floating() || is_text(it))
            || op == Operator::Divide
            || (op == Operator::IntegerDivide && !is_whole);
        let operand = |value: Expr, kind: &DataType| match kind {
            _ if is_text(kind) => self.number_in(value, Float64),
            _ if is_float => cast(value, Float64),
            _ if is_whole => cast(value, Int64),
            Decimal128(..) => value,
            _ => cast(value, Decimal128(20, 0)),
        };
        let op = if op == Operator::IntegerDivide { Operator::Divide } else { op };
        let (left, right) = (operand(left, &kinds[0]), operand(right, &kinds[1]));
        let kind = self.kind(&binary_expr(left.clone(), op, right.clone()))?;
        Ok(Kernel::Arithmetic(op).call(vec![left, right], kind))
    }
}

/// Whether it is text that the expression spells out, and no number.
fn is_word(expr: &Expr) -> bool {
    matches!(expr, Expr::Literal(ScalarValue::Utf8(Some(text)), _) if text.trim().parse::<f64>().is_err())
}

fn negate_if(is_negated: bool, expr: Expr) -> Expr {
    if is_negated { Expr::Not(Box::new(expr)) } else { expr }
}
