//! Seccomp filters: a table of verdicts by call, compiled to classic BPF.

use std::collections::BTreeMap;

use libc::{
    BPF_ABS, BPF_ALU, BPF_AND, BPF_JA, BPF_JEQ, BPF_JGE, BPF_JMP, BPF_K, BPF_LD, BPF_RET, BPF_W,
    sock_filter,
};
use tb_abi::threadbox::{OPTION, answer};

use crate::Syscall;

/// `AUDIT_ARCH_X86_64` and `AUDIT_ARCH_I386`.
pub const NATIVE_ARCHITECTURE: u32 = 0xc000_003e;
const COMPAT_ARCHITECTURE: u32 = 0x4000_0003;

pub const ALLOW: u32 = libc::SECCOMP_RET_ALLOW;
pub const NOTIFY: u32 = libc::SECCOMP_RET_USER_NOTIF;
pub const TRACE: u32 = libc::SECCOMP_RET_TRACE;
pub const KILL: u32 = libc::SECCOMP_RET_KILL_PROCESS;
pub const NO_SUCH_CALL: u32 = fail(libc::ENOSYS);

pub const fn fail(errno: i32) -> u32 {
    libc::SECCOMP_RET_ERRNO | errno as u32
}

/// The low half of an argument, masked, equals a value. The kernel ignores the high half of an
/// `int`, and so it may hold anything.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Test {
    pub argument: u8,
    pub mask: u32,
    pub value: u32,
}

impl Test {
    pub const fn equals(argument: u8, value: u32) -> Self {
        Self { argument, mask: !0, value }
    }

    pub fn holds(self, argument: u32) -> bool {
        argument & self.mask == self.value
    }
}

/// A call takes the action of the first case whose tests all hold.
type Cases = Vec<(Vec<Test>, u32)>;

/// What each call gets.
pub struct Verdicts {
    otherwise: u32,
    /// For every call that is not native, in place of its cases.
    other_abis: Option<u32>,
    /// Native calls from this number up get ENOSYS, as they do from a kernel that lacks them.
    first_unknown: Option<u32>,
    cases: BTreeMap<u32, Cases>,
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
        Self { otherwise, other_abis: None, first_unknown: None, cases: BTreeMap::new() }
    }

    /// For recording: `io_uring_setup` gets ENOSYS unless it is allowed, since a ring's work passes
    /// no syscall filter, and programs fall back from it. A Threadbox declaration is told that
    /// tb is learning, which is the only way to keep one from being enforced.
    pub fn for_recording(otherwise: u32, allow_io_uring: bool) -> Self {
        let mut verdicts = Self::new(otherwise);
        verdicts.add(Syscall::named("prctl"), &[Test::equals(0, OPTION)], fail(answer::LEARNING));
        if !allow_io_uring {
            verdicts.add_for_each_abi("io_uring_setup", &[], NO_SUCH_CALL);
        }
        verdicts
    }

    /// Makes calls that are newer than tb fail, so that libc falls back from them.
    pub fn hide_newer_calls(&mut self) {
        self.first_unknown = Syscall::all().map(|call| call.number() + 1).max();
    }

    pub fn for_other_abis(&mut self, action: u32) {
        self.other_abis = Some(action);
    }

    /// Whether a call is not simply allowed, for some arguments.
    pub fn may_stop(&self, call: Syscall) -> bool {
        let cases = self.cases.get(&call.to_wire()).into_iter().flatten();
        let mut actions = cases.map(|(_, action)| *action).chain([self.verdict(call, [0; 6])]);
        actions.any(|action| action != ALLOW)
    }

    /// What a call with these arguments gets.
    pub fn verdict(&self, call: Syscall, arguments: [u64; 6]) -> u32 {
        let holds = |test: &Test| test.holds(arguments[usize::from(test.argument)] as u32);
        match self.cases.get(&call.to_wire()) {
            _ if let Some(action) = self.other_abis.filter(|_| call.is_compat()) => action,
            Some(cases) => cases
                .iter()
                .find(|(tests, _)| tests.iter().all(holds))
                .map_or(self.otherwise, |(_, action)| *action),
            None if !call.is_compat()
                && self.first_unknown.is_some_and(|first| call.number() >= first) =>
            {
                NO_SUCH_CALL
            }
            None => self.otherwise,
        }
    }

    pub fn add(&mut self, call: Syscall, tests: &[Test], action: u32) {
        self.cases.entry(call.to_wire()).or_default().push((tests.to_vec(), action));
    }

    /// As [`Self::add`], but ahead of the cases that the call has.
    pub fn add_first(&mut self, call: Syscall, tests: &[Test], action: u32) {
        self.cases.entry(call.to_wire()).or_default().insert(0, (tests.to_vec(), action));
    }

    pub fn add_for_each_abi(&mut self, name: &str, tests: &[Test], action: u32) {
        Syscall::all()
            .filter(|call| call.native_name() == name)
            .for_each(|call| self.add(call, tests, action));
    }

    fn decide(&self, cases: &Cases) -> Vec<sock_filter> {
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
    fn search(&self, calls: &[(u32, &Cases)], unlisted: &[sock_filter]) -> Vec<sock_filter> {
        if calls.len() <= 4 {
            let each = calls
                .iter()
                .flat_map(|(number, cases)| only_if(BPF_JEQ, *number, true, self.decide(cases)));
            return each.chain(unlisted.iter().copied()).collect();
        }
        let (low, high) = calls.split_at(calls.len() / 2);
        let is_all_known = self.first_unknown.is_none_or(|first| high[0].0 <= first);
        let below = if is_all_known { &[verdict(self.otherwise)] } else { unlisted };
        [only_if(BPF_JGE, high[0].0, false, self.search(low, below)), self.search(high, unlisted)]
            .concat()
    }

    pub fn compile(&self) -> Filter {
        let mut program = vec![load(4)];
        for (architecture, is_compat) in [(NATIVE_ARCHITECTURE, false)]
            .into_iter()
            .chain(self.other_abis.is_none().then_some((COMPAT_ARCHITECTURE, true)))
        {
            let all = self.cases.iter().map(|(&wire, cases)| (Syscall::from_wire(wire), cases));
            let calls: Vec<_> = all
                .filter(|(call, _)| call.is_compat() == is_compat)
                .map(|(call, cases)| (call.number(), cases))
                .collect();
            let newer = self
                .first_unknown
                .filter(|_| !is_compat)
                .map(|first| only_if(BPF_JGE, first, true, vec![verdict(NO_SUCH_CALL)]));
            let unlisted = [newer.unwrap_or_default(), vec![verdict(self.otherwise)]].concat();
            program.extend(only_if(
                BPF_JEQ,
                architecture,
                true,
                [vec![load(0)], self.search(&calls, &unlisted)].concat(),
            ));
        }
        program.push(verdict(self.other_abis.unwrap_or(self.otherwise)));
        Filter(program)
    }
}

impl Filter {
    /// The bare instructions, as bubblewrap reads them.
    pub fn to_bytes(&self) -> Vec<u8> {
        let bytes = |step: &sock_filter| {
            [&step.code.to_ne_bytes()[..], &[step.jt, step.jf], &step.k.to_ne_bytes()].concat()
        };
        self.0.iter().flat_map(bytes).collect()
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Runs a filter as the kernel does.
    fn run(filter: &Filter, data: [u32; 16]) -> u32 {
        let (mut at, mut accumulator) = (0, 0);
        loop {
            let sock_filter { code, jt, jf, k } = filter.0[at];
            let branch = |holds| usize::from(if holds { jt } else { jf });
            at += 1;
            match u32::from(code) {
                code if code == BPF_LD | BPF_W | BPF_ABS => accumulator = data[k as usize / 4],
                code if code == BPF_ALU | BPF_AND => accumulator &= k,
                code if code == BPF_JMP | BPF_JA => at += k as usize,
                code if code == BPF_JMP | BPF_JEQ => at += branch(accumulator == k),
                code if code == BPF_JMP | BPF_JGE => at += branch(accumulator >= k),
                _ => return k,
            }
        }
    }

    #[test]
    fn a_compiled_filter_gives_each_call_its_verdict() {
        let mut random = fastrand::Rng::with_seed(9);
        let call = |random: &mut fastrand::Rng| {
            Syscall::from_wire(random.u32(..520) | u32::from(random.u8(..8) == 0) << 31)
        };
        for _ in 0..40 {
            let mut verdicts = Verdicts::new(KILL);
            verdicts.hide_newer_calls();
            for action in 0..random.u32(..600) {
                let test = |_| Test {
                    argument: random.u8(..6),
                    mask: [1, 3, !0][random.usize(..3)],
                    value: random.u32(..2),
                };
                let tests: Vec<Test> = (0..action % 3).map(test).collect();
                verdicts.add(call(&mut random), &tests, action);
            }
            let filter = verdicts.compile();
            for _ in 0..2000 {
                let (call, arguments) =
                    (call(&mut random), [(); 6].map(|()| random.u64(..) & !0xffff_fffc));
                let mut data = [
                    call.number(),
                    if call.is_compat() { COMPAT_ARCHITECTURE } else { NATIVE_ARCHITECTURE },
                    0,
                    0,
                ]
                .to_vec();
                data.extend(
                    arguments
                        .iter()
                        .flat_map(|&argument| [argument as u32, (argument >> 32) as u32]),
                );
                assert_eq!(
                    run(&filter, data.try_into().unwrap()),
                    verdicts.verdict(call, arguments)
                );
            }
            assert_eq!(run(&filter, [0; 16]), KILL);
        }
    }
}
