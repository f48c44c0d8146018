use std::fmt;

/// What a program can do about an error.
#[derive(Clone, Copy, Debug, PartialEq, Eq, serde::Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum ErrorKind {
    BadRequest,
    /// A shorter prompt would do.
    ContextFull,
    /// The model was closed.
    Cancelled,
    DamagedFile,
    OutOfMemory,
    Failed,
}

/// A message of one line that names the cause.
#[derive(Clone, Debug, PartialEq)]
pub struct Error(pub(crate) String, pub(crate) ErrorKind);

impl Error {
    pub fn kind(&self) -> ErrorKind {
        self.1
    }

    pub(crate) fn about(self, subject: impl fmt::Display) -> Self {
        Self(format!("{subject}: {self}"), self.1)
    }
}

pub type Result<T> = std::result::Result<T, Error>;

impl fmt::Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        formatter.write_str(&self.0)
    }
}

impl std::error::Error for Error {}

/// A bad request, unless a kind comes first.
macro_rules! error {
    ($kind:ident: $($words:tt)*) => { $crate::Error(format!($($words)*), $crate::ErrorKind::$kind) };
    ($($words:tt)*) => { error!(BadRequest: $($words)*) };
}

macro_rules! bail {
    ($($words:tt)*) => { return Err(error!($($words)*)) };
}

macro_rules! ensure {
    ($condition:expr, $($words:tt)*) => { if !$condition { bail!($($words)*) } };
}

macro_rules! pattern {
    ($source:literal) => {{
        static COMPILED: std::sync::LazyLock<regex::Regex> =
            std::sync::LazyLock::new(|| regex::Regex::new($source).expect("a valid pattern"));
        &*COMPILED
    }};
}

/// A panic becomes an error. The locks are not poisoned by one, and what they guard is whole between statements.
pub fn catching<T>(work: impl FnOnce() -> Result<T>) -> Result<T> {
    std::panic::catch_unwind(std::panic::AssertUnwindSafe(work)).unwrap_or_else(|panic| {
        let words = panic.downcast_ref::<String>().map(String::as_str).or(panic.downcast_ref::<&str>().copied());
        bail!(Failed: "internal error: {}", words.unwrap_or("a panic"))
    })
}

pub const DEEP_STACK: usize = 64 << 20;

/// Templates and grammars recurse, and a host's threads may have little stack.
pub fn on_deep_stack<T: Send>(work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new().stack_size(DEEP_STACK).spawn_scoped(scope, || catching(work));
        thread
            .map_err(|cause| error!(OutOfMemory: "cannot start a thread: {cause}"))?
            .join()
            .expect("panics are caught")
    })
}
