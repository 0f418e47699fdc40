//! The eBPF recorder.

mod btf;
mod decode;
mod describe;
mod load;
mod specs;

use std::{collections::VecDeque, error::Error, io};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tb_policy::event::{Event, Gap};
use tb_supervisor::{Launch, LaunchError, Signals, filter::Filter};

use self::{decode::Decoder, load::Probes};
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

/// How often the ring is read when nothing asks for it sooner.
const POLL_MILLISECONDS: u8 = 20;

pub struct Recorder {
    probes: Probes,
    has_hooks: bool,
}

/// Records that were taken from the ring and await decoding. Taking them is much faster than
/// decoding, so a burst waits here and does not overflow the ring.
#[derive(Default)]
struct Backlog(VecDeque<Vec<u8>>);

impl Backlog {
    const CHUNK_BYTES: usize = 64 * 1024;
    const MAX_CHUNKS: usize = 16 * 1024;

    fn fill(&mut self, probes: &mut Probes) {
        let mut chunk = Vec::new();
        while self.0.len() < Self::MAX_CHUNKS
            && let Some(record) = probes.records.next()
        {
            chunk.extend((record.len() as u16).to_ne_bytes());
            chunk.extend_from_slice(&record);
            if chunk.len() >= Self::CHUNK_BYTES {
                self.0.push_back(std::mem::take(&mut chunk));
            }
        }
        self.0.extend((!chunk.is_empty()).then_some(chunk));
    }

    /// Decodes one chunk, and says whether more are waiting.
    fn decode_some(&mut self, decoder: &mut Decoder) -> bool {
        let chunk = self.0.pop_front().unwrap_or_default();
        let mut rest = chunk.as_slice();
        while let Some((length, after)) = rest.split_first_chunk() {
            let record;
            (record, rest) = after.split_at(u16::from_ne_bytes(*length).into());
            decoder.decode(record);
        }
        !self.0.is_empty()
    }
}

struct Waiter(Epoll);

impl Waiter {
    fn new(signals: &Signals, probes: &Probes) -> io::Result<Self> {
        let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
        epoll.add(signals, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
        // By edge, so that tb sleeps until the probes ask for it and not only until the next record.
        epoll
            .add(&probes.records, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
        Ok(Self(epoll))
    }

    fn wait(&self) -> io::Result<()> {
        match self.0.wait(&mut [EpollEvent::empty(); 2], POLL_MILLISECONDS) {
            Ok(_) | Err(nix::Error::EINTR) => Ok(()),
            Err(error) => Err(error.into()),
        }
    }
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
        // The ring must be read in time however busy the program keeps the machine.
        // SAFETY: the call takes no pointers.
        unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -10) };

        sink.event(Event::Began(launch.variables()));
        let mut sink = RingWatch { sink, has_hooks: self.has_hooks };
        let mut decoder = Decoder::new(&mut sink);
        let mut backlog = Backlog::default();
        let waiter = Waiter::new(signals, &self.probes)?;
        let (mut status, mut polls_outlived) = (None, 0);
        let ending = loop {
            if status.is_none() {
                status = child.try_wait()?;
            }
            let stop = signals.forward(status.is_none().then_some(child.pid))?;
            let live = self.probes.progress().live as usize;
            backlog.fill(&mut self.probes);
            if let Some(status) = status.filter(|_| live == 0 || stop.is_some()) {
                break Ending { status, left_running: live };
            }
            if !backlog.decode_some(&mut decoder) {
                polls_outlived += u32::from(status.is_some());
                if polls_outlived == 1000 / u32::from(POLL_MILLISECONDS) {
                    decoder.sink().outlived(live);
                }
                waiter.wait()?;
            }
        };
        let progress = self.probes.progress();
        while backlog.decode_some(&mut decoder) {}
        decoder.finish(&progress, self.probes.skipped_runs(), |index| self.probes.slot(index));
        Ok(ending)
    }
}
