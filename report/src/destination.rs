//! A report's file. It appears whole, and takes the place of nothing but an earlier report.

use std::fs::{self, File, Permissions};
use std::io::{ErrorKind, Read, Write};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, bail, ensure};
use tempfile::NamedTempFile;

use crate::export::Format;
use crate::section;
use crate::source::Source;

/// A file that a report may be written to. Its name gives the format.
#[derive(Debug, Clone)]
pub struct Destination {
    path: PathBuf,
    format: Format,
}

impl Destination {
    /// Finds what it can now, so that a long run doesn't end in an error.
    ///
    /// # Errors
    /// If the name gives no format, or the file can't or must not be written.
    pub fn new(path: PathBuf) -> Result<Self> {
        ensure!(!path.to_string_lossy().contains("://"), "a report must be a local file");
        let extension = path.extension().unwrap_or_default().to_string_lossy().to_lowercase();
        let Some(format) = Format::of(&extension) else {
            bail!("a report's name must end in .html, .md, .csv or .svg");
        };
        let destination = Self { path, format };
        destination.check_replaceable()?;
        let existing = destination.folder().ancestors().find(|folder| folder.exists());
        draft_in(existing.unwrap_or(Path::new(".")))?;
        Ok(destination)
    }

    /// The file.
    pub fn path(&self) -> &Path {
        &self.path
    }

    /// # Errors
    /// If the file can't be written, or is to be a plot and there is nothing to plot.
    pub fn write(&self, sources: &[Source]) -> Result<()> {
        let write = || {
            let mut sections = section::all(sources);
            if self.format == Format::Html {
                section::add_samples(&mut sections, sources);
            }
            let text = self.format.render(&sections)?;
            self.check_replaceable()?;
            fs::create_dir_all(self.folder())?;
            let mut draft = draft_in(self.folder())?;
            draft.write_all(text.as_bytes())?;
            draft.persist(&self.path).map_err(|failure| failure.error)?;
            anyhow::Ok(())
        };
        write().with_context(|| format!("can't write {}", self.path.display()))
    }

    fn folder(&self) -> &Path {
        self.path.parent().filter(|it| *it != Path::new("")).unwrap_or(Path::new("."))
    }

    /// A slip such as `--output train.csv` must not cost the user a file.
    fn check_replaceable(&self) -> Result<()> {
        match self.path.metadata() {
            Err(error) if error.kind() == ErrorKind::NotFound => return Ok(()),
            found => ensure!(found?.is_file(), "it is not a file"),
        }
        let (opening, mut start) = (self.format.opening(), Vec::new());
        File::open(&self.path)?.take(opening.len() as u64).read_to_end(&mut start)?;
        ensure!(
            start.is_empty() || start == opening.as_bytes(),
            "that file is no earlier report, so it is not replaced"
        );
        Ok(())
    }
}

fn draft_in(folder: &Path) -> Result<NamedTempFile> {
    let mut builder = tempfile::Builder::new();
    let draft = builder.prefix(".report-").permissions(Permissions::from_mode(0o666));
    draft.tempfile_in(folder).map_err(|error| {
        anyhow::anyhow!("can't make a file in {}: {}", folder.display(), error.kind())
    })
}
