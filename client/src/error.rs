use tonic::Code;

#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The URL, key or certificate authority can't be used.
    #[error("{0}")]
    Config(String),
    #[error(
        "can't connect to {urls}: {cause}; check MAYFLY_URL and MAYFLY_CA, and that the fleet is running"
    )]
    Unreachable { urls: String, cause: String },
    #[error("the fleet at {urls} is still unavailable after {seconds} s: {cause}")]
    Unavailable { urls: String, seconds: u64, cause: String },
    /// The fleet's final answer, in its own words. Escape them before they reach a terminal.
    #[error("{message}")]
    Refused {
        code: Code,
        message: String,
        /// Which of a new batch's shapes is at fault.
        shape: Option<usize>,
    },
    /// The client answers this itself, by choosing a region.
    #[error("the fleet has several regions, and none has been chosen")]
    Unplaced,
    #[error(transparent)]
    Io(#[from] std::io::Error),
    #[error("the fleet broke the protocol: {0}")]
    Protocol(String),
    #[error("the command has no more events")]
    Finished,
}
