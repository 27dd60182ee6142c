//! Collects rows from any kind of input into the manifest's columns.

use std::path::{Component, Path, PathBuf};
use std::sync::Arc;

use arrow::array::{
    ArrayBuilder, ArrayRef, Float64Builder, LargeStringBuilder, RecordBatch, UInt64Builder,
};

use super::column;

/// One row, as its input wrote it.
#[derive(Default)]
pub(super) struct Row<'a> {
    pub(super) line: Option<u64>,
    pub(super) id: Option<&'a str>,
    pub(super) audio: Option<&'a str>,
    pub(super) text: Option<&'a str>,
    pub(super) offset: Option<f64>,
    pub(super) duration: Option<f64>,
    pub(super) error: Option<String>,
}

#[derive(Default)]
pub(super) struct RowsBuilder {
    /// What relative paths are relative to.
    base: PathBuf,
    ids: LargeStringBuilder,
    paths: LargeStringBuilder,
    texts: LargeStringBuilder,
    lines: UInt64Builder,
    offsets: Float64Builder,
    durations: Float64Builder,
    errors: LargeStringBuilder,
}

pub(super) fn is_url(text: &str) -> bool {
    text.split_once("://")
        .is_some_and(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

impl RowsBuilder {
    pub(super) fn new(base: &Path) -> Self {
        Self { base: base.into(), ..Self::default() }
    }

    pub(super) fn push(&mut self, row: Row<'_>) {
        let path = match row.audio.filter(|audio| !audio.trim().is_empty()) {
            None => Err("the audio path is empty or missing".to_string()),
            Some(url) if is_url(url) => Err(format!("{url}: URLs are not supported")),
            Some(written) => (self.resolve(written).into_os_string().into_string())
                .map_err(|path| format!("{}: the path is not valid UTF-8", path.display())),
        };
        self.ids.append_value(row.id.or(row.audio).unwrap_or_default());
        self.paths.append_option(path.as_ref().ok());
        self.texts.append_option(row.text);
        self.lines.append_option(row.line);
        self.offsets.append_option(row.offset);
        self.durations.append_option(row.duration);
        self.errors.append_option(row.error.or(path.err()));
    }

    /// Backslashes and outer spaces are legal in a name, so they are mended only if it isn't one.
    fn resolve(&self, written: &str) -> PathBuf {
        let join = |relative: &str| -> PathBuf {
            self.base
                .join(relative)
                .components()
                .filter(|part| *part != Component::CurDir)
                .collect()
        };
        let literal = join(written);
        if (written.contains('\\') || written.trim() != written) && !literal.exists() {
            return join(&written.trim().replace('\\', "/"));
        }
        literal
    }

    pub(super) fn finish(mut self, if_empty: &str) -> Result<RecordBatch, String> {
        match self.ids.len() {
            0 => return Err(if_empty.into()),
            rows if u32::try_from(rows).is_err() => {
                return Err(format!("more than {} rows", u32::MAX));
            }
            _ => {}
        }
        let columns: [(_, ArrayRef, _); 7] = [
            (column::ID, Arc::new(self.ids.finish()), false),
            (column::PATH, Arc::new(self.paths.finish()), true),
            (column::TEXT, Arc::new(self.texts.finish()), true),
            (column::LINE, Arc::new(self.lines.finish()), true),
            (column::OFFSET, Arc::new(self.offsets.finish()), true),
            (column::DURATION, Arc::new(self.durations.finish()), true),
            (column::ERROR, Arc::new(self.errors.finish()), true),
        ];
        RecordBatch::try_from_iter_with_nullable(columns).map_err(|error| error.to_string())
    }
}
