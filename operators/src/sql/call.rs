//! What a call of one of our functions asks for.

use std::fmt;

use arrow::datatypes::DataType;
use datafusion::common::{DFSchema, ScalarValue, plan_datafusion_err, plan_err};
use datafusion::error::Result;
use datafusion::logical_expr::{Expr, ExprSchemable};
use pipeline_audio::{Channel, FeatureKind, Features};
use pipeline_datasets::output::table::features_field;

use super::functions::{Function, Marker};
use super::models;
use crate::chain::Chain;
use crate::steps::info::AudioInfo;

pub(super) const TRANSCRIPT: &str = "transcript";

/// What is done to each file.
#[derive(Debug, Clone)]
pub(super) enum Work {
    Info,
    Decode(Features),
    Infer(std::sync::Arc<Chain>),
}

impl Work {
    /// `options` are the arguments after the audio; `None` for one that is not a constant.
    pub(super) fn of(marker: &Marker, options: &[Option<&ScalarValue>]) -> Result<Self> {
        let function = marker.function;
        let misused =
            || plan_datafusion_err!("write it as {}, with constant options", function.usage());
        let options = options.iter().map(|option| option.map(ToString::to_string));
        let options: Vec<String> = options.collect::<Option<_>>().ok_or_else(misused)?;
        let option = |index: usize| options.get(index).map(String::as_str);
        let features = match (function, options.len()) {
            (Function::AudioInfo, 0) => return Ok(Self::Info),
            (Function::Infer | Function::Transcribe, ..=1) => {
                let chain = marker.catalog.get(&options.first().cloned()).ok_or_else(misused)?;
                let transcript =
                    models::fields(chain).find(TRANSCRIPT).map(|(_, it)| it.data_type().clone());
                if function == Function::Transcribe && transcript != Some(DataType::Utf8) {
                    return plan_err!("this model gives no {TRANSCRIPT}; use infer");
                }
                return Ok(Self::Infer(chain.clone()));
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
                let features = match option(0) {
                    None | Some("kaldi") => Features::kaldi(),
                    Some("lhotse") => Features::lhotse(),
                    Some("ludwig") => Features::ludwig(),
                    Some("mfcc") => Features::mfcc(),
                    Some("whisper") => Features::whisper(),
                    Some("librosa") => Features::librosa(),
                    Some(_) => return Err(misused()),
                };
                let bands =
                    option(1).map_or(Ok(features.dim()), str::parse).map_err(|_| misused())?;
                features.with_dim(bands)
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
            Self::Infer(chain) => DataType::Struct(models::fields(chain)),
            Self::Decode(features) if features.kind == FeatureKind::Waveform => {
                DataType::new_list(DataType::Float32, false)
            }
            Self::Decode(features) => features_field(features.dim()).data_type().clone(),
        }
    }
}

impl fmt::Display for Work {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Info => f.write_str("info"),
            Self::Infer(chain) => f.write_str(
                &chain.models().map(ToString::to_string).collect::<Vec<_>>().join(" then "),
            ),
            Self::Decode(features) => features.fmt(f),
        }
    }
}

pub(super) struct Call {
    pub(super) work: Work,
    /// Paths or clips.
    pub(super) source: Expr,
    /// It is the error that is read, and not the result.
    pub(super) reads_error: bool,
}

impl Call {
    /// `None` if `expr` is no call of ours. Calls inside one another become one.
    pub(super) fn of(expr: &Expr, schema: &DFSchema) -> Result<Option<Self>> {
        let Some((marker, [source, options @ ..])) = Marker::of(expr) else { return Ok(None) };
        let function = marker.function;
        let options: Vec<_> = options.iter().map(Expr::as_literal).collect();
        let (work, reads_error) = (Work::of(marker, &options)?, function == Function::DecodeError);
        let call = match (Function::of(source), Self::of(source, schema)?, work) {
            (Some((Function::Decode | Function::Fbank, _)), Some(inner), _) if reads_error => {
                Self { reads_error, ..inner }
            }
            (
                Some((Function::Decode, _)),
                Some(Self { work: Work::Decode(samples), source, .. }),
                Work::Decode(mut features),
            ) => {
                (features.sample_rate, features.channel) = (samples.sample_rate, samples.channel);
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
