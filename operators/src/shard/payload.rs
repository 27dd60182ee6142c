//! Turns decoded rows into what a shard holds: small columns, and each row's floats or media file.

use std::ops::Range;
use std::sync::Arc;

use arrow::array::{Array, ArrayRef, AsArray, BooleanArray, RecordBatch, StringArray};
use arrow::buffer::Buffer;
use arrow::compute::{cast, filter_record_batch};
use arrow::datatypes::{DataType, Float32Type, Int64Type, UInt32Type};
use bytes::Bytes;
use datafusion::common::exec_datafusion_err;
use datafusion::error::Result;
use pipeline_audio::AudioFormat;
use pipeline_datasets::input::unique_name;
use pipeline_datasets::output::table::{
    ERROR, FEATURES, ID, OUTPUT_KEY, OUTPUT_PATH, SAMPLE_RATE, WARNING,
};
use pipeline_datasets::output::{Media, Origin, media_path, sample_key, tar_name};
use rayon::ThreadPool;
use rayon::prelude::*;

use super::settings::Settings;
use super::table::{after_decoding, beside_written_audio};
use crate::columns::{Named, batch, named, set};
use crate::row_columns::POSITION;
use crate::steps::infer::{GENERATED, MEDIA, file_of};

/// Lets a writer hold a row's floats or file without a copy.
struct Shared(Buffer);

impl AsRef<[u8]> for Shared {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

/// What became of a clip that was too long to hold.
pub(super) struct Apart {
    /// How many of its samples were beyond full scale.
    pub(super) clipped: usize,
    /// Its file, if that goes into a tar or the table. A loose file has been written.
    pub(super) file: Option<Bytes>,
}

/// Rows on their way into a shard.
pub(super) struct Rows {
    /// Every column but `features`, and of embedded files only the names.
    pub(super) table: RecordBatch,
    pub(super) positions: Vec<u32>,
    /// Where each row's audio is. Audio that a model made is in no file yet.
    pub(super) origins: Vec<Option<Origin>>,
    /// Little-endian floats, or a media file. `None` in a row that failed.
    pub(super) payloads: Vec<Option<Bytes>>,
}

impl Rows {
    /// The rows of Decode's output that `keeps` chooses, with their floats or their frames' files.
    pub(super) fn of(decoded: &RecordBatch, keeps: Option<&BooleanArray>) -> Result<Self> {
        let mut table = batch(after_decoding(decoded)?)?;
        let features =
            table.schema().index_of(FEATURES).ok().map(|index| table.remove_column(index));
        let floats = |frames: ArrayRef| {
            let floats = frames.as_fixed_size_list().values().as_primitive::<Float32Type>();
            Bytes::from_owner(Shared(floats.values().inner().clone()))
        };
        let positions = decoded[POSITION].as_primitive::<UInt32Type>().values().iter();
        let frames = features.iter().flat_map(|lists| lists.as_list::<i32>().iter());
        let rows = positions.zip(frames.chain(std::iter::repeat(None))).enumerate();
        let files = decoded.column_by_name(MEDIA);
        let errors = &table[ERROR];
        // A later model may have failed the row.
        let file = |row| {
            let files = files.filter(|_| errors.is_null(row))?;
            Some(Bytes::from_owner(Shared(file_of(files.as_binary(), row))))
        };
        let (positions, payloads) = rows
            .filter(|(row, _)| keeps.is_none_or(|keeps| keeps.value(*row)))
            .map(|(row, (position, frames))| (*position, frames.map(floats).or_else(|| file(row))))
            .unzip();
        let mut origins = match decoded.column_by_name(GENERATED) {
            Some(_) => vec![None; decoded.num_rows()],
            None => Origin::of_rows(decoded),
        };
        if let Some(keeps) = keeps {
            let mut keeps = keeps.values().iter();
            origins.retain(|_| keeps.next() == Some(true));
        }
        let table = match keeps {
            Some(keeps) => filter_record_batch(&table, keeps)?,
            None => table,
        };
        Ok(Self { table, positions, origins, payloads })
    }

    pub(super) fn len(&self) -> usize {
        self.positions.len()
    }

    pub(super) fn slice(&self, rows: Range<usize>) -> Self {
        Self {
            table: self.table.slice(rows.start, rows.len()),
            positions: self.positions[rows.clone()].to_vec(),
            origins: self.origins[rows.clone()].to_vec(),
            payloads: self.payloads[rows].to_vec(),
        }
    }

    pub(super) fn texts(&self, name: &str) -> &StringArray {
        self.table[name].as_string()
    }

    /// Makes the floats audio files. `write_apart` deals with a row whose clip was too long to hold.
    pub(super) fn encode(
        &mut self,
        format: AudioFormat,
        pool: &ThreadPool,
        write_apart: impl Fn(&Self, usize) -> Result<Option<Apart>> + Sync,
    ) -> Result<()> {
        let rates = self.table[SAMPLE_RATE].as_primitive::<Int64Type>();
        let ids = self.texts(ID);
        let warnings = self.texts(WARNING);
        let encode = |(row, floats): (usize, &Option<Bytes>)| -> Result<_> {
            let mut notes: Vec<String> =
                warnings.is_valid(row).then(|| warnings.value(row).into()).into_iter().collect();
            let (file, clipped) = match (write_apart(self, row)?, floats) {
                (Some(Apart { file, clipped }), _) => (file, clipped),
                (None, Some(floats)) => {
                    let encoded =
                        format.encode(bytemuck::cast_slice(floats), rates.value(row) as u32);
                    let encoded = encoded
                        .map_err(|error| exec_datafusion_err!("{}: {error}", ids.value(row)))?;
                    (Some(Bytes::from(encoded.bytes)), encoded.clipped)
                }
                (None, None) => (None, 0),
            };
            notes.extend(
                (clipped > 0).then(|| format!("{clipped} samples beyond full scale were clipped")),
            );
            Ok((file, (!notes.is_empty()).then(|| notes.join("; "))))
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
        if settings.embed_media && settings.audio_format.is_some() {
            self.table = beside_written_audio(&self.table)?;
        }
        let mut columns = named(&self.table);
        for media in settings.media().iter().filter(|_| settings.embed_media) {
            let fields = self.table.schema_ref().fields();
            let taken: Vec<&str> = fields.iter().map(|field| field.name().as_str()).collect();
            for (name, _) in
                columns.iter_mut().filter(|(name, _)| name.eq_ignore_ascii_case(media.column()))
            {
                *name = unique_name(name, &taken, |name| format!("input_{name}"));
            }
        }
        let place = self.table.schema_ref().index_of(ERROR)?;
        let has_file = |row: usize| self.payloads[row].is_some();
        columns.splice(place..place, self.addresses(settings, shard, has_file)?);
        self.table = batch(columns)?;
        Ok(())
    }

    /// Gives rows of another shard the names that their files have in this one.
    pub(super) fn readdress(&mut self, settings: &Settings, shard: u64) -> Result<()> {
        let mut columns = named(&self.table);
        let errors = self.texts(ERROR);
        for (name, values) in self.addresses(settings, shard, |row| errors.is_null(row))? {
            set(&mut columns, &name, values);
        }
        self.table = batch(columns)?;
        Ok(())
    }

    /// The columns that name the rows' files. There are none if the job writes no files.
    fn addresses(
        &self,
        settings: &Settings,
        shard: u64,
        has_file: impl Fn(usize) -> bool,
    ) -> Result<Named> {
        if !settings.has_tars() && settings.media().is_empty() {
            return Ok(Named::new());
        }
        let ids = cast(&self.table[ID], &DataType::Utf8)?;
        // From each file's key and extension.
        let names = |value: &dyn Fn(String, &str) -> Option<String>| {
            let name = |row: usize| {
                let id = has_file(row).then(|| ids.as_string::<i32>().value(row))?;
                let key = sample_key(shard, self.positions[row], id);
                value(key, settings.extension(&self.table, row).unwrap_or_default())
            };
            StringArray::from_iter((0..self.len()).map(name))
        };
        let column = |name: &str, value: &dyn Fn(String, &str) -> String| -> (String, ArrayRef) {
            (name.into(), Arc::new(names(&|key, extension| Some(value(key, extension)))))
        };
        let embedded = |&media: &Media| -> (String, ArrayRef) {
            let file = |key, extension: &str| {
                (Media::of(extension) == media).then(|| format!("{key}.{extension}"))
            };
            (media.column().into(), Media::names(names(&file)))
        };
        Ok(match settings.media() {
            _ if settings.has_tars() => vec![
                column(OUTPUT_PATH, &|_, _| tar_name(shard)),
                column(OUTPUT_KEY, &|key, _| key),
            ],
            kinds if settings.embed_media => kinds.iter().map(embedded).collect(),
            _ => vec![column(OUTPUT_PATH, &|key, extension| media_path(shard, &key, extension))],
        })
    }
}
