//! The session that `pipeline sql` installs the engine in: its settings, files and buckets.

use std::path::Path;
use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{
    DynamicFileCatalog, MemoryCatalogProviderList, TableProvider, UrlTableFactory,
};
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::prelude::{SessionConfig, SessionContext};
use object_store::ObjectStore;
use pipeline_datasets::input::unfinished_job_around;
use pipeline_datasets::storage::{Storage, locate};
use url::Url;

use super::formulas::GuardCsv;
use super::job_table::{AudioUse, JobTable, find_job};
use super::manifest::{READ_MANIFEST, READ_PROMPTS};
use crate::engine::Engine;

pub(super) fn new(engine: &Engine) -> Result<SessionContext> {
    let storage = &engine.resources().storage;
    let config = SessionConfig::new()
        .with_information_schema(true)
        // With more, rows would come in a different order each time.
        .with_target_partitions(1)
        // Otherwise COPY changes the type of a shard's text, and it can't be read with the others.
        .set_bool("datafusion.execution.parquet.schema_force_view_types", false);
    let stores = Stores { storage: storage.clone(), others: DefaultObjectStoreRegistry::new() };
    let runtime = RuntimeEnvBuilder::new().with_object_store_registry(Arc::new(stores));
    let jobs = Arc::new(JobNames(engine.clone()));
    let tables = DynamicFileCatalog::new(Arc::new(MemoryCatalogProviderList::new()), jobs);
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(config)
        .with_catalog_list(Arc::new(tables))
        .with_runtime_env(runtime.build_arc()?)
        .with_physical_optimizer_rule(Arc::new(GuardCsv(engine.clone())))
        .build();
    Ok(SessionContext::new_with_state(state).enable_url_table())
}

/// Reads `FROM 'out'` as `read_manifest('out')`, where that is a job's folder. Any other name is
/// left to DataFusion's readers of files.
#[derive(Debug)]
struct JobNames(Engine);

#[async_trait]
impl UrlTableFactory for JobNames {
    async fn try_new(&self, name: &str) -> Result<Option<Arc<dyn TableProvider>>> {
        // The names of table functions come here too.
        if [READ_MANIFEST, READ_PROMPTS].contains(&name) {
            return Ok(None);
        }
        let storage = &self.0.resources().storage;
        let path = name.strip_prefix("file://").unwrap_or(name);
        // A pattern names files.
        if !name.contains('*')
            && let Some((folder, file)) = find_job(storage, path)
        {
            return Ok(Some(Arc::new(JobTable::open(&self.0, folder, file, AudioUse::None)?)));
        }
        let location = locate(Path::new(path)).ok();
        let warning = location.and_then(|location| unfinished_job_around(storage, &location));
        warning.into_iter().for_each(&**self.0.notices());
        Ok(None)
    }
}

/// Gives DataFusion's own readers and writers our buckets, with our rules for credentials.
#[derive(Debug)]
struct Stores {
    storage: Storage,
    others: DefaultObjectStoreRegistry,
}

impl ObjectStoreRegistry for Stores {
    fn register_store(
        &self,
        url: &Url,
        store: Arc<dyn ObjectStore>,
    ) -> Option<Arc<dyn ObjectStore>> {
        self.others.register_store(url, store)
    }

    fn get_store(&self, url: &Url) -> Result<Arc<dyn ObjectStore>> {
        match url.scheme() {
            "s3" => Ok(self.storage.bucket(url.host_str().unwrap_or_default())?),
            "file" => self.others.get_store(url),
            _ => datafusion::common::plan_err!("{url}: of URLs, only s3:// is supported"),
        }
    }
}
