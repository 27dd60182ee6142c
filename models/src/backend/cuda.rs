//! Safe calls into `shim.cpp`. Like tch's, they panic if CUDA fails.

#![expect(unsafe_code, reason = "it calls C++")]

use std::collections::HashMap;
use std::ffi::{CStr, CString, c_char, c_void};
use std::ptr::null_mut;
use std::sync::{LazyLock, Mutex};

use tch::Tensor;
use torch_sys::C_tensor;

/// The first with asynchronous copies into shared memory, and with bf16.
const AMPERE: i32 = 80;
/// See `await_inputs` in `common.cu`.
const HOPPER: i32 = 90;

type Fault = *const c_char;

unsafe extern "C" {
    safe fn shim_use_new_stream(device: i32) -> Fault;
    safe fn shim_record_event(event: &mut *mut c_void, is_timed: bool) -> Fault;
    fn shim_time_events(start: *mut c_void, end: *mut c_void, milliseconds: &mut f32) -> Fault;
    fn shim_await_event(event: *mut c_void) -> Fault;
    fn shim_free_event(event: *mut c_void) -> Fault;
    safe fn shim_describe(device: i32, arch: &mut i32, cores: &mut i32, free: &mut usize) -> Fault;
    safe fn shim_bytes_per_s(device: i32, rate: &mut f64) -> Fault;
    safe fn shim_peak_bytes(device: i32, resets: bool, bytes: &mut i64) -> Fault;
    safe fn shim_leave_no_gaps() -> Fault;
    fn shim_linear_gelu(
        out: *mut C_tensor,
        input: *const C_tensor,
        weight: *const C_tensor,
        bias: *const C_tensor,
    ) -> Fault;
    safe fn shim_begin_graph(graph: &mut *mut c_void) -> Fault;
    fn shim_end_graph(graph: *mut c_void) -> Fault;
    fn shim_replay_graph(graph: *mut c_void) -> Fault;
    fn shim_free_graph(graph: *mut c_void) -> Fault;
    fn shim_compile(
        source: *const c_char,
        name: *const c_char,
        capability: i32,
        shared_bytes: i32,
        kernel: Option<&mut usize>,
    ) -> Fault;
    fn shim_launch(
        kernel: usize,
        grid: &[u32; 3],
        threads: u32,
        shared_bytes: i32,
        starts_early: bool,
        arguments: *const *const u64,
    ) -> Fault;
}

fn check(fault: Fault) {
    // SAFETY: the shim returns a C string that lasts until this thread's next call.
    assert!(fault.is_null(), "{}", unsafe { CStr::from_ptr(fault) }.to_string_lossy());
}

#[derive(Debug, Clone, Copy, Default)]
pub(crate) struct Gpu {
    pub(crate) index: i32,
    /// 90 for an H100.
    pub(crate) capability: i32,
    pub(crate) processors: i32,
    /// Whether ours run on it.
    pub(crate) has_kernels: bool,
    /// Whether four warps can multiply together, as only Hopper's do.
    pub(crate) has_warpgroups: bool,
    /// When it was described.
    pub(crate) free_bytes: usize,
}

impl Gpu {
    pub(crate) fn describe(index: usize) -> Self {
        let mut gpu = Self { index: index as i32, ..Self::default() };
        let Self { index, capability, processors, free_bytes, .. } = &mut gpu;
        check(shim_describe(*index, capability, processors, free_bytes));
        Self {
            has_kernels: gpu.capability >= AMPERE,
            has_warpgroups: gpu.capability == HOPPER,
            ..gpu
        }
    }

    /// Gives this thread a stream of its own. Graphs can't be captured on the default one.
    pub(crate) fn use_new_stream(self) {
        check(shim_use_new_stream(self.index));
    }

    /// Has the allocator map memory by the page from now on, so that little of it is lost in gaps.
    pub(crate) fn leave_no_gaps(self) {
        check(shim_leave_no_gaps());
    }

    /// Its memory's nominal bandwidth.
    pub(crate) fn bytes_per_s(self) -> f64 {
        let mut rate = 0.0;
        check(shim_bytes_per_s(self.index, &mut rate));
        rate
    }

    pub(crate) fn peak_bytes(self, resets: bool) -> u64 {
        let mut bytes = 0;
        check(shim_peak_bytes(self.index, resets, &mut bytes));
        bytes as u64
    }
}

/// A linear layer that ends in the tanh form of GELU, as one product of cuBLAS's.
pub(crate) fn linear_gelu(input: &Tensor, [weight, bias]: [&Tensor; 2]) -> Tensor {
    let mut out =
        input.new_empty([input.size()[0], weight.size()[0]], (input.kind(), input.device()));
    // SAFETY: each is the address of a tensor of libtorch's, which checks their shapes.
    check(unsafe {
        shim_linear_gelu(out.as_mut_ptr(), input.as_ptr(), weight.as_ptr(), bias.as_ptr())
    });
    out
}

/// A point in this thread's stream.
pub(crate) struct Event(*mut c_void);

impl Event {
    /// After all that has been queued so far.
    pub(crate) fn now() -> Self {
        Self::record(false)
    }

    pub(super) fn record(is_timed: bool) -> Self {
        let mut event = null_mut();
        check(shim_record_event(&mut event, is_timed));
        Self(event)
    }

    /// Both must be timed. It waits for this one.
    pub(super) fn seconds_since(&self, start: &Self) -> f64 {
        let mut milliseconds = 0.0;
        self.wait();
        // SAFETY: events live until `drop`.
        check(unsafe { shim_time_events(start.0, self.0, &mut milliseconds) });
        f64::from(milliseconds) / 1e3
    }

    pub(crate) fn wait(&self) {
        // SAFETY: the event lives until `drop`.
        check(unsafe { shim_await_event(self.0) });
    }
}

impl Drop for Event {
    fn drop(&mut self) {
        // SAFETY: nothing uses it again.
        unsafe { shim_free_event(self.0) };
    }
}

/// Recorded kernels. The tensors that they were given must outlive it.
pub(crate) struct Graph(*mut c_void);

impl Graph {
    /// Records `work` without running it. It must have run before, so that it loads nothing.
    pub(crate) fn capture(work: impl FnOnce()) -> Self {
        static ONE_AT_A_TIME: Mutex<()> = Mutex::new(());
        let (_turn, mut graph) = (ONE_AT_A_TIME.lock(), null_mut());
        check(shim_begin_graph(&mut graph));
        work();
        // SAFETY: the graph was made just above.
        check(unsafe { shim_end_graph(graph) });
        Self(graph)
    }

    pub(crate) fn replay(&self) {
        // SAFETY: the graph lives until `drop`.
        check(unsafe { shim_replay_graph(self.0) });
    }
}

impl Drop for Graph {
    fn drop(&mut self) {
        // SAFETY: nothing uses it again.
        unsafe { shim_free_graph(self.0) };
    }
}

/// A kernel's source, and the constants that it is compiled with.
#[derive(Clone, PartialEq, Eq, Hash)]
pub(crate) struct Kernel {
    pub(crate) name: &'static str,
    pub(crate) sources: Vec<&'static str>,
    pub(crate) constants: Vec<(&'static str, i64)>,
    pub(crate) threads: u32,
    pub(crate) shared_bytes: i32,
}

/// Every parameter of a kernel is a pointer or a `long long`.
pub(crate) enum Argument<'a> {
    Tensor(&'a Tensor),
    /// One whose strides the caller has checked.
    Strided(&'a Tensor),
    Null,
    Number(i64),
}

impl Kernel {
    /// Loads it into `handle` if there is one. Compiling alone needs no GPU.
    pub(crate) fn compile(&self, gpu: Gpu, handle: Option<&mut usize>) {
        let constants =
            self.constants.iter().copied().chain([("HAS_WARPGROUPS", gpu.has_warpgroups.into())]);
        let defines = constants.map(|(name, value)| format!("#define {name} {value}\n"));
        let source = defines.collect::<String>() + &self.sources.concat();
        let [source, name] = [&source, self.name].map(|it| CString::new(it).expect("it is text"));
        // SAFETY: both are C strings.
        check(unsafe {
            shim_compile(source.as_ptr(), name.as_ptr(), gpu.capability, self.shared_bytes, handle)
        });
    }

    /// Queues it on this thread's stream. [`crate::kernels`] checks the tensors' shapes.
    pub(crate) fn launch(self, gpu: Gpu, grid: [i64; 3], arguments: &[Argument<'_>]) {
        type Key = (&'static str, Vec<(&'static str, i64)>, bool);
        static LOADED: LazyLock<Mutex<HashMap<Key, usize>>> = LazyLock::new(Mutex::default);
        let mut loaded = LOADED.lock().expect("a failed compilation ends the process");
        let handle = *loaded
            .entry((self.name, self.constants.clone(), gpu.has_warpgroups))
            .or_insert_with(|| {
                let mut handle = 0;
                self.compile(gpu, Some(&mut handle));
                handle
            });
        drop(loaded);
        let value = |argument: &Argument<'_>| match *argument {
            Argument::Tensor(tensor) => {
                assert!(tensor.is_contiguous() && tensor.device().is_cuda());
                tensor.data_ptr() as u64
            }
            Argument::Strided(tensor) => tensor.data_ptr() as u64,
            Argument::Null => 0,
            Argument::Number(number) => number as u64,
        };
        let values: Vec<u64> = arguments.iter().map(value).collect();
        let addresses: Vec<*const u64> = values.iter().map(std::ptr::from_ref).collect();
        let grid = grid.map(|blocks| blocks as u32);
        // SAFETY: the launch copies the values, and the stream's order keeps tensors allocated.
        check(unsafe {
            shim_launch(
                handle,
                &grid,
                self.threads,
                self.shared_bytes,
                gpu.capability >= HOPPER,
                addresses.as_ptr(),
            )
        });
    }
}
