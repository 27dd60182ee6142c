//! SQL's printed plans, and our functions in a session that a user has made.

use std::fs;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use arrow::array::{AsArray, RecordBatch};
use arrow::compute::{cast, concat_batches};
use arrow::datatypes::DataType;
use async_trait::async_trait;
use datafusion::catalog::Session;
use datafusion::common::DFSchemaRef;
use datafusion::datasource::MemTable;
use datafusion::error::Result;
use datafusion::execution::SessionStateBuilder;
use datafusion::execution::context::QueryPlanner;
use datafusion::functions::core::expr_ext::FieldAccessor;
use datafusion::logical_expr::physical_planning_context::PhysicalPlanningContext;
use datafusion::logical_expr::{
    Expr, Extension, LogicalPlan, UserDefinedLogicalNode, UserDefinedLogicalNodeCore,
};
use datafusion::physical_plan::ExecutionPlan;
use datafusion::physical_plan::limit::GlobalLimitExec;
use datafusion::physical_planner::{DefaultPhysicalPlanner, ExtensionPlanner, PhysicalPlanner};
use datafusion::prelude::{DataFrame, SessionConfig, SessionContext, col};
use futures::TryStreamExt;
use pipeline_operators::flow::{Model, ModelPlacement, Placement, Site};
use pipeline_operators::{
    Credentials, Device, Engine, Installed, ModelSpec, WorkerOptions, Workers, query,
    query_with_placement,
};
use tempfile::TempDir;

use crate::{tones, worker};

type Plan = Arc<dyn ExecutionPlan>;

const STAGES: &str = r#"
class Upper:
    takes = "text"
    outputs = {"upper": str}
    def __call__(self, rows):
        return [{"upper": row["text"].upper()} for row in rows]

class Count:
    takes = "text"
    outputs = {"letters": int}
    def __call__(self, rows):
        return [{"letters": len(row["text"])} for row in rows]
"#;

fn stage(folder: &TempDir, class: &str) -> Model {
    let file = folder.path().join("stages.py");
    fs::write(&file, STAGES).unwrap();
    Model::from(&ModelSpec::new(&format!("python:{}:{class}", file.display())))
}

fn texts(batches: &[RecordBatch], column: &str) -> Vec<String> {
    let rows = concat_batches(batches[0].schema_ref(), batches).unwrap();
    let values = cast(&rows[column], &DataType::Utf8).unwrap();
    values.as_string::<i32>().iter().map(|value| value.unwrap_or("NULL").into()).collect()
}

async fn rows_of(sql: &str) -> Vec<RecordBatch> {
    query(sql, &Workers::default(), drop).await.unwrap().try_collect().await.unwrap()
}

/// The physical plan of `sql`, over a table `m` whose files are never opened.
async fn printed_plan(sql: &str, placement: Placement, models: &[Model]) -> String {
    let sql =
        format!("CREATE TABLE m (id TEXT, path TEXT) AS VALUES ('a', 'a.wav'); EXPLAIN {sql}");
    let results = query_with_placement(&sql, placement, models, 0, drop).await.unwrap();
    let batches: Vec<RecordBatch> = results.try_collect().await.unwrap();
    texts(&batches, "plan").pop().unwrap()
}

async fn one_worker() -> Placement {
    let urls = vec![worker(WorkerOptions::default()).await];
    Placement::new(Workers::Running { urls, credentials: Credentials::default() })
}

#[track_caller]
fn assert_plan(printed: &str, expected: &str) {
    assert!(printed.trim() == expected.trim(), "the plan is:\n{printed}");
}

#[tokio::test(flavor = "multi_thread")]
async fn decoding_is_planned_after_the_sort_and_its_limit() {
    let sql = "SELECT id, fbank(path) AS f FROM m ORDER BY id LIMIT 2";
    let expected = "
ProjectionExec: expr=[id@0 as id, @load [kaldi fbank, 80 bands, 16000 Hz] of @m.path@2 as f]
  CooperativeExec
    LoadExec: source=@m.path@1, steps=[DecodeExec: features=[kaldi fbank, 80 bands, 16000 Hz], for=Table]
      ProjectionExec: expr=[id@0 as id, path@1 as @m.path]
        SortExec: TopK(fetch=2), expr=[id@0 ASC NULLS LAST], preserve_partitioning=[false]
          DataSourceExec: partitions=1, partition_sizes=[1]";
    assert_plan(&printed_plan(sql, Placement::default(), &[]).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn conditions_are_planned_from_the_cheapest_up_and_on_workers() {
    let sql = "SELECT id FROM m
        WHERE decode_error(path) IS NULL AND audio_info(path).channels = 1 AND id <> 'b'";
    let expected = "
FilterExec: @load error in [waveform, 16000 Hz] of m.path@5 IS NULL, projection=[id@0]
  CooperativeExec
    LoadExec: source=path@1, steps=[DecodeExec: features=[waveform, 16000 Hz], for=Table], on workers
      FilterExec: get_field(@load [info] of m.path@2, channels) = 1
        CooperativeExec
          LoadExec: source=path@1, steps=[AudioInfoExec: headers first], on workers
            FilterExec: id@0 != b
              DataSourceExec: partitions=1, partition_sizes=[1]";
    assert_plan(&printed_plan(sql, one_worker().await, &[]).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_named_model_is_placed_as_its_namesake_or_else_as_the_first() {
    let folder = TempDir::new().unwrap();
    let models = [stage(&folder, "Upper"), stage(&folder, "Count")];
    let placed = |site, batch_size| ModelPlacement {
        site,
        device: Device::Cpu,
        batch_size: Some(batch_size),
        ..ModelPlacement::default()
    };
    let mut placement = one_worker().await;
    placement.models = vec![placed(Site::Auto, 3), placed(Site::Client, 5)];
    let sql = format!("SELECT infer(id) AS x, infer(id, '{}') AS y FROM m", models[1].name);
    let file = models[0].name.trim_end_matches("Upper");
    let steps = async |models| {
        let plan = printed_plan(&sql, placement.clone(), models).await.replace(file, "");
        let loads = plan.lines().filter_map(|line| line.trim().strip_prefix("LoadExec: "));
        loads.collect::<Vec<_>>().join("\n")
    };
    let expected = "
source=id@0, steps=[InferExec: model=Count, device=cpu, batch_size=5, streams=1]
source=id@0, steps=[InferExec: model=Upper, device=cpu, batch_size=3, streams=1 -> InferExec: model=Count, device=cpu, batch_size=5, streams=1], on workers";
    assert_plan(&steps(&models).await, expected);
    let expected = "
source=id@0, steps=[InferExec: model=Count, device=cpu, batch_size=3, streams=1], on workers
source=id@0, steps=[InferExec: model=Upper, device=cpu, batch_size=3, streams=1], on workers";
    assert_plan(&steps(&models[..1]).await, expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn only_a_query_that_makes_calls_has_small_batches() {
    let largest = |batches: Vec<RecordBatch>| batches.iter().map(RecordBatch::num_rows).max();
    let plain = "SELECT value AS decoded FROM range(1000) WHERE value % 2 = 0";
    assert_eq!(largest(rows_of(plain).await), Some(500));

    let clips = tones(1);
    let path = clips.path().join("clip_0000000.wav");
    let call = format!("decode(clip('{}', value / 1000.0, 0.01))", path.display());
    let filtered = format!("SELECT {call} AS w FROM range(200) WHERE cardinality({call}) > 0");
    assert_eq!(largest(rows_of(&filtered).await), Some(32));
    let sorted = format!("SELECT * FROM (SELECT {call} AS w FROM range(200)) ORDER BY w[1]");
    assert_eq!(largest(rows_of(&sorted).await), Some(32));
}

/// Installs ours, and a table `clips` of 60 rows in three partitions. Row `n` names `n + 1` ms of a file.
async fn install(session: &SessionContext, clips: &TempDir, models: &[Model]) -> Installed {
    let path = clips.path().join("clip_0000000.wav");
    let mut partitions = Vec::new();
    for first in 0..3 {
        let sql =
            format!("SELECT value AS n, '{}' AS path FROM range({first}, 60, 3)", path.display());
        partitions.push(rows_of(&sql).await);
    }
    let table = MemTable::try_new(partitions[0][0].schema(), partitions).unwrap();
    session.register_table("clips", Arc::new(table)).unwrap();
    Engine::new(Placement::default()).unwrap().install(session, models, 0)
}

fn with_partitions(count: usize) -> SessionConfig {
    SessionConfig::new().with_target_partitions(count)
}

#[tokio::test(flavor = "multi_thread")]
async fn several_partitions_lose_no_row_and_keep_a_sorts_order() {
    let clips = tones(1);
    let session = SessionContext::new_with_config(with_partitions(4).with_batch_size(4));
    let installed = install(&session, &clips, &[]).await;
    let samples = "cardinality(decode(clip(path, 0, (n + 1) / 1000.0)))";
    let column = async |sql: String| {
        texts(&installed.sql(&sql).await.unwrap().collect().await.unwrap(), "x")
    };

    let sorted = column(format!("SELECT {samples} + 0 AS x FROM clips ORDER BY n DESC")).await;
    assert_eq!(sorted, Vec::from_iter((1..=60).rev().map(|ms| (16 * ms).to_string())));
    let sums = format!("SELECT sum({samples}) AS x FROM clips GROUP BY n % 2 ORDER BY x");
    assert_eq!(column(sums).await, [16 * 900, 16 * 930].map(|sum| sum.to_string()));
    let joined = format!(
        "WITH t AS (SELECT n, {samples} AS x FROM clips)
         SELECT count(*) AS x FROM t a JOIN t b ON a.x = 2 * b.x"
    );
    assert_eq!(column(joined).await, ["30"]);
    assert_eq!(session.copied_config().batch_size(), 4);
    assert_eq!(installed.failures().count, 0);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_data_frame_calls_a_model_once_that_is_loaded() {
    let clips = tones(1);
    let session = SessionContext::new_with_config(with_partitions(2));
    let installed = install(&session, &clips, &[stage(&clips, "Upper")]).await;
    let infer = Arc::clone(&session.state().scalar_functions()["infer"]);
    let upper = |text| infer.call(vec![text]).field("upper");
    let words = session.sql("SELECT 'w' || n AS word FROM clips WHERE n < 2").await.unwrap();

    let refusal = words.clone().with_column("loud", upper(col("word"))).unwrap_err();
    assert!(refusal.to_string().contains("load the model first"), "{refusal}");
    installed.load_model(None).await.unwrap();
    let loud = words.with_column("loud", upper(upper(col("word")))).unwrap();
    let rows = loud.sort_by(vec![col("word")]).unwrap().collect().await.unwrap();
    assert_eq!(texts(&rows, "loud"), ["W0", "W1"]);
}

/// A user's own node, which keeps two rows. Only [`OwnPlanner`] can plan it.
#[derive(Debug, PartialEq, Eq, PartialOrd, Hash)]
struct FirstTwo(LogicalPlan);

impl UserDefinedLogicalNodeCore for FirstTwo {
    fn name(&self) -> &str {
        "FirstTwo"
    }

    fn inputs(&self) -> Vec<&LogicalPlan> {
        vec![&self.0]
    }

    fn schema(&self) -> &DFSchemaRef {
        self.0.schema()
    }

    fn expressions(&self) -> Vec<Expr> {
        Vec::new()
    }

    fn fmt_for_explain(&self, f: &mut std::fmt::Formatter) -> std::fmt::Result {
        f.write_str("FirstTwo")
    }

    fn with_exprs_and_inputs(&self, _: Vec<Expr>, mut inputs: Vec<LogicalPlan>) -> Result<Self> {
        Ok(Self(inputs.remove(0)))
    }
}

#[derive(Debug, Clone, Default)]
struct OwnPlanner {
    planned_nodes: Arc<AtomicUsize>,
}

#[async_trait]
impl QueryPlanner for OwnPlanner {
    async fn create_physical_plan(
        &self,
        plan: &LogicalPlan,
        session: &dyn Session,
    ) -> Result<Plan> {
        let planner = DefaultPhysicalPlanner::with_extension_planners(vec![Arc::new(self.clone())]);
        planner.create_physical_plan(plan, session).await
    }
}

#[async_trait]
impl ExtensionPlanner for OwnPlanner {
    async fn plan_extension(
        &self,
        _: &dyn PhysicalPlanner,
        _: &dyn UserDefinedLogicalNode,
        _: &[&LogicalPlan],
        inputs: &[Plan],
        _: &dyn Session,
        _: &PhysicalPlanningContext,
    ) -> Result<Option<Plan>> {
        self.planned_nodes.fetch_add(1, Ordering::Relaxed);
        Ok(Some(Arc::new(GlobalLimitExec::new(Arc::clone(&inputs[0]), 0, Some(2)))))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_users_planner_plans_its_own_node_between_two_calls() {
    let planner = OwnPlanner::default();
    let state = SessionStateBuilder::new_with_default_features()
        .with_config(with_partitions(4))
        .with_query_planner(Arc::new(planner.clone()));
    let session = SessionContext::new_with_state(state.build());
    let clips = tones(1);
    let installed = install(&session, &clips, &[]).await;

    let below = "SELECT path, audio_info(path).codec AS codec FROM clips";
    let below = installed.sql(below).await.unwrap().into_unoptimized_plan();
    let own = LogicalPlan::Extension(Extension { node: Arc::new(FirstTwo(below)) });
    let rows = DataFrame::new(session.state(), own);
    let rows = rows.select_exprs(&["codec", "cardinality(decode(clip(path, 0, 0.5))) AS samples"]);
    let rows = rows.unwrap().collect().await.unwrap();
    assert_eq!(texts(&rows, "codec"), ["pcm", "pcm"]);
    assert_eq!(texts(&rows, "samples"), ["8000", "8000"]);
    assert_eq!(planner.planned_nodes.load(Ordering::Relaxed), 1);
}
