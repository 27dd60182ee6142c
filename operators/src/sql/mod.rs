//! DataFusion SQL, with manifests as tables and audio as columns.
//!
//! To the optimizer our functions are opaque expressions, so it drops those that nobody reads and
//! moves filters and limits below the rest. Only then are they lifted into plan nodes.

mod barrier;
mod clip;
mod copy;
pub mod formulas;
mod function;
mod hoist;
mod install;
mod job_audio;
mod job_table;
mod lift;
mod load;
mod local_tables;
mod manifest;
mod marker;
mod models;
mod planner;
mod session;
mod statement;
mod work;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::error::Result as PlanResult;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::prelude::SessionContext;
use datafusion::sql::parser::Statement;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pipeline_flow::{Model, ModelPlacement, Placement, Workers};
use pipeline_stage::ModelSpec;

use self::copy::TemporaryTarget;
pub use self::install::Installed;
pub use self::local_tables::{LocalTable, unknown_tables};
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result};
use crate::nesting::{Stack, parse_statements};

/// The rows that a query could not decode, or that a model failed on. Their values are null.
#[derive(Debug, Clone, Default)]
#[non_exhaustive]
pub struct Failures {
    /// How many there were.
    pub count: u64,
    /// The errors of the first few.
    pub first: Vec<String>,
}

/// A running query's rows. Dropping it cancels the work.
pub struct Results {
    stream: SendableRecordBatchStream,
    failures: Arc<Mutex<Failures>>,
}

impl Results {
    /// The columns, even if there are no rows.
    pub fn schema(&self) -> SchemaRef {
        self.stream.schema()
    }

    /// The failures so far.
    pub fn failures(&self) -> Failures {
        self.failures.lock().clone()
    }
}

impl Stream for Results {
    type Item = Result<RecordBatch>;

    fn poll_next(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Option<Self::Item>> {
        self.stream.poll_next_unpin(context).map_err(Error::from_engine)
    }
}

/// Runs what `pipeline sql` does: one statement or several, of which the last gives the results.
/// `on_notice` hears of lost workers, of a manifest's warnings, and of formulas guarded in a CSV file.
///
/// # Errors
/// If the SQL is wrong, an input can't be read or no worker is usable.
pub async fn query(
    sql: &str,
    workers: &Workers,
    on_notice: impl Fn(String) + Send + Sync + 'static,
) -> Result<Results> {
    query_with_models(sql, workers, &[], 0, on_notice).await
}

/// [`query`], where `infer` and `transcribe` run `models` unless a call names its own. That one
/// takes the settings of its namesake among them, or else of the first. `seed` is as in a
/// [`Job`](crate::Job).
///
/// # Errors
/// Also if a model can't be loaded.
pub async fn query_with_models(
    sql: &str,
    workers: &Workers,
    models: &[ModelSpec],
    seed: u64,
    on_notice: impl Fn(String) + Send + Sync + 'static,
) -> Result<Results> {
    let placement = Placement {
        models: models.iter().map(ModelPlacement::from).collect(),
        ..Placement::new(workers.clone())
    };
    let models = Vec::from_iter(models.iter().map(Model::from));
    query_with_placement(sql, placement, &models, seed, on_notice).await
}

/// [`query_with_models`], with the models apart from where they run, as in a flow.
///
/// # Errors
/// Also if the placement can't be met.
pub async fn query_with_placement(
    sql: &str,
    placement: Placement,
    models: &[Model],
    seed: u64,
    on_notice: impl Fn(String) + Send + Sync + 'static,
) -> Result<Results> {
    let options = EngineOptions { on_notice: Arc::new(on_notice), ..EngineOptions::default() };
    Engine::with_options(placement, options)?.query(sql, models, seed, Vec::new()).await
}

impl Engine {
    /// [`query_with_placement`] on this engine, where the query may also read `tables`.
    ///
    /// # Errors
    /// As for that function.
    pub async fn query(
        &self,
        sql: &str,
        models: &[Model],
        seed: u64,
        tables: Vec<LocalTable>,
    ) -> Result<Results> {
        let stack = Stack::for_sql(sql).map_err(Error::from_engine)?;
        let session = session::new(self).map_err(Error::from_engine)?;
        let installed = self.install(&session, models, seed);
        for table in tables {
            table.register(&session).map_err(Error::from_engine)?;
        }
        let failures = Arc::clone(&installed.failures);
        let started = start(sql.into(), self.clone(), installed);
        let stream =
            if stack.is_usual() { started.await? } else { stack.run_query(started).await? };
        Ok(Results { stream, failures })
    }
}

/// Runs all the statements but the last, and starts that one.
async fn start(
    sql: String,
    engine: Engine,
    installed: Installed,
) -> Result<SendableRecordBatchStream> {
    let mut statements = Vec::from(parse_statements(&sql).map_err(Error::from_engine)?);
    engine.connect().await?;
    installed.prepare(&mut statements).await?;
    let last = statements.pop().ok_or_else(|| Error::Settings("the query is empty".into()))?;
    let run = async {
        for statement in statements {
            execute(&installed.session, statement).await?.try_for_each(async |_| Ok(())).await?;
        }
        execute(&installed.session, last).await
    };
    run.await.map_err(Error::from_engine)
}

async fn execute(
    session: &SessionContext,
    mut statement: Statement,
) -> PlanResult<SendableRecordBatchStream> {
    copy::know_json_lines(&mut statement);
    let mut plan = session.state().statement_to_plan(statement).await?;
    let target = TemporaryTarget::redirect(&mut plan);
    let rows = session.execute_logical_plan(plan).await?.execute_stream().await?;
    let Some(target) = target else { return Ok(rows) };
    let schema = rows.schema();
    let counts = rows.try_collect().await?;
    target.publish()?;
    Ok(Box::pin(MemoryStream::try_new(counts, schema, None)?))
}
