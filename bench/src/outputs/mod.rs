//! What a flow's rows came to, and whether they came to the same under another placement.

mod fingerprint;
mod sketch;

use std::collections::BTreeMap;
use std::fmt;

use anyhow::Result;
use pipeline_flow::Flow;
use pipeline_operators::RowResult;
use pipeline_record::{Record, Row, Status};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};

pub(crate) use self::fingerprint::Fingerprint;
use self::fingerprint::Likeness;
pub(crate) use self::sketch::CountSketch;

const TOLERANCE: f64 = 1e-3;
const SAMPLING: &str = "The model's outputs differ from run to run even in one placement, as when \
    it samples, so a placement whose outputs differ is no error.";

/// What a model made of one row.
pub(crate) struct Output {
    /// Null is a failure.
    values: Value,
    audio: Option<CountSketch>,
}

impl Output {
    /// It reads every sample.
    pub(crate) fn of(row: RowResult) -> Self {
        let values =
            if row.error.is_none() { json!([row.values, row.audio_s]) } else { Value::Null };
        Self { values, audio: row.samples.map(|samples| CountSketch::of(&samples)) }
    }

    /// `None` is a failure.
    pub(crate) fn of_audio(audio: Option<CountSketch>) -> Self {
        Self { values: audio.as_ref().map_or(Value::Null, |_| json!([])), audio }
    }
}

/// The outputs of one pass, by each row's name.
pub(crate) type RowOutputs = BTreeMap<String, Output>;

/// All that is kept of one placement's outputs.
#[derive(Default, Serialize, Deserialize)]
pub(crate) struct Outputs {
    /// The features of one epoch, for a flow that ends in batches.
    pub(crate) features: Vec<Fingerprint>,
    /// Whether it computed in f32 on a CPU, so that no rounding excuses a different output.
    pub(crate) is_exact: bool,
    #[serde(skip)]
    rows: RowOutputs,
    /// Whether two of its own passes gave other outputs.
    varies: bool,
    /// With fewer than two, nothing says whether it varies.
    passes: usize,
}

impl Outputs {
    /// Compares a pass with the one before it, and keeps it in that one's place.
    pub(crate) fn add_pass(&mut self, rows: RowOutputs) {
        // A row that fails now and then says nothing of sampling.
        let succeeded = |output: &Output| !output.values.is_null();
        self.rows.retain(|name, before| succeeded(before) && rows.get(name).is_some_and(succeeded));
        self.varies |= Agreement::of(&rows, &self.rows, 0).first_differing.is_some();
        self.rows = rows;
        self.passes += 1;
    }

    /// The next pass is then compared with none.
    pub(crate) fn take_last_pass(&mut self) -> RowOutputs {
        std::mem::take(&mut self.rows)
    }
}

#[derive(Debug, Serialize)]
struct Agreement {
    /// The index of the result that it was checked against.
    against: usize,
    rows: usize,
    equal: usize,
    #[serde(flatten)]
    audio: Option<AudioAgreement>,
    #[serde(skip)]
    first_differing: Option<String>,
}

#[derive(Debug, Default, Serialize)]
struct AudioAgreement {
    /// The waveforms that could be compared: they are as long as each other, and finite.
    same_length: usize,
    /// Among those, the largest difference, as a share of its waveform.
    largest_difference: Option<f64>,
}

impl Agreement {
    /// Compares the rows that both have.
    fn of(ours: &RowOutputs, theirs: &RowOutputs, against: usize) -> Self {
        let mut all = Self { against, rows: 0, equal: 0, audio: None, first_differing: None };
        for (name, ours) in ours {
            let Some(theirs) = theirs.get(name) else { continue };
            let mut is_equal = is_alike(&ours.values, &theirs.values);
            if let Some((ours, theirs)) = ours.audio.as_ref().zip(theirs.audio.as_ref()) {
                let audio = all.audio.get_or_insert_default();
                let distance = ours.distance(theirs);
                audio.same_length += usize::from(distance.is_some());
                audio.largest_difference =
                    audio.largest_difference.into_iter().chain(distance).reduce(f64::max);
                is_equal &= distance.is_some_and(|distance| distance <= TOLERANCE);
            }
            all.rows += 1;
            all.equal += usize::from(is_equal);
            if !is_equal {
                all.first_differing.get_or_insert_with(|| name.clone());
            }
        }
        all
    }

    /// What is wrong, where outputs must be the same as `other`'s.
    fn fault(&self, other: &str) -> Option<String> {
        let first = self.first_differing.as_ref()?;
        let differing = self.rows - self.equal;
        Some(format!(
            "{differing} of {} outputs differ from {other}'s; the first is {first}",
            self.rows
        ))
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

/// The outputs that later results are checked against.
#[derive(Default)]
pub(crate) struct References {
    /// Each has its result's index. There is one that is exact, and one that is not, at most.
    kept: Vec<(usize, Outputs)>,
    /// The least close that any features came.
    likeness: Option<Likeness>,
}

impl References {
    /// Compares a row with the `earlier` ones, and makes it an error if it differs and must not.
    pub(crate) fn check(
        &mut self,
        earlier: &[Row],
        row: &mut Row,
        mut outputs: Outputs,
        flow: &Flow,
    ) -> Result<()> {
        if !row.is_ok() {
            return Ok(());
        }
        let alike = self.kept.iter().position(|(_, kept)| kept.is_exact == outputs.is_exact);
        // A CPU and a GPU draw different random weights.
        let has_real_weights = flow.models().all(|model| !model.random_weights);
        if let Some((against, theirs)) = self.kept.get(alike.unwrap_or(0))
            && (alike.is_some() || has_real_weights)
        {
            let other = &earlier[*against].name;
            if theirs.features.is_empty() {
                let agreement = Agreement::of(&outputs.rows, &theirs.rows, *against);
                row.add(&json!({"agreement": agreement, "same": agreement.to_string()}))?;
                // Only the reference's own passes can excuse a difference. A later placement that
                // varies, where a simpler one does not, has a fault such as a race between streams.
                let is_steady = theirs.passes > 1 && !theirs.varies;
                let must_agree = alike.is_some() && theirs.is_exact && is_steady;
                if let Some(fault) = agreement.fault(other).filter(|_| must_agree) {
                    row.fail(Status::Error, fault);
                }
            } else {
                match fingerprint::compare(&theirs.features, &outputs.features) {
                    Ok(likeness) => self.likeness = self.likeness.max(Some(likeness)),
                    Err(position) => refuse_features(row, other, position),
                }
            }
        }
        match alike.map(|place| &mut self.kept[place]) {
            None => self.kept.push((earlier.len(), outputs)),
            Some(kept) if row.is_ok() && outputs.rows.len() > kept.1.rows.len() => {
                outputs.varies = kept.1.varies;
                *kept = (earlier.len(), outputs);
            }
            Some(_) => {}
        }
        Ok(())
    }

    /// Says what the comparisons found.
    pub(crate) fn describe(&self, record: &mut Record) -> Result<()> {
        if self.kept.iter().any(|(_, outputs)| !outputs.rows.is_empty()) {
            let varies = self.kept.iter().any(|(_, outputs)| outputs.varies);
            record.notes.extend(varies.then(|| SAMPLING.into()));
            record.add(&json!({"outputs_vary": varies}))?;
        }
        let Some(likeness) = self.likeness else { return Ok(()) };
        if record.succeeded() {
            let how = match likeness {
                Likeness::BitForBit => "bit for bit",
                Likeness::WithinRounding => "within rounding",
            };
            let finding = format!("All modes that ran delivered the same values, {how}.");
            record.description.findings.push(finding);
        }
        record.add(&json!({"agreement": likeness}))
    }
}

/// Wrong features have no rate.
fn refuse_features(row: &mut Row, other: &str, position: usize) {
    let message = format!(
        "its values differ from {other}'s, first at row {} of the epoch; do all processes see the same files?",
        position + 1
    );
    row.fail(Status::Error, message);
    row.set_trials(Vec::new());
}

#[cfg(test)]
mod tests {
    use pipeline_flow::{Input, Sink, Source};

    use super::*;

    fn rows<const N: usize>(values: [Value; N]) -> RowOutputs {
        let outputs = values.map(|values| Output { values, audio: None });
        ('a'..).map(String::from).zip(outputs).collect()
    }

    #[test]
    fn only_floats_may_differ_and_only_by_rounding() {
        let ours =
            rows([json!({"x": [1.0]}), json!(1.0), json!("text"), json!(100_000), json!(null)]);
        let mut theirs =
            rows([json!({"x": [1.0001]}), json!(1.01), json!("Text"), json!(100_001), json!(0)]);
        let fault = Agreement::of(&ours, &theirs, 0).fault("serial").unwrap();
        assert_eq!(fault, "4 of 5 outputs differ from serial's; the first is b");
        theirs.retain(|name, _| name == "a");
        assert_eq!(Agreement::of(&ours, &theirs, 0).to_string(), "1/1");
    }

    #[test]
    fn only_a_reference_that_differs_from_itself_excuses_a_difference() {
        let flow = Flow::new(Source::new(Input::Path("any".into())), [], Sink::Rows);
        let second_status = |placements: [[i32; 2]; 2]| {
            let mut references = References::default();
            let mut results = Vec::new();
            for passes in placements {
                let mut outputs = Outputs { is_exact: true, ..Outputs::default() };
                passes.into_iter().for_each(|value| outputs.add_pass(rows([json!(value)])));
                let mut row = Row::default();
                references.check(&results, &mut row, outputs, &flow).unwrap();
                results.push(row);
            }
            results[1].status
        };
        assert_eq!(second_status([[1, 1], [1, 1]]), Status::Ok);
        assert_eq!(second_status([[1, 1], [2, 2]]), Status::Error);
        assert_eq!(second_status([[1, 1], [2, 3]]), Status::Error);
        assert_eq!(second_status([[1, 2], [3, 4]]), Status::Ok);
    }
}
