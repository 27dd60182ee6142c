/// Why a clip gave no features. The caller knows the file and the row, and adds them.
#[derive(Debug, Clone, PartialEq, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The bytes are something else, or hold no sound.
    #[error("{0}")]
    NotAudio(String),
    /// The audio is in a form that we can't decode.
    #[error("unsupported audio: {0}")]
    Unsupported(String),
    /// The file ends before its header says it should.
    #[error("truncated: {0}")]
    Truncated(String),
    /// The file is damaged.
    #[error("corrupt audio: {0}")]
    Corrupt(String),
    /// The audio is past a stated limit.
    #[error("over a limit: {0}")]
    Limit(String),
    /// The clip lacks the span, the channel or the length that was asked for.
    #[error("{0}")]
    OutOfRange(String),
    /// The settings can't work, at all or at this clip's sample rate.
    #[error("{0}")]
    Settings(String),
    /// The storage failed while a [`Ranged`](crate::Ranged) file was being read.
    #[error("{0}")]
    Unreadable(String),
    /// The clip is to be streamed. [`Decoder::load_short`](crate::Decoder::load_short) gives
    /// `None` for this, so it reaches no caller.
    #[doc(hidden)]
    #[error("the clip is too long to hold")]
    TooLongToHold,
    /// The request's cancellation flag was set.
    #[error("cancelled")]
    Cancelled,
}

pub(crate) type Result<T> = std::result::Result<T, Error>;
