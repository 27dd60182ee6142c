//! An input's first rows, as an input of their own.

use std::sync::Arc;

use super::pieces::{Pieces, digest_of_column};
use super::source::Source;
use super::{Input, Piece, digest};
use crate::error::Result;
use crate::manifest::Manifest;

impl Input {
    /// The first rows that left some of a flow's steps. All their values identify them, since the
    /// input that they were made from is not seen again.
    pub fn of_held_rows(manifest: &Manifest) -> Result<Self> {
        let input = Self::from_manifest(manifest)?;
        let rows = manifest.rows().clone();
        let fingerprint = Arc::new(move || {
            Ok((
                rows.num_rows() as u64,
                "rows",
                digest(rows.columns().iter().map(digest_of_column)),
            ))
        });
        let source = Source { fingerprint, ..Source::clone(&input.source) };
        Ok(Self { source: source.into(), ..input })
    }

    /// Nothing is read beyond the piece that has the last of them.
    #[must_use]
    pub fn first(self, rows: u64) -> Self {
        let whole = Source::clone(&self.source);
        let Source { fingerprint, pieces, .. } = whole.clone();
        let source = Source {
            estimated_rows: whole.estimated_rows.min(rows),
            fingerprint: Arc::new(move || {
                let (size, unit, of_whole) = fingerprint()?;
                Ok((size, unit, digest([of_whole, rows.to_string()])))
            }),
            pieces: Arc::new(move |len| first_rows(pieces(len.min(rows.max(1) as usize)), rows)),
            ..whole
        };
        Self { source: source.into(), ..self }
    }
}

fn first_rows(mut pieces: Pieces, rows: u64) -> Pieces {
    let mut missing = rows as usize;
    let mut next = move || {
        let Some(piece) = (missing > 0).then(|| pieces.next()).flatten().transpose()? else {
            return Ok(None);
        };
        let rows = piece.rows();
        let rows = rows.slice(0, missing.min(rows.num_rows()));
        missing -= rows.num_rows();
        Ok(Some(match piece {
            Piece::Rows { mut file_sizes, .. } => {
                file_sizes.truncate(rows.num_rows());
                Piece::Rows { rows, file_sizes }
            }
            Piece::Text(_) | Piece::Read(_) => Piece::Read(rows),
        }))
    };
    Box::new(std::iter::from_fn(move || next().transpose()))
}
