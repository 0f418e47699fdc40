//! Turns a thread's registers and stack into source lines. It needs no frame pointers, and not the
//! process either: only to be told where that had its code.

mod module;
mod space;
mod symbols;
mod truncation;

use std::{
    path::{Path, PathBuf},
    rc::Rc,
};

use foldhash::HashMap;
use framehop::{
    FrameAddress, Unwinder,
    x86_64::{CacheX86_64, UnwindRegsX86_64},
};
use tb_policy::evidence::{Frame, Stack};

pub use crate::space::Space;
use crate::{
    module::{Identity, Module},
    symbols::Symbols,
};

/// The deepest that the user's own code is looked for.
const MAX_DEPTH: usize = 48;
/// How many of the callers of the user's own frame are kept.
const CALLERS: usize = 7;
/// Each holds a file open.
const MAX_MODULES: usize = 200;

/// A thread as it makes a call.
pub struct Sample<'a> {
    pub instruction: u64,
    pub stack_pointer: u64,
    pub frame_pointer: u64,
    /// A copy of the stack, and the address of its first byte.
    pub memory: (&'a [u8], u64),
}

#[derive(Default)]
pub struct Locator {
    modules: HashMap<PathBuf, (Identity, Option<Rc<Module>>)>,
    symbols: Symbols,
    rules: Option<CacheX86_64>,
}

impl Locator {
    /// Source files beneath `directory` are named from there.
    pub fn start_in(&mut self, directory: Option<PathBuf>) {
        self.symbols.directory = directory;
    }

    fn module(&mut self, path: &Path) -> Option<Rc<Module>> {
        let identity = Identity::of(path)?;
        match self.modules.get(path) {
            Some((known, module)) if *known == identity => return module.clone(),
            None if self.modules.len() < MAX_MODULES => truncation::survive(),
            // A file was rebuilt, or there are too many.
            _ => {
                self.modules.clear();
                self.symbols.forget();
            }
        }
        let module = Module::open(path).map(Rc::new);
        self.modules.insert(path.to_owned(), (identity, module.clone()));
        module
    }

    /// `None` if the thread was in code that no file holds, or in a file that cannot be read.
    pub fn locate(&mut self, space: &Space, sample: &Sample) -> Option<Stack> {
        let Sample { instruction, stack_pointer, frame_pointer, memory: (bytes, start) } = *sample;
        let mut read = |address: u64| {
            let rest = bytes.get(address.checked_sub(start).ok_or(())? as usize..).ok_or(())?;
            rest.first_chunk().map(|word| u64::from_ne_bytes(*word)).ok_or(())
        };
        let mut registers = UnwindRegsX86_64::new(instruction, stack_pointer, frame_pointer);
        let (mut next, mut frames) = (instruction, Vec::<Frame>::new());
        let is_site = |frame: &Frame| frame.is_own && frame.source.is_some();
        for depth in 0..MAX_DEPTH {
            // Each address is that of the instruction after the call.
            let Some((module, address)) = space.find(next.wrapping_sub(1), self) else { break };
            frames.extend_from_slice(&self.symbols.frames(&module, address));
            if frames.iter().position(is_site).is_some_and(|site| frames.len() > site + CALLERS) {
                break;
            }
            let place = match depth {
                0 => Some(FrameAddress::from_instruction_pointer(address + 1)),
                _ => FrameAddress::from_return_address(address + 1),
            };
            let rules = self.rules.get_or_insert_default();
            let caller = module.unwinder.unwind_frame(place?, &mut registers, rules, &mut read);
            let Ok(Some(caller)) = caller else { break };
            next = caller;
        }
        let site = frames.iter().position(is_site);
        let site = site.or_else(|| frames.iter().position(|frame| frame.is_own)).unwrap_or(0);
        frames.truncate(site + 1 + CALLERS);
        frames.drain(..site.saturating_sub(1));
        (!frames.is_empty()).then(|| Stack(frames.into()))
    }
}
