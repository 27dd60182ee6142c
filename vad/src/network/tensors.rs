//! The tensors of the weights' file, by name.

use std::collections::HashMap;

use serde::Deserialize;

#[derive(Deserialize)]
struct Entry {
    data_offsets: [usize; 2],
}

pub(crate) struct Tensors(pub(super) HashMap<String, Vec<f32>>);

impl Tensors {
    /// `file` is in the safetensors format. Its hash was checked, so nothing in it can surprise.
    pub(crate) fn of_pinned_file(file: &[u8]) -> Self {
        let (length, rest) = file.split_first_chunk().expect("the pinned file has a header");
        let (header, data) = rest.split_at(u64::from_le_bytes(*length) as usize);
        let entries: HashMap<String, Entry> =
            serde_json::from_slice(header).expect("the pinned file's header is valid");
        let values = |Entry { data_offsets: [start, end] }| {
            data[start..end].as_chunks().0.iter().map(|&bytes| f32::from_le_bytes(bytes)).collect()
        };
        Self(entries.into_iter().map(|(name, entry)| (name, values(entry))).collect())
    }

    pub(super) fn get(&self, name: &str) -> &[f32] {
        &self.0[name]
    }
}
