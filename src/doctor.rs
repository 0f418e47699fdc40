//! `tb doctor`: what works on this kernel as this user, found by trying it.

use std::{
    fs,
    io::Write,
    path::Path,
    process::{Command, Stdio},
};

use anyhow::Result;
use nix::{sys::utsname::uname, unistd::geteuid};
use tb_supervisor::proc::TaskStatus;
use tb_trace::ebpf::{Recorder, Unavailable};

use crate::terminal::{BOLD, GOOD, WARNING};

enum Finding {
    Works(String),
    Missing { why: String, lost: &'static str, remedy: String },
}

fn works(detail: impl Into<String>) -> Finding {
    Finding::Works(detail.into())
}

fn missing(why: impl ToString, lost: &'static str, remedy: impl Into<String>) -> Finding {
    Finding::Missing { why: why.to_string(), lost, remedy: remedy.into() }
}

fn kernel() -> Result<Finding> {
    let system = uname()?;
    let release = system.release().to_string_lossy();
    let version: Vec<u32> =
        release.split(['.', '-']).map_while(|number| number.parse().ok()).take(2).collect();
    let described = format!("Linux {release} on {}", system.machine().display());
    Ok(if version[..] >= [6, 6][..] {
        works(described)
    } else if version[..] >= [6, 1][..] {
        missing(described, "rootless recording is several times slower", "use Linux 6.6 or later")
    } else {
        missing(
            described,
            "tb is not tested here, and may record only slowly",
            "use Linux 6.1 or later",
        )
    })
}

fn privileges() -> Finding {
    match geteuid() {
        user if user.is_root() => works("root"),
        user if Recorder::is_permitted() => {
            works(format!("user {user}, with the capabilities for eBPF"))
        }
        user => missing(
            format!("user {user}"),
            "the eBPF recorder",
            "run `sudo tb learn`; the program still runs as you",
        ),
    }
}

fn btf() -> Finding {
    const PATH: &str = "/sys/kernel/btf/vmlinux";
    if Path::new(PATH).exists() {
        return works(PATH);
    }
    missing(
        format!("there is no {PATH}"),
        "the eBPF recorder",
        "mount sysfs, or use a kernel built with CONFIG_DEBUG_INFO_BTF=y",
    )
}

/// The findings for the probes and for the LSM hooks.
fn ebpf() -> [Finding; 2] {
    const SLOW: &str = "recording is slower, and cannot follow setuid programs or debuggers";
    const RINGS: &str = "programs that use io_uring can be recorded only without it";
    match Recorder::load(4096, false) {
        Ok(mut recorder) => {
            let hooks = recorder.add_lsm_hooks().map(|()| works("a hook was seen to fire"));
            [
                works("the probes load and attach"),
                hooks.unwrap_or_else(|error| missing(&error, RINGS, error.remedy())),
            ]
        }
        Err(error) => {
            let remedy = match error {
                Unavailable::NotPermitted if geteuid().is_root() => {
                    "give the container CAP_BPF and CAP_PERFMON, and allow bpf(2)"
                }
                Unavailable::NotPermitted => "run tb with sudo",
                _ => "use x86-64 Linux 6.1 or later, with BTF",
            };
            [
                missing(error.cause(), SLOW, remedy),
                missing("it cannot be tried without eBPF", RINGS, remedy),
            ]
        }
    }
}

fn rootless() -> Result<Finding> {
    let (tb, scratch) = (std::env::current_exe()?, tempfile::tempdir()?);
    let mut trial = Command::new(&tb);
    trial
        .args(["learn", "--as-root", "--backend", "rootless", "-p"])
        .arg(scratch.path().join("tb.toml"))
        .arg(&tb)
        .arg("--version");
    let trial = trial.stdin(Stdio::null()).output()?;
    if trial.status.success() {
        return Ok(works("ptrace and seccomp recorded a trial run"));
    }
    let remedy = match (TaskStatus::own().number("TracerPid"), ptrace_scope()) {
        (Some(1..), _) => "run tb outside the debugger or tracer that it is under",
        (_, Some(2)) => "run `sudo sysctl kernel.yama.ptrace_scope=1`",
        (_, Some(3)) => "set kernel.yama.ptrace_scope to 1 in /etc/sysctl.d, and reboot",
        _ => "allow ptrace and seccomp in the container, as `docker run --cap-add SYS_PTRACE` does",
    };
    let said = String::from_utf8_lossy(&trial.stderr);
    let why = said
        .trim()
        .trim_start_matches("tb: error: ")
        .split([';', '\n'])
        .next()
        .unwrap_or_default()
        .to_owned();
    Ok(missing(why, "recording without root", remedy))
}

fn ptrace_scope() -> Option<u8> {
    fs::read_to_string("/proc/sys/kernel/yama/ptrace_scope").ok()?.trim().parse().ok()
}

fn attaching() -> Finding {
    match ptrace_scope().filter(|&scope| scope > 0 && (scope == 3 || !geteuid().is_root())) {
        None => works("Yama does not keep tb from attaching to your processes"),
        Some(scope) => missing(
            format!("kernel.yama.ptrace_scope is {scope}"),
            "`tb learn --pid` without root",
            "run tb with sudo, or `sudo sysctl kernel.yama.ptrace_scope=0`",
        ),
    }
}

fn landlock() -> Finding {
    const LOST: &str = "`tb run`, except `--as seccomp`";
    match tb_enforce::landlock_abi() {
        Ok(abi @ 4..) => works(format!("ABI {abi}")),
        Ok(abi) => missing(
            format!("ABI {abi}"),
            "`tb run` for programs that use TCP, except `--as seccomp`",
            "use Linux 6.7 or later",
        ),
        Err(nix::Error::EOPNOTSUPP) => missing(
            "it is turned off",
            LOST,
            "add `landlock` to `lsm=` on the kernel's command line",
        ),
        Err(_) => missing(
            "the kernel or the container has none",
            LOST,
            "use Linux 6.7 or later, built with CONFIG_SECURITY_LANDLOCK=y",
        ),
    }
}

/// Returns whether tb can record at all.
pub(crate) fn run() -> Result<bool> {
    let ([probes, hooks], rootless) = (ebpf(), rootless()?);
    let can_record =
        [&probes, &rootless].iter().any(|finding| matches!(finding, Finding::Works(_)));
    let findings = [
        ("kernel", kernel()?),
        ("privileges", privileges()),
        ("BTF", btf()),
        ("eBPF", probes),
        ("BPF LSM", hooks),
        ("rootless", rootless),
        ("ptrace", attaching()),
        ("Landlock", landlock()),
    ];
    let mut out = anstream::stdout();
    for (name, finding) in findings {
        match finding {
            Finding::Works(detail) => {
                writeln!(out, "{GOOD}ok{GOOD:#}  {BOLD}{name:11}{BOLD:#}{detail}")?
            }
            Finding::Missing { why, lost, remedy } => {
                writeln!(out, "{WARNING}no{WARNING:#}  {BOLD}{name:11}{BOLD:#}{why}")?;
                writeln!(out, "{:15}lost: {lost}\n{:15}remedy: {remedy}", "", "")?;
            }
        }
    }
    Ok(can_record)
}
