//! Loads the network, and takes recordings through it on several cores.
//!
//! Only the LSTM's recurrence is serial. While one thread takes it through a wave of blocks, the
//! others read and encode the next wave. So results are the same for any number of threads.

use std::convert::Infallible;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::{Duration, Instant};

use fearless_simd::Level;
use pipeline_wheels::{Error, WheelFile};
use rayon::prelude::*;

use crate::activity::{Activity, STEP};
use crate::network::{CONTEXT, Encoded, Network, State, Tensors};

/// Silero VAD's weights, in its makers' wheel.
pub const WEIGHTS: WheelFile = WheelFile {
    what: "the voice detector's weights",
    package: "silero-vad",
    version: "6.3",
    wheel_sha256: "4ac390372ab796e13051684f3f61bb87e2ee49ed947626285f4d55a19e6a3b90",
    path: "silero_vad/data/silero_vad_16k.safetensors",
    sha256: "64cf7fecff23d5f1c4053940a94290b21959efae78b32b6e535f69758591797d",
};

/// A thread's work at a time: 16 seconds, whose samples and encoding take 1 MB each.
const BLOCK: usize = 512 * STEP;
/// With fewer in a wave, threads would often wait for its last block.
const BLOCKS_PER_THREAD: usize = 4;

/// Silero VAD. Any number of threads may share one.
pub struct Detector {
    network: Network,
}

impl std::fmt::Debug for Detector {
    fn fmt(&self, formatter: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        formatter.write_str("Detector")
    }
}

impl Detector {
    /// Reads [`WEIGHTS`], and fetches them first if need be, calling `heartbeat` meanwhile.
    ///
    /// # Errors
    ///
    /// If the weights can't be had. The message says how to bring them by hand.
    pub fn load(heartbeat: &dyn Fn()) -> Result<Self, Error> {
        let bytes = WEIGHTS.read(heartbeat)?;
        Ok(Self { network: Network::new(&Tensors::of_pinned_file(&bytes), Level::new()) })
    }

    /// The voice activity in `samples`. Long audio is shared among the threads of rayon's pool.
    pub fn listen(&self, samples: &[f32]) -> Activity {
        let read = |range: Range<usize>| Ok::<_, Infallible>(&samples[range]);
        let Ok(activity) = self.listen_in_blocks(samples.len(), read, drop);
        activity
    }

    /// The same for a recording of `samples` samples that is never held whole.
    ///
    /// `read` gives a range of it, and is called on several threads at once. So is `note_time`, with
    /// the time of each piece of work, reading included.
    ///
    /// # Errors
    ///
    /// Those of `read`.
    pub fn listen_in_blocks<B: AsRef<[f32]>, E: Send>(
        &self,
        samples: usize,
        read: impl Fn(Range<usize>) -> Result<B, E> + Sync,
        note_time: impl Fn(Duration) + Sync,
    ) -> Result<Activity, E> {
        let encode = |start: usize| {
            let began = Instant::now();
            let context = CONTEXT.min(start);
            let block = read(start - context..samples.min(start + BLOCK))?;
            let (before, own) = block.as_ref().split_at(context);
            let encoded = self.network.encode(before, own);
            note_time(began.elapsed());
            Ok(encoded)
        };
        let mut activity = Activity { samples, ..Activity::default() };
        let mut state = State::default();
        let mut recur = |wave: &[Encoded]| {
            let began = Instant::now();
            for block in wave {
                self.network.recur(block, &mut state, &mut activity.probabilities);
                activity.powers.extend(&block.powers);
            }
            note_time(began.elapsed());
        };
        if samples <= BLOCK {
            recur(&[encode(0)?]);
            return Ok(activity);
        }
        let turn = LongRecording::start();
        let mut blocks = 0..samples.div_ceil(BLOCK);
        let mut waiting = Vec::new();
        while !blocks.is_empty() {
            let wave = blocks.start..blocks.end.min(blocks.start + turn.wave_blocks());
            blocks.start = wave.end;
            let encode_wave =
                || Vec::from_par_iter(wave.into_par_iter().map(|n| encode(n * BLOCK)));
            let ((), encoded) = rayon::join(|| recur(&waiting), encode_wave);
            waiting = encoded.into_iter().collect::<Result<_, E>>()?;
        }
        recur(&waiting);
        Ok(activity)
    }
}

static LONG_RECORDINGS: AtomicUsize = AtomicUsize::new(0);

/// Counts a recording that is under way. They share the threads, and so the memory for waves.
struct LongRecording;

impl LongRecording {
    fn start() -> Self {
        LONG_RECORDINGS.fetch_add(1, Ordering::Relaxed);
        Self
    }

    fn wave_blocks(&self) -> usize {
        let all = BLOCKS_PER_THREAD * rayon::current_num_threads();
        all.div_ceil(LONG_RECORDINGS.load(Ordering::Relaxed))
    }
}

impl Drop for LongRecording {
    fn drop(&mut self) {
        LONG_RECORDINGS.fetch_sub(1, Ordering::Relaxed);
    }
}
