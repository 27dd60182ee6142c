//! Whisper as the decode loop sees it. A row is one sequence for each 30 s window of its audio.

use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, Row};
use serde_json::{Value, json};
use tch::Tensor;

use super::config::{POSITIONS, WINDOW_FRAMES};
use super::log_mel::{HOP, WINDOW_SAMPLES};
use super::{LANGUAGE, SEGMENTS, TRANSCRIPT, Whisper, segments};
use crate::backend::cuda::Graph;
use crate::generate::{CHOSEN, Prompt, Sequences, TokenModel};
use crate::layers::attention::Cache;

const FRAMES_PER_SECOND: f64 = 100.0;
/// More would only take more memory. On a CPU, one clip's activations stay in cache.
const GPU_CLIPS_AT_ONCE: usize = 32;

pub(super) struct Task {
    /// Frames × bands, on the host or on the device.
    features: Tensor,
    /// The frames that hold audio, and how many of them have been transcribed.
    frames: i64,
    done: i64,
    is_long: bool,
    seed: u32,
    language: i64,
    has_text: bool,
    /// Text that the engine has not been sent.
    unsent: String,
    segments: Vec<Value>,
}

impl Task {
    /// The transcript's next part. Spaces are held back until text follows them, so that the
    /// whole has none at either end, even if its first or last windows are empty.
    fn take_text(&mut self) -> String {
        let spaces = self.unsent.split_off(self.unsent.trim_end().len());
        let text = std::mem::replace(&mut self.unsent, spaces);
        let text = if self.has_text { text } else { text.trim_start().into() };
        self.has_text |= !text.is_empty();
        text
    }
}

/// One stream's caches.
pub(super) struct Transcriber {
    /// The encoder for one clip, with its input and output. Launching it takes longer than running it.
    lone_encoder: Option<(Graph, Tensor, Tensor)>,
    model: Arc<Whisper>,
    /// The encoder's output for each slot.
    memory: Tensor,
    caches: Vec<Cache>,
}

impl Transcriber {
    pub(super) fn new(model: Arc<Whisper>, slots: i64) -> Self {
        let Whisper { backend, config, .. } = &*model;
        let (width, heads) = (config.d_model, config.decoder_attention_heads);
        let cache = |_| Cache::new(*backend, slots, model.capacity(), width, heads);
        let caches = (0..config.decoder_layers).map(cache).collect();
        let mut new = Self {
            lone_encoder: None,
            memory: backend.zeros(&[slots, POSITIONS, width]),
            caches,
            model,
        };
        // cuDNN plans its attention for each batch size, which is slow.
        let most = new.model.backend.gpu.map_or(0, |_| slots.min(GPU_CLIPS_AT_ONCE as i64));
        for clips in (0..).map(|power| 1 << power).take_while(|&clips| clips <= most) {
            _ = new.model.network.encoder.forward(&new.blank_windows(clips));
        }
        new.lone_encoder = new.model.backend.gpu.map(|_| {
            let (input, mut output) = (new.blank_windows(1), Tensor::new());
            (Graph::capture(|| output = new.model.network.encoder.forward(&input)), input, output)
        });
        new
    }

    fn blank_windows(&self, clips: i64) -> Tensor {
        self.model.backend.zeros(&[clips, WINDOW_FRAMES, self.model.config.num_mel_bins])
    }

    /// Long audio needs them to find where its windows start.
    fn has_timestamps(&self, task: &Task) -> bool {
        self.model.settings.timestamps || task.is_long && self.model.settings.may_end
    }

    fn prompt(&self, task: &Task) -> Vec<i64> {
        let Whisper { vocabulary, settings, .. } = &*self.model;
        let mut tokens = vec![vocabulary.start_of_transcript];
        tokens.extend(settings.task.iter().flat_map(|&what| [task.language, what]));
        tokens.extend((!self.has_timestamps(task)).then_some(vocabulary.no_timestamps));
        tokens
    }

    fn copy_window(&self, task: &Task, window: &Tensor) {
        let len = (task.features.size()[0] - task.done).min(WINDOW_FRAMES);
        let frames = self.model.backend.upload(&task.features.narrow(0, task.done, len));
        window.narrow(0, 0, len).copy_(&frames);
        // A short clip was padded to 30 s with silence, and its last frame is that. The rest is zeros.
        if !task.is_long {
            window.narrow(0, len, WINDOW_FRAMES - task.done - len).copy_(&frames.get(len - 1));
        }
    }
}

impl TokenModel for Transcriber {
    type Task = Task;

    fn stop_token(&self) -> i64 {
        self.model.vocabulary.end_of_text
    }

    fn prefill_limit(&self) -> usize {
        self.model.backend.gpu.map_or(1, |_| GPU_CLIPS_AT_ONCE)
    }

    fn open(&self, row: Row) -> Result<Task, String> {
        let bands = self.model.config.num_mel_bins;
        let features = match &self.model.log_mel {
            _ if row.audio.is_empty() => return Err("there is no audio".into()),
            Some(log_mel) => log_mel.forward(&row.audio),
            None => Tensor::from_slice(&row.audio).view([-1, bands]),
        };
        Ok(Task {
            frames: (row.num_samples as i64 / HOP).clamp(1, features.size()[0]),
            features,
            done: 0,
            is_long: row.num_samples as i64 > WINDOW_SAMPLES,
            seed: row.seed,
            language: self.model.settings.language.unwrap_or(CHOSEN),
            has_text: false,
            unsent: String::new(),
            segments: Vec::new(),
        })
    }

    fn prefill(&mut self, tasks: &[&Task], slots: &Tensor) -> Vec<Prompt> {
        let mut start = 0;
        while start < tasks.len() {
            let clips = 1 << (tasks.len() - start).ilog2();
            let windows = self.blank_windows(clips);
            (0..clips)
                .zip(&tasks[start..])
                .for_each(|(clip, task)| self.copy_window(task, &windows.get(clip)));
            let encoded = match self.lone_encoder.as_mut().filter(|_| clips == 1) {
                Some((graph, input, output)) => {
                    input.copy_(&windows);
                    graph.replay();
                    output.shallow_clone()
                }
                None => self.model.network.encoder.forward(&windows),
            };
            _ = self.memory.index_copy_(0, &slots.narrow(0, start as i64, clips), &encoded);
            start += clips as usize;
        }
        let prompt = |task: &&Task| {
            let tokens = self.prompt(task);
            Prompt {
                limit: self.model.settings.limit.min(self.model.capacity() as usize - tokens.len()),
                tokens,
                seed: (task.done as u64) << 32 | u64::from(task.seed),
                is_special: self.has_timestamps(task),
            }
        };
        tasks.iter().map(prompt).collect()
    }

    fn logits(&self, sequences: &Sequences, any_has_timestamps: bool) -> Tensor {
        let (Whisper { network, rules, .. }, memory) =
            (&*self.model, self.memory.narrow(0, 0, sequences.len()));
        let logits =
            rules.apply(network.decoder.forward(sequences, &self.caches, &memory), sequences);
        if any_has_timestamps { rules.apply_timestamps(logits, sequences) } else { logits }
    }

    fn finish(&self, task: &mut Task, tokens: &[i64]) -> Chunk {
        let Whisper { vocabulary, settings, .. } = &*self.model;
        let (prompt, added) = tokens.split_at(self.prompt(task).len());
        task.language = if settings.task.is_some() { prompt[1] } else { task.language };
        let ended = added.strip_suffix(&[vocabulary.end_of_text]);
        let (added, window) =
            (ended.unwrap_or(added), (task.frames - task.done).min(WINDOW_FRAMES));

        let (mut text, mut heard) = (vocabulary.text(added), window);
        if self.has_timestamps(task) {
            let segments;
            (segments, heard) = segments::split(added, vocabulary.no_timestamps + 1, window);
            text = vocabulary
                .text(&segments.iter().flat_map(|it| it.tokens).copied().collect::<Vec<_>>());
            let seconds =
                |frame: i64| (task.done + frame).min(task.frames) as f64 / FRAMES_PER_SECOND;
            for segments::Segment { frames, tokens } in segments {
                let (start, end, text) =
                    (seconds(frames.start), seconds(frames.end), vocabulary.text(tokens));
                task.segments.push(json!({"start": start, "end": end, "text": text.trim()}));
            }
        }
        task.done += if settings.may_end { heard } else { window };

        let mut chunk = Chunk { is_last: task.done >= task.frames, ..Chunk::default() };
        // The engine joins a row's texts, so only the transcript comes in parts.
        task.unsent += &text;
        let part = task.take_text();
        chunk.values.insert(TRANSCRIPT.into(), part.into());
        if chunk.is_last {
            let language = vocabulary.language_code(task.language).unwrap_or("en");
            chunk.values.insert(LANGUAGE.into(), language.into());
        }
        if chunk.is_last && settings.timestamps {
            chunk.values.insert(SEGMENTS.into(), json!(task.segments).to_string().into());
        }
        chunk.warning = (ended.is_none() && settings.may_end)
            .then(|| format!("the transcript was cut off at the limit of {} tokens", added.len()));
        chunk
    }
}
