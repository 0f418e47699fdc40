//! Loads and attaches the probes. Nothing is pinned, so all of it goes when tb does.

use std::{
    io,
    os::fd::{AsFd, AsRawFd, BorrowedFd},
    ptr,
    sync::Arc,
};

use aya::{
    Ebpf,
    maps::{Map, MapData, RingBuf},
    programs::{BtfTracePoint, Lsm, Program},
};
use memmap2::{MmapOptions, MmapRaw};
use nix::errno::Errno;
use tb_abi::maps::{BUCKETS, Bucket, Progress, Shared, Slot, Thread, WAYS};

use super::{
    NoHooks, Unavailable,
    fit::{KERNEL_BTF, load_object},
    specs,
};

static OBJECT: &[u8] = include_bytes!("../../probes/x86_64.bpf.o");

/// The loaded probes, and tb's view of their maps.
pub(super) struct Probes {
    ebpf: Ebpf,
    btf: aya::Btf,
    shared: MmapRaw,
    pub(super) slots: Slots,
    pub(super) records: RingBuf<MapData>,
}

fn map_descriptor<'a>(ebpf: &'a Ebpf, name: &str) -> BorrowedFd<'a> {
    match ebpf.map(name) {
        Some(Map::Array(map) | Map::Unsupported(map)) => map.fd().as_fd(),
        _ => unreachable!("the probes define {name}"),
    }
}

fn map_memory(ebpf: &Ebpf, name: &str, size: usize) -> io::Result<MmapRaw> {
    MmapOptions::new().len(size).map_raw(map_descriptor(ebpf, name).as_raw_fd())
}

impl Probes {
    pub(super) fn load(buffer_bytes: u32, attaches: bool) -> Result<Self, Unavailable> {
        let (mut ebpf, btf) = load_object(OBJECT, attaches, |loader| {
            _ = loader.map_max_entries("RECORDS", buffer_bytes)
        })?;
        let shared =
            map_memory(&ebpf, "SHARED", size_of::<Shared>()).map_err(Unavailable::refused)?;
        let seen = map_memory(&ebpf, "SEEN", BUCKETS * size_of::<Bucket>())
            .map_err(Unavailable::refused)?;
        // SAFETY: the mapping holds a `Shared`, and no probe runs yet.
        let settings = unsafe { &mut *shared.as_mut_ptr().cast::<Shared>() };
        specs::fill(settings);
        settings.wake_at = buffer_bytes / 16;
        settings.progress.live = u32::from(!attaches);

        let mut tracepoints: Vec<(&str, &mut BtfTracePoint)> = ebpf
            .programs_mut()
            .filter_map(|(name, program)| Some((name, program.try_into().ok()?)))
            .collect();
        // The verifier takes longest over this one, so it goes beside the others.
        tracepoints.sort_by_key(|(name, _)| *name != "sys_exit");
        let attach = |programs: &mut [(&str, &mut BtfTracePoint)]| {
            programs.iter_mut().try_for_each(|(name, program)| {
                program.load(name, &btf).and_then(|()| program.attach()).map(drop)
            })
        };
        let (largest, others) = tracepoints.split_at_mut(1);
        std::thread::scope(|scope| {
            let others = scope.spawn(|| attach(others));
            attach(largest).and(others.join().expect("loading does not panic"))
        })
        .map_err(Unavailable::refused)?;

        let records = ebpf.take_map("RECORDS").expect("the probes define RECORDS");
        let records = RingBuf::try_from(records).map_err(Unavailable::refused)?;
        Ok(Self { ebpf, btf, shared, slots: Slots(seen.into()), records })
    }

    /// Attaches the LSM hooks. Some kernels accept them and never call them, so they count as
    /// working only once one has been seen to fire.
    pub(super) fn attach_hooks(&mut self) -> Result<(), NoHooks> {
        const WITNESS: &str = "file_open";
        self.attach_hooks_named(|name| name == WITNESS)?;
        drop(std::fs::File::open(KERNEL_BTF));
        if self.progress().lsm_fired == 0 {
            return Err(NoHooks::Silent);
        }
        self.attach_hooks_named(|name| name != WITNESS)
    }

    fn attach_hooks_named(&mut self, wanted: impl Fn(&str) -> bool) -> Result<(), NoHooks> {
        for (name, program) in self.ebpf.programs_mut().filter(|(name, _)| wanted(name)) {
            if let Program::Lsm(hook) = program {
                let attached = Lsm::load(hook, name, &self.btf).and_then(|()| hook.attach());
                attached.map_err(NoHooks::refused)?;
            }
        }
        Ok(())
    }

    /// Frees what only loading needs.
    pub(super) fn settle(&mut self) {
        self.btf = aya::Btf::new();
    }

    /// Gives a process's first thread its state, unless it has one. A pidfd names it, so pid
    /// namespaces do not matter.
    pub(super) fn enrol(&self, process: BorrowedFd, state: &Thread) -> nix::Result<()> {
        const BPF_MAP_UPDATE_ELEM: i32 = 2;
        const BPF_NOEXIST: u64 = 1;
        let (map, key) = (map_descriptor(&self.ebpf, "THREADS").as_raw_fd(), process.as_raw_fd());
        let request =
            [map as u64, ptr::from_ref(&key) as u64, ptr::from_ref(state) as u64, BPF_NOEXIST];
        // SAFETY: `request` is the command's `bpf_attr`, and points to a live key and value.
        let result = unsafe {
            libc::syscall(libc::SYS_bpf, BPF_MAP_UPDATE_ELEM, &request, size_of_val(&request))
        };
        Errno::result(result).map(drop)
    }

    /// How often the kernel skipped a probe because it was already running on that CPU.
    pub(super) fn skipped_runs(&self) -> u64 {
        const BPF_OBJ_GET_INFO_BY_FD: i32 = 15;
        /// Where `bpf_prog_info` keeps `recursion_misses`, in words. aya does not expose it.
        const MISSES: usize = 26;
        let loaded = self.ebpf.programs().filter_map(|(_, program)| program.fd().ok());
        let misses = loaded.map(|program| {
            let mut info = [0u64; MISSES + 1];
            let descriptor = program.as_fd().as_raw_fd() as u64;
            let mut request =
                [(size_of_val(&info) as u64) << 32 | descriptor, info.as_mut_ptr() as u64];
            // SAFETY: `request` is the command's `bpf_attr`, and gives the size of `info`.
            unsafe {
                libc::syscall(
                    libc::SYS_bpf,
                    BPF_OBJ_GET_INFO_BY_FD,
                    &mut request,
                    size_of::<[u64; 2]>(),
                )
            };
            info[MISSES]
        });
        misses.sum()
    }

    /// The state that the probes keep changing, as it is now.
    pub(super) fn progress(&self) -> Progress {
        // SAFETY: the mapping starts with a `Progress`, and any bytes are one.
        unsafe { self.shared.as_ptr().cast::<Progress>().read_volatile() }
    }
}

/// Where the probes count repeats.
#[derive(Clone)]
pub(super) struct Slots(Arc<MmapRaw>);

impl Slots {
    pub(super) fn get(&self, index: usize) -> Slot {
        assert!(index < BUCKETS * WAYS);
        // SAFETY: the mapping holds that many slots, and any bytes are a `Slot`.
        unsafe { self.0.as_ptr().cast::<Slot>().add(index).read_volatile() }
    }
}
