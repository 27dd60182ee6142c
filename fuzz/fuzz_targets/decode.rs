//! Any bytes give finite samples or an error, and as many as `Info` counts.

#![no_main]

use libfuzzer_sys::fuzz_target;
use pipeline_audio::{Decoder, Features, Info, Request, Source, Span};
use pipeline_fuzz::{File, crash_on_own_panics};

/// A few bytes can hold minutes of silence, which would only slow the search.
const MOST_SECONDS: f64 = 2.0;

fuzz_target!(init: crash_on_own_panics(), |bytes: &[u8]| {
    let mut features = Features::waveform();
    features.sample_rate = None;
    let (mut decoder, mut request) = (Decoder::new(), Request::new(&features));
    let file = File(bytes);
    for (source, offset) in [(Source::of_bytes(bytes), 0.0), (Source::ranged(&file), 0.2)] {
        request.span = Span { offset, duration: Some(MOST_SECONDS) };
        let Ok(mut clip) = decoder.load_from(source, &request) else { continue };
        assert!(clip.to_vec().iter().all(|sample| sample.is_finite()));
        if let (Ok(info), None, 0.0) = (Info::count(source), clip.warning(), offset) {
            let counted = info.within(request.span).map(|info| info.num_samples);
            assert_eq!(counted, Ok(clip.num_samples() as u64));
        }
    }
});
