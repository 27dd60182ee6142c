#![expect(unsafe_code, reason = "tch can't know that a tensor is never written")]

use std::ops::Deref;

use tch::Tensor;

/// A weight, which streams share. Nothing may write to it, nor to a view of it.
pub(crate) struct Frozen(Tensor);

// SAFETY: libtorch lets any number of threads read a tensor.
unsafe impl Sync for Frozen {}

impl From<Tensor> for Frozen {
    fn from(tensor: Tensor) -> Self {
        Self(tensor)
    }
}

impl Deref for Frozen {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}
