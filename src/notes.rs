//! What a person should know about a run, beyond its policy.

use tb_learn::{Learned, UNNAMED};
use tb_policy::{PathPattern, text::Printable};
use tb_supervisor::Ending;
use tb_trace::executable;

use crate::terminal::{counted, joined};

/// The start of the names that a runtime gives its pool, and what runs there.
const POOLS: &[(&str, &str)] = &[
    ("tokio-r", "Tokio's tasks"),
    ("async-std/", "async-std's tasks"),
    ("ForkJoinPool", "Java's virtual threads and pooled tasks"),
    ("libuv-worker", "Node's file operations"),
    (".NET TP Worker", ".NET's tasks"),
    ("*_scheduler", "Erlang's processes"),
];
/// The same, for programs whose pools have no names.
const POOLED_PROGRAMS: &[(&str, &str)] =
    &[("node", "Node's file operations"), ("nodejs", "Node's file operations")];

pub(crate) fn is_go(learned: &Learned, program: &PathPattern) -> bool {
    learned.executables.get(program).is_some_and(|file| executable::is_go(file))
}

/// What moves between a program's threads, if its runtime is known for that.
fn roaming_work(learned: &Learned, path: &PathPattern, thread: &str) -> Option<&'static str> {
    let by_name = POOLS.iter().find(|(start, _)| thread.starts_with(start));
    let by_program = || POOLED_PROGRAMS.iter().find(|(name, _)| path.file_name() == *name);
    let unnamed = thread.starts_with(UNNAMED);
    by_name
        .or_else(|| by_program().filter(|_| unnamed))
        .map(|(_, work)| *work)
        .or_else(|| (unnamed && is_go(learned, path)).then_some("Go's goroutines"))
}

pub(crate) fn notes(learned: &Learned, ending: Ending) -> Vec<String> {
    let (mut notes, mut unnamed) = (Vec::new(), 0);
    for ((path, thread), census) in &learned.census {
        match roaming_work(learned, path, thread) {
            Some(work) => notes.push(format!(
                "{work} move between threads, so a thread's row means little.\n\
                 Use the per-program policy: `tb show --as seccomp`, or `--as pledge`."
            )),
            None if thread.starts_with(UNNAMED) => unnamed += census.threads,
            None => {}
        }
    }
    notes.sort();
    notes.dedup();

    let was_launched = ending.status.is_some();
    let declared = || learned.census.iter().filter_map(|(row, it)| Some((row, it.declared?)));
    if was_launched && declared().next().is_some() {
        notes.push(
            "The program declared Threadbox promises. While tb learns, they are not enforced."
                .to_owned(),
        );
    }
    for ((path, label), declared) in declared() {
        let used = learned.policy.programs.get(path).and_then(|program| program.threads.get(label));
        let beyond = joined(
            used.into_iter()
                .flat_map(|thread| &thread.threadbox)
                .filter(|promise| !declared.contains(promise.bit())),
        );
        notes.extend((!beyond.is_empty()).then(|| {
            format!("Thread {} used what it did not declare: {beyond}.", Printable(label))
        }));
    }

    let mut note = |applies: bool, text: &str| notes.extend(applies.then(|| text.to_owned()));
    note(
        unnamed > 0,
        &format!(
            "{} had no name. To give each a policy of its own, label it with\n\
             pthread_setname_np(3) or prctl(PR_SET_NAME), your language's thread name, or\n\
             Threadbox's permissions().",
            counted(unnamed, "thread")
        ),
    );
    note(
        learned.policy.programs.values().any(|program| program.start_up_unseen),
        "Start-up was not seen, so this cannot be enforced from outside until a whole\n\
         run is merged in: `tb learn -- COMMAND`.",
    );
    note(
        ending.left_running > 0,
        &format!(
            "{} still ran when recording stopped, so how they end is not covered.",
            counted(ending.left_running, "thread")
        ),
    );
    note(
        learned.was_refused_io_uring,
        "The program asked for io_uring, which goes round syscall filters, and got ENOSYS.\n\
         To let it have one, add --allow-io-uring.",
    );
    note(
        learned.filters_itself,
        "The program installed a seccomp filter of its own. Calls that the filter denied\n\
         are in the policy, like any other call that failed.",
    );
    notes
}
