//! The warm-up and the trials of one strategy.

use std::time::Duration;

use pipeline_operators::inference::{Arrivals, Finished, Inference};
use pipeline_operators::{Error, Manifest};

use super::options::Strategy;

use crate::inference::outputs::{Output, Outputs};
use crate::inference::record::quote_failure;
use crate::inference::trial::{Facts, Request, Trial};
use crate::progress::Progress;

pub(super) struct Setup<'a> {
    pub(super) strategy: Strategy,
    pub(super) inference: &'a Inference,
    pub(super) prompts: Manifest,
    pub(super) requests: usize,
    /// When each request is due. `None` is one burst.
    pub(super) times: Option<&'a [Duration]>,
    pub(super) progress: Progress,
}

impl Setup<'_> {
    async fn pass(
        &mut self,
        step: String,
        numbers: &[usize],
        arrivals: Arrivals<'_>,
        mut consume: impl FnMut(usize, Finished),
    ) -> Result<(), Error> {
        self.progress.begin(step, numbers.len() as u64);
        let consume = |place, row| {
            consume(place, row);
            self.progress.advance(1);
        };
        self.inference.request(&self.prompts, numbers, arrivals, consume).await
    }

    /// Makes every request once, in full batches. Returns those that did not fail.
    pub(super) async fn warm_up(&mut self) -> Result<Vec<usize>, Error> {
        let (all, mut sound): (Vec<_>, Vec<_>) = ((0..self.requests).collect(), Vec::new());
        let consume = |number, row: Finished| sound.extend(row.error.is_none().then_some(number));
        self.pass("warming up".into(), &all, Arrivals::WarmUp(self.strategy.batch_size), consume)
            .await?;
        sound.sort_unstable();
        Ok(sound)
    }

    /// Gives every process and stream a batch of each other size that a trial may bring it.
    pub(super) async fn warm_up_other_sizes(&mut self, sound: &[usize]) -> Result<(), Error> {
        let (full, lanes) = (self.strategy.batch_size, self.strategy.lanes());
        let may_come = |&size: &usize| match size == full {
            // Requests that failed may have left a stream short.
            true => sound.len() < self.strategy.width(),
            false => {
                self.times.is_some() || [sound.len() % full, self.requests % full].contains(&size)
            }
        };
        for size in (1..=full).filter(may_come).collect::<Vec<_>>() {
            let numbers: Vec<usize> = sound.iter().copied().cycle().take(size * lanes).collect();
            let step = format!("warming up batches of {size}");
            self.pass(step, &numbers, Arrivals::WarmUp(size), |_, _| ()).await?;
        }
        Ok(())
    }

    /// Adds a trial to `facts`, and returns its outputs.
    pub(super) async fn trial(
        &mut self,
        step: String,
        facts: &mut Facts,
    ) -> Result<Outputs, Error> {
        let (all, times): (Vec<_>, _) = ((0..self.requests).collect(), self.times);
        let (mut requests, mut outputs) = (vec![Request::default(); all.len()], Outputs::new());
        let consume = |number: usize, row: Finished| {
            let arrival_s = times.map_or(0.0, |times| times[number].as_secs_f64());
            requests[number] = Request {
                arrival_s,
                first_chunk_s: row.first_chunk_s.map(|wait| arrival_s + wait),
                last_chunk_s: arrival_s + row.latency_s,
                audio_s: row.audio_s,
                failed: row.error.is_some(),
                chunks: Vec::new(),
            };
            row.error.iter().for_each(|error| quote_failure(&mut facts.failures, error));
            outputs.insert(format!("request {} ({})", number + 1, row.name), Output::of(row));
        };
        self.pass(step, &all, times.map_or(Arrivals::Burst, Arrivals::At), consume).await?;
        facts.trials.push(Trial::of(requests));
        Ok(outputs)
    }
}
