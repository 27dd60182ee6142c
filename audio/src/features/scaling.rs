//! Rescaling that depends on all of a clip's frames.

use std::f32::consts::LOG10_E;

use fearless_simd::{Level, dispatch};

/// In decibels below the peak.
const RANGE: f32 = 80.0;

#[derive(Clone, Copy)]
pub(super) enum Scaling {
    /// Zero mean and unit variance in each column.
    Standard,
    /// From natural logs to decibels, with a floor below the peak.
    Decibels,
}

impl Scaling {
    pub(super) fn apply(self, values: &mut [f32], dim: usize) {
        match self {
            Self::Standard => {
                let mut means = Means::new(dim);
                means.add(values);
                let mut deviations = means.into_deviations();
                deviations.add(values);
                deviations.standardise(values);
            }
            Self::Decibels => to_decibels(values, peak(values)),
        }
    }
}

pub(super) fn peak(values: &[f32]) -> f32 {
    dispatch!(Level::new(), _ => values.iter().copied().fold(f32::MIN, f32::max))
}

/// `peak` is the whole clip's.
pub(super) fn to_decibels(logs: &mut [f32], peak: f32) {
    let floor = peak * (10.0 * LOG10_E) - RANGE;
    dispatch!(Level::new(), _ => {
        logs.iter_mut().for_each(|log| *log = (*log * (10.0 * LOG10_E)).max(floor));
    });
}

/// The first pass over a clip's frames, which sums each column.
pub(super) struct Means {
    sums: Vec<f64>,
    frames: usize,
}

impl Means {
    pub(super) fn new(dim: usize) -> Self {
        Self { sums: vec![0.0; dim], frames: 0 }
    }

    pub(super) fn add(&mut self, values: &[f32]) {
        self.frames += values.len() / self.sums.len();
        for row in values.chunks_exact(self.sums.len()) {
            self.sums.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
        }
    }

    pub(super) fn into_deviations(self) -> Deviations {
        let frames = self.frames as f64;
        let means = self.sums.iter().map(|sum| sum / frames).collect();
        Deviations { means, squares: vec![0.0; self.sums.len()], frames }
    }
}

/// The second pass, which sums each column's squared distances from its mean.
pub(super) struct Deviations {
    means: Vec<f64>,
    squares: Vec<f64>,
    frames: f64,
}

impl Deviations {
    pub(super) fn add(&mut self, values: &[f32]) {
        for row in values.chunks_exact(self.means.len()) {
            for ((sum, &value), mean) in self.squares.iter_mut().zip(row).zip(&self.means) {
                *sum += (f64::from(value) - mean).powi(2);
            }
        }
    }

    pub(super) fn standardise(&self, values: &mut [f32]) {
        // Ludwig gives NaN for a single frame; this gives zero.
        let deviation = |sum: &f64| (sum / (self.frames - 1.0).max(1.0)).sqrt() + 1e-10;
        let deviations: Vec<f64> = self.squares.iter().map(deviation).collect();
        for row in values.chunks_exact_mut(self.means.len()) {
            for ((value, mean), deviation) in row.iter_mut().zip(&self.means).zip(&deviations) {
                *value = ((f64::from(*value) - mean) / deviation) as f32;
            }
        }
    }
}
