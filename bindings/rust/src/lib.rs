//! A sandbox for one thread. It needs no root and no special kernel.
//!
//! ```
//! let size = threadbox::sandboxed("rpath", "reader", || std::fs::read("Cargo.toml").unwrap().len())?;
//! assert!(size > 0);
//! # Ok::<(), threadbox::Error>(())
//! ```

pub use tb_threadbox::{Error, Mechanism, mechanism, permissions, sandbox_ps};

/// Runs `work` on a new thread that has only `promises`, and waits for its result. A panic goes on
/// to the caller, and `work` does not run if the thread cannot be sandboxed.
pub fn sandboxed<T: Send>(
    promises: &str,
    label: &str,
    work: impl FnOnce() -> T + Send,
) -> Result<T, Error> {
    std::thread::scope(|scope| {
        let thread = std::thread::Builder::new()
            .spawn_scoped(scope, || permissions(promises, label, false).map(|_| work()))?;
        thread.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic))
    })
}
