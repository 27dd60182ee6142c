//! What the targets share.

use std::io;

use pipeline_audio::Ranged;

/// Makes a panic in this project's code a crash. One inside a dependency's codec is caught by the
/// decoder and becomes the row's error, as it does outside the fuzzer.
pub fn crash_on_own_panics() {
    let crash = std::panic::take_hook();
    std::panic::set_hook(Box::new(move |panic| {
        let is_codec = |file: &str| file.contains("/symphonia-");
        if !panic.location().is_some_and(|place| is_codec(place.file())) {
            crash(panic);
        }
    }));
}

/// Bytes read by range. It panics if anything past their end is asked for.
pub struct File<'a>(pub &'a [u8]);

impl Ranged for File<'_> {
    fn size(&self) -> u64 {
        self.0.len() as u64
    }

    fn read_at(&self, buffer: &mut [u8], offset: u64) -> io::Result<()> {
        buffer.copy_from_slice(&self.0[offset as usize..][..buffer.len()]);
        Ok(())
    }
}
