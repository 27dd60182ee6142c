//! VibeVoice as the decode loop sees it: scripts become prompts, and every frame is a chunk.

use std::sync::Arc;
use std::time::{Duration, Instant};

use pipeline_stage::protocol::{Chunk, Row};
use tch::Tensor;

use super::VibeVoice;
use super::frames::{Entrant, Slots, Snapshot};
use super::script::{Prompt, Script};
use crate::generate::timing::Timing;
use crate::generate::{Generator, Occupant, RowGenerator};
use crate::limits::{self, joined};
use crate::rows;
use crate::voices::VoiceCache;

/// Random weights never stop, so they are given as long as English takes.
const RANDOM_FRAMES_PER_CHAR: f64 = 0.5;
/// Enough to fill a GPU, which then works on them while the host opens the next.
const START_LIMIT: usize = 8;
/// Sets a row's two kinds of noise apart.
const VOICE_SEED: i64 = 0x5eed_70ce;

pub(super) struct Task {
    pub(super) prompt: Prompt,
    /// It is kept for its voices.
    row: Row,
    /// For the latent of each that is used.
    pub(super) voice_noise: Vec<Tensor>,
    /// For each step that it may take.
    pub(super) noise: Tensor,
    warning: Option<String>,
    /// Whether the snapshot that is on its way was taken after it started.
    is_in_snapshot: bool,
    started: Instant,
    timing: Timing,
}

pub(super) struct Speaker {
    pub(super) slots: Slots,
    model: Arc<VibeVoice>,
    voices: VoiceCache,
    snapshot: Option<Snapshot>,
    pub(super) prepare: Duration,
}

impl Speaker {
    pub(super) fn new(model: Arc<VibeVoice>, slots: usize) -> Self {
        Self {
            slots: Slots::new(Arc::clone(&model), slots as i64),
            voices: VoiceCache::new(model.settings.keeps_voices),
            model,
            snapshot: None,
            prepare: Duration::ZERO,
        }
    }

    pub(super) fn entrant(&mut self, slot: i64, task: &mut Task) -> Entrant {
        let VibeVoice { backend, network, settings, .. } = &*self.model;
        let embedded = network.embeddings.index_select(0, &backend.upload_slice(&task.prompt.ids));
        let row = std::mem::take(&mut task.row);
        for ((samples, noise), &start) in
            rows::voices(&row).zip(&task.voice_noise).zip(&task.prompt.voice_starts)
        {
            let samples = settings.voice_limit.heard(samples);
            let mean = self
                .voices
                .get(samples, |samples| network.encode_voice(&backend.upload_slice(samples)));
            embedded
                .narrow(0, start, mean.size()[0])
                .copy_(&network.embed_voice(&mean, &backend.upload(noise)));
        }
        Entrant { slot, embedded, noise: std::mem::take(&mut task.noise) }
    }

    /// The most steps for a prompt of `tokens`.
    fn limit(&self, tokens: i64, text: &str) -> Result<i64, String> {
        let VibeVoice { config, settings, may_stop, .. } = &*self.model;
        let usual = match may_stop {
            true => tokens as f64 * settings.length_factor,
            false => text.chars().count() as f64 * RANDOM_FRAMES_PER_CHAR,
        };
        let asked = settings
            .forced_frames
            .unwrap_or(settings.most_steps.unwrap_or(i64::MAX).min(usual as i64));
        rows::fit(
            asked.max(1),
            settings.forced_frames.is_some(),
            config.language.max_position_embeddings - tokens,
        )
    }

    /// For a row that ran out of steps: its failure, or its warning if the user set that limit.
    fn cut_off(&self, tokens: i64, frames: i64) -> Result<String, String> {
        let VibeVoice { config, settings, .. } = &*self.model;
        let room = config.language.max_position_embeddings - tokens;
        let by_factor = ((tokens as f64 * settings.length_factor) as i64).max(1);
        let limit = room.min(by_factor);
        let is_users = settings.most_steps.is_some_and(|most| most <= limit)
            || settings.is_length_factor_users && by_factor == limit;
        let way_out = if by_factor < room {
            "split the text, or raise the limit with --option length_factor=N"
        } else {
            "the prompt leaves room for no more, so split the text"
        };
        let what = format!("the speech was cut off at the limit, after {frames} frames");
        limits::cut_short(is_users, what, way_out)
    }
}

impl RowGenerator for Speaker {
    fn open(&mut self, row: Row) -> Result<Task, String> {
        let VibeVoice { config, prompter, settings, .. } = &*self.model;
        let started = Instant::now();
        let (text, seed, width) =
            (rows::column(&row, "text"), rows::seed(&row)?, config.acoustic.vae_dim);
        let (script, slip) = Script::parse(&text)?;
        rows::check_voice(&row.audio)?;
        let voices: Vec<&[f32]> = rows::voices(&row).take(script.voices_wanted()).collect();
        let unmatched = script.unmatched(rows::voices(&row).count());
        let longest = voices.iter().copied().max_by_key(|voice| voice.len()).unwrap_or_default();
        let cut = settings.voice_limit.warning(longest);
        let heard = voices.iter().map(|voice| settings.voice_limit.heard(voice));
        let frames = Vec::from_iter(heard.map(|voice| voice.len().div_ceil(config.hop() as usize)));
        let prompt = prompter.prompt(&script, &frames)?;

        let voice = |(index, &frames): (i64, &usize)| {
            let drawn =
                rows::noise(seed.wrapping_add(VOICE_SEED * index), &[frames as i64 + 1, width]);
            drawn.slice(0, 1, None, 1) * drawn.get(0).get(0)
        };
        let prompt_tokens = prompt.ids.len() as i64;
        Ok(Task {
            voice_noise: (1..).zip(&frames).map(voice).collect(),
            // PyTorch's draws depend on the length only in their last 16, so a limit changes no frame.
            noise: rows::noise(seed, &[self.limit(prompt_tokens, &text)? + 16, width])
                .slice(0, 0, -16, 1),
            prompt,
            warning: joined([slip, unmatched, cut]),
            is_in_snapshot: false,
            started,
            timing: Timing { prompt_tokens, ..Timing::default() },
            row,
        })
    }
}

impl Generator for Speaker {
    type Task = Task;
    type Output = Chunk;

    fn start_limit(&self) -> usize {
        self.slots.has_room_for().min(self.model.backend.gpu.map_or(1, |_| START_LIMIT))
    }

    fn start(&mut self, new: &mut [&mut Occupant<Task>]) {
        let enter = |occupant: &mut &mut Occupant<Task>| {
            occupant.steps_left = occupant.task.noise.size()[0] as usize;
            self.entrant(occupant.slot, &mut occupant.task)
        };
        let entrants: Vec<Entrant> = new.iter_mut().map(enter).collect();
        self.slots.start(&entrants);
    }

    fn has_moved(&mut self) -> bool {
        std::mem::take(&mut self.slots.has_moved)
    }

    fn step(&mut self, slots: i64, _extras: u8) {
        self.slots.step(slots);
    }

    fn look(&mut self, occupants: &mut [&mut Occupant<Task>]) -> Vec<Chunk> {
        self.snapshot = occupants.last().map(|last| self.slots.snapshot(last.slot + 1));
        occupants.iter_mut().for_each(|occupant| occupant.task.is_in_snapshot = true);
        // A CPU has done the work already.
        if self.model.backend.gpu.is_none() { self.deliver(occupants) } else { Vec::new() }
    }

    fn deliver(&mut self, occupants: &mut [&mut Occupant<Task>]) -> Vec<Chunk> {
        let Some((all, audio)) = self.snapshot.take().map(Snapshot::wait) else {
            return Vec::new();
        };
        let (VibeVoice { backend, network, settings, may_stop, .. }, mut chunks) =
            (&*self.model, Vec::new());
        for occupant in occupants.iter_mut().filter(|it| it.task.is_in_snapshot) {
            let (progress, task) = (all[occupant.slot as usize], &mut occupant.task);
            let has_spoken =
                std::mem::replace(&mut task.timing.frames, progress.frames) < progress.frames;
            if progress.is_live && !has_spoken {
                continue;
            }
            let mut chunk =
                Chunk { key: occupant.key, is_last: !progress.is_live, ..Chunk::default() };
            if chunk.is_last {
                let is_cut = *may_stop && !progress.has_stopped;
                let cut = is_cut.then(|| self.cut_off(task.timing.prompt_tokens, progress.frames));
                match cut.transpose() {
                    Ok(cut) => chunk.warning = joined([task.warning.take(), cut]),
                    Err(cause) => chunk.error = Some(cause),
                }
            }
            if chunk.is_last && settings.is_timed {
                let cached = network.language.entry_bytes()
                    * (task.timing.prompt_tokens + progress.frames) as usize;
                let (generate, frame_bytes) =
                    (task.started.elapsed(), network.frame_bytes() + cached);
                chunk.values =
                    Timing { generate, prepare: self.prepare, frame_bytes, ..task.timing }
                        .values(*backend);
            }
            if has_spoken {
                chunk = rows::with_audio(chunk, &audio.get(occupant.slot));
            } else if progress.frames == 0 {
                chunk.error =
                    Some("it made no audio; for timing, --forced-length makes it speak".into());
            }
            occupant.has_ended = chunk.is_last;
            if chunk.is_last {
                self.slots.clear(occupant.slot);
            }
            chunks.push(chunk);
        }
        chunks
    }

    fn cancel(&mut self, _key: u64, slot: Option<i64>) {
        slot.inspect(|&slot| self.slots.clear(slot));
    }
}
