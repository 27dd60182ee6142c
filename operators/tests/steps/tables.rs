//! Flows whose rows come back as the table that a job would write.

use super::*;

async fn table_of(engine: &Engine, flow: &Flow) -> RecordBatch {
    let mut run = engine.run(flow).await.unwrap();
    let schema = run.schema().unwrap();
    let mut batches = Vec::new();
    while let Some(batch) = run.next_batch().await.unwrap() {
        batches.push(batch);
    }
    let all = concat_batches(&schema, &batches).unwrap();
    let progress = run.progress();
    assert_eq!(progress.rows, progress.total_rows);
    assert_eq!(progress.written_rows, all.num_rows() as u64);
    all
}

#[tokio::test(flavor = "multi_thread")]
async fn a_table_has_a_jobs_rows_in_order_wherever_it_runs() {
    // Some files are missing, and some too short to have a part.
    let lengths = Vec::from_iter((0..150).map(|row| 40 * (row % 7)));
    let corpus = Corpus::new("table", &lengths);
    let steps = [Cut { seconds: 0.1 }.spec(), Describe {}.spec()];
    let folder = corpus.path("out");
    write(&local(), &corpus.job(steps.clone(), Output::new(&folder))).await.unwrap();
    let written = table(&folder);
    assert!(written["error"].null_count() < written.num_rows());

    let flow = corpus.flow(steps, Sink::Table(Box::default()));
    for engine in [local(), on_workers().await] {
        let found = table_of(&engine, &flow).await;
        assert_eq!(found.num_columns(), written.num_columns());
        for name in ["id", "source_id", "offset", "number", "speaker", "error"] {
            assert_eq!(shown(&found[name]), shown(&written[name]), "{name}");
        }
        assert_eq!(&found["ends"], &written["ends"]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_limit_takes_the_first_rows_and_a_job_keeps_to_it() {
    let corpus = Corpus::new("limit", &[50; 5]);
    let mut flow = corpus.flow([Describe {}.spec()], Sink::Table(Box::default()));
    for (limit, ids) in [(0, ""), (2, "limit0 limit1"), (9, "limit0 limit1 limit2 limit3 limit4")] {
        flow.source.limit = Some(limit);
        assert_eq!(shown(&table_of(&local(), &flow).await["id"]), ids);
    }

    let mut job = corpus.job([Describe {}.spec()], Output::new(corpus.path("out")));
    job.source.limit = Some(4);
    assert_eq!(write(&local(), &job).await.unwrap().rows, 4);
    job.source.limit = Some(5);
    let refusal = write(&local(), &job).await.unwrap_err().to_string();
    assert!(refusal.contains("has changed. Add --update"), "{refusal}");
}
