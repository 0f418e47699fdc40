//! Seccomp filters: a table of verdicts by call, compiled to classic BPF.

use std::collections::BTreeMap;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W,
    sock_filter,
};
use nix::{errno::Errno, sys::prctl};
use tb_policy::Syscall;

/// `AUDIT_ARCH_X86_64` and `AUDIT_ARCH_I386`.
pub const NATIVE_ARCHITECTURE: u32 = 0xc000_003e;
const COMPAT_ARCHITECTURE: u32 = 0x4000_0003;

pub const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
pub const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;
pub const TRACE: u32 = libc::SECCOMP_RET_TRACE;
pub const KILL: u32 = libc::SECCOMP_RET_KILL_PROCESS;
pub const NO_SUCH_CALL: u32 = libc::SECCOMP_RET_ERRNO | libc::ENOSYS as u32;

/// The low half of an argument, masked, equals a value. The kernel ignores the high half of an
/// `int`, and so it may hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub argument: u8,
    pub mask: u32,
    pub value: u32,
}

/// What each call gets.
pub struct Verdicts {
    otherwise: u32,
    /// A call takes the first case whose tests all hold.
    cases: BTreeMap<u32, Vec<(Vec<Test>, u32)>>,
}

/// Classic BPF, as `seccomp(2)` takes it.
pub struct Filter(pub Vec<sock_filter>);

fn statement(code: u32, k: u32) -> sock_filter {
    sock_filter { code: code as u16, jt: 0, jf: 0, k }
}

fn jump(comparison: u32, k: u32, jt: u8, jf: u8) -> sock_filter {
    sock_filter { jt, jf, ..statement(BPF_JMP | comparison | BPF_K, k) }
}

fn load(offset: u32) -> sock_filter {
    statement(BPF_LD | BPF_W | BPF_ABS, offset)
}

fn verdict(action: u32) -> sock_filter {
    statement(BPF_RET | BPF_K, action)
}

/// Runs `then` if the comparison comes out as `wanted`, and otherwise what follows. `then` returns.
fn only_if(comparison: u32, k: u32, wanted: bool, then: Vec<sock_filter>) -> Vec<sock_filter> {
    let branch = |to_then, past| {
        if wanted { jump(comparison, k, to_then, past) } else { jump(comparison, k, past, to_then) }
    };
    let head = match u8::try_from(then.len()) {
        Ok(length) => vec![branch(0, length)],
        Err(_) => vec![branch(1, 0), statement(BPF_JMP | BPF_JA, then.len() as u32)],
    };
    [head, then].concat()
}

impl Verdicts {
    pub fn new(otherwise: u32) -> Self {
        Self { otherwise, cases: BTreeMap::new() }
    }

    /// For recording: `io_uring_setup` gets ENOSYS unless it is allowed, since a ring's work passes
    /// no syscall filter, and programs fall back from it.
    pub fn for_recording(otherwise: u32, allow_io_uring: bool) -> Self {
        let mut verdicts = Self::new(otherwise);
        if !allow_io_uring {
            verdicts.add_for_each_abi("io_uring_setup", &[], NO_SUCH_CALL);
        }
        verdicts
    }

    pub fn add(&mut self, call: Syscall, tests: &[Test], action: u32) {
        self.cases.entry(call.to_wire()).or_default().push((tests.to_vec(), action));
    }

    pub fn add_for_each_abi(&mut self, name: &str, tests: &[Test], action: u32) {
        Syscall::all()
            .filter(|call| call.native_name() == name)
            .for_each(|call| self.add(call, tests, action));
    }

    fn decide(&self, cases: &[(Vec<Test>, u32)]) -> Vec<sock_filter> {
        let mut program = Vec::new();
        for (tests, action) in cases {
            program.extend(tests.iter().rev().fold(vec![verdict(*action)], |then, test| {
                let masking =
                    (test.mask != !0).then(|| statement(BPF_ALU | BPF_AND | BPF_K, test.mask));
                let fetch = [load(16 + 8 * u32::from(test.argument))].into_iter().chain(masking);
                fetch.chain(only_if(BPF_JEQ, test.value, true, then)).collect()
            }));
            if tests.is_empty() {
                return program;
            }
        }
        program.push(verdict(self.otherwise));
        program
    }

    /// A binary search on the call's number, which is already loaded.
    fn search(&self, calls: &[(u32, &[(Vec<Test>, u32)])]) -> Vec<sock_filter> {
        if calls.len() <= 3 {
            let each = calls
                .iter()
                .flat_map(|(number, cases)| only_if(BPF_JEQ, *number, true, self.decide(cases)));
            return each.chain([verdict(self.otherwise)]).collect();
        }
        let (low, high) = calls.split_at(calls.len() / 2);
        [only_if(BPF_JGE, high[0].0, false, self.search(low)), self.search(high)].concat()
    }

    pub fn compile(&self) -> Filter {
        let mut program = vec![load(4)];
        for (architecture, is_compat) in [(NATIVE_ARCHITECTURE, false), (COMPAT_ARCHITECTURE, true)]
        {
            let all = self
                .cases
                .iter()
                .map(|(&wire, cases)| (Syscall::from_wire(wire), cases.as_slice()));
            let calls: Vec<_> = all
                .filter(|(call, _)| call.is_compat() == is_compat)
                .map(|(call, cases)| (call.number(), cases))
                .collect();
            program.extend(only_if(
                BPF_JEQ,
                architecture,
                true,
                [vec![load(0)], self.search(&calls)].concat(),
            ));
        }
        program.push(verdict(self.otherwise));
        Filter(program)
    }
}

impl Filter {
    /// Puts the filter on the calling thread. It sets no_new_privs only if the kernel insists, and
    /// allocates nothing.
    pub fn install(&self) -> nix::Result<()> {
        self.install_with(0).map(drop)
    }

    /// As [`Self::install`], and returns a listener. A call that it has received waits out signals.
    pub(crate) fn install_with_listener(&self) -> nix::Result<i32> {
        self.install_with(
            libc::SECCOMP_FILTER_FLAG_NEW_LISTENER | libc::SECCOMP_FILTER_FLAG_WAIT_KILLABLE_RECV,
        )
    }

    fn install_with(&self, flags: libc::c_ulong) -> nix::Result<i32> {
        let len = u16::try_from(self.0.len()).map_err(|_| Errno::E2BIG)?;
        let program = libc::sock_fprog { len, filter: self.0.as_ptr().cast_mut() };
        // Without this flag, older kernels slow the program down with speculation barriers.
        let flags = flags | libc::SECCOMP_FILTER_FLAG_SPEC_ALLOW;
        let install = || {
            // SAFETY: the kernel only reads `program`, whose instructions are alive.
            let result = unsafe {
                libc::syscall(libc::SYS_seccomp, libc::SECCOMP_SET_MODE_FILTER, flags, &program)
            };
            Errno::result(result as i32)
        };
        match install() {
            Err(Errno::EACCES) => prctl::set_no_new_privs().and_then(|()| install()),
            result => result,
        }
    }
}
