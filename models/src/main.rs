//! `pipeline-models`: the only process that links libtorch. `pipeline` starts it.
//!
//! tch reports a fault, such as running out of memory, by panicking. The device's state is then
//! unknown, so the engine is told and the process ends.

mod audio8;
mod backend;
mod cpu;
mod family;
mod generate;
mod irodori;
mod kernels;
mod layers;
mod limits;
mod options;
mod probe;
mod rows;
#[cfg(test)]
mod testing;
mod tokenizer;
mod vibevoice;
mod voices;
mod wan;
mod wav2vec2;
mod weights;
mod whisper;
mod words;

use std::os::fd::AsFd;
use std::process::ExitCode;
use std::sync::{Arc, OnceLock, mpsc};

use anyhow::{Context, Result, bail};
use pipeline_stage::ModelSpec;
use pipeline_stage::protocol::{Reply, Request, VERSION};
use pipeline_stage::serve::Server;
use serde_json::json;

use crate::backend::cuda::Gpu;
use crate::family::{Family, Loaded};
use crate::weights::Heartbeat;

/// How libtorch, CUDA, cuBLAS and cuDNN say it.
const OUT_OF_MEMORY: [&str; 4] =
    ["out of memory", "can't allocate memory", "ALLOC_FAILED", "ALLOCATION_FAILED"];

fn main() -> ExitCode {
    let arguments: Vec<String> = std::env::args().skip(1).collect();
    let result = match arguments.iter().map(String::as_str).collect::<Vec<_>>()[..] {
        ["serve"] => serve(),
        ["info"] => {
            let capabilities =
                (0..tch::Cuda::device_count() as usize).map(|it| Gpu::describe(it).capability);
            let (gpus, has_cuda) = (capabilities.collect::<Vec<_>>(), cfg!(with_cuda));
            println!("{}", json!({"protocol": VERSION, "has_cuda": has_cuda, "gpus": gpus}));
            Ok(())
        }
        ["check", name] => check(name),
        ["fetch"] => pipeline_vad::WEIGHTS.read(&|| ()).map(drop).map_err(Into::into),
        ["needs"] => estimate_memory(),
        _ => Err(anyhow::anyhow!("pipeline runs this program itself; try `pipeline doctor`")),
    };
    result.map_or_else(
        |error| {
            eprintln!("{error:#}");
            ExitCode::FAILURE
        },
        |()| ExitCode::SUCCESS,
    )
}

fn check(name: &str) -> Result<()> {
    let (what, warning) = (Family::of(name, &weights::no_heartbeat())?.check)(name)?;
    println!("{}", json!({"what": what, "warning": warning}));
    Ok(())
}

/// The spec may hold secrets, so it comes on standard input, where other users can't see it.
fn estimate_memory() -> Result<()> {
    let spec: ModelSpec = serde_json::from_reader(std::io::stdin())?;
    let family = Family::of(&spec.name, &weights::no_heartbeat())?;
    println!("{}", json!((family.estimate_memory)(&spec)?));
    Ok(())
}

fn give_up(server: &Server, cause: &str) -> ! {
    let is_out_of_memory = OUT_OF_MEMORY.iter().any(|words| cause.contains(words));
    server.reply(&Reply::Fatal { cause: cause.into(), is_out_of_memory });
    leave()
}

/// Ends at once. libtorch's destructors would pull its state from under the other threads.
fn leave() -> ! {
    _ = rustix::process::kill_process(rustix::process::getpid(), rustix::process::Signal::KILL);
    std::process::abort()
}

fn serve() -> Result<()> {
    let server = Server::new(std::io::stdin().as_fd().try_clone_to_owned()?.into());
    let reporter = Arc::clone(&server);
    std::panic::set_hook(Box::new(move |panic| {
        // libtorch follows its message with a C++ stack.
        let text = panic.payload_as_str().unwrap_or("it panicked");
        let text = text.split_once("Torch(\"").map_or(text, |(_, message)| message);
        give_up(
            &reporter,
            text.split("\\nException raised").next().unwrap_or(text).trim_end_matches("\")"),
        )
    }));
    let Err(error) = run(&server);
    give_up(&server, &format!("{error:#}"))
}

fn run(server: &Arc<Server>) -> Result<std::convert::Infallible> {
    let stale = "pipeline-models is from another release; run scripts/setup-models again";
    let Request::Load { protocol: VERSION, spec, threads } =
        server.first_request().context(stale)?
    else {
        bail!(stale)
    };
    let gpu = OnceLock::<Gpu>::new();
    let reporter = Arc::clone(server);
    let heartbeat: Heartbeat = Arc::new(move || reporter.heartbeat());
    tch::set_num_threads(threads as i32);
    rayon::ThreadPoolBuilder::new().num_threads(threads).build_global()?;
    std::thread::scope(|scope| {
        scope.spawn(|| {
            server.listen(|resets| gpu.get().map(|gpu| gpu.peak_bytes(resets)));
            leave()
        });
        let Loaded { info, backend, runs_on_rayon, new_stream } =
            Family::of(&spec.name, &heartbeat)
                .and_then(|family| (family.load)(&spec, threads, &heartbeat))
                .unwrap_or_else(|error| give_up(server, &format!("{error:#}")));
        backend.synchronize();
        backend.gpu.inspect(|&it| _ = gpu.set(it));
        let (new_stream, (ready, readied)) = (Arc::new(new_stream), mpsc::channel());
        // One at a time, since they capture graphs.
        for stream in 0..info.streams {
            let (new_stream, ready, share) =
                (Arc::clone(&new_stream), ready.clone(), threads / info.streams);
            scope.spawn(move || {
                // libtorch's threads spin after their work, which would slow our own kernels'.
                tch::set_num_threads(if runs_on_rayon { 1 } else { share.max(1) as i32 });
                backend.gpu.inspect(|gpu| gpu.use_new_stream());
                let _no_gradients = tch::no_grad_guard();
                let mut model = new_stream();
                _ = ready.send(());
                server.run(stream, &mut *model)
            });
            readied.recv()?;
            heartbeat();
        }
        server.reply(&Reply::Ready { info });
        loop {
            std::thread::park();
        }
    })
}
