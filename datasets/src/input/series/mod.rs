//! Several files or inputs, one after another, as one input with the columns of them all.

mod member;
mod partitions;
mod union;

use std::collections::{BTreeMap, HashSet};
use std::sync::Arc;

use arrow::array::Array;
use arrow::datatypes::SchemaRef;

pub(super) use self::member::common_folder;
use self::member::{Member, Opened};
use self::union::{Union, conformed};
use super::digest;
use super::folder::Found;
use super::pieces::{Pieces, in_pieces};
use super::source::{Description, Fingerprint, Source};
use crate::column::ERROR;
use crate::error::Cause;
use crate::manifest::Columns;
use crate::storage::Storage;
use crate::threads::map_on_threads;

/// Opening a tar reads all its headers, and a gzipped one is decompressed for that.
const OPENED_AT_ONCE: usize = 4;
const SURVEYED_AT_ONCE: usize = 8;
/// About this much of the text files is read to learn their columns.
const SURVEYED_BYTES: u64 = 64 << 20;
const BATCH_ROWS: usize = 8192;

pub(super) struct Series {
    storage: Storage,
    members: Vec<Member>,
    columns: Columns,
    /// By their places, the members that stay open: the model, and those that are no single file.
    kept: BTreeMap<usize, Source>,
}

/// What opening a member showed.
struct Surveyed {
    place: usize,
    schema: SchemaRef,
    description: Description,
    estimated_rows: u64,
    stored_features: Option<serde_json::Value>,
    /// A file is closed again, since there may be more than a process can have open.
    kept: Option<Source>,
}

impl Series {
    /// The `files` below `root`, of which there must be some.
    pub(super) fn open(
        storage: &Storage,
        root: &str,
        files: Vec<Found>,
        columns: &Columns,
    ) -> Result<Source, Cause> {
        Self::of(storage, Member::of_files(root, files), columns)
    }

    /// Inputs of any kinds, of which there must be some.
    pub(super) fn of_locations(
        storage: &Storage,
        locations: Vec<String>,
        columns: &Columns,
    ) -> Result<Source, Cause> {
        Self::of(storage, Member::of_locations(locations), columns)
    }

    fn of(storage: &Storage, mut members: Vec<Member>, columns: &Columns) -> Result<Source, Cause> {
        // A row of audio that has no id goes by its file's bare name, if that is enough.
        let bare_names = members.iter().filter_map(|member| member.name.rsplit('/').next());
        let are_distinct = HashSet::<&str>::from_iter(bare_names).len() == members.len();
        for member in &mut members {
            member.label = match &columns.label {
                Some(outer) => Some(format!("{outer}/{}", member.name)),
                None if member.is_file && are_distinct && !columns.are_prompts => None,
                None => Some(member.name.clone()),
            };
        }
        let mut series = Self {
            storage: storage.clone(),
            members,
            columns: columns.clone(),
            kept: BTreeMap::new(),
        };
        let (place, mut source) = series.model()?;
        series.kept.insert(place, source.clone());
        let mut surveyed = series.survey(place)?;
        // Jobs' features can't be mixed with others, or with audio, but their own audio can.
        if surveyed.iter().any(|one| one.stored_features != source.stored_features) {
            series.columns.needs.files = true;
            return Self::of(storage, series.members, &series.columns);
        }
        series.describe(&surveyed, &mut source)?;
        let kept = surveyed.iter_mut().filter_map(|one| Some((one.place, one.kept.take()?)));
        series.kept.extend(kept);

        let series = Arc::new(series);
        let digested = Arc::clone(&series);
        let schema = Arc::clone(&source.schema);
        source.fingerprint = Arc::new(move || digested.fingerprint());
        source.pieces = Arc::new(move |rows| Arc::clone(&series).pieces(Arc::clone(&schema), rows));
        Ok(source)
    }

    fn member(&self, place: usize) -> Result<Opened, Cause> {
        match self.kept.get(&place) {
            Some(source) => Ok(Opened::Rows(source.clone())),
            None => self.members[place].open(&self.storage, &self.columns, self.members.len()),
        }
    }

    /// The member that the input is described by: the first with a row that can be read, among a few.
    fn model(&self) -> Result<(usize, Source), Cause> {
        let has_good_row = |source: &Source| {
            let first = (source.pieces)(BATCH_ROWS).next().and_then(Result::ok);
            first.is_some_and(|piece| piece.rows()[ERROR].null_count() > 0)
        };
        let mut model = None;
        for place in 0..self.members.len() {
            let Some(source) = self.member(place)?.into_source() else { continue };
            let is_last = place + 1 >= self.members.len().min(OPENED_AT_ONCE);
            let is_chosen = is_last || has_good_row(&source);
            model = Some((place, source));
            if is_chosen {
                break;
            }
        }
        Ok(model.ok_or("none of the files has any rows")?)
    }

    /// Opens the model, and then all members that are cheap to open and an even sample of the text.
    fn survey(&self, model: usize) -> Result<Vec<Surveyed>, Cause> {
        let costs = Vec::from_iter(self.members.iter().map(Member::surveyed_bytes));
        let stride = costs.iter().flatten().sum::<u64>().div_ceil(SURVEYED_BYTES).max(1) as usize;
        let is_surveyed = |&place: &usize| {
            let is_sampled = (costs.len() - 1 - place).is_multiple_of(stride);
            place != model && costs[place].is_some_and(|bytes| bytes == 0 || is_sampled)
        };
        let others = (0..costs.len()).filter(is_surveyed);
        let places = Vec::from_iter([model].into_iter().chain(others));
        let open = |&place: &usize| -> Result<Option<Surveyed>, Cause> {
            let Opened::Rows(source) = self.member(place)? else { return Ok(None) };
            Ok(Some(Surveyed {
                place,
                schema: Arc::clone(&source.schema),
                description: source.description.clone(),
                estimated_rows: source.estimated_rows,
                stored_features: source.stored_features.clone(),
                kept: (!self.members[place].is_file).then_some(source),
            }))
        };
        // Each text file's head is held while it is parsed.
        let has_text = costs.iter().flatten().any(|bytes| *bytes > 0);
        let threads = if has_text { OPENED_AT_ONCE } else { SURVEYED_AT_ONCE };
        Ok(map_on_threads(&places, threads, open)?.into_iter().flatten().collect())
    }

    /// Makes the model's `source` describe all the members.
    fn describe(&self, surveyed: &[Surveyed], source: &mut Source) -> Result<(), Cause> {
        let description = &mut source.description;
        let mut union = Union::default();
        for (index, one) in surveyed.iter().enumerate() {
            let name = &self.members[one.place].name;
            union.add(name, &one.schema, &one.description.empty_columns)?;
            if index > 0 {
                description.take_in(&one.description);
            }
        }
        source.schema = union.schema()?;
        union.warnings.into_iter().for_each(|warning| description.warn(warning));
        description.empty_columns.clear();
        description.files = Some(self.members.len()).filter(|count| *count > 1);
        let note = match &self.members[..] {
            [first, .., last] => format!("the files are {} to {}", first.name, last.name),
            _ => format!("the rows are those of {}", self.members[0].name),
        };
        description.notes.insert(0, note);

        let files = || surveyed.iter().filter(|one| self.members[one.place].is_file);
        let seen_bytes: u64 = files().map(|one| self.members[one.place].size).sum();
        let seen_rows: u64 = files().map(|one| one.estimated_rows).sum();
        let all_bytes: u64 = self.members.iter().map(|member| member.size).sum();
        let unseen = seen_rows as f64 * (all_bytes - seen_bytes) as f64 / seen_bytes.max(1) as f64;
        let counted: u64 = surveyed.iter().map(|one| one.estimated_rows).sum();
        source.estimated_rows = counted + unseen.round() as u64;
        Ok(())
    }

    fn fingerprint(&self) -> Fingerprint {
        let named = |member: &Member| format!("{} {}", member.name, member.size);
        let mut parts = Vec::from_iter(self.members.iter().map(named));
        for source in self.kept.values() {
            parts.push((source.fingerprint)()?.2);
        }
        Ok((self.members.len() as u64, "files", digest(parts)))
    }

    fn pieces(self: Arc<Self>, schema: SchemaRef, rows: usize) -> Pieces {
        let series = Arc::clone(&self);
        let count = self.members.len();
        // The first comes alone, since often no more is wanted.
        let starts = [0].into_iter().chain((1..count).step_by(OPENED_AT_ONCE));
        let members = starts.flat_map(move |start| {
            let end = if start == 0 { 1 } else { count.min(start + OPENED_AT_ONCE) };
            let open = |&place: &usize| Ok::<_, ()>((place, series.member(place)));
            map_on_threads(&Vec::from_iter(start..end), OPENED_AT_ONCE, open).unwrap_or_default()
        });
        let batches = members.flat_map(move |(place, member)| {
            let name = self.members[place].name.clone();
            let schema = Arc::clone(&schema);
            let (source, fault) = match member {
                Ok(opened) => (opened.into_source(), None),
                Err(cause) => (None, Some(Err(cause))),
            };
            let pieces = source.into_iter().flat_map(|source| (source.pieces)(BATCH_ROWS));
            let batches = pieces.map(move |piece| {
                let rows = piece.and_then(|piece| conformed(&piece.rows(), &schema, &name));
                rows.map_err(|cause| Cause::from(format!("{name}: {cause}")))
            });
            batches.chain(fault)
        });
        in_pieces(batches, rows)
    }
}
