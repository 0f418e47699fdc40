//! Loads the Threadbox LSM and pins it, so that it outlives tb.

use std::{
    fs, io,
    os::fd::{AsFd, AsRawFd},
    path::Path,
    sync::atomic::{AtomicU32, Ordering::SeqCst},
};

use aya::{
    maps::MapData,
    programs::{Program, ProgramError, links::FdLink},
};
use memmap2::{MmapOptions, MmapRaw};
use nix::sys::statfs::{BPF_FS_MAGIC, statfs};
use tb_abi::{
    promise::Promises,
    threadbox::{LOG_ENTRIES, LogEntry, LsmState, answer},
};
use tb_policy::Syscall;
use tb_threadbox::notice::Notice;
use tb_trace::ebpf::{NoHooks, Unavailable, load_object};

static OBJECT: &[u8] = include_bytes!("../lsm/x86_64.bpf.o");
const BPF_FS: &str = "/sys/fs/bpf";
const PINS: &str = "/sys/fs/bpf/threadbox";
/// Hooks that came with Linux 6.2. Before it, others covered the same calls.
const NEWER_HOOKS: [&str; 2] = ["inode_set_acl", "inode_remove_acl"];
/// It goes on last, so that no thread can declare before every other hook is there.
const DECLARING_HOOK: &str = "task_prctl";

#[derive(Debug, thiserror::Error)]
pub enum LsmError {
    #[error("this needs root; run it with sudo")]
    NotRoot,
    #[error("the Threadbox LSM is not loaded; load it with `sudo tb lsm load`")]
    NotLoaded,
    #[error(transparent)]
    Unavailable(#[from] Unavailable),
    #[error("BPF LSM does not work here: {0}; {remedy}. Threadbox works through seccomp meanwhile", remedy = .0.remedy())]
    NoHooks(#[from] NoHooks),
    #[error("{0} sandboxed thread(s) depend on the LSM; stop their programs first")]
    InUse(u32),
    #[error("cannot use {PINS}")]
    Pins(#[from] io::Error),
}

/// The LSM that is loaded.
pub struct Lsm {
    state: MmapRaw,
    log: MmapRaw,
}

/// Whether the LSM answers this thread. It needs no privileges.
pub fn is_answering() -> bool {
    tb_threadbox::who_answers() == answer::LSM
}

fn require_root() -> Result<(), LsmError> {
    nix::unistd::geteuid().is_root().then_some(()).ok_or(LsmError::NotRoot)
}

fn attach(name: &str, program: &mut Program, btf: &aya::Btf) -> Result<FdLink, ProgramError> {
    match program {
        Program::Lsm(hook) => hook
            .load(name, btf)
            .and_then(|()| hook.attach())
            .and_then(|link| hook.take_link(link))
            .map(Into::into),
        Program::BtfTracePoint(probe) => probe
            .load(name, btf)
            .and_then(|()| probe.attach())
            .and_then(|link| probe.take_link(link))
            .map(Into::into),
        _ => Err(ProgramError::UnexpectedProgramType),
    }
}

impl Lsm {
    pub fn open() -> Result<Self, LsmError> {
        require_root()?;
        let pins = Path::new(PINS);
        pins.join(DECLARING_HOOK).exists().then(|| Self::map(pins)).ok_or(LsmError::NotLoaded)?
    }

    fn map(pins: &Path) -> Result<Self, LsmError> {
        let map = |name, size| {
            let pinned = MapData::from_pin(pins.join(name)).map_err(io::Error::other)?;
            MmapOptions::new().len(size).map_raw(pinned.fd().as_fd().as_raw_fd())
        };
        Ok(Self {
            state: map("STATE", size_of::<LsmState>())?,
            log: map("LOG", LOG_ENTRIES * size_of::<LogEntry>())?,
        })
    }

    /// Returns false if it was loaded already.
    pub fn load() -> Result<bool, LsmError> {
        match Self::open() {
            Err(LsmError::NotLoaded) => {}
            opened => return opened.map(|_| false),
        }
        if statfs(BPF_FS).map_err(io::Error::from)?.filesystem_type() != BPF_FS_MAGIC {
            nix::mount::mount(
                Some("bpf"),
                BPF_FS,
                Some("bpf"),
                nix::mount::MsFlags::empty(),
                Some("mode=0700"),
            )
            .map_err(io::Error::from)?;
        }
        // No thread can depend on what an interrupted load left.
        let _ = fs::remove_dir_all(PINS);
        fs::create_dir(PINS)?;
        Self::pin_all(Path::new(PINS)).inspect_err(|_| _ = fs::remove_dir_all(PINS)).map(|()| true)
    }

    fn pin_all(pins: &Path) -> Result<(), LsmError> {
        let (mut ebpf, btf) = load_object(OBJECT, false, |_| {})?;
        for name in ["STATE", "LOG"] {
            ebpf.map(name)
                .ok_or(LsmError::NotLoaded)?
                .pin(pins.join(name))
                .map_err(io::Error::other)?;
        }
        let lsm = Self::map(pins)?;
        // SAFETY: the mapping holds an `LsmState`, and no hook runs yet.
        let state = unsafe { &mut *lsm.state.as_mut_ptr().cast::<LsmState>() };
        let forbidden = tb_learn::threadbox::forbidden_calls();
        Syscall::all()
            .filter(|call| forbidden.contains(call.native_name()))
            .for_each(|call| state.forbidden[call.index()] = 1);

        let mut programs: Vec<_> = ebpf.programs_mut().collect();
        programs.sort_by_key(|(name, _)| *name == DECLARING_HOOK);
        for (name, program) in programs {
            match attach(name, program, &btf) {
                Err(ProgramError::Btf(_)) if NEWER_HOOKS.contains(&name) => {}
                link => drop(
                    link.map_err(NoHooks::refused)?
                        .pin(pins.join(name))
                        .map_err(io::Error::other)?,
                ),
            }
        }
        is_answering().then_some(()).ok_or(NoHooks::Silent.into())
    }

    fn counter(&self, offset: usize) -> &AtomicU32 {
        // SAFETY: each offset is that of a counter in the mapped `LsmState`.
        unsafe { AtomicU32::from_ptr(self.state.as_mut_ptr().add(offset).cast()) }
    }

    /// How many sandboxed threads are alive.
    pub fn threads(&self) -> u32 {
        self.counter(std::mem::offset_of!(LsmState, threads)).load(SeqCst)
    }

    /// How many lines have been logged.
    pub fn logged(&self) -> u32 {
        self.counter(std::mem::offset_of!(LsmState, logged)).load(SeqCst)
    }

    /// The line of this number, from 1, and its process, unless it has been overwritten.
    pub fn line(&self, sequence: u32) -> Option<(u32, Notice)> {
        // SAFETY: the index is inside the mapping, and any bytes are a `LogEntry`.
        let entry = unsafe {
            self.log
                .as_ptr()
                .cast::<LogEntry>()
                .add(sequence as usize % LOG_ENTRIES)
                .read_volatile()
        };
        let LogEntry { process, call, promises, was_killed, label, .. } = entry;
        let notice = Notice {
            promises: Promises(promises),
            label,
            call: Syscall::from_wire(call),
            is_violation: was_killed != 0,
        };
        (entry.sequence == sequence).then_some((process, notice))
    }

    /// Refuses while a thread depends on it, since that thread would lose its sandbox.
    pub fn unload(self) -> Result<(), LsmError> {
        let is_closed = self.counter(std::mem::offset_of!(LsmState, is_closed));
        is_closed.store(1, SeqCst);
        if let threads @ 1.. = self.threads() {
            is_closed.store(0, SeqCst);
            return Err(LsmError::InUse(threads));
        }
        fs::remove_file(Path::new(PINS).join(DECLARING_HOOK))?;
        Ok(fs::remove_dir_all(PINS)?)
    }
}
