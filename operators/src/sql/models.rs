//! Models in SQL. They are loaded before planning, since only they know the types of their outputs.

use std::collections::BTreeMap;
use std::sync::Arc;

use arrow::array::{ArrayRef, LargeStringArray, RecordBatch, StructArray, new_null_array};
use arrow::compute::cast;
use arrow::datatypes::{DataType, Field, Fields};
use datafusion::error::Result as PlanResult;
use parking_lot::Mutex;
use pipeline_datasets::column;
use pipeline_datasets::input::column::WARNING;
use pipeline_flow::{Model, StepSpec};
use pipeline_runtime::models::data_type;
use pipeline_stage::ModelSpec;

use super::clip;
use crate::chain::{Chain, check_options};
use crate::columns::{batch, named, set, with_column};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::row_columns::outputs_of;
use crate::steps::infer::{GENERATED, MEDIA};

const AUDIO: &str = "audio";

/// The models that a session's calls may run.
#[derive(Debug)]
pub(super) struct Catalog {
    engine: Engine,
    /// A call that names no model runs all of these. There is at least one.
    defaults: Vec<Model>,
    seed: u64,
    /// The key is the name that a call gives, or `None` where it gives none.
    loaded: Mutex<BTreeMap<Option<String>, Arc<Chain>>>,
}

impl Catalog {
    pub(super) fn new(engine: Engine, mut defaults: Vec<Model>, seed: u64) -> Self {
        if defaults.is_empty() {
            defaults.push(Model::from(&ModelSpec::new("whisper")));
        }
        Self { engine, defaults, seed, loaded: Mutex::default() }
    }

    pub(super) fn get(&self, name: Option<&str>) -> Option<Arc<Chain>> {
        self.loaded.lock().get(&name.map(String::from)).cloned()
    }

    pub(super) async fn load(&self, names: Vec<Option<String>>) -> Result<()> {
        let mut loaded = self.loaded.lock().clone();
        for name in names {
            if loaded.contains_key(&name) {
                continue;
            }
            let (first, models) = self.models_called(name.as_deref());
            let steps = Vec::from_iter(models.into_iter().map(StepSpec::Model));
            let chain = self.engine.load_part(&steps, first, self.seed).await?;
            if let Some(infer) = chain.models().find(|infer| infer.info.makes_rows) {
                return Err(Error::Settings(format!(
                    "{} makes rows, and a function in SQL gives one value for each row; run it in a job",
                    infer.spec.name
                )));
            }
            loaded.insert(name, Arc::new(chain));
        }
        check_options(loaded.values().flat_map(|chain| chain.models()))?;
        self.loaded.lock().extend(loaded);
        Ok(())
    }

    /// The number of the first one's placement, and the models. A named model is set and placed as
    /// the default of that name is, or else as the first.
    fn models_called(&self, name: Option<&str>) -> (usize, Vec<Model>) {
        let Some(name) = name else { return (0, self.defaults.clone()) };
        let name = ModelSpec::new(name).name;
        let index = self.defaults.iter().position(|model| model.name == name).unwrap_or(0);
        (index, vec![Model { name, ..self.defaults[index].clone() }])
    }
}

/// The fields of the struct that `infer` gives.
pub(super) fn fields(chain: &Chain) -> Fields {
    let mut fields: Vec<Field> = Vec::new();
    for (name, kind) in chain.models().flat_map(|infer| &infer.info.outputs) {
        fields.retain(|field| field.name() != name);
        fields.push(Field::new(name, data_type(kind), true));
    }
    fields.extend(chain.makes_audio().then(|| Field::new(AUDIO, DataType::LargeBinary, true)));
    fields.extend(chain.makes_frames().then(|| Field::new(MEDIA, DataType::LargeBinary, true)));
    fields.extend([column::ERROR, WARNING].map(|name| Field::new(name, DataType::Utf8, true)));
    fields.into()
}

/// Clips or prompts, as the rows that a chain takes. Each is its own id.
pub(super) fn rows(chain: &Chain, source: &ArrayRef) -> PlanResult<RecordBatch> {
    let none = new_null_array(&DataType::LargeUtf8, source.len());
    if chain.file_features().is_some() {
        let clips = clip::rows(source)?;
        let clips = with_column(&clips, column::ID, Arc::clone(&clips[column::PATH]))?;
        return with_column(&clips, column::TEXT, none);
    }
    let text = cast(source, &DataType::LargeUtf8)?;
    let errors = (0..text.len()).map(|row| text.is_null(row).then_some("the text is missing"));
    let mut columns = named(&clip::rows(&none)?);
    set(&mut columns, column::ERROR, Arc::new(LargeStringArray::from_iter(errors)));
    set(&mut columns, column::ID, Arc::clone(&text));
    set(&mut columns, column::TEXT, text);
    batch(columns)
}

pub(super) fn results(chain: &Chain, inferred: &RecordBatch) -> PlanResult<ArrayRef> {
    let fields = fields(chain);
    let outputs = batch([outputs_of(inferred), named(inferred)].concat())?;
    let column = |field: &Arc<Field>| {
        let name = if field.name() == AUDIO { GENERATED } else { field.name() };
        cast(&outputs[name], field.data_type())
    };
    let columns = fields.iter().map(column).collect::<std::result::Result<_, _>>()?;
    Ok(Arc::new(StructArray::try_new(fields, columns, None)?))
}
