//! The batches, the warm-up and the timed run.

use std::collections::{HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::Result;
use pipeline_operators::Manifest;
use pipeline_operators::inference::Prompt;

use super::files::{Answer, Folder, stem};
use super::requests::skip_reason;
use crate::inference::stand::Loaded;
use crate::progress::Progress;

/// After this long, no further kind of batch is warmed up.
const WARM_UP_TIME: Duration = Duration::from_secs(20);

pub(super) struct Run<'a> {
    loaded: &'a Loaded,
    template: Manifest,
    requests: &'a [Prompt],
    /// Places among the requests.
    batches: Vec<Vec<usize>>,
    progress: Progress,
}

/// Requests of one shape share a batch, and batches are in the order of their first requests.
fn batches(shapes: impl Iterator<Item = (usize, u64)>, size: usize) -> Vec<Vec<usize>> {
    let (mut batches, mut open) = (Vec::<Vec<usize>>::new(), HashMap::new());
    for (place, shape) in shapes {
        match open.get(&shape).map(|&index: &usize| &mut batches[index]) {
            Some(batch) if batch.len() < size => batch.push(place),
            _ => {
                open.insert(shape, batches.len());
                batches.push(vec![place]);
            }
        }
    }
    batches
}

impl<'a> Run<'a> {
    pub(super) fn new(
        loaded: &'a Loaded,
        template: Manifest,
        requests: &'a [Prompt],
        batch_size: usize,
        progress: Progress,
    ) -> Self {
        let sound =
            requests.iter().enumerate().filter(|(_, request)| skip_reason(request).is_none());
        let shapes = sound.map(|(place, request)| (place, loaded.inference.shape(request)));
        Self { loaded, template, requests, batches: batches(shapes, batch_size), progress }
    }

    pub(super) fn batch_count(&self) -> usize {
        self.batches.len()
    }

    /// Runs a batch of each shape and size, since a model may compile for each. `on_first` gets the
    /// first one's time. Returns how many kinds of batch were left cold.
    pub(super) async fn warm_up(&mut self, mut on_first: impl FnMut(f64)) -> Result<usize> {
        let (start, folder, mut kinds) =
            (Instant::now(), Arc::new(Folder::new(None)?), HashSet::new());
        let kind =
            |batch: &[usize]| (self.loaded.inference.shape(&self.requests[batch[0]]), batch.len());
        let unlike: Vec<_> =
            self.batches.iter().filter(|it| kinds.insert(kind(it))).cloned().collect();
        for (index, batch) in unlike.iter().enumerate() {
            if start.elapsed() > WARM_UP_TIME {
                return Ok(unlike.len() - index);
            }
            self.progress.begin("warming up".into(), batch.len() as u64);
            self.pass(std::slice::from_ref(batch), &folder).await?;
            if index == 0 {
                on_first(start.elapsed().as_secs_f64());
            }
        }
        Ok(0)
    }

    /// An answer for each request, in order.
    pub(super) async fn time(&mut self, folder: &Arc<Folder>) -> Result<Vec<Answer>> {
        let batches = self.batches.clone();
        self.progress.begin("timing".into(), batches.iter().map(|it| it.len() as u64).sum());
        let mut answers = self.pass(&batches, folder).await?;
        let answer = |(place, request): (usize, &Prompt)| {
            let refusal =
                || Answer { error: skip_reason(request).map(String::from), ..Answer::default() };
            let answer = answers.remove(&place).unwrap_or_else(refusal);
            Answer { error: answer.error.map(|cause| format!("{}: {cause}", request.id)), ..answer }
        };
        Ok(self.requests.iter().enumerate().map(answer).collect())
    }

    async fn pass(
        &mut self,
        batches: &[Vec<usize>],
        folder: &Arc<Folder>,
    ) -> Result<HashMap<usize, Answer>> {
        let name = |&place: &usize| (place, stem(place, &self.requests[place].id));
        let stems: HashMap<_, _> = batches.iter().flatten().map(name).collect();
        let (folder, rate) = (Arc::clone(folder), self.loaded.info.makes_audio);
        let (start, mut answers) = (Instant::now(), HashMap::new());
        let write = move |place, arrival: Instant, row| {
            let arrival_s = (arrival - start).as_secs_f64();
            (place, Answer { arrival_s, ..folder.write(&stems[&place], row, rate, arrival) })
        };
        let consume = |(place, answer)| {
            answers.insert(place, answer);
            self.progress.advance(1);
        };
        let inference = &self.loaded.inference;
        inference.request_in_turn(&self.template, self.requests, batches, write, consume).await?;
        Ok(answers)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_full_and_of_one_shape() {
        let of = |size| batches([5, 6, 5, 5, 6, 7, 5].into_iter().enumerate(), size);
        assert_eq!(of(2), [&[0, 2][..], &[1, 4], &[3, 6], &[5]]);
        assert!(of(1).into_iter().eq((0..7).map(|place| vec![place])));
    }
}
