//! The functions that the [rules](super::exact) put into an expression.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow_array::cast::AsArray;
use arrow_array::types::{Decimal128Type, Float64Type};
use arrow_array::{ArrayRef, Float64Array, StringArray};
use arrow_schema::{ArrowError, DataType};
use datafusion_common::Result;
use datafusion_common::arrow::compute::kernels::numeric;
use datafusion_expr::{
    ColumnarValue, Expr, Operator, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

#[derive(Debug, Clone, Copy)]
pub(super) enum Kernel {
    /// Fails where the engine's own would wrap, or give infinity.
    Arithmetic(Operator),
    /// A whole number as a double that lies on the same side of a second double as the number does.
    BesideFloat,
    /// Text without the spaces around it, and null for a placeholder.
    Numeral(fn(&str) -> bool),
}

impl Kernel {
    pub(super) fn call(self, arguments: Vec<Expr>, output: DataType) -> Expr {
        let signature = Signature::variadic_any(Volatility::Immutable);
        let name = match self {
            Self::Arithmetic(op) => op.to_string(),
            Self::BesideFloat => "beside_float".to_owned(),
            Self::Numeral(_) => "numeral".to_owned(),
        };
        ScalarUDF::new_from_impl(Function { kernel: self, name, signature, output }).call(arguments)
    }

    fn run(self, inputs: &[ArrayRef]) -> Result<ArrayRef, ArrowError> {
        Ok(match self {
            Self::Arithmetic(op) => arithmetic(&inputs[0], op, &inputs[1])?,
            Self::BesideFloat => {
                let pairs =
                    inputs[0].as_primitive::<Decimal128Type>().iter().zip(floats(&inputs[1]));
                let beside = pairs.map(|(whole, float)| Some(beside(whole?, float)));
                Arc::new(beside.collect::<Float64Array>())
            }
            Self::Numeral(is_placeholder) => {
                let texts = inputs[0].as_string::<i32>().iter();
                let texts = texts.map(|text| text.map(str::trim).filter(|it| !is_placeholder(it)));
                Arc::new(texts.collect::<StringArray>())
            }
        })
    }
}

fn floats(array: &ArrayRef) -> impl Iterator<Item = Option<f64>> {
    array.as_primitive::<Float64Type>().iter()
}

fn beside(whole: i128, float: Option<f64>) -> f64 {
    let nearest = whole as f64;
    match whole.cmp(&(nearest as i128)) {
        std::cmp::Ordering::Less if float == Some(nearest) => nearest.next_down(),
        std::cmp::Ordering::Greater if float == Some(nearest) => nearest.next_up(),
        _ => nearest,
    }
}

fn arithmetic(left: &ArrayRef, op: Operator, right: &ArrayRef) -> Result<ArrayRef, ArrowError> {
    let result = match op {
        Operator::Plus => numeric::add(left, right),
        Operator::Minus => numeric::sub(left, right),
        Operator::Multiply => numeric::mul(left, right),
        Operator::Modulo => numeric::rem(left, right),
        _ => numeric::div(left, right),
    }?;
    match result.data_type() {
        DataType::Decimal128(precision, _) => {
            result.as_primitive::<Decimal128Type>().validate_decimal_precision(*precision)?;
        }
        DataType::Float64 => {
            for ((result, left), right) in floats(&result).zip(floats(left)).zip(floats(right)) {
                let (Some(result), Some(left), Some(right)) = (result, left, right) else {
                    continue;
                };
                if !result.is_finite() && left.is_finite() && right.is_finite() {
                    let overflow =
                        || ArrowError::ArithmeticOverflow(format!("{left:e} {op} {right:e}"));
                    return Err(if right == 0.0 { ArrowError::DivideByZero } else { overflow() });
                }
            }
            // Arrow sorts -0.0 before 0.0, and so takes them for unequal.
            return Ok(Arc::new(
                result.as_primitive::<Float64Type>().unary::<_, Float64Type>(|it| it + 0.0),
            ));
        }
        _ => {}
    }
    Ok(result)
}

#[derive(Debug)]
struct Function {
    kernel: Kernel,
    name: String,
    signature: Signature,
    output: DataType,
}

impl PartialEq for Function {
    fn eq(&self, other: &Self) -> bool {
        (&self.name, &self.output) == (&other.name, &other.output)
    }
}

impl Eq for Function {}

impl Hash for Function {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Function {
    fn name(&self) -> &str {
        &self.name
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        Ok(self.output.clone())
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let inputs = call.args.into_iter().map(|it| it.into_array(call.number_rows));
        Ok(ColumnarValue::Array(self.kernel.run(&inputs.collect::<Result<Vec<_>>>()?)?))
    }
}
