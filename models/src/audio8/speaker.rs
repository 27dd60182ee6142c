//! Audio8 as the decode loop sees it: rows become prompts, and their frames become audio.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_stage::protocol::{Chunk, Row};
use tch::Tensor;

use super::Audio8;
use super::codec::Decoding;
use super::config::FRAME_SAMPLES;
use super::frames::{Entrant, Progress, Slots};
use super::prompt::Prompt;
use crate::backend::Download;
use crate::generate::timing::Timing;
use crate::generate::{Generator, Occupant, RowGenerator};
use crate::voices::VoiceCache;
use crate::{limits, rows};

const TRANSCRIPT_COLUMNS: [&str; 7] = [
    "voice_text",
    "ref_text",
    "reference_text",
    "voice_transcript",
    "ref_transcript",
    "reference_transcript",
    "prompt_text",
];
/// Random weights never stop, so they are given as long as English takes.
const RANDOM_FRAMES_PER_CHAR: f64 = 1.33;
/// A stream's chunks double from the first size to the second. Each costs ten frames of context.
const CHUNK_FRAMES: [i64; 2] = [4, 24];
/// More would only hold up the rows that are under way.
const START_LIMIT: usize = 32;

pub(super) struct Task {
    prompt: Prompt,
    voice: Vec<f32>,
    seed: i64,
    limit: i64,
    decoding: Option<Decoding>,
    started: Instant,
    timing: Timing,
}

pub(super) struct Speaker {
    pub(super) slots: Slots,
    model: Arc<Audio8>,
    voices: VoiceCache,
    leaving: Vec<(Chunk, Option<Download>)>,
    pub(super) prepare: Duration,
}

impl Speaker {
    pub(super) fn new(model: Arc<Audio8>, slots: usize) -> Self {
        Self {
            slots: Slots::new(Arc::clone(&model), slots as i64),
            voices: VoiceCache::new(model.settings.keeps_voices),
            model,
            leaving: Vec::new(),
            prepare: Duration::ZERO,
        }
    }

    fn embed(&mut self, task: &mut Task) -> Tensor {
        let Audio8 { backend, network, codec, .. } = &*self.model;
        let Prompt { head, tail } = &task.prompt;
        let text =
            network.embeddings.index_select(0, &backend.upload_slice(&[&head[..], tail].concat()));
        let voice = std::mem::take(&mut task.voice);
        if voice.is_empty() {
            return text;
        }
        let frames =
            network.embed_frames(&self.voices.get(&voice, |samples| codec.encode(samples)));
        let middle = head.len() as i64;
        Tensor::cat(&[text.slice(0, 0, middle, 1), frames, text.slice(0, middle, None, 1)], 0)
    }

    /// Fails if the row has reached its limit, or gives a warning where the user set that.
    fn check_ending(&self, task: &Task, frames: i64) -> Result<Option<String>, String> {
        let Audio8 { config, settings, may_stop, .. } = &*self.model;
        if !may_stop || frames < task.limit {
            return Ok(None);
        }
        let is_users = settings.is_limit_users && frames == settings.limit;
        let way_out = if task.timing.prompt_tokens + frames < config.max_seq_len {
            "split the text, or raise the limit with --max-new"
        } else {
            "the prompt leaves room for no more, so split the text or shorten any voice"
        };
        let what = format!("the speech was cut off at the limit of {frames} frames");
        limits::cut_short(is_users, what, way_out).map(Some)
    }

    /// Queues the decoding of the frames that the row has made since its last chunk.
    fn send(&mut self, occupant: &mut Occupant<Task>, Progress { frames, is_live, .. }: Progress) {
        let warning = match self.check_ending(&occupant.task, frames) {
            Ok(warning) => warning,
            Err(cause) => return self.leaving.push((rows::failure(occupant.key, cause), None)),
        };
        let (Audio8 { backend, network, codec, settings, .. }, task) =
            (&*self.model, &mut occupant.task);
        let (start, done) = (Instant::now(), task.timing.frames);
        let wave = (frames > done).then(|| {
            let codes = self.slots.codes.get(occupant.slot).slice(0, done, frames, 1);
            backend.download(
                &codec.decode(task.decoding.get_or_insert_with(|| codec.decoding()), &codes),
            )
        });
        let mut chunk = Chunk { key: occupant.key, is_last: !is_live, warning, ..Chunk::default() };
        task.timing.frames = frames;
        if settings.is_timed {
            wave.as_ref().inspect(|wave| wave.wait_for_it());
            let Timing { codec, prompt_tokens, .. } = task.timing;
            let cached =
                network.slow.entry_bytes() * self.model.entries_read(prompt_tokens + frames / 2);
            task.timing = Timing {
                generate: start - task.started - codec,
                codec: codec + start.elapsed(),
                prepare: self.prepare,
                frame_bytes: network.frame_bytes() + cached,
                ..task.timing
            };
            chunk.values = task.timing.values(*backend);
        }
        self.leaving.push((chunk, wave));
    }
}

impl RowGenerator for Speaker {
    fn open(&mut self, row: Row) -> Result<Task, String> {
        let Audio8 { config, prompter, settings, may_stop, .. } = &*self.model;
        let (started, text) = (Instant::now(), rows::column(&row, "text"));
        let said = TRANSCRIPT_COLUMNS
            .iter()
            .map(|it| rows::column(&row, it))
            .find(|it| !it.trim().is_empty());
        let frames = row.audio.len().div_ceil(FRAME_SAMPLES as usize);
        if frames as i64 >= config.max_seq_len {
            let seconds = config.max_seq_len * FRAME_SAMPLES / i64::from(config.codec_sample_rate);
            return Err(format!(
                "the voice is over {seconds} s long, which leaves no room for speech"
            ));
        }
        let usual = if row.overrides_voice { "" } else { &settings.voice_text };
        let voice = (frames > 0).then(|| (said.as_deref().unwrap_or(usual), frames));
        let prompt = prompter.prompt(&text, voice)?;
        rows::check_voice(&row.audio)?;

        let prompt_tokens = (prompt.head.len() + frames + prompt.tail.len()) as i64;
        let mut limit =
            rows::fit(settings.limit, settings.is_forced, config.max_seq_len - prompt_tokens)?;
        if !may_stop && !settings.is_forced {
            limit = limit.min((text.chars().count() as f64 * RANDOM_FRAMES_PER_CHAR).ceil() as i64);
        }
        let (seed, timing) = (rows::seed(&row)?, Timing { prompt_tokens, ..Timing::default() });
        Ok(Task { prompt, voice: row.audio, seed, limit, decoding: None, started, timing })
    }
}

impl Generator for Speaker {
    type Task = Task;
    type Output = Chunk;

    fn start_limit(&self) -> usize {
        self.model.backend.gpu.map_or(1, |_| START_LIMIT)
    }

    fn start(&mut self, new: &mut [&mut Occupant<Task>]) {
        let enter = |Occupant { slot, task, steps_left, .. }: &mut &mut Occupant<Task>| {
            *steps_left = task.limit as usize;
            Entrant { slot: *slot, embedded: self.embed(task), limit: task.limit, seed: task.seed }
        };
        let entrants: Vec<Entrant> = new.iter_mut().map(enter).collect();
        self.slots.start(&entrants);
    }

    fn step(&mut self, slots: i64, _extras: u8) {
        self.slots.step(slots);
    }

    fn look(&mut self, occupants: &mut [&mut Occupant<Task>]) -> Vec<Chunk> {
        let Some(last) = occupants.last() else { return Vec::new() };
        let all = self.slots.progress(last.slot + 1);
        for occupant in occupants {
            let (progress, sent) = (all[occupant.slot as usize], occupant.task.timing.frames);
            let is_due = progress.frames - sent >= sent.clamp(CHUNK_FRAMES[0], CHUNK_FRAMES[1]);
            occupant.has_ended = !progress.is_live || progress.has_overflowed;
            if progress.has_overflowed {
                self.leaving.push((rows::failure(occupant.key, rows::OVERFLOW.into()), None));
            } else if occupant.has_ended || is_due && self.model.settings.streams_audio {
                self.send(occupant, progress);
            }
            if occupant.has_ended {
                self.slots.clear(occupant.slot);
            }
        }
        Vec::new()
    }

    fn deliver(&mut self, occupants: &mut [&mut Occupant<Task>]) -> Vec<Chunk> {
        let finish = |(chunk, wave): (Chunk, Option<Download>)| match wave {
            Some(wave) => rows::with_audio(chunk, &wave.wait()),
            None => chunk,
        };
        let chunks: Vec<Chunk> = self.leaving.drain(..).map(finish).collect();
        for failed in chunks.iter().filter(|chunk| chunk.error.is_some()) {
            occupants
                .iter_mut()
                .filter(|it| it.key == failed.key)
                .for_each(|it| it.has_ended = true);
        }
        chunks
    }

    fn cancel(&mut self, key: u64, slot: Option<i64>) {
        self.leaving.retain(|(chunk, _)| chunk.key != key);
        slot.inspect(|&slot| self.slots.clear(slot));
    }
}
