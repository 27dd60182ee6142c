//! Memory for long rows, straight from the system.
//!
//! It goes back as soon as it is dropped, where an allocator might keep it for each thread, and
//! asking for too much is an error.

use std::io;

use arrow::buffer::{Buffer, ScalarBuffer};
use bytes::Bytes;
use memmap2::MmapMut;

use super::process::available_memory;

/// What the rest of the process may still need once a long row has its memory.
const HEADROOM_BYTES: usize = 64 << 20;
/// Less than this is not worth asking the system about.
const CHECKED_BYTES: usize = 16 << 20;

/// Zeroed bytes, which take up memory only once they are written.
pub(crate) struct Mapped(MmapMut);

impl Mapped {
    pub(crate) fn new(bytes: usize) -> io::Result<Self> {
        let map = MmapMut::map_anon(bytes)?;
        // Small pages cost about as much in faults as the features do. It is only advice.
        #[cfg(target_os = "linux")]
        let _ = map.advise(memmap2::Advice::HugePage);
        Ok(Self(map))
    }

    pub(crate) fn bytes_mut(&mut self) -> &mut [u8] {
        &mut self.0
    }

    pub(crate) fn into_bytes(self) -> Bytes {
        Bytes::from_owner(self.0)
    }

    pub(crate) fn into_floats(self) -> ScalarBuffer<f32> {
        match self.0.len() {
            // An empty `Bytes` may not be aligned for floats.
            0 => Vec::new().into(),
            _ => Buffer::from(self.into_bytes()).into(),
        }
    }
}

/// Whether `bytes` more fit in the machine, in its container and within this process's limits.
pub(crate) fn is_affordable(bytes: usize) -> bool {
    let wanted = bytes.saturating_add(HEADROOM_BYTES);
    bytes < CHECKED_BYTES
        || wanted as u64 <= available_memory() && MmapMut::map_anon(wanted).is_ok()
}
