//! Buffers that go back to their pool when they are dropped.
//!
//! Ours are large, vary in size, and are made on one thread and freed on another. An allocator
//! either gives such memory back, and a page fault for every 4 KB then costs as much as the
//! features do, or it hoards it for each thread. So large ones are mapped, and are kept or given back
//! as the pool decides.

use std::collections::BTreeMap;
use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};
use std::time::Duration;

use arrow::buffer::{Buffer, ScalarBuffer};
use bytemuck::Pod;
use bytes::Bytes;
use memmap2::MmapMut;
use parking_lot::Mutex;

use super::process::available_memory;

/// A free buffer serves a request down to this fraction of its size.
const LOOSEST_FIT: usize = 8;
/// A snug buffer that is larger goes back to the system, since few rows would fit it.
const LARGEST_SNUG_BYTES: usize = 32 << 20;
/// Smaller buffers come from the allocator.
const MAPPED_BYTES: usize = 256 << 10;
/// What the rest of the process may still need once a long row has its memory.
const HEADROOM_BYTES: usize = 64 << 20;
/// Less than this is not worth asking the system about.
const CHECKED_BYTES: usize = 16 << 20;

/// Whether `bytes` more fit in the machine, in its container and within this process's limits.
pub fn is_affordable(bytes: usize) -> bool {
    let wanted = bytes.saturating_add(HEADROOM_BYTES);
    bytes < CHECKED_BYTES
        || wanted as u64 <= available_memory() && MmapMut::map_anon(wanted).is_ok()
}

enum Items<T> {
    Allocated(Vec<T>),
    /// It takes up memory only once it is written, and goes back to the system when it is dropped.
    Mapped(MmapMut),
}

impl<T: Pod> Items<T> {
    fn zeroed(len: usize) -> io::Result<Self> {
        match len.saturating_mul(size_of::<T>()) {
            bytes @ MAPPED_BYTES.. => MmapMut::map_anon(bytes).map(Self::Mapped),
            _ => allocate(len),
        }
    }

    fn all(&self) -> &[T] {
        match self {
            Self::Allocated(items) => items,
            Self::Mapped(mapped) => bytemuck::cast_slice(&mapped[..]),
        }
    }

    fn all_mut(&mut self) -> &mut [T] {
        match self {
            Self::Allocated(items) => items,
            Self::Mapped(mapped) => bytemuck::cast_slice_mut(&mut mapped[..]),
        }
    }
}

fn allocate<T: Pod>(len: usize) -> io::Result<Items<T>> {
    let items = bytemuck::try_zeroed_vec(len).map_err(|()| io::ErrorKind::OutOfMemory)?;
    Ok(Items::Allocated(items))
}

/// Idle buffers, by their length.
pub struct Pool<T> {
    free: Mutex<FreeList<T>>,
    max_free_bytes: usize,
}

struct FreeList<T> {
    by_len: BTreeMap<usize, Vec<Items<T>>>,
    bytes: usize,
}

impl<T> FreeList<T> {
    /// The last one back is the likeliest to be in the processor's cache.
    fn pop(&mut self, len: usize) -> Option<Items<T>> {
        let alike = self.by_len.get_mut(&len)?;
        let items = alike.pop();
        if alike.is_empty() {
            self.by_len.remove(&len);
        }
        self.bytes -= len * size_of::<T>();
        items
    }
}

impl<T: Pod> Pool<T> {
    /// A pool that keeps up to `max_free_bytes` of idle buffers.
    pub fn new(max_free_bytes: usize) -> Arc<Self> {
        Arc::new(Self {
            free: Mutex::new(FreeList { by_len: BTreeMap::new(), bytes: 0 }),
            max_free_bytes,
        })
    }

    /// The size of its idle buffers.
    pub fn free_bytes(&self) -> usize {
        self.free.lock().bytes
    }

    /// Frees its smallest idle buffers, until they come to `most_bytes` or less.
    pub fn trim(&self, most_bytes: usize) {
        let mut free = self.free.lock();
        while free.bytes > most_bytes
            && let Some(&len) = free.by_len.keys().next()
        {
            free.pop(len);
        }
    }

    /// As [`Self::take`], for a caller who counts `len` as all that it holds.
    pub fn take_snug(self: &Arc<Self>, len: usize) -> io::Result<Pooled<T>> {
        let mut free = self.free.lock();
        let fitting = free.by_len.range(len..=len + len / 8).next().map(|(&len, _)| len);
        let found = fitting.and_then(|len| free.pop(len));
        drop(free);
        let mut buffer = match found {
            Some(items) => Pooled { items, len, home: Weak::new() },
            None => Pooled::mapped(len)?,
        };
        if size_of_val(&buffer[..]) <= LARGEST_SNUG_BYTES {
            buffer.home = Arc::downgrade(self);
        }
        Ok(buffer)
    }

    /// A buffer of `len` items, left as its last user wrote them.
    pub fn take(self: &Arc<Self>, len: usize) -> io::Result<Pooled<T>> {
        let mut free = self.free.lock();
        let fitting = free.by_len.range(len..=len.saturating_mul(LOOSEST_FIT)).next();
        // Failing that, a smaller one is given up, so the pool follows the sizes in use.
        let chosen = fitting.or_else(|| free.by_len.range(..len).next_back()).map(|(&len, _)| len);
        let found = chosen.and_then(|len| free.pop(len));
        drop(free);
        let items = match found.filter(|items| items.all().len() >= len) {
            Some(items) => items,
            // Rounding up lets one buffer serve clips and batches of about its size.
            None => Items::zeroed(len.next_multiple_of((len.next_power_of_two() / 8).max(1)))?,
        };
        Ok(Pooled { items, len, home: Arc::downgrade(self) })
    }
}

/// A buffer that goes back to its pool, if it has one, when it is dropped.
pub struct Pooled<T: Pod> {
    items: Items<T>,
    len: usize,
    home: Weak<Pool<T>>,
}

impl<T: Pod> Pooled<T> {
    /// A buffer that belongs to no pool.
    pub fn exact(len: usize) -> io::Result<Self> {
        Ok(Self { items: allocate(len)?, len, home: Weak::new() })
    }

    /// A buffer for long rows, which goes back to the system.
    pub fn mapped(len: usize) -> io::Result<Self> {
        let mapped = MmapMut::map_anon(len * size_of::<T>())?;
        // For memory that is written once, small pages cost about as much in faults as features do.
        #[cfg(target_os = "linux")]
        let _ = mapped.advise(memmap2::Advice::HugePage);
        Ok(Self { items: Items::Mapped(mapped), len, home: Weak::new() })
    }
}

impl Pooled<f32> {
    /// Hands it to Arrow with no copy. It goes back to its pool once Arrow is done with it.
    pub fn into_arrow(self) -> ScalarBuffer<f32> {
        match self.len {
            // An empty `Bytes` may not be aligned for floats.
            0 => Vec::new().into(),
            _ => Buffer::from(Bytes::from_owner(self)).into(),
        }
    }
}

impl<T: Pod> Deref for Pooled<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        &self.items.all()[..self.len]
    }
}

impl<T: Pod> DerefMut for Pooled<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        &mut self.items.all_mut()[..self.len]
    }
}

impl<T: Pod> AsRef<[u8]> for Pooled<T> {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl<T: Pod> Drop for Pooled<T> {
    fn drop(&mut self) {
        let Some(pool) = self.home.upgrade() else { return };
        // In a forked child, the lock may be held by a thread that is not there.
        let Some(mut free) = pool.free.try_lock_for(Duration::from_millis(100)) else { return };
        let bytes = size_of_val(self.items.all());
        if free.bytes + bytes <= pool.max_free_bytes {
            free.bytes += bytes;
            let items = std::mem::replace(&mut self.items, Items::Allocated(Vec::new()));
            free.by_len.entry(items.all().len()).or_default().push(items);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_buffer_comes_back_from_arrow_unless_the_pool_is_full() {
        let pool = Pool::<f32>::new(5000);
        let mark = |len| {
            let mut buffer = pool.take(len).unwrap();
            buffer[0] = 7.0;
            buffer.into_arrow()
        };
        drop((mark(1000), mark(1000)));
        let first = pool.take(900).unwrap();
        let second = pool.take(900).unwrap();
        assert_eq!((first.len(), first[0], second[0]), (900, 7.0, 0.0));
    }
}
