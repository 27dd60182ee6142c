//! The engine's ceiling: its decode function in a plain rayon loop.
//!
//! Each thread reads, decodes and sums a clip in buffers that never leave its cache. There is no
//! order, no batch, no padding and no hand-over, so nothing could train on it.

use std::cell::RefCell;
use std::fs;
use std::ops::Range;

use anyhow::{Result, bail, ensure};
use arrow::array::{Array, AsArray, Float64Array, LargeStringArray, UInt32Array};
use pipeline_audio::{Decoder, Features, Request, Span};
use pipeline_datasets::input::column::CHANNEL;
use pipeline_datasets::input::container;
use pipeline_datasets::storage::Storage;
use pipeline_datasets::{Manifest, column, epoch_order};
use rayon::prelude::*;
use rayon::{ThreadPool, ThreadPoolBuilder};

use super::consumer::{Inspection, Tally};

thread_local! {
    static SCRATCH: RefCell<(Decoder, Vec<u8>, Vec<f32>)> = RefCell::default();
}

pub(super) struct BareLoop {
    pool: ThreadPool,
    features: Features,
    shuffle_seed: Option<u64>,
    ids: LargeStringArray,
    paths: LargeStringArray,
    offsets: Float64Array,
    durations: Float64Array,
    channels: Option<UInt32Array>,
    storage: Storage,
    /// Why a row can't be opened, found beforehand so that the loop needs no such checks.
    faults: Vec<Option<String>>,
}

impl BareLoop {
    pub(super) fn new(
        manifest: &Manifest,
        features: Features,
        shuffle_seed: Option<u64>,
        threads: usize,
    ) -> Result<Self> {
        let rows = manifest.rows();
        let paths = rows[column::PATH].as_string::<i64>().clone();
        let check = |path: Option<&str>, error: Option<&str>| {
            if let Some(error) = error {
                bail!("{error}");
            }
            ensure!(
                fs::metadata(container(path.unwrap_or_default()))?.is_file(),
                "not a regular file"
            );
            Ok(())
        };
        let faults = paths.iter().zip(rows[column::ERROR].as_string::<i64>());
        Ok(Self {
            pool: ThreadPoolBuilder::new().num_threads(threads).build()?,
            features,
            shuffle_seed,
            ids: rows[column::ID].as_string().clone(),
            faults: faults
                .map(|(path, error)| Some(check(path, error).err()?.to_string()))
                .collect(),
            paths,
            offsets: rows[column::OFFSET].as_primitive().clone(),
            durations: rows[column::DURATION].as_primitive().clone(),
            channels: rows.column_by_name(CHANNEL).map(|channels| channels.as_primitive().clone()),
            storage: Storage::default(),
        })
    }

    pub(super) fn inspect(&self, inspection: &mut Inspection) {
        for row in self.order(0..1) {
            let id = self.ids.value(row);
            if let Err(error) =
                self.decode(row, |values, seconds| inspection.add(id, values, seconds, None))
            {
                inspection.add(id, &[], 0.0, Some(&format!("{}: {error}", self.paths.value(row))));
            }
        }
    }

    pub(super) fn consume(&self, epochs: Range<u64>) -> Tally {
        let tally = |row| {
            self.decode(row, |values, _| Tally::of(values)).unwrap_or_else(|_| Tally::of(&[]))
        };
        self.pool.install(|| {
            self.order(epochs)
                .into_par_iter()
                .with_max_len(4)
                .map(tally)
                .reduce(Tally::default, Tally::plus)
        })
    }

    fn order(&self, epochs: Range<u64>) -> Vec<usize> {
        let rows =
            epochs.flat_map(|epoch| epoch_order(self.ids.len() as u32, self.shuffle_seed, epoch));
        rows.map(|row| row as usize).collect()
    }

    fn decode<T>(&self, row: usize, read: impl FnOnce(&[f32], f64) -> T) -> Result<T> {
        if let Some(fault) = &self.faults[row] {
            bail!("{fault}");
        }
        SCRATCH.with_borrow_mut(|(decoder, bytes, values)| {
            let file = self.storage.open(self.paths.value(row))?;
            let bytes = at_least(bytes, file.size() as usize);
            file.read_at(bytes, 0)?;
            let seconds = |column: &Float64Array| column.is_valid(row).then(|| column.value(row));
            let mut request = Request::new(&self.features);
            request.span = Span {
                offset: seconds(&self.offsets).unwrap_or(0.0),
                duration: seconds(&self.durations),
            };
            let channels = self.channels.as_ref().filter(|channels| channels.is_valid(row));
            request.channel = channels.map(|channels| channels.value(row) as usize);
            let mut clip = decoder.load(bytes, &request)?;
            let values = at_least(values, clip.frames() * self.features.dim());
            clip.write(values);
            Ok(read(values, clip.num_samples() as f64 / f64::from(clip.sample_rate())))
        })
    }
}

/// The first `len` items of a buffer that only grows, so that it is zeroed just once.
fn at_least<T: Clone + Default>(buffer: &mut Vec<T>, len: usize) -> &mut [T] {
    buffer.resize(len.max(buffer.len()), T::default());
    &mut buffer[..len]
}
