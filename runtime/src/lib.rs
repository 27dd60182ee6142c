//! What the engine runs on: the model pool, the scheduler, memory and tracing.
//!
//! None of it needs DataFusion, so its tests build quickly. It serves `pipeline-operators`, and is
//! no part of the stable interface.

#![forbid(unsafe_code)]

pub mod awake;
pub mod backlog;
pub mod budget;
pub mod buffers;
pub mod launch;
pub mod machine;
pub mod models;
pub mod process;
pub mod scheduler;
pub mod trace;

/// Takes what a user should hear about while work goes on.
pub type Notices = std::sync::Arc<dyn Fn(String) + Send + Sync>;
