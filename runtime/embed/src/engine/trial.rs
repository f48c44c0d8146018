//! Compiling a grammar cannot be stopped once it has begun, so it is tried where its time and memory can be bounded.

use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc;
use std::time::Duration;

use crate::Result;
use crate::error::DEEP_STACK;

const MAX_TIME: Duration = Duration::from_secs(3);

static OVERDUE: AtomicUsize = AtomicUsize::new(0); // threads that were given up on, and are still at work

/// None if it is too costly. Call it on a deep stack.
pub fn within_limits<T: Send + 'static>(work: impl Fn() -> T + Send + 'static) -> Result<Option<T>> {
    match child::finishes(&work) {
        Some(finishes) => Ok(finishes.then(work)),
        None => on_a_thread(work),
    }
}

/// Where there is no child to try it in, at most one such thread is left running.
fn on_a_thread<T: Send + 'static>(work: impl FnOnce() -> T + Send + 'static) -> Result<Option<T>> {
    ensure!(OVERDUE.load(Relaxed) == 0, Failed: "the constraint cannot be used: a too complex one is still being compiled");
    let (sender, receiver) = mpsc::channel();
    let thread = std::thread::Builder::new().stack_size(DEEP_STACK).spawn(move || sender.send(work()).ok());
    let thread = thread.map_err(|cause| error!(OutOfMemory: "cannot start a thread: {cause}"))?;
    let outcome = receiver.recv_timeout(MAX_TIME).ok();
    if outcome.is_none() {
        OVERDUE.fetch_add(1, Relaxed);
        std::thread::spawn(move || (thread.join().ok(), OVERDUE.fetch_sub(1, Relaxed)));
    }
    Ok(outcome)
}

#[cfg(unix)]
mod child {
    use std::io::{Read, Write};
    use std::os::unix::net::UnixStream;

    use super::MAX_TIME;

    const MAX_BYTES: u64 = 1 << 29;

    /// Whether a forked copy of this thread gets through the work. None if there can be no such copy.
    pub fn finishes<T>(work: &impl Fn() -> T) -> Option<bool> {
        let (mut ours, mut theirs) = UnixStream::pair().ok()?;
        ours.set_read_timeout(Some(5 * MAX_TIME)).ok()?; // its own limit is on processor time
        let most_data = data_bytes().map(|now| now + MAX_BYTES);
        // SAFETY: the child only computes and allocates, which the system's malloc allows after a fork. If another
        // thread held a lock that it needs, it waits until it is killed.
        let child = unsafe { libc::fork() };
        if child == 0 {
            limit_myself(most_data);
            let outcome = std::panic::catch_unwind(std::panic::AssertUnwindSafe(work));
            std::mem::forget((theirs.write_all(&[1]), outcome));
            unsafe { libc::_exit(0) }
        }
        drop(theirs);
        (child > 0).then(|| {
            let answer = ours.read_exact(&mut [0]);
            if answer.as_ref().is_err_and(|cause| cause.kind() == std::io::ErrorKind::WouldBlock) {
                unsafe { libc::kill(child, libc::SIGKILL) };
            }
            while unsafe { libc::waitpid(child, std::ptr::null_mut(), 0) } < 0 && is_interrupted() {}
            answer.is_ok()
        })
    }

    fn is_interrupted() -> bool {
        std::io::Error::last_os_error().kind() == std::io::ErrorKind::Interrupted
    }

    /// What counts against RLIMIT_DATA. Only Linux says, and only it holds that limit.
    fn data_bytes() -> Option<u64> {
        let pages: u64 = std::fs::read_to_string("/proc/self/statm").ok()?.split(' ').nth(5)?.parse().ok()?;
        Some(pages * unsafe { libc::sysconf(libc::_SC_PAGESIZE) } as u64)
    }

    /// Passing a limit ends it in silence, and not through the host's handlers.
    fn limit_myself(most_data: Option<u64>) {
        let limits = [(libc::RLIMIT_CORE, Some(0)), (libc::RLIMIT_CPU, Some(MAX_TIME.as_secs()))];
        for (kind, most) in limits.into_iter().chain([(libc::RLIMIT_DATA, most_data)]) {
            if let Some(most) = most {
                unsafe { libc::setrlimit(kind, &libc::rlimit { rlim_cur: most, rlim_max: most }) };
            }
        }
        for signal in [libc::SIGABRT, libc::SIGBUS, libc::SIGINT, libc::SIGSEGV, libc::SIGTERM, libc::SIGXCPU] {
            unsafe { libc::signal(signal, libc::SIG_DFL) };
        }
        unsafe { libc::close(libc::STDERR_FILENO) };
    }
}

#[cfg(not(unix))]
mod child {
    pub fn finishes<T>(_: &impl Fn() -> T) -> Option<bool> {
        None
    }
}
