//! Memory for large buffers, straight from the system.
//!
//! It goes back as soon as it is dropped, where an allocator might keep it for each thread, and
//! asking for too much is an error.

use std::io;

use memmap2::MmapMut;

use super::process::available_memory;

/// What the rest of the process may still need once a long row has its memory.
const HEADROOM_BYTES: usize = 64 << 20;
/// Less than this is not worth asking the system about.
const CHECKED_BYTES: usize = 16 << 20;

/// Zeroed bytes, which take up memory only once they are written.
pub struct Mapped(MmapMut);

impl Mapped {
    /// Maps so many bytes.
    pub fn new(bytes: usize) -> io::Result<Self> {
        MmapMut::map_anon(bytes).map(Self)
    }

    /// For memory that is written once, small pages cost about as much in faults as the features do.
    pub fn prefer_huge_pages(&self) {
        #[cfg(target_os = "linux")]
        let _ = self.0.advise(memmap2::Advice::HugePage);
    }

    /// The memory, for reading.
    pub fn bytes(&self) -> &[u8] {
        &self.0
    }

    /// The memory, for writing.
    pub fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }
}

/// Whether `bytes` more fit in the machine, in its container and within this process's limits.
pub fn is_affordable(bytes: usize) -> bool {
    let wanted = bytes.saturating_add(HEADROOM_BYTES);
    bytes < CHECKED_BYTES
        || wanted as u64 <= available_memory() && MmapMut::map_anon(wanted).is_ok()
}
