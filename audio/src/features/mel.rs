//! Triangular mel filters, as each library lays them out.

/// For each band, the spectrum bins that it covers and their weights.
pub(super) type MelBank = Vec<Vec<(usize, f32)>>;

/// Triangles that are straight on the mel axis. They leave out the Nyquist bin.
pub(super) fn kaldi(
    bands: usize,
    fft_size: usize,
    rate: f64,
    low_hz: f64,
    high_hz: f64,
) -> MelBank {
    let mel = |hz: f64| 1127.0 * (1.0 + hz / 700.0).ln();
    let step = (mel(high_hz) - mel(low_hz)) / (bands + 1) as f64;
    let bin_mels: Vec<f64> =
        (0..fft_size / 2).map(|bin| mel(bin as f64 * rate / fft_size as f64)).collect();
    let triangle = |band: usize| {
        let centre = mel(low_hz) + (band + 1) as f64 * step;
        let weights = bin_mels.iter().map(|at| (1.0 - (at - centre).abs() / step) as f32);
        weights.enumerate().filter(|&(_, weight)| weight > 1e-9).collect()
    };
    (0..bands).map(triangle).collect()
}

/// Triangles whose corners are snapped down to whole bins, so narrow ones can be empty.
pub(super) fn ludwig(bands: usize, fft_size: usize, rate: f64) -> MelBank {
    let top = 2595.0 * (1.0 + (rate / 2.0).trunc() / 700.0).log10();
    let corner = |index: usize| {
        let hz = 700.0 * (10f64.powf(top * index as f64 / (bands + 1) as f64 / 2595.0) - 1.0);
        ((fft_size + 1) as f64 * hz / rate) as usize
    };
    let triangle = |band: usize| {
        let (left, centre, right) = (corner(band), corner(band + 1), corner(band + 2));
        let rising = (left..centre).map(|bin| (bin, (bin - left) as f32 / (centre - left) as f32));
        let falling =
            (centre..right).map(|bin| (bin, (right - bin) as f32 / (right - centre) as f32));
        rising.chain(falling).filter(|&(_, weight)| weight > 0.0).collect()
    };
    (0..bands).map(triangle).collect()
}

/// Triangles of unit area that are straight in Hz, on Slaney's scale.
pub(super) fn slaney(bands: usize, fft_size: usize, rate: f64, edges_hz: (f64, f64)) -> MelBank {
    // The scale is linear up to 15 mel, at 1 kHz, and logarithmic from there.
    let per_mel = 6.4f64.ln() / 27.0;
    let [bottom, top] = [edges_hz.0, edges_hz.1].map(|hz| match hz {
        ..1000.0 => hz * 3.0 / 200.0,
        _ => 15.0 + (hz / 1000.0).ln() / per_mel,
    });
    let corner = |index: usize| match bottom + (top - bottom) * index as f64 / (bands + 1) as f64 {
        mel @ ..15.0 => mel * 200.0 / 3.0,
        mel => 1000.0 * ((mel - 15.0) * per_mel).exp(),
    };
    let triangle = |band: usize| {
        let (left, centre, right) = (corner(band), corner(band + 1), corner(band + 2));
        let weights = (0..=fft_size / 2).map(|bin| {
            let hz = bin as f64 * rate / fft_size as f64;
            let height = ((hz - left) / (centre - left)).min((right - hz) / (right - centre));
            (height * 2.0 / (right - left)) as f32
        });
        weights.enumerate().filter(|&(_, weight)| weight > 1e-12).collect()
    };
    (0..bands).map(triangle).collect()
}
