//! The settings of a worker.

use std::path::PathBuf;

use crate::step::Steps;

/// How a [`Worker`](crate::Worker) runs, and for whom.
#[derive(Clone, Default)]
#[non_exhaustive]
pub struct WorkerOptions {
    /// Decode threads; one for each core if `None`.
    pub threads: Option<usize>,
    /// A secret that clients must present. Required off loopback, and on systems other than Linux.
    /// With none, it serves only the user who owns this process.
    pub token: Option<String>,
    /// The only folders and `s3://` prefixes that it reads and writes, if any are given.
    /// Required off loopback.
    pub allowed_paths: Vec<PathBuf>,
    /// The only models that it runs, if any are given or if there are `allowed_paths`.
    pub allowed_models: Vec<String>,
    /// Runs the Python functions and classes that clients send, which no other option confines.
    pub allows_code: bool,
    /// PEM files with its certificate chain and its private key, to serve TLS.
    /// Required off loopback, unless it `trusts_network`.
    pub tls: Option<(PathBuf, PathBuf)>,
    /// Says that nobody else can read or change its traffic, so that it needs no TLS.
    pub trusts_network: bool,
    /// The steps of your own that it runs.
    pub steps: Steps,
}

impl WorkerOptions {
    /// The environment variable from which the `pipeline` command takes the token.
    pub const TOKEN_VARIABLE: &str = pipeline_flow::Credentials::TOKEN_VARIABLE;
}
