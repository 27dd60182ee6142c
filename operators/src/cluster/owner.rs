//! Tells whether a loopback connection comes from the user who owns this process.
//!
//! Linux lists every TCP socket with the user who made it. A client's end of a loopback connection
//! is in that list too, so the client needs no secret, file or setting to show who it is.

use std::fs::{self, File};
use std::io::{self, BufRead, BufReader};
use std::net::{IpAddr, SocketAddr};

/// A client with an IPv6 socket can reach an IPv4 address, so both are searched.
const SOCKET_TABLES: [&str; 2] = ["/proc/net/tcp", "/proc/net/tcp6"];
const ESTABLISHED: &str = "01";
/// A table may skip a line if other sockets come and go while it is read.
const SEARCHES: usize = 3;

/// The user who owns this process.
#[derive(Clone, Copy)]
pub(super) struct Owner {
    uid: u32,
}

impl Owner {
    /// `None` if this system can't tell the owner's connections from other users'.
    pub(super) fn of_this_process() -> Option<Self> {
        File::open(SOCKET_TABLES[0]).ok()?;
        let uid = rustix::process::geteuid().as_raw();
        (!stands_for_other_users(uid)).then_some(Self { uid })
    }

    /// Whether the connection from `client` to `server` is the owner's. It blocks.
    pub(super) fn made(self, client: SocketAddr, server: SocketAddr) -> bool {
        let mut tables = SOCKET_TABLES.iter().cycle().take(SEARCHES * SOCKET_TABLES.len());
        tables.find_map(|table| find_user(table, client, server).ok()?) == Some(self.uid)
    }
}

/// Inside a user namespace, all the users outside it are shown as one and the same user.
fn stands_for_other_users(uid: u32) -> bool {
    let read = |path| fs::read_to_string(path).unwrap_or_default();
    let is_overflow = read("/proc/sys/kernel/overflowuid").trim().parse() == Ok(uid);
    is_overflow && !read("/proc/self/uid_map").split_whitespace().eq(["0", "0", "4294967295"])
}

fn find_user(table: &str, client: SocketAddr, server: SocketAddr) -> io::Result<Option<u32>> {
    for line in BufReader::new(File::open(table)?).lines() {
        if let Some(uid) = user_of(&line?, client, server) {
            return Ok(Some(uid));
        }
    }
    Ok(None)
}

/// The user of the socket on this line of a table, if it is the client's end of the connection.
fn user_of(line: &str, client: SocketAddr, server: SocketAddr) -> Option<u32> {
    let fields: Vec<&str> = line.split_whitespace().collect();
    let [_, local, remote, state, _, _, _, uid, _, inode, ..] = fields[..] else { return None };
    // A socket that its process has closed is listed as root's, whoever made it.
    let is_open = state == ESTABLISHED && inode != "0";
    (is_open && is_address(local, client)? && is_address(remote, server)?)
        .then(|| uid.parse().ok())?
}

/// A table has the port in hexadecimal, after the address as 32-bit words in the machine's order.
fn is_address(listed: &str, address: SocketAddr) -> Option<bool> {
    let (words, port) = listed.split_once(':')?;
    let mut bytes = Vec::new();
    for at in (0..words.len()).step_by(8) {
        bytes.extend(u32::from_str_radix(words.get(at..at + 8)?, 16).ok()?.to_ne_bytes());
    }
    let ip = match <[u8; 4]>::try_from(&bytes[..]) {
        Ok(v4) => IpAddr::from(v4),
        Err(_) => IpAddr::from(<[u8; 16]>::try_from(&bytes[..]).ok()?),
    };
    let is_same_port = u16::from_str_radix(port, 16).ok()? == address.port();
    Some(is_same_port && ip.to_canonical() == address.ip().to_canonical())
}

#[cfg(all(test, target_os = "linux"))]
mod tests {
    use std::net::{TcpListener, TcpStream};

    use super::*;

    #[test]
    fn only_an_open_connection_of_the_owners_is_the_owners() {
        let listener = TcpListener::bind("127.0.0.1:0").unwrap();
        let server = listener.local_addr().unwrap();
        let socket = TcpStream::connect(server).unwrap();
        let (_accepted, client) = listener.accept().unwrap();
        let owner = Owner::of_this_process().unwrap();
        assert!(owner.made(client, server));
        assert!(!Owner { uid: owner.uid + 1 }.made(client, server));
        drop(socket);
        assert!(!owner.made(client, server) && !Owner { uid: 0 }.made(client, server));
    }
}
