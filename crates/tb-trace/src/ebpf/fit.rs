//! Fits a committed object to the running kernel.

use aya::{Ebpf, EbpfLoader};
use tb_abi::layout::{CAST_PLACEHOLDER, FIELD_PATHS, Field, Layout};

use super::{Unavailable, btf::Btf};

pub(super) const KERNEL_BTF: &str = "/sys/kernel/btf/vmlinux";

const CALL: u8 = 0x85;
const TO_KFUNC: u8 = 0x20;
/// `r0 = r1`.
const MOVE_ARGUMENT: u64 = u64::from_le_bytes([0xbf, 0x10, 0, 0, 0, 0, 0, 0]);

struct Fitted {
    layout: Layout,
    /// In words, which keeps the instructions aligned.
    object: Vec<u64>,
}

fn call(kind: u8, id: u32) -> u64 {
    u64::from(id) << 32 | u64::from(u16::from_le_bytes([CALL, kind]))
}

fn fit(object: &[u8], kernel_btf: &[u8], attaches: bool) -> Result<Fitted, Unavailable> {
    let btf = Btf::index(kernel_btf).ok_or(Unavailable::UnknownKernel("BTF format"))?;
    let mut offsets = [0; FIELD_PATHS.len()];
    for (offset, path) in offsets.iter_mut().zip(FIELD_PATHS) {
        *offset = btf.locate(path).ok_or(Unavailable::UnknownKernel(path))?;
    }
    // The probes fetch these three in one read.
    let dentry = [Field::DentryParent, Field::DentryName, Field::DentryInode]
        .map(|field| offsets[field as usize]);
    if dentry != [dentry[0], dentry[0] + 8, dentry[0] + 24] {
        return Err(Unavailable::UnknownKernel("dentry"));
    }

    // aya links no kfuncs. Without this one the calls are dead code, but must still be valid.
    let cast = btf.function_id("bpf_rdonly_cast").zip(btf.struct_id("timespec64"));
    let linked = cast.map_or(MOVE_ARGUMENT, |(function, _)| call(TO_KFUNC, function));
    let mut object: Vec<u64> = bytemuck::pod_collect_to_vec(object);
    object
        .iter_mut()
        .filter(|word| **word == call(0, CAST_PLACEHOLDER))
        .for_each(|word| *word = linked);
    Ok(Fitted {
        layout: Layout {
            offsets,
            word_type: cast.map_or(0, |(_, word_type)| word_type),
            attaches: attaches.into(),
        },
        object,
    })
}

/// Creates an object's maps. Its programs are yet to be loaded, with the kernel's BTF that is returned.
pub fn load_object(
    object: &[u8],
    attaches: bool,
    configure: impl FnOnce(&mut EbpfLoader),
) -> Result<(Ebpf, aya::Btf), Unavailable> {
    let kernel_btf = std::fs::read(KERNEL_BTF).map_err(Unavailable::NoBtf)?;
    // A new loader parses the kernel's BTF for itself, and will not share the result.
    let (loader, parsed) = std::thread::scope(|scope| {
        let parsed = scope.spawn(|| {
            (fit(object, &kernel_btf, attaches), aya::Btf::parse(&kernel_btf, <_>::default()))
        });
        (EbpfLoader::new(), parsed.join().expect("parsing does not panic"))
    });
    drop(kernel_btf);
    let (fitted, btf) = (parsed.0?, parsed.1.map_err(Unavailable::refused)?);
    let mut loader = loader;
    configure(loader.btf(None).allow_unsupported_maps().override_global(
        "LAYOUT",
        bytemuck::bytes_of(&fitted.layout),
        true,
    ));
    Ok((loader.load(bytemuck::cast_slice(&fitted.object)).map_err(Unavailable::refused)?, btf))
}
