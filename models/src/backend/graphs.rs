//! Runs a function of tensors as a CUDA graph, with one graph for each set of shapes.

use tch::Tensor;

use super::cuda::{Event, Graph};

/// Each holds its activations' memory.
const MOST_KEPT: usize = 8;

struct Captured<const N: usize> {
    graph: Graph,
    /// The graph's own inputs, and what each was last copied from.
    inputs: [(Tensor, Tensor); N],
    output: Tensor,
}

/// The graphs of one function on one stream.
#[derive(Default)]
pub(crate) struct Graphs<const N: usize> {
    /// The most recently used is last.
    kept: Vec<Captured<N>>,
}

impl<const N: usize> Graphs<N> {
    /// `work` must depend on nothing else that changes, and no input may ever be written to.
    /// The result lasts until the next call.
    pub(crate) fn run_if(
        &mut self,
        is_graphed: bool,
        inputs: [&Tensor; N],
        work: impl Fn([&Tensor; N]) -> Tensor,
    ) -> Tensor {
        if !is_graphed {
            return work(inputs);
        }
        let fits = |kept: &Captured<N>| {
            kept.inputs.iter().zip(inputs).all(|((own, _), given)| own.size() == given.size())
        };
        let Some(found) = self.kept.iter().position(fits) else {
            // This run also loads the kernels, which can't be done during a capture.
            let result = work(inputs);
            let inputs = inputs.map(|given| (given.copy(), given.shallow_clone()));
            let mut output = Tensor::new();
            let graph = Graph::capture(|| output = work(inputs.each_ref().map(|(own, _)| own)));
            if self.kept.len() == MOST_KEPT {
                // Its last replay may still be running.
                Event::now().wait();
                self.kept.remove(0);
            }
            self.kept.push(Captured { graph, inputs, output });
            return result;
        };
        self.kept[found..].rotate_left(1);
        let captured = self.kept.last_mut().expect("one was found");
        for ((own, source), given) in captured.inputs.iter_mut().zip(inputs) {
            if source.data_ptr() != given.data_ptr() {
                own.copy_(given);
                *source = given.shallow_clone();
            }
        }
        captured.graph.replay();
        captured.output.shallow_clone()
    }
}
