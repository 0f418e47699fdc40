//! Seeded property tests of the log and trace readers.

use tb_policy::{
    Gap,
    event::{Event, Target},
};
use tb_trace::{saved, strace};

const TRACE: &[u8] = include_bytes!("../../../fixtures/recordings/version-1.trace");
const LOG: &[u8] = include_bytes!("../../../fixtures/recordings/strace.log");

fn read_log(log: &[u8]) -> Vec<Event> {
    let mut events = Vec::new();
    let _ = strace::read("log", log, <_>::default(), &mut events);
    events
}

fn read_trace(trace: &[u8]) -> Option<Vec<Event>> {
    let mut events = Vec::new();
    saved::read(trace, &mut events).ok().map(|()| events)
}

fn has_gap(events: &[Event]) -> bool {
    events.iter().any(|event| matches!(event, Event::Gap(_)))
}

fn calls(events: &[Event]) -> u64 {
    events
        .iter()
        .map(|event| if let Event::Performed { tally, .. } = event { tally.count } else { 0 })
        .sum()
}

#[test]
fn events_survive_a_trace() {
    for events in [read_log(LOG), read_trace(TRACE).unwrap()] {
        let mut writer = saved::Writer::new(Vec::new()).unwrap();
        events.iter().for_each(|event| writer.write(event).unwrap());
        assert!(events.len() > 100 && !has_gap(&events));
        assert_eq!(read_trace(&writer.finish().unwrap()), Some(events));
    }
}

#[test]
fn a_trace_cut_anywhere_gives_its_start_and_a_gap() {
    let (whole, mut random) = (read_trace(TRACE).unwrap(), fastrand::Rng::with_seed(4));
    for _ in 0..200 {
        let mut events = read_trace(&TRACE[..random.usize(10..TRACE.len())]).unwrap();
        assert_eq!(events.pop(), Some(Event::Gap(Gap::CutShort)));
        assert!(whole.starts_with(&events));
    }
}

#[test]
fn a_damaged_trace_is_never_taken_for_a_whole_one() {
    let mut random = fastrand::Rng::with_seed(5);
    for _ in 0..500 {
        let mut trace = TRACE.to_vec();
        trace[random.usize(..TRACE.len())] ^= random.u8(1..);
        assert!(read_trace(&trace).is_none_or(|events| has_gap(&events)));
    }
}

#[test]
fn any_file_name_is_read_exactly() {
    let mut random = fastrand::Rng::with_seed(6);
    for _ in 0..500 {
        let pool = b"\"\\,<>[]{}() =3?\n\t\x01\xffa.";
        let name: Vec<u8> = [b'x']
            .into_iter()
            .chain((0..random.usize(..10)).map(|_| pool[random.usize(..pool.len())]))
            .collect();
        let quote = |also: &[u8]| -> String {
            let spell = |&byte: &u8| match byte {
                b'"' | b'\\' => format!("\\{}", char::from(byte)),
                b' '..=b'~' if !also.contains(&byte) => char::from(byte).to_string(),
                _ => format!("\\{byte:03o}"),
            };
            name.iter().map(spell).collect()
        };
        let log = format!(
            "1 openat(AT_FDCWD</none>, \"{}\", O_RDONLY) = 3</none/{}>\n1 mkdirat(3</none/{1}>, \"{0}\", 0700) = 0\n",
            quote(b""),
            quote(b"<>")
        );
        let paths = read_log(log.as_bytes()).into_iter().filter_map(|event| match event {
            Event::Performed { operation, .. } => match &operation.targets[0] {
                Target::Path(path, _) => Some(path.as_os_str().as_encoded_bytes().to_vec()),
                _ => None,
            },
            Event::Gap(gap) => panic!("{gap} in {log}"),
            _ => None,
        });
        let file = [b"/none/", &name[..]].concat();
        assert_eq!(
            paths.collect::<Vec<_>>(),
            [file.clone(), [&file, &b"/"[..], &name].concat()],
            "{log}"
        );
    }
}

#[test]
fn a_line_that_is_cut_short_is_counted_or_reported() {
    let (whole, mut random) = (calls(&read_log(LOG)), fastrand::Rng::with_seed(7));
    for _ in 0..300 {
        let mut lines: Vec<&[u8]> = LOG.trim_ascii_end().split(|&byte| byte == b'\n').collect();
        let line = random.usize(1..lines.len());
        lines[line] = &lines[line][..random.usize(1..lines[line].len())];
        let events = read_log(&lines.join(&b'\n'));
        assert!(
            has_gap(&events) || calls(&events) >= whole,
            "{}",
            String::from_utf8_lossy(lines[line])
        );
    }
}

#[test]
fn a_thread_may_exec_before_or_while_its_parent_returns() {
    let start = "execve(\"/absent/app\", [\"app\"], 0x1) = 0\nset_tid_address(0x1) = 7\n\
        clone(child_stack=0x1, flags=CLONE_VM|CLONE_SIGHAND|CLONE_THREAD";
    let end = "+++ superseded by execve in pid 8 +++\n<... execve resumed>) = 0\n\
        exit_group(0) = ?\n+++ exited with 0 +++\n";
    let exec = "[pid 8] execve(\"/absent/other\", [\"other\"], 0x1";
    for middle in [
        format!(") = 8\n{exec} <pid changed to 7 ...>\n"),
        format!(
            " <unfinished ...>\n{exec} <unfinished ...>\n[pid 7] <... clone resumed> <unfinished ...>) = ?\n"
        ),
    ] {
        let events = read_log([start, &middle, end].concat().as_bytes());
        assert!(
            !has_gap(&events) && format!("{events:?}").contains("/absent/other"),
            "{events:#?}"
        );
    }
}

#[test]
fn a_line_may_be_broken_into_before_its_threads_parent_returns() {
    let clone = "clone(child_stack=0x1, flags=CLONE_VM|CLONE_SIGHAND|CLONE_THREAD";
    let log = format!(
        "execve(\"/absent/app\", [\"app\"], 0x1) = 0\nset_tid_address(0x1) = 7\n{clone} <unfinished ...>\n\
         [pid 8] {clone}strace: Process 9 attached\n) = 9\n[pid 9] getppid() = 1\n\
         [pid 7] <... clone resumed>) = 8\n[pid 7] exit_group(0) = ?\n\
         [pid 9] +++ exited with 0 +++\n[pid 8] +++ exited with 0 +++\n+++ exited with 0 +++\n"
    );
    let events = read_log(log.as_bytes());
    assert!(!has_gap(&events) && format!("{events:?}").contains("getppid"), "{events:#?}");
}
