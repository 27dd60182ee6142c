//! Climbs from the job as it is to a better placement, one setting at a time.
//!
//! Timings are noisy, so a placement takes the lead only by a margin, and a close one must win twice.
//! In the end the job is changed only if the leader beats it, as it was, by more than the noise.

use pipeline_record::{Score, Status, Verdict};

use super::Limits;
use super::overrides::Overrides;
use super::pacing::{Effort, Pacing};
use super::space::{Point, Shape, Space};
use super::trial::Trial;
use crate::runner::Failure;

/// A challenger must be so many times as fast: twice over, once where there is no time for a
/// second match, or once where there is.
const MARGIN: f64 = 1.04;
const LONE_MARGIN: f64 = 1.08;
const CLEAR_MARGIN: f64 = 1.3;
/// While no placement is within the limits, one must come this much closer to take the lead.
const CLOSER: f64 = 0.98;
/// The most of the budget that one challenger is worth, unless every trial takes as long.
const MAX_TRIAL_SHARE: f64 = 0.4;
/// The winner's last trial, which sharpens the prediction, is up to so many times as long.
const LAST_TRIAL_FACTOR: f64 = 5.0;
/// The leader and the job as it was get up to so many trials each, to tell them apart.
const MAX_DECIDING_TRIALS: usize = 4;
/// Failing is fast, so a placement that fails this much more of its rows is out.
const MORE_ERRORS: f64 = 0.1;

pub(super) trait Runner {
    /// Of the budget.
    fn left_s(&self) -> f64;
    async fn run(&mut self, placement: Overrides, effort: Effort) -> Result<Trial, Failure>;
}

/// A placement that was run or ruled out.
pub(super) struct Tried {
    pub(super) point: Point,
    pub(super) trials: Vec<Trial>,
    /// Why it is out, if it is.
    pub(super) failure: Option<Failure>,
}

impl Tried {
    pub(super) fn sum(&self, part: impl Fn(&Trial) -> f64) -> f64 {
        self.trials.iter().map(part).sum()
    }

    /// What the whole job would spend of it.
    pub(super) fn for_job(&self, part: impl Fn(&Trial) -> f64) -> f64 {
        self.sum(part) / self.sum(|trial| trial.job_share)
    }

    pub(super) fn peak(&self, part: impl Fn(&Trial) -> Option<f64>) -> Option<f64> {
        self.trials.iter().filter_map(part).reduce(f64::max)
    }

    pub(super) fn memory(&self) -> Option<f64> {
        self.peak(|trial| trial.peak_memory_bytes.map(|bytes| bytes as f64))
    }

    pub(super) fn gpu_memory(&self) -> Option<f64> {
        self.peak(|trial| trial.peak_gpu_memory_bytes.map(|bytes| bytes as f64))
    }

    fn rate(&self) -> f64 {
        self.sum(|trial| trial.rows as f64) / self.sum(|trial| trial.wall_s)
    }

    fn error_share(&self) -> f64 {
        self.sum(|trial| trial.errors as f64) / self.sum(|trial| trial.rows as f64)
    }
}

pub(super) struct Search {
    pub(super) space: Space,
    pub(super) shape: Shape,
    pub(super) limits: Limits,
    pub(super) effort: Effort,
    pub(super) budget_s: f64,
    pub(super) job_rows: usize,
    pub(super) free_memory: f64,
    /// It starts with the job as it is.
    pub(super) log: Vec<Tried>,
}

impl Search {
    fn copies(&self, point: &[usize]) -> usize {
        self.shape.copies(&self.space.overrides(point))
    }

    /// The least that any trial with as many processes took, since the first may have been slowed
    /// by a download or a cold disk.
    pub(super) fn setup_s(&self, tried: &Tried) -> f64 {
        let alike =
            self.log.iter().filter(|other| self.copies(&other.point) >= self.copies(&tried.point));
        alike
            .flat_map(|other| &other.trials)
            .map(|trial| trial.setup_s)
            .fold(f64::INFINITY, f64::min)
    }

    pub(super) fn job_s(&self, tried: &Tried) -> f64 {
        self.setup_s(tried) + tried.for_job(|trial| trial.wall_s)
    }

    /// The flag of the limit that it is furthest over, and by how many times. Up to 1 is within.
    pub(super) fn excess(&self, tried: &Tried) -> (&'static str, f64) {
        let Limits { max_memory_bytes, max_gpu_memory_bytes, max_p99_s } = self.limits;
        let ratio = |peak: Option<f64>, limit: Option<f64>| Some(peak? / limit?);
        let bytes = |limit: Option<u64>| limit.map(|bytes| bytes as f64);
        let ratios = [
            ("--max-memory", ratio(tried.memory(), bytes(max_memory_bytes))),
            ("--max-gpu-memory", ratio(tried.gpu_memory(), bytes(max_gpu_memory_bytes))),
            ("--max-p99", ratio(tried.peak(|trial| trial.p99_s), max_p99_s)),
        ];
        let known = ratios.into_iter().filter_map(|(flag, ratio)| Some((flag, ratio?)));
        known.max_by(|a, b| a.1.total_cmp(&b.1)).unwrap_or(("", 0.0))
    }

    fn is_within(&self, tried: &Tried) -> bool {
        tried.failure.is_none() && self.excess(tried).1 <= 1.0
    }

    /// What a trial at `point` is asked for, and about how long it takes if it runs like `leader`.
    fn plan(&self, point: &[usize], leader: usize) -> (Effort, f64) {
        let (leader, placement) = (&self.log[leader], self.space.overrides(point));
        let effort = Effort { likely_rate: Some(leader.rate()), ..self.effort };
        let (batches, wave) = (self.shape.batches(&placement), self.shape.wave(&placement));
        let pacing = Pacing { effort, batches, wave, job_rows: self.job_rows };
        let rows = pacing.warm_up_rows() + pacing.wanted_rows(leader.rate());
        // Further replicas load side by side, once the first has.
        let loads = if self.copies(point) > self.copies(&leader.point) { 1.5 } else { 1.0 };
        let seconds = loads * self.setup_s(leader) + rows as f64 / leader.rate();
        (Effort { allowed_s: 2.0 * seconds, ..effort }, seconds)
    }

    /// Why the placement is not worth running.
    fn objection(&self, point: &[usize], leader: usize, left_s: f64) -> Option<&'static str> {
        let usual_s = self.plan(&self.log[leader].point, leader).1;
        let (seconds, leader) = (self.plan(point, leader).1, &self.log[leader]);
        let more = self.copies(point) as f64 / self.copies(&leader.point) as f64;
        let added_memory = leader.memory().unwrap_or(0.0) * more;
        if more > 1.0 && !self.shape.is_cluster && added_memory > self.free_memory {
            return Some("its processes might not fit in this machine's memory");
        }
        let is_dear = self.is_within(leader)
            && seconds > (MAX_TRIAL_SHARE * self.budget_s).max(1.2 * usual_s);
        (seconds > left_s || is_dear).then_some("it needs a longer --budget")
    }

    /// Runs one more trial of a logged placement, and returns the whole job's time by that trial.
    async fn run(&mut self, runner: &mut impl Runner, index: usize, effort: Effort) -> Option<f64> {
        match runner.run(self.space.overrides(&self.log[index].point), effort).await {
            Ok(trial) => {
                let steady_s = trial.wall_s / trial.job_share;
                self.log[index].trials.push(trial);
                Some(self.setup_s(&self.log[index]) + steady_s)
            }
            // Running out of time takes nothing from its earlier trials.
            Err(Failure { status: Status::Skipped, .. }) if !self.log[index].trials.is_empty() => {
                None
            }
            Err(failure) => {
                self.log[index].failure = Some(failure);
                None
            }
        }
    }

    /// Whether the challenger, which is the last in the log, takes the lead.
    async fn contest(&mut self, runner: &mut impl Runner, leader: usize) -> Option<bool> {
        let new = self.log.len() - 1;
        let (effort, seconds) = self.plan(&self.log[new].point, leader);
        self.run(runner, new, effort).await?;
        let (ours, theirs) = (&self.log[leader], &self.log[new]);
        let chance = MORE_ERRORS.max(1.5 / theirs.sum(|trial| trial.rows as f64));
        if theirs.error_share() > ours.error_share() + chance {
            let cause = theirs.trials[0].failures.last().cloned().unwrap_or_default();
            self.log[new].failure =
                Some(Failure::new(Status::Error, format!("more rows fail: {cause}")));
            return None;
        }
        if !self.is_within(ours) || !self.is_within(theirs) {
            let is_closer = self.excess(theirs).1 < CLOSER * self.excess(ours).1;
            return Some(self.is_within(theirs) || is_closer && !self.is_within(ours));
        }
        let gain = self.job_s(ours) / self.job_s(theirs);
        let (again, again_s) = self.plan(&ours.point, leader);
        if !(MARGIN..CLEAR_MARGIN).contains(&gain) || again_s + seconds > runner.left_s() {
            return Some(gain > LONE_MARGIN);
        }
        let Some(ours_s) = self.run(runner, leader, again).await else {
            return Some(self.log[leader].failure.is_some());
        };
        let theirs_s = self.run(runner, new, effort).await?;
        let pooled = self.job_s(&self.log[leader]) / self.job_s(&self.log[new]);
        Some(theirs_s < ours_s && pooled > MARGIN && self.is_within(&self.log[new]))
    }

    /// One longer trial on other rows, whose time had no part in the choice.
    async fn confirm(&mut self, runner: &mut impl Runner, leader: usize) {
        let tried = &self.log[leader];
        let (effort, seconds) = self.plan(&tried.point, leader);
        let room_s = 0.7 * (runner.left_s() - self.setup_s(tried));
        if seconds < runner.left_s() {
            let pass_s = room_s.min(LAST_TRIAL_FACTOR * effort.pass_s);
            let first_row = tried.trials[0].rows as usize;
            let effort = Effort { pass_s, first_row, allowed_s: room_s, ..effort };
            self.run(runner, leader, effort).await;
        }
    }

    fn score(&self, index: usize, other_load: Option<f64>) -> Score {
        let tried = &self.log[index];
        let pace = |trial: &Trial| (self.setup_s(tried) + trial.wall_s / trial.job_share).recip();
        let paces = Vec::from_iter(tried.trials.iter().map(pace));
        Score::of_separate_runs(self.job_s(tried).recip(), &paces, other_load)
    }

    /// Whether the leader is yet to be told from the job as it was.
    fn is_undecided(&self, leader: usize) -> bool {
        leader != 0
            && [0, leader].iter().all(|&index| self.is_within(&self.log[index]))
            && !self.score(leader, None).beats(&self.score(0, None))
    }

    /// Runs the job as it was and the leader in turn, until they can be told apart.
    async fn decide(&mut self, runner: &mut impl Runner, leader: usize) {
        while self.is_undecided(leader) {
            let trials = |index: usize| self.log[index].trials.len();
            let next = if trials(0) <= trials(leader) { 0 } else { leader };
            let (effort, seconds) = self.plan(&self.log[next].point, next);
            if trials(next) >= MAX_DECIDING_TRIALS
                || seconds > runner.left_s()
                || self.run(runner, next, effort).await.is_none()
            {
                return;
            }
        }
    }

    /// Returns the leader's place in the log, or `None` if nothing was within the limits.
    pub(super) async fn climb(&mut self, runner: &mut impl Runner) -> Option<usize> {
        let mut leader = 0;
        loop {
            let moves = self.space.moves(&self.log[leader].point, self.excess(&self.log[leader]).1);
            let is_new = |point: &Point| self.log.iter().all(|tried| tried.point != *point);
            let Some(point) = moves.into_iter().find(is_new) else { break };
            // A lead is worth nothing without the time to bear it out.
            let trial_s = |index: usize| self.plan(&self.log[index].point, index).1;
            let reserved_s =
                if self.is_undecided(leader) { trial_s(0) + trial_s(leader) } else { 0.0 };
            let objection = self.objection(&point, leader, runner.left_s() - reserved_s);
            let failure = objection.map(|why| Failure::new(Status::Skipped, why));
            self.log.push(Tried { point, trials: Vec::new(), failure });
            if objection.is_none() && self.contest(runner, leader).await == Some(true) {
                leader = self.log.len() - 1;
            }
        }
        self.decide(runner, leader).await;
        if self.is_within(&self.log[leader]) {
            self.confirm(runner, leader).await;
        }
        let within = (0..self.log.len()).filter(|&index| self.is_within(&self.log[index]));
        let job_s =
            |&index: &usize| if index == leader { 0.0 } else { self.job_s(&self.log[index]) };
        within.min_by(|a, b| job_s(a).total_cmp(&job_s(b)))
    }

    /// The job as it was is the simplest placement, and the leader, which has had the most trials,
    /// comes next.
    pub(super) fn verdict(&self, leader: usize, other_load: Option<f64>) -> Verdict {
        let top = self.score(leader, other_load);
        let mut tied = Vec::from_iter(0..self.log.len());
        tied.retain(|&index| {
            self.is_within(&self.log[index]) && !top.beats(&self.score(index, other_load))
        });
        tied.sort_by_key(|&index| (index != 0, index != leader));
        Verdict { best: leader, advised: tied[0], tied }
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;
    use crate::tune::space::tests::on_a_gpu;

    const EFFORT: Effort =
        Effort { pass_s: 2.0, waves: 1, allowed_s: 9.0, likely_rate: None, first_row: 0 };

    /// A model whose rate levels off with its batch, gains from a second stream and loses by
    /// replicas. A row in flight takes a byte, and every timing is off by up to 6%.
    struct Imagined {
        /// With none, all placements are equally fast.
        half_rate_batch: Option<f64>,
        left_s: f64,
        random: ChaCha8Rng,
    }

    impl Imagined {
        fn rate(&self, placement: Overrides) -> f64 {
            let Some(half_rate_batch) = self.half_rate_batch else { return 2000.0 };
            let batch = placement.batch_size.unwrap() as f64;
            let streams = if placement.streams > Some(1) { 1.2 } else { 1.0 };
            let replicas = if placement.replicas > Some(1) { 0.8 } else { 1.0 };
            2000.0 * batch / (batch + half_rate_batch) * streams * replicas
        }

        fn trial(&mut self, placement: Overrides) -> Trial {
            let noise = 0.94 + 0.12 * f64::from(self.random.next_u32()) / f64::from(u32::MAX);
            let rows = 2.0 * self.rate(placement) * noise;
            self.left_s -= 3.0;
            Trial {
                setup_s: 1.0,
                wall_s: 2.0,
                rows: rows as u64,
                job_share: rows / 1e7,
                peak_memory_bytes: Some(on_a_gpu(1).wave(&placement) as u64),
                ..Trial::default()
            }
        }
    }

    impl Runner for Imagined {
        fn left_s(&self) -> f64 {
            self.left_s
        }

        async fn run(&mut self, placement: Overrides, _: Effort) -> Result<Trial, Failure> {
            Ok(self.trial(placement))
        }
    }

    fn search(
        seed: u64,
        budget_s: f64,
        most_bytes: Option<u64>,
    ) -> (Search, Option<usize>, Imagined) {
        let random = ChaCha8Rng::seed_from_u64(seed);
        let half_rate_batch = Some((seed % 40) as f64);
        search_with(Imagined { half_rate_batch, left_s: budget_s, random }, most_bytes)
    }

    fn search_with(
        mut model: Imagined,
        most_bytes: Option<u64>,
    ) -> (Search, Option<usize>, Imagined) {
        let shape = on_a_gpu(16);
        let budget_s = model.left_s;
        let space = Space::new(&shape, &[], most_bytes.is_some());
        let trials = vec![model.trial(space.overrides(&space.start))];
        let mut search = Search {
            log: vec![Tried { point: space.start.clone(), trials, failure: None }],
            space,
            shape,
            limits: Limits { max_memory_bytes: most_bytes, ..Limits::default() },
            effort: EFFORT,
            budget_s,
            job_rows: 10_000_000,
            free_memory: 1e9,
        };
        let leader = futures::executor::block_on(search.climb(&mut model));
        let winner = leader.map(|leader| search.verdict(leader, None).advised);
        (search, winner, model)
    }

    #[test]
    fn it_nearly_always_ends_within_a_tenth_of_the_best_despite_noise() {
        let is_close = |&seed: &u64| {
            let (search, winner, model) = search(seed, 90.0, None);
            let rate = |point: &Point| model.rate(search.space.overrides(point));
            let best = search.space.points().iter().map(rate).fold(0.0, f64::max);
            rate(&search.log[winner.unwrap()].point) > 0.9 * best
        };
        let close = (0..200).filter(is_close).count();
        assert!(close >= 180, "{close} of 200");
    }

    #[test]
    fn identical_placements_leave_the_job_as_it_is() {
        for seed in 0..200 {
            let random = ChaCha8Rng::seed_from_u64(seed);
            let model = Imagined { half_rate_batch: None, left_s: 20.0 + seed as f64, random };
            assert_eq!(search_with(model, None).1, Some(0), "seed {seed}");
        }
    }

    #[test]
    fn the_budget_and_the_limits_hold() {
        for seed in 0..200 {
            let (search, winner, model) = search(seed, 15.0 + seed as f64, Some(1 + seed));
            assert!(model.left_s > -1.0, "seed {seed}");
            assert!(search.log[winner.unwrap()].memory() <= Some(1.0 + seed as f64));
        }
        assert!(search(0, 4.0, Some(1)).1.is_none());
    }
}
