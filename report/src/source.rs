//! What a report is made of: records, and the folders of jobs.

use std::path::Path;

use anyhow::{Context, Result, anyhow};
use pipeline_datasets::output::Folder;
use pipeline_datasets::storage::{Storage, is_s3, locate};
use serde_json::Value;

use crate::records::{self, Saved};

const SUMMARY: &str = "_summary.json";

/// A record, with the folder of its job if the user named that.
pub struct Source {
    pub(crate) saved: Saved,
    /// Only one that the user named. A record may come from anywhere, so its paths are not followed.
    pub(crate) folder: Option<Folder>,
}

impl Source {
    /// The records in a file, or the summary in a job's folder.
    ///
    /// # Errors
    /// If any is unreadable, or the job has not finished.
    pub fn open(path: &Path) -> Result<Vec<Self>> {
        let name = path.display().to_string();
        if path.is_dir() || is_s3(&name) {
            let root = name.strip_suffix(SUMMARY).filter(|_| is_s3(&name)).map_or(path, Path::new);
            let folder = job_folder(root)?.with_context(|| format!("{name} holds no job"))?;
            let summary = folder.summary()?.with_context(|| {
                format!("{name}: its job has not finished; run it again to resume it")
            })?;
            let saved = Saved::new(&name, summary).context(name)?;
            return Ok(vec![Self { saved, folder: Some(folder) }]);
        }
        let is_summary = path.file_name().is_some_and(|name| name == SUMMARY);
        let folder = is_summary.then(|| job_folder(&path.with_file_name(".")).ok()?).flatten();
        let with_folder = |saved| Self { saved, folder: folder.clone() };
        Ok(records::read(path)?.into_iter().map(with_folder).collect())
    }

    /// # Errors
    /// If it is no record.
    pub fn of_json(json: Value) -> Result<Self> {
        Ok(Self { saved: Saved::new("", json)?, folder: None })
    }
}

fn job_folder(path: &Path) -> Result<Option<Folder>> {
    let root = locate(path).map_err(|cause| anyhow!("{}: {cause}", path.display()))?;
    Ok(Folder::existing(&Storage::default(), &root)?.map(|(folder, _)| folder))
}
