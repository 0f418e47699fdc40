//! Whom the broker may act for, and as whom.

use foldhash::HashSet;
use nix::sys::stat::Mode;
use tb_policy::{
    filter::Test,
    twins::{Case, fits, in_each_abi},
};
use tb_supervisor::{Call, Task, proc::TaskStatus};

const NEW_LAYER: &str = "landlock_restrict_self";
const CHANGING_USER: &str =
    "setuid setreuid setresuid setfsuid setgid setregid setresgid setfsgid setgroups capset";
/// These take capabilities from the next program.
const LIMITING_ROOT: [i32; 2] = [libc::PR_CAPBSET_DROP, libc::PR_SET_SECUREBITS];

pub(crate) struct Caller {
    pub(crate) process: Task,
    pub(crate) umask: Option<Mode>,
    /// Its user, its group and its other groups, if they are not tb's.
    pub(crate) ids: Option<(u32, u32, Vec<u32>)>,
}

pub(crate) struct Callers {
    own: TaskStatus,
    /// The calls that can make a task less than tb.
    pub(crate) telling: Vec<Case>,
    /// None of those has been made, which spares reading each caller's status.
    are_all_as_tb: bool,
    /// A Landlock layer has been put on somewhere.
    has_layers: bool,
    /// The tasks that are known to be under one. They must not get round it through tb.
    layered: HashSet<Task>,
}

impl Callers {
    pub(crate) fn new(is_launched_as_tb: bool) -> Self {
        let (own, mut telling) = (TaskStatus::own(), in_each_abi(NEW_LAYER, &[]));
        let is_mixed = |field| {
            let ids: Vec<_> = own.field(field).unwrap_or_default().split_whitespace().collect();
            ids.windows(2).any(|pair| pair[0] != pair[1])
        };
        // Nobody else has anything to give up.
        if own.mask("CapPrm") != 0 || is_mixed("Uid") || is_mixed("Gid") {
            telling.extend(CHANGING_USER.split(' ').flat_map(|name| in_each_abi(name, &[])));
            let limiting = LIMITING_ROOT.map(|option| [Test::equals(0, option as u32)]);
            telling.extend(limiting.iter().flat_map(|tests| in_each_abi("prctl", tests)));
        }
        // An exec takes capabilities from all but root.
        let keeps_capabilities = own.mask("CapEff") == 0 || own.number("Uid") == Some(0);
        let are_all_as_tb = is_launched_as_tb && keeps_capabilities;
        Self { own, telling, are_all_as_tb, has_layers: false, layered: HashSet::default() }
    }

    pub(crate) fn note(&mut self, call: &Call) {
        self.are_all_as_tb &=
            !self.telling.iter().any(|case| fits(case, call.syscall, call.arguments));
        if call.syscall.native_name() == NEW_LAYER {
            self.has_layers = true;
            self.layered.insert(call.task);
        }
    }

    pub(crate) fn inherit(&mut self, parent: Task, task: Task) {
        match self.layered.contains(&parent) {
            true => self.layered.insert(task),
            // Its id may have been another's.
            false => self.layered.remove(&task),
        };
    }

    /// `None` if tb must not act for the task, or cannot take on its credentials. `is_plain` says
    /// that neither its umask nor its process matters.
    pub(crate) fn find(&self, task: Task, is_plain: bool) -> Option<Caller> {
        if is_plain && self.are_all_as_tb {
            return Some(Caller { process: task, umask: None, ids: None });
        }
        let (theirs, own) = (TaskStatus::of(task), &self.own);
        // Where tb does not trace, an inner tb's programs are known by its filter.
        let filters = |status: &TaskStatus| status.number("Seccomp_filters").unwrap_or(0);
        if self.layered.contains(&task) || (self.has_layers && filters(&theirs) > filters(own) + 1)
        {
            return None;
        }
        let is_same = ["Uid", "Gid", "Groups"].iter().all(|it| theirs.field(it) == own.field(it));
        let ids = if is_same && own.mask("CapEff") & !theirs.mask("CapEff") == 0 {
            None
        } else {
            let groups = theirs.field("Groups")?.split_whitespace().map(|id| id.parse().ok());
            let user =
                theirs.number("Uid").filter(|&id| id != 0 && own.number("Uid") == Some(0))?;
            Some((user, theirs.number("Gid")?, groups.collect::<Option<_>>()?))
        };
        let umask = Mode::from_bits(u32::from_str_radix(theirs.field("Umask")?, 8).ok()?);
        Some(Caller { process: theirs.number("Tgid")?, umask, ids })
    }
}
