//! What a consumer gets of a row's chunks.

use std::ops::Range;

use pipeline_datasets::storage::Storage;
use serde_json::{Value, json};
use tokio::sync::mpsc::{UnboundedReceiver, unbounded_channel};

use super::*;
use crate::backlog::Backlog;
use crate::models::encoders::Encoders;
use crate::models::spool::Spools;
use crate::models::testing::Random;

fn sink_to(route: Route) -> (Sink, UnboundedReceiver<Delivery>) {
    let (consumer, deliveries) = unbounded_channel();
    (Sink::new(0, route, consumer), deliveries)
}

fn audio(samples: Range<usize>) -> Chunk {
    Chunk { audio: samples.map(|index| index as f32).collect(), ..Chunk::default() }
}

fn values(values: Value) -> Chunk {
    Chunk { values: serde_json::from_value(values).unwrap(), ..Chunk::default() }
}

fn last(chunk: Chunk) -> Chunk {
    Chunk { is_last: true, ..chunk }
}

/// Takes the sink, so that a row which has not ended fails the test and doesn't hang it.
fn output_of(sink: Sink, mut deliveries: UnboundedReceiver<Delivery>) -> RowOutput {
    drop(sink);
    loop {
        if let Delivery::End(_, output) = deliveries.blocking_recv().expect("the row has ended") {
            return output.unwrap();
        }
    }
}

/// Only the last of the `chunks` may end the row.
fn added_up(route: Route, chunks: impl IntoIterator<Item = Chunk>) -> RowOutput {
    let (mut sink, deliveries) = sink_to(route);
    let ends = Vec::from_iter(chunks.into_iter().map(|chunk| sink.add(chunk, None)));
    assert_eq!(ends.iter().position(|&has_ended| has_ended), Some(ends.len() - 1));
    output_of(sink, deliveries)
}

/// A job that writes to a bucket keeps its scratch files in the system's temporary folder.
fn spool_and_route() -> (Arc<Spool>, Route) {
    let lease = json!({"root": "s3://bucket/job", "has_tars": false, "token": "0"});
    let order = serde_json::from_value(json!({"lease": lease, "shard": 0})).unwrap();
    let spool = Spools::default().open(&order);
    let route = Route::Spool(Arc::clone(&spool), spool.scratch(&Storage::default()));
    (spool, route)
}

#[test]
fn text_lists_and_audio_are_concatenated_and_other_values_are_replaced() {
    let warned = |chunk| Chunk { warning: Some("it is quiet".into()), ..chunk };
    let chunks = [
        values(json!({"text": "one", "marks": [1], "score": 0.5, "label": 7})),
        warned(audio(0..3)),
        warned(values(json!({"text": " two", "marks": [2, 3], "score": 0.25, "label": null}))),
        last(audio(3..5)),
    ];
    let output = added_up(Route::Memory, chunks);
    let expected = json!({"text": "one two", "marks": [1, 2, 3], "score": 0.25, "label": 7});
    assert_eq!(Value::Object(output.values), expected);
    assert_eq!(output.audio, audio(0..5).audio);
    assert_eq!(output.warnings, ["it is quiet"]);
}

#[test]
fn an_error_ends_a_row_before_its_last_chunk() {
    let failure = Chunk { error: Some("too loud".into()), ..Chunk::default() };
    assert_eq!(added_up(Route::Memory, [audio(0..3), failure]).error.unwrap(), "too loud");
}

#[test]
fn a_row_that_is_tried_again_keeps_nothing_of_its_first_try() {
    let (mut sink, deliveries) = sink_to(Route::Memory);
    sink.add(Chunk { audio: vec![9.0], ..values(json!({"text": "first"})) }, None);
    sink.restart();
    sink.add(last(Chunk { audio: vec![1.0], ..values(json!({"text": "second"})) }), None);
    let output = output_of(sink, deliveries);
    assert_eq!(output.values["text"], "second");
    assert_eq!(output.audio, [1.0]);
    assert_eq!(output.samples, 1);
}

#[test]
fn only_a_long_clip_goes_to_the_spool_and_it_comes_back_whole() {
    let (spool, route) = spool_and_route();
    let short = added_up(route.clone(), [last(audio(0..1000))]);
    assert_eq!(short.spooled, None);
    assert_eq!(short.audio.len(), 1000);

    let end = HELD_SAMPLES + 100;
    let long = added_up(route, [audio(0..10), audio(10..end - 5), last(audio(end - 5..end))]);
    assert!(long.audio.is_empty());
    let Some(Spooled::Samples(clip)) = spool.take(long.spooled.unwrap()) else { panic!() };
    assert!(clip.blocks().flat_map(Result::unwrap).eq(audio(0..end).audio));
}

#[test]
fn a_long_clip_with_a_nan_fails_its_row() {
    let chunk = Chunk { audio: vec![f32::NAN; HELD_SAMPLES + 1], ..Chunk::default() };
    let output = added_up(spool_and_route().1, [chunk]);
    assert!(output.error.unwrap().contains("NaN"));
    assert_eq!(output.spooled, None);
}

#[test]
fn frames_become_a_file_unless_they_come_twice() {
    let frames = Frames { count: 1, width: 2, height: 2, fps: 16.0, pixels: vec![7; 12] };
    let picture = Chunk { frames: Some(frames), ..Chunk::default() };
    let encoders = Encoders::new(1).unwrap();
    let permit = Arc::new(Backlog::new(1, 1).enter(1));
    let (mut sink, deliveries) = sink_to(Route::Memory);
    sink.add(last(picture.clone()), Some(Encoding { encoders: &encoders, permit: &permit }));
    assert!(output_of(sink, deliveries).file.unwrap().starts_with(b"\x89PNG"));

    assert_eq!(added_up(Route::Memory, [picture.clone(), picture]).error.unwrap(), FRAMES_TWICE);
}

#[test]
fn a_listener_gets_each_sample_once_however_its_row_is_cut_and_tried_again() {
    for seed in 0..100 {
        let mut random = Random(seed);
        let (mut sink, mut deliveries) = sink_to(Route::Live(Semaphore::new(1 << 20).into()));
        for len in [random.below(500), random.below(500), 500] {
            let step = 1 + random.below(60);
            sink.restart();
            for start in (0..len).step_by(step) {
                assert!(!sink.add(audio(start..len.min(start + step)), None));
            }
        }
        let mut heard = Vec::new();
        while let Ok(Delivery::Audio(_, samples, _)) = deliveries.try_recv() {
            heard.extend(samples);
        }
        assert_eq!(heard, audio(0..500).audio, "seed {seed}");
    }
}

#[test]
fn only_what_is_unread_counts_against_a_listener() {
    let (mut sink, mut deliveries) = sink_to(Route::Live(Semaphore::new(8000).into()));
    for _ in 0..10 {
        assert!(!sink.add(audio(0..1000), None));
        assert!(deliveries.try_recv().is_ok());
    }
    assert_eq!([(); 3].map(|()| sink.add(audio(0..1000), None)), [false, false, true]);
    assert_eq!(output_of(sink, deliveries).error.unwrap(), FELL_BEHIND);
}
