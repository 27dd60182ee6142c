//! A SQL function that is described by plain data: its names, its types and its work on arrays.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use arrow::array::ArrayRef;
use arrow::datatypes::{DataType, Field, FieldRef};
use datafusion::common::{ScalarValue, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{
    ColumnarValue, ReturnFieldArgs, ScalarFunctionArgs, ScalarUDFImpl, Signature, TypeSignature,
    Volatility,
};

/// What a function accepts.
#[derive(Debug, Clone, Copy)]
pub(super) struct Parameters {
    /// What follows the function's name in the message for a wrong call.
    pub(super) usage: &'static str,
    /// Whether arguments of these types make a right call.
    pub(super) accepts: fn(&[&DataType]) -> bool,
}

impl Parameters {
    /// Refuses a wrong call of the function that has this `name`.
    pub(super) fn check(self, name: &str, arguments: &[DataType]) -> Result<()> {
        let kinds = Vec::from_iter(arguments.iter().map(value_type));
        if (self.accepts)(&kinds) {
            return Ok(());
        }
        let given = Vec::from_iter(kinds.iter().map(ToString::to_string)).join(", ");
        plan_err!("write it as {name}{}; it was given ({given})", self.usage)
    }
}

/// Every call passes DataFusion's check, so that a wrong one gets our plainer message.
pub(super) fn any_call() -> Signature {
    let calls = vec![TypeSignature::Nullary, TypeSignature::VariadicAny];
    Signature::one_of(calls, Volatility::Immutable)
}

type CheckOfConstant = fn(&ScalarValue) -> Result<()>;

#[derive(Debug)]
pub(super) struct Scalar {
    name: &'static str,
    aliases: Vec<String>,
    parameters: Parameters,
    result_type: DataType,
    work: fn(&[ArrayRef]) -> Result<ArrayRef>,
    signature: Signature,
    /// With the index of the argument that it is for.
    check_of_constant: Option<(usize, CheckOfConstant)>,
}

impl Scalar {
    pub(super) fn new(
        name: &'static str,
        parameters: Parameters,
        result_type: DataType,
        work: fn(&[ArrayRef]) -> Result<ArrayRef>,
    ) -> Self {
        Self {
            name,
            aliases: Vec::new(),
            parameters,
            result_type,
            work,
            signature: any_call(),
            check_of_constant: None,
        }
    }

    /// Has the argument at `index` checked when a call is planned, if it is a constant.
    pub(super) fn with_check_of_constant(self, index: usize, check: CheckOfConstant) -> Self {
        Self { check_of_constant: Some((index, check)), ..self }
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
        self.parameters.check(self.name, arguments).map(|()| self.result_type.clone())
    }

    fn return_field_from_args(&self, call: ReturnFieldArgs<'_>) -> Result<FieldRef> {
        let kinds = Vec::from_iter(call.arg_fields.iter().map(|field| field.data_type().clone()));
        let result_type = self.return_type(&kinds)?;
        if let Some((index, check)) = self.check_of_constant
            && let Some(Some(constant)) = call.scalar_arguments.get(index)
        {
            check(constant)?;
        }
        Ok(Arc::new(Field::new(self.name, result_type, true)))
    }

    fn invoke_with_args(&self, call: ScalarFunctionArgs) -> Result<ColumnarValue> {
        let arrays = call.args.iter().map(|argument| argument.to_array(call.number_rows));
        (self.work)(&arrays.collect::<Result<Vec<_>>>()?).map(ColumnarValue::Array)
    }
}
