//! What a model's rows came to, and whether they came to the same under another placement.

use std::collections::BTreeMap;
use std::fmt;

use anyhow::{Result, ensure};
use pipeline_operators::inference::{Finished, ModelInfo};
use pipeline_operators::{Device, Precision};
use serde::Serialize;
use serde_json::{Value, json};

use super::record::Verdict;
use super::sketch::CountSketch;
use crate::record::Status;

const TOLERANCE: f64 = 1e-3;

/// By each row's name.
pub(crate) type Outputs = BTreeMap<String, Output>;

/// Then no rounding excuses a different output.
pub(crate) fn is_exact(device: Device, dtype: Option<Precision>) -> bool {
    device == Device::Cpu && dtype.is_none_or(|dtype| dtype == Precision::F32)
}

/// Frames are not compared, so a benchmark that compares results could not vouch for them.
pub(crate) fn check_comparable(infos: &[ModelInfo]) -> Result<()> {
    ensure!(
        infos.iter().all(|info| !info.makes_frames),
        "a model that makes pictures or videos is measured by `pipeline bench throughput`"
    );
    Ok(())
}

pub(crate) struct Output {
    /// Null is a failure.
    values: Value,
    audio: Option<CountSketch>,
}

impl Output {
    /// It reads every sample.
    pub(crate) fn of(row: Finished) -> Self {
        let values =
            if row.error.is_none() { json!([row.values, row.audio_s]) } else { Value::Null };
        Self { values, audio: row.samples.map(|samples| CountSketch::of(&samples)) }
    }

    /// `None` is a failure.
    pub(super) fn of_audio(audio: Option<CountSketch>) -> Self {
        Self { values: audio.as_ref().map_or(Value::Null, |_| json!([])), audio }
    }
}

#[derive(Debug, Serialize)]
pub(crate) struct Agreement {
    /// The index of the result that it was checked against.
    against: usize,
    rows: usize,
    equal: usize,
    #[serde(flatten)]
    pub(crate) audio: Option<AudioAgreement>,
    #[serde(skip)]
    first_differing: Option<String>,
}

#[derive(Debug, Default, Serialize)]
pub(crate) struct AudioAgreement {
    /// The waveforms that could be compared: they are as long as each other, and finite.
    pub(crate) same_length: usize,
    /// Among those, the largest difference, as a share of its waveform.
    pub(crate) largest_difference: Option<f64>,
}

impl Agreement {
    /// Over the rows that both have.
    pub(crate) fn of(ours: &Outputs, theirs: &Outputs, against: usize) -> Self {
        let mut all = Self { against, rows: 0, equal: 0, audio: None, first_differing: None };
        for (name, ours) in ours {
            let Some(theirs) = theirs.get(name) else { continue };
            let mut is_equal = is_alike(&ours.values, &theirs.values);
            if let Some((ours, theirs)) = ours.audio.as_ref().zip(theirs.audio.as_ref()) {
                let (audio, distance) = (all.audio.get_or_insert_default(), ours.distance(theirs));
                audio.same_length += usize::from(distance.is_some());
                audio.largest_difference =
                    audio.largest_difference.into_iter().chain(distance).reduce(f64::max);
                is_equal &= distance.is_some_and(|distance| distance <= TOLERANCE);
            }
            (all.rows, all.equal) = (all.rows + 1, all.equal + usize::from(is_equal));
            if !is_equal {
                all.first_differing.get_or_insert_with(|| name.clone());
            }
        }
        all
    }

    /// What is wrong, where outputs must be the same as `other`'s.
    pub(crate) fn fault(&self, other: &str) -> Option<String> {
        let (count, rows, name) =
            (self.rows - self.equal, self.rows, self.first_differing.as_ref()?);
        Some(format!("{count} of {rows} outputs differ from {other}'s; the first is {name}"))
    }
}

/// The outputs that later results are checked against, with their result's index and name.
#[derive(Default)]
pub(crate) struct Reference(Option<(usize, String, Outputs)>);

impl Reference {
    /// The first outputs become the reference, and so do later ones that agree and have more rows.
    pub(crate) fn check(
        &mut self,
        (index, name): (usize, String),
        outputs: Outputs,
        is_exact: bool,
    ) -> (Option<Agreement>, Verdict) {
        let Some((against, other, theirs)) = &self.0 else {
            self.0 = Some((index, name, outputs));
            return Default::default();
        };
        let agreement = Agreement::of(&outputs, theirs, *against);
        let fault = agreement.fault(other).filter(|_| is_exact);
        if fault.is_none() && outputs.len() > theirs.len() {
            self.0 = Some((index, name, outputs));
        }
        (Some(agreement), fault.map(|it| Verdict::new(Status::Error, it)).unwrap_or_default())
    }
}

impl fmt::Display for Agreement {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}/{}", self.equal, self.rows)?;
        match self.audio.as_ref().and_then(|audio| audio.largest_difference) {
            Some(share) if share > TOLERANCE => write!(f, " ({:.1}%)", 100.0 * share),
            _ => Ok(()),
        }
    }
}

fn is_alike(a: &Value, b: &Value) -> bool {
    match (a, b) {
        (Value::Array(a), Value::Array(b)) => {
            a.len() == b.len() && a.iter().zip(b).all(|(a, b)| is_alike(a, b))
        }
        (Value::Object(a), Value::Object(b)) => {
            a.keys().eq(b.keys()) && a.values().zip(b.values()).all(|(a, b)| is_alike(a, b))
        }
        _ => match a.as_f64().zip(b.as_f64()).filter(|_| a.is_f64()) {
            Some((a, b)) => (a - b).abs() <= TOLERANCE * a.abs().max(b.abs()).max(0.1),
            None => a == b,
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_floats_may_differ_and_only_by_rounding() {
        let of = |rows: [Value; 5]| {
            let outputs = rows.map(|values| Output { values, audio: None });
            ["a", "b", "c", "d", "e"].map(String::from).into_iter().zip(outputs).collect()
        };
        let ours: Outputs =
            of([json!({"x": [1.0]}), json!(1.0), json!("text"), json!(100_000), json!(null)]);
        let mut theirs: Outputs =
            of([json!({"x": [1.0001]}), json!(1.01), json!("Text"), json!(100_001), json!(0)]);
        let fault = Agreement::of(&ours, &theirs, 0).fault("serial").unwrap();
        assert_eq!(fault, "4 of 5 outputs differ from serial's; the first is b");
        theirs.retain(|name, _| name == "a");
        assert_eq!(Agreement::of(&ours, &theirs, 0).to_string(), "1/1");
    }
}
