//! `COPY` to a local file, which is replaced only if the query succeeds. It may be the query's input.

use std::fs;
use std::path::{Path, PathBuf};

use datafusion::error::Result;
use datafusion::logical_expr::LogicalPlan;
use datafusion::sql::parser::Statement;
use tempfile::TempPath;
use uuid::Uuid;

/// DataFusion writes JSON as one object on each line, but knows it only by the extension `.json`.
pub(super) fn know_json_lines(statement: &mut Statement) {
    if let Statement::CopyTo(copy) = statement
        && [".jsonl", ".ndjson"].iter().any(|extension| copy.target.ends_with(extension))
    {
        copy.stored_as.get_or_insert("JSON".into());
    }
}

/// Its temporary file is removed unless it is published.
pub(super) struct TemporaryTarget {
    temporary: TempPath,
    target: PathBuf,
}

impl TemporaryTarget {
    /// Redirects `plan` if it copies to one local file.
    pub(super) fn redirect(plan: &mut LogicalPlan) -> Option<Self> {
        let LogicalPlan::Copy(copy) = plan else { return None };
        let target = Path::new(&copy.output_url).to_owned();
        let is_file = copy.partition_by.is_empty()
            && !copy.output_url.contains("://")
            && !copy.output_url.ends_with('/')
            && fs::metadata(&target).map_or(true, |existing| existing.is_file());
        let extension = target.extension().filter(|_| is_file)?.to_str()?;
        let target = target.canonicalize().unwrap_or(target.clone());
        let temporary = target.with_file_name(format!(".{}.{extension}", Uuid::new_v4()));
        let temporary = TempPath::try_from_path(temporary).ok()?;
        copy.output_url = temporary.to_str()?.into();
        Some(Self { temporary, target })
    }

    pub(super) fn publish(self) -> Result<()> {
        Ok(self.temporary.persist(self.target).map_err(|failed| failed.error)?)
    }
}
