//! Local files and S3 objects behind one blocking interface, confined to some roots if need be.
//!
//! A location is a string: an absolute path, or `s3://bucket/key`.

mod checksum;
mod draft;
mod faults;
mod reader;
mod recording;
mod roots;
mod s3;
mod staged;
mod witnesses;

use std::fs;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use object_store::ObjectStore;
use uuid::Uuid;

pub(crate) use self::checksum::Summer;
pub use self::checksum::{Checksum, Stamp, verify_bytes, verify_file};
pub use self::draft::Draft;
pub use self::faults::{
    FILES_GONE, NOT_SET_UP, OUTAGE, is_outage, is_unreachable, outage_kind, tells_of_outage,
    tells_of_unreachable,
};
pub use self::reader::{Opening, Reader};
pub use self::recording::Recording;
use self::roots::Roots;
use self::s3::Buckets;
pub(crate) use self::s3::Object;
pub use self::witnesses::{MAY_BE_A_MOUNT_POINT, Witnesses};

const S3_SCHEME: &str = "s3://";

pub fn is_s3(location: &str) -> bool {
    location.starts_with(S3_SCHEME)
}

pub(crate) fn is_url(text: &str) -> bool {
    text.split_once("://")
        .is_some_and(|(scheme, _)| scheme.bytes().all(|byte| byte.is_ascii_alphanumeric()))
}

/// Some tools take `s3://KEY:SECRET@bucket`. Here the secret would be stored with the location.
fn check_no_login(url: &str) -> Result<(), String> {
    match url.split('/').nth(2) {
        Some(bucket) if bucket.contains([':', '@']) => {
            Err("an s3:// URL starts with a bucket's name; credentials go in the environment"
                .into())
        }
        _ => Ok(()),
    }
}

/// The location that a user's path or URL stands for.
pub fn locate(written: &Path) -> Result<String, String> {
    let not_text = || "the path is not valid UTF-8".to_string();
    match written.to_str().ok_or_else(not_text)? {
        url if is_s3(url) => check_no_login(url).map(|()| url.trim_end_matches('/').into()),
        url if is_url(url) => Err("of URLs, only s3:// is supported".into()),
        _ => {
            let absolute = std::path::absolute(written).map_err(|error| error.to_string())?;
            let tidy: PathBuf = absolute.components().collect();
            tidy.into_os_string().into_string().map_err(|_| not_text())
        }
    }
}

pub(crate) fn parent(location: &str) -> &str {
    match location.rsplit_once('/') {
        Some(("", _)) | None => "/",
        Some((parent, _)) => parent,
    }
}

/// Turns "no such file" into `None`.
pub(crate) fn if_present<T>(result: io::Result<T>) -> io::Result<Option<T>> {
    match result {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(None),
        other => other.map(Some),
    }
}

/// What this process may read and write. Clones share their connections.
#[derive(Clone, Default)]
pub struct Storage {
    /// With none, everything is allowed.
    roots: Option<Arc<Roots>>,
    buckets: Arc<Buckets>,
}

impl std::fmt::Debug for Storage {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Storage")
    }
}

impl Storage {
    /// Confined to these folders and `s3://` prefixes, if there are any.
    pub fn under(roots: &[PathBuf]) -> Result<Self, String> {
        let roots = (!roots.is_empty()).then(|| Roots::new(roots)).transpose()?;
        Ok(Self { roots: roots.map(Arc::new), buckets: Arc::default() })
    }

    pub fn open(&self, location: &str) -> io::Result<Reader> {
        self.start_opening(location, 1).wait()
    }

    /// Opens a file. An object's first `head_bytes` are fetched with its size, in the background.
    pub fn start_opening(&self, location: &str, head_bytes: u64) -> Opening {
        crate::input::packed::start_opening(self, location, head_bytes)
            .unwrap_or_else(|| self.start_opening_file(location, 0..head_bytes))
    }

    /// The same for a stretch of a file.
    pub(crate) fn start_opening_part(
        &self,
        location: &str,
        range: Range<u64>,
        head_bytes: u64,
    ) -> Opening {
        let head =
            range.start..range.start.saturating_add(head_bytes.min(range.end - range.start).max(1));
        let whole = self.start_opening_file(location, head);
        Opening::Later(Box::new(move || Arc::new(whole.wait()?).member(range)))
    }

    fn start_opening_file(&self, location: &str, head: Range<u64>) -> Opening {
        if !is_s3(location) {
            let open = || self.path(location).and_then(Reader::local);
            return Opening::Done(faults::retry_outage(open(), open));
        }
        match self.object(location) {
            Ok(object) => Opening::start(object, head),
            Err(error) => Opening::Done(Err(error)),
        }
    }

    /// The present version of a file. Only an outage is an error.
    pub fn stamp(&self, location: &str) -> io::Result<Stamp> {
        match self.open(location) {
            Ok(file) => Ok(file.stamp()),
            Err(error) if is_outage(&error) => Err(error),
            Err(error) if is_unreachable(&error) => Ok(Stamp::UNREACHABLE),
            Err(_) => Ok(Stamp::NONE),
        }
    }

    /// A bucket's client, for libraries that read it themselves.
    pub fn bucket(&self, name: &str) -> io::Result<Arc<dyn ObjectStore>> {
        Ok(self.object(&format!("{S3_SCHEME}{name}"))?.store())
    }

    /// A small file's bytes, or `None` if there is no such file.
    pub(crate) fn read(&self, location: &str) -> io::Result<Option<Vec<u8>>> {
        let reader = if_present(self.start_opening(location, 1 << 20).wait())?;
        reader.map(|reader| reader.read_range(0..reader.size())).transpose()
    }

    /// For local paths only. What is forbidden counts as absent.
    pub(crate) fn exists(&self, location: &str) -> io::Result<bool> {
        match self.path(location).and_then(fs::metadata) {
            Err(error) if is_outage(&error) => Err(error),
            found => Ok(found.is_ok()),
        }
    }

    /// Whether a local path is one that this process may use, and nothing is there.
    pub(crate) fn is_missing(&self, location: &str) -> bool {
        let found = self.path(location).and_then(fs::metadata);
        found.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// The names of what is directly in a folder, which need not exist.
    pub(crate) fn names_in(&self, folder: &str) -> io::Result<Vec<String>> {
        if is_s3(folder) {
            return self.object(folder)?.children();
        }
        let entries = if_present(self.path(folder).and_then(fs::read_dir))?.into_iter().flatten();
        entries.map(|entry| Ok(entry?.file_name().to_string_lossy().into())).collect()
    }

    /// Whether a local folder exists and holds anything, as a bare mount point does not.
    fn has_entries(&self, folder: &str) -> bool {
        self.path(folder).and_then(fs::read_dir).is_ok_and(|mut entries| entries.next().is_some())
    }

    /// The nearest local folder that exists, from `folder` upwards, if it is empty.
    fn empty_ancestor<'a>(&self, folder: &'a str) -> Option<&'a str> {
        let ancestors = Path::new(folder).ancestors().filter_map(Path::to_str);
        let nearest = ancestors.filter(|_| !is_s3(folder)).find(|it| !self.is_missing(it))?;
        let mut entries = self.path(nearest).and_then(fs::read_dir).ok()?;
        entries.next().is_none().then_some(nearest)
    }

    /// The names and sizes of the files in a folder, which need not exist.
    pub(crate) fn sizes_in(&self, folder: &str) -> io::Result<Vec<(String, u64)>> {
        if is_s3(folder) {
            return self.object(folder)?.descendants();
        }
        let mut sizes = Vec::new();
        for name in self.names_in(folder)? {
            let metadata = if_present(fs::metadata(Path::new(folder).join(&name)))?;
            sizes.extend(metadata.map(|metadata| (name, metadata.len())));
        }
        Ok(sizes)
    }

    /// Makes a folder in one that exists.
    pub(crate) fn make_folder(&self, folder: &str) -> io::Result<()> {
        if is_s3(folder) {
            return Ok(());
        }
        match fs::create_dir(self.new_path(folder)?) {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => Ok(()),
            made => made,
        }
    }

    /// Starts a file that will appear whole or not at all. A local one grows in `staging`.
    pub(crate) fn create(&self, location: &str, staging: &str) -> io::Result<Draft> {
        match is_s3(location) {
            true => Ok(Draft::upload(self.object(location)?)),
            false => Draft::local(self.new_path(location)?, &self.path(staging)?),
        }
    }

    /// Makes a file appear at `location` too: by a hard link through `staging`, or a bucket's own copy.
    pub(crate) fn link(&self, original: &str, location: &str, staging: &str) -> io::Result<()> {
        if is_s3(location) {
            return self.object(original)?.copy_to(&self.object(location)?);
        }
        let temporary = self.path(staging)?.join(Uuid::new_v4().to_string());
        fs::hard_link(self.path(original)?, &temporary)?;
        fs::rename(&temporary, self.new_path(location)?)?;
        // A rename leaves both names if they were one file already.
        if_present(fs::remove_file(temporary)).map(drop)
    }

    /// Deletes a folder with all that it holds.
    pub(crate) fn delete_folder(&self, folder: &str) -> io::Result<()> {
        if !is_s3(folder) {
            return if_present(self.new_path(folder).and_then(fs::remove_dir_all)).map(drop);
        }
        let objects = self.object(folder)?.descendants()?;
        self.delete(&Vec::from_iter(objects.iter().map(|(name, _)| format!("{folder}/{name}"))))
    }

    /// Deletes files, some of which may be gone already.
    pub(crate) fn delete(&self, locations: &[String]) -> io::Result<()> {
        if locations.first().is_some_and(|first| is_s3(first)) {
            let objects = locations.iter().map(|location| self.object(location));
            return s3::delete_all(objects.collect::<io::Result<_>>()?);
        }
        locations.iter().try_for_each(|location| {
            if_present(self.new_path(location).and_then(fs::remove_file)).map(drop)
        })
    }

    pub(crate) fn object(&self, url: &str) -> io::Result<Object> {
        self.roots.as_ref().map_or(Ok(()), |roots| roots.check_url(url))?;
        self.buckets.object(url)
    }

    fn path(&self, location: &str) -> io::Result<PathBuf> {
        self.roots.as_ref().map_or(Ok(location.into()), |roots| roots.resolve(location))
    }

    /// For something to be made or removed. Neither follows a link in the last place.
    fn new_path(&self, location: &str) -> io::Result<PathBuf> {
        let name = Path::new(location).file_name().ok_or(ErrorKind::InvalidInput)?;
        Ok(self.path(parent(location))?.join(name))
    }
}
