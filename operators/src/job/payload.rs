//! Turns decoded rows into what a shard holds: small columns, and each row's floats or audio file.

use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::buffer::ScalarBuffer;
use arrow::compute::filter_record_batch;
use arrow::datatypes::{Float32Type, Int64Type, UInt32Type};
use bytes::Bytes;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_audio::AudioFormat;
use pipeline_datasets::input::unique_name;
use pipeline_datasets::output::table::{
    ERROR, FEATURES, ID, OUTPUT_KEY, OUTPUT_PATH, SAMPLE_RATE, WARNING,
};
use pipeline_datasets::output::{Media, media_path, sample_key, tar_name};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::settings::Settings;
use super::table::{POSITION, after_decoding};
use crate::columns::{batch, named};

/// Lets a writer hold a row's floats without a copy.
struct Floats(ScalarBuffer<f32>);

impl AsRef<[u8]> for Floats {
    fn as_ref(&self) -> &[u8] {
        self.0.inner()
    }
}

/// Rows on their way into a shard.
pub(super) struct Rows {
    /// Every column but `features`, and of embedded files only the names.
    pub(super) table: RecordBatch,
    pub(super) positions: Vec<u32>,
    /// Little-endian floats, or an audio file. `None` in a row that failed.
    pub(super) payloads: Vec<Option<Bytes>>,
}

impl Rows {
    /// The rows of Decode's output that `keeps` chooses, with their floats.
    pub(super) fn of(decoded: &RecordBatch, keeps: Option<BooleanArray>) -> Result<Self> {
        let mut table = batch(after_decoding(decoded)?)?;
        let features =
            table.schema().index_of(FEATURES).ok().map(|index| table.remove_column(index));
        let floats = |frames: ArrayRef| {
            let floats = frames.as_fixed_size_list().values().as_primitive::<Float32Type>();
            Bytes::from_owner(Floats(floats.values().clone()))
        };
        let positions = decoded[POSITION].as_primitive::<UInt32Type>().values().iter();
        let frames = features.iter().flat_map(|it| it.as_list::<i32>().iter());
        let rows = positions.zip(frames.chain(std::iter::repeat(None))).enumerate();
        let (positions, payloads) = rows
            .filter(|(row, _)| keeps.as_ref().is_none_or(|keeps| keeps.value(*row)))
            .map(|(_, (position, frames))| (*position, frames.map(floats)))
            .unzip();
        let table = match keeps {
            Some(keeps) => filter_record_batch(&table, &keeps)?,
            None => table,
        };
        Ok(Self { table, positions, payloads })
    }

    pub(super) fn len(&self) -> usize {
        self.positions.len()
    }

    pub(super) fn only(&self, row: usize) -> Self {
        let (positions, payloads) = (vec![self.positions[row]], vec![self.payloads[row].clone()]);
        Self { table: self.table.slice(row, 1), positions, payloads }
    }

    pub(super) fn texts(&self, name: &str) -> &StringArray {
        self.table[name].as_string()
    }

    /// Makes the floats audio files. `write_apart` may write a row's file itself, and then says how
    /// many samples it clipped.
    pub(super) fn encode(
        &mut self,
        format: AudioFormat,
        pool: &ThreadPool,
        write_apart: impl Fn(&Self, usize) -> Result<Option<usize>> + Sync,
    ) -> Result<()> {
        let rates = self.table[SAMPLE_RATE].as_primitive::<Int64Type>();
        let (ids, warnings) = (self.texts(ID), self.texts(WARNING));
        let encode = |(row, floats): (usize, &Option<Bytes>)| -> Result<_> {
            let mut notes: Vec<String> =
                warnings.is_valid(row).then(|| warnings.value(row).into()).into_iter().collect();
            let clipped_apart = write_apart(self, row)?;
            let file = floats
                .as_ref()
                .filter(|_| clipped_apart.is_none())
                .map(|floats| format.encode(bytemuck::cast_slice(floats), rates.value(row) as u32));
            let file = file
                .transpose()
                .map_err(|error| exec_datafusion_err!("{}: {error}", ids.value(row)))?;
            let clipped = file.as_ref().map(|file| file.clipped).or(clipped_apart).unwrap_or(0);
            notes.extend(
                (clipped > 0).then(|| format!("{clipped} samples beyond full scale were clipped")),
            );
            Ok((
                file.map(|file| Bytes::from(file.bytes)),
                (!notes.is_empty()).then(|| notes.join("; ")),
            ))
        };
        let encoded: Result<Vec<_>> =
            pool.install(|| self.payloads.par_iter().enumerate().map(encode).collect());
        let warnings: Vec<_>;
        (self.payloads, warnings) = encoded?.into_iter().unzip();
        let mut columns = named(&self.table);
        columns[self.table.schema_ref().index_of(WARNING)?].1 =
            Arc::new(StringArray::from(warnings));
        self.table = batch(columns)?;
        Ok(())
    }

    /// Adds the columns that name each payload, if it is a file.
    pub(super) fn address(&mut self, settings: &Settings, shard: u64) -> Result<()> {
        let names = |value: &dyn Fn(String) -> String| {
            let key = |row| sample_key(shard, self.positions[row], self.texts(ID).value(row));
            let values =
                (0..self.len()).map(|row| self.payloads[row].is_some().then(|| value(key(row))));
            StringArray::from_iter(values)
        };
        let column = |name: &str, value: &dyn Fn(String) -> String| -> (String, ArrayRef) {
            (name.into(), Arc::new(names(value)))
        };
        let (mut columns, place) = (named(&self.table), self.table.schema_ref().index_of(ERROR)?);
        let added = match settings.audio_format {
            _ if settings.has_tars() => {
                vec![column(OUTPUT_PATH, &|_| tar_name(shard)), column(OUTPUT_KEY, &|key| key)]
            }
            Some(format) if settings.embed_media => {
                let (ours, fields) = (Media::Audio.column(), self.table.schema_ref().fields());
                let taken: Vec<&str> = fields.iter().map(|field| field.name().as_str()).collect();
                for (name, _) in
                    columns.iter_mut().filter(|(name, _)| name.eq_ignore_ascii_case(ours))
                {
                    *name = unique_name(name, &taken, |name| format!("input_{name}"));
                }
                vec![(
                    ours.into(),
                    Media::names(names(&|key| format!("{key}.{}", format.extension()))),
                )]
            }
            Some(format) => {
                vec![column(OUTPUT_PATH, &|key| media_path(shard, &key, format.extension()))]
            }
            None => return Ok(()),
        };
        columns.splice(place..place, added);
        self.table = batch(columns)?;
        Ok(())
    }
}
