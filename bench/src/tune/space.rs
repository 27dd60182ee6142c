//! The placements that a job could have, and which of them lie next to which.

use pipeline_settings::FeaturesOn;
use serde::{Deserialize, Serialize};

use super::overrides::Overrides;

/// Beyond these, a larger batch only takes more memory.
const TOP_DECODE_BATCH: usize = 128;
const TOP_CPU_BATCH: usize = 32;
const TOP_GPU_BATCH: usize = 1024;
const MAX_CPU_REPLICAS: usize = 16;
const MAX_CPU_STREAMS: usize = 4;
const MAX_REPLICAS: usize = 64;
/// How many rungs are dropped at once when a limit is far off.
const MAX_DROP: f64 = 3.0;

/// How a job ran, with its defaults filled in.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Shape {
    /// Over all workers.
    pub(super) threads: usize,
    pub(super) workers: usize,
    pub(super) is_cluster: bool,
    pub(super) batch_size: usize,
    pub(super) model: Option<ModelShape>,
}

/// Of a chain, that of the model which holds the most rows.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct ModelShape {
    /// On each process that runs it, as are the GPUs.
    pub(super) replicas: usize,
    /// How many of those processes there are.
    pub(super) hosts: usize,
    pub(super) gpus: usize,
    pub(super) streams: usize,
    pub(super) features_on_gpu: bool,
    pub(super) can_make_features: bool,
    /// A user's class may not be safe to call from several threads.
    pub(super) is_python: bool,
    pub(super) is_chain: bool,
    /// All are functions of one row, whose blocks are sized by their times.
    pub(super) has_no_batch: bool,
}

impl Shape {
    pub(super) fn machines(&self) -> usize {
        if self.is_cluster { self.workers } else { 1 }
    }

    /// A GPU would idle for much of a lone wave, while its rows are decoded and then written.
    pub(super) fn least_waves(&self) -> usize {
        if self.model.as_ref().is_some_and(|model| model.gpus > 0) { 2 } else { 1 }
    }

    /// The batches that are worked on at once.
    pub(super) fn batches(&self, placement: &Overrides) -> usize {
        let Some(model) = &self.model else { return placement.threads.unwrap_or(self.threads) };
        self.copies(placement) * placement.streams.unwrap_or(model.streams)
    }

    /// The rows that are worked on at once.
    pub(super) fn wave(&self, placement: &Overrides) -> usize {
        self.batches(placement) * placement.batch_size.unwrap_or(self.batch_size)
    }

    /// The processes that do the work, each of which must be started and has its own memory.
    pub(super) fn copies(&self, placement: &Overrides) -> usize {
        match &self.model {
            Some(model) => placement.replicas.unwrap_or(model.replicas) * model.hosts,
            None => placement.workers.unwrap_or(self.workers).max(1),
        }
    }
}

/// A choice on each axis.
pub(super) type Point = Vec<usize>;

/// Each axis has some settings' choices, from the least memory up. The first is the batch size.
pub(super) struct Space {
    axes: Vec<Vec<Overrides>>,
    /// The job as it is.
    pub(super) start: Point,
}

/// The choices in order, and the place of `start` among them.
fn axis<T: Ord + Copy>(
    start: T,
    others: impl IntoIterator<Item = T>,
    setting: impl Fn(T) -> Overrides,
) -> (Vec<Overrides>, usize) {
    let mut all: Vec<T> = others.into_iter().chain([start]).collect();
    all.sort_unstable();
    all.dedup();
    (all.iter().copied().map(setting).collect(), all.partition_point(|choice| *choice < start))
}

fn batch_sizes(shape: &Shape, has_limits: bool) -> Vec<usize> {
    let top = match &shape.model {
        None => TOP_DECODE_BATCH,
        Some(ModelShape { gpus: 0, .. }) => TOP_CPU_BATCH,
        Some(_) => TOP_GPU_BATCH,
    };
    // A rate is flat near its best, but what fits under a limit must be found closely.
    let (factor, rungs_down) = if has_limits { (2usize, 16) } else { (4, 2) };
    let start = shape.batch_size;
    let top = top.max(start);
    let down = (1..=rungs_down).map(|rung| start.div_ceil(factor.pow(rung)));
    down.chain((1..=10).map(|rung| (start * factor.pow(rung)).min(top))).collect()
}

/// Pairs of replicas and streams.
fn copies(shape: &Shape, model: &ModelShape) -> Vec<(usize, usize)> {
    let ModelShape { gpus, streams, .. } = *model;
    if gpus > 0 {
        let more = (streams == 1).then_some((4 * gpus, 1));
        let pairs = [(gpus, 1), (gpus, 2), (2 * gpus, streams)].into_iter().chain(more);
        return pairs.filter(|(replicas, _)| *replicas <= MAX_REPLICAS).collect();
    }
    let threads = shape.threads / model.hosts;
    let replicas =
        (0..).map(|power| 1 << power).take_while(|&count| count <= threads.min(MAX_CPU_REPLICAS));
    replicas
        .flat_map(|count| [(count, 1), (count, (threads / count).min(MAX_CPU_STREAMS))])
        .collect()
}

impl Space {
    /// Around a job that ran as `shape`. The settings whose keys are `pinned` stay as they are.
    pub(super) fn new(shape: &Shape, pinned: &[String], has_limits: bool) -> Self {
        let is_free = |key: &str| !pinned.iter().any(|fixed| fixed == key);
        let choose = |key: &str, new: usize, own: usize| if is_free(key) { new } else { own };
        let none = Overrides::default();
        let sizes = batch_sizes(shape, has_limits).into_iter().filter(|_| is_free("batch-size"));
        let mut axes = vec![axis(shape.batch_size, sizes, |size| Overrides {
            batch_size: Some(size),
            ..none
        })];
        if let Some(model) = &shape.model {
            if model.has_no_batch {
                axes[0] = (vec![none], 0);
            }
            let pairs = copies(shape, model).into_iter().map(|(replicas, streams)| {
                let streams = if model.is_python { streams.min(model.streams) } else { streams };
                (
                    choose("replicas", replicas, model.replicas),
                    choose("streams", streams, model.streams),
                )
            });
            axes.push(axis((model.replicas, model.streams), pairs, |(replicas, streams)| {
                // A pinned value may be one model's own, which the others must not get.
                let set = |key, count| (is_free(key) || !model.is_chain).then_some(count);
                Overrides {
                    replicas: set("replicas", replicas),
                    streams: set("streams", streams),
                    ..none
                }
            }));
            if model.gpus > 0 && model.can_make_features && is_free("features-on") {
                axes.push(axis(model.features_on_gpu, [false, true], |on_gpu| {
                    let place = if on_gpu { FeaturesOn::Gpu } else { FeaturesOn::Cpu };
                    Overrides { features_on: Some(place), ..none }
                }));
            }
            if model.is_chain {
                // Each of its models has defaults of its own, which no one value stands for.
                axes.iter_mut().for_each(|(choices, start)| choices[*start] = none);
            }
        } else if !shape.is_cluster {
            let Shape { threads: all, workers: own, .. } = *shape;
            let fewest = if has_limits { 1 } else { all };
            let pairs = [(fewest, 0), (all / 4, 0), (all / 2, 0), (all, 0), (all, 2), (all, 4)];
            let pairs = pairs.into_iter().filter(|&(threads, workers)| threads >= workers.max(1));
            let pairs = pairs.map(|(threads, workers)| {
                (choose("threads", threads, all), choose("workers", workers, own))
            });
            axes.push(axis((all, own), pairs, |(threads, workers)| Overrides {
                threads: (threads != all || !is_free("threads")).then_some(threads),
                workers: Some(workers),
                ..none
            }));
        }
        let (axes, start) = axes.into_iter().unzip();
        Self { axes, start }
    }

    /// For a job whose own batch size did not fit.
    pub(super) fn start_with_batch(&mut self, size: usize) {
        self.axes[0][self.start[0]].batch_size = Some(size);
    }

    pub(super) fn overrides(&self, point: &[usize]) -> Overrides {
        let choices = self.axes.iter().zip(point).map(|(axis, &choice)| axis[choice]);
        choices.fold(Overrides::default(), Overrides::or)
    }

    pub(super) fn points(&self) -> Vec<Point> {
        self.axes.iter().fold(vec![Vec::new()], |points: Vec<Point>, axis| {
            let longer = |point: &Point, choice| [&point[..], &[choice]].concat();
            points
                .iter()
                .flat_map(|point| (0..axis.len()).map(move |at| longer(point, at)))
                .collect()
        })
    }

    /// The points that differ on one axis, the most promising first. `excess` is how many times
    /// over its limits `point` is; above 1, it is the smaller ones that promise.
    pub(super) fn moves(&self, point: &[usize], excess: f64) -> Vec<Point> {
        let is_over = excess > 1.0;
        let drop = if is_over { excess.log2().ceil().min(MAX_DROP) as usize } else { 1 };
        let mut moves = Vec::new();
        for (axis, (choices, &at)) in self.axes.iter().zip(point).enumerate() {
            for choice in (0..choices.len()).filter(|&choice| choice != at) {
                let is_drop = axis == 0 && choice == at.saturating_sub(drop);
                let distance = if is_drop { 1 } else { at.abs_diff(choice) };
                if axis > 0 || distance == 1 {
                    let is_against = (choice > at) == is_over;
                    let order = (is_against && is_over, distance, is_against, axis, choice);
                    moves.push((order, [&point[..axis], &[choice], &point[axis + 1..]].concat()));
                }
            }
        }
        moves.sort_unstable();
        moves.into_iter().map(|(_, point)| point).collect()
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;

    pub(in crate::tune) fn on_a_gpu(batch_size: usize) -> Shape {
        let model =
            ModelShape { replicas: 1, hosts: 1, gpus: 1, streams: 1, ..ModelShape::default() };
        let model = Some(ModelShape { can_make_features: true, ..model });
        Shape { threads: 16, batch_size, model, ..Shape::default() }
    }

    fn all(shape: &Shape, pinned: &[&str]) -> Vec<Overrides> {
        let space = Space::new(shape, &Vec::from_iter(pinned.iter().map(|&it| it.into())), false);
        space.points().iter().map(|point| space.overrides(point)).collect()
    }

    #[test]
    fn pinned_settings_and_a_python_stages_streams_never_change() {
        let mut shape = on_a_gpu(48);
        assert!(all(&shape, &[]).iter().any(|it| it.streams == Some(2)));
        for placement in all(&shape, &["batch-size", "replicas", "features-on"]) {
            let Overrides { batch_size, replicas, features_on, .. } = placement;
            assert_eq!((batch_size, replicas, features_on), (Some(48), Some(1), None));
        }
        shape.model.as_mut().unwrap().is_python = true;
        assert!(all(&shape, &[]).iter().all(|it| it.streams == Some(1)));
    }

    #[test]
    fn every_space_starts_at_the_job_and_has_no_more_threads_than_it() {
        for (threads, batch_size) in (1..40).flat_map(|it| [1, 7, 32, 5000].map(|size| (it, size)))
        {
            let shape = Shape { threads, batch_size, ..Shape::default() };
            let space = Space::new(&shape, &[], threads % 2 == 0);
            let flags = space.overrides(&space.start).flags();
            assert_eq!(flags, ["--workers=0".into(), format!("--batch-size={batch_size}")]);
            for placement in space.points().iter().map(|point| space.overrides(point)) {
                assert!((1..=threads).contains(&placement.threads.unwrap_or(threads)));
                assert!(placement.batch_size >= Some(1) && placement.workers <= Some(threads));
            }
        }
    }
}
