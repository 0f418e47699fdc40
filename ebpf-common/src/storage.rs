//! Maps.

use core::ptr;

use aya_ebpf::{
    bindings::{
        BPF_F_NO_PREALLOC, BPF_LOCAL_STORAGE_GET_F_CREATE, bpf_map_type::BPF_MAP_TYPE_TASK_STORAGE,
    },
    helpers::generated as helpers,
};

use crate::kernel::Typed;

/// A task-storage map, for which aya has no type.
#[repr(C)]
pub struct TaskStorage<T> {
    r#type: *const [i32; BPF_MAP_TYPE_TASK_STORAGE as usize],
    key: *const i32,
    value: *const T,
    max_entries: *const [i32; 0],
    map_flags: *const [i32; BPF_F_NO_PREALLOC as usize],
}

// SAFETY: the pointers only describe the map to the loader, and are never read.
unsafe impl<T> Sync for TaskStorage<T> {}

impl<T> TaskStorage<T> {
    #[expect(clippy::new_without_default, reason = "a map is only ever a static")]
    pub const fn new() -> Self {
        Self {
            r#type: ptr::null(),
            key: ptr::null(),
            value: ptr::null(),
            max_entries: ptr::null(),
            map_flags: ptr::null(),
        }
    }

    #[inline(always)]
    fn lookup(&self, task: Typed, flags: u32) -> Option<&'static mut T> {
        let map = ptr::from_ref(self).cast_mut().cast();
        // SAFETY: the helper returns null or a `T` that outlives the running program.
        unsafe {
            helpers::bpf_task_storage_get(map, task.0.cast(), ptr::null_mut(), flags.into())
                .cast::<T>()
                .as_mut()
        }
    }

    #[inline(always)]
    pub fn get(&self, task: Typed) -> Option<&'static mut T> {
        self.lookup(task, 0)
    }

    #[inline(always)]
    pub fn create(&self, task: Typed) -> Option<&'static mut T> {
        self.lookup(task, BPF_LOCAL_STORAGE_GET_F_CREATE)
    }
}

/// An entry of an array map.
#[inline(always)]
pub fn entry<T>(value: Option<*mut T>) -> Option<&'static mut T> {
    // SAFETY: array entries outlive the program. CPUs race only on words that tolerate it.
    value.map(|value| unsafe { &mut *value })
}
