//! Empties the kernel's ring, and watches for the end of the run. It has a thread of its own and
//! does no decoding, so that a burst waits in memory and does not overflow the ring.

use std::{
    io,
    os::fd::OwnedFd,
    sync::mpsc::SyncSender,
    time::{Duration, Instant, SystemTime},
};

use nix::{
    sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
    time::ClockId,
};
use tb_abi::maps::Progress;
use tb_supervisor::{Child, Ending, Signals, Stop, proc};

use super::load::Probes;

/// How often the ring is read when nothing asks for it sooner.
const POLL_MILLISECONDS: u8 = 20;
const TICK: Duration = Duration::from_millis(250);
/// After this, a process must be one that tb may not signal.
const TIMES_TO_SIGNAL: u32 = 3;
const EXITED: u64 = 1;
const BATCH_BYTES: usize = 64 * 1024;
/// Up to 1 GiB may wait to be decoded.
pub(super) const MAX_BATCHES: usize = 16 * 1024;

pub(super) enum Batch {
    /// With a time before they were made, by the clock that dates files.
    Records(Records, SystemTime),
    Idle,
    /// It is time for a live sink to get the counts.
    Tick,
    Outlived(usize),
}

/// The processes that recording began with, as pidfds.
pub(super) struct Subject<'a> {
    pub(super) child: Option<&'a Child>,
    pub(super) processes: Vec<OwnedFd>,
    /// By [`file_clock`].
    pub(super) began: SystemTime,
}

/// Records, each after its length.
#[derive(Default)]
pub(super) struct Records(Vec<u8>);

impl Records {
    fn take_from(probes: &mut Probes) -> Option<Self> {
        let mut bytes = Vec::new();
        while bytes.len() < BATCH_BYTES
            && let Some(record) = probes.records.next()
        {
            bytes.extend((record.len() as u16).to_ne_bytes());
            bytes.extend_from_slice(&record);
        }
        (!bytes.is_empty()).then_some(Self(bytes))
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &[u8]> {
        let mut rest = self.0.as_slice();
        std::iter::from_fn(move || {
            let (length, after) = rest.split_first_chunk()?;
            let record;
            (record, rest) = after.split_at(u16::from_ne_bytes(*length).into());
            Some(record)
        })
    }
}

pub(super) fn file_clock() -> io::Result<SystemTime> {
    Ok(SystemTime::UNIX_EPOCH + ClockId::CLOCK_REALTIME_COARSE.now()?.into())
}

pub(super) fn run(
    probes: &mut Probes,
    subject: &Subject,
    signals: &Signals,
    is_live: bool,
    batches: &SyncSender<Batch>,
) -> io::Result<(Ending, Progress)> {
    // The ring must be read in time however busy the program keeps the machine.
    // SAFETY: the call takes no pointers.
    unsafe { libc::setpriority(libc::PRIO_PROCESS, 0, -10) };
    let epoll = Epoll::new(EpollCreateFlags::EPOLL_CLOEXEC)?;
    epoll.add(signals, EpollEvent::new(EpollFlags::EPOLLIN, 0))?;
    // By edge, so that it sleeps until the probes ask for it and not only until the next record.
    epoll.add(&probes.records, EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLET, 0))?;
    let send = |batch| batches.send(batch).map_err(|_| io::Error::from(io::ErrorKind::BrokenPipe));

    for process in &subject.processes {
        epoll.add(
            process,
            EpollEvent::new(EpollFlags::EPOLLIN | EpollFlags::EPOLLONESHOT, EXITED),
        )?;
    }

    let (mut status, mut notice_due, mut ticked) = (None, None, Instant::now());
    let (mut unended, mut is_busy, mut times_asked) = (subject.processes.len(), false, 0);
    let mut emptied = subject.began;
    loop {
        let mut running = subject.child.filter(|_| status.is_none());
        if let Some(child) = running.take_if(|_| unended == 0) {
            (status, notice_due) = (Some(child.wait()?), Some(Instant::now() + Ending::GRACE));
        }
        let mut is_stopped = signals.forward(running.map(|child| child.task))?.is_some();
        if let Some(child) = subject.child.filter(|_| signals.is_relayed()) {
            child.reap_others();
            // What the program left behind is about to lose its terminal.
            if is_stopped && times_asked < TIMES_TO_SIGNAL {
                (times_asked, is_stopped) = (times_asked + 1, false);
                proc::signal_descendants([], Stop::signal(times_asked));
            }
        }
        let never_started = subject.child.is_some_and(|child| child.check().is_err());
        // Whatever this counts is in the ring by now.
        let progress = probes.progress();
        let was_busy = std::mem::take(&mut is_busy);
        let since = std::mem::replace(&mut emptied, file_clock()?);
        while let Some(records) = Records::take_from(probes) {
            is_busy = true;
            let is_last = records.0.len() < BATCH_BYTES;
            send(Batch::Records(records, since))?;
            if is_last {
                break;
            }
        }
        let left_running = progress.live as usize;
        if is_stopped || (unended == 0 && (left_running == 0 || never_started)) {
            return Ok((Ending { status, left_running }, progress));
        }
        if was_busy && !is_busy {
            send(Batch::Idle)?;
        }
        if is_live && ticked.elapsed() >= TICK {
            ticked = Instant::now();
            send(Batch::Tick)?;
        }
        if notice_due.take_if(|due| *due <= Instant::now()).is_some() {
            send(Batch::Outlived(left_running))?;
        }
        let mut events = [EpollEvent::empty(); 16];
        match epoll.wait(&mut events, POLL_MILLISECONDS) {
            Ok(count) => {
                unended -= events[..count].iter().filter(|event| event.data() == EXITED).count()
            }
            Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
