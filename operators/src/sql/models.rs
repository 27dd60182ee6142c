//! Models in SQL. They are loaded before planning, since only they know the types of their outputs.

use std::collections::HashMap;
use std::ops::ControlFlow;
use std::sync::Arc;

use arrow::array::{ArrayRef, LargeStringArray, RecordBatch, StructArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::error::Result as PlanResult;
use datafusion::sql::parser::{CopyToSource, Statement};
use datafusion::sql::sqlparser::ast::{
    Expr, FunctionArg, FunctionArgExpr, FunctionArguments, visit_expressions,
};
use pipeline_audio::Channel;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_stage::ModelSpec;

use super::clip;
use super::functions::Function;
use crate::chain::{Chain, check_options};
use crate::columns::{batch, named, set};
use crate::engine::Engine;
use crate::error::Result;
use crate::row_columns::outputs_of;
use crate::steps::infer::{GENERATED, MEDIA, data_type};
use pipeline_flow::StepSpec;

const AUDIO: &str = "audio";

/// By the name that a call gives, or `None` where it gives none.
pub(super) type Catalog = HashMap<Option<String>, Arc<Chain>>;

/// Adds the models that a statement calls for.
pub(super) fn find_names(statement: &Statement, names: &mut Vec<Option<String>>) {
    let mut note = |expr: &Expr| {
        if let Expr::Function(call) = expr
            && let FunctionArguments::List(arguments) = &call.args
            && Function::MODELS
                .iter()
                .any(|it| call.name.to_string().trim_matches('"').eq_ignore_ascii_case(it.name()))
        {
            let name = match &arguments.args[..] {
                [_] => Some(None),
                [_, FunctionArg::Unnamed(FunctionArgExpr::Expr(Expr::Value(name)))] => {
                    name.value.clone().into_string().map(Some)
                }
                _ => None,
            };
            names.extend(name.filter(|name| !names.contains(name)));
        }
        ControlFlow::<()>::Continue(())
    };
    match statement {
        Statement::Statement(inner) => _ = visit_expressions(inner, &mut note),
        Statement::Explain(explain) => find_names(&explain.statement, names),
        Statement::CopyTo(copy) => {
            if let CopyToSource::Query(query) = &copy.source {
                _ = visit_expressions(query, &mut note);
            }
        }
        _ => {}
    }
}

/// A call that names no model gets `defaults`, and one that does gets the first one's settings.
pub(super) async fn load(
    names: Vec<Option<String>>,
    defaults: &[ModelSpec],
    seed: u64,
    engine: &Engine,
) -> Result<Catalog> {
    let (mut catalog, settings) =
        (Catalog::new(), defaults.first().cloned().unwrap_or(ModelSpec::new("whisper")));
    for name in names {
        let specs = match &name {
            Some(name) => vec![settings.clone().renamed(name)],
            None if defaults.is_empty() => vec![settings.clone()],
            None => defaults.to_vec(),
        };
        let steps = Vec::from_iter(specs.iter().map(StepSpec::from));
        catalog.insert(name, Arc::new(engine.load_chain(&steps, seed, Channel::Mean, None).await?));
    }
    check_options(catalog.values().flat_map(|chain| chain.models()))?;
    Ok(catalog)
}

/// Of the struct that `infer` gives.
pub(super) fn fields(chain: &Chain) -> Fields {
    let mut fields: Vec<Field> = Vec::new();
    for (name, kind) in chain.models().flat_map(|infer| &infer.info.outputs) {
        fields.retain(|field| field.name() != name);
        fields.push(Field::new(name, data_type(*kind), true));
    }
    fields.extend(chain.makes_audio().then(|| Field::new(AUDIO, DataType::LargeBinary, true)));
    fields.extend(chain.makes_frames().then(|| Field::new(MEDIA, DataType::LargeBinary, true)));
    fields.extend([column::ERROR, WARNING].map(|name| Field::new(name, DataType::Utf8, true)));
    fields.into()
}

/// Clips or prompts, as the rows that a chain takes. Each is its own id.
pub(super) fn rows(chain: &Chain, source: &ArrayRef) -> PlanResult<RecordBatch> {
    let none = new_null_array(&DataType::LargeUtf8, source.len());
    let is_text = chain.file_features().is_none();
    let clips = clip::rows(if is_text { &none } else { source })?;
    let (mut columns, mut id, mut text) = (named(&clips), Arc::clone(&clips[column::PATH]), none);
    if is_text {
        text = cast(source, &DataType::LargeUtf8)?;
        id = Arc::clone(&text);
        let errors = (0..text.len()).map(|row| text.is_null(row).then_some("the text is missing"));
        set(&mut columns, column::ERROR, Arc::new(LargeStringArray::from_iter(errors)));
    }
    set(&mut columns, column::ID, id);
    set(&mut columns, column::TEXT, text);
    batch(columns)
}

pub(super) fn results(chain: &Chain, inferred: &RecordBatch) -> PlanResult<ArrayRef> {
    let (fields, outputs) =
        (fields(chain), batch([outputs_of(inferred), named(inferred)].concat())?);
    let column = |field: &Arc<Field>| {
        let name = if field.name() == AUDIO { GENERATED } else { field.name() };
        cast(&outputs[name], field.data_type())
    };
    let columns = fields.iter().map(column).collect::<std::result::Result<_, _>>()?;
    Ok(Arc::new(StructArray::try_new(fields, columns, None)?))
}
