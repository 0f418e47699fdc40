//! A filter on one thread, and the handler that reports its traps.

use std::{
    cell::Cell,
    ffi::{CStr, OsStr, c_void},
    io::Write,
    os::unix::ffi::OsStrExt,
    sync::OnceLock,
};

use nix::sys::signal::{SaFlags, SigAction, SigHandler, SigSet, Signal::SIGSYS, sigaction};
use tb_abi::{promise::Promises, spec::COMPAT, threadbox::Label};
use tb_policy::{
    Syscall,
    filter::{Filter, NATIVE_ARCHITECTURE},
};

use crate::{Error, filters, filters::TRAP_MARK, notice::Notice};

/// Stand for the process's and the thread's ids in a filter that is compiled once for all threads.
const PLACEHOLDERS: [u32; 2] = [0x7fff_fff1, 0x7fff_fff2];

thread_local! {
    static LABEL: Cell<Label> = const { Cell::new(Label([[0; 3]; _])) };
}

static FORMER_HANDLER: OnceLock<nix::Result<SigAction>> = OnceLock::new();

/// `siginfo_t`, as SIGSYS fills it.
#[repr(C)]
struct Trap {
    signal: i32,
    data: u32,
    code: i32,
    address: u64,
    call: u32,
    architecture: u32,
}

/// Fails the call, and returns true, if it is one that libc makes by itself and does without.
fn refuse_quietly(call: Syscall, registers: &mut [i64; 23]) -> bool {
    let path = registers[libc::REG_RSI as usize] as *const libc::c_char;
    let is_open = call.number() == libc::SYS_openat as u32 && !call.is_compat() && !path.is_null();
    // SAFETY: the thread gave it to the kernel as a string. If it is none, the fault kills too.
    let is_exempt = is_open
        && tb_learn::is_exempt(
            OsStr::from_bytes(unsafe { CStr::from_ptr(path) }.to_bytes()).as_ref(),
        );
    if is_exempt {
        registers[libc::REG_RAX as usize] = -i64::from(libc::EACCES);
    }
    is_exempt
}

extern "C" fn on_trap(signal: i32, info: *mut libc::siginfo_t, context: *mut c_void) {
    // SAFETY: the kernel passes a whole `siginfo_t`, and the interrupted thread's context.
    let (trap, saved) =
        unsafe { (&*info.cast::<Trap>(), &mut *context.cast::<libc::ucontext_t>()) };
    if trap.data & !0xff == TRAP_MARK {
        let call = Syscall::from_wire(
            trap.call | if trap.architecture == NATIVE_ARCHITECTURE { 0 } else { COMPAT },
        );
        if refuse_quietly(call, &mut saved.uc_mcontext.gregs) {
            return;
        }
        let mut line = std::io::Cursor::new([0; 1024]);
        let _ = writeln!(
            line,
            "{}",
            Notice {
                promises: Promises(trap.data as u8),
                label: LABEL.get(),
                call,
                is_violation: true
            }
        );
        // SAFETY: that much of the buffer has been written.
        unsafe {
            libc::write(
                libc::STDERR_FILENO,
                line.get_ref().as_ptr().cast(),
                line.position() as usize,
            )
        };
    } else {
        match FORMER_HANDLER.get().and_then(|former| Some(former.ok()?.handler())) {
            Some(SigHandler::SigAction(former)) => return former(signal, info, context),
            Some(SigHandler::Handler(former)) => return former(signal),
            Some(SigHandler::SigIgn) => return,
            _ => {}
        }
    }
    // SAFETY: neither call takes a pointer. The first process of a pid namespace survives the first.
    unsafe {
        libc::kill(libc::getpid(), libc::SIGKILL);
        libc::_exit(128 + libc::SIGKILL);
    }
}

pub(crate) fn install(promises: Promises, label: Label) -> Result<(), Error> {
    static COMPILED: [OnceLock<Filter>; Promises::ALL.0 as usize + 1] =
        [const { OnceLock::new() }; _];
    let compiled = COMPILED[usize::from(promises.0)]
        .get_or_init(|| filters::plain(promises, &PLACEHOLDERS).compile());
    let own = [std::process::id(), nix::unistd::gettid().as_raw() as u32];
    let with_ids = compiled.0.iter().map(|&step| {
        let id = PLACEHOLDERS
            .iter()
            .position(|&placeholder| placeholder == step.k)
            .map(|index| own[index]);
        libc::sock_filter { k: id.unwrap_or(step.k), ..step }
    });

    // It is put back each time, as the program may have reset it since.
    let handler =
        SigAction::new(SigHandler::SigAction(on_trap), SaFlags::SA_ONSTACK, SigSet::all());
    // SAFETY: the handler allocates nothing and takes no lock.
    let set_handler = || unsafe { sigaction(SIGSYS, &handler) };
    FORMER_HANDLER.get_or_init(set_handler);
    set_handler()?;
    SigSet::from(SIGSYS).thread_unblock()?;
    LABEL.set(label);
    Ok(tb_supervisor::filter::install(&Filter(with_ids.collect()))?)
}
