//! A long file, as many threads read it a block at a time.

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

use parking_lot::Mutex;
use pipeline_audio::Ranged;
use uuid::Uuid;

/// Enough that a request for part of an object is not mostly latency.
const PAGE_BYTES: u64 = 2 << 20;
/// These hold the file's header and its end, which every block looks at.
const SPARE_PAGES: usize = 4;
/// A local file is read in pieces of this size, which stay in cache.
const READ_BYTES: usize = 256 << 10;

/// It is empty until it has been fetched.
type Page = Arc<Mutex<Vec<u8>>>;

pub(super) struct SharedFile<'a> {
    file: &'a dyn Ranged,
    /// Even a file in memory needs one, or each block would build its own seek index.
    identity: u128,
    /// An object's latest pages by number, the newest last. Without them, a block would take
    /// several requests.
    pages: Option<Mutex<VecDeque<(u64, Page)>>>,
}

impl<'a> SharedFile<'a> {
    pub(super) fn new(file: &'a dyn Ranged, is_remote: bool) -> Self {
        let identity = file.identity().unwrap_or_else(|| Uuid::new_v4().as_u128());
        Self { file, identity, pages: is_remote.then(Mutex::default) }
    }
}

fn page(pages: &mut VecDeque<(u64, Page)>, number: u64) -> Page {
    let place = pages.iter().position(|(held, _)| *held == number);
    let (_, page) = place.and_then(|place| pages.remove(place)).unwrap_or_default();
    pages.push_back((number, Arc::clone(&page)));
    if pages.len() > SPARE_PAGES + rayon::current_num_threads() {
        pages.pop_front();
    }
    page
}

impl Ranged for SharedFile<'_> {
    fn size(&self) -> u64 {
        self.file.size()
    }

    fn read_at(&self, mut buffer: &mut [u8], mut offset: u64) -> io::Result<()> {
        let Some(pages) = &self.pages else { return self.file.read_at(buffer, offset) };
        while !buffer.is_empty() {
            let start = offset - offset % PAGE_BYTES;
            let page = page(&mut pages.lock(), offset / PAGE_BYTES);
            let mut page = page.lock();
            if page.is_empty() {
                let mut bytes = vec![0; PAGE_BYTES.min(self.size().saturating_sub(start)) as usize];
                self.file.read_at(&mut bytes, start)?;
                *page = bytes;
            }
            let mut rest = page.get((offset - start) as usize..).unwrap_or_default();
            let len = io::Read::read(&mut rest, buffer)?;
            if len == 0 {
                return Err(io::ErrorKind::UnexpectedEof.into());
            }
            buffer = &mut buffer[len..];
            offset += len as u64;
        }
        Ok(())
    }

    fn identity(&self) -> Option<u128> {
        Some(self.identity)
    }

    fn read_bytes(&self) -> usize {
        READ_BYTES
    }
}
