//! Puts requests in batches, gives the model one after another, and has their files written meanwhile.

use std::collections::{BTreeMap, HashMap, HashSet};
use std::sync::Arc;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use pipeline_flow::{Arrivals, Prompt};
use pipeline_operators::Run;
use tokio::task::JoinSet;

use super::files::{Folder, stem};
use super::results::Answer;
use super::settings::skip_reason;
use crate::runner::Session;

/// After this long, no further kind of batch is warmed up.
const WARM_UP_TIME: Duration = Duration::from_secs(20);
/// No more results are read while the files of so many batches are yet to be written.
const UNWRITTEN_BATCHES: usize = 8;

pub(super) struct Batches {
    requests: Arc<[Prompt]>,
    /// Each has places among the requests.
    pub(super) groups: Vec<Vec<u32>>,
}

/// Requests of one shape share a batch, and batches are in the order of their first requests.
fn group(shapes: impl Iterator<Item = (u32, u64)>, size: usize) -> Vec<Vec<u32>> {
    let mut batches = Vec::<Vec<u32>>::new();
    let mut open = HashMap::new();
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

impl Batches {
    pub(super) fn new(session: &Session, requests: &Arc<[Prompt]>, size: usize) -> Self {
        let runnable = (0..).zip(&**requests).filter(|(_, request)| skip_reason(request).is_none());
        let shapes = runnable.map(|(place, request)| (place, session.steps.shape(request)));
        Self { requests: Arc::clone(requests), groups: group(shapes, size) }
    }

    /// Runs a batch of each shape and size, since a model may compile for each. Returns how many
    /// kinds of batch were left cold.
    pub(super) async fn warm_up(&self, session: &mut Session) -> Result<usize> {
        let start = Instant::now();
        let folder = Arc::new(Folder::new(None)?);
        let mut kinds = HashSet::new();
        let mut unlike = self.groups.clone();
        unlike.retain(|batch| {
            kinds.insert((session.steps.shape(&self.requests[batch[0] as usize]), batch.len()))
        });
        for (index, batch) in unlike.iter().enumerate() {
            if start.elapsed() > WARM_UP_TIME {
                return Ok(unlike.len() - index);
            }
            self.pass(session, vec![batch.clone()], &folder).await?;
        }
        Ok(0)
    }

    /// Returns an answer for each request, in order, and the run that has ended.
    pub(super) async fn time(
        &self,
        session: &mut Session,
        folder: &Arc<Folder>,
    ) -> Result<(Vec<Answer>, Run)> {
        let (mut answers, run) = self.pass(session, self.groups.clone(), folder).await?;
        let arrivals_s = answers.values().map(|answer| answer.arrival_seconds);
        let first_s = arrivals_s.fold(f64::INFINITY, f64::min);
        answers.values_mut().for_each(|answer| answer.arrival_seconds -= first_s);
        for (place, request) in self.requests.iter().enumerate() {
            if let Some(reason) = skip_reason(request) {
                answers.entry(place).or_insert(Answer::to(request)).fail(reason);
            }
        }
        Ok((answers.into_values().collect(), run))
    }

    async fn pass(
        &self,
        session: &mut Session,
        groups: Vec<Vec<u32>>,
        folder: &Arc<Folder>,
    ) -> Result<(BTreeMap<usize, Answer>, Run)> {
        let places = groups.concat();
        let most_unwritten = UNWRITTEN_BATCHES * groups.iter().map(Vec::len).max().unwrap_or(1);
        let rate = session.info()?.makes_audio;
        session.progress.expect(places.len() as u64);
        session.set_requests(groups, Arrivals::InTurn);
        let mut answers = BTreeMap::new();
        let mut writers = JoinSet::new();
        let mut run = session.engine.run(&session.flow).await?;
        let start = Instant::now();
        while let Some(rows) = session.progress.wait(run.next_results()).await? {
            session.count(rows.len());
            for row in rows {
                let place = places[row.request.context("a row is no request")?] as usize;
                let stem = stem(place, &self.requests[place].id);
                let folder = Arc::clone(folder);
                let mut answer = Answer::to(&self.requests[place]);
                writers.spawn_blocking(move || {
                    answer.add(&row);
                    if answer.success
                        && let Err(error) = folder.write(&stem, &row, rate, start, &mut answer)
                    {
                        answer.fail(&format!("{error:#}"));
                    }
                    (place, answer)
                });
            }
            while writers.len() > most_unwritten {
                answers.extend(writers.join_next().await.transpose()?);
            }
        }
        answers.extend(writers.join_all().await);
        Ok((answers, run))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn batches_are_full_and_of_one_shape() {
        let of = |size| group((0..).zip([5, 6, 5, 5, 6, 7, 5]), size);
        assert_eq!(of(2), [&[0, 2][..], &[1, 4], &[3, 6], &[5]]);
        assert!(of(1).into_iter().eq((0..7).map(|place| vec![place])));
    }
}
