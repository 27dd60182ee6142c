//! One stream of Whisper: rows come in, their windows share the decode loop's slots, and rows go out.
//!
//! The detector works on rayon's threads, so that this thread can keep the device busy.

use std::collections::{HashMap, VecDeque};
use std::sync::{Arc, mpsc};
use std::time::Duration;

use pipeline_stage::protocol::{Chunk, Row};
use pipeline_stage::serve::Model;

use super::Whisper;
use super::attempts::Attempts;
use super::decoding::Decoding;
use super::recording::Recording;
use super::speech::SpeechMap;
use super::window::Sound;
use crate::generate::{DecodeLoop, GPU_STEPS_BETWEEN_LOOKS, Generator, Pace};
use crate::rows;

/// With nothing else to do, a step waits this long for the detector.
const DETECTOR_WAIT: Duration = Duration::from_millis(5);

pub(super) struct Transcriber {
    model: Arc<Whisper>,
    decode_loop: DecodeLoop<Decoding>,
    /// The long rows that the detector has yet to go through, with their seeds.
    unmapped: HashMap<u64, (Arc<Sound>, u32)>,
    map_sender: mpsc::Sender<(u64, SpeechMap)>,
    maps: mpsc::Receiver<(u64, SpeechMap)>,
    recordings: HashMap<u64, Recording>,
    /// The windows that wait for a slot, with their rows' keys.
    queue: VecDeque<(u64, Attempts)>,
}

impl Transcriber {
    pub(super) fn new(model: Arc<Whisper>, slots: usize) -> Self {
        let gpu = model.backend.gpu;
        let pace = Pace {
            slots,
            steps_between_looks: gpu.map_or(1, |_| GPU_STEPS_BETWEEN_LOOKS),
            is_graphed: gpu.is_some(),
            is_tuned: false,
            is_continuous: true,
        };
        let (map_sender, maps) = mpsc::channel();
        Self {
            decode_loop: DecodeLoop::new(Decoding::new(Arc::clone(&model), slots as i64), pace),
            model,
            unmapped: HashMap::new(),
            map_sender,
            maps,
            recordings: HashMap::new(),
            queue: VecDeque::new(),
        }
    }

    /// Returns the row's chunk if it has ended already.
    fn open(&mut self, row: Row) -> Option<Chunk> {
        let (key, seed) = (row.key, row.seed);
        if row.audio.is_empty() {
            return Some(rows::failure(key, "there is no audio".into()));
        }
        let bands = self.model.log_mel.is_none().then_some(self.model.config.num_mel_bins as usize);
        let sound = Sound::new(row, bands);
        if self.model.detector.is_some() {
            self.detect(key, Arc::clone(&sound));
            if sound.is_long() {
                self.unmapped.insert(key, (sound, seed));
                return None;
            }
        }
        self.follow(key, Recording::new(&self.model, sound, seed, None))
    }

    /// A short clip is decoded meanwhile, since the answer matters only once it has its text.
    fn detect(&self, key: u64, sound: Arc<Sound>) {
        let (model, maps) = (Arc::clone(&self.model), self.map_sender.clone());
        rayon::spawn(move || {
            let Some(detector) = &model.detector else { return };
            if sound.is_long() {
                let map = SpeechMap::new(detector, &sound.values, model.settings.gives_times());
                _ = maps.send((key, map));
            } else {
                sound.has_speech(detector);
            }
        });
    }

    /// Queues a row's next windows, or returns its chunk if it is done.
    fn follow(&mut self, key: u64, mut recording: Recording) -> Option<Chunk> {
        if recording.is_done() {
            return Some(Chunk { key, ..recording.into_chunk(&self.model) });
        }
        self.queue.extend(recording.next_windows(&self.model).into_iter().map(|it| (key, it)));
        self.recordings.insert(key, recording);
        None
    }

    fn take_maps(&mut self) -> Vec<Chunk> {
        let is_idle = self.queue.is_empty() && self.decode_loop.is_idle();
        let awaited = is_idle.then(|| self.maps.recv_timeout(DETECTOR_WAIT).ok()).flatten();
        let maps = Vec::from_iter(awaited.into_iter().chain(self.maps.try_iter()));
        let begin = |(key, map)| {
            let (sound, seed) = self.unmapped.remove(&key)?;
            self.follow(key, Recording::new(&self.model, sound, seed, Some(map)))
        };
        maps.into_iter().filter_map(begin).collect()
    }

    /// Encodes one batch of the waiting windows, and says whether there were any that fit.
    fn start_windows(&mut self) -> bool {
        let room = self.decode_loop.open_slots().min(self.decode_loop.generator.start_limit());
        let count = room.min(self.queue.len());
        self.decode_loop.start(self.queue.drain(..count).collect());
        count > 0
    }
}

impl Model for Transcriber {
    fn room(&self) -> usize {
        let promised = self.queue.len() + self.unmapped.len();
        let room = self.decode_loop.open_slots().saturating_sub(promised);
        room.min(self.decode_loop.generator.start_limit())
    }

    fn admit(&mut self, rows: Vec<Row>) -> Vec<Chunk> {
        let ended = rows.into_iter().filter_map(|row| self.open(row)).collect();
        self.start_windows();
        ended
    }

    fn step(&mut self) -> Vec<Chunk> {
        let mut chunks = self.take_maps();
        if self.start_windows() || self.decode_loop.is_idle() {
            return chunks;
        }
        for (key, outcome) in self.decode_loop.advance() {
            let mut recording = self.recordings.remove(&key).expect("a row outlives its windows");
            recording.take(&self.model, &outcome);
            chunks.extend(self.follow(key, recording));
        }
        chunks
    }

    fn cancel(&mut self, key: u64) {
        self.unmapped.remove(&key);
        self.recordings.remove(&key);
        self.queue.retain(|(own, _)| *own != key);
        self.decode_loop.evict(key);
    }
}
