//! The table of `bench placement`, and what is said below it.

use anyhow::Result;
use pipeline_flow::{Layout, Mode};
use pipeline_record::{Column, Description, Plot, Quantity, Rate, Record, Row, Verdict};
use serde_json::json;

use super::tally::SELDOM;
use crate::{model, step_load};

const SETTINGS: [&str; 5] = ["device", "features_on", "batch_size", "replicas", "streams"];

pub(super) fn description() -> Description {
    let mut description = Description::new("bench placement", Rate::of_samples("samples/s"));
    description.settings = SETTINGS.map(Into::into).into();
    description.conditions = vec!["dtype".into(), "rows".into()];
    description.columns = vec![
        Column::name("mode"),
        Column::new("device", "device", Quantity::Text).minor(),
        Column::new("dtype", "dtype", Quantity::Text).minor(),
        Column::new("features", "features_on", Quantity::Text).minor(),
        Column::new("batch", "batch_size", Quantity::Count).minor(),
        Column::new("replicas", "replicas", Quantity::Count).minor(),
        Column::new("streams", "streams", Quantity::Count).minor(),
        Column::new("rows", "rows", Quantity::Count).hiding_zero().minor(),
        description.rate.column(),
        Column::new("with fill", "samples_per_s_with_fill", Quantity::Number).essential(),
        Column::new("audio s/s", "audio_s_per_s", Quantity::Number).hiding_zero().minor(),
        Column::new("p50", "latency_s.p50", Quantity::Seconds).minor(),
        Column::new("p99", "latency_s.p99", Quantity::Seconds),
        Column::new("limit", "limited_by", Quantity::Text),
        Column::new("waiting", "model_waiting", Quantity::Share),
    ];
    description.columns.extend(model::closing_columns().into_iter().chain([Column::rank()]));
    description.plots = vec![
        Plot::rates("Throughput by placement"),
        Plot::latency("p99 latency", "latency_s.p99"),
        Plot::memory(),
        Plot::busy_shares(),
        Plot::above_model_only(),
    ];
    description
}

/// Chooses among the results, and says how to run the advised one.
pub(super) fn judge(record: &mut Record) -> Result<()> {
    for index in 0..record.results.len() {
        drop_limit_that_the_bound_denies(record, index);
    }
    let verdict = record.judge_by(|row| Mode::all().position(|mode| mode.to_string() == row.mode));
    let advised = verdict.as_ref().map(|verdict| &record.results[verdict.advised]);
    let command = advised.and_then(|row| row.extra["run_command"].as_str()).map(String::from);
    record.recommendation = verdict.map(|verdict| {
        let run = command.as_ref().map(|command| format!("\nTo run it as a job:\n  {command}"));
        advice(record, &verdict) + &run.unwrap_or_default()
    });
    step_load::describe_advised(record)?;
    record.add(&json!({"run_command": command}))
}

/// The bound that ran the model as a result did, on as many rows and on the same machine.
fn bound_of(record: &Record, index: usize) -> Option<usize> {
    let row = &record.results[index];
    let layout = row.mode.parse::<Mode>().ok()?.layout;
    let is_alike = |bound: &Row| {
        bound.is_bound
            && bound.is_ok()
            && bound.rows == row.rows
            && SETTINGS.iter().all(|name| bound.extra[*name] == row.extra[*name])
    };
    let is_on_client = matches!(layout, Layout::Local | Layout::Feed);
    record.results.iter().position(is_alike).filter(|_| is_on_client)
}

/// A model can look busy because it shares its cores, and then goes far below its own rate.
/// Where that rate was not measured, only idle decoders show that this was not so.
fn drop_limit_that_the_bound_denies(record: &mut Record, index: usize) {
    let own_rate = bound_of(record, index).and_then(|bound| record.results[bound].samples_per_s);
    let row = &mut record.results[index];
    let share = row.samples_per_s.zip(own_rate).map(|(rate, own_rate)| rate / own_rate);
    let are_decoders_idle = row.extra["decode_busy"].as_f64().is_none_or(|busy| busy < SELDOM);
    let is_borne_out = share.map_or(are_decoders_idle, |share| share >= 1.0 - SELDOM);
    if row.extra["limited_by"] == "model" && !is_borne_out {
        row.extra["limited_by"] = json!(null);
        row.extra.insert("limiting_step".into(), json!(null));
    }
}

/// The verdict, with how the advised placement stands to the model's own rate and what limits it.
fn advice(record: &Record, verdict: &Verdict) -> String {
    let row = &record.results[verdict.advised];
    let mut advice = record.advice(verdict);
    let beside_bound = bound_of(record, verdict.advised).and_then(|bound| {
        let rate = row.samples_per_s_with_fill.or(row.samples_per_s)?;
        let share = rate / record.results[bound].samples_per_s?;
        let ours = record.score(verdict.advised)?;
        let theirs = record.score(bound)?;
        Some(if ours.beats(&theirs) {
            " It was faster than model_only, so that run does not show the model's own rate.".into()
        } else if share < 1.0 {
            let caveat = if theirs.beats(&ours) { "" } else { ", a gap that is within the noise" };
            format!(" That is {:.0}% of the model's own rate{caveat}.", 100.0 * share)
        } else {
            " That can't be told from the model's own rate.".into()
        })
    });
    advice += &beside_bound.unwrap_or_default();
    // An eager row's limit is that of its replay, and its fill may take longer than that.
    let limit =
        ["limiting_step", "limited_by"].iter().find_map(|key| row.extra.get(*key)?.as_str());
    if let Some(limit) = limit.filter(|_| row.fill_s.is_none()) {
        advice += &format!(" It is limited by {limit}.");
    }
    advice
}

#[cfg(test)]
mod tests {
    use pipeline_record::Trial;

    use super::*;
    use crate::placement::flags::MODEL_ONLY;

    /// The advice where `lazy_local` reaches `share` of the bound's rate, and its model looked busy.
    fn advice_at(share: f64) -> String {
        let mut record = Record::new("placement", description());
        for (mode, wall_s) in [(MODEL_ONLY, share), ("lazy_local", 1.0)] {
            let mut row = Row { rows: 10, is_bound: mode == MODEL_ONLY, ..Row::new(mode) };
            row.extra.extend(SETTINGS.map(|name| (name.into(), json!(1))));
            row.add(&json!({"limited_by": "model", "decode_busy": 0.9})).unwrap();
            row.set_trials(vec![Trial::timed(wall_s); 3]);
            record.results.push(row);
        }
        drop_limit_that_the_bound_denies(&mut record, 1);
        let verdict = record.judge(|_| true).unwrap();
        advice(&record, &verdict).split_once("samples/s. ").unwrap().1.into()
    }

    #[test]
    fn a_share_is_never_above_the_bound_and_the_model_is_the_limit_only_near_it() {
        assert_eq!(advice_at(0.66), "That is 66% of the model's own rate.");
        assert!(advice_at(0.95).ends_with("within the noise. It is limited by model."));
        assert!(advice_at(1.05).starts_with("That can't be told from the model's own rate."));
        assert!(advice_at(1.88).starts_with("It was faster than model_only"));
    }
}
