//! What the model pool's tests share.

use pipeline_stage::Device;
use pipeline_stage::protocol::ModelInfo;

/// Numbers that depend only on their seed.
pub(super) struct Random(pub(super) u64);

impl Random {
    pub(super) fn below(&mut self, end: usize) -> usize {
        self.0 += 1 << 32;
        twox_hash::XxHash3_128::oneshot(&self.0.to_le_bytes()) as usize % end
    }
}

/// A model that reads text, and has one stream.
pub(super) fn info(batch_size: usize) -> ModelInfo {
    ModelInfo {
        takes_audio: None,
        takes_only_columns: false,
        outputs: Vec::new(),
        makes_audio: None,
        makes_frames: false,
        makes_rows: false,
        shape_columns: Vec::new(),
        device: Device::Cpu,
        precision: None,
        batch_size,
        streams: 1,
        is_continuous: false,
        can_make_features: false,
        revision: None,
        sources: Vec::new(),
        code: Default::default(),
        used_options: Vec::new(),
        warnings: Vec::new(),
    }
}
