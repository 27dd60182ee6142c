//! The codebooks, each of which describes what those before it have left. All of it is f32.

use tch::{Kind, Tensor};

use crate::audio8::config::Config;
use crate::backend::Frozen;
use crate::layers::conv::folded;
use crate::weights::Weights;

const ENTRY_WIDTH: i64 = 8;

struct Book {
    entries: Frozen,
    /// Each is a weight and a bias.
    narrow: [Frozen; 2],
    widen: [Frozen; 2],
}

pub(super) struct Books {
    books: Vec<Book>,
    /// All of them as one: the entries, each book's first and last, and the widening.
    entries: Frozen,
    bounds: Frozen,
    widen: [Frozen; 2],
}

fn apply(rows: &Tensor, [weight, bias]: &[Frozen; 2]) -> Tensor {
    rows.linear(weight, Some(&**bias))
}

impl Books {
    pub(super) fn new(weights: &Weights<'_>, config: &Config) -> Self {
        let (weights, width) = (weights.exact(), config.codec_latent_dim);
        let size = |index| {
            if index == 0 { config.codebook_size } else { config.codec_residual_codebook_size }
        };
        let book = |index: i64| {
            let weights = match index {
                0 => weights.under("semantic_quantizer.quantizers.0"),
                _ => weights.under("quantizer.quantizers").under(index - 1),
            };
            let projection = |name, inputs, outputs| {
                let (part, shape) = (weights.under(name), [outputs, inputs, 1]);
                let kernel = folded(&part, shape);
                [
                    weights.derive(|| kernel.squeeze_dim(2)).into(),
                    part.get("bias", &[outputs]).into(),
                ]
            };
            Book {
                entries: weights.get("codebook.weight", &[size(index), ENTRY_WIDTH]).into(),
                narrow: projection("in_proj", width, ENTRY_WIDTH),
                widen: projection("out_proj", ENTRY_WIDTH, width),
            }
        };
        let books: Vec<Book> = (0..config.num_codebooks).map(book).collect();
        let all = |part: fn(&Book) -> &Tensor| Vec::from_iter(books.iter().map(part));
        let (entries, bounds, weight, bias) = weights.derive(|| {
            let sizes =
                weights.backend.upload_slice(&Vec::from_iter((0..config.num_codebooks).map(size)));
            let ends = sizes.cumsum(0, None);
            (
                Tensor::cat(&all(|it| &it.entries), 0),
                Tensor::stack(&[&ends - sizes, ends - 1], 0),
                Tensor::cat(&all(|it| &it.widen[0]), 1),
                Tensor::stack(&all(|it| &it.widen[1]), 0).sum_dim_intlist(0, false, None),
            )
        });
        Self {
            books,
            entries: entries.into(),
            bounds: bounds.into(),
            widen: [weight.into(), bias.into()],
        }
    }

    /// `codes` is frames × books. The model may choose codes past a book's end, which mean its last.
    pub(super) fn latent(&self, codes: &Tensor) -> Tensor {
        let rows = (codes + self.bounds.get(0)).minimum(&self.bounds.get(1)).flatten(0, 1);
        apply(&self.entries.index_select(0, &rows).view([codes.size()[0], -1]), &self.widen)
    }

    pub(super) fn codes(&self, latent: &Tensor) -> Tensor {
        let mut left = latent.to_kind(Kind::Float);
        let nearest = |Book { entries, narrow, widen }: &Book| {
            let lengths = entries.norm_scalaropt_dim(2, 1, false).clamp_min(1e-12);
            let codes = (apply(&left, narrow).matmul(&entries.tr()) / lengths).argmax(1, false);
            left = &left - apply(&entries.index_select(0, &codes), widen);
            codes
        };
        Tensor::stack(&Vec::from_iter(self.books.iter().map(nearest)), 1)
    }
}
