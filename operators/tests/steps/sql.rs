//! `where`, `set` and `select` among a program's own steps, in every kind of sink.

use pipeline_operators::arrow::array::{AsArray, RecordBatch};
use pipeline_operators::flow::{Output, Sink, StepSpec};
use pipeline_operators::{Features, RowStep};
use serde_json::json;

use super::{Corpus, Cut, Describe, heard, local, on_workers, rows, shown, table, write};

fn filter(sql: &str) -> StepSpec {
    StepSpec::Where(sql.into())
}

fn set(columns: &[(&str, &str)]) -> StepSpec {
    StepSpec::Set(columns.iter().map(|&(name, sql)| (name.into(), sql.into())).collect())
}

fn select(names: &[&str]) -> StepSpec {
    StepSpec::Select(names.iter().map(|&name| name.into()).collect())
}

fn names(rows: &RecordBatch) -> String {
    let fields = rows.schema_ref().fields().iter();
    Vec::from_iter(fields.map(|field| field.name().as_str())).join(" ")
}

#[tokio::test(flavor = "multi_thread")]
async fn a_job_a_table_and_rows_agree_here_and_on_workers() {
    let corpus = Corpus::new("a", &[300, 50, 0, 200, 400]);
    let steps = [
        filter("duration > 0.1 AND id <> 'a4'"),
        Cut { seconds: 0.1 }.spec(),
        filter("number > 0 AND id LIKE '%#%'"),
        set(&[("text", "id || '!'"), ("speaker", "length(speaker) + number")]),
        Describe {}.spec(),
        set(&[("number", "heard.first"), ("was", "number")]),
        select(&["was", "heard", "number", "speaker"]),
    ];
    for (name, engine) in [("here", local()), ("workers", on_workers().await)] {
        let job = corpus.job(steps.clone(), Output::new(corpus.path(name)));
        let summary = write(&engine, &job).await.unwrap();
        let written = table(&corpus.path(name));
        // Two whole rows are dropped, and the first part of two others.
        assert_eq!([summary.rows, summary.errors, summary.filtered], [4, 1, 4]);
        assert_eq!(
            names(&written),
            "id speaker input_text text was heard number sample_rate num_samples error warning"
        );
        assert_eq!(shown(&written["id"]), "a0#1 a0#2 a2 a3#1");
        assert_eq!(shown(&written["speaker"]), "3 4 - 3");
        assert_eq!(shown(&written["number"]), "100 200 - 100");
        assert_eq!(shown(&written["was"]), "1 2 - 1");
        assert_eq!(heard(&written, "heard", "text"), "a0#1! a0#2! - a3#1!");

        let returned =
            rows(&engine, &corpus.flow(steps.clone(), Sink::Table(Box::default()))).await;
        assert_eq!(names(&returned), names(&written));
        for column in ["id", "speaker", "number", "text", "error"] {
            assert_eq!(shown(&returned[column]), shown(&written[column]));
        }
        let raw = rows(&engine, &corpus.flow(steps.clone(), Sink::Rows)).await;
        assert_eq!(shown(&raw["output.number"]), "100 200 - 100");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_expression_fails_only_the_rows_that_it_fails_on() {
    let corpus = Corpus::new("z", &[100; 9]);
    let steps = [
        set(&[("n", "CAST(right(id, 1) AS INT)")]),
        filter("6 / (n % 4) > 2"),
        set(&[("word", "CAST(CASE WHEN n = 5 THEN 'x' ELSE '1' END AS INT)"), ("text", "'new'")]),
    ];
    let output = Output { features: Some(Features::kaldi()), ..Output::new(corpus.path("out")) };
    let summary = write(&local(), &corpus.job(steps, output)).await.unwrap();
    let written = table(&corpus.path("out"));
    assert_eq!(shown(&written["id"]), "z0 z1 z2 z4 z5 z6 z8");
    assert_eq!(shown(&written["text"]), "- new new - - new -");
    assert_eq!(shown(&written["num_frames"]), "- 8 8 - - 8 -");
    assert_eq!([summary.errors, summary.filtered], [4, 2]);
    let error = |row| written["error"].as_string::<i32>().value(row);
    assert!(
        error(0).starts_with("line 2: ") && error(0).contains("step 1 (where): Divide by zero")
    );
    assert!(error(4).contains("step 2 (set): word: ") && error(4).contains("'x'"), "{}", error(4));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_filter_on_the_inputs_columns_comes_first_unless_a_step_has_changed_them() {
    // Row 1 is missing, so it fails if anything tries to decode it.
    let corpus = Corpus::new("h", &[100, 0, 100, 100]);
    let ids = async |name: &str, steps: &[StepSpec]| {
        write(&local(), &corpus.job(steps.to_vec(), Output::new(corpus.path(name)))).await.unwrap();
        shown(&table(&corpus.path(name))["id"])
    };
    let describe = Describe {}.spec();
    let first = filter("speaker = 's0' AND heard.samples > 0");
    assert_eq!(ids("plain", &[describe.clone(), first.clone()]).await, "h0 h2");
    let swap = set(&[("speaker", "CASE speaker WHEN 's0' THEN 's1' ELSE 's0' END")]);
    assert_eq!(ids("swapped", &[describe, swap, first]).await, "h1 h3");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_step_that_does_not_fit_its_columns_is_refused_in_every_sink() {
    let corpus = Corpus::new("u", &[100]);
    let cases = [
        (filter("heard.samples > 1"), "A later step makes it"),
        (
            filter("nope"),
            "there is no column \"nope\" at this step, which has id, path, speaker, text,",
        ),
        (filter("speaker"), "not true or false"),
        (set(&[("text", "1")]), "text: it must be text"),
        (set(&[("Error", "'a'")]), "a column of the table's own"),
        (select(&["raw"]), "A later step makes it"),
    ];
    for (step, cause) in cases {
        let steps = [step, Describe {}.spec()];
        let job = corpus.job(steps.clone(), Output::new(corpus.path("out")));
        let mut errors = vec![write(&local(), &job).await.unwrap_err()];
        for sink in [Sink::Rows, Sink::Table(Box::default())] {
            errors.push(local().run(&corpus.flow(steps.clone(), sink)).await.err().unwrap());
        }
        for message in errors.iter().map(ToString::to_string) {
            assert!(message.starts_with("step 0 (") && message.contains(cause), "{message}");
            assert_eq!(message.contains("later"), cause.contains("later"), "{message}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_use_step_is_found_by_its_name_and_held_to_its_settings() {
    let corpus = Corpus::new("k", &[250]);
    let flow = |name: &str, settings| {
        corpus.flow([StepSpec::Use { name: name.into(), settings }], Sink::Rows)
    };
    assert_eq!(rows(&local(), &flow("cut", json!({"seconds": 0.1}))).await.num_rows(), 2);
    let cases = [
        (
            flow("vda", json!({})),
            "no step is registered as \"vda\"; the steps are cut, describe, vad.",
        ),
        (flow("AudioInfoExec", json!(null)), "no step is registered"),
        (flow("cut", json!({"seconds": 1, "max_gap": 1})), "\"max-gap\" is no setting of cut"),
        (flow("cut", json!({"seconds": "long"})), "the settings of step cut"),
    ];
    for (flow, cause) in cases {
        let message = local().load(&flow).await.unwrap_err().to_string();
        assert!(message.starts_with("step 0: ") && message.contains(cause), "{message}");
    }
}
