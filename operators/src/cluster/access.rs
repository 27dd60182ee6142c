//! Whom a worker serves: those who have its token or, if it has none, only the user who started it.

use std::io;
use std::net::SocketAddr;

use futures::channel::mpsc;
use futures::{Stream, StreamExt, TryStreamExt, future};
use tokio::net::TcpStream;
use tonic::codegen::http::HeaderValue;
use tonic::{Request, Status};

use super::WRONG_TOKEN;
use super::connection::bearer;
use super::options::WorkerOptions;
use super::owner::Owner;
use crate::error::{Error, Result};

pub(super) const NOT_THE_OWNER: &str = "it serves only the user who started it; to share it, start it with a secret in PIPELINE_TOKEN, and give its clients the same";
const CONNECTIONS_CHECKED_AT_ONCE: usize = 8;

#[derive(Clone)]
pub(super) enum Access {
    /// Each request must have this header.
    Token(HeaderValue),
    /// Each connection must be this user's.
    Owner(Owner),
}

impl Access {
    /// # Errors
    /// If these options would leave a worker on `address` open to others.
    pub(super) fn new(address: SocketAddr, options: &WorkerOptions) -> Result<Self> {
        let variable = WorkerOptions::TOKEN_VARIABLE;
        let token = options.token.as_deref().filter(|token| !token.trim().is_empty());
        if !address.ip().is_loopback() {
            let is_private = options.tls.is_some() || options.trusts_network;
            let needs = [
                token.is_none().then(|| format!("a secret in {variable}")),
                options.allowed_paths.is_empty().then(|| "at least one --allow-path".into()),
                (!is_private).then(|| {
                    "TLS (--tls-cert and --tls-key), or --trusted-network if nobody else can read or change its traffic".into()
                }),
            ];
            let needs: Vec<String> = needs.into_iter().flatten().collect();
            if !needs.is_empty() {
                return Err(Error::Settings(format!(
                    "a worker reads and writes files for its clients, so on {address} it needs {}",
                    needs.join(", and ")
                )));
            }
        }
        match token {
            Some(token) => bearer(token).map(Self::Token),
            None => Owner::of_this_process().map(Self::Owner).ok_or_else(|| {
                Error::Settings(format!(
                    "this system doesn't say which user a connection comes from, so a worker needs a secret in {variable}, and its clients the same"
                ))
            }),
        }
    }

    /// The connections that may be served. The others are sent to `strangers`.
    pub(super) fn admit(
        self,
        incoming: impl Stream<Item = io::Result<TcpStream>>,
        strangers: mpsc::UnboundedSender<io::Result<TcpStream>>,
    ) -> impl Stream<Item = io::Result<TcpStream>> {
        let check = move |socket| self.clone().check_connection(socket);
        let checked = incoming.map_ok(check).try_buffer_unordered(CONNECTIONS_CHECKED_AT_ONCE);
        checked.filter_map(move |checked| {
            future::ready(match checked {
                Ok(Connection::Admitted(socket)) => Some(Ok(socket)),
                Ok(Connection::Stranger(socket)) => {
                    _ = strangers.unbounded_send(Ok(socket));
                    None
                }
                Err(error) => Some(Err(error)),
            })
        })
    }

    async fn check_connection(self, socket: TcpStream) -> io::Result<Connection> {
        let Self::Owner(owner) = self else { return Ok(Connection::Admitted(socket)) };
        let (Ok(client), Ok(server)) = (socket.peer_addr(), socket.local_addr()) else {
            return Ok(Connection::Stranger(socket));
        };
        let is_owners = tokio::task::spawn_blocking(move || owner.made(client, server)).await?;
        Ok(if is_owners { Connection::Admitted(socket) } else { Connection::Stranger(socket) })
    }

    /// Checks a request on a connection that was admitted.
    pub(super) fn authorize(
        &self,
        request: Request<()>,
    ) -> std::result::Result<Request<()>, Status> {
        let Self::Token(expected) = self else { return Ok(request) };
        let expected = expected.as_bytes();
        let given = request.metadata().get("authorization");
        let given = given.map_or(&[][..], |value| value.as_bytes());
        // No early exit, so that timing says nothing about the token.
        let difference = given.iter().zip(expected).fold(0, |bits, (a, b)| bits | (a ^ b));
        if given.len() == expected.len() && difference == 0 {
            return Ok(request);
        }
        Err(Status::unauthenticated(WRONG_TOKEN))
    }
}

enum Connection {
    Admitted(TcpStream),
    Stranger(TcpStream),
}
