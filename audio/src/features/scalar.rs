//! A recipe followed literally, a frame at a time: the vector kernel's oracle.

use realfft::RealFftPlanner;

use super::recipe::Recipe;

/// `None` if the clip has no frames.
pub(super) fn filter_bank(recipe: &Recipe, samples: &[f32]) -> Option<Vec<f32>> {
    let frames = Some(recipe.framing.count(samples.len())).filter(|&frames| frames > 0)?;
    let mut prepared = samples.to_vec();
    if let Some(preparation) = recipe.preparation {
        preparation.apply(samples, recipe.framing, Default::default(), frames, &mut prepared);
    }
    let fft = RealFftPlanner::new().plan_fft_forward(recipe.fft_size);
    let (mut spectrum, mut out) = (fft.make_output_vec(), Vec::new());
    for index in 0..frames {
        let mut padded = fft.make_input_vec();
        let frame = &mut padded[..recipe.framing.length];
        recipe.framing.copy(&prepared, index..index + 1, frame);
        let sum = if recipe.removes_mean { frame.iter().sum() } else { 0.0 };
        let mean = sum / frame.len() as f32;
        let mut previous = frame[0] - mean;
        for (sample, weight) in frame.iter_mut().zip(&recipe.window) {
            let centred = *sample - mean;
            *sample = (centred - recipe.frame_emphasis * previous) * weight;
            previous = centred;
        }
        fft.process(&mut padded, &mut spectrum).unwrap();
        out.extend(recipe.mel.iter().map(|taps| {
            let energy: f32 =
                taps.iter().map(|&(bin, weight)| weight * spectrum[bin].norm_sqr()).sum();
            recipe.log_floor.map_or(energy, |floor| (energy + recipe.log_offset).max(floor).ln())
        }));
    }
    Some(out)
}
