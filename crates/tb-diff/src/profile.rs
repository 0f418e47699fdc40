//! Reads an OCI seccomp profile, with Docker's extensions, as it holds on x86-64.

use std::collections::{BTreeMap, BTreeSet};

use serde::Deserialize;
use serde_json::Value;
use tb_policy::{Syscall, text::Printable};

use crate::arguments::{Arguments, Pattern};

/// How many patterns of arguments a profile may come to. A range takes up to 64.
const MAX_PATTERNS: usize = 200_000;
const NATIVE: &str = "SCMP_ARCH_X86_64";
const COMPAT: &str = "SCMP_ARCH_X86";

#[derive(Debug, thiserror::Error)]
pub enum ProfileError {
    #[error("it is not valid JSON: {0}")]
    Json(serde_json::Error),
    #[error("it is not an OCI seccomp profile: {}", Printable(.0))]
    Shape(serde_json::Error),
    #[error("it is for other architectures; add {NATIVE} to `architectures`")]
    Architecture,
    #[error("a rule is on argument {0}, and calls have only 0 to 5; correct its `index`")]
    Index(usize),
    #[error("`{}` is no syscall's name, and a runtime would pass over it; correct it", Printable(.0))]
    Name(String),
    #[error("a rule has no `names`; give it some, or remove it")]
    Nameless,
    #[error("its rules on arguments come to over {MAX_PATTERNS} bit patterns; use fewer ranges")]
    TooLarge,
}

#[derive(Clone, Copy, PartialEq, Deserialize)]
enum Action {
    #[serde(rename = "SCMP_ACT_ALLOW", alias = "SCMP_ACT_LOG")]
    Allow,
    #[serde(rename = "SCMP_ACT_NOTIFY", alias = "SCMP_ACT_TRACE")]
    Ask,
    #[serde(rename = "SCMP_ACT_ERRNO")]
    Fail,
    #[serde(rename = "SCMP_ACT_KILL", alias = "SCMP_ACT_TRAP")]
    #[serde(alias = "SCMP_ACT_KILL_PROCESS", alias = "SCMP_ACT_KILL_THREAD")]
    Kill,
}

#[derive(Clone, Copy, Deserialize)]
#[serde(rename_all = "SCREAMING_SNAKE_CASE")]
#[expect(clippy::enum_variant_names, reason = "they are libseccomp's names")]
enum Operator {
    ScmpCmpEq,
    ScmpCmpNe,
    ScmpCmpLt,
    ScmpCmpLe,
    ScmpCmpGt,
    ScmpCmpGe,
    ScmpCmpMaskedEq,
}

/// Here and below, keys are in lower case: the runtimes that are written in Go ignore theirs.
#[derive(Deserialize)]
struct File {
    defaultaction: Action,
    defaulterrnoret: Option<i32>,
    #[serde(default)]
    architectures: Vec<String>,
    #[serde(default)]
    archmap: Vec<Architecture>,
    #[serde(default)]
    syscalls: Vec<Entry>,
}

#[derive(Deserialize)]
struct Architecture {
    architecture: String,
    #[serde(default)]
    subarchitectures: Vec<String>,
}

#[derive(Deserialize)]
struct Entry {
    name: Option<String>,
    #[serde(default)]
    names: Vec<String>,
    action: Action,
    errnoret: Option<i32>,
    #[serde(default)]
    args: Vec<Condition>,
    #[serde(default)]
    includes: Circumstances,
    #[serde(default)]
    excludes: Circumstances,
}

#[derive(Deserialize)]
struct Condition {
    #[serde(default)]
    index: usize,
    #[serde(default)]
    value: u64,
    #[serde(default)]
    valuetwo: u64,
    op: Operator,
}

/// Those that Docker gives a container unless it is told otherwise.
const DEFAULT_CAPABILITIES: &str = "CAP_AUDIT_WRITE CAP_CHOWN CAP_DAC_OVERRIDE CAP_FOWNER CAP_FSETID CAP_KILL \
    CAP_MKNOD CAP_NET_BIND_SERVICE CAP_NET_RAW CAP_SETFCAP CAP_SETGID CAP_SETPCAP CAP_SETUID CAP_SYS_CHROOT";

#[derive(Default, Deserialize)]
#[serde(default)]
struct Circumstances {
    caps: Vec<String>,
    arches: Vec<String>,
}

impl Condition {
    fn patterns(&self) -> Vec<Pattern> {
        let &Self { index, value, valuetwo, op } = self;
        let (is_below, is_equal, is_above) = match op {
            Operator::ScmpCmpMaskedEq => {
                return Pattern::masked(index, value, valuetwo & value).into_iter().collect();
            }
            Operator::ScmpCmpEq => (false, true, false),
            Operator::ScmpCmpNe => (true, false, true),
            Operator::ScmpCmpLt => (true, false, false),
            Operator::ScmpCmpLe => (true, true, false),
            Operator::ScmpCmpGt => (false, false, true),
            Operator::ScmpCmpGe => (false, true, true),
        };
        let side =
            |is_in, above| if is_in { Pattern::beyond(index, value, above) } else { Vec::new() };
        let equal = Pattern::masked(index, !0, value).filter(|_| is_equal);
        [side(is_below, false), side(is_above, true), equal.into_iter().collect()].concat()
    }
}

impl Entry {
    fn is_for_this_architecture(&self) -> bool {
        let has_it = |it: &Circumstances| it.arches.iter().any(|arch| arch == "amd64");
        (self.includes.arches.is_empty() || has_it(&self.includes)) && !has_it(&self.excludes)
    }

    fn patterns(&self) -> Result<Vec<Pattern>, ProfileError> {
        let indexes: BTreeSet<usize> = self.args.iter().map(|it| it.index).collect();
        if let Some(&index @ 6..) = indexes.last() {
            return Err(ProfileError::Index(index));
        }
        let mut each = self.args.iter().map(Condition::patterns);
        // runc and crun make a rule of each condition if two are on one argument.
        if indexes.len() < self.args.len() {
            return Ok(each.flatten().take(MAX_PATTERNS + 1).collect());
        }
        each.try_fold(vec![Pattern::ANY], |so_far, next| {
            if so_far.len() * next.len() > MAX_PATTERNS {
                return Err(ProfileError::TooLarge);
            }
            Ok(so_far.iter().flat_map(|one| next.iter().filter_map(|two| one.and(*two))).collect())
        })
    }
}

/// Nulls go too, as Go writes them for empty lists.
fn in_lower_case(value: Value) -> Value {
    match value {
        Value::Array(items) => items.into_iter().map(in_lower_case).collect(),
        Value::Object(fields) => {
            let given = fields.into_iter().filter(|(_, value)| !value.is_null());
            given.map(|(key, value)| (key.to_ascii_lowercase(), in_lower_case(value))).collect()
        }
        other => other,
    }
}

#[derive(Clone, Copy)]
struct Verdict {
    action: Action,
    errno: Option<i32>,
}

pub struct Profile {
    otherwise: Verdict,
    has_compat: bool,
    rules: BTreeMap<Syscall, Vec<(Verdict, Vec<Pattern>)>>,
    /// How many of Docker's rules were passed over, as they hold only with some capability.
    pub capability_rules: usize,
}

impl Profile {
    /// Reads a profile, or a container's `config.json` that holds one.
    pub fn parse(text: &str) -> Result<Self, ProfileError> {
        let whole = in_lower_case(serde_json::from_str(text).map_err(ProfileError::Json)?);
        let file = File::deserialize(whole.pointer("/linux/seccomp").unwrap_or(&whole))
            .map_err(ProfileError::Shape)?;
        let mapped = file.archmap.iter().filter(|it| it.architecture == NATIVE);
        let mut others =
            file.architectures.iter().chain(mapped.flat_map(|it| &it.subarchitectures));
        if !file.architectures.is_empty() && !file.architectures.iter().any(|it| it == NATIVE) {
            return Err(ProfileError::Architecture);
        }
        let mut profile = Self {
            otherwise: Verdict { action: file.defaultaction, errno: file.defaulterrnoret },
            has_compat: others.any(|it| it == COMPAT),
            rules: BTreeMap::new(),
            capability_rules: 0,
        };
        let mut room = MAX_PATTERNS;
        for entry in file.syscalls.iter().filter(|entry| entry.is_for_this_architecture()) {
            if entry.names.is_empty() && entry.name.is_none() {
                return Err(ProfileError::Nameless);
            }
            let is_default =
                |name: &String| DEFAULT_CAPABILITIES.split_whitespace().any(|it| it == name);
            if !entry.includes.caps.iter().all(is_default)
                || entry.excludes.caps.iter().any(is_default)
            {
                profile.capability_rules += 1;
                continue;
            }
            let (verdict, patterns) =
                (Verdict { action: entry.action, errno: entry.errnoret }, entry.patterns()?);
            // Runtimes pass over the names of other architectures' calls too.
            let names = entry.names.iter().chain(&entry.name);
            let is_odd = |byte| !matches!(byte, b'a'..=b'z' | b'0'..=b'9' | b'_');
            if let Some(name) = names.clone().find(|name| name.bytes().any(is_odd)) {
                return Err(ProfileError::Name(name.clone()));
            }
            for call in
                names.flat_map(|name| [false, true].map(|abi| Syscall::find(name, abi))).flatten()
            {
                room = room.checked_sub(patterns.len()).ok_or(ProfileError::TooLarge)?;
                profile.rules.entry(call).or_default().push((verdict, patterns.clone()));
            }
        }
        Ok(profile)
    }

    /// With which arguments a call is surely allowed, or may be: where rules overlap, or a listener
    /// decides, the two differ.
    pub(crate) fn arguments(&self, call: Syscall, surely: bool) -> Arguments {
        if call.is_compat() && !self.has_compat {
            return Arguments::default();
        }
        let allows =
            |it: Verdict| it.action == Action::Allow || (!surely && it.action == Action::Ask);
        let patterns = |allowing: bool| {
            let rules = self.rules.get(&call).into_iter().flatten();
            // Runtimes drop a rule that only repeats the default.
            let counts = |it: Verdict| {
                allows(it) == allowing
                    && (it.action, it.errno) != (self.otherwise.action, self.otherwise.errno)
            };
            rules.filter(|(it, _)| counts(*it)).flat_map(|(_, patterns)| patterns.clone()).collect()
        };
        match (allows(self.otherwise), surely) {
            (true, _) => Arguments { allowed: vec![Pattern::ANY], denied: patterns(false) },
            (false, true) => Arguments { allowed: patterns(true), denied: patterns(false) },
            (false, false) => Arguments::any_of(patterns(true)),
        }
    }

    /// Whether a call gets ENOSYS, from which callers fall back.
    pub(crate) fn hides(&self, call: Syscall) -> bool {
        let first = self.rules.get(&call).and_then(|rules| rules.first());
        let verdict = first.map_or(self.otherwise, |(verdict, _)| *verdict);
        verdict.action == Action::Fail && verdict.errno == Some(libc::ENOSYS)
    }
}
