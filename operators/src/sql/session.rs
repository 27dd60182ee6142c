//! A DataFusion session with our functions, our planner and our object stores.

use std::sync::Arc;

use async_trait::async_trait;
use datafusion::catalog::{DynamicFileCatalog, MemoryCatalogProviderList, Session};
use datafusion::common::tree_node::TreeNode;
use datafusion::error::Result as PlanResult;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::execution::object_store::{DefaultObjectStoreRegistry, ObjectStoreRegistry};
use datafusion::execution::runtime_env::RuntimeEnvBuilder;
use datafusion::logical_expr::LogicalPlan;
use datafusion::physical_planner::{DefaultPhysicalPlanner, PhysicalPlanner};
use datafusion::prelude::{SessionConfig, SessionContext};
use object_store::ObjectStore;

use pipeline_datasets::storage::Storage;
use url::Url;

use super::functions::Function;
use super::job_names::JobNames;
use super::load::LoadPlanner;
use super::load_exec::BATCH_ROWS;
use super::manifest::ReadManifest;
use super::models::Catalog;
use super::{barrier, clip, formulas, hoist, lift};
use crate::error::{Error, Result};
use crate::step::node::Plan;
use crate::wer;
use pipeline_runtime::Notices;

pub(super) fn new(
    sql: &str,
    planner: LoadPlanner,
    catalog: Catalog,
    notices: Notices,
) -> Result<SessionContext> {
    let storage = Storage::default();
    let mut config = SessionConfig::new()
        .with_extension(Arc::clone(planner.engine.resources()))
        .with_information_schema(true)
        // With more, rows would come in a different order each time.
        .with_target_partitions(1)
        // Otherwise COPY changes the type of a shard's text, and it can't be read with the others.
        .set_bool("datafusion.execution.parquet.schema_force_view_types", false);
    // DataFusion's nodes gather 8,192 rows, which with audio in them would be gigabytes.
    if Function::ALL.iter().any(|function| sql.to_ascii_lowercase().contains(function.name())) {
        config = config.with_batch_size(BATCH_ROWS);
    }
    let stores =
        Arc::new(Stores { storage: storage.clone(), others: DefaultObjectStoreRegistry::new() });
    let runtime = RuntimeEnvBuilder::new().with_object_store_registry(stores).build_arc();
    let jobs = Arc::new(JobNames { storage: storage.clone() });
    let tables = DynamicFileCatalog::new(Arc::new(MemoryCatalogProviderList::new()), jobs);
    let state = SessionStateBuilder::new()
        .with_config(config)
        .with_catalog_list(Arc::new(tables))
        .with_runtime_env(runtime.map_err(Error::from_engine)?)
        .with_default_features()
        .with_query_planner(Arc::new(Planner {
            loads: Arc::new(planner),
            notices: Arc::clone(&notices),
        }))
        .build();
    let session = SessionContext::new_with_state(state).enable_url_table();
    let catalog = Arc::new(catalog);
    Function::ALL.into_iter().for_each(|function| session.register_udf(function.udf(&catalog)));
    session.register_udf(wer::udf());
    session.register_udf(clip::udf());
    for (name, are_prompts) in [("read_manifest", false), ("read_prompts", true)] {
        let (storage, notices) = (storage.clone(), Arc::clone(&notices));
        session.register_udtf(name, Arc::new(ReadManifest { storage, notices, are_prompts }));
    }
    Ok(session)
}

struct Planner {
    loads: Arc<LoadPlanner>,
    notices: Notices,
}

impl std::fmt::Debug for Planner {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Planner")
    }
}

#[async_trait]
impl QueryPlanner for Planner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> PlanResult<Plan> {
        let plan = plan.clone().transform_up_with_subqueries(barrier::remove)?.data;
        let plan = plan.transform_up_with_subqueries(hoist::hoist)?.data;
        let plan = plan.transform_up_with_subqueries(lift::lift)?.data;
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![self.loads.clone()]);
        let plan = planner.create_physical_plan(&plan, session).await?;
        Ok(plan.transform_up(|node| Ok(formulas::guard_sink(node, &self.notices)))?.data)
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

    fn get_store(&self, url: &Url) -> PlanResult<Arc<dyn ObjectStore>> {
        match url.scheme() {
            "s3" => Ok(self.storage.bucket(url.host_str().unwrap_or_default())?),
            "file" => self.others.get_store(url),
            _ => datafusion::common::plan_err!("{url}: of URLs, only s3:// is supported"),
        }
    }
}
