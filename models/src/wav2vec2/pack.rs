//! Clips laid end to end on the device, so that a batch needs no padding.
//!
//! Each clip starts on a whole hop. A convolution can then run over all of them as one signal: a
//! clip's frames hear only its own samples, and the one or two that straddle its end are dropped.

use rayon::prelude::*;
use tch::Tensor;

use super::config::{Framing, Preprocessor};
use crate::backend::Backend;
use crate::cpu;

/// transformers adds this to a clip's variance.
const VARIANCE_FLOOR: f64 = 1e-7;

/// Where one clip lies.
#[derive(Debug, Clone, Copy)]
pub(super) struct Place {
    pub(super) first_hop: i64,
    pub(super) hops: i64,
    pub(super) samples: i64,
    pub(super) frames: i64,
}

pub(super) struct Pack {
    pub(super) places: Vec<Place>,
    /// They are in f32. Zeros follow the last clip's hops, as far as any frame reaches.
    pub(super) samples: Tensor,
    /// The clip of each hop, with the last frame's overhang.
    pub(super) owners: Tensor,
}

impl Pack {
    /// There must be a clip, and each must be long enough for a frame.
    pub(super) fn new(
        backend: Backend,
        framing: Framing,
        preprocessor: &Preprocessor,
        clips: &[&[f32]],
    ) -> Self {
        let mut places = Vec::new();
        let mut owners = Vec::new();
        for (index, clip) in (0i64..).zip(clips) {
            let samples = clip.len() as i64;
            let (hops, frames) = (framing.hops(samples), framing.frames(samples));
            places.push(Place { first_hop: owners.len() as i64, hops, samples, frames });
            owners.resize(owners.len() + hops as usize, index);
        }
        owners.resize(owners.len() + framing.overhang() as usize, 0);

        let total = owners.len() as i64 * framing.hop + framing.field;
        let samples = cpu::filled(&[total], |mut rest| {
            let mut parts = Vec::new();
            for place in &places {
                parts.extend(rest.split_off_mut(..(place.hops * framing.hop) as usize));
            }
            rest.fill(0.0);
            parts.into_par_iter().zip(clips).for_each(|(part, clip)| {
                let (own, padding) = part.split_at_mut(clip.len());
                match preprocessor.do_normalize {
                    true => normalize(clip, own),
                    false => own.copy_from_slice(clip),
                }
                padding.fill(0.0);
            });
        });
        Self { places, samples: backend.upload(&samples), owners: backend.upload_slice(&owners) }
    }

    /// The clips' hops, without the overhang.
    pub(super) fn hops(&self) -> i64 {
        self.places.last().map_or(0, |place| place.first_hop + place.hops)
    }
}

/// Gives the clip a mean of 0 and a variance of 1.
fn normalize(clip: &[f32], out: &mut [f32]) {
    let mean = mean_of(clip, |sample| sample);
    let variance = mean_of(clip, |sample| (sample - mean) * (sample - mean));
    let scale = (variance + VARIANCE_FLOOR).sqrt().recip();
    for (out, &sample) in out.iter_mut().zip(clip) {
        *out = ((f64::from(sample) - mean) * scale) as f32;
    }
}

/// It keeps several sums, so that the compiler may use vectors.
fn mean_of(clip: &[f32], term: impl Fn(f64) -> f64) -> f64 {
    const LANES: usize = 8;
    let (groups, rest) = clip.as_chunks::<LANES>();
    let mut sums = [0.0; LANES];
    let mut add = |samples: &[f32]| {
        sums.iter_mut().zip(samples).for_each(|(sum, &sample)| *sum += term(sample.into()));
    };
    groups.iter().for_each(|group| add(group));
    add(rest);
    sums.iter().sum::<f64>() / clip.len() as f64
}
