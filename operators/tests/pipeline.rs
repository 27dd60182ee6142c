//! The public builder, locally and on in-process workers over real gRPC.

mod sql;
mod steps;

use std::fs;
use std::path::{Path, PathBuf};
use std::time::Duration;

use futures::{StreamExt, TryStreamExt};
use pipeline_audio::{Decoder, Request};
use pipeline_datasets::{epoch_order, write_tone_clips};
use pipeline_operators::{
    Batch, Cluster, Error, Features, Manifest, Pipeline, PipelineBuilder, Worker, WorkerOptions,
};
use tempfile::TempDir;

fn fixtures(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/inputs").join(name)
}

fn builder(input: impl AsRef<Path>) -> PipelineBuilder {
    Pipeline::builder(Manifest::open(input).unwrap())
}

fn tones(clips: u64) -> TempDir {
    let folder = TempDir::new().unwrap();
    write_tone_clips(folder.path(), 0..clips, 1).unwrap();
    folder
}

async fn worker(options: WorkerOptions) -> String {
    let worker = Worker::bind(([127, 0, 0, 1], 0).into(), options).await.unwrap();
    let url = worker.url();
    tokio::spawn(worker.serve());
    url
}

async fn cluster(workers: usize) -> Cluster {
    let urls =
        futures::future::join_all((0..workers).map(|_| worker(WorkerOptions::default()))).await;
    Cluster::connect(&urls, None).await.unwrap()
}

async fn batches(builder: PipelineBuilder, epochs: std::ops::Range<u64>) -> Vec<Batch> {
    builder.build().await.unwrap().epochs(epochs).await.unwrap().try_collect().await.unwrap()
}

fn errors(batches: &[Batch]) -> Vec<Option<String>> {
    batches.iter().flat_map(Batch::rows).map(|row| row.error().map(String::from)).collect()
}

#[tokio::test(flavor = "multi_thread")]
async fn every_row_is_what_the_decoder_gives_for_its_file() {
    let folder = fixtures("audio");
    for features in [Features::lhotse(), Features::waveform(), Features::ludwig()] {
        let pipeline = builder(&folder)
            .features(features.clone())
            .batch_size(7)
            .shuffle(1)
            .build()
            .await
            .unwrap();
        // Each batch is dropped before the next, so later ones are written over its values.
        let (mut stream, mut failed) = (pipeline.epochs(0..3).await.unwrap(), 0);
        while let Some(batch) = stream.try_next().await.unwrap() {
            let [_, frames, dim] = batch.shape();
            assert_eq!(frames as u64, *batch.lengths().iter().max().unwrap());
            for (index, row) in batch.rows().enumerate() {
                let bytes = fs::read(folder.join(row.id())).unwrap();
                let mut expected = match Decoder::new().load(&bytes, &Request::new(&features)) {
                    Ok(mut clip) => clip.to_vec(),
                    Err(error) => {
                        assert!(row.error().unwrap().ends_with(&format!("{}: {error}", row.id())));
                        failed += 1;
                        Vec::new()
                    }
                };
                assert!(row.features() == expected, "{}", row.id());
                assert_eq!(row.error().is_some(), expected.is_empty());
                expected.resize(frames * dim, 0.0);
                assert!(
                    batch.padded()[index * frames * dim..][..frames * dim] == expected,
                    "{}",
                    row.id()
                );
            }
        }
        assert!((30..90).contains(&failed));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn long_wav_files_are_the_same_from_the_page_cache_and_from_storage() {
    let folder = TempDir::new_in(env!("CARGO_TARGET_TMPDIR")).unwrap();
    // A piped file's header fits any length.
    let piped = fs::read(fixtures("audio/wav_pipe_sox.wav")).unwrap();
    let files: Vec<Vec<u8>> =
        (5..25).map(|repeats| [&piped[..44], &piped[44..].repeat(repeats)].concat()).collect();
    for (index, bytes) in files.iter().enumerate() {
        fs::write(folder.path().join(format!("{index:02}.wav")), bytes).unwrap();
    }
    let (features, pipeline) = (Features::kaldi(), builder(&folder).build().await.unwrap());
    for evict in [false, cfg!(target_os = "linux")] {
        if evict {
            pipeline.evict_files().await.unwrap();
        }
        let batch = pipeline.epochs(0..1).await.unwrap().try_next().await.unwrap().unwrap();
        let decode = |bytes: &Vec<u8>| {
            Decoder::new().load(bytes, &Request::new(&features)).unwrap().to_vec()
        };
        assert!(batch.rows().map(|row| row.features()).eq(files.iter().map(decode)));
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn every_placement_gives_the_same_batches() {
    let clusters = [cluster(1).await, cluster(3).await];
    let mut cropped = Features::ludwig();
    cropped.max_length = Some(25);
    let inputs = [
        ("audio", Features::kaldi(), 32),
        ("audio", Features::waveform(), 50),
        ("audio", cropped, 5),
        ("audio/plain_16k.wav", Features::waveform(), 2),
        ("manifests/some_bad_rows.csv", Features::lhotse(), 1),
        ("manifests/nemo_segments.json", Features::lhotse(), 4),
    ];
    for (input, features, batch_size) in inputs {
        let plain = builder(fixtures(input)).features(features).batch_size(batch_size);
        for lazy in [plain.clone(), plain.shuffle(9)] {
            let expected = batches(lazy.clone().threads(1), 2..4).await;
            let mut others =
                vec![lazy.clone().threads(5), lazy.clone().prefetch_bytes(1), lazy.clone().eager()];
            for cluster in &clusters {
                others.extend(
                    [lazy.clone(), lazy.clone().eager()]
                        .map(|other| other.cluster(cluster.clone())),
                );
            }
            for (index, other) in others.into_iter().enumerate() {
                let actual = batches(other, 2..4).await;
                let is_same = actual
                    .iter()
                    .map(Batch::record_batch)
                    .eq(expected.iter().map(Batch::record_batch));
                assert!(is_same, "{input}, placement {index}");
            }
        }
    }
}

#[tokio::test]
async fn epochs_follow_the_seeded_order_and_never_share_a_batch() {
    let folder = tones(10);
    let all = batches(builder(&folder).batch_size(4).shuffle(5), 3..5).await;
    assert_eq!(all.iter().map(|batch| batch.shape()[0]).collect::<Vec<_>>(), [4, 4, 2, 4, 4, 2]);
    let expected = (3..5)
        .flat_map(|epoch| epoch_order(10, Some(5), epoch))
        .map(|row| format!("clip_{row:07}.wav"));
    assert!(all.iter().flat_map(Batch::rows).map(|row| row.id()).eq(expected));
}

#[tokio::test]
async fn ludwig_batches_are_padded_to_the_maximum_length() {
    let mut features = Features::ludwig().with_dim(8).unwrap();
    features.max_length = Some(30);
    let folder = tones(2);
    let [batch] = &batches(builder(&folder).features(features), 0..1).await[..] else {
        panic!("one batch")
    };
    assert_eq!((batch.shape(), batch.lengths()), ([2, 30, 8], &[24, 24][..]));
    assert_eq!(batch.rows().map(|row| row.seconds()).sum::<f64>(), 1.0);
}

#[tokio::test]
async fn a_bad_row_names_its_line_its_file_and_the_cause() {
    let errors = errors(&batches(builder(fixtures("manifests/some_bad_rows.csv")), 0..1).await);
    assert_eq!(
        errors.iter().map(Option::is_some).collect::<Vec<_>>(),
        [false, true, true, true, true, false]
    );
    let missing = errors[1].as_ref().unwrap();
    assert!(
        missing.starts_with("line 3: /") && missing.contains("not_there.wav: No such file"),
        "{missing}"
    );
}

#[tokio::test]
async fn spans_come_from_the_manifest() {
    let mut features = Features::waveform();
    features.sample_rate = None;
    let all =
        batches(builder(fixtures("manifests/nemo_segments.json")).features(features), 0..1).await;
    assert_eq!(all[0].lengths(), [4800, 4000, 4801, 8820, 4001, 0]);
    assert_eq!(all[0].rows().nth(3).unwrap().text(), Some("inside an mp3"));
}

#[tokio::test]
async fn a_named_pipe_is_a_row_error_not_a_hang() {
    let folder = tones(1);
    assert!(
        std::process::Command::new("mkfifo")
            .arg(folder.path().join("pipe.wav"))
            .status()
            .unwrap()
            .success()
    );
    let errors = errors(&batches(builder(&folder), 0..1).await);
    assert!(errors[0].is_none() && errors[1].as_ref().unwrap().ends_with("not a regular file"));
}

#[tokio::test(flavor = "multi_thread")]
async fn lazy_reads_the_files_in_every_epoch_and_eager_never_again() {
    for cluster in [None, Some(cluster(2).await)] {
        let folder = tones(6);
        let placed = cluster.into_iter().fold(builder(&folder), PipelineBuilder::cluster);
        let pipelines =
            [placed.clone().build().await.unwrap(), placed.eager().build().await.unwrap()];
        let failures = async || {
            let mut counts = Vec::new();
            for pipeline in &pipelines {
                let all: Vec<_> = pipeline.epochs(0..1).await.unwrap().try_collect().await.unwrap();
                counts.push(errors(&all).iter().flatten().count());
            }
            counts
        };
        assert_eq!(failures().await, [0, 0]);
        drop(folder);
        assert_eq!(failures().await, [6, 0]);
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_stream_outlives_its_pipeline() {
    let folder = tones(300);
    let eager = builder(&folder).batch_size(1).eager().cluster(cluster(2).await);
    let stream = eager.build().await.unwrap().epochs(0..2).await.unwrap();
    assert_eq!(stream.try_collect::<Vec<_>>().await.unwrap().len(), 600);
}

#[tokio::test(flavor = "multi_thread")]
async fn an_endless_stream_reads_only_a_little_ahead() {
    let folder = tones(400);
    let pipeline =
        builder(&folder).threads(16).batch_size(4).prefetch_bytes(400_000).build().await.unwrap();
    let mut stream = pipeline.epochs(0..u64::MAX).await.unwrap();
    stream.try_next().await.unwrap().unwrap();
    tokio::time::sleep(Duration::from_millis(200)).await;
    drop(folder);
    let rest: Vec<Batch> = stream.take(20).try_collect().await.unwrap();
    // A batch holds 61 kB of features, so at most six more fit in the budget.
    let read_ahead = errors(&rest).iter().filter(|error| error.is_none()).count();
    assert!(read_ahead <= 24, "{read_ahead} rows");
}

#[tokio::test(flavor = "multi_thread")]
async fn the_report_counts_each_stage() {
    let folder = tones(9);
    let pipeline = builder(&folder).cluster(cluster(2).await).build().await.unwrap();
    let report = pipeline.epochs(0..2).await.unwrap().report().await.unwrap();
    let stages: Vec<_> =
        report.stages.iter().map(|stage| (stage.node.as_str(), stage.rows)).collect();
    assert_eq!(stages, [("ScanExec", 18), ("DecodeExec", 18), ("GatherExec", 18)]);
    // Each worker's share is printed with its own metrics.
    for part in ["NetworkCoalesceExec", "files_read=8,", "files_read=10,"] {
        assert!(report.plan.contains(part), "{}", report.plan);
    }
    assert!(
        report.times.features > Duration::ZERO && report.times.resample < Duration::from_micros(1)
    );
}

#[tokio::test(flavor = "multi_thread")]
async fn a_cache_over_its_limit_is_refused_early() {
    let folder = tones(1000);
    let eager = builder(&folder).eager();
    let size = eager.clone().build().await.unwrap().cache_bytes().unwrap();
    assert!((15_360_000..16_000_000).contains(&size), "{size}");
    let Err(Error::OutOfMemory(message)) = eager.clone().cache_limit(size * 4 / 10).build().await
    else {
        panic!("it fits")
    };
    assert!(message.contains("judging by 256 of 1000 rows"), "{message}");
    let remote = eager.cluster(cluster(2).await);
    assert!(matches!(
        remote.clone().cache_limit(size * 9 / 10).build().await,
        Err(Error::OutOfMemory(_))
    ));
    assert!(remote.cache_limit(size * 11 / 10).build().await.is_ok());
}

#[tokio::test]
async fn bad_settings_are_refused() {
    let valid = builder(fixtures("audio"));
    let no_bands = Features::kaldi().with_dim(0).unwrap();
    for bad in [valid.clone().batch_size(0), valid.clone().threads(0), valid.features(no_bands)] {
        assert!(matches!(bad.build().await, Err(Error::Settings(_))));
    }
    for url in ["", "127.0.0.1", "ftp://127.0.0.1:1", "http://127.0.0.1:1/path"] {
        assert!(matches!(Cluster::connect(&[url], None).await, Err(Error::Settings(_))), "{url}");
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn a_worker_wants_its_token_and_stays_in_its_folders() {
    let (inside, outside) = (tones(1), tones(1));
    let secret = outside.path().join("clip_0000000.wav");
    std::os::unix::fs::symlink(&secret, inside.path().join("link.wav")).unwrap();
    let climb =
        Path::new("..").join(secret.strip_prefix(outside.path().parent().unwrap()).unwrap());
    let manifest = inside.path().join("list.csv");
    fs::write(
        &manifest,
        format!("path\nclip_0000000.wav\nlink.wav\n{}\n{}\n", secret.display(), climb.display()),
    )
    .unwrap();

    let mut options = WorkerOptions::default();
    (options.token, options.allowed_paths) = (Some("sesame".into()), vec![inside.path().into()]);
    let urls = [worker(options).await];
    for token in [None, Some("sesam"), Some("sesamE")] {
        let message = Cluster::connect(&urls, token).await.unwrap_err().to_string();
        assert!(
            message.contains(&urls[0]) && message.contains("PIPELINE_TOKEN is missing or wrong"),
            "{message}"
        );
    }
    let cluster = Cluster::connect(&urls, Some("sesame")).await.unwrap();
    assert_eq!(errors(&batches(builder(&manifest), 0..1).await), [None, None, None, None]);
    let errors = errors(&batches(builder(&manifest).cluster(cluster), 0..1).await);
    assert!(
        errors[0].is_none()
            && errors[1..].iter().all(|error| error.as_ref().unwrap().contains("--allow-path"))
    );
}
