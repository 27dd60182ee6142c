//! A case whose steps are loaded, and the passes that can be made over its rows.

use std::time::Instant;

use anyhow::{Context, Result, ensure};
use pipeline_flow::{Arrivals, Flow, Input, Order};
use pipeline_operators::{Engine, LoadedSteps, RowResult, Run, read_rows};
use pipeline_record::{Request, Row, Trial};
use pipeline_stage::protocol::ModelInfo;
use pipeline_stage::secrets::hide_urls;

use crate::outputs::{CountSketch, Output, Outputs, RowOutputs};
use crate::progress::Progress;

const QUOTED_FAILURES: usize = 10;

pub(crate) struct Session {
    pub(crate) engine: Engine,
    pub(crate) steps: LoadedSteps,
    /// The case's flow. A benchmark changes its source from one pass to the next.
    pub(crate) flow: Flow,
    pub(crate) row: Row,
    pub(crate) outputs: Outputs,
    pub(crate) progress: Progress,
    /// The rows that have come out so far, over all passes.
    pub(crate) rows_done: usize,
}

/// One run of a flow, which has ended.
pub(crate) struct Pass {
    /// It has a request for each row that came out, even where the rows were no requests.
    pub(crate) trial: Trial,
    pub(crate) run: Run,
}

impl Session {
    /// What the first model said of itself.
    pub(crate) fn info(&self) -> Result<ModelInfo> {
        Ok(self.steps.models().next().context("the flow has no model")?.1.clone())
    }

    /// Reads up to so many rows of the flow's input, so that no pass is timed reading it.
    pub(crate) fn read_input(&mut self, rows: usize) -> Result<()> {
        if let input @ (Input::Path(_) | Input::Paths(_) | Input::Table(_)) =
            &self.flow.source.input
        {
            let rows = read_rows(input, self.steps.columns(), rows)?;
            self.flow.source.input = Input::Rows(rows);
        }
        Ok(())
    }

    /// Makes the next pass a number of requests, by their rows' numbers.
    pub(crate) fn set_requests(&mut self, groups: Vec<Vec<u32>>, arrivals: Arrivals) {
        self.flow.source.order = Order::Listed(groups.into());
        self.flow.source.arrivals = arrivals;
    }

    /// The rows that one pass has.
    pub(crate) fn rows_in_pass(&self) -> Result<usize> {
        Ok(match (&self.flow.source.order, &self.flow.source.input) {
            (Order::Listed(groups), _) => groups.iter().map(Vec::len).sum(),
            (Order::Epochs { epochs, .. }, Input::Rows(rows)) => {
                epochs.clone().count() * rows.len()
            }
            _ => anyhow::bail!("the input must be read before a pass"),
        })
    }

    /// Runs the flow once, and reads every value. `inspect` sees each row before its outputs are
    /// kept, and may take those out that should not be compared.
    pub(crate) async fn pass(&mut self, mut inspect: impl FnMut(&mut RowResult)) -> Result<Pass> {
        let sent = self.rows_in_pass()?;
        self.progress.expect(sent as u64);
        let mut requests = Vec::with_capacity(sent);
        let mut outputs = RowOutputs::new();
        let mut last_row_s = 0.0;
        let start = Instant::now();
        let mut run = self.progress.wait(self.engine.run(&self.flow)).await?;
        while let Some(rows) = self.progress.wait(run.next_results()).await? {
            last_row_s = start.elapsed().as_secs_f64();
            self.count(rows.len());
            for mut row in rows {
                inspect(&mut row);
                row.error.iter().for_each(|error| self.quote_failure(error));
                requests.push((row.request, request_of(&row)));
                let name = match row.request {
                    Some(place) => format!("request {} ({})", place + 1, row.name),
                    None => row.name.clone(),
                };
                outputs.insert(name, Output::of(row));
            }
        }
        if self.steps.keeps_rows() {
            ensure!(requests.len() == sent, "{sent} rows went in, and {} came out", requests.len());
        } else {
            // The last rows to be worked on may have been dropped.
            last_row_s = start.elapsed().as_secs_f64();
        }
        self.outputs.add_pass(outputs);
        requests.sort_by_key(|(place, _)| *place);
        let mut trial = from_first_arrival(requests.into_iter().map(|(_, request)| request));
        // Such rows are stamped where they set out, and another host's clock may be off.
        if self.flow.source.arrivals == Arrivals::AsNeeded {
            trial.wall_s = last_row_s;
        }
        Ok(Pass { trial, run })
    }

    /// Runs a flow that ends in chunks once, and reads every sample as it comes.
    pub(crate) async fn listen(&mut self) -> Result<Trial> {
        let rate = self.info()?.makes_audio.context("the model makes no audio")?;
        let bytes_per_s = f64::from(rate) * size_of::<f32>() as f64;
        let sent = self.rows_in_pass()?;
        self.progress.expect(sent as u64);
        let mut streams =
            Vec::from_iter((0..sent).map(|_| (Request::default(), CountSketch::of(&[]))));
        let mut ended = 0;
        let mut run = self.engine.run(&self.flow).await?;
        let start = Instant::now();
        while let Some(chunks) = self.progress.wait(run.next_chunks()).await? {
            let now_s = start.elapsed().as_secs_f64();
            for chunk in chunks {
                let (stream, sketch) =
                    streams.get_mut(chunk.request).context("a chunk is of no row")?;
                if chunk.is_last {
                    stream.last_chunk_s = now_s;
                    stream.failed = chunk.error.is_some();
                    chunk.error.iter().for_each(|error| self.quote_failure(error));
                    self.count(1);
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
        ensure!(ended == sent, "{sent} streams began, and {ended} ended");
        let mut requests = Vec::new();
        let mut outputs = RowOutputs::new();
        for (number, (stream, sketch)) in (1..).zip(streams) {
            let output = Output::of_audio((!stream.failed).then_some(sketch));
            outputs.insert(format!("stream {number}"), output);
            requests.push(stream);
        }
        self.outputs.add_pass(outputs);
        Ok(Trial::of(requests))
    }

    /// Notes that so many more rows have come out.
    pub(crate) fn count(&mut self, rows: usize) {
        self.rows_done += rows;
        self.progress.advance(rows);
    }

    /// Keeps the first few different errors.
    pub(crate) fn quote_failure(&mut self, error: &str) {
        let error = hide_urls(error);
        if self.row.failures.len() < QUOTED_FAILURES && !self.row.failures.contains(&error) {
            self.row.failures.push(error);
        }
    }
}

fn request_of(row: &RowResult) -> Request {
    Request {
        arrival_s: row.arrival_s,
        first_chunk_s: row.first_chunk_s.map(|wait_s| row.arrival_s + wait_s),
        last_chunk_s: row.arrival_s + row.latency_s,
        service_s: row.service_s,
        audio_s: row.audio_s,
        failed: row.error.is_some(),
        ..Request::default()
    }
}

/// A trial whose clock starts when the first of its requests arrives.
fn from_first_arrival(requests: impl Iterator<Item = Request>) -> Trial {
    let mut requests = Vec::from_iter(requests);
    let first_s = requests.iter().map(|request| request.arrival_s).fold(f64::INFINITY, f64::min);
    // Whole nanoseconds keep a schedule of arrivals exactly as it was given.
    let shifted = |time_s: f64| ((time_s - first_s) * 1e9).round() / 1e9;
    for request in &mut requests {
        request.arrival_s = shifted(request.arrival_s);
        request.first_chunk_s = request.first_chunk_s.map(shifted);
        request.last_chunk_s = shifted(request.last_chunk_s);
    }
    Trial::of(requests)
}
