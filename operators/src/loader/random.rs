//! Random numbers that depend on their place alone, so that any rank can start anywhere.

/// What a number is for. The values are part of every saved state, and must not change.
#[derive(Clone, Copy)]
pub(super) enum Purpose {
    Order = 1,
    Jitter = 2,
    Speed = 3,
    Crop = 4,
}

#[derive(Clone, Copy)]
pub(super) struct Draws(u64);

impl Draws {
    pub(super) fn new(seed: u64, epoch: u64, purpose: Purpose) -> Self {
        Self(mix(mix(mix(seed) ^ epoch) ^ purpose as u64))
    }

    pub(super) fn bits(self, index: usize) -> u64 {
        mix(self.0 ^ mix(index as u64))
    }

    /// From 0 up to, but not including, 1.
    pub(super) fn fraction(self, index: usize) -> f64 {
        (self.bits(index) >> 11) as f64 / (1u64 << 53) as f64
    }
}

/// A step of SplitMix64.
fn mix(state: u64) -> u64 {
    let mut bits = state.wrapping_add(0x9e37_79b9_7f4a_7c15);
    bits = (bits ^ bits >> 30).wrapping_mul(0xbf58_476d_1ce4_e5b9);
    bits = (bits ^ bits >> 27).wrapping_mul(0x94d0_49bb_1331_11eb);
    bits ^ bits >> 31
}
