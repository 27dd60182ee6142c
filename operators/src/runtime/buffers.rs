//! Batch buffers that come back when the consumer drops them.
//!
//! A fresh buffer costs a page fault for every 4 KB, which takes about as long as computing
//! the features that fill it.

use std::ops::{Deref, DerefMut};
use std::sync::{Arc, Weak};

use arrow::buffer::{Buffer, ScalarBuffer};
use bytes::Bytes;
use parking_lot::Mutex;

pub(crate) struct BufferPool {
    free: Mutex<Vec<Vec<f32>>>,
    max_free_bytes: usize,
}

impl BufferPool {
    pub(crate) fn new(max_free_bytes: usize) -> Self {
        Self { free: Mutex::default(), max_free_bytes }
    }

    /// A buffer of `len` values, left as its last user wrote them.
    pub(crate) fn take(self: &Arc<Self>, len: usize) -> FloatBuffer {
        let mut free = self.free.lock();
        // The last one back is the likeliest to be in the processor's cache.
        let found = match free.iter().rposition(|values| values.len() >= len) {
            Some(index) => Some(free.remove(index)),
            None => free.pop(),
        };
        drop(free);
        // Batches vary in size, and the headroom lets one buffer serve most of them.
        let values = found
            .filter(|values| values.len() >= len)
            .unwrap_or_else(|| vec![0.0; len + len / 4 + 1]);
        FloatBuffer { values, len, home: Arc::downgrade(self) }
    }
}

pub(crate) struct FloatBuffer {
    values: Vec<f32>,
    len: usize,
    home: Weak<BufferPool>,
}

impl FloatBuffer {
    /// A buffer that belongs to no pool.
    pub(crate) fn exact(len: usize) -> Self {
        Self { values: vec![0.0; len], len, home: Weak::new() }
    }

    pub(crate) fn into_arrow(self) -> ScalarBuffer<f32> {
        match self.len {
            // An empty `Bytes` may not be aligned for floats.
            0 => Vec::new().into(),
            _ => Buffer::from(Bytes::from_owner(self)).into(),
        }
    }
}

impl Deref for FloatBuffer {
    type Target = [f32];

    fn deref(&self) -> &[f32] {
        &self.values[..self.len]
    }
}

impl DerefMut for FloatBuffer {
    fn deref_mut(&mut self) -> &mut [f32] {
        &mut self.values[..self.len]
    }
}

impl AsRef<[u8]> for FloatBuffer {
    fn as_ref(&self) -> &[u8] {
        bytemuck::cast_slice(self)
    }
}

impl Drop for FloatBuffer {
    fn drop(&mut self) {
        let Some(pool) = self.home.upgrade() else { return };
        let mut free = pool.free.lock();
        let kept: usize =
            free.iter().chain([&self.values]).map(|values| size_of_val(&values[..])).sum();
        if kept <= pool.max_free_bytes {
            free.push(std::mem::take(&mut self.values));
        }
    }
}
