//! Our functions as the optimizer sees them: markers, with a type and no body.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{DFSchema, internal_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::ptr_eq::PtrEq;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ExprSchemable, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF,
    ScalarUDFImpl, Signature, Volatility,
};

use super::clip::check_source;
use super::function::Function;
use super::models::Catalog;
use super::work::Work;

/// It is volatile, or a call on a literal would be evaluated while planning.
pub(super) fn udf(function: Function, catalog: &Arc<Catalog>) -> ScalarUDF {
    let signature = Signature::variadic_any(Volatility::Volatile);
    Marker { function, signature, catalog: Arc::clone(catalog).into() }.into()
}

/// The function of ours that `expr` is a call of.
pub(super) fn function_of(expr: &Expr) -> Option<Function> {
    Marker::of(expr).map(|(marker, _)| marker.function)
}

/// Whether `expr` calls any of `functions`, however deep.
pub(super) fn calls(expr: &Expr, functions: &[Function]) -> bool {
    let is_call = |expr: &Expr| function_of(expr).is_some_and(|called| functions.contains(&called));
    expr.exists(|expr| Ok(is_call(expr))).unwrap_or(false)
}

pub(super) fn opens_files(expr: &Expr) -> bool {
    calls(expr, &Function::ALL)
}

pub(super) struct Call {
    pub(super) work: Work,
    /// Paths, clips or text.
    pub(super) source: Expr,
    /// It is the error that is read, and not the result.
    pub(super) reads_error: bool,
}

impl Call {
    /// `None` if `expr` is no call of ours. Calls inside one another become one.
    pub(super) fn of(expr: &Expr, schema: &DFSchema) -> Result<Option<Self>> {
        let Some((marker, [source, options @ ..])) = Marker::of(expr) else { return Ok(None) };
        let function = marker.function;
        let options = Vec::from_iter(options.iter().map(Expr::as_literal));
        let work = Work::of(function, &options, &marker.catalog)?;
        let reads_error = function == Function::DecodeError;
        let call = match (function_of(source), Self::of(source, schema)?, work) {
            (Some(Function::Decode | Function::Fbank), Some(inner), _) if reads_error => {
                Self { reads_error, ..inner }
            }
            (
                Some(Function::Decode),
                Some(Self { work: Work::Decode(samples), source, .. }),
                Work::Decode(mut features),
            ) => {
                features.sample_rate = samples.sample_rate;
                features.channel = samples.channel;
                Self { work: Work::Decode(features), source, reads_error }
            }
            _ if matches!(source.get_type(schema)?, DataType::List(_)) => {
                return plan_err!("write it as {}; it can't take other lists", function.usage());
            }
            (_, _, work) => Self { work, source: source.clone(), reads_error },
        };
        Ok(Some(call))
    }
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Marker {
    function: Function,
    signature: Signature,
    catalog: PtrEq<Arc<Catalog>>,
}

impl Marker {
    fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr),
            Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, &call.args)),
            _ => None,
        }
    }
}

impl ScalarUDFImpl for Marker {
    fn name(&self) -> &str {
        self.function.name()
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, _: &[DataType]) -> Result<DataType> {
        internal_err!("the type of {} depends on its options", self.name())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs) -> Result<FieldRef> {
        let takes_decoded = matches!(self.function, Function::Fbank | Function::DecodeError);
        let Some(source) = call.arg_fields.first() else {
            return plan_err!("write it as {}", self.function.usage());
        };

        let work = Work::of(self.function, &call.scalar_arguments[1..], &self.catalog)?;
        match (&work, source.data_type()) {
            (Work::Infer(chain), kind) if chain.file_features().is_none() => {
                if !kind.is_string() && !kind.is_null() {
                    return plan_err!("this model takes text, and not a number or audio");
                }
            }
            (_, DataType::List(_)) if takes_decoded => {}
            _ => check_source(self.name(), source)?,
        }
        let gives_text = matches!(self.function, Function::DecodeError | Function::Transcribe);
        let kind = if gives_text { DataType::Utf8 } else { work.data_type() };
        Ok(Arc::new(Field::new(self.name(), kind, true)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let name = self.name();
        plan_err!("{name} can't be used here; select it in a subquery, and use that column")
    }
}
