//! The eBPF recorder.

mod btf;
mod decode;
mod describe;
mod drain;
mod fit;
mod load;
mod specs;

use std::{error::Error, io, sync::mpsc};

use tb_policy::event::{Event, Gap};
use tb_supervisor::{Launch, LaunchError, Signals, filter::Filter};

use self::{decode::Decoder, drain::Batch, load::Probes};
use crate::{Ending, Sink};

/// Why eBPF cannot be used.
#[derive(Debug, thiserror::Error)]
pub enum Unavailable {
    #[error("loading eBPF programs is not permitted; run tb with sudo")]
    NotPermitted,
    #[error("the kernel has no BTF ({0}); use a kernel built with CONFIG_DEBUG_INFO_BTF")]
    NoBtf(io::Error),
    #[error("tb does not know this kernel's `{0}`; it supports x86-64 Linux from 6.1")]
    UnknownKernel(&'static str),
    #[error("the kernel refused tb's probes, which need Linux 6.1 or later: {0}")]
    Refused(String),
}

impl Unavailable {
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

/// Says that a ring's work was not seen, if one was set up.
struct RingWatch<'a> {
    sink: &'a mut dyn Sink,
    has_hooks: bool,
}

impl Sink for RingWatch<'_> {
    fn event(&mut self, event: Event) {
        if let Event::Performed { operation, .. } = &event
            && !self.has_hooks
            && operation.succeeded()
            && matches!(operation.name(), "io_uring_setup" | "io_uring_enter")
        {
            self.sink.event(Event::Gap(Gap::RingUnseen));
        }
        self.sink.event(event);
    }

    fn outlived(&mut self, tasks: usize) {
        self.sink.outlived(tasks);
    }
}

impl Recorder {
    /// `buffer_bytes` is the size of the kernel's ring: a power of two, and a page or more.
    pub fn load(buffer_bytes: u32) -> Result<Self, Unavailable> {
        Ok(Self { probes: Probes::load(buffer_bytes)?, has_hooks: false })
    }

    /// Adds the LSM hooks, or says why they do not work here.
    pub fn add_lsm_hooks(&mut self) -> Result<(), String> {
        self.probes.attach_hooks()?;
        self.has_hooks = true;
        Ok(())
    }

    /// Runs the program, and records until its whole tree has exited or the user stops waiting.
    pub fn record(
        mut self,
        launch: &Launch,
        signals: &Signals,
        allow_io_uring: bool,
        sink: &mut dyn Sink,
    ) -> Result<Ending, LaunchError> {
        self.probes.settle();
        let enrol = self.probes.enrolment();
        let filter =
            (!allow_io_uring).then(|| Filter::for_recording(libc::SECCOMP_RET_ALLOW, false));
        let prepare = || {
            filter.iter().try_for_each(|filter| filter.install(0).map(drop)).and_then(|()| enrol())
        };
        // SAFETY: `prepare` only makes syscalls.
        let mut child = unsafe { launch.spawn(signals, prepare) }?;
        child.started()?;

        sink.event(Event::Began(launch.variables()));
        let mut sink = RingWatch { sink, has_hooks: self.has_hooks };
        let mut decoder = Decoder::new(&mut sink);
        let (sender, batches) = mpsc::sync_channel(drain::MAX_BATCHES);
        let probes = &mut self.probes;
        let (ending, progress) = std::thread::scope(|scope| {
            let drain = scope.spawn(move || drain::run(probes, &child, signals, &sender));
            for batch in batches {
                match batch {
                    Batch::Records(records) => {
                        records.iter().for_each(|record| decoder.decode(record))
                    }
                    Batch::Outlived(tasks) => decoder.sink().outlived(tasks),
                }
            }
            drain.join().expect("draining does not panic")
        })?;
        decoder.finish(&progress, self.probes.skipped_runs(), |index| self.probes.slot(index));
        Ok(ending)
    }
}
