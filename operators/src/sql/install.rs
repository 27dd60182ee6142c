//! Installs our functions, tables and rules into a DataFusion session.

use std::sync::Arc;

use datafusion::execution::{FunctionRegistry, SessionStateBuilder};
use datafusion::physical_optimizer::PhysicalOptimizerRule;
use datafusion::prelude::{DataFrame, SessionContext};
use datafusion::sql::parser::Statement;
use parking_lot::Mutex;
use pipeline_datasets::storage::Storage;
use pipeline_flow::Model;

use super::barrier::RaiseBarriers;
use super::function::Function;
use super::load::PlanLoads;
use super::manifest::{READ_MANIFEST, READ_PROMPTS, ReadManifest};
use super::models::Catalog;
use super::planner::Planner;
use super::{Failures, clip, job_audio, marker, statement};
use crate::engine::Engine;
use crate::error::{Error, Result};
use crate::functions;

/// A DataFusion session that [`Engine::install`] has added to.
#[derive(Clone)]
pub struct Installed {
    pub(super) session: SessionContext,
    catalog: Arc<Catalog>,
    storage: Storage,
    pub(super) failures: Arc<Mutex<Failures>>,
}

impl Engine {
    /// Adds the functions and tables of `pipeline sql` to `session`, and has their calls run here.
    /// The session keeps its tables, object stores, settings, rules and query planner. Set that
    /// planner first, since ours hands each plan on to it.
    ///
    /// A call that names no model runs `models`, or with none, Whisper. They are placed as a flow's
    /// are, and `seed` is as in a flow.
    pub fn install(&self, session: &SessionContext, models: &[Model], seed: u64) -> Installed {
        let failures = Arc::default();
        let mut state = session.state();
        state.config_mut().set_extension(Arc::clone(self.resources()));
        let planner = Planner(Arc::clone(state.query_planner()));
        let loads = PlanLoads { engine: self.clone(), failures: Arc::clone(&failures) };
        let mut rules: Vec<Arc<dyn PhysicalOptimizerRule + Send + Sync>> = vec![Arc::new(loads)];
        rules.extend_from_slice(state.physical_optimizers());
        *session.state_ref().write() = SessionStateBuilder::new_from_existing(state)
            .with_session_id(session.session_id())
            .with_analyzer_rule(Arc::new(RaiseBarriers))
            .with_query_planner(Arc::new(planner))
            .with_physical_optimizer_rules(rules)
            .build();

        let catalog = Arc::new(Catalog::new(self.clone(), models.into(), seed));
        let markers = Function::ALL.map(|function| marker::udf(function, &catalog));
        for udf in markers.into_iter().chain([clip::udf()]) {
            session.register_udf(udf);
        }
        // Other libraries define `sha256` and JSON functions too, and a session's queries may rely on theirs.
        let taken = session.udfs();
        for udf in functions::all() {
            let has_taken_alias = udf.aliases().iter().any(|alias| taken.contains(alias));
            if !has_taken_alias && !taken.contains(udf.name()) {
                session.register_udf(udf);
            }
        }
        let taken = session.udafs();
        for udaf in functions::aggregates().into_iter().filter(|udaf| !taken.contains(udaf.name()))
        {
            session.register_udaf(udaf);
        }
        for (name, are_prompts) in [(READ_MANIFEST, false), (READ_PROMPTS, true)] {
            let reader = ReadManifest { engine: self.clone(), are_prompts };
            session.register_udtf(name, Arc::new(reader));
        }
        let storage = self.resources().storage.clone();
        Installed { session: session.clone(), catalog, storage, failures }
    }
}

impl Installed {
    /// [`SessionContext::sql`], which first loads the models that the statement calls. It also
    /// takes a dot after a call, as in `audio_info(audio).duration`.
    ///
    /// # Errors
    /// If the SQL is wrong, or a model can't be loaded.
    pub async fn sql(&self, sql: &str) -> Result<DataFrame> {
        let state = self.session.state();
        let parsed = state.sql_to_statement(sql, &state.config_options().sql_parser.dialect);
        let mut statement = parsed.map_err(Error::from_engine)?;
        self.prepare(std::slice::from_mut(&mut statement)).await?;
        let plan = state.statement_to_plan(statement).await.map_err(Error::from_engine)?;
        self.session.execute_logical_plan(plan).await.map_err(Error::from_engine)
    }

    /// Loads the model that calls know by this name, or with `None`, those for calls that name
    /// none. A data frame, or the session's own `sql`, can call only models that are loaded.
    ///
    /// # Errors
    /// If it can't be loaded, or an option means nothing to it.
    pub async fn load_model(&self, name: Option<&str>) -> Result<()> {
        self.catalog.load(vec![name.map(String::from)]).await
    }

    /// The rows that have failed so far, in all the session's queries.
    pub fn failures(&self) -> Failures {
        self.failures.lock().clone()
    }

    /// The statements' models are loaded together, since an option may be meant for any of them.
    pub(super) async fn prepare(&self, statements: &mut [Statement]) -> Result<()> {
        job_audio::request(statements, &self.storage);
        let mut models = Vec::new();
        statements.iter_mut().for_each(|statement| statement::prepare(statement, &mut models));
        self.catalog.load(models).await
    }
}
