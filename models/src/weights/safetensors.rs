//! The header of a safetensors file, read apart from its data.

use std::collections::BTreeMap;

use anyhow::{Context, Result, ensure};
use safetensors::tensor::{Metadata, TensorInfo};
use serde_json::{Value, json};
use tch::{Kind, Tensor};

use crate::backend::Backend;

/// The format's own limit.
const MAX_HEADER_BYTES: u64 = 100_000_000;
/// A tensor is read and converted so much at a time, as one may take gigabytes.
const PIECE_BYTES: u64 = 16 << 20;

#[derive(Debug)]
pub(super) struct Entry {
    pub(super) dtype: String,
    pub(super) shape: Vec<i64>,
    /// Where its bytes start and end, from the file's start.
    pub(super) data_offsets: [u64; 2],
    /// Its strides in values, if the file may hold it in another order than row by row.
    pub(super) strides: Option<Vec<i64>>,
}

#[derive(Debug, Default)]
pub(super) struct Header {
    pub(super) entries: BTreeMap<String, Entry>,
    pub(super) metadata: Value,
}

impl Entry {
    /// `None` unless it holds floats that we read.
    pub(super) fn kind(&self) -> Option<Kind> {
        match self.dtype.as_str() {
            "F64" => Some(Kind::Double),
            "F32" => Some(Kind::Float),
            "F16" => Some(Kind::Half),
            "BF16" => Some(Kind::BFloat16),
            _ => None,
        }
    }

    /// `read` gives so many of the file's bytes, from an offset.
    pub(super) fn load(&self, backend: Backend, read: impl Fn(u64, u64) -> Vec<u8>) -> Tensor {
        let kind = self.kind().unwrap_or(Kind::Float);
        let [start, end] = self.data_offsets;
        let values = |bytes: u64| (bytes / kind.elt_size_in_bytes() as u64) as i64;
        let stored = backend.empty(&[values(end - start)]);
        for at in (start..end).step_by(PIECE_BYTES as usize) {
            let len = PIECE_BYTES.min(end - at);
            let piece = Tensor::from_data_size(&read(at, len), &[values(len)], kind);
            stored.narrow(0, values(at - start), values(len)).copy_(&piece.to(backend.device()));
        }
        match &self.strides {
            Some(strides) => stored.as_strided(&self.shape, strides, 0).contiguous(),
            None => stored.view(&self.shape[..]),
        }
    }
}

/// `head` gives as many of the file's first bytes as it is asked for, or all, and the file's size.
pub(super) fn read_header(head: impl Fn(u64) -> Result<(Vec<u8>, u64)>) -> Result<Header> {
    let (start, size) = head(8)?;
    super::refuse_lfs_pointer(&start)?;
    let json_bytes = start.try_into().map(u64::from_le_bytes).unwrap_or(u64::MAX);
    ensure!(
        json_bytes <= MAX_HEADER_BYTES.min(size),
        "this is no safetensors file, or is cut short"
    );
    let data_start = 8 + json_bytes;
    let (bytes, _) = head(data_start)?;
    let header: Metadata = serde_json::from_slice(bytes.get(8..).unwrap_or_default())
        .context("its header is damaged, or has a type that is not read")?;
    // The library checks the tensors only when it is given the whole file.
    let mut entries = BTreeMap::new();
    for (name, TensorInfo { dtype, shape, data_offsets }) in BTreeMap::from_iter(header.tensors()) {
        let [start, end] =
            [data_offsets.0, data_offsets.1].map(|offset| data_start.saturating_add(offset as u64));
        ensure!(end <= size, "it is cut short: it has {size} bytes, and {name} ends at {end}");
        let len = shape.iter().try_fold(dtype.size() as u64, |len, &n| len.checked_mul(n as u64));
        ensure!(
            start <= end && len == Some(end - start),
            "the size of {name} doesn't fit its shape"
        );
        let shape = shape.iter().map(|&len| len as i64).collect();
        let dtype = format!("{dtype:?}");
        entries.insert(name, Entry { dtype, shape, data_offsets: [start, end], strides: None });
    }
    Ok(Header { entries, metadata: json!(header.metadata()) })
}

#[cfg(test)]
mod tests {
    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};

    use super::*;

    fn read(file: &[u8]) -> Result<BTreeMap<String, Entry>> {
        read_header(|len| Ok((file[..file.len().min(len as usize)].into(), file.len() as u64)))
            .map(|header| header.entries)
    }

    #[test]
    fn whatever_is_accepted_lies_within_the_file() {
        let json =
            br#"{"__metadata__":{},"a":{"dtype":"F16","shape":[2,3],"data_offsets":[4,16]}}"#;
        let file = [&(json.len() as u64).to_le_bytes()[..], json, &[0; 16]].concat();
        assert_eq!(read(&file).unwrap()["a"].data_offsets[1], file.len() as u64);
        assert!((0..file.len()).all(|len| read(&file[..len]).is_err()));
        let mut random = ChaCha8Rng::seed_from_u64(4);
        for _ in 0..5000 {
            let (mut damaged, at) = (file.clone(), random.next_u32() as usize % file.len());
            damaged[at] = b"-0159\0\xff,"[random.next_u32() as usize % 8];
            for entry in
                read(&damaged).unwrap_or_default().values().filter(|it| it.kind().is_some())
            {
                let [start, end] = entry.data_offsets;
                assert!(end <= file.len() as u64);
                assert_eq!((end - start) as i64, 2 * entry.shape.iter().product::<i64>());
            }
        }
    }
}
