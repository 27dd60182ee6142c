//! `pipeline worker`.

use std::net::{SocketAddr, ToSocketAddrs};
use std::path::PathBuf;

use anyhow::Result;
use clap::Args;
use pipeline_operators::{ModelSpec, Worker, WorkerOptions};
use pipeline_settings::{Threads, token};

/// Decode, run models and write shards for clients that name this process in --cluster
#[derive(Args)]
#[command(allow_negative_numbers = true)]
#[command(after_help = "\
A worker serves only the user who started it or, if PIPELINE_TOKEN holds a secret, whoever has that. \
Off loopback it needs that secret, --allow-path and TLS.

Examples:
  pipeline worker --listen 127.0.0.1:50051
  PIPELINE_TOKEN=… pipeline worker --listen 0.0.0.0:50051 --allow-path /data --allow-path s3://speech \\
    --tls-cert worker.pem --tls-key worker.key")]
pub(crate) struct Arguments {
    /// Where to listen; port 0 picks a free one
    #[arg(long, value_name = "HOST:PORT", default_value = "127.0.0.1:50051", value_parser = parse_address)]
    listen: SocketAddr,
    /// Decode threads [default: one for each core]
    #[arg(long, value_name = "N")]
    threads: Option<Threads>,
    /// Read and write only under this folder or s3:// prefix; may be repeated
    #[arg(long, value_name = "DIR")]
    allow_path: Vec<PathBuf>,
    /// Run this model for clients; may be repeated [default: any, or none if there is an --allow-path]
    #[arg(long, value_name = "MODEL")]
    allow_model: Vec<String>,
    /// Run the Python functions and classes that clients send; --allow-path does not confine them
    #[arg(long)]
    allow_code: bool,
    /// Serve TLS with this certificate chain, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_key")]
    tls_cert: Option<PathBuf>,
    /// The certificate's private key, as PEM
    #[arg(long, value_name = "FILE", requires = "tls_cert")]
    tls_key: Option<PathBuf>,
    /// Serve off loopback without TLS, on a trusted network whose traffic nobody else can read or change
    #[arg(long, conflicts_with = "tls_cert")]
    trusted_network: bool,
    /// Exit when standard input closes, as it does when the parent process dies
    #[arg(long)]
    exit_with_stdin: bool,
}

pub(crate) fn run(arguments: Arguments) -> Result<()> {
    if arguments.exit_with_stdin {
        pipeline_runtime::trace::join("worker");
        pipeline_bench::exit_when_stdin_closes(|| ());
    }
    let mut options = WorkerOptions::default();
    options.threads = arguments.threads.map(usize::from);
    options.token = token();
    options.allowed_paths = arguments.allow_path;
    options.allowed_models =
        arguments.allow_model.iter().map(|name| ModelSpec::new(name).name).collect();
    options.allows_code = arguments.allow_code;
    options.tls = arguments.tls_cert.zip(arguments.tls_key);
    options.trusts_network = arguments.trusted_network;
    let mut runtime = tokio::runtime::Builder::new_multi_thread();
    if let Some(threads) = options.threads {
        runtime.worker_threads(threads.div_ceil(2));
    }
    runtime.enable_all().build()?.block_on(async {
        let worker = Worker::bind(arguments.listen, options).await?;
        crate::print(&format!("listening on {}", worker.url()))?;
        Ok(worker.serve().await?)
    })
}

fn parse_address(text: &str) -> Result<SocketAddr, String> {
    let mut addresses = text
        .trim_start_matches("http://")
        .trim_start_matches("https://")
        .to_socket_addrs()
        .map_err(|error| format!("expected HOST:PORT ({error})"))?;
    addresses.next().ok_or_else(|| "the host has no address".into())
}
