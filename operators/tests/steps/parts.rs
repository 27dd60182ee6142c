//! Rows that a step splits: who the parts are, and that each is written exactly once.

use pipeline_operators::arrow::array::Array;
use pipeline_operators::{ErrorLimit, Format};

use super::*;

fn chain() -> [StepSpec; 2] {
    [Cut { seconds: 0.1 }.spec(), Describe {}.spec()]
}

/// One of each way in which a shard holds its rows' audio.
fn outputs(folder: &Path) -> [Output; 5] {
    let features = Some(Features::kaldi());
    [
        Output::new(folder.join("table")),
        Output { features, ..Output::new(folder.join("features")) },
        Output { embed_media: true, ..Output::new(folder.join("embedded")) },
        Output { format: Format::WebDataset, ..Output::new(folder.join("tars")) },
        Output { format: Format::Nemo, ..Output::new(folder.join("nemo")) },
    ]
}

async fn retry(engine: &Engine, flow: &Flow) -> Summary {
    let mut options = WriteOptions::default();
    options.retry_errors = true;
    options.verify = true;
    engine.write(flow, options, drop).await.unwrap()
}

fn counts(summary: &Summary) -> [u64; 4] {
    [summary.input_rows, summary.rows, summary.errors, summary.filtered]
}

fn assert_same_output(actual: &Path, expected: &Path) {
    assert_eq!(table(actual), table(expected), "{actual:?}");
    let (actual, expected) = (files(actual), files(expected));
    assert_eq!(Vec::from_iter(actual.keys()), Vec::from_iter(expected.keys()));
    for (name, path) in actual.iter().filter(|(name, _)| !name.ends_with(".parquet")) {
        assert!(fs::read(path).unwrap() == fs::read(&expected[name]).unwrap(), "{path:?}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_part_is_a_place_in_its_file_whatever_its_parent_was() {
    let corpus = Corpus::new("p", &[1000]);
    fs::write(corpus.path("list.csv"), "id,path,text,offset,duration\np,0.wav,hello,0.3,0.5\n")
        .unwrap();
    let mut segmented = corpus.job(chain(), Output::new(corpus.path("segments")));
    segmented.source.columns.options.set("--segment", "0.25").unwrap();
    write(&local(), &segmented).await.unwrap();
    let parts = table(&corpus.path("segments"));
    assert_eq!(shown(&parts["id"]), "p@0.300#0 p@0.300#1 p@0.550#0 p@0.550#1");
    assert_eq!(shown(&parts["offset"]), "0.3 0.4 0.55 0.65");
    assert_eq!(heard(&parts, "heard", "first"), "300 400 550 650");
    assert_eq!(shown(&parts["source_id"]), "p p p p");

    let twice = [Cut { seconds: 0.25 }.spec(), Cut { seconds: 0.1 }.spec(), Describe {}.spec()];
    let audio =
        Output { audio_format: Some(AudioFormat::Flac24), ..Output::new(corpus.path("twice")) };
    write(&local(), &corpus.job(twice.clone(), audio)).await.unwrap();
    let written = table(&corpus.path("twice"));
    let returned = rows(&local(), &corpus.flow(twice, Sink::Rows)).await;
    for parts in [&written, &returned] {
        assert_eq!(shown(&parts["id"]), "p#0#0 p#0#1 p#1#0 p#1#1");
        assert_eq!(shown(&parts["offset"]), "0.3 0.4 0.55 0.65");
        assert_eq!(shown(&parts["duration"]), "0.1 0.1 0.1 0.1");
        assert_eq!(shown(&parts["num_samples"]), "1600 1600 1600 1600");
        assert_eq!(shown(&parts["source_id"]), "p p p p");
        assert_eq!(parts["text"].null_count(), 4);
    }
    assert_eq!(shown(&written["path"]), "0.wav 0.wav 0.wav 0.wav");
    assert_eq!(shown(&written["source_text"]), "hello hello hello hello");

    // The files that were written are those stretches, and parts of them are places in those files.
    let mut again = corpus
        .job([Cut { seconds: 0.06 }.spec(), Describe {}.spec()], Output::new(corpus.path("again")));
    again.source.input = Input::Path(corpus.path("twice"));
    write(&local(), &again).await.unwrap();
    let again = table(&corpus.path("again"));
    assert_eq!(heard(&again, "heard", "first"), "300 400 550 650");
    assert_eq!(shown(&again["offset"]), "0.0 0.0 0.0 0.0");
    assert_eq!(shown(&again["input_offset"]), "0.3 0.4 0.55 0.65");
    assert!(again["path"].as_string::<i32>().value(0).ends_with("000000_000000_p_0_0.flac"));
}

#[tokio::test(flavor = "multi_thread")]
async fn the_filter_tests_each_part_and_progress_counts_input_rows() {
    let corpus = Corpus::new("f", &[300, 300, 50, 0, 200]);
    let filter =
        "speaker = 's0' AND id LIKE '%#%' AND \"offset\" > 0 AND duration < 0.15 AND text IS NULL";
    let output = Output { filter: Some(filter.into()), ..Output::new(corpus.path("out")) };
    let progress = Mutex::new(Vec::new());
    let note = |now: pipeline_operators::Progress| progress.lock().push(now.rows);
    let summary =
        local().write(&corpus.job(chain(), output), WriteOptions::default(), note).await.unwrap();
    assert_eq!(shown(&table(&corpus.path("out"))["id"]), "f0#1 f0#2 f4#1");
    assert_eq!(counts(&summary), [5, 3, 0, 5]);
    assert_eq!(summary.run.unwrap().rows, 5);
    assert!((summary.audio_s - 0.3).abs() < 1e-9);
    assert!(progress.lock().iter().all(|&rows| rows <= 5));
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_replaces_all_the_parts_of_a_row_here_and_on_workers() {
    // Row 1 is missing, rows 2 and 6 give no parts, and row 4 is later replaced by a shorter one.
    let corpus = Corpus::new("x", &[300, 0, 50, 200, 400, 200, 50]);
    let engines = [("here", local()), ("workers", on_workers().await)];
    BROKEN.lock().extend(["x0#1", "x0#2", "x4#0", "x5#1"].map(String::from));
    for (name, engine) in &engines {
        for output in outputs(&corpus.path(name)) {
            let summary = write(engine, &corpus.job(chain(), output)).await.unwrap();
            assert_eq!(counts(&summary), [7, 12, 5, 2]);
        }
    }
    BROKEN.lock().retain(|id| !["x0#1", "x0#2", "x4#0"].contains(&id.as_str()));
    write_clock(&corpus.path("1.wav"), 200);
    write_clock(&corpus.path("4.wav"), 250);
    for (index, fresh) in outputs(&corpus.path("fresh")).into_iter().enumerate() {
        let expected = write(&local(), &corpus.job(chain(), fresh.clone())).await.unwrap();
        assert_eq!(counts(&expected), [7, 11, 1, 2]);
        for (name, engine) in &engines {
            let output = outputs(&corpus.path(name))[index].clone();
            let job = corpus.job(chain(), output.clone());
            let summary = retry(engine, &job).await;
            assert_eq!(counts(&summary), counts(&expected));
            assert_eq!(summary.run.unwrap().rows, 4);
            assert_same_output(&output.folder, &fresh.folder);
            assert!(write(engine, &job).await.unwrap().run.is_none());
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_retry_that_was_killed_before_its_commit_is_made_good() {
    for index in [3, 4] {
        let corpus = Corpus::new("k", &[400, 200]);
        BROKEN.lock().push("k0#3".into());
        let output = outputs(&corpus.path("out"))[index].clone();
        let job = corpus.job(chain(), output.clone());
        write(&local(), &job).await.unwrap();
        let (_, shard) =
            files(&output.folder).into_iter().find(|(name, _)| name.ends_with(".parquet")).unwrap();
        let before = fs::read(&shard).unwrap();
        let media = files(&output.folder).into_iter().filter(|(name, _)| name.ends_with(".wav"));
        let media = Vec::from_iter(media.map(|(_, path)| (fs::read(&path).unwrap(), path)));
        let quiet = AudioFormat::Wav.encode(&[0.25; 3200], RATE).unwrap();
        fs::write(corpus.path("0.wav"), quiet.bytes).unwrap();
        retry(&local(), &job).await;
        // The new tar or files are in place, beside the old shard and any files that only it lists.
        fs::write(&shard, before).unwrap();
        for (bytes, path) in media.iter().filter(|(_, path)| !path.exists()) {
            fs::write(path, bytes).unwrap();
        }
        fs::remove_file(output.folder.join("_summary.json")).unwrap();
        assert_eq!(counts(&write(&local(), &job).await.unwrap()), [2, 4, 0, 0]);
        let fresh = outputs(&corpus.path("fresh"))[index].clone();
        write(&local(), &corpus.job(chain(), fresh.clone())).await.unwrap();
        assert_same_output(&output.folder, &fresh.folder);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn good_parts_outlast_a_failed_sibling_a_lost_index_and_a_lost_source() {
    let corpus = Corpus::new("g", &[1000]);
    BROKEN.lock().push("g0#1".into());
    let output = outputs(&corpus.path("out"))[3].clone();
    let job = corpus.job(chain(), output.clone());
    let mut options = WriteOptions::default();
    options.max_errors = Some(ErrorLimit::Percent(20.0));
    local().write(&job, options, drop).await.unwrap();
    let expected = table(&output.folder);
    // A kill between a tar and its index leaves this.
    for name in ["_index/part-000000.parquet", "_summary.json", "__job/failed.json"] {
        fs::remove_file(output.folder.join(name)).unwrap();
    }
    write(&local(), &job).await.unwrap();
    assert_eq!(table(&output.folder), expected);
    fs::remove_file(corpus.path("0.wav")).unwrap();
    assert_eq!(counts(&retry(&local(), &job).await), [1, 10, 1, 0]);
    assert_eq!(table(&output.folder), expected);
}

#[tokio::test(flavor = "multi_thread")]
async fn a_change_to_a_file_that_gave_no_parts_is_noticed() {
    let corpus = Corpus::new("c", &[200, 50]);
    let job = corpus.job(chain(), Output::new(corpus.path("out")));
    write(&local(), &job).await.unwrap();
    write_clock(&corpus.path("1.wav"), 300);
    let refusal = write(&local(), &job).await.unwrap_err().to_string();
    assert!(refusal.contains("1.wav has changed since it was read"), "{refusal}");
}

/// Gives each row the one part that its settings name.
#[derive(Debug, Serialize, Deserialize)]
struct Take(Option<(f64, f64)>);

impl RowStep for Take {
    const NAME: &'static str = "take";
    type Output = Vec<Part>;

    fn hears(&self) -> Option<Features> {
        Some(Features::waveform())
    }

    fn apply(&self, _: &InputRow<'_>) -> Result<Vec<Part>, RowError> {
        Ok(vec![Part { seconds: self.0.map(|(start, end)| start..end), outputs: () }])
    }
}

#[tokio::test]
async fn a_part_stays_inside_its_parent() {
    let corpus = Corpus::new("s", &[500]);
    let engine = engine_with(steps().with_row_step::<Take>(), Workers::default());
    let take = async |span| {
        rows(&engine, &corpus.flow([Take(span).spec(), Describe {}.spec()], Sink::Rows)).await
    };
    assert_eq!(shown(&take(Some((0.4, 9.0))).await["duration"]), "0.1");
    let whole = take(None).await;
    assert_eq!(heard(&whole, "output.heard", "samples"), "8000");
    assert_eq!([shown(&whole["id"]), shown(&whole["text"])], ["s0#0", "said 0"]);
    for span in [(-0.1, 0.2), (0.2, 0.2), (0.3, 0.1), (0.5, 0.6)] {
        let failed = take(Some(span)).await;
        assert_eq!(shown(&failed["id"]), "s0");
        assert!(shown(&failed["error"]).contains("0.wav: take: a part "), "{span:?}");
    }
}
