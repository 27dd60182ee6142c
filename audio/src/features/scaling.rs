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
            Self::Standard => standardise(values, dim),
            Self::Decibels => dispatch!(Level::new(), _ => {
                let peak = values.iter().copied().fold(f32::MIN, f32::max) * (10.0 * LOG10_E);
                values.iter_mut().for_each(|it| *it = (*it * (10.0 * LOG10_E)).max(peak - RANGE));
            }),
        }
    }
}

fn standardise(values: &mut [f32], dim: usize) {
    let frames = (values.len() / dim) as f64;
    let (mut means, mut deviations) = (vec![0.0; dim], vec![0.0; dim]);
    for row in values.chunks_exact(dim) {
        means.iter_mut().zip(row).for_each(|(sum, &value)| *sum += f64::from(value));
    }
    means.iter_mut().for_each(|sum| *sum /= frames);
    for row in values.chunks_exact(dim) {
        for ((sum, &value), mean) in deviations.iter_mut().zip(row).zip(&means) {
            *sum += (f64::from(value) - mean).powi(2);
        }
    }
    // Ludwig gives NaN for a single frame; this gives zero.
    deviations.iter_mut().for_each(|sum| *sum = (*sum / (frames - 1.0).max(1.0)).sqrt() + 1e-10);
    for row in values.chunks_exact_mut(dim) {
        for ((value, mean), deviation) in row.iter_mut().zip(&means).zip(&deviations) {
            *value = ((f64::from(*value) - mean) / deviation) as f32;
        }
    }
}
