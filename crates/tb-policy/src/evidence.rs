//! Why a policy says what it does: the thread, the call and the source line behind each permission.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt,
    sync::Arc,
};

use serde::{Deserialize, Serialize};

use crate::{
    Access, Endpoint, PathPattern, Pledge, Program, Promise, Right, Rule, Thread, grant::Grant,
};

/// Its text is [escaped](crate::text::escape). Saved traces hold it by position.
#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Frame {
    /// The file name of the executable or library.
    pub module: String,
    /// Of the call, in that file.
    pub offset: u64,
    pub function: Option<String>,
    pub source: Option<Source>,
    /// It is not in a system library, a language's runtime or a downloaded package.
    pub is_own: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Source {
    /// Relative to where the program was started, if it is beneath that.
    pub file: String,
    pub line: u32,
}

/// From the function that the user's own code called, outward.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct Stack(pub Arc<Vec<Frame>>);

impl Stack {
    /// The first frame in the user's own code: one with a line, if any has.
    pub fn site(&self) -> Option<&Frame> {
        let own = || self.0.iter().filter(|frame| frame.is_own);
        own().find(|frame| frame.source.is_some()).or_else(|| own().next())
    }
}

impl fmt::Display for Frame {
    fn fmt(&self, formatter: &mut fmt::Formatter) -> fmt::Result {
        match (&self.source, &self.function) {
            (Some(Source { file, line }), Some(name)) => {
                write!(formatter, "{file}:{line} in {name}")
            }
            (Some(Source { file, line }), None) => write!(formatter, "{file}:{line}"),
            (None, Some(name)) => write!(formatter, "{name} in {}", self.module),
            (None, None) => write!(formatter, "{}+{:#x}", self.module, self.offset),
        }
    }
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
pub struct PathNeed {
    /// With `*` for what differs from run to run.
    pub path: PathPattern,
    /// What a policy lists for it: itself, or the directory that Landlock needs.
    pub entry: PathPattern,
    pub access: Access,
}

/// What one operation needs of a policy.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Needs {
    pub rule: Option<Rule>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub promises: BTreeSet<Promise>,
    #[serde(skip_serializing_if = "BTreeSet::is_empty")]
    pub pledges: BTreeSet<Pledge>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub paths: Vec<PathNeed>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<Endpoint>,
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub rights: BTreeMap<String, BTreeSet<Right>>,
}

impl Needs {
    /// The least that gives them to a thread, or to the loader.
    pub fn grant(&self, thread: Option<&str>, is_runtime: bool) -> Program {
        let mut program = Program { start_up_unseen: true, ..Program::default() };
        let paths = if is_runtime { &mut program.runtime.paths } else { &mut program.paths };
        for PathNeed { entry, access, .. } in &self.paths {
            paths.entry(entry.clone()).or_default().insert(*access);
        }
        let syscalls = self.rule.into_iter().collect();
        match thread {
            Some(name) => {
                let thread = Thread { threadbox: self.promises.clone(), syscalls };
                program.threads.insert(name.to_owned(), thread);
            }
            None => program.runtime.syscalls = syscalls,
        }
        program.network.extend(self.endpoint.clone());
        Program { pledge: self.pledges.clone(), descriptors: self.rights.clone(), ..program }
    }
}

/// One distinct operation of one named thread.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Cause {
    /// `None` for the loader.
    pub thread: Option<String>,
    /// Decoded, with its paths and addresses.
    pub call: String,
    pub count: u64,
    pub needs: Needs,
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub stack: Option<Stack>,
}

impl Cause {
    pub fn site(&self) -> Option<&Frame> {
        self.stack.as_ref()?.site()
    }

    /// Whether the operation is one that the permission is there for.
    pub fn explains(&self, grant: Grant) -> bool {
        let (needs, is_by) = (&self.needs, |name| self.thread.as_deref() == name);
        let calls = |rule: Rule| needs.rule.is_some_and(|own| rule.covers(own));
        match grant {
            Grant::Pledge(promise) => needs.pledges.contains(&promise),
            Grant::Network(endpoint) => {
                needs.endpoint.as_ref().is_some_and(|own| endpoint.covers(own))
            }
            Grant::Path(path, access) | Grant::RuntimePath(path, access) => {
                needs.paths.iter().any(|own| own.access == access && path.covers(&own.path))
            }
            Grant::Right(name, right) => {
                needs.rights.get(name).is_some_and(|own| own.contains(&right))
            }
            Grant::Promise(name, promise) => is_by(Some(name)) && needs.promises.contains(&promise),
            Grant::Syscall(name, rule) => is_by(Some(name)) && calls(rule),
            Grant::RuntimeSyscall(rule) => is_by(None) && calls(rule),
        }
    }
}

/// Each program's causes, in the order in which they first happened.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Evidence(pub BTreeMap<PathPattern, Vec<Cause>>);

impl Evidence {
    /// The first cause of a permission, or the first that has a site if any has.
    pub fn explain(&self, program: &PathPattern, grant: Grant) -> Option<&Cause> {
        let causes = || self.0.get(program).into_iter().flatten();
        let located = causes().find(|cause| cause.explains(grant) && cause.site().is_some());
        located.or_else(|| causes().find(|cause| cause.explains(grant)))
    }

    /// Adds a later run's. What both runs did is as the later one has it, so lines stay true.
    pub fn merge(&mut self, later: Self) {
        for (program, mut causes) in later.0 {
            let earlier = self.0.remove(&program).unwrap_or_default();
            let again: foldhash::HashSet<_> =
                causes.iter().map(|cause| (&cause.thread, &cause.needs)).collect();
            let mut kept: Vec<Cause> = earlier;
            kept.retain(|cause| !again.contains(&(&cause.thread, &cause.needs)));
            causes.append(&mut kept);
            self.0.insert(program, causes);
        }
    }
}
