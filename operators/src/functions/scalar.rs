//! A SQL function that is described by plain data: its names, its types and its work on arrays.

use std::hash::{Hash, Hasher};

use arrow::array::ArrayRef;
use arrow::datatypes::DataType;
use datafusion::common::plan_err;
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ScalarFunctionArgs, ScalarUDFImpl, Signature, TypeSignature, Volatility,
};

/// What a function accepts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Parameters {
    /// What follows the function's name in the message for a wrong call.
    pub(super) usage: &'static str,
    /// Whether arguments of these types make a right call.
    pub(super) accepts: fn(&[&DataType]) -> bool,
}

#[derive(Debug)]
pub(super) struct Scalar {
    name: &'static str,
    aliases: Vec<String>,
    parameters: Parameters,
    result_type: DataType,
    work: fn(&[ArrayRef]) -> Result<ArrayRef>,
    signature: Signature,
}

impl Scalar {
    pub(super) fn new(
        name: &'static str,
        parameters: Parameters,
        result_type: DataType,
        work: fn(&[ArrayRef]) -> Result<ArrayRef>,
    ) -> Self {
        // Every call passes DataFusion's check, so that a wrong one gets our plainer message.
        let any_call = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
        let signature = Signature::one_of(any_call, Volatility::Immutable);
        Self { name, aliases: Vec::new(), parameters, result_type, work, signature }
    }

    pub(super) fn also_named(self, aliases: &[&str]) -> Self {
        Self { aliases: aliases.iter().map(ToString::to_string).collect(), ..self }
    }
}

/// The type of a column's values, whether or not they are in a dictionary.
fn value_type(kind: &DataType) -> &DataType {
    match kind {
        DataType::Dictionary(_, values) => values,
        other => other,
    }
}

/// Whether a column of this type holds whole numbers.
pub(super) fn holds_integers(kind: &DataType) -> bool {
    value_type(kind).is_integer()
}

impl PartialEq for Scalar {
    fn eq(&self, other: &Self) -> bool {
        self.name == other.name
    }
}

impl Eq for Scalar {}

impl Hash for Scalar {
    fn hash<H: Hasher>(&self, state: &mut H) {
        self.name.hash(state);
    }
}

impl ScalarUDFImpl for Scalar {
    fn name(&self) -> &str {
        self.name
    }

    fn aliases(&self) -> &[String] {
        &self.aliases
    }

    fn signature(&self) -> &Signature {
        &self.signature
    }

    fn return_type(&self, arguments: &[DataType]) -> Result<DataType> {
        let kinds = Vec::from_iter(arguments.iter().map(value_type));
        if (self.parameters.accepts)(&kinds) {
            return Ok(self.result_type.clone());
        }
        let given = Vec::from_iter(kinds.iter().map(ToString::to_string)).join(", ");
        plan_err!("write it as {}{}; it was given ({given})", self.name, self.parameters.usage)
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = call.args.iter().map(|argument| argument.to_array(call.number_rows));
        (self.work)(&arrays.collect::<Result<Vec<_>>>()?).map(ColumnarValue::Array)
    }
}
