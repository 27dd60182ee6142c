//! How much of a measurement's time each step took, and which of them the others waited for.

use anyhow::Result;
use pipeline_flow::{Flow, StepSpec};
use pipeline_operators::StepSummary;
use pipeline_record::{Column, Quantity, Record, Table};
use pipeline_runtime::models::ModelUsage;
use serde::{Deserialize, Serialize};
use serde_json::json;

/// Threads that work for this share of the time are all but saturated.
pub(crate) const SATURATED: f64 = 0.75;

/// One step's part in a measurement.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub(crate) struct StepLoad {
    #[serde(flatten)]
    pub(crate) step: StepSummary,
    /// Its part of the time that all the steps worked, with decoding and writing.
    pub(crate) share: f64,
    /// The part of the measurement in which it worked, as a mean over its threads or replicas.
    pub(crate) busy: f64,
    /// Its place among the flow's models. Any other step runs on the engine's threads.
    #[serde(skip)]
    pub(crate) model: Option<usize>,
}

/// What the steps of a measurement ran on, and for how long.
pub(crate) struct Room<'a> {
    pub(crate) wall_s: f64,
    /// The engine's, over all processes.
    pub(crate) threads: usize,
    /// One for each replica of each model.
    pub(crate) replicas: &'a [ModelUsage],
}

/// `steps` is what the steps of `flow` did, and `other_s` is the time of decoding and writing.
pub(crate) fn loads(
    flow: &Flow,
    steps: &[StepSummary],
    other_s: f64,
    room: &Room<'_>,
) -> Vec<StepLoad> {
    let total_s = other_s + steps.iter().map(|step| step.seconds).sum::<f64>();
    let mut specs = flow.steps.iter().filter(|spec| !matches!(spec, StepSpec::Decode(_)));
    let mut model_numbers = 0..;
    let load = |step: &StepSummary| {
        let model = specs.next().and_then(StepSpec::model).and_then(|_| model_numbers.next());
        let copies = match model {
            Some(model) => room.replicas.iter().filter(|replica| replica.stage == model).count(),
            None => room.threads,
        };
        StepLoad {
            step: step.clone(),
            share: if total_s > 0.0 { step.seconds / total_s } else { 0.0 },
            busy: (step.seconds / (copies.max(1) as f64 * room.wall_s)).min(1.0),
            model,
        }
    };
    steps.iter().map(load).collect()
}

/// What takes most of the engine's threads, if they are saturated. The steps that are no models
/// share them with `others`, each of which has its name and the part of them that it took.
pub(crate) fn thread_limit<'a>(
    loads: &'a [StepLoad],
    others: &[(&'a str, f64)],
) -> Option<&'a str> {
    let steps = loads.iter().filter(|load| load.model.is_none());
    let users =
        steps.map(|load| (load.step.name.as_str(), load.busy)).chain(others.iter().copied());
    let is_saturated = users.clone().map(|(_, busy)| busy).sum::<f64>() > SATURATED;
    users.max_by(|a, b| a.1.total_cmp(&b.1)).filter(|_| is_saturated).map(|(name, _)| name)
}

/// Gives the record the `steps` and the `limiting_step` of its advised result, and a table of the
/// steps if there are several.
pub(crate) fn describe_advised(record: &mut Record) -> Result<()> {
    let advised = record.advised.map(|index| &record.results[index]);
    let field = |name: &str| advised.and_then(|row| row.extra.get(name)).cloned();
    let steps = field("steps").unwrap_or(json!([]));
    let limiting_step = field("limiting_step");
    if let Some(row) = advised.filter(|_| steps.as_array().is_some_and(|steps| steps.len() > 1)) {
        let counts = ["took", "gave", "dropped", "failed"];
        let mut columns = vec![Column::name("step")];
        columns
            .extend(counts.map(|count| Column::new(count, count, Quantity::Count).hiding_zero()));
        columns.extend([
            Column::new("time", "seconds", Quantity::Seconds).minor(),
            Column::new("share", "share", Quantity::Share).essential(),
            Column::new("busy", "busy", Quantity::Share).essential(),
        ]);
        let caption = format!("The steps, with {}:", row.name);
        record.description.tables.insert(0, Table { caption, rows: Some("steps".into()), columns });
    }
    record.add(&json!({"steps": steps, "limiting_step": limiting_step}))
}

#[cfg(test)]
mod tests {
    use pipeline_flow::{Input, Sink, Source};
    use pipeline_operators::ModelSpec;

    use super::*;

    /// The loads of a step, a model with no replica left, and another step, in 10 s on 2 threads.
    fn loads_of(seconds: [f64; 3]) -> Vec<StepLoad> {
        let named = StepSpec::Use { name: "step".into(), settings: json!({}) };
        let specs = [named.clone(), StepSpec::from(&ModelSpec::new("model")), named];
        let flow = Flow::new(Source::new(Input::Path("any".into())), specs, Sink::Rows);
        let summary = |(name, seconds)| {
            let fields = json!({
                "name": name, "took": 1, "gave": 1, "dropped": 0, "failed": 0, "seconds": seconds,
            });
            StepSummary::deserialize(fields).unwrap()
        };
        let steps = Vec::from_iter(["a", "model", "b"].into_iter().zip(seconds).map(summary));
        loads(&flow, &steps, 4.0, &Room { wall_s: 10.0, threads: 2, replicas: &[] })
    }

    #[test]
    fn a_step_is_the_limit_only_if_the_threads_are_saturated_and_it_takes_the_most() {
        let loads = loads_of([2.0, 9.0, 5.0]);
        let figures = Vec::from_iter(loads.iter().map(|load| (load.share, load.busy, load.model)));
        assert_eq!(figures, [(0.1, 0.1, None), (0.45, 0.9, Some(0)), (0.25, 0.25, None)]);
        assert_eq!(thread_limit(&loads, &[("decode", 0.2)]), None);
        assert_eq!(thread_limit(&loads, &[("decode", 0.5)]), Some("decode"));
        assert_eq!(thread_limit(&loads_of([2.0, 0.0, 11.0]), &[("decode", 0.2)]), Some("b"));
    }
}
