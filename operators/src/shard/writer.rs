//! Writes one shard in a job's format, and counts what went into it.

use std::sync::Arc;

use arrow::array::{Array, AsArray, BooleanArray, RecordBatch};
use arrow::datatypes::{Int64Type, Schema, SchemaRef, UInt32Type};
use datafusion::error::Result;
use pipeline_datasets::input::hides_rows;
use pipeline_datasets::output::table::{
    ERROR, NUM_SAMPLES, OUTPUT_PATH, SAMPLE_RATE, TableWriter, WARNING, features_field,
};
use pipeline_datasets::output::{
    Inventory, Lineage, Origin, PackedOrigins, Receipt, TarWriter, WriteLease, tar_name,
};
use pipeline_datasets::storage::{Checksum, is_s3};

use super::blame::{Evidence, Sources};
use super::counts;
use super::long_clips::LongClips;
use super::merge::Merge;
use super::order::{ShardOrder, WriteProgress};
use super::parts::{InputRows, PartFiles};
use super::payload::Rows;
use super::samples::append_samples;
use super::subtitles::with_bad_times_failed;
use crate::checkpoint::take_records;
use crate::error::engine;
use crate::resources::Resources;
use crate::row_columns::{DROPPED, POSITION};
use crate::step::StepLog;
use crate::steps::seen_files::stamps_of;
use crate::threads::map_on_threads;
use pipeline_runtime::models::spool::Spool;

/// How many errors a receipt quotes.
const QUOTED_FAILURES: usize = 10;
const UPLOADS_AT_ONCE: usize = 32;

pub(crate) struct ShardWriter<'a> {
    order: &'a ShardOrder,
    resources: &'a Resources,
    lease: WriteLease,
    spool: Arc<Spool>,
    table: TableWriter,
    tar: Option<TarWriter>,
    merge: Merge<'a>,
    receipt: Receipt,
    inventory: Inventory,
    /// `None` in a retry of a shard that has none.
    lineage: Option<Lineage>,
    /// One for each row of the table.
    positions: Vec<u32>,
    /// The same, but it may end early.
    origins: Vec<Option<Origin>>,
    evidence: Evidence,
    progress: WriteProgress,
    arrived: InputRows,
    kept: InputRows,
    /// Only where a step splits rows.
    part_files: Option<PartFiles>,
}

impl<'a> ShardWriter<'a> {
    /// `decoded` is the schema of its input.
    pub(crate) fn new(
        order: &'a ShardOrder,
        resources: &'a Resources,
        decoded: SchemaRef,
    ) -> Result<Self> {
        let settings = &*order.settings;
        let shard = order.empty_receipt.shard;
        let lease = WriteLease::from_token(&resources.storage, &order.lease).map_err(engine)?;
        let mut no_rows = Rows::of(&RecordBatch::new_empty(decoded), None)?;
        no_rows.address(settings, shard)?;
        let mut fields = no_rows.table.schema_ref().fields().to_vec();
        if settings.has_media() {
            lease.make_media_folder(shard).map_err(engine)?;
        } else if !settings.has_tars() && !settings.is_table_only && !settings.embed_media {
            let place = no_rows.table.schema_ref().index_of(ERROR)?;
            fields.insert(place, Arc::new(features_field(settings.features.dim())));
        }
        let merge = Merge::new(order, &lease)?;
        let mut receipt = order.empty_receipt.clone();
        let mut inventory = Inventory::default();
        let mut lineage = Some(order.lineage.clone());
        receipt.dropped_late = order.kept.dropped;
        (0..)
            .zip(&order.kept.stamps)
            .for_each(|(position, &stamp)| inventory.set_source(position, stamp));
        if let Some((shard, retried)) = merge.retried_shard().zip(order.retried.as_ref()) {
            receipt.tally.bytes = shard.receipt.tally.bytes;
            receipt.dropped_late = shard.receipt.dropped_late;
            inventory.sources.clone_from(&shard.inventory().unwrap_or_default().sources);
            lineage = shard.lineage().cloned();
            lineage.iter_mut().for_each(|lineage| lineage.note_retries(retried));
        }
        Ok(Self {
            table: TableWriter::new(&lease, shard, &Arc::new(Schema::new(fields)))
                .map_err(engine)?,
            tar: settings
                .has_tars()
                .then(|| TarWriter::new(&lease, shard))
                .transpose()
                .map_err(engine)?,
            progress: WriteProgress::default(),
            spool: resources.spools.open(&order.spool()),
            order,
            resources,
            lease,
            merge,
            receipt,
            inventory,
            lineage,
            positions: Vec::new(),
            origins: Vec::new(),
            evidence: Evidence::default(),
            arrived: InputRows::default(),
            kept: InputRows::default(),
            part_files: settings.splits_rows().then(PartFiles::default),
        })
    }

    pub(crate) fn progress(&self) -> &WriteProgress {
        &self.progress
    }

    pub(crate) fn push(&mut self, decoded: &RecordBatch) -> Result<()> {
        let decoded = &self.store_checkpoints(decoded)?;
        self.evidence.add(decoded, self.order)?;
        self.note_sources(decoded);
        let settings = &*self.order.settings;
        let lease = &self.lease;
        let decoded = match settings.format.has_subtitles() {
            true => &with_bad_times_failed(decoded)?,
            false => decoded,
        };
        let keeps = undropped(decoded);
        let mut rows = Rows::of(decoded, keeps.as_ref())?;
        self.arrived.add(decoded[POSITION].as_primitive::<UInt32Type>().values());
        self.kept.add(&rows.positions);
        rows.address(settings, self.receipt.shard)?;
        if let Some(format) = settings.audio_format {
            let long = LongClips::take(decoded, keeps.as_ref(), &self.spool)?;
            let write_apart = |rows: &Rows, row| long.write(rows, row, format, lease);
            rows.encode(format, &self.resources.pool, write_apart)?;
            self.receipt.tally.bytes += long.bytes_written();
        }
        if settings.has_media() {
            self.write_media(&rows)?;
        }
        self.progress.rows = self.arrived.count;
        self.progress.written_rows += rows.len() as u64;
        self.progress.audio_s += seconds(&rows).sum::<f64>();
        for error in rows.texts(ERROR).iter().flatten() {
            self.progress.errors += 1;
            quote(&mut self.progress.failures, error);
        }
        self.append_in_order(rows)
    }

    /// Stores the copies that checkpoints have sent among the rows, and returns the rest.
    fn store_checkpoints(&mut self, rows: &RecordBatch) -> Result<RecordBatch> {
        take_records(rows, |point, packed| {
            let Some(lineage) = &mut self.lineage else { return Ok(()) };
            let file = self.lease.write_checkpoint(self.receipt.shard, point, packed);
            lineage.add_checkpoint(file.map_err(engine)?);
            Ok(())
        })
    }

    /// Appends rows that the plan has made, each after the kept rows that come before it.
    fn append_in_order(&mut self, rows: Rows) -> Result<()> {
        let mut start = 0;
        while let Some(&first) = rows.positions.get(start) {
            self.keep_rows_before(first)?;
            let last = self.merge.next_position().unwrap_or(u32::MAX);
            let is_wanted = self.merge.wants(first);
            let goes_with_first =
                |&&position: &&u32| position <= last && self.merge.wants(position) == is_wanted;
            let end = start + rows.positions[start..].iter().take_while(goes_with_first).count();
            if is_wanted && end - start == rows.len() {
                return self.append(rows);
            }
            if is_wanted {
                self.append(rows.slice(start..end))?;
            }
            start = end;
        }
        Ok(())
    }

    /// Fails with an outage if files were missing through no fault of their own.
    pub(crate) fn confirm_sources(&self) -> Result<()> {
        self.evidence.confirm(&self.resources.storage, self.order)
    }

    /// `log` is what the plan's steps did. Returns the shard's receipt.
    pub(crate) fn commit(mut self, log: &StepLog) -> Result<Receipt> {
        self.keep_rows_before(u32::MAX)?;
        self.finish_counts();
        counts::record(log, self.order, &self.merge, &mut self.receipt, &mut self.inventory);
        if let Some(mut lineage) = self.lineage.take() {
            lineage.set_written(&self.positions);
            self.inventory.set_lineage(lineage);
        }
        if !self.origins.is_empty() {
            self.origins.resize(self.positions.len(), None);
            self.inventory.origins = PackedOrigins::new(&self.origins)?;
        }
        if let Some(files) = &self.part_files {
            self.inventory.positions = std::mem::take(&mut self.positions);
            let tally = &mut self.receipt.tally;
            tally.filtered += counts::dropped_parts(&self.inventory, tally.input_rows());
            files.remove_all_others(&self.lease, self.order)?;
        }
        let Self { mut receipt, mut inventory, table, tar, order, lease, .. } = self;
        if let Some(tar) = tar {
            receipt.tally.bytes = tar.publish().map_err(engine)?;
            inventory.tar = lease.checksum_of(&tar_name(receipt.shard));
        }
        table.commit(&receipt, inventory, order.settings.has_media()).map_err(engine)?;
        Ok(receipt)
    }

    fn finish_counts(&mut self) {
        let settings = &self.order.settings;
        let Receipt { tally, dropped_late, .. } = &mut self.receipt;
        *dropped_late += self.arrived.count - self.kept.count;
        let written = self.positions.chunk_by(u32::eq).count() as u64;
        let written = if settings.splits_rows() { written } else { tally.rows };
        tally.filtered = tally.filtered.saturating_sub(written);
        // A retry writes over the files of a row's good parts, and an update only links those that it
        // keeps, so the bytes written don't add up.
        if settings.has_media() && (settings.splits_rows() || self.order.retried.is_none()) {
            tally.bytes = self.inventory.payloads.iter().flatten().map(|file| file.bytes).sum();
        }
    }

    pub(crate) fn sources(&self) -> Sources {
        self.evidence.sources()
    }

    /// Notes the version of each row's files, also for rows that the filter drops.
    fn note_sources(&mut self, decoded: &RecordBatch) {
        let positions = decoded[POSITION].as_primitive::<UInt32Type>().values();
        for (&position, stamp) in positions.iter().zip(stamps_of(decoded)) {
            if self.merge.wants(position) {
                // It is the client that looks again in a later run, so its version is the one kept.
                let expected = self.order.expected.get(position as usize).copied();
                let agreed =
                    expected.filter(|expected| expected.is_version() && stamp.is_version());
                self.inventory.set_source(position as usize, agreed.unwrap_or(stamp));
            }
        }
    }

    /// The checksum of a row's file. A loose one was summed as it was written.
    fn payload_checksum(&self, rows: &Rows, row: usize) -> Option<Checksum> {
        if !self.order.settings.has_media() {
            return rows.payloads[row].as_deref().map(Checksum::of);
        }
        let paths = rows.texts(OUTPUT_PATH);
        let path = paths.is_valid(row).then(|| paths.value(row))?;
        self.lease.checksum_of(path).or_else(|| self.merge.media.get(path).copied())
    }

    fn keep_rows_before(&mut self, end: u32) -> Result<()> {
        while let Some(rows) = self.merge.next_before(end)? {
            self.append(rows)?;
        }
        Ok(())
    }

    fn write_media(&mut self, rows: &Rows) -> Result<()> {
        let files = rows.texts(OUTPUT_PATH).iter().zip(&rows.payloads);
        let files: Vec<_> = files.filter_map(|(name, bytes)| name.zip(bytes.as_ref())).collect();
        let lease = &self.lease;
        let threads = if is_s3(&self.order.lease.root) { UPLOADS_AT_ONCE } else { 1 };
        map_on_threads(&files, threads, |(name, bytes)| lease.write_media(name, &bytes[..]))
            .map_err(engine)?;
        self.receipt.tally.bytes += files.iter().map(|(_, bytes)| bytes.len() as u64).sum::<u64>();
        Ok(())
    }

    fn append(&mut self, mut rows: Rows) -> Result<()> {
        let settings = &self.order.settings;
        // A table without audio would otherwise hold a long list of nothing.
        if settings.audio_format.is_none() && rows.origins.iter().any(Option::is_some) {
            self.origins.resize(self.positions.len(), None);
            self.origins.append(&mut rows.origins);
        }
        // The table sums its own features.
        if !settings.media().is_empty() || settings.has_tars() {
            let checksums = (0..rows.len()).map(|row| self.payload_checksum(&rows, row));
            let checksums = Vec::from_iter(checksums);
            self.inventory.payloads.extend(checksums);
        }
        if let Some(files) = &mut self.part_files {
            files.add(&rows)?;
        }
        self.positions.extend(&rows.positions);
        let Receipt { tally, failed, failures, causes, gaps, .. } = &mut self.receipt;
        tally.rows += rows.len() as u64;
        tally.warnings += (rows.len() - rows.texts(WARNING).null_count()) as u64;
        // One at a time, so that the sum doesn't depend on how rows were batched.
        seconds(&rows).for_each(|seconds| tally.audio_s += seconds);
        for (error, &position) in rows.texts(ERROR).iter().zip(&rows.positions) {
            if let Some(error) = error {
                tally.errors += 1;
                failed.push(position);
                quote(failures, error);
                causes.count(error);
                if hides_rows(error) {
                    quote(gaps, error);
                }
            }
        }
        if let Some(tar) = &mut self.tar {
            append_samples(tar, &rows, self.order)?;
        }
        self.table.write(&rows.table, rows.payloads).map_err(engine)
    }
}

/// Which rows are written: those that no step has dropped. `None` is all.
fn undropped(decoded: &RecordBatch) -> Option<BooleanArray> {
    let errors = decoded[ERROR].as_string::<i64>();
    let keeps = BooleanArray::from_iter(errors.iter().map(|error| Some(error != Some(DROPPED))));
    (keeps.false_count() > 0).then_some(keeps)
}

fn quote(failures: &mut Vec<String>, error: &str) {
    if failures.len() < QUOTED_FAILURES {
        failures.push(format!("{error:.1000}"));
    }
}

fn seconds(rows: &Rows) -> impl Iterator<Item = f64> {
    let counts = |name| rows.table[name].as_primitive::<Int64Type>().iter();
    let pairs = counts(NUM_SAMPLES).zip(counts(SAMPLE_RATE));
    pairs.filter_map(|(samples, rate)| Some(samples? as f64 / rate? as f64))
}
