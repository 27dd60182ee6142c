//! A step that splits rows: `split_at_silences INPUT OUTPUT [WORKERS]` writes a NeMo dataset with a
//! clip for each stretch of sound. If it stops for any reason, run the same command again.

use std::error::Error;

use pipeline_operators::flow::{Flow, Format, Input, Output, Placement, Sink, Source, Workers};
use pipeline_operators::{
    Engine, EngineOptions, Features, InputRow, Part, RowError, RowStep, Steps, Worker, WriteOptions,
};
use serde::{Deserialize, Serialize};

const FRAMES_PER_SECOND: usize = 100;

#[derive(Debug, Serialize, Deserialize)]
struct SplitAtSilences {
    /// A frame is silent if none of its samples is above this.
    threshold: f32,
    /// A shorter silence stays inside its clip.
    min_silence_seconds: f64,
}

impl RowStep for SplitAtSilences {
    const NAME: &'static str = "split_at_silences";
    type Output = Vec<Part>;

    fn hears(&self) -> Option<Features> {
        Some(Features::waveform())
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<Vec<Part>, RowError> {
        let frames = row.audio().chunks(row.sample_rate() as usize / FRAMES_PER_SECOND);
        let is_loud = |frame: &[f32]| frame.iter().any(|sample| sample.abs() > self.threshold);
        let loud = frames.enumerate().filter_map(|(index, frame)| is_loud(frame).then_some(index));
        let loud = Vec::from_iter(loud);

        let seconds = |frames: usize| frames as f64 / FRAMES_PER_SECOND as f64;
        let sounds =
            loud.chunk_by(|last, next| seconds(next - last - 1) < self.min_silence_seconds);
        let part = |sound: &[usize]| Part {
            seconds: Some(seconds(sound[0])..seconds(sound[sound.len() - 1] + 1)),
            outputs: (),
        };
        Ok(sounds.map(part).collect())
    }
}

#[tokio::main]
async fn main() -> Result<(), Box<dyn Error>> {
    let mut options = EngineOptions::default();
    options.steps = Steps::default().with_row_step::<SplitAtSilences>();
    // Workers must have the step too, so they are copies of this program.
    Worker::serve_if_child(&options.steps).await?;

    let arguments = Vec::from_iter(std::env::args().skip(1));
    let [input, folder, rest @ ..] = &arguments[..] else {
        return Err("usage: split_at_silences INPUT OUTPUT [WORKERS]".into());
    };
    let workers = match rest.first() {
        None => Workers::default(),
        Some(count) => {
            let program = std::env::current_exe()?;
            Workers::Processes { program, count: count.parse()?, threads_each: 1 }
        }
    };

    let flow = Flow::new(
        Source::new(Input::Path(input.into())),
        [SplitAtSilences { threshold: 0.01, min_silence_seconds: 0.2 }.spec()],
        Sink::Shards(Output { format: Format::Nemo, ..Output::new(folder) }.into()),
    );
    let engine = Engine::with_options(Placement::new(workers), options)?;
    let summary = engine.write(&flow, WriteOptions::default(), drop).await?;
    println!("{} recordings gave {} clips", summary.input_rows, summary.rows - summary.errors);
    Ok(())
}
