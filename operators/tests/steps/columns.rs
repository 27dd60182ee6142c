//! A step's typed columns, its errors, and its settings.

use std::sync::atomic::{AtomicUsize, Ordering};
use std::time::Duration;

use pipeline_operators::arrow::array::LargeListArray;
use pipeline_operators::arrow::datatypes::{Float32Type, Int32Type};
use pipeline_operators::{ModelSpec, OutputValue, Outputs};

use super::*;

#[tokio::test(flavor = "multi_thread")]
async fn columns_are_the_same_here_from_workers_and_in_a_table_beside_features() {
    let corpus = Corpus::new("t", &[100, 0, 200]);
    let flow = corpus.flow([Describe {}.spec()], Sink::Rows);
    let here = rows(&local(), &flow).await;
    assert_eq!(heard(&here, "output.heard", "samples"), "1600 - 3200");
    assert_eq!(heard(&here, "output.heard", "text"), "said 0 - said 2");
    assert_eq!(here["output.raw"].as_binary::<i32>().value(2), b"t2\0\xff");
    assert_eq!(shown(&here["output.letters"].as_list::<i32>().value(0).as_struct()["type"]), "t 0");
    let ends = here["output.ends"].as_fixed_size_list().value(2);
    assert_eq!(ends.as_primitive::<Float32Type>().values(), &[0.0, 199.0 / 32768.0]);
    assert!(here.column_by_name("features").is_none());

    let output = Output { features: Some(Features::waveform()), ..Output::new(corpus.path("out")) };
    write(&local(), &corpus.job([Describe {}.spec()], output)).await.unwrap();
    let written = table(&corpus.path("out"));
    // A job's folder is read by its own reader, which finds the features behind the structs.
    let mut again = corpus.flow([Describe {}.spec()], Sink::Rows);
    again.source.input = Input::Path(corpus.path("out"));
    let again = rows(&local(), &again).await;
    let remote = rows(&on_workers().await, &flow).await;
    for name in ["heard", "ends", "letters", "raw"] {
        let output = format!("output.{name}");
        let expected = &here[&output];
        assert_eq!(&remote[&output], expected);
        assert_eq!(&written[name], expected);
        assert_eq!(&again[&output], expected);
        // An input's own bytes travel with wide offsets, since a piece may hold over 2 GiB of them.
        let own = &again["written"].as_struct()[name];
        assert_eq!(&cast(own, expected.data_type()).unwrap(), expected);
    }
}

const ECHO: &str = r#"
class Echo:
    takes = "text"
    outputs = {"echo": str}

    def __call__(self, rows):
        return [{"echo": "{source_id}:{offset}:{heard[first]}".format(**row)} for row in rows]
"#;

#[tokio::test(flavor = "multi_thread")]
async fn a_model_on_another_worker_sees_the_parts_and_their_columns() {
    let corpus = Corpus::new("m", &[200, 50, 0, 100]);
    fs::write(corpus.path("echo.py"), ECHO).unwrap();
    let echo = ModelSpec::new(&format!("python:{}:Echo", corpus.path("echo.py").display()));
    let chain = [Cut { seconds: 0.1 }.spec(), Describe {}.spec(), StepSpec::from(&echo)];
    let job = |name| corpus.job(chain.clone(), Output::new(corpus.path(name)));
    write(&local(), &job("here")).await.unwrap();
    let here = table(&corpus.path("here"));
    assert_eq!(shown(&here["echo"]), "m0:0.0:0 m0:0.1:100 - m3:0.0:0");

    let mode = "lazy_split".parse().unwrap();
    let mut options = EngineOptions::default();
    options.steps = steps();
    let split =
        Engine::with_options(Placement { mode, ..Placement::new(two_workers().await) }, options)
            .unwrap();
    write(&split, &job("split")).await.unwrap();
    assert_eq!(table(&corpus.path("split")), here);

    let mut reordered = job("here");
    reordered.steps.swap(1, 2);
    let refusal = write(&local(), &reordered).await.unwrap_err().to_string();
    assert!(refusal.contains("holds another job"), "{refusal}");
}

/// Works until it is cancelled, and counts the rows that it is working on.
#[derive(Debug, Serialize, Deserialize)]
struct Linger {}

static LINGERING: AtomicUsize = AtomicUsize::new(0);

impl RowStep for Linger {
    const NAME: &'static str = "linger";
    type Output = ();

    fn hears(&self) -> Option<Features> {
        None
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<(), RowError> {
        LINGERING.fetch_add(1, Ordering::SeqCst);
        while !row.is_cancelled() {
            std::thread::sleep(Duration::from_millis(1));
        }
        LINGERING.fetch_sub(1, Ordering::SeqCst);
        Ok(())
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn rows_are_done_side_by_side_and_dropping_the_run_cancels_them() {
    let corpus = Corpus::new("l", &[10; 12]);
    let engine = engine_with(Steps::default().with_row_step::<Linger>(), Workers::Threads(Some(3)));
    let reaches = async |count| {
        let waiting = async {
            while LINGERING.load(Ordering::SeqCst) != count {
                tokio::time::sleep(Duration::from_millis(1)).await;
            }
        };
        tokio::time::timeout(Duration::from_secs(30), waiting).await.is_ok()
    };
    let run = engine.run(&corpus.flow([Linger {}.spec()], Sink::Rows)).await.unwrap();
    assert!(reaches(3).await);
    drop(run);
    assert!(reaches(0).await);
}

/// It hears nothing, and keeps the rows that an earlier step found long.
#[derive(Debug, Serialize, Deserialize)]
struct KeepLong {}

impl RowStep for KeepLong {
    const NAME: &'static str = "keep_long";
    type Output = Option<()>;

    fn hears(&self) -> Option<Features> {
        None
    }

    fn apply(&self, row: &InputRow<'_>) -> Result<Option<()>, RowError> {
        let heard = row.column("heard").ok_or("nothing was heard")?;
        Ok((shown(&heard.as_struct()["samples"]).parse::<u32>()? > 2000).then_some(()))
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn later_steps_and_the_filter_see_the_columns_and_each_error_is_named_once() {
    let corpus = Corpus::new("e", &[100, 0, 200, 300, 400]);
    BROKEN.lock().push("e2".into());
    let engine = engine_with(steps().with_row_step::<KeepLong>(), Workers::default());
    let chain = [Describe {}.spec(), KeepLong {}.spec()];
    assert_eq!(rows(&engine, &corpus.flow(chain.clone(), Sink::Rows)).await.num_rows(), 4);
    let output = Output {
        filter: Some("heard.samples < 6000".into()),
        features: Some(Features::kaldi()),
        ..Output::new(corpus.path("out"))
    };
    let summary = write(&engine, &corpus.job(chain, output)).await.unwrap();
    assert_eq!(shown(&table(&corpus.path("out"))["id"]), "e1 e2 e3");
    assert_eq!([summary.input_rows, summary.rows, summary.errors, summary.filtered], [5, 3, 2, 2]);
    let named = |line: u32, file: &str| format!("line {line}: {}: ", corpus.path(file).display());
    assert!(summary.failures[0].starts_with(&(named(3, "1.wav") + "No such file")));
    assert_eq!(summary.failures[1], named(4, "2.wav") + "describe: it panicked: e2 is broken");
}

#[tokio::test(flavor = "multi_thread")]
async fn a_resumed_job_must_have_the_same_steps() {
    let corpus = Corpus::new("r", &[300]);
    let job = |steps: &[StepSpec]| corpus.job(steps.to_vec(), Output::new(corpus.path("out")));
    let cut = |seconds| Cut { seconds }.spec();
    let refusal =
        async |steps: &[StepSpec]| write(&local(), &job(steps)).await.unwrap_err().to_string();
    assert!(refusal(&[cut(0.0)]).await.contains("step cut: seconds must be over 0"));
    write(&local(), &job(&[cut(0.1)])).await.unwrap();
    assert!(write(&local(), &job(&[cut(0.1)])).await.unwrap().run.is_none());
    let changed = refusal(&[cut(0.2)]).await;
    assert!(
        changed.contains("the steps were cut(seconds=0.1), and are now cut(seconds=0.2)"),
        "{changed}"
    );
    assert!(refusal(&[]).await.contains("and are now none"));
    assert!(
        refusal(&[Describe {}.spec(), cut(0.1)]).await.contains("are now describe() then cut(")
    );
}

/// It never runs, since its outputs are refused.
#[derive(Serialize, Deserialize)]
#[serde(bound = "")]
struct Gives<T>(std::marker::PhantomData<fn() -> T>);

impl<T> std::fmt::Debug for Gives<T> {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Gives")
    }
}

impl<T: Outputs> RowStep for Gives<T> {
    const NAME: &'static str = "gives";
    type Output = T;

    fn hears(&self) -> Option<Features> {
        None
    }

    fn apply(&self, _: &InputRow<'_>) -> Result<T, RowError> {
        Err("it ran".into())
    }
}

async fn refusal_of<T: Outputs>() -> String {
    let corpus = Corpus::new("n", &[100]);
    let engine = engine_with(Steps::default().with_row_step::<Gives<T>>(), Workers::default());
    let step = Gives::<T>(std::marker::PhantomData).spec();
    write(&engine, &corpus.job([step], Output::new(corpus.path("out"))))
        .await
        .unwrap_err()
        .to_string()
}

#[tokio::test]
async fn reserved_names_and_types_that_would_be_garbled_are_refused() {
    enum Large {}

    impl OutputValue for Large {
        fn column(values: Vec<Option<Self>>) -> ArrayRef {
            let lists = values.iter().map(|_| None::<[Option<i32>; 0]>);
            std::sync::Arc::new(LargeListArray::from_iter_primitive::<Int32Type, _, _>(lists))
        }
    }

    outputs! {
        struct Id { id: String }
        struct Offset { offset: f64 }
        struct NumberAsText { text: u32 }
        struct Nested { lists: Vec<Large> }
    }

    assert!(refusal_of::<Id>().await.ends_with("step gives: an output can't be named \"id\""));
    assert!(refusal_of::<Offset>().await.ends_with("can't be named \"offset\""));
    assert!(refusal_of::<NumberAsText>().await.ends_with("can't be named \"text\""));
    assert!(refusal_of::<Nested>().await.contains("the output lists is List(LargeList"));
}
