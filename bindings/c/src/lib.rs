//! The functions of `threadbox.h`, and those that the Python and Java libraries call.

mod java;

use std::{
    cell::RefCell,
    ffi::{CStr, CString, c_char, c_int},
    io::Write,
};

use tb_threadbox::Error;

thread_local! {
    static LAST_ERROR: RefCell<CString> = RefCell::default();
}

/// 0, or an errno. The message is kept for [`threadbox_last_error`].
fn status<T>(result: Result<T, Error>) -> c_int {
    let Err(error) = result else { return 0 };
    LAST_ERROR.set(CString::new(error.to_string()).unwrap_or_default());
    match error {
        Error::UnknownPromise(_) | Error::BadLabel => libc::EINVAL,
        Error::AlreadyDeclared => libc::EALREADY,
        Error::ListenerTaken => libc::EBUSY,
        Error::System(error) => {
            error.raw_os_error().filter(|&errno| errno != libc::EINVAL).unwrap_or(libc::ENOSYS)
        }
        _ => libc::ENOSYS,
    }
}

/// C callers often ignore a result, so a failure is printed too.
fn loudly(errno: c_int) -> c_int {
    if errno == 0 {
        return 0;
    }
    let _ = LAST_ERROR.with_borrow(|error| {
        writeln!(std::io::stderr(), "threadbox: error: {}", error.to_string_lossy())
    });
    // SAFETY: libc gives each thread an errno of its own.
    unsafe { *libc::__errno_location() = errno };
    -1
}

#[unsafe(no_mangle)]
pub extern "C" fn sandbox_ps() -> c_int {
    loudly(threadbox_prepare())
}

/// # Safety
/// Each pointer is null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn permissions(
    promises: *const c_char,
    name: *const c_char,
    complain: c_int,
) -> c_int {
    // SAFETY: the caller vouches for both.
    loudly(unsafe { threadbox_declare(promises, name, complain) })
}

#[unsafe(no_mangle)]
pub extern "C" fn threadbox_mechanism() -> *const c_char {
    tb_threadbox::mechanism().map_or(std::ptr::null(), |mechanism| mechanism.name().as_ptr())
}

/// As [`sandbox_ps`], but it returns an errno and prints nothing.
#[unsafe(no_mangle)]
pub extern "C" fn threadbox_prepare() -> c_int {
    status(tb_threadbox::sandbox_ps())
}

/// As [`permissions`], but it returns an errno and prints nothing.
///
/// # Safety
/// Each pointer is null or a string.
#[unsafe(no_mangle)]
pub unsafe extern "C" fn threadbox_declare(
    promises: *const c_char,
    name: *const c_char,
    complain: c_int,
) -> c_int {
    // SAFETY: the caller vouches for each that is not null.
    let string =
        |text: *const c_char| unsafe { if text.is_null() { c"" } else { CStr::from_ptr(text) } };
    let [promises, name] = [promises, name].map(string);
    status(tb_threadbox::permissions(&promises.to_string_lossy(), name.to_bytes(), complain != 0))
}

/// Why the calling thread's latest call failed. It is valid until the next one does.
#[unsafe(no_mangle)]
pub extern "C" fn threadbox_last_error() -> *const c_char {
    LAST_ERROR.with_borrow(|error| error.as_ptr())
}
