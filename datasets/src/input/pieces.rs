//! Batches of rows as pieces: where each ends, and its digest.

use std::fmt::Write;

use arrow::array::{Array, ArrayRef, AsArray, RecordBatch};
use arrow::compute::concat_batches;
use arrow::datatypes::DataType;
use arrow::util::display::{ArrayFormatter, FormatOptions};
use twox_hash::XxHash3_128;

use super::column::{AUDIO_FILE, INPUT_COLUMNS};
use super::packed::container;
use super::{Piece, digest};
use crate::column::{DURATION, ERROR, ID, OFFSET, PATH, TEXT};
use crate::error::Cause;
use crate::values::{encoder, end_of_bytes, size_of_columns};

/// A piece ends with the row that brings it to this size, so that large values can't fill memory.
pub(super) const PIECE_BYTES: usize = 32 << 20;
/// Values are gathered until they make this much, since each call to the hasher has a cost.
const HASHED_AT_ONCE: usize = 16 << 10;

pub(super) type Pieces = Box<dyn Iterator<Item = Result<Piece, Cause>> + Send>;

/// Batches of any size, as pieces that end after `rows` rows or at [`PIECE_BYTES`].
pub(super) fn in_pieces(
    mut batches: impl Iterator<Item = Result<RecordBatch, Cause>> + Send + 'static,
    rows: usize,
) -> Pieces {
    let mut rest: Option<RecordBatch> = None;
    let mut next = move || {
        let mut parts = Vec::new();
        let mut missing_rows = rows.max(1);
        let mut missing_bytes = PIECE_BYTES;
        while missing_rows > 0
            && missing_bytes > 0
            && let Some(batch) = rest.take().map(Ok).or_else(|| batches.next()).transpose()?
        {
            let len = batch.num_rows();
            let weighed = weighed_columns(&batch);
            let taken = end_of_bytes(&weighed, 0..missing_rows.min(len), missing_bytes);
            rest = (taken < len).then(|| batch.slice(taken, len - taken));
            parts.extend((taken > 0).then(|| batch.slice(0, taken)));
            missing_rows -= taken;
            missing_bytes = missing_bytes.saturating_sub(size_of_columns(&weighed, 0..taken));
        }
        let Some(first) = parts.first() else { return Ok(None) };
        let rows = concat_batches(first.schema_ref(), &parts)?;
        Ok(Some(Piece::Read(rows)))
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}

/// Paths are left out, so that a piece ends at the same row after its input has moved.
fn weighed_columns(rows: &RecordBatch) -> Vec<ArrayRef> {
    let names = [TEXT, INPUT_COLUMNS, AUDIO_FILE];
    names.into_iter().filter_map(|name| rows.column_by_name(name).cloned()).collect()
}

/// The digest of all that rows say, but not of the folder that they were reached through.
///
/// Jobs store it, so it must not change for the types that they could have stored.
pub(super) fn digest_of_rows(rows: &RecordBatch) -> String {
    let paths = rows[PATH].as_string::<i64>();
    let names = digest_of_values(paths.len(), |row, out| {
        let path = if paths.is_valid(row) { paths.value(row) } else { "" };
        out.extend_from_slice(&path.as_bytes()[container(path).rfind('/').unwrap_or(0)..]);
        out.push(0);
    });
    // Where rows name their audio, an own column called `path` may hold the folder too.
    let names_audio = (0..paths.len()).all(|row| paths.is_valid(row) || rows[ERROR].is_valid(row));
    let written = rows[INPUT_COLUMNS].as_struct();
    let own = written.fields().iter().zip(written.columns());
    let own = own.filter(|(field, _)| !names_audio || field.name() != PATH);
    let chosen = [ID, TEXT, OFFSET, DURATION].map(|name| &rows[name]);
    let columns = chosen.into_iter().chain(own.map(|(_, values)| values));
    let files = rows.column_by_name(AUDIO_FILE).map(digest_of_files);
    digest(columns.map(digest_of_column).chain([names]).chain(files))
}

pub(super) fn digest_of_column(values: &ArrayRef) -> String {
    use DataType::{Boolean, Float64, Int64, LargeUtf8, Utf8};
    let is_hashed_as_text = [LargeUtf8, Utf8, Int64, Float64, Boolean].contains(values.data_type());
    let shown = ArrayFormatter::try_new(values, &FormatOptions::default());
    let Some(shown) = shown.ok().filter(|_| is_hashed_as_text) else {
        return digest_of_values(values.len(), encoder(values));
    };
    let texts = values.as_string_opt::<i64>();
    let nulls = values.nulls();
    let mut text = String::new();
    digest_of_values(values.len(), |row, out| {
        match texts {
            _ if nulls.is_some_and(|nulls| nulls.is_null(row)) => {}
            Some(texts) => out.extend_from_slice(texts.value(row).as_bytes()),
            None => {
                text.clear();
                _ = write!(text, "{}", shown.value(row));
                out.extend_from_slice(text.as_bytes());
            }
        }
        out.push(0);
    })
}

/// The segments of one recording share its bytes, which are hashed once.
fn digest_of_files(files: &ArrayRef) -> String {
    let views = files.as_binary_view().views();
    let encode = encoder(files);
    digest_of_values(files.len(), |row, out| {
        if row == 0 || views[row] != views[row - 1] {
            encode(row, out);
        }
    })
}

fn digest_of_values(rows: usize, mut append: impl FnMut(usize, &mut Vec<u8>)) -> String {
    let mut hasher = XxHash3_128::new();
    let mut bytes = Vec::new();
    for row in 0..rows {
        append(row, &mut bytes);
        if bytes.len() >= HASHED_AT_ONCE {
            hasher.write(&bytes);
            bytes.clear();
        }
    }
    hasher.write(&bytes);
    format!("{:032x}", hasher.finish_128())
}
