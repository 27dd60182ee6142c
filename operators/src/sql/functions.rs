//! The SQL functions that open files or run models. They are only markers, with a type and no body.

use std::hash::{Hash, Hasher};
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
use super::models::Catalog;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Hash)]
pub(super) enum Function {
    AudioInfo,
    Decode,
    Fbank,
    DecodeError,
    Infer,
    Transcribe,
}

impl Function {
    pub(super) const ALL: [Self; 6] = [
        Self::AudioInfo,
        Self::Decode,
        Self::Fbank,
        Self::DecodeError,
        Self::Infer,
        Self::Transcribe,
    ];
    pub(super) const MODELS: [Self; 2] = [Self::Infer, Self::Transcribe];

    pub(super) fn name(self) -> &'static str {
        match self {
            Self::AudioInfo => "audio_info",
            Self::Decode => "decode",
            Self::Fbank => "fbank",
            Self::DecodeError => "decode_error",
            Self::Infer => "infer",
            Self::Transcribe => "transcribe",
        }
    }

    pub(super) fn usage(self) -> &'static str {
        match self {
            Self::AudioInfo => "audio_info(audio)",
            Self::Decode => "decode(audio [, 16000 | 'native' [, 'mean' | 0]])",
            Self::Fbank => {
                "fbank(audio | decode(…) [, 'kaldi' | 'lhotse' | 'ludwig' | 'mfcc' | 'whisper' | 'librosa' [, 80]])"
            }
            Self::DecodeError => "decode_error(audio | decode(…) | fbank(…))",
            Self::Infer => "infer(audio | text [, 'model'])",
            Self::Transcribe => "transcribe(audio [, 'model'])",
        }
    }

    /// Volatile, or a call on a literal would be evaluated while planning.
    pub(super) fn udf(self, catalog: &Arc<Catalog>) -> ScalarUDF {
        let signature = Signature::variadic_any(Volatility::Volatile);
        Marker { function: self, signature, catalog: Arc::clone(catalog) }.into()
    }

    /// The function that `expr` calls, and its arguments.
    pub(super) fn of(expr: &Expr) -> Option<(Self, &[Expr])> {
        Marker::of(expr).map(|(marker, arguments)| (marker.function, arguments))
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

#[derive(Debug)]
pub(super) struct Marker {
    pub(super) function: Function,
    signature: Signature,
    pub(super) catalog: Arc<Catalog>,
}

impl Marker {
    pub(super) fn of(expr: &Expr) -> Option<(&Self, &[Expr])> {
        match expr {
            Expr::Alias(alias) => Self::of(&alias.expr),
            Expr::ScalarFunction(call) => Some((call.func.inner().downcast_ref()?, &call.args)),
            _ => None,
        }
    }
}

impl PartialEq for Marker {
    fn eq(&self, other: &Self) -> bool {
        self.function == other.function
    }
}

impl Eq for Marker {}

impl Hash for Marker {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.function.hash(state);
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
        let options: Vec<Option<&ScalarValue>> = call.scalar_arguments[1..].into();
        let work = Work::of(self, &options)?;
        match (&work, source.data_type()) {
            (Work::Infer(chain), kind) if chain.file_features().is_none() => {
                if !kind.is_string() && !kind.is_null() {
                    return plan_err!("this model takes text, and not a number or audio");
                }
            }
            (_, DataType::List(_)) if takes_decoded => {}
            _ => check_source(self.name(), source)?,
        }
        let kind = if matches!(self.function, Function::DecodeError | Function::Transcribe) {
            DataType::Utf8
        } else {
            work.data_type()
        };
        Ok(Arc::new(Field::new(self.name(), kind, true)))
    }

    fn invoke_with_args(&self, _: ScalarFunctionArgs) -> Result<ColumnarValue> {
        plan_err!(
            "{} can't be used here; select it in a subquery, and use that column",
            self.name()
        )
    }
}
