//! A step that adds typed columns: `levels INPUT OUTPUT` writes a table of how loud each clip is.

use std::error::Error;

use pipeline_operators::flow::{Flow, Input, Output, Placement, Sink, Source};
use pipeline_operators::{
    Bytes, Engine, EngineOptions, Features, InputRow, RowError, RowStep, Steps, WriteOptions,
    outputs,
};
use serde::{Deserialize, Serialize};

/// A step's fields are its settings. They are stored with the job, and sent to any workers.
#[derive(Debug, Serialize, Deserialize)]
struct MeasureLevels {
    window_seconds: f64,
}

outputs! {
    /// Each field is a column.
    struct Levels {
        /// The lowest sample and the highest.
        extremes: [f32; 2],
        /// The level of each window.
        rms: Vec<f32>,
        /// The same in one byte each, for drawing.
        outline: Bytes,
        loudest: Window,
    }

    struct Window {
        start: f64,
        rms: f32,
    }
}

impl RowStep for MeasureLevels {
    const NAME: &'static str = "levels";
    type Output = Levels;

    fn hears(&self) -> Option<Features> {
        Some(Features::waveform())
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<Levels, RowError> {
        let samples = row.audio();
        let window = (self.window_seconds * f64::from(row.sample_rate())) as usize;
        let rms = Vec::from_iter(samples.chunks_exact(window).map(root_mean_square));
        let loudest = (0..rms.len()).max_by(|&a, &b| rms[a].total_cmp(&rms[b]));
        let loudest = loudest.ok_or("the clip is shorter than a window")?;
        let extreme = |pick: fn(f32, f32) -> f32| samples.iter().copied().fold(samples[0], pick);
        Ok(Levels {
            extremes: [extreme(f32::min), extreme(f32::max)],
            outline: rms.iter().map(|level| (level * 255.0) as u8).collect(),
            loudest: Window { start: loudest as f64 * self.window_seconds, rms: rms[loudest] },
            rms,
        })
    }
}

fn root_mean_square(samples: &[f32]) -> f32 {
    (samples.iter().map(|sample| sample * sample).sum::<f32>() / samples.len() as f32).sqrt()
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [input, folder] = &arguments[..] else { return Err("usage: levels INPUT OUTPUT".into()) };

    // The filter sees the step's columns, and so leaves out clips that are all but silent.
    let output = Output { filter: Some("loudest.rms > 0.001".into()), ..Output::new(folder) };
    let flow = Flow::new(
        Source::new(Input::Path(input.into())),
        [MeasureLevels { window_seconds: 0.25 }.spec()],
        Sink::Shards(output.into()),
    );

    let mut options = EngineOptions::default();
    options.steps = Steps::default().with_row_step::<MeasureLevels>();
    let engine = Engine::with_options(Placement::default(), options)?;
    let summary = engine.write(&flow, WriteOptions::default(), drop).await?;
    println!("{} rows, {} failed, {} silent", summary.rows, summary.errors, summary.filtered);
    Ok(())
}
