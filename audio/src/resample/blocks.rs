//! Resamples a clip that comes a block at a time, with the same bits as the whole clip gives.

use rubato::audioadapter_buffers::direct::InterleavedSlice;
use rubato::{Fft, Resampler};

use super::{Failure, Plan, Resamplers, failed, resampled_len};
use crate::error::Result;
use crate::formats::Consumer;
use crate::framing::Position;
use crate::vector::MAX_LANES;

/// Holds the input that the filter still needs.
pub(crate) struct ResampleStream<'a> {
    /// `None` if the rates are equal.
    plan: Option<&'a mut Plan>,
    from: u32,
    to: u32,
    held: Vec<f32>,
    /// Its frames are the plan's blocks.
    position: Position,
    /// How much of rubato's output is still its delay.
    delay: usize,
    received: usize,
    emitted: usize,
    out: Vec<f32>,
}

impl<'a> ResampleStream<'a> {
    pub(crate) fn new(resamplers: &'a mut Resamplers, from: u32, to: u32) -> Result<Self> {
        let mut plan = (from != to).then(|| resamplers.plan(from, to)).transpose()?;
        let mut delay = 0;
        if let Some(Plan::General(resampler)) = &mut plan {
            resampler.reset();
            delay = resampler.output_delay();
        }
        Ok(Self {
            plan,
            from,
            to,
            held: Vec::new(),
            position: Position::default(),
            delay,
            received: 0,
            emitted: 0,
            out: Vec::new(),
        })
    }

    /// Emits the samples that no later input can change.
    pub(crate) fn push(&mut self, samples: &[f32], emit: Consumer<'_>) -> Result<()> {
        if self.plan.is_none() {
            return emit(samples);
        }
        self.received += samples.len();
        self.held.extend_from_slice(samples);
        self.run(false, emit)
    }

    /// Emits the rest, as if silence followed the clip.
    pub(crate) fn finish(mut self, emit: Consumer<'_>) -> Result<()> {
        self.run(true, emit)
    }

    fn run(&mut self, has_ended: bool, emit: Consumer<'_>) -> Result<()> {
        let length = resampled_len(self.received, self.from, self.to)?;
        while self.emitted < length {
            let spent = match &mut self.plan {
                Some(Plan::Vector(resampler)) => {
                    let framing = resampler.framing();
                    let count = match has_ended {
                        true => MAX_LANES.min(framing.count(self.received) - self.position.frame),
                        false if framing.at(self.position).reach(MAX_LANES) > self.held.len() => {
                            break;
                        }
                        false => MAX_LANES,
                    };
                    resampler.resample_blocks(&self.held, self.position, count, &mut self.out);
                    self.position.frame += count;
                    framing.first_needed(self.position.frame) - self.position.sample
                }
                Some(Plan::General(resampler)) => {
                    let block = resampler.input_frames_next();
                    if self.held.len() < block && !has_ended {
                        break;
                    }
                    self.held.resize(self.held.len().max(block), 0.0);
                    run_block(resampler, &self.held[..block], &mut self.out)
                        .map_err(|cause| failed(self.from, self.to, cause))?;
                    block
                }
                None => break,
            };
            self.held.drain(..spent);
            self.position.sample += spent;
            let delayed = self.delay.min(self.out.len());
            let count = (self.out.len() - delayed).min(length - self.emitted);
            self.delay -= delayed;
            self.emitted += count;
            emit(&self.out[delayed..][..count])?;
        }
        Ok(())
    }
}

fn run_block(
    resampler: &mut Fft<f32>,
    input: &[f32],
    out: &mut Vec<f32>,
) -> std::result::Result<(), Failure> {
    let room = resampler.output_frames_next();
    out.resize(room, 0.0);
    let source = InterleavedSlice::new(input, 1, input.len())?;
    resampler.process_into_buffer(&source, &mut InterleavedSlice::new_mut(out, 1, room)?, None)?;
    Ok(())
}
