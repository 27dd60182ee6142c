//! Tells a fault of one file from a fault of the storage that holds it.

use std::io::{self, ErrorKind};
use std::time::Duration;

use rustix::io::Errno;

/// The kind of an outage that has no error number, such as S3's. Workers' replies keep it.
pub const OUTAGE: ErrorKind = ErrorKind::NetworkDown;
/// The kind of an outage that no wait will end, such as having no credentials.
pub const NOT_SET_UP: ErrorKind = ErrorKind::NotConnected;

/// A read that meets an outage is tried again after each of these, for 7 s in all.
pub(super) const RETRY_PAUSES: [Duration; 6] = [
    Duration::ZERO,
    Duration::from_millis(20),
    Duration::from_millis(200),
    Duration::from_secs(1),
    Duration::from_secs(2),
    Duration::from_secs(4),
];

/// What a failing disk, a network mount or an exhausted machine answers, whichever file is asked for.
const OUTAGE_NUMBERS: &[Errno] = &[
    Errno::IO,
    Errno::STALE,
    Errno::TIMEDOUT,
    Errno::AGAIN,
    Errno::BUSY,
    Errno::NODEV,
    Errno::NOLINK,
    Errno::NOMEM,
    Errno::NOBUFS,
    Errno::MFILE,
    Errno::NFILE,
    Errno::NOTCONN,
    Errno::SHUTDOWN,
    Errno::HOSTDOWN,
    Errno::HOSTUNREACH,
    Errno::NETDOWN,
    Errno::NETUNREACH,
    Errno::NETRESET,
    Errno::CONNABORTED,
    Errno::CONNREFUSED,
    Errno::CONNRESET,
    #[cfg(target_os = "linux")]
    Errno::COMM,
    #[cfg(target_os = "linux")]
    Errno::REMOTEIO,
    #[cfg(target_os = "linux")]
    Errno::NOMEDIUM,
    #[cfg(target_os = "linux")]
    Errno::KEYEXPIRED,
];

pub(super) const NO_SUCH_OBJECT: &str = "no such object";
pub(super) const NO_SUCH_BUCKET: &str = "no such bucket";
pub(super) const ACCESS_DENIED: &str = "access denied";
pub(super) const OBJECT_ARCHIVED: &str = "the object is archived";
pub(super) const REQUEST_REFUSED: &str = "S3 refused the request";
pub(super) const REQUESTS_FAILING: &str = "S3 requests keep failing";
/// How the error starts if files are missing or forbidden, and it is no fault of theirs.
pub const FILES_GONE: &str = "the storage seems to be away";

/// Whether the fault is the storage's or the machine's, and so says nothing about one file.
pub fn is_outage(error: &io::Error) -> bool {
    match Errno::from_io_error(error) {
        Some(number) => OUTAGE_NUMBERS.contains(&number),
        None => [OUTAGE, NOT_SET_UP].contains(&error.kind()),
    }
}

/// The kind under which an outage is passed on once it has become text. `None` for other faults.
pub fn outage_kind(error: &io::Error) -> Option<ErrorKind> {
    let is_not_set_up = error.raw_os_error().is_none() && error.kind() == NOT_SET_UP;
    is_outage(error).then_some(if is_not_set_up { NOT_SET_UP } else { OUTAGE })
}

/// Whether the file is missing or forbidden. Only other files can tell whose fault that is: see
/// [`Witnesses`](super::Witnesses).
pub fn is_unreachable(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::NotFound | ErrorKind::PermissionDenied | ErrorKind::NotADirectory
    )
}

/// Whether an error that has become text tells of an outage that may pass.
pub fn tells_of_outage(message: &str) -> bool {
    let phrases = [REQUESTS_FAILING, FILES_GONE];
    system_error_in(message).is_some_and(|error| is_outage(&error))
        || phrases.iter().any(|phrase| message.contains(phrase))
}

/// Whether an error that has become text tells of a file that is missing or forbidden.
pub fn tells_of_unreachable(message: &str) -> bool {
    let phrases = [NO_SUCH_OBJECT, NO_SUCH_BUCKET, ACCESS_DENIED, OBJECT_ARCHIVED, REQUEST_REFUSED];
    system_error_in(message).is_some_and(|error| is_unreachable(&error))
        || phrases.iter().any(|phrase| message.contains(phrase))
}

fn system_error_in(message: &str) -> Option<io::Error> {
    let (_, rest) = message.rsplit_once("(os error ")?;
    let (number, _) = rest.split_once(')')?;
    number.parse().ok().map(io::Error::from_raw_os_error)
}

/// Calls `again` while `first` and its successors are outages, with a pause before each call.
pub(super) fn retry_outage<T>(
    first: io::Result<T>,
    mut again: impl FnMut() -> io::Result<T>,
) -> io::Result<T> {
    let mut result = first;
    for pause in RETRY_PAUSES {
        if !result.as_ref().is_err_and(is_outage) {
            break;
        }
        std::thread::sleep(pause);
        result = again();
    }
    result
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn an_error_is_classed_the_same_once_it_is_text() {
        for number in 1..=133 {
            let error = io::Error::from_raw_os_error(number);
            let message = format!("line 3: /a/b (os error 1).wav: {error}");
            assert_eq!(tells_of_outage(&message), is_outage(&error), "{error}");
            assert_eq!(tells_of_unreachable(&message), is_unreachable(&error), "{error}");
            assert!(!(is_outage(&error) && is_unreachable(&error)), "{error}");
        }
    }

    #[test]
    fn a_mount_that_is_not_connected_may_come_back() {
        assert_eq!(outage_kind(&Errno::NOTCONN.into()), Some(OUTAGE));
        assert_eq!(outage_kind(&NOT_SET_UP.into()), Some(NOT_SET_UP));
        assert_eq!(outage_kind(&ErrorKind::OutOfMemory.into()), None);
    }
}
