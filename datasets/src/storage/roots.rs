//! The folders and buckets that a worker is confined to.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::is_s3;

pub(super) struct Roots {
    /// Canonical.
    folders: Vec<PathBuf>,
    /// Without a closing slash.
    prefixes: Vec<String>,
}

impl Roots {
    pub(super) fn new(roots: &[PathBuf]) -> Result<Self, String> {
        let (mut folders, mut prefixes) = (Vec::new(), Vec::new());
        for root in roots {
            match root.to_str().filter(|text| is_s3(text)) {
                Some(url) => prefixes.push(url.trim_end_matches('/').into()),
                None => folders.push(
                    root.canonicalize().map_err(|error| format!("{}: {error}", root.display()))?,
                ),
            }
        }
        Ok(Self { folders, prefixes })
    }

    /// The real path, with links and `..` followed, if that is under a root.
    pub(super) fn resolve(&self, path: &str) -> io::Result<PathBuf> {
        let is_allowed = |real: &PathBuf| self.folders.iter().any(|root| real.starts_with(root));
        match Path::new(path).canonicalize() {
            Ok(real) => Some(real).filter(is_allowed).ok_or_else(not_allowed),
            // What is missing under a root is reported as any process would report it.
            Err(error) => {
                let nearest = Path::new(path).ancestors().find(|it| it.symlink_metadata().is_ok());
                let is_under_root =
                    nearest.and_then(|it| it.canonicalize().ok()).is_some_and(|it| is_allowed(&it));
                Err(if is_under_root { error } else { not_allowed() })
            }
        }
    }

    pub(super) fn check_url(&self, url: &str) -> io::Result<()> {
        let is_under = |prefix: &String| {
            url.strip_prefix(prefix).is_some_and(|rest| rest.is_empty() || rest.starts_with('/'))
        };
        let climbs = url.split(['/', '\\']).any(|part| part == "..");
        (self.prefixes.iter().any(is_under) && !climbs).then_some(()).ok_or_else(not_allowed)
    }
}

/// The same whether or not the file exists, so that a client can't learn that.
fn not_allowed() -> io::Error {
    io::Error::new(
        ErrorKind::PermissionDenied,
        "no such file under the worker's --allow-path folders",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_prefix_admits_only_what_is_below_it() {
        let roots = Roots::new(&["s3://speech/train/".into(), "s3://out".into()]).unwrap();
        let allowed = |url| roots.check_url(url).is_ok();
        assert!(["s3://speech/train/a.wav", "s3://out", "s3://out/a/b"].into_iter().all(allowed));
        let outside = ["s3://speech/train2/a", "s3://speech/train/../a", "s3://outer/a"];
        assert!(!outside.into_iter().any(allowed));
        assert!(roots.resolve("/").is_err());
    }
}
