//! Empties the kernel's ring, and watches for the end of the run. It has a thread of its own and
//! does no decoding, so that a burst waits in memory and does not overflow the ring.

use std::{
    io,
    sync::mpsc::SyncSender,
    time::{Duration, Instant},
};

use nix::sys::epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags};
use tb_abi::maps::Progress;
use tb_supervisor::{Child, Signals};

use super::load::Probes;
use crate::Ending;

/// How often the ring is read when nothing asks for it sooner.
const POLL_MILLISECONDS: u8 = 20;
/// How long the program's children may outlast it before the user is told.
const GRACE: Duration = Duration::from_secs(1);
const BATCH_BYTES: usize = 64 * 1024;
/// Up to 1 GiB may wait to be decoded.
pub(super) const MAX_BATCHES: usize = 16 * 1024;

pub(super) enum Batch {
    Records(Records),
    Outlived(usize),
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

pub(super) fn run(
    probes: &mut Probes,
    child: &Child,
    signals: &Signals,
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

    let (mut status, mut notice_due) = (None, None);
    loop {
        if status.is_none() {
            status = child.try_wait()?;
            notice_due = status.map(|_| Instant::now() + GRACE);
        }
        let stop = signals.forward(status.is_none().then_some(child.pid))?;
        // Whatever this counts is in the ring by now.
        let progress = probes.progress();
        while let Some(records) = Records::take_from(probes) {
            let is_last = records.0.len() < BATCH_BYTES;
            send(Batch::Records(records))?;
            if is_last {
                break;
            }
        }
        let left_running = progress.live as usize;
        if let Some(status) = status.filter(|_| left_running == 0 || stop.is_some()) {
            return Ok((Ending { status, left_running }, progress));
        }
        if notice_due.take_if(|due| *due <= Instant::now()).is_some() {
            send(Batch::Outlived(left_running))?;
        }
        match epoll.wait(&mut [EpollEvent::empty(); 2], POLL_MILLISECONDS) {
            Ok(_) | Err(nix::Error::EINTR) => {}
            Err(error) => return Err(error.into()),
        }
    }
}
