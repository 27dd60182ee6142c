//! Headers give the same answer in memory and by range.

#![no_main]

use libfuzzer_sys::fuzz_target;
use pipeline_audio::{Info, Source};
use pipeline_fuzz::{File, crash_on_own_panics};

fuzz_target!(init: crash_on_own_panics(), |bytes: &[u8]| {
    let file = File(bytes);
    for read in [Info::probe, Info::count] {
        assert_eq!(read(Source::of_bytes(bytes)).ok(), read(Source::ranged(&file)).ok());
    }
    _ = Info::from_head(&bytes[..bytes.len().min(64)], bytes.len());
});
