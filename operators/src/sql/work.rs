//! What a call asks to be done to each row: its steps, and the columns that go in and come out.

use std::fmt;
use std::sync::Arc;

use arrow::array::{ArrayRef, AsArray, ListArray, RecordBatch};
use arrow::compute::{cast, is_null};
use arrow::datatypes::DataType;
use datafusion::common::{ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use pipeline_audio::{Channel, FeatureKind, Features};
use pipeline_datasets::column;
use pipeline_datasets::output::table::features_field;
use pipeline_flow::{StepSpec, preset};
use serde_json::{Value, json};

use super::clip;
use super::function::Function;
use super::models::{self, Catalog};
use crate::chain::Chain;
use crate::engine::Engine;
use crate::error::Error;
use crate::layout::FEATURES;
use crate::step::Step;
use crate::steps::info::AudioInfo;
use crate::steps::vad::{SpeechSpans, Vad};

pub(super) const TRANSCRIPT: &str = "transcript";

#[derive(Debug, Clone)]
pub(super) enum Work {
    Info,
    Decode(Features),
    Vad(Vad),
    Infer(Arc<Chain>),
}

impl Work {
    /// `options` are the arguments after the audio; `None` for one that is not a constant.
    pub(super) fn of(
        function: Function,
        options: &[Option<&ScalarValue>],
        catalog: &Catalog,
    ) -> Result<Self> {
        let advice = || format!("write it as {}, with constant options", function.usage());
        let misused = || plan_datafusion_err!("{}", advice());
        let options = options.iter().map(|option| option.map(ToString::to_string));
        let options: Vec<String> = options.collect::<Option<_>>().ok_or_else(misused)?;
        let option = |index: usize| options.get(index).map(String::as_str);
        let features = match (function, options.len()) {
            (Function::AudioInfo, 0) => return Ok(Self::Info),
            (Function::Vad, _) => {
                let vad = Vad::with_settings(&vad_settings(&options).ok_or_else(misused)?);
                return vad.map(Self::Vad).map_err(|error| plan_datafusion_err!("{error}"));
            }
            (Function::Infer | Function::Transcribe, ..=1) => {
                let Some(chain) = catalog.get(option(0)) else {
                    return plan_err!("{}; in your own session, load the model first", advice());
                };
                let fields = models::fields(&chain);
                let transcript = fields.find(TRANSCRIPT).map(|(_, field)| field.data_type());
                if function == Function::Transcribe && transcript != Some(&DataType::Utf8) {
                    return plan_err!("this model gives no {TRANSCRIPT}; use infer");
                }
                return Ok(Self::Infer(chain));
            }
            (Function::DecodeError, 0) | (Function::Decode, ..=2) => {
                let mut features = Features::waveform();
                match option(0) {
                    Some("native") => features.sample_rate = None,
                    Some(rate) => features.sample_rate = Some(rate.parse().map_err(|_| misused())?),
                    None => {}
                }
                if let Some(channel) = option(1).filter(|&channel| channel != "mean") {
                    features.channel = Channel::Index(channel.parse().map_err(|_| misused())?);
                }
                Ok(features)
            }
            (Function::Fbank, ..=2) => {
                let name = Function::presets().find(|&name| name == option(0).unwrap_or("kaldi"));
                let named = name.and_then(|name| preset::named(name).ok()).ok_or_else(misused)?;
                let features = preset::features(named);
                let bands = option(1).map_or(Ok(features.dim()), str::parse);
                features.with_dim(bands.map_err(|_| misused())?)
            }
            _ => return Err(misused()),
        };
        let checked = features.and_then(|features| features.validate().map(|()| features));
        checked
            .map(Self::Decode)
            .map_err(|error| plan_datafusion_err!("{}: {error}", function.name()))
    }

    pub(super) fn data_type(&self) -> DataType {
        match self {
            Self::Info => DataType::Struct(AudioInfo::fields()),
            Self::Vad(_) => SpeechSpans::data_type(),
            Self::Infer(chain) => DataType::Struct(models::fields(chain)),
            Self::Decode(features) if features.kind == FeatureKind::Waveform => {
                DataType::new_list(DataType::Float32, false)
            }
            Self::Decode(features) => features_field(features.dim()).data_type().clone(),
        }
    }

    pub(super) fn chain(&self, engine: &Engine) -> Result<Arc<Chain>> {
        let step = match self {
            Self::Info => StepSpec::Use { name: AudioInfo::NAME.into(), settings: ().into() },
            Self::Vad(vad) => {
                StepSpec::Use { name: SpeechSpans::NAME.into(), settings: json!(vad) }
            }
            Self::Decode(features) => StepSpec::Decode(features.clone()),
            Self::Infer(chain) => return Ok(Arc::clone(chain)),
        };
        engine.chain_without_models(&[step]).map(Arc::new).map_err(Error::through_plan)
    }

    /// A call's first argument, as the rows that its chain takes.
    pub(super) fn rows(&self, source: &ArrayRef) -> Result<RecordBatch> {
        match self {
            Self::Infer(chain) => models::rows(chain, source),
            Self::Info | Self::Decode(_) | Self::Vad(_) => clip::rows(source),
        }
    }

    /// The call's values, which are null where it failed, and its errors.
    pub(super) fn columns(&self, results: &RecordBatch) -> Result<[ArrayRef; 2]> {
        let errors = || cast(&results[column::ERROR], &DataType::Utf8);
        match (self, self.data_type()) {
            (Self::Infer(chain), _) => Ok([models::results(chain, results)?, errors()?]),
            (Self::Vad(_), _) => Ok([Arc::clone(results.column(0)), errors()?]),
            (Self::Decode(_), DataType::List(item)) => {
                let errors = errors()?;
                let lists = results[FEATURES].as_list::<i32>();
                let mut items = Arc::clone(lists.values());
                if item.data_type() == &DataType::Float32 {
                    items = Arc::clone(items.as_fixed_size_list().values());
                }
                let valid = Some(is_null(&errors)?.values().clone().into());
                let values = ListArray::try_new(item, lists.offsets().clone(), items, valid)?;
                Ok([Arc::new(values), errors])
            }
            _ => {
                let info = results.column(0);
                Ok([Arc::clone(info), Arc::clone(&info.as_struct()[column::ERROR])])
            }
        }
    }
}

/// The settings of a call of `vad`. `NULL` leaves one at its default.
fn vad_settings(options: &[String]) -> Option<Value> {
    let mut settings = serde_json::Map::new();
    for (index, option) in options.iter().enumerate().filter(|(_, option)| *option != "NULL") {
        let by_place = || Some((*["min_seconds", "max_seconds"].get(index)?, option.as_str()));
        let (key, number) = option.split_once('=').or_else(by_place)?;
        settings.insert(key.trim().replace('-', "_"), Value::Number(number.trim().parse().ok()?));
    }
    Some(settings.into())
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Info => f.write_str("info"),
            Self::Vad(vad) => write!(f, "vad {vad}"),
            Self::Infer(chain) => {
                f.write_str(&Vec::from_iter(chain.models().map(ToString::to_string)).join(" then "))
            }
            Self::Decode(features) => features.fmt(f),
        }
    }
}
