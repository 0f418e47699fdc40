//! The ptrace requests that the tracer makes. A task can be killed at any moment, so most have no
//! error: its exit is reported next.

use std::mem::MaybeUninit;

use nix::{
    errno::Errno,
    sys::ptrace::{self, Options},
};
use tb_policy::Syscall;

use crate::{Call, Task, proc::pid};

pub(crate) fn seize(task: Task, kill_with_tb: bool) -> nix::Result<()> {
    let mut options = Options::PTRACE_O_TRACECLONE
        | Options::PTRACE_O_TRACEFORK
        | Options::PTRACE_O_TRACEVFORK
        | Options::PTRACE_O_TRACEEXEC
        | Options::PTRACE_O_TRACESYSGOOD;
    options.set(Options::PTRACE_O_EXITKILL | Options::PTRACE_O_TRACESECCOMP, kill_with_tb);
    ptrace::seize(pid(task), options)
}

/// One of the requests that take a signal to deliver, or nothing. nix's know no real-time signals.
pub(crate) fn control(kind: libc::c_uint, task: Task, signal: i32) {
    // SAFETY: such a request takes no pointers.
    unsafe { libc::ptrace(kind, task, 0usize, signal as usize) };
}

pub(crate) fn event_message(task: Task) -> Option<Task> {
    ptrace::getevent(pid(task)).ok().map(|message| message as Task)
}

pub(crate) enum CallStop {
    Entry(Call),
    Exit(i64),
}

pub(crate) fn call_stop(task: Task) -> Option<CallStop> {
    let mut info = MaybeUninit::<libc::ptrace_syscall_info>::zeroed();
    // SAFETY: the request writes at most this much. It is all numbers, and a seccomp stop's part of the
    // union starts as an entry's does.
    unsafe {
        let (request, size) = (libc::PTRACE_GET_SYSCALL_INFO, size_of_val(&info));
        Errno::result(libc::ptrace(request, task, size, info.as_mut_ptr())).ok()?;
        let info = info.assume_init();
        Some(match info.op {
            libc::PTRACE_SYSCALL_INFO_NONE => return None,
            libc::PTRACE_SYSCALL_INFO_EXIT => CallStop::Exit(info.u.exit.sval),
            _ => CallStop::Entry(Call::new(
                task,
                info.arch,
                info.u.entry.nr as u32,
                info.u.entry.args,
                info.instruction_pointer,
            )),
        })
    }
}

/// A stopped task's registers. What they are called is x86-64's.
pub(crate) struct Registers(libc::user_regs_struct);

impl Registers {
    pub(crate) fn of(task: Task) -> Option<Self> {
        ptrace::getregs(pid(task)).ok().map(Self)
    }

    pub(crate) fn instruction(&self) -> u64 {
        self.0.rip
    }

    pub(crate) fn stack(&self) -> u64 {
        self.0.rsp
    }

    /// The errno of the call that the task is returning from, if it is.
    pub(crate) fn errno(&self) -> Option<i64> {
        (self.0.orig_rax as i64 >= 0).then_some((self.0.rax as i64).wrapping_neg())
    }

    /// Whether these could be the registers with which `call` was made.
    pub(crate) fn made(&self, call: &Call) -> bool {
        self.0.orig_rax as u32 == call.syscall.number() && self.0.rip == call.instruction
    }

    pub(crate) fn set_errno(mut self, task: Task, errno: i64) {
        self.0.rax = -errno as u64;
        let _ = ptrace::setregs(pid(task), self.0);
    }
}

/// Of a task that is stopped in a call: the call, and then the instruction, stack and frame pointers
/// and the first argument. `None` in a 32-bit program.
pub fn frame_registers(task: Task) -> Option<(Syscall, [u64; 4])> {
    const NATIVE_CODE_SEGMENT: u64 = 0x33;
    let Registers(all) = Registers::of(task).filter(|all| all.0.cs == NATIVE_CODE_SEGMENT)?;
    Some((Syscall::from_wire(all.orig_rax as u32), [all.rip, all.rsp, all.rbp, all.rdi]))
}

/// Makes the call that a task is stopped on its way into fail, without running.
pub fn refuse_entered(task: Task, errno: i32) {
    if let Some(mut registers) = Registers::of(task) {
        registers.0.orig_rax = u64::MAX;
        registers.set_errno(task, errno.into());
    }
}

/// Asks a task to stop, and says whether it will.
pub(crate) fn interrupt(task: Task) -> bool {
    ptrace::interrupt(pid(task)).is_ok()
}
