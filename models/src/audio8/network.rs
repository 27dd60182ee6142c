//! The slow transformer, which takes a step for each frame, and the fast one, for each code.

use tch::{Kind, Tensor};

use super::config::Config;
use super::mode::Mode;
use super::stack::transformer;
use crate::backend::Frozen;
use crate::layers::causal::Transformer;
use crate::layers::{Linear, aligned, padded};
use crate::weights::Weights;

pub(super) const FAST_EMBEDDINGS: &str = "fast_embeddings.weight";

pub(super) struct Network {
    pub(super) embeddings: Frozen,
    /// The first book's rows include their token's embedding.
    code_embeddings: Frozen,
    book_starts: Frozen,
    pub(super) slow: Transformer,
    /// The rows of the first book's codes and then of the stop, or else all rows.
    head: Linear,
    /// Where those are among all the logits, if all are computed.
    candidates: Option<Frozen>,
    pub(super) fast_embeddings: Frozen,
    pub(super) fast: Transformer,
    pub(super) fast_head: Linear,
}

impl Network {
    pub(super) fn new(weights: &Weights<'_>, config: &Config, mode: Mode) -> Self {
        let &Config {
            dim,
            codebook_size: size,
            num_codebooks: books,
            semantic_begin_id: first,
            ..
        } = config;
        let [slow, fast] = mode.backends(weights.backend).map(|backend| weights.on(backend));
        let embeddings = weights.get("embeddings.weight", &[config.vocab_size, dim]);
        let code_embeddings = weights.get("codebook_embeddings.weight", &[books * size, dim]);
        weights.derive(|| {
            _ = code_embeddings.narrow(0, 0, size).g_add_(&embeddings.narrow(0, first, size))
        });
        let ids = Vec::from_iter((first..first + size).chain([config.eos_token_id]));
        let candidates = weights.derive(|| weights.backend.upload_slice(&ids));
        let head = Linear::unbiased(&slow, || match mode.is_like_upstream() {
            true => embeddings.shallow_clone(),
            false => padded(&embeddings.index_select(0, &candidates), &[aligned(size + 1), dim]),
        });
        let fast_head = weights.get("fast_output.weight", &[size, dim]);
        Self {
            embeddings: embeddings.into(),
            code_embeddings: code_embeddings.into(),
            book_starts: weights
                .derive(|| Tensor::arange(books, (Kind::Int64, weights.backend.device())) * size)
                .into(),
            slow: transformer(&slow, "", config.slow()),
            head,
            candidates: mode.is_like_upstream().then(|| candidates.into()),
            fast_embeddings: weights.get(FAST_EMBEDDINGS, &[size, dim]).into(),
            fast: transformer(&fast, "fast_", config.fast()),
            fast_head: Linear::unbiased(&fast, || fast_head),
        }
    }

    /// `codes` is frames × books. A stop has a row too, which is never used.
    pub(super) fn embed_frames(&self, codes: &Tensor) -> Tensor {
        let rows =
            self.code_embeddings.index_select(0, &(codes + &*self.book_starts).flatten(0, 1));
        rows.unflatten(0, codes.size()).sum_dim_intlist(1, false, None)
    }

    /// Of the first book's codes, and then of the stop.
    pub(super) fn logits(&self, hidden: &Tensor) -> Tensor {
        let logits = self.head.forward_few(hidden);
        crate::probe::note("head", || logits.shallow_clone());
        self.candidates.as_ref().map_or(logits.shallow_clone(), |ids| logits.index_select(1, ids))
    }

    /// The weights that a frame reads. The fast transformer's first two positions share a pass.
    pub(super) fn frame_bytes(&self) -> usize {
        let passes = self.book_starts.numel() - 1;
        self.slow.bytes()
            + self.head.bytes()
            + passes * (self.fast.bytes() + self.fast_head.bytes())
    }
}
