//! The eBPF recorder.

mod attach;
mod btf;
mod decode;
mod describe;
mod drain;
mod fit;
mod load;
mod specs;

use std::{error::Error, io, os::fd::AsFd, sync::mpsc};

use bytemuck::Zeroable;
use tb_abi::maps::Thread;
use tb_supervisor::{
    Ending, Launch, LaunchError, Signals, Task,
    filter::install,
    proc::{TaskStatus, open_pidfd},
};

pub use self::fit::load_object;
use self::{
    decode::Decoder,
    drain::{Batch, Subject},
    load::Probes,
};
use crate::{AttachError, Sink, Stance, running, tree::Tree};

/// Why eBPF cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("loading eBPF programs is not permitted; run tb with sudo, or use --backend rootless")]
    NotPermitted,
    #[error("the kernel has no BTF ({0}); use a kernel built with CONFIG_DEBUG_INFO_BTF")]
    NoBtf(io::Error),
    #[error("tb does not know this kernel's `{0}`; it supports x86-64 Linux from 6.1")]
    UnknownKernel(&'static str),
    #[error("the kernel refused tb's probes, which need Linux 6.1 or later: {0}")]
    Refused(String),
}

/// Why the LSM hooks cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum NoHooks {
    #[error("its hooks attach and never fire")]
    Silent,
    #[error("the kernel does not permit LSM programs")]
    NotPermitted,
    #[error("{0}")]
    Refused(Unavailable),
}

impl NoHooks {
    pub fn refused(error: impl Error + 'static) -> Self {
        match Unavailable::refused(error) {
            Unavailable::NotPermitted => Self::NotPermitted,
            other => Self::Refused(other),
        }
    }

    pub fn remedy(&self) -> &'static str {
        match self {
            Self::Silent => "add `bpf` to `lsm=` on the kernel's command line, and reboot",
            Self::NotPermitted | Self::Refused(_) => {
                "use a kernel built with CONFIG_BPF_LSM=y that lets root load them, such as Debian's"
            }
        }
    }
}

impl Unavailable {
    /// The first line of the error, without its remedy.
    pub fn cause(&self) -> String {
        self.to_string().split([';', '\n']).next().unwrap_or_default().to_owned()
    }

    fn refused(error: impl Error + 'static) -> Self {
        let causes = || std::iter::successors(Some(&error as &dyn Error), |&cause| cause.source());
        let is_eperm = |cause: &(dyn Error + 'static)| {
            cause.downcast_ref::<io::Error>().and_then(io::Error::raw_os_error) == Some(libc::EPERM)
        };
        if causes().any(is_eperm) {
            return Self::NotPermitted;
        }
        // A verifier's log is long, and ends with its reason.
        let text = causes().map(ToString::to_string).collect::<Vec<_>>().join(": ");
        let lines: Vec<&str> = text.lines().collect();
        Self::Refused(lines[lines.len().saturating_sub(40)..].join("\n"))
    }
}

pub struct Recorder {
    probes: Probes,
    has_hooks: bool,
}

impl Recorder {
    /// Whether tb has the capabilities that loading needs.
    pub fn is_permitted() -> bool {
        const SYS_ADMIN: u64 = 1 << 21;
        const PERFMON_AND_BPF: u64 = 3 << 38;
        let held = TaskStatus::own().mask("CapEff");
        held & SYS_ADMIN != 0 || held & PERFMON_AND_BPF == PERFMON_AND_BPF
    }

    /// `buffer_bytes` is the size of the kernel's ring: a power of two, and a page or more. One that
    /// `attaches` is for [`Self::attach`], and any other for [`Self::record`].
    pub fn load(buffer_bytes: u32, attaches: bool) -> Result<Self, Unavailable> {
        if !Self::is_permitted() {
            return Err(Unavailable::NotPermitted);
        }
        Ok(Self { probes: Probes::load(buffer_bytes, attaches)?, has_hooks: false })
    }

    /// Adds the LSM hooks, or says why they do not work here.
    pub fn add_lsm_hooks(&mut self) -> Result<(), NoHooks> {
        self.probes.attach_hooks()?;
        self.has_hooks = true;
        Ok(())
    }

    /// Runs the program, and records until its whole tree has exited or the user stops waiting.
    pub fn record(
        mut self,
        launch: &Launch,
        signals: &Signals,
        stance: &Stance,
        sink: &mut dyn Sink,
    ) -> Result<Ending, LaunchError> {
        let filter = stance.filter();
        if signals.is_relayed() {
            // Orphans then come to tb, which ends them when the user quits.
            nix::sys::prctl::set_child_subreaper(true).map_err(io::Error::from)?;
        }
        // SAFETY: the closure only makes syscalls.
        let child = unsafe {
            launch.spawn(signals, || {
                filter
                    .as_ref()
                    .map_or(Ok(()), install)
                    .and_then(|()| launch.become_user())
                    .map(|()| None)
            })
        }?;
        let exit = open_pidfd(child.task).map_err(io::Error::from)?;
        self.probes.enrol(exit.as_fd(), &Thread::zeroed()).map_err(io::Error::from)?;
        let began = drain::file_clock()?;
        child.release()?;
        let mut tree = Tree::of_launch(sink);
        tree.sets_machinery_apart = matches!(stance, Stance::Watching(_));
        tree.began(launch.variables());
        let ending = self.follow(
            &Subject { child: Some(&child), processes: vec![exit], began },
            signals,
            tree,
        )?;
        child.check().map(|()| ending)
    }

    /// Records a running tree until it has exited or the user stops waiting.
    pub fn attach(
        mut self,
        task: Task,
        signals: &Signals,
        sink: &mut dyn Sink,
    ) -> Result<Ending, AttachError> {
        let (mut tree, began) = (Tree::new(sink), drain::file_clock()?);
        let processes =
            attach::enrol_family(&self.probes, running::begin(task, &mut tree)?, &mut tree)?;
        Ok(self.follow(&Subject { child: None, processes, began }, signals, tree)?)
    }

    fn follow(
        &mut self,
        subject: &Subject,
        signals: &Signals,
        mut tree: Tree,
    ) -> io::Result<Ending> {
        self.probes.settle();
        tree.sees_rings = self.has_hooks;
        let is_live = tree.sink.is_live();
        let mut decoder = Decoder::new(tree, self.probes.slots.clone());
        let (sender, batches) = mpsc::sync_channel(drain::MAX_BATCHES);
        let probes = &mut self.probes;
        let (ending, progress) = std::thread::scope(|scope| {
            let drain = scope.spawn(move || drain::run(probes, subject, signals, is_live, &sender));
            for batch in batches {
                match batch {
                    Batch::Records(records, since) => {
                        decoder.resolver.calls_since = Some(since);
                        records.iter().for_each(|record| decoder.decode(record))
                    }
                    Batch::Tick => decoder.report_counts(),
                    Batch::Idle => {
                        decoder.resolver.forget_directories();
                        decoder.tree.sink.idle()
                    }
                    Batch::Outlived(tasks) => decoder.tree.sink.outlived(tasks),
                }
            }
            drain.join().expect("draining does not panic")
        })?;
        decoder.finish(&progress, self.probes.skipped_runs());
        Ok(ending)
    }
}
