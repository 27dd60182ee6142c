//! The SQL functions that open files. They are only markers, with a type and no body.

use std::sync::Arc;

use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::tree_node::TreeNode;
use datafusion::common::{ScalarValue, internal_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, Expr, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDF, ScalarUDFImpl, Signature,
    Volatility,
};

use super::call::Work;
use super::clip::check_source;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Function {
    AudioInfo,
    Decode,
    Fbank,
    DecodeError,
}

impl Function {
    pub(super) const ALL: [Self; 4] =
        [Self::AudioInfo, Self::Decode, Self::Fbank, Self::DecodeError];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::AudioInfo => "audio_info",
            Self::Decode => "decode",
            Self::Fbank => "fbank",
            Self::DecodeError => "decode_error",
        }
    }

    pub(super) fn usage(self) -> &'static str {
        match self {
            Self::AudioInfo => "audio_info(audio)",
            Self::Decode => "decode(audio [, 16000 | 'native' [, 'mean' | 0]])",
            Self::Fbank => "fbank(audio | decode(…) [, 'kaldi' | 'lhotse' | 'ludwig' [, 80]])",
            Self::DecodeError => "decode_error(audio | decode(…) | fbank(…))",
        }
    }

    /// Volatile, or a call on a literal would be evaluated while planning.
    pub(super) fn udf(self) -> ScalarUDF {
        Marker { function: self, signature: Signature::variadic_any(Volatility::Volatile) }.into()
    }

    /// The function that `expr` calls, and its arguments.
    pub(super) fn of(expr: &Expr) -> Option<(Self, &[Expr])> {
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr),
            Expr::ScalarFunction(call) => {
                Some((call.func.inner().downcast_ref::<Marker>()?.function, &call.args))
            }
            _ => None,
        }
    }
}

/// Whether `expr` calls any of `functions`, however deep.
pub(super) fn calls(expr: &Expr, functions: &[Function]) -> bool {
    let is_call =
        |expr: &Expr| Ok(Function::of(expr).is_some_and(|(it, _)| functions.contains(&it)));
    expr.exists(is_call).unwrap_or(false)
}

pub(super) fn opens_files(expr: &Expr) -> bool {
    calls(expr, &Function::ALL)
}

#[derive(Debug, PartialEq, Eq, Hash)]
struct Marker {
    function: Function,
    signature: Signature,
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
        match call.arg_fields.first() {
            Some(source) if takes_decoded && matches!(source.data_type(), DataType::List(_)) => {}
            Some(source) => check_source(self.name(), source)?,
            None => return plan_err!("write it as {}", self.function.usage()),
        }
        let options: Vec<Option<&ScalarValue>> = call.scalar_arguments[1..].into();
        let work = Work::of(self.function, &options)?;
        let kind =
            if self.function == Function::DecodeError { DataType::Utf8 } else { work.data_type() };
        Ok(Arc::new(Field::new(self.name(), kind, true)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        plan_err!(
            "{} can't be used here; select it in a subquery, and use that column",
            self.name()
        )
    }
}
