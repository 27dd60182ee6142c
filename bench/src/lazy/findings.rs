//! What the table means for someone choosing between eager and lazy.

use super::options::Mode;
use crate::record::{Outcome, Record, Status};
use crate::units::{bytes, counted, number};

/// Eager must be this much faster, fill included, to be worth its memory and its wait.
const WORTHWHILE_GAIN: f64 = 1.1;

/// How much longer lazy takes than eager, as fractions, in one place at one setting.
pub(super) struct Overhead<'a> {
    pub(super) place: &'static str,
    pub(super) lazy: &'a Outcome,
    pub(super) against_replay: f64,
    pub(super) with_fill: f64,
}

fn ran<'a>(record: &'a Record, modes: &'a [Mode]) -> impl Iterator<Item = &'a Outcome> {
    let is_wanted =
        |outcome: &&Outcome| outcome.mode.parse().is_ok_and(|mode| modes.contains(&mode));
    record.results.iter().filter(|outcome| outcome.status == Status::Ok).filter(is_wanted)
}

pub(super) fn overheads(record: &Record) -> Vec<Overhead<'_>> {
    const PAIRS: [(&str, [Mode; 1], [Mode; 1]); 3] = [
        ("local", [Mode::LazyLocal], [Mode::EagerLocal]),
        ("cluster", [Mode::LazyCluster], [Mode::EagerCluster]),
        ("disk", [Mode::LazyLocal], [Mode::EagerDisk]),
    ];
    let pairs = PAIRS.iter().flat_map(|(place, lazy_mode, eager_mode)| {
        ran(record, lazy_mode).filter_map(move |lazy| {
            let eager = ran(record, eager_mode).find(|eager| {
                (eager.threads, eager.batch_size) == (lazy.threads, lazy.batch_size)
            })?;
            let overhead =
                |eager_rate: Option<f64>| Some(eager_rate? / lazy.rates.samples_per_s? - 1.0);
            let (against_replay, with_fill) = (
                overhead(eager.rates.samples_per_s)?,
                overhead(eager.rates.samples_per_s_with_fill)?,
            );
            Some(Overhead { place, lazy, against_replay, with_fill })
        })
    });
    pairs.collect()
}

/// Whether the record has more than one thread count or batch size.
pub(super) fn is_sweep(record: &Record) -> bool {
    record
        .results
        .windows(2)
        .any(|pair| (pair[0].threads, pair[0].batch_size) != (pair[1].threads, pair[1].batch_size))
}

/// The settings that the heading does not give: a sweep's, and workers' threads if they differ.
pub(super) fn settings(record: &Record, outcome: &Outcome) -> String {
    let mut parts = Vec::new();
    if is_sweep(record) {
        parts.push(format!(
            "{}, batch {}",
            counted(outcome.threads as u64, "thread"),
            outcome.batch_size
        ));
    }
    let on_workers: usize =
        outcome.facts.processes.iter().skip(1).map(|worker| worker.threads).sum();
    if on_workers > 0 && on_workers != outcome.threads {
        parts.push(format!("but {} on workers", counted(on_workers as u64, "thread")));
    }
    if parts.is_empty() {
        String::new()
    } else {
        format!(" ({})", parts.join(", ").trim_start_matches("but "))
    }
}

/// One sentence on which to choose, if the rows that ran allow a choice.
pub(super) fn recommendation(record: &Record) -> Option<String> {
    let fastest = |modes, rate: fn(&Outcome) -> Option<f64>| {
        let rated = ran(record, modes).filter_map(|outcome| Some((outcome, rate(outcome)?)));
        let (outcome, rate) = rated.max_by(|a, b| a.1.total_cmp(&b.1))?;
        Some((outcome, format!("{}{}", outcome.mode, settings(record, outcome)), rate))
    };
    let (_, lazy, lazy_rate) =
        fastest(&[Mode::LazyLocal, Mode::LazyCluster], |outcome| outcome.rates.samples_per_s)?;
    let best_eager = fastest(&[Mode::EagerLocal, Mode::EagerCluster], |outcome| {
        outcome.rates.samples_per_s_with_fill
    });
    let Some((outcome, eager, eager_rate)) = best_eager else {
        let ran_out = |outcome: &Outcome| {
            outcome.status == Status::Oom && outcome.mode.parse().is_ok_and(Mode::is_eager)
        };
        let sentence = format!(
            "Choose {lazy}, at {} samples/s: the eager cache does not fit.",
            number(lazy_rate)
        );
        return record.results.iter().any(ran_out).then_some(sentence);
    };
    let (epochs, cache) =
        (counted(record.workload.epochs, "epoch"), bytes(outcome.facts.cache_bytes?));
    let (is_worthwhile, lazy_rate, eager_rate) =
        (eager_rate > lazy_rate * WORTHWHILE_GAIN, number(lazy_rate), number(eager_rate));
    Some(if is_worthwhile {
        format!(
            "Choose {lazy} if your training loop takes under {lazy_rate} samples/s; if it takes more, choose {eager}, \
             which gives {eager_rate} over {epochs} with its fill, for a cache of {cache}."
        )
    } else {
        format!(
            "Choose {lazy}: over {epochs} it gives {lazy_rate} samples/s against {eager_rate} for {eager} with its fill, \
             and it needs no {cache} cache."
        )
    })
}

#[cfg(test)]
mod tests {
    use pipeline_operators::Features;

    use super::*;
    use crate::record::{Facts, Trial, Workload};

    /// 100 rows over 2 epochs: lazy takes 2 s, and eager 0.5 s after its fill.
    fn record(fill_s: f64, eager_status: Status) -> Record {
        let workload = Workload {
            input: None,
            rows: 100,
            features: Features::kaldi(),
            epochs: 2,
            shuffle: false,
            seed: 0,
            cold: false,
        };
        let mut record = Record::new("lazy", workload);
        for (mode, status, wall_s, fills_s) in [
            ("lazy_local", Status::Ok, 2.0, vec![]),
            ("eager_local", eager_status, 0.5, vec![fill_s]),
        ] {
            let trials = vec![Trial { wall_s, cpu_s: 1.0 }];
            let facts = Facts {
                rows: 100,
                trials,
                fills_s,
                cache_bytes: Some(5_000_000),
                ..Facts::default()
            };
            record.results.push(Outcome {
                mode: mode.into(),
                status,
                rates: facts.rates(2),
                facts,
                ..Outcome::default()
            });
        }
        record
    }

    #[test]
    fn overhead_is_the_extra_time_that_lazy_takes() {
        let record = record(0.5, Status::Ok);
        let [overhead] = &overheads(&record)[..] else { panic!("one pair ran") };
        assert_eq!(
            (overhead.place, overhead.against_replay, overhead.with_fill),
            ("local", 3.0, 1.0)
        );
    }

    #[test]
    fn the_advice_follows_the_rates() {
        let advice = |fill_s, status| recommendation(&record(fill_s, status));
        assert!(advice(0.5, Status::Ok).unwrap().contains(
            "under 100 samples/s; if it takes more, choose eager_local, which gives 200"
        ));
        assert!(advice(1.5, Status::Ok).unwrap().starts_with("Choose lazy_local: over 2 epochs"));
        assert!(advice(0.5, Status::Oom).unwrap().ends_with("does not fit."));
        assert_eq!(advice(0.5, Status::Skipped), None);
    }
}
