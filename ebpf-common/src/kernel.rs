//! Reading the kernel's and the traced program's memory.

use core::{
    ffi::c_void,
    mem::{MaybeUninit, transmute},
    ptr,
};

use aya_ebpf::helpers::generated as helpers;
use bytemuck::Pod;
use tb_abi::{
    layout::{CAST_PLACEHOLDER, FIELD_PATHS, Field, Layout, STATUS_COMPAT},
    maps::Place,
    spec::COMPAT,
};

#[unsafe(no_mangle)]
static LAYOUT: Layout = Layout { offsets: [0; FIELD_PATHS.len()], word_type: 0, attaches: 0 };

const ENOSYS: i64 = 38;

#[inline(always)]
pub fn offset(field: Field) -> u64 {
    u64::from(opaque(&LAYOUT.offsets[field as usize]))
}

#[inline(always)]
pub fn attaches() -> bool {
    opaque(&LAYOUT.attaches) != 0
}

/// Before Linux 6.2, which also brought the cast, a look-up in task storage fails under contention.
#[inline(always)]
pub fn storage_may_miss() -> bool {
    opaque(&LAYOUT.word_type) == 0
}

/// Reads a value that the compiler must assume nothing about, so that it keeps the bounds checks
/// which the verifier needs.
#[inline(always)]
pub fn opaque<T: Copy>(value: &T) -> T {
    // SAFETY: a reference is valid to read.
    unsafe { ptr::read_volatile(value) }
}

/// A kernel pointer whose type the verifier knows, which makes reading it a plain load.
#[derive(Clone, Copy, PartialEq)]
pub struct Typed(pub *mut u8);

impl Typed {
    #[inline(always)]
    pub fn current_task() -> Self {
        // SAFETY: the helper has no preconditions.
        Self(unsafe { helpers::bpf_get_current_task_btf() }.cast())
    }

    #[inline(always)]
    pub fn get<T: Pod>(self, field: Field) -> T {
        // SAFETY: the verifier checks the offset against the type, and a fault reads as zero.
        unsafe { self.0.add(offset(field) as usize).cast::<T>().read_volatile() }
    }

    #[inline(always)]
    pub fn follow(self, field: Field) -> Self {
        Self(self.get::<u64>(field) as *mut u8)
    }

    /// A pointer field as a bare number, which the verifier lets anything be added to.
    #[inline(always)]
    pub fn address(self, field: Field) -> u64 {
        read_field(self.0 as u64, field)
    }

    #[inline(always)]
    pub fn place(self, field: Field) -> Place {
        let dentry = Self(self.0.wrapping_add(size_of::<u64>())).get(field);
        Place { mount: self.get(field), dentry }
    }
}

/// The registers with which a task entered the kernel.
#[derive(Clone, Copy)]
pub struct Registers {
    pub saved: Typed,
    pub is_compat: bool,
}

impl Registers {
    #[inline(always)]
    pub fn new(task: Typed, saved: Typed) -> Self {
        Self { saved, is_compat: task.get::<u32>(Field::TaskStatus) & STATUS_COMPAT != 0 }
    }

    #[inline(always)]
    pub fn of(task: Typed) -> Self {
        // SAFETY: the verifier checks that this is a task.
        Self::new(task, Typed(unsafe { helpers::bpf_task_pt_regs(task.0.cast()) } as *mut u8))
    }

    /// The latest call, or `None` after an interrupt, a fault or a return from a signal handler.
    #[inline(always)]
    pub fn call(self) -> Option<u32> {
        let number = self.saved.get::<u64>(Field::CallNumber) as u32;
        (number & COMPAT == 0).then_some(if self.is_compat { number | COMPAT } else { number })
    }

    /// The call that has not yet returned, if any. Its result reads ENOSYS until it does.
    #[inline(always)]
    pub fn unfinished_call(self) -> Option<u32> {
        self.call().filter(|_| self.holds_enosys())
    }

    #[inline(always)]
    pub fn holds_enosys(self) -> bool {
        self.saved.get::<i64>(Field::CallResult) == -ENOSYS
    }

    #[inline(always)]
    pub fn copy_arguments(self, arguments: &mut [u64; 8]) {
        use Field::*;
        if self.is_compat {
            let fields = [Compat0, Compat1, Compat2, Compat3, Compat4, Compat5];
            for (argument, field) in arguments.iter_mut().zip(fields) {
                *argument = self.saved.get::<u32>(field).into();
            }
        } else {
            let fields = [Native0, Native1, Native2, Native3, Native4, Native5];
            for (argument, field) in arguments.iter_mut().zip(fields) {
                *argument = self.saved.get(field);
            }
        }
    }
}

/// Reads kernel memory at a bare address. A fault reads as zeroes.
#[inline(always)]
pub fn read<T: Pod>(address: u64) -> T {
    let word_type = opaque(&LAYOUT.word_type);
    let mut value = MaybeUninit::<T>::uninit();
    if word_type != 0 {
        // SAFETY: the loader turns this call into `bpf_rdonly_cast`, which has this signature and
        // whose result may be read whatever the address. All of `value` is written.
        unsafe {
            let cast: extern "C" fn(u64, u32) -> *const u64 = transmute(CAST_PLACEHOLDER as usize);
            if size_of::<T>() < 8 {
                return cast(address, word_type).cast::<T>().read_volatile();
            }
            for index in 0..size_of::<T>() / 8 {
                let word = cast(address + index as u64 * 8, word_type).read_volatile();
                value.as_mut_ptr().cast::<u64>().add(index).write(word);
            }
            return value.assume_init();
        }
    }
    // SAFETY: the helper fills all of `value`, with zeroes if it fails, and any bytes are a `T`.
    unsafe {
        let size = size_of::<T>() as u32;
        helpers::bpf_probe_read_kernel(value.as_mut_ptr().cast(), size, address as _);
        value.assume_init()
    }
}

#[inline(always)]
pub fn read_field<T: Pod>(address: u64, field: Field) -> T {
    read(address + offset(field))
}

#[inline(always)]
pub fn read_user<T: Pod>(address: u64) -> Option<T> {
    let mut value = MaybeUninit::<T>::uninit();
    // SAFETY: as in `read`.
    unsafe {
        let size = size_of::<T>() as u32;
        let status = helpers::bpf_probe_read_user(value.as_mut_ptr().cast(), size, address as _);
        (status == 0).then(|| value.assume_init())
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Memory {
    User,
    Kernel,
}

impl Memory {
    /// Fills `to`, and says whether that worked.
    #[inline(always)]
    pub fn copy(self, from: u64, to: &mut [u8]) -> bool {
        let (size, to) = (to.len() as u32, to.as_mut_ptr().cast());
        // SAFETY: the helpers write at most `size` bytes, and survive a bad source.
        0 == unsafe {
            match self {
                Self::User => helpers::bpf_probe_read_user(to, size, from as _),
                Self::Kernel => helpers::bpf_probe_read_kernel(to, size, from as _),
            }
        }
    }

    /// Copies a string, and returns its length with the NUL.
    #[inline(always)]
    pub fn copy_string(self, from: u64, to: &mut [u8]) -> Option<u32> {
        let (size, to) = (to.len() as u32, to.as_mut_ptr().cast());
        // SAFETY: as in `copy`.
        let length = unsafe {
            match self {
                Self::User => helpers::bpf_probe_read_user_str(to, size, from as _),
                Self::Kernel => helpers::bpf_probe_read_kernel_str(to, size, from as _),
            }
        };
        // Older kernels leave the NUL of an empty string out of its length.
        (length >= 0).then_some((length as u32).max(1))
    }
}

#[derive(Clone, Copy)]
#[repr(u64)]
pub enum Step {
    Again = 0,
    Done = 1,
}

/// Calls `step` up to `times` times. The verifier checks its body once and not once a turn.
#[inline(always)]
pub fn repeat<T>(times: u32, state: &mut T, step: extern "C" fn(u32, &mut &mut T) -> Step) {
    // The helper takes only a pointer into the stack.
    let mut state = state;
    // SAFETY: the helper passes `state` on to `step` as it is, and only during this call.
    unsafe { helpers::bpf_loop(times, step as *mut c_void, ptr::from_mut(&mut state).cast(), 0) };
}

/// As [`repeat`], for a loop that is usually done in one turn, which is then taken in line: with
/// speculation mitigations on, a call costs more than most steps.
#[inline(always)]
pub fn repeat_rarely<T>(
    times: u32,
    mut state: &mut T,
    step: extern "C" fn(u32, &mut &mut T) -> Step,
) {
    if let Step::Again = step(0, &mut state) {
        repeat(times, state, step);
    }
}

/// Adds to a counter that other CPUs add to, and returns its new value.
#[inline(always)]
pub fn add(counter: &mut u32, amount: u32) -> u32 {
    use core::intrinsics::{AtomicOrdering::SeqCst, atomic_xadd};
    // SAFETY: a reference is valid and aligned.
    unsafe { atomic_xadd::<u32, u32, { SeqCst }>(counter, amount) }.wrapping_add(amount)
}
