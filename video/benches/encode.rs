//! The time to make a file, on one thread and on all: `cargo bench -p pipeline-video`.

use std::time::Instant;

use pipeline_stage::protocol::Frames;

const REPEATS: usize = 9;

fn frames([width, height, count]: [usize; 3], grain: f64) -> Frames {
    let mut state = 1u64;
    let value = |at: usize| {
        state = state.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
        let (x, y, frame) = (at / 3 % width, at / 3 / width % height, at / 3 / width / height);
        let wave = ((x + y * (at % 3) + 2 * frame) as f64 / 23.0).sin();
        (128.0 + 100.0 * wave * (1.0 - grain) + grain * ((state >> 56) as f64 - 128.0)) as u8
    };
    let pixels = (0..3 * width * height * count).map(value).collect();
    Frames { count, width, height, fps: 16.0, pixels }
}

fn main() -> Result<(), Box<dyn std::error::Error>> {
    for size in [[32, 32, 1], [512, 512, 1], [512, 512, 13], [832, 480, 81]] {
        for (name, grain) in [("smooth", 0.02), ("noise", 1.0)] {
            let frames = frames(size, grain);
            print!("{size:?} {name}: {} bytes", pipeline_video::encode(&frames)?.bytes.len());
            for threads in [1, rayon::current_num_threads()] {
                let pool = rayon::ThreadPoolBuilder::new().num_threads(threads).build()?;
                let time = |_| {
                    let start = Instant::now();
                    _ = std::hint::black_box(pool.install(|| pipeline_video::encode(&frames)));
                    start.elapsed()
                };
                print!(", {:.2?} on {threads}", (0..REPEATS).map(time).min().unwrap_or_default());
            }
            println!();
        }
    }
    Ok(())
}
