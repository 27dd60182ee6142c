//! The runs of one mode.

use anyhow::{Context, Result, bail};
use pipeline_operators::Manifest;
use pipeline_operators::inference::{Arrivals, Finished, Inference};

use super::record::{Facts, Run};
use crate::inference::listening::listen;
use crate::inference::outputs::{Output, Outputs};
use crate::inference::record::quote_failure;
use crate::progress::Progress;

pub(super) struct Speaker<'a> {
    pub(super) inference: &'a Inference,
    pub(super) prompt: Manifest,
    pub(super) progress: Progress,
}

impl Speaker<'_> {
    /// It is the same row each time, and so has the same seed.
    pub(super) async fn say(&mut self, step: &str) -> Result<Finished> {
        let mut said = None;
        let request =
            self.inference.request(&self.prompt, &[0], Arrivals::Burst, |_, row| said = Some(row));
        self.progress.during(step, request).await?;
        said.context("a request gave no row")
    }

    /// Adds the runs to `facts`, and returns the last one's outputs without its timings.
    pub(super) async fn time(&mut self, runs: usize, facts: &mut Facts) -> Result<Outputs> {
        let mut outputs = Outputs::new();
        for run in 1..=runs {
            let mut row = self.say(&format!("run {run} of {runs}")).await?;
            let mut take = |name| row.values.remove(name).and_then(|value| value.as_f64());
            facts.prompt_tokens = take("prompt_tokens").map(|count| count as u64);
            (facts.prepare_s, facts.frame_bytes) = (take("prepare_s"), take("frame_bytes"));
            facts.device_bytes_per_s = take("device_bytes_per_s");
            facts.runs.push(Run {
                frames: take("frames").map(|count| count as u64),
                generate_s: take("generate_s"),
                codec_s: take("codec_s"),
                wall_s: row.latency_s,
                audio_s: row.audio_s,
                failed: row.error.is_some(),
            });
            row.error.iter().for_each(|error| quote_failure(&mut facts.failures, error));
            outputs.insert("the last run's".into(), Output::of(row));
        }
        Ok(outputs)
    }

    /// Each run's time to first audio, or `None` if all of its audio came at once.
    pub(super) async fn listen(&mut self, runs: usize) -> Result<Option<Vec<f64>>> {
        let (mut times, mut failures) = (Vec::new(), Vec::new());
        for run in 1..=runs {
            let listening = listen(self.inference, &self.prompt, 1, &mut failures);
            let (trial, _) =
                self.progress.during(&format!("run {run} of {runs}"), listening).await?;
            if let Some(error) = failures.first() {
                bail!("a run failed: {error}");
            }
            times.extend(
                trial.requests.iter().map(|it| it.first_chunk_s.filter(|_| it.chunks.len() > 1)),
            );
        }
        Ok(times.into_iter().collect())
    }
}
