//! Any bytes, under the name of any kind of manifest, give rows or an error.

#![no_main]

use std::{env, fs, panic, process};

use libfuzzer_sys::fuzz_target;
use pipeline_datasets::Manifest;
use pipeline_datasets::input::catches_panics;

const NAMES: [&str; 5] = ["a", "a.tar", "wav.scp", "segments", "metadata.csv"];

fn crash_on_uncaught_panics() {
    let crash = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        if !catches_panics() {
            crash(info);
        }
    }));
}

fuzz_target!(init: crash_on_uncaught_panics(), |bytes: &[u8]| {
    let folder = env::temp_dir().join(format!("pipeline-fuzz-{}", process::id()));
    fs::create_dir_all(&folder).unwrap();
    // Kaldi's two files are both these bytes.
    for name in NAMES {
        fs::write(folder.join(name), bytes).unwrap();
    }
    for name in NAMES {
        _ = Manifest::open_head(folder.join(name), &Default::default(), 10_000);
    }
    fs::remove_dir_all(&folder).unwrap();
});
