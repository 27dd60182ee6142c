//! `FROM 'out'`, where that is a finished job's folder, reads it as `read_manifest('out')` does.

use std::fmt;
use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{TableProvider, UrlTableFactory};
use datafusion::error::Result;
use pipeline_datasets::output::Folder;
use pipeline_datasets::storage::{Storage, locate};

use super::job_table::JobTable;
use crate::error::engine;

/// Finds the tables of finished jobs, and leaves any other name to DataFusion's readers of files.
pub(super) struct JobNames {
    pub(super) storage: Storage,
}

impl fmt::Debug for JobNames {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("JobNames")
    }
}

#[async_trait]
impl UrlTableFactory for JobNames {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        // The names of table functions come here too, and a pattern names files.
        if name.contains('*') || ["read_manifest", "read_prompts"].contains(&name) {
            return Ok(None);
        }
        let path = Path::new(name.strip_prefix("file://").unwrap_or(name));
        let job = locate(path).ok().and_then(|root| Folder::existing(&self.storage, &root).ok()?);
        let Some((folder, file)) = job else { return Ok(None) };
        if !folder.has_summary().map_err(engine)? {
            return Ok(None);
        }
        Ok(Some(Arc::new(JobTable::open(folder, file)?)))
    }
}
