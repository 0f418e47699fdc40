//! The supervisor process. It is apart from the program so that it outlasts an exec, and serves
//! children that outlive their parent. If it is killed, the calls that it would decide fail.

use std::{
    fs::File,
    io::{self, IoSlice, IoSliceMut, Write},
    os::fd::{AsFd, AsRawFd, BorrowedFd, FromRawFd, IntoRawFd, OwnedFd, RawFd},
    sync::{Mutex, PoisonError, mpsc},
    time::Instant,
};

use foldhash::HashMap;
use nix::{
    sys::{
        epoll::{Epoll, EpollCreateFlags, EpollEvent, EpollFlags},
        resource::{Resource::RLIMIT_NOFILE, getrlimit, setrlimit},
        signal::SigSet,
        socket::{
            self, AddressFamily, ControlMessage, ControlMessageOwned, MsgFlags, SockFlag, SockType,
        },
        stat::fstat,
    },
    unistd::{self, ForkResult},
};
use tb_abi::{promise::Promises, threadbox::answer};
use tb_policy::filter::Verdicts;
use tb_supervisor::{Listener, Task, Verdict, filter::install_with_listener};

use crate::{Error, filters, notice::Notice, referee::Referee};

const STDERR_CHECK_MS: u16 = 250;

/// The program's end of the socket over which listeners go to the supervisor, and its inode.
static CONTROL: Mutex<Option<(RawFd, u64)>> = Mutex::new(None);

fn inode(descriptor: RawFd) -> Option<u64> {
    // SAFETY: it is only looked at, and a number that is not open gives an error.
    fstat(unsafe { BorrowedFd::borrow_raw(descriptor) }).ok().map(|status| status.st_ino)
}

/// The standard library's copy is numbered from 3.
fn above_streams(descriptor: OwnedFd) -> io::Result<OwnedFd> {
    descriptor.try_clone()
}

/// Whether the process has ended, or put its stderr elsewhere, as a daemon does.
fn has_left_stderr(program: Task) -> bool {
    match nix::sys::stat::stat(format!("/proc/{program}/fd/2").as_str()) {
        Ok(status) => Some(status.st_ino) != inode(libc::STDERR_FILENO),
        Err(errno) => errno == nix::Error::ENOENT,
    }
}

pub(crate) fn was_started() -> bool {
    CONTROL.lock().is_ok_and(|control| control.is_some())
}

/// Starts the supervisor unless it is running, and returns the socket to it.
pub(crate) fn start() -> Result<RawFd, Error> {
    let mut control = CONTROL.lock().unwrap_or_else(PoisonError::into_inner);
    // A program that closes every descriptor closes this one too.
    if let Some((ours, _)) = control.filter(|&(ours, known)| inode(ours) == Some(known)) {
        return Ok(ours);
    }
    let (ours, theirs) =
        socket::socketpair(AddressFamily::Unix, SockType::SeqPacket, None, SockFlag::SOCK_CLOEXEC)?;
    // Neither may stand where a closed standard stream was.
    let (ours, theirs, program) =
        (above_streams(ours)?, above_streams(theirs)?, std::process::id());
    // The tables are made now, so that the child waits on no lock that another thread holds.
    drop(filters::supervised(Promises::NONE));
    tb_learn::threadbox::Demand::of(&tb_policy::event::Operation::from_registers(
        tb_policy::Syscall::named("read"),
        [0; 6],
        |_| false,
    ));

    // SAFETY: the children use only this crate and the allocator, which libc keeps usable across a
    // fork, and they never return to the program. The second fork keeps the supervisor from being
    // a child that the program might wait for.
    unsafe {
        let ForkResult::Parent { child } = unistd::fork()? else {
            if let Ok(ForkResult::Child) = unistd::fork() {
                let _ = std::panic::catch_unwind(|| serve(theirs, program));
            }
            libc::_exit(0)
        };
        while nix::sys::wait::waitpid(child, None) == Err(nix::Error::EINTR) {}
    }
    let ours = ours.into_raw_fd();
    *control = inode(ours).map(|inode| (ours, inode));
    Ok(ours)
}

/// Puts the calling thread under a filter that asks the supervisor.
pub(crate) fn supervise(filter: &Verdicts) -> Result<(), Error> {
    let (control, filter) = (start()?, filter.compile());
    std::thread::scope(|scope| {
        // Once the filter is on, this thread cannot send until the supervisor has the listener.
        let (sender, receiver) = mpsc::channel::<OwnedFd>();
        let courier = std::thread::Builder::new().spawn_scoped(scope, move || {
            let Ok(listener) = receiver.recv() else { return Ok(0) };
            let rights = [ControlMessage::ScmRights(&[listener.as_raw_fd()])];
            socket::sendmsg::<()>(
                control,
                &[IoSlice::new(b"L")],
                &rights,
                MsgFlags::MSG_NOSIGNAL,
                None,
            )
        })?;
        // SAFETY: the descriptor is new, and nothing else owns it.
        let _ = sender.send(unsafe { OwnedFd::from_raw_fd(install_with_listener(&filter)?) });
        courier.join().map_err(|_| io::Error::other("a thread panicked"))??;
        Ok(())
    })
}

/// Leaves the program's session, signals and descriptors, all but `control` and stderr.
fn detach(control: &OwnedFd) -> nix::Result<()> {
    SigSet::all().thread_block()?;
    unistd::setsid()?;
    nix::sys::prctl::set_name(c"threadbox")?;
    let (_, most) = getrlimit(RLIMIT_NOFILE)?;
    setrlimit(RLIMIT_NOFILE, most, most)?;
    let open = tb_supervisor::proc::descriptors(std::process::id())
        .into_iter()
        .map(|descriptor| descriptor as RawFd);
    open.filter(|&descriptor| {
        descriptor != control.as_raw_fd() && descriptor != libc::STDERR_FILENO
    })
    .for_each(|descriptor| _ = unistd::close(descriptor));
    unistd::chdir("/")
}

fn receive_listener(control: &OwnedFd) -> Option<Listener> {
    let (mut byte, mut space) = ([0], nix::cmsg_space!(RawFd));
    let mut data = [IoSliceMut::new(&mut byte)];
    let message =
        socket::recvmsg::<()>(control.as_raw_fd(), &mut data, Some(&mut space), MsgFlags::empty())
            .ok()?;
    let ControlMessageOwned::ScmRights(descriptors) = message.cmsgs().ok()?.next()? else {
        return None;
    };
    // SAFETY: the descriptor has just been received, and nothing else owns it.
    Some(Listener::new(unsafe { OwnedFd::from_raw_fd(*descriptors.first()?) }))
}

/// `stderr` is the program's, for as long as the supervisor may hold it.
fn report(notice: Notice, task: Task, stderr: Option<&File>) {
    let reopened = || File::options().append(true).open(format!("/proc/{task}/fd/2"));
    let line = format!("{notice}\n");
    let _ = stderr.map_or_else(
        || reopened()?.write_all(line.as_bytes()),
        |mut stderr| stderr.write_all(line.as_bytes()),
    );
}

fn serve(control: OwnedFd, program: Task) -> nix::Result<()> {
    detach(&control)?;
    // SAFETY: nothing else in this process uses it.
    let mut stderr =
        inode(libc::STDERR_FILENO).map(|_| unsafe { File::from_raw_fd(libc::STDERR_FILENO) });
    let epoll = Epoll::new(EpollCreateFlags::empty())?;
    let watch = |source: BorrowedFd| {
        epoll.add(source, EpollEvent::new(EpollFlags::EPOLLIN, source.as_raw_fd() as u64))
    };
    watch(control.as_fd())?;
    let (mut control, mut listeners) = (Some(control), HashMap::<u64, Listener>::default());
    let (mut referee, mut events) = (Referee::new(answer::SUPERVISOR), [EpollEvent::empty(); 64]);

    let mut checked = Instant::now();
    while control.is_some() || !listeners.is_empty() {
        // Whoever reads the program's stderr may be waiting for the end of it.
        if checked.elapsed().as_millis() >= STDERR_CHECK_MS.into() {
            stderr.take_if(|_| has_left_stderr(program));
            checked = Instant::now();
        }
        let count = match epoll.wait(&mut events, stderr.as_ref().map(|_| STDERR_CHECK_MS)) {
            Err(nix::Error::EINTR) => 0,
            count => count?,
        };
        for event in &events[..count] {
            let is_readable = event.events().contains(EpollFlags::EPOLLIN);
            match listeners.get(&event.data()) {
                Some(_) if !is_readable => drop(listeners.remove(&event.data())),
                Some(listener) => {
                    let Some(request) = listener.receive(|| false) else { continue };
                    let (verdict, notice) = referee.rule(&request.call);
                    notice
                        .into_iter()
                        .filter(|_| listener.is_waiting(&request))
                        .for_each(|notice| report(notice, request.call.task, stderr.as_ref()));
                    if let Verdict::Kill = verdict {
                        listener.kill(&request);
                    }
                    listener.answer(&request, verdict);
                }
                None => match control.as_ref().and_then(receive_listener) {
                    Some(listener) => {
                        watch(listener.as_fd())?;
                        listeners.insert(listener.as_fd().as_raw_fd() as u64, listener);
                    }
                    // The program has ended or exec'd.
                    None if event.events().contains(EpollFlags::EPOLLHUP) => {
                        (control, stderr) = (None, None)
                    }
                    None => {}
                },
            }
        }
    }
    Ok(())
}
