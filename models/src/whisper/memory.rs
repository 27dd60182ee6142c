//! The encoder's output for the window in each slot, which is what the decoder attends to.

use std::sync::Arc;

use tch::Tensor;

use super::Whisper;
use super::config::{POSITIONS, WINDOW_FRAMES};
use super::window::{Origin, Window};
use crate::backend::cuda::Graph;

/// More would only take more memory. On a CPU, one window's activations stay in cache.
const GPU_WINDOWS_AT_ONCE: usize = 32;

pub(super) struct Memory {
    /// The encoder for one window, with its input and output. Launching it takes longer than running it.
    lone_encoder: Option<(Graph, Tensor, Tensor)>,
    model: Arc<Whisper>,
    /// Slots × beams × positions × width. Each beam has a copy.
    encoded: Tensor,
}

impl Memory {
    pub(super) fn new(model: Arc<Whisper>, slots: i64) -> Self {
        let Whisper { backend, config, settings, .. } = &*model;
        let encoded = backend.zeros(&[slots, settings.search.beams, POSITIONS, config.d_model]);
        let mut new = Self { lone_encoder: None, model, encoded };
        // cuDNN plans its attention for each batch size, which is slow.
        let most = new.model.backend.gpu.map_or(0, |_| slots.min(GPU_WINDOWS_AT_ONCE as i64));
        for count in (0..).map(|power| 1 << power).take_while(|&count| count <= most) {
            _ = new.model.network.encoder.forward(&new.blank_features(count));
        }
        new.lone_encoder = new.model.backend.gpu.map(|_| {
            let (input, mut output) = (new.blank_features(1), Tensor::new());
            (Graph::capture(|| output = new.model.network.encoder.forward(&input)), input, output)
        });
        new
    }

    /// The most windows to encode together.
    pub(super) fn batch_limit(&self) -> usize {
        self.model.backend.gpu.map_or(1, |_| GPU_WINDOWS_AT_ONCE)
    }

    /// That of every beam of the first so many slots.
    pub(super) fn rows(&self, slots: i64) -> Tensor {
        self.encoded.narrow(0, 0, slots).flatten(0, 1)
    }

    pub(super) fn of_slot(&self, slot: i64) -> Tensor {
        self.encoded.get(slot).get(0)
    }

    pub(super) fn encode(&mut self, windows: &[&Window], slots: &Tensor) {
        let mut start = 0;
        while start < windows.len() {
            let count = 1 << (windows.len() - start).ilog2();
            let features = self.features(&windows[start..][..count]);
            let encoded = match self.lone_encoder.as_mut().filter(|_| count == 1) {
                Some((graph, input, output)) => {
                    input.copy_(&features);
                    graph.replay();
                    output.shallow_clone()
                }
                None => self.model.network.encoder.forward(&features),
            };
            let copies = encoded.unsqueeze(1).expand([-1, self.encoded.size()[1], -1, -1], false);
            _ = self.encoded.index_copy_(0, &slots.narrow(0, start as i64, count as i64), &copies);
            start += count;
        }
    }

    fn blank_features(&self, count: i64) -> Tensor {
        self.model.backend.zeros(&[count, WINDOW_FRAMES, self.model.config.num_mel_bins])
    }

    /// Windows × frames × bands.
    fn features(&self, windows: &[&Window]) -> Tensor {
        // The features of any other window are a part of its whole recording's.
        let is_own_clip =
            |window: &Window| window.origin != Origin::InOrder || window.len() == window.sound.len;
        let log_mel = self.model.log_mel.as_ref();
        if let Some(log_mel) = log_mel.filter(|_| windows.iter().all(|it| is_own_clip(it))) {
            return log_mel.windows(&Vec::from_iter(windows.iter().map(|it| samples(it))));
        }
        let features = self.blank_features(windows.len() as i64);
        for (index, window) in (0..).zip(windows) {
            match log_mel.filter(|_| is_own_clip(window)) {
                Some(log_mel) => {
                    features.get(index).copy_(&log_mel.windows(&[samples(window)]).get(0))
                }
                None => self.copy_frames(window, &features.get(index)),
            }
        }
        features
    }

    fn copy_frames(&self, window: &Window, place: &Tensor) {
        let Whisper { backend, config, log_mel, .. } = &*self.model;
        let (sound, first) = (&window.sound, window.first_frame());
        let frames = match log_mel {
            Some(log_mel) => {
                let all = sound.features.get_or_init(|| log_mel.recording(&sound.values).into());
                all.slice(0, first, first + WINDOW_FRAMES, 1)
            }
            None => {
                let rest = &sound.values[(first * config.num_mel_bins) as usize..];
                let len = rest.len().min((WINDOW_FRAMES * config.num_mel_bins) as usize);
                backend.upload_slice(&rest[..len]).view([-1, config.num_mel_bins])
            }
        };
        let len = frames.size()[0];
        place.narrow(0, 0, len).copy_(&frames);
        // A short clip was padded to 30 s with silence, and its last frame is that. The rest is zeros.
        if !sound.is_long() {
            place.narrow(0, len, WINDOW_FRAMES - first - len).copy_(&frames.get(len - 1));
        }
    }
}

fn samples(window: &Window) -> Vec<&[f32]> {
    window.pieces.iter().map(|piece| &window.sound.values[piece.clone()]).collect()
}
