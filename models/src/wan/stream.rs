//! One stream of Wan. Rows of one shape are denoised together, and decoded as they finish.

use std::collections::VecDeque;
use std::rc::Rc;
use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, Frames, Row};
use pipeline_stage::serve::Model;
use serde_json::json;
use tch::Tensor;

use super::decoding::{self, Decoding};
use super::sampler::{Member, PassGraphs, Sampler};
use super::settings::{Request, Shape};
use super::unipc::Schedule;
use super::{Wan, conditions, dit};
use crate::backend::{Download, Stamp};
use crate::layers::span_attention::Memory;
use crate::rows;

/// The outputs of the `timing` option: the seconds of three stages, and then the batch's rows.
pub(super) const TIMINGS: [&str; 4] = ["text_s", "denoise_s", "decode_s", "batch_rows"];

pub(super) struct Task {
    key: u64,
    seed: i64,
    request: Request,
    shape: Shape,
    pub(super) prompt: Vec<i64>,
    /// `None` unless it is guided.
    negative: Option<Vec<i64>>,
    warnings: Vec<String>,
    is_cancelled: bool,
    batch_rows: usize,
    /// When each of its stages began, and when the last one ended.
    stamps: Vec<Rc<Stamp>>,
}

pub(super) struct Stream {
    // The graphs come first, since they must go before the weights do.
    graphs: PassGraphs,
    model: Arc<Wan>,
    batch_size: usize,
    most_tokens: i64,
    /// The job's own negative prompt, which is encoded once.
    usual_negative: (Vec<i64>, Memory),
    pub(super) waiting: VecDeque<Task>,
    denoising: Option<(Vec<Task>, Sampler)>,
    decoding: VecDeque<(Vec<Task>, Decoding)>,
    /// The host takes these over once it has given the device more work.
    leaving: Option<(Vec<Task>, [Download; 2])>,
}

fn stamp(model: &Wan, tasks: &mut [Task]) {
    if model.settings.is_timed {
        let now = Rc::new(model.backend.stamp());
        tasks.iter_mut().for_each(|task| task.stamps.push(Rc::clone(&now)));
    }
}

impl Stream {
    /// Rows share a batch only while they have no more than `most_tokens` together.
    pub(super) fn new(model: Arc<Wan>, batch_size: usize, most_tokens: i64) -> Self {
        let ids = model
            .vocabulary
            .encode(&model.settings.usual.negative_prompt, "")
            .unwrap_or((vec![0], None))
            .0;
        let memory = model.remember(&[&ids]).remove(0);
        let (graphs, waiting, decoding) = Default::default();
        let usual_negative = (ids, memory);
        Self {
            graphs,
            model,
            batch_size,
            most_tokens,
            usual_negative,
            waiting,
            denoising: None,
            decoding,
            leaving: None,
        }
    }

    fn open(&self, row: &Row) -> Result<Task, String> {
        let Wan { vocabulary, settings, config, .. } = &*self.model;
        let request = settings.request(row).map_err(|error| error.to_string())?;
        let (shape, rounded) =
            settings.shape(&request, config).map_err(|error| error.to_string())?;
        let (prompt, cut) = vocabulary.encode(&rows::column(row, "text"), "prompt")?;
        if prompt.len() == 1 {
            return Err("the prompt is empty".into());
        }
        let encode = || vocabulary.encode(&request.negative_prompt, "negative prompt");
        let (negative, also_cut) = request.is_guided().then(encode).transpose()?.unzip();
        Ok(Task {
            key: row.key,
            seed: rows::seed(row)?,
            request,
            shape,
            prompt,
            negative,
            warnings: [rounded, cut, also_cut.flatten()].into_iter().flatten().collect(),
            is_cancelled: false,
            batch_rows: 0,
            stamps: Vec::new(),
        })
    }

    /// The oldest row that waits, with others of its shape.
    fn start_batch(&mut self) -> Option<(Vec<Task>, Sampler)> {
        let (model, shape) = (&*self.model, self.waiting.front()?.shape);
        let mut room = 0..(self.most_tokens / shape.tokens()).max(1);
        let (mut tasks, rest): (Vec<_>, Vec<_>) =
            self.waiting.drain(..).partition(|task| task.shape == shape && room.next().is_some());
        self.waiting = rest.into();
        stamp(model, &mut tasks);

        let (usual, count) = (&self.usual_negative, tasks.len());
        let mut others: Vec<&[i64]> =
            tasks.iter().filter_map(|task| task.negative.as_deref()).collect();
        others.retain(|ids| *ids != usual.0);
        others.sort_unstable();
        others.dedup();
        let prompts = tasks.iter().map(|task| &task.prompt[..]);
        let memories = model.remember(&prompts.chain(others.iter().copied()).collect::<Vec<_>>());
        let member = |(task, prompt): (&Task, &Memory)| {
            let negative = |ids: &[i64]| {
                others.binary_search(&ids).map_or(&usual.1, |at| &memories[count + at]).share()
            };
            Member {
                schedule: Schedule::new(
                    model.settings.conventions,
                    model.settings.flow_shift,
                    task.request.steps,
                ),
                guidance: task.request.guidance,
                prompt: prompt.share(),
                negative: task.negative.as_deref().map(negative),
            }
        };
        let members = tasks.iter().zip(&memories).map(member).collect();
        tasks.iter_mut().for_each(|task| task.batch_rows = count);
        stamp(model, &mut tasks);

        let config = &model.config.dit;
        let draw = |task: &Task| {
            rows::noise(task.seed, &[&[config.in_channels], &shape.latent[..]].concat())
        };
        let noise =
            model.backend.upload(&Tensor::stack(&tasks.iter().map(draw).collect::<Vec<_>>(), 0));
        let noise = dit::to_patches(&noise.movedim(1, -1), config);
        let turns = conditions::turns(model.backend, config.attention_head_dim, shape.patches);
        Some((tasks, Sampler::new(model.backend, members, &noise, turns)))
    }

    /// A stretch of decoding, or a step of denoising, or the start of a batch.
    fn queue_work(&mut self) {
        let model = &*self.model;
        if let Some((mut tasks, mut decoding)) = self.decoding.pop_front() {
            match decoding.step(model) {
                Some(videos) => {
                    let downloads = videos.map(|tensor| model.backend.download(&tensor));
                    stamp(model, &mut tasks);
                    self.leaving = Some((tasks, downloads));
                }
                None => self.decoding.push_front((tasks, decoding)),
            }
        } else if let Some((tasks, mut sampler)) = self.denoising.take() {
            sampler.step(model, &mut self.graphs);
            let are_done: Vec<bool> =
                (0..tasks.len()).map(|member| sampler.is_done(member)).collect();
            let mut is_done = are_done.iter();
            let (mut done, tasks): (Vec<_>, Vec<_>) =
                tasks.into_iter().partition(|_| is_done.next() == Some(&true));
            if let Some(shape) = done.first().map(|task| task.shape) {
                let latents =
                    dit::from_patches(&sampler.remove(&are_done), &model.config.dit, shape.patches);
                stamp(model, &mut done);
                while !done.is_empty() {
                    let (first, count) = (
                        latents.size()[0] - done.len() as i64,
                        decoding::at_once(&model.config.vae, shape, done.len()),
                    );
                    let decoding =
                        Decoding::new(model, &latents.narrow(0, first, count as i64), shape);
                    self.decoding.push_back((done.drain(..count).collect(), decoding));
                }
            }
            self.denoising = (!tasks.is_empty()).then_some((tasks, sampler));
        } else {
            self.denoising = self.start_batch();
        }
    }
}

/// `pixels` is on the host.
fn finished(task: Task, pixels: &Tensor) -> Chunk {
    let [count, height, width] = task.shape.pixels.map(|size| size as usize);
    let mut bytes = vec![0; pixels.numel()];
    pixels.copy_data(&mut bytes, pixels.numel());
    let seconds = task.stamps.windows(2).map(|pair| json!(pair[1].seconds_since(&pair[0])));
    let timings = seconds.chain(task.stamps.first().map(|_| json!(task.batch_rows)));
    Chunk {
        key: task.key,
        is_last: true,
        values: TIMINGS.map(String::from).into_iter().zip(timings).collect(),
        warning: (!task.warnings.is_empty()).then(|| task.warnings.join("; ")),
        frames: Some(Frames { count, width, height, fps: task.request.fps, pixels: bytes }),
        ..Chunk::default()
    }
}

impl Model for Stream {
    fn room(&self) -> usize {
        let is_idle =
            self.waiting.is_empty() && self.denoising.is_none() && self.decoding.is_empty();
        if is_idle { self.batch_size } else { 0 }
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let mut refused = Vec::new();
        for row in &rows {
            match self.open(row) {
                Ok(task) => self.waiting.push_back(task),
                Err(cause) => refused.push(rows::failure(row.key, cause)),
            }
        }
        refused
    }

    fn step(&mut self) -> Vec<Chunk> {
        let leaving = self.leaving.take();
        // A CPU has no work to go on with meanwhile.
        if leaving.is_none() || self.model.backend.gpu.is_some() {
            self.queue_work();
        }
        let Some((tasks, downloads)) = leaving else { return Vec::new() };
        let [pixels, are_sound] = downloads.map(Download::wait);
        let chunk = |(index, task): (i64, Task)| match are_sound.int64_value(&[index]) {
            0 => rows::failure(task.key, rows::OVERFLOW.into()),
            _ => finished(task, &pixels.get(index)),
        };
        (0..).zip(tasks).filter(|(_, task)| !task.is_cancelled).map(chunk).collect()
    }

    fn cancel(&mut self, key: u64) {
        self.waiting.retain(|task| task.key != key);
        self.denoising.take_if(|(tasks, sampler)| {
            let leave: Vec<bool> = tasks.iter().map(|task| task.key == key).collect();
            if leave.contains(&true) {
                _ = sampler.remove(&leave);
                tasks.retain(|task| task.key != key);
            }
            tasks.is_empty()
        });
        let is_wanted = |tasks: &mut Vec<Task>| {
            tasks.iter_mut().for_each(|task| task.is_cancelled |= task.key == key);
            tasks.iter().any(|task| !task.is_cancelled)
        };
        self.decoding.retain_mut(|(tasks, _)| is_wanted(tasks));
        self.leaving.take_if(|(tasks, _)| !is_wanted(tasks));
    }
}
