//! Where the tensors lie in what `torch.save` wrote: a zip of one pickle and raw storages.

use std::io::{Read, Seek};

use anyhow::{Context, Result, ensure};
use serde_json::Value;
use zip::{CompressionMethod, ZipArchive};

use super::pickle::{self, Id, Object, Pickle};
use super::safetensors::{Entry, Header};

const MAX_PICKLE_BYTES: u64 = 64 << 20;
/// Objects may hold themselves, so the metadata is read only so far.
const METADATA_DEPTH: usize = 8;
const METADATA_BYTES: usize = 1 << 20;

pub(super) fn read_header(mut file: impl Read + Seek) -> Result<Header> {
    let mut start = Vec::new();
    file.by_ref().take(8).read_to_end(&mut start)?;
    super::refuse_lfs_pointer(&start)?;
    let size = file.seek(std::io::SeekFrom::End(0))?;
    let mut archive = ZipArchive::new(file)
        .context("this is no archive from torch.save (since PyTorch 1.6), or is cut short")?;
    let root = archive.file_names().find_map(|name| name.strip_suffix("/data.pkl"));
    let root = root.context("it is a zip file, but not from torch.save")?.to_string();
    let mut read = |name: &str| -> Result<Vec<u8>> {
        let (member, mut bytes) = (archive.by_name(&format!("{root}/{name}"))?, Vec::new());
        member.take(MAX_PICKLE_BYTES).read_to_end(&mut bytes).context("it is damaged")?;
        Ok(bytes)
    };
    ensure!(read("byteorder").unwrap_or_default() != b"big", "its numbers are big-endian");
    let bytes = read("data.pkl")?;
    let pickle = pickle::read(&bytes)?;

    let mut locate = |key: &str| -> Result<[u64; 2]> {
        let member = archive.by_name(&format!("{root}/data/{key}"))?;
        ensure!(member.compression() == CompressionMethod::Stored, "it has been compressed");
        let end = member.data_start().saturating_add(member.size());
        ensure!(end <= size, "it is cut short");
        Ok([member.data_start(), end])
    };
    let mut header = Header::default();
    for (name, id) in pickle.entries(pickle.get(pickle.root, "state_dict").unwrap_or(pickle.root)) {
        if let Some(view) = View::of(&pickle, id) {
            let entry = locate(view.key).and_then(|storage| view.within(storage));
            header.entries.insert(name.into(), entry.with_context(|| format!("tensor {name}"))?);
        }
    }
    if let Some(id) = pickle.get(pickle.root, "metadata") {
        header.metadata = json(&pickle, id, METADATA_DEPTH, &mut { METADATA_BYTES });
    }
    Ok(header)
}

/// A tensor, as a part of a storage.
struct View<'a> {
    key: &'a str,
    storage_type: &'a str,
    offset: i64,
    shape: Vec<i64>,
    strides: Vec<i64>,
}

impl<'a> View<'a> {
    fn of(pickle: &Pickle<'a>, id: Id) -> Option<Self> {
        const MAX_AXES: usize = 16;
        let global = |id: Id| match pickle.objects[id] {
            Object::Global { module: "torch" | "torch._utils", name } => Some(name),
            _ => None,
        };
        let arguments_of = |id: Id, name| match pickle.objects[id] {
            Object::Call { function, arguments } if global(function) == Some(name) => {
                pickle.list(arguments)
            }
            _ => None,
        };
        let id = arguments_of(id, "_rebuild_parameter").and_then(<[Id]>::first).unwrap_or(&id);
        let &[storage, offset, shape, strides, ..] = arguments_of(*id, "_rebuild_tensor_v2")?
        else {
            return None;
        };
        let Object::Persistent(storage) = pickle.objects[storage] else { return None };
        let &[_, storage_type, key, ..] = pickle.list(storage)? else { return None };
        let numbers = |id| {
            let items = pickle.list(id).filter(|items| items.len() <= MAX_AXES)?;
            items.iter().map(|&item| pickle.integer(item)).collect::<Option<Vec<_>>>()
        };
        Some(Self {
            key: pickle.text(key)?,
            storage_type: global(storage_type)?,
            offset: pickle.integer(offset)?,
            shape: numbers(shape)?,
            strides: numbers(strides)?,
        })
    }

    fn within(self, [start, end]: [u64; 2]) -> Result<Entry> {
        let dtype = match self.storage_type {
            "DoubleStorage" => "F64",
            "FloatStorage" => "F32",
            "HalfStorage" => "F16",
            "BFloat16Storage" => "BF16",
            other => other,
        };
        let mut entry = Entry {
            dtype: dtype.into(),
            shape: self.shape,
            data_offsets: [start; 2],
            strides: None,
        };
        let Some(kind) = entry.kind().filter(|_| !entry.shape.contains(&0)) else {
            return Ok(entry);
        };
        let reach = |last: u64, (&len, &stride): (&i64, &i64)| {
            let (len, stride) = (u64::try_from(len).ok()?, u64::try_from(stride).ok()?);
            last.checked_add((len - 1).checked_mul(stride)?)
        };
        let place =
            |index: u64| start.checked_add(index.checked_mul(kind.elt_size_in_bytes() as u64)?);
        let offsets = u64::try_from(self.offset).ok().and_then(|first| {
            let last = entry.shape.iter().zip(&self.strides).try_fold(first + 1, reach)?;
            Some([place(first)?, place(last)?])
        });
        let fits =
            |offsets: &[u64; 2]| offsets[1] <= end && self.strides.len() == entry.shape.len();
        entry.data_offsets = offsets.filter(fits).context("it lies outside its storage")?;
        Ok(Entry { strides: Some(self.strides), ..entry })
    }
}

fn json(pickle: &Pickle<'_>, id: Id, depth: usize, bytes_left: &mut usize) -> Value {
    let Some(depth) = depth.checked_sub(1) else { return Value::Null };
    let mut inner = |name: &str, id| {
        let cost = 1 + name.len() + pickle.text(id).map_or(0, str::len);
        *bytes_left = bytes_left.checked_sub(cost)?;
        Some(json(pickle, id, depth, bytes_left))
    };
    match &pickle.objects[id] {
        Object::Bool(value) => (*value).into(),
        Object::Integer(value) => (*value).into(),
        Object::Float(value) => (*value).into(),
        Object::Text(value) => (*value).into(),
        Object::List(items) => items.iter().map_while(|&item| inner("", item)).collect(),
        Object::Dict(_) => {
            pickle.entries(id).map_while(|(name, item)| Some((name, inner(name, item)?))).collect()
        }
        _ => Value::Null,
    }
}

#[cfg(test)]
mod tests {
    use std::io::{Cursor, Write};

    use rand_chacha::ChaCha8Rng;
    use rand_chacha::rand_core::{RngCore, SeedableRng};
    use zip::write::{FileOptions, ZipWriter};

    use super::*;

    /// `{"state_dict": {"a": arange(8)[2:].view(3, 2).T}, "metadata": {"rates": [-2, 300, 0.5]}}`
    const PICKLE: &[u8] = b"\x80\x02}q\x00(U\x0astate_dictccollections\nOrderedDict\n)RU\x01a\
        ctorch._utils\n_rebuild_tensor_v2\n((U\x07storagectorch\nFloatStorage\nU\x010U\x03cpuK\x08tQ\
        K\x02K\x02K\x03\x86K\x01K\x02\x86\x89tRs}bU\x08metadata}(U\x05rates](\x8a\x01\xfeM\x2c\x01\
        G\x3f\xe0\0\0\0\0\0\0eU\x04selfh\x00uu.";

    fn archive(pickle: &[u8]) -> Vec<u8> {
        let values: Vec<u8> = (0..8).flat_map(|it| (it as f32).to_le_bytes()).collect();
        let mut zip = ZipWriter::new(Cursor::new(Vec::new()));
        for (name, bytes) in [("any/data.pkl", pickle), ("any/data/0", &values)] {
            let stored = FileOptions::default().compression_method(CompressionMethod::Stored);
            zip.start_file(name, stored).unwrap();
            zip.write_all(bytes).unwrap();
        }
        zip.finish().unwrap().into_inner()
    }

    fn tensor(file: &[u8], entry: &Entry) -> tch::Tensor {
        entry.load(crate::backend::Backend::CPU, |at, len| {
            file[at as usize..][..len as usize].into()
        })
    }

    #[test]
    fn offsets_strides_and_metadata_that_holds_itself_are_read() {
        let file = archive(PICKLE);
        let header = read_header(Cursor::new(&file)).unwrap();
        let rows = Vec::<Vec<f32>>::try_from(tensor(&file, &header.entries["a"])).unwrap();
        assert_eq!(rows, [[2.0, 4.0, 6.0], [3.0, 5.0, 7.0]]);
        assert_eq!(header.metadata["rates"], serde_json::json!([-2, 300, 0.5]));
    }

    #[test]
    fn whatever_is_accepted_can_be_read() {
        assert!((0..PICKLE.len()).all(|len| pickle::read(&PICKLE[..len]).is_err()));
        let (mut random, mut read) = (ChaCha8Rng::seed_from_u64(5), 0);
        for _ in 0..5000 {
            let mut damaged = PICKLE.to_vec();
            damaged[random.next_u32() as usize % PICKLE.len()] = random.next_u32() as u8;
            let file = archive(&damaged);
            let entries = read_header(Cursor::new(&file)).unwrap_or_default().entries;
            for entry in entries.values().filter(|it| it.kind().is_some()) {
                assert_eq!(tensor(&file, entry).size(), entry.shape);
                read += 1;
            }
        }
        assert!(read > 100);
    }
}
