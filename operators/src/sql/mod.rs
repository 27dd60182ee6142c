//! DataFusion SQL, with manifests as tables and audio as columns.
//!
//! To the optimizer our functions are opaque expressions, so it drops those that nobody reads and
//! moves filters and limits below the rest. Only then are they lifted into plan nodes.

mod barrier;
mod call;
mod clip;
mod copy;
mod dots;
pub mod formulas;
mod functions;
mod hoist;
mod job_names;
mod job_table;
mod lift;
mod load;
mod load_exec;
mod manifest;
mod models;
mod session;

use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};

use arrow::array::RecordBatch;
use arrow::datatypes::SchemaRef;
use datafusion::common::tree_node::TreeNode;
use datafusion::execution::SendableRecordBatchStream;
use datafusion::physical_plan::memory::MemoryStream;
use datafusion::physical_plan::stream::RecordBatchStreamAdapter;
use futures::{Stream, StreamExt, TryStreamExt};
use parking_lot::Mutex;
use pipeline_stage::ModelSpec;

use self::copy::TemporaryTarget;
use self::load::LoadPlanner;
use crate::engine::{Engine, EngineOptions};
use crate::error::{Error, Result};
use crate::nesting::{Stack, parse_statements};
use pipeline_flow::{ModelPlacement, Placement, Workers};
use pipeline_runtime::Notices;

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
/// then takes the first one's settings. `seed` is as in a [`Job`](crate::Job).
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
    let stack = Stack::for_sql(sql).map_err(Error::from_engine)?;
    let query = Query {
        sql: sql.into(),
        workers: workers.clone(),
        models: models.into(),
        seed,
        notices: Arc::new(on_notice),
        failures: Arc::default(),
    };
    let failures = Arc::clone(&query.failures);
    let stream = match stack.is_usual() {
        true => start(query).await?,
        false => stack.run_query(async || start(query).await).await?,
    };
    Ok(Results { stream, failures })
}

struct Query {
    sql: String,
    workers: Workers,
    models: Vec<ModelSpec>,
    seed: u64,
    notices: Notices,
    failures: Arc<Mutex<Failures>>,
}

/// Runs all the statements but the last, and starts that one.
async fn start(query: Query) -> Result<SendableRecordBatchStream> {
    let Query { sql, workers, models, seed, notices, failures } = query;
    let mut statements = parse_statements(&sql).map_err(Error::from_engine)?;
    statements.iter_mut().for_each(dots::allow_fields_of_calls);
    statements.iter_mut().for_each(copy::know_json_lines);
    let mut names = Vec::new();
    statements.iter().for_each(|statement| models::find_names(statement, &mut names));
    let last = statements.pop_back().ok_or_else(|| Error::Settings("the query is empty".into()))?;
    let placement = Placement {
        models: models.iter().map(ModelPlacement::from).collect(),
        ..Placement::new(workers)
    };
    let options = EngineOptions { on_notice: Arc::clone(&notices), ..EngineOptions::default() };
    let engine = Engine::with_options(placement, options)?;
    engine.connect().await?;
    let catalog = models::load(names, &models, seed, &engine).await?;
    let session = session::new(&sql, LoadPlanner { engine, failures }, catalog, notices)?;
    let start = async |statement| {
        let plan = session.state().statement_to_plan(statement).await?;
        let mut plan = plan.transform_up(barrier::raise)?.data;
        let target = TemporaryTarget::redirect(&mut plan);
        let rows = session.execute_logical_plan(plan).await?.execute_stream().await?;
        let Some(target) = target else { return Ok(rows) };
        let (schema, counts) = (rows.schema(), rows.try_collect().await?);
        target.publish()?;
        Ok::<SendableRecordBatchStream, _>(Box::pin(MemoryStream::try_new(counts, schema, None)?))
    };
    let run = async {
        for statement in statements {
            start(statement).await?.try_for_each(async |_| Ok(())).await?;
        }
        start(last).await
    };
    let stream = run.await.map_err(Error::from_engine)?;
    let schema = stream.schema();
    // The session holds the workers and the threads that the rows come from.
    let stream = stream.inspect(move |_| {
        let _alive = &session;
    });
    Ok(Box::pin(RecordBatchStreamAdapter::new(schema, stream)))
}
