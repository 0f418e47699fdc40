//! The operation being recorded: its hash, and the record that describes it if it is new.

use bytemuck::Zeroable;
use tb_abi::{
    maps::{Loss, Place},
    spec::Spec,
    wire::{Call, STACK_BYTES, Sample, Sighting, Span, TEXT_CAPACITY, Target, UNFINISHED},
};

use crate::{
    kernel::{Memory, Step, opaque, repeat_rarely},
    maps::{lose, shared},
};

pub(crate) const PATH_MAX: usize = 4096;
/// Items that one turn of a hot loop takes, as a turn costs more than an item.
pub(crate) const STRIDE: u32 = 8;

#[repr(C)]
pub(crate) struct Record {
    pub(crate) sighting: Sighting,
    pub(crate) call: Call,
    /// With room for one more path, so that a write needs one bounds check.
    pub(crate) text: [u8; TEXT_CAPACITY + PATH_MAX],
}

#[repr(C)]
pub(crate) struct Scratch {
    pub(crate) arguments: [u64; 8],
    pub(crate) result: u64,
    pub(crate) spec: Spec,
    pub(crate) hash: u64,
    /// For each target, the file to name if the operation is new. A null mount means none.
    pub(crate) places: [Place; 4],
    /// Where a loop has got to.
    pub(crate) cursor: Place,
    pub(crate) text_used: u32,
    /// Set when the operation could not be read whole.
    pub(crate) is_spoiled: u32,
    pub(crate) record: Record,
}

#[inline(always)]
pub(crate) fn mix(hash: u64, value: u64) -> u64 {
    let product = (hash ^ value).wrapping_mul(0x9e37_79b9_7f4a_7c15);
    product ^ (product >> 32)
}

impl Scratch {
    #[inline(always)]
    pub(crate) fn begin(&mut self, number: u32, errno: u16) {
        self.record.call = Call { number, errno, ..Call::zeroed() };
        self.hash = mix(1, u64::from(number) << 16 | u64::from(errno));
        self.text_used = 0;
        self.is_spoiled = 0;
        for place in &mut self.places {
            place.mount = 0;
        }
    }

    #[inline(always)]
    pub(crate) fn mix(&mut self, value: u64) {
        self.hash = mix(self.hash, value);
    }

    #[inline(always)]
    pub(crate) fn argument(&self, index: u8) -> u64 {
        opaque(&self.arguments[usize::from(index) % 8])
    }

    #[inline(always)]
    pub(crate) fn succeeded(&self) -> bool {
        self.record.call.errno == 0
    }

    #[inline(always)]
    pub(crate) fn is_unfinished(&self) -> bool {
        self.record.call.errno == UNFINISHED
    }

    #[inline(always)]
    pub(crate) fn target(&mut self, index: u32) -> &mut Target {
        &mut self.record.call.targets[index as usize % 4]
    }

    #[inline(always)]
    pub(crate) fn place(&mut self, index: u32) -> &mut Place {
        &mut self.places[index as usize % 4]
    }

    #[inline(always)]
    pub(crate) fn set_value(&mut self, index: usize, value: u32) {
        self.record.call.values[index % 4] = value;
        self.mix(u64::from(value) << 8 | index as u64);
    }

    #[inline(always)]
    pub(crate) fn spoil(&mut self, loss: Loss) {
        self.is_spoiled = 1;
        lose(loss);
        if let Some(shared) = shared() {
            shared.progress.spoiled_call = self.record.call.number;
        }
    }

    /// Notes that an argument could not be read. A failed call may never have had a valid one.
    #[inline(always)]
    pub(crate) fn unreadable(&mut self) {
        if self.succeeded() {
            self.spoil(Loss::Unreadable);
        }
    }

    /// The text as room for a stack, once the operation has been sent.
    #[inline(always)]
    pub(crate) fn as_stack(&mut self) -> (&mut Sample, &mut [u8; STACK_BYTES]) {
        const { assert!(size_of::<Sample>() + STACK_BYTES <= TEXT_CAPACITY) };
        let text = self.record.text.as_mut_ptr();
        // SAFETY: both fit side by side, the text is aligned for words, and any bytes are a `Sample`.
        unsafe { (&mut *text.cast(), &mut *text.add(size_of::<Sample>()).cast()) }
    }

    /// The free text, with room for a path.
    #[inline(always)]
    pub(crate) fn free_text(&mut self) -> Option<&mut [u8; PATH_MAX]> {
        let used = opaque(&self.text_used) as usize;
        if used > TEXT_CAPACITY - PATH_MAX {
            self.spoil(Loss::TooLong);
            return None;
        }
        self.record.text[used..].first_chunk_mut()
    }

    /// Makes the first `length` bytes of the free text a target's, and hashes them.
    #[inline(always)]
    pub(crate) fn keep_text(&mut self, target: u32, length: u32) {
        #[inline(always)]
        extern "C" fn hash_words(_: u32, scratch: &mut &mut Scratch) -> Step {
            let Place { mount: start, dentry: end } = opaque(&scratch.cursor);
            if start > TEXT_CAPACITY as u64 || start >= end {
                return Step::Done;
            }
            let words = scratch.record.text.as_ptr().wrapping_add(start as usize).cast::<u64>();
            let (mut left, mut hash) = (end - start, scratch.hash);
            for index in 0..STRIDE as usize {
                // SAFETY: the word is inside the text, and aligned as each text's start is.
                let word = unsafe { words.add(index).read() };
                if left <= 8 {
                    scratch.hash = mix(hash, word << ((8 - left) * 8 % 64));
                    return Step::Done;
                }
                (left, hash) = (left - 8, mix(hash, word));
            }
            (scratch.cursor.mount, scratch.hash) = (start + 8 * u64::from(STRIDE), hash);
            Step::Again
        }

        let start = self.text_used;
        self.target(target).text = Span { start: start as u16, length: length as u16 };
        self.cursor = Place { mount: start.into(), dentry: (start + length).into() };
        self.text_used = start + length.next_multiple_of(8);
        self.mix(u64::from(length) << 8 | u64::from(target));
        repeat_rarely(length.div_ceil(8 * STRIDE), self, hash_words);
    }

    /// Reads a string into the free text. Returns its length and first byte.
    #[inline(always)]
    pub(crate) fn read_string(&mut self, memory: Memory, address: u64) -> Option<(u32, u8)> {
        let text = self.free_text()?;
        let Some(length) = memory.copy_string(address, text) else {
            self.unreadable();
            return None;
        };
        Some((length - 1, text[0]))
    }
}

/// Defines a global BPF function. The verifier checks one once for each program, however many
/// paths lead to it, which is what keeps loading fast.
macro_rules! checked_once {
    ($(#[$doc:meta])* fn $name:ident(
        $scratch:ident $(, &mut $thread:ident)? $(; $($number:ident: $type:ty),*)?
    ) $body:block) => {
        $(#[$doc])*
        #[inline(always)]
        pub(crate) fn $name(
            $scratch: &mut $crate::scratch::Scratch,
            $($thread: &mut tb_abi::maps::Thread,)?
            $($($number: $type),*)?
        ) {
            #[inline(never)]
            #[unsafe(export_name = stringify!($name))]
            unsafe extern "C" fn $name(
                $scratch: *mut $crate::scratch::Scratch,
                $($thread: *mut tb_abi::maps::Thread,)?
                $($($number: $type),*)?
            ) -> i32 {
                // SAFETY: the one caller passes references. The verifier wants the null checks.
                let Some($scratch) = (unsafe { $scratch.as_mut() }) else { return 0 };
                // SAFETY: as above.
                $(let Some($thread) = (unsafe { $thread.as_mut() }) else { return 0 };)?
                // The closure lets the body give up with `?`.
                #[allow(clippy::redundant_closure_call)]
                let finished = (|| -> Option<()> { $body; Some(()) })();
                finished.is_some().into()
            }
            // SAFETY: the pointers come from references.
            unsafe { $name($scratch, $($thread,)? $($($number),*)?) };
        }
    };
}
pub(crate) use checked_once;

// A per-CPU value can be no larger.
const _: () = assert!(size_of::<Scratch>() <= 32 * 1024);
