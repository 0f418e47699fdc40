//! An executable or a library, with its rules for unwinding.

use std::{
    cell::RefCell,
    fs::File,
    ops::{Deref, Range},
    os::unix::fs::MetadataExt,
    path::{Path, PathBuf},
    rc::Rc,
};

use elf::{ElfBytes, abi, endian::AnyEndian, segment::ProgramHeader};
use foldhash::HashMap;
use framehop::{ExplicitModuleSectionInfo, Unwinder, x86_64::UnwinderX86_64};
use memmap2::Mmap;
use tb_policy::evidence::Frame;

/// What tells a file from an earlier build at the same path.
#[derive(PartialEq)]
pub(crate) struct Identity([u64; 4]);

impl Identity {
    /// `None` for anything but a regular file, since opening that could block.
    pub(crate) fn of(path: &Path) -> Option<Self> {
        let file = path.metadata().ok().filter(|file| file.is_file())?;
        Some(Self([file.ino(), file.size(), file.mtime() as u64, file.mtime_nsec() as u64]))
    }
}

pub(crate) struct Section(Rc<Mmap>, Range<usize>);

impl Deref for Section {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        self.0.get(self.1.clone()).unwrap_or_default()
    }
}

pub(crate) struct Module {
    pub(crate) path: PathBuf,
    pub(crate) entry: u64,
    /// Not empty.
    code: Vec<ProgramHeader>,
    /// It knows this module alone, at the addresses that it was linked for.
    pub(crate) unwinder: UnwinderX86_64<Section>,
    pub(crate) frames: RefCell<HashMap<u64, Rc<[Frame]>>>,
}

impl Module {
    pub(crate) fn open(path: &Path) -> Option<Self> {
        // SAFETY: the bytes are only parsed, and `truncation` covers a file that shrinks.
        let bytes = Rc::new(unsafe { Mmap::map(&File::open(path).ok()?) }.ok()?);
        let elf = ElfBytes::<AnyEndian>::minimal_parse(&bytes).ok()?;
        let is_code = |it: &ProgramHeader| it.p_type == abi::PT_LOAD && it.p_flags & abi::PF_X != 0;
        let code: Vec<_> = elf.segments()?.iter().filter(is_code).collect();
        let end = code.iter().map(|it| it.p_vaddr.saturating_add(it.p_memsz)).max()?;

        let section = |name| {
            let header = elf.section_header_by_name(name).ok()??;
            let span = |start: u64| start..start.saturating_add(header.sh_size);
            let Range { start, end } = span(header.sh_offset);
            Some((Section(bytes.clone(), start as usize..end as usize), span(header.sh_addr)))
        };
        let (eh_frame, eh_frame_svma) = section(".eh_frame").unzip();
        let (eh_frame_hdr, eh_frame_hdr_svma) = section(".eh_frame_hdr").unzip();
        let sections = ExplicitModuleSectionInfo {
            base_svma: 0,
            text_svma: section(".text").unzip().1,
            got_svma: section(".got").unzip().1,
            eh_frame,
            eh_frame_svma,
            eh_frame_hdr,
            eh_frame_hdr_svma,
            text: None,
            stubs_svma: None,
            stub_helper_svma: None,
            unwind_info: None,
            debug_frame: None,
            text_segment_svma: None,
            text_segment: None,
        };
        let mut unwinder = UnwinderX86_64::new();
        unwinder.add_module(framehop::Module::new(String::new(), 0..end, 0, sections));
        let (path, entry) = (path.to_owned(), elf.ehdr.e_entry);
        Some(Self { path, entry, code, unwinder, frames: RefCell::default() })
    }

    pub(crate) fn first_code(&self) -> u64 {
        self.code[0].p_vaddr
    }

    pub(crate) fn address_of(&self, offset: u64) -> Option<u64> {
        self.code.iter().find_map(|it| {
            offset.checked_sub(it.p_offset).filter(|&by| by < it.p_filesz)?.checked_add(it.p_vaddr)
        })
    }

    pub(crate) fn offset_of(&self, address: u64) -> Option<u64> {
        self.code.iter().find_map(|it| {
            address.checked_sub(it.p_vaddr).filter(|&by| by < it.p_filesz)?.checked_add(it.p_offset)
        })
    }
}
