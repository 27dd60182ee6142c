//! One stream of wav2vec2. Each step passes some windows of its rows through the network.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;
use serde_json::json;
use tch::{Kind, Tensor};

use super::greedy::{self, Choice};
use super::recognizer::Recognizer;
use super::windows::{Window, Windowing};
use crate::backend::Download;
use crate::{cpu, rows, words};

pub(super) const TRANSCRIPT: &str = "transcript";

#[derive(Debug, Clone, Copy)]
pub(super) struct Settings {
    pub(super) windowing: Windowing,
    pub(super) times_words: bool,
    /// The most rows that it takes at once, and the most windows in a pass.
    pub(super) batch_size: usize,
    /// The most hops in a pass of several windows.
    pub(super) pass_hops: i64,
}

/// A row of which some window has yet to be heard.
struct Waiting {
    key: u64,
    samples: Vec<f32>,
    next_window: usize,
}

/// Work that the device has been given.
struct Pass {
    /// Each comes with its row's key.
    windows: Vec<(u64, Window)>,
    /// Frames × the likeliest token and its probability.
    choices: Download,
}

pub(super) struct Stream {
    model: Arc<Recognizer>,
    settings: Settings,
    waiting: VecDeque<Waiting>,
    /// The host takes a pass over only once it has given the device the next.
    running: Option<Pass>,
    /// What each unfinished row's frames have chosen so far.
    paths: HashMap<u64, Vec<Choice>>,
}

impl Stream {
    pub(super) fn new(model: Arc<Recognizer>, settings: Settings) -> Self {
        Self { model, settings, waiting: VecDeque::new(), running: None, paths: HashMap::new() }
    }

    /// The next windows that fit in a pass, each with its row's place in the queue.
    fn take_windows(&mut self) -> Vec<(usize, Window)> {
        let Settings { windowing, batch_size, pass_hops, .. } = self.settings;
        let framing = self.model.config.framing();
        let mut windows = Vec::new();
        let mut hops = 0;
        let mut place = 0;
        while let Some(row) = self.waiting.get_mut(place) {
            let window = windowing.window(row.samples.len(), row.next_window);
            hops += framing.hops(window.samples.len() as i64);
            if windows.len() == batch_size || hops > pass_hops && !windows.is_empty() {
                break;
            }
            row.next_window += 1;
            let is_last = window.is_last;
            windows.push((place, window));
            place += usize::from(is_last);
        }
        windows
    }

    fn start_pass(&mut self) -> Option<Pass> {
        let windows = self.take_windows();
        if windows.is_empty() {
            return None;
        }
        let clips: Vec<&[f32]> = (windows.iter())
            .map(|(place, window)| &self.waiting[*place].samples[window.samples.clone()])
            .collect();
        let (best, tokens) = self.model.log_probabilities(&clips).max_dim(1, false);
        let choices = Tensor::stack(&[tokens.to_kind(Kind::Float), best.exp()], 1);
        let windows: Vec<(u64, Window)> =
            windows.into_iter().map(|(place, window)| (self.waiting[place].key, window)).collect();
        self.waiting.drain(..windows.iter().filter(|(_, window)| window.is_last).count());
        Some(Pass { windows, choices: self.model.backend.download(&choices) })
    }

    fn end_pass(&mut self, Pass { windows, choices }: Pass) -> Vec<Chunk> {
        let framing = self.model.config.framing();
        let choices = choices.wait();
        let mut rest = cpu::floats(&choices).as_chunks::<2>().0;
        let mut finished = Vec::new();
        for (key, Window { samples, kept, is_last }) in windows {
            let own;
            (own, rest) = rest.split_at(framing.frames(samples.len() as i64) as usize);
            // A row that was cancelled has no path.
            let Some(path) = self.paths.get_mut(&key) else { continue };
            let choice =
                |&[token, probability]: &[f32; 2]| Choice { token: token as u32, probability };
            path.extend(own[kept].iter().map(choice));
            if is_last && let Some(path) = self.paths.remove(&key) {
                finished.push(self.decode(key, &path));
            }
        }
        finished
    }

    fn decode(&self, key: u64, path: &[Choice]) -> Chunk {
        if path.iter().any(|choice| !choice.probability.is_finite()) {
            return rows::failure(
                key,
                "its values overflowed; --dtype bf16 or f32 may help".into(),
            );
        }
        let vocabulary = &self.model.vocabulary;
        let mut chunk = Chunk { key, is_last: true, ..Chunk::default() };
        chunk.values.insert(TRANSCRIPT.into(), greedy::transcript(vocabulary, path).into());
        if self.settings.times_words {
            let timed = greedy::words(vocabulary, path, self.model.frames_per_s());
            chunk.values.insert(words::COLUMN.into(), json!(timed));
        }
        chunk
    }
}

impl Model for Stream {
    fn room(&self) -> usize {
        if self.waiting.is_empty() { self.settings.batch_size } else { 0 }
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let framing = self.model.config.framing();
        let mut ended = Vec::new();
        for Row { key, audio: samples, .. } in rows {
            if !rows::are_finite(&samples) {
                ended.push(rows::failure(key, "it has samples that are not finite".into()));
            } else if framing.frames(samples.len() as i64) == 0 {
                ended.push(self.decode(key, &[]));
            } else {
                self.paths.insert(key, Vec::new());
                self.waiting.push_back(Waiting { key, samples, next_window: 0 });
            }
        }
        ended
    }

    fn step(&mut self) -> Vec<Chunk> {
        let started = self.start_pass();
        let due = match self.model.backend.gpu {
            Some(_) => std::mem::replace(&mut self.running, started),
            None => started,
        };
        due.map_or(Vec::new(), |pass| self.end_pass(pass))
    }

    fn cancel(&mut self, key: u64) {
        self.paths.remove(&key);
        self.waiting.retain(|row| row.key != key);
        // The key may come again, and must not then get this row's frames.
        for (_, window) in
            self.running.iter_mut().flat_map(|it| &mut it.windows).filter(|it| it.0 == key)
        {
            window.kept = 0..0;
            window.is_last = false;
        }
    }
}
