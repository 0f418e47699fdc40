//! Names an address, and tells the user's own code from the rest.

use std::{
    path::{Path, PathBuf},
    rc::Rc,
};

use blazesym::symbolize::{
    CodeInfo, Input, Symbolized, Symbolizer,
    source::{Elf, Source as File},
};
use tb_policy::{
    evidence::{Frame, Source},
    text::escape,
};

use crate::module::Module;

/// Parts of the paths of toolchains' and packages' sources.
const FOREIGN_SOURCES: &[&str] = &[
    "/rustc/",
    "/rust/deps/",
    "/.rustup/",
    "/.cargo/registry/",
    "/.cargo/git/",
    "/usr/include/",
    "/usr/lib/",
    "/go/src/",
    "/pkg/mod/",
    "/sysdeps/",
    // Where Node's releases are built.
    "/home/iojs/",
];
/// How the functions of runtimes start, for builds that have no line tables.
const FOREIGN_FUNCTIONS: &[&str] = &[
    "std::",
    "core::",
    "alloc::",
    "runtime.",
    "syscall.",
    "internal/",
    "os.",
    "net.",
    "tb_threadbox::",
    "threadbox::",
    "_",
];
/// What a Rust thread's closure is inlined into, so that its code is the user's.
const THREAD_BODY: &str = "::__rust_begin_short_backtrace";
const SYSTEM_DIRECTORIES: &[&str] = &["/usr/lib", "/lib"];
const SYSTEM_LIBRARIES: &[&str] = &["libc.so", "libc-", "ld-", "libstdc++", "libgcc_s", "libstd-"];
/// A saved stack must fit in one frame of a trace, whatever its names.
const MAX_BYTES: usize = 400;

#[derive(Default)]
pub(crate) struct Symbols {
    symbolizer: Symbolizer,
    pub(crate) directory: Option<PathBuf>,
}

fn is_system_library(path: &Path) -> bool {
    let (whole, name) =
        (path.to_string_lossy(), path.file_name().unwrap_or_default().to_string_lossy());
    SYSTEM_LIBRARIES.iter().any(|start| name.starts_with(start))
        || (name.contains(".so") && SYSTEM_DIRECTORIES.iter().any(|top| whole.starts_with(top)))
}

fn text(bytes: &[u8]) -> String {
    escape(&bytes[..bytes.len().min(MAX_BYTES)])
}

/// C's `f` is also the mangled name of the type `float`, so only a function's prefix counts.
fn demangled(name: &str) -> String {
    let rust = rustc_demangle::try_demangle(name).map(|it| format!("{it:#}")).ok();
    let cpp = || cpp_demangle::Symbol::new(name).ok()?.demangle().ok();
    rust.or_else(|| name.starts_with("_Z").then(cpp)?).unwrap_or_else(|| name.to_owned())
}

impl Symbols {
    pub(crate) fn forget(&mut self) {
        self.symbolizer = Symbolizer::new();
    }

    /// The frames at an address: those that were inlined there, and then the real one.
    pub(crate) fn frames(&self, module: &Module, address: u64) -> Rc<[Frame]> {
        let mut known = module.frames.borrow_mut();
        known.entry(address).or_insert_with(|| self.look_up(module, address).into()).clone()
    }

    fn look_up(&self, module: &Module, address: u64) -> Vec<Frame> {
        let is_system = is_system_library(&module.path);
        let frame = |function: Option<&str>, code: Option<&CodeInfo>| {
            let function = function.map(demangled);
            let function =
                function.as_deref().filter(|name| code.is_some() || !name.ends_with(THREAD_BODY));
            let place =
                code.and_then(|code| Some((code.to_path(), code.line.filter(|&it| it > 0)?)));
            let is_foreign = match (&place, function) {
                (Some((file, _)), _) => {
                    FOREIGN_SOURCES.iter().any(|part| file.to_string_lossy().contains(part))
                }
                (_, Some(name)) => {
                    let name = name.trim_start_matches(['<', '&']);
                    FOREIGN_FUNCTIONS.iter().any(|start| name.starts_with(start))
                }
                _ => false,
            };
            let source = place.map(|(file, line)| {
                let file = file.canonicalize().unwrap_or_else(|_| file.components().collect());
                let near = self.directory.as_ref().and_then(|top| file.strip_prefix(top).ok());
                Source { file: text(near.unwrap_or(&file).as_os_str().as_encoded_bytes()), line }
            });
            Frame {
                module: text(module.path.file_name().unwrap_or_default().as_encoded_bytes()),
                offset: module.offset_of(address).unwrap_or(0),
                function: function.map(|name| text(name.as_bytes()).replace(r"\x2a", "*")),
                source,
                is_own: !is_system && !is_foreign,
            }
        };
        // Reading a system library's debug information would take longer than most runs.
        let file = File::Elf(Elf { debug_syms: !is_system, ..Elf::new(&module.path) });
        let Ok(Symbolized::Sym(symbol)) =
            self.symbolizer.symbolize_single(&file, Input::VirtOffset(address))
        else {
            return vec![frame(None, None)];
        };
        let inlined =
            symbol.inlined.iter().rev().map(|it| frame(Some(&it.name), it.code_info.as_ref()));
        inlined.chain([frame(Some(&symbol.name), symbol.code_info.as_deref())]).collect()
    }
}
