//! Microseconds per second of audio for each stage, on one thread:
//! `cargo bench -p pipeline-audio -- FILE…`, with absolute paths.

use std::error::Error;
use std::hint::black_box;
use std::time::{Duration, Instant};

use pipeline_audio::{Decoder, Features, Request, simd_level};

const REPEATS: usize = 200;

fn main() -> Result<(), Box<dyn Error>> {
    let features = Features::lhotse();
    let mut decoder = Decoder::new();
    println!("µs per second of audio, best of {REPEATS}, {features}, {}", simd_level());
    println!("{:>8} {:>8} {:>8}", "decode", "resample", "features");
    for path in std::env::args().skip(1).filter(|argument| !argument.starts_with("--")) {
        let bytes = std::fs::read(&path)?;
        let (mut best, mut seconds, mut out) = ([Duration::MAX; 3], 0.0, Vec::new());
        for _ in 0..REPEATS {
            let mut clip = decoder.load(&bytes, &Request::new(&features))?;
            out.resize(clip.frames() * features.dim(), 0.0);
            let start = Instant::now();
            clip.write(black_box(&mut out));
            let times = [clip.decode_time(), clip.resample_time(), start.elapsed()];
            best = std::array::from_fn(|stage| best[stage].min(times[stage]));
            seconds = clip.num_samples() as f64 / f64::from(clip.sample_rate());
        }
        let [decode, resample, extract] = best.map(|time| time.as_secs_f64() * 1e6 / seconds);
        println!("{decode:8.1} {resample:8.1} {extract:8.1}  {path}");
    }
    Ok(())
}
