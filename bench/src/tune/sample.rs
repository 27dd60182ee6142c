//! The rows that trials run on. The first trial draws them, and leaves them in a file for the rest.

use std::fs::File;
use std::path::Path;

use anyhow::{Context, Result};
use arrow::array::UInt32Array;
use arrow::compute::take_record_batch;
use arrow::ipc::reader::FileReader;
use arrow::ipc::writer::FileWriter;
use pipeline_datasets::input::Census;
use pipeline_operators::{InputSample, Manifest};
use serde::{Deserialize, Serialize};

/// What is known of the whole job's input.
#[derive(Debug, Clone, Default, Serialize, Deserialize)]
pub(super) struct Survey {
    pub(super) census: Census,
    pub(super) opening_s: f64,
    pub(super) shard_rows: usize,
    pub(super) are_prompts: bool,
    stored_features: Option<serde_json::Value>,
}

impl Survey {
    /// Of all the rows that the job decodes: seconds of audio, or bytes of prompts.
    pub(super) fn total_length(&self) -> f64 {
        let Census { lengths, kept_rows, .. } = &self.census;
        kept_rows * lengths.iter().sum::<f64>() / lengths.len() as f64
    }

    /// The part of the whole job that a stretch of the sample is, by length if that is known.
    pub(super) fn share(&self, first: usize, rows: usize) -> f64 {
        let length: f64 = self.census.lengths.iter().cycle().skip(first).take(rows).sum();
        if length > 0.0 {
            length / self.total_length()
        } else {
            rows as f64 / self.census.kept_rows
        }
    }
}

pub(super) struct Sample {
    rows: Manifest,
    pub(super) survey: Survey,
}

impl Sample {
    pub(super) fn save(drawn: InputSample, path: &Path) -> Result<Self> {
        let InputSample { rows, census, opening, shard_rows, are_prompts, .. } = drawn;
        let mut file = FileWriter::try_new(File::create(path)?, rows.rows().schema_ref())?;
        file.write(rows.rows())?;
        file.finish()?;
        let opening_s = opening.as_secs_f64();
        let stored_features = rows.stored_features().cloned();
        let survey = Survey { census, opening_s, shard_rows, are_prompts, stored_features };
        Ok(Self { rows, survey })
    }

    pub(super) fn open(survey: Survey, path: &Path) -> Result<Self> {
        let mut file = FileReader::try_new(File::open(path)?, None)?;
        let rows = file.next().context("the sample's file is empty")??;
        Ok(Self { rows: Manifest::of_pieces(rows, survey.stored_features.clone()), survey })
    }

    pub(super) fn len(&self) -> usize {
        self.rows.len()
    }

    /// It starts over where the sample ends.
    pub(super) fn stretch(&self, first: usize, rows: usize) -> Result<Manifest> {
        let places = (0..self.len() as u32).cycle().skip(first).take(rows);
        let places = UInt32Array::from(Vec::from_iter(places));
        Ok(self.rows.with_rows(take_record_batch(self.rows.rows(), &places)?))
    }
}
