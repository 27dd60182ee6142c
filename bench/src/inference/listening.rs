//! The consumer of live streams, and what a listener would make of their chunks' times.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use futures::TryStreamExt;
use pipeline_operators::Manifest;
use pipeline_operators::inference::Inference;

use super::outputs::{Output, Outputs};
use super::record::quote_failure;
use super::sketch::CountSketch;
use super::trial::{Request, Trial};

/// Starts so many rows at once wherever the model is, and reads every sample as it comes.
pub(crate) async fn listen(
    inference: &Inference,
    prompts: &Manifest,
    rows_each: usize,
    failures: &mut Vec<String>,
) -> Result<(Trial, Outputs)> {
    let rate = inference.infos()[0].makes_audio.context("the model makes no audio")?;
    let (bytes_per_s, rows) = (f64::from(rate) * 4.0, rows_each * inference.workers());
    let mut streams: Vec<_> =
        (0..rows).map(|_| (Request::default(), CountSketch::of(&[]))).collect();
    let (start, mut ended) = (Instant::now(), 0);
    let mut arrivals = inference.listen(prompts, rows_each).await?;
    while let Some(chunks) = arrivals.try_next().await? {
        let now_s = start.elapsed().as_secs_f64();
        for chunk in chunks {
            let (stream, sketch) = streams.get_mut(chunk.place).context("a chunk is of no row")?;
            if chunk.is_last {
                (stream.last_chunk_s, stream.failed) = (now_s, chunk.error.is_some());
                chunk.error.iter().for_each(|error| quote_failure(failures, error));
                ended += 1;
            } else {
                let seconds = chunk.samples.len() as f64 / bytes_per_s;
                stream.first_chunk_s.get_or_insert(now_s);
                stream.audio_s += seconds;
                stream.chunks.push((now_s, seconds));
                sketch.add(&chunk.samples);
            }
        }
    }
    ensure!(ended == rows, "{rows} streams began, and {ended} ended");
    let (mut requests, mut outputs) = (Vec::new(), Outputs::new());
    for (number, (stream, sketch)) in (1..).zip(streams) {
        outputs.insert(
            format!("stream {number}"),
            Output::of_audio((!stream.failed).then_some(sketch)),
        );
        requests.push(stream);
    }
    Ok((Trial::of(requests), outputs))
}

impl Request {
    pub(crate) fn gaps_s(&self) -> impl Iterator<Item = f64> {
        self.chunks.windows(2).map(|pair| pair[1].0 - pair[0].0)
    }

    /// How long playback would stand still in all, if it began with the first chunk.
    pub(crate) fn stalled_s(&self) -> f64 {
        let (mut due_s, mut stalled_s) = (self.first_chunk_s.unwrap_or_default(), 0.0f64);
        for (came_s, lasts_s) in &self.chunks {
            stalled_s = stalled_s.max(came_s - due_s);
            due_s += lasts_s;
        }
        stalled_s
    }
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    #[test]
    fn a_stream_stalls_for_as_long_as_a_player_that_counts_ticks() {
        let (mut random, mut dry) = (ChaCha8Rng::seed_from_u64(2), 0);
        for _ in 0..300 {
            let (mut came, mut draw) = (0, |below: u32| random.next_u32() % below);
            let mut chunk = |_| {
                came += draw(8);
                (came, 1 + draw(8))
            };
            let chunks: Vec<(u32, u32)> = (0..12).map(&mut chunk).collect();
            let (mut buffered, mut silent) = (0, 0);
            for tick in chunks[0].0..came {
                buffered += chunks.iter().filter(|it| it.0 == tick).map(|it| it.1).sum::<u32>();
                silent += u32::from(buffered == 0);
                buffered = buffered.saturating_sub(1);
            }
            let chunks: Vec<(f64, f64)> =
                chunks.iter().map(|it| (it.0.into(), it.1.into())).collect();
            let stream = Request { first_chunk_s: Some(chunks[0].0), chunks, ..Request::default() };
            assert_eq!(stream.stalled_s(), f64::from(silent));
            dry += u32::from(silent > 0);
        }
        assert!((30..270).contains(&dry));
    }
}
