//! The machine that a benchmark or a job ran on, as its record describes it.

use std::sync::LazyLock;

use serde::{Deserialize, Serialize};
use sysinfo::{CpuRefreshKind, MemoryRefreshKind, RefreshKind, System};

/// A processor, its memory and its system.
#[derive(Debug, Clone, Serialize, Deserialize)]
pub struct Machine {
    /// The processor's name.
    pub cpu: String,
    /// The cores that this process may use.
    pub cores: usize,
    /// The vector instructions that decoding uses on it.
    pub simd: String,
    /// All of its memory.
    pub memory_bytes: u64,
    /// The kernel's version and the architecture.
    pub os: String,
}

impl Machine {
    /// The machine that this process runs on.
    pub fn this() -> Self {
        static THIS: LazyLock<Machine> = LazyLock::new(Machine::examine);
        THIS.clone()
    }

    fn examine() -> Self {
        let wanted = RefreshKind::nothing()
            .with_cpu(CpuRefreshKind::nothing())
            .with_memory(MemoryRefreshKind::everything());
        let system = System::new_with_specifics(wanted);
        Self {
            cpu: system.cpus().first().map_or("unknown", |cpu| cpu.brand()).into(),
            cores: std::thread::available_parallelism().map_or(1, |cores| cores.get()),
            simd: pipeline_audio::simd_level(),
            memory_bytes: system.total_memory(),
            os: format!("{} {}", System::kernel_long_version(), std::env::consts::ARCH),
        }
    }
}
