//! Merging and comparing, held against trying every operation of a small world.

use std::collections::BTreeSet;

use fastrand::Rng;
use tb_diff::{Finding, Options, Side, compare};
use tb_learn::seccomp::Plan;
use tb_policy::{
    Access, Endpoint, Matter, PathPattern, Pledge, Policy, Promise, Right, Rule, Syscall,
    filter::{ALLOW, KILL},
};

const THREADS: [&str; 2] = ["main", "parser"];
const PROGRAMS: [&str; 2] = ["/bin/a", "/bin/b"];
const PATTERNS: [&str; 7] = ["/d/*", "/d/a", "/d/a*", "/d/e/*", "/d/e/a", "/d/*/a", "/f"];
const FILES: [&str; 9] =
    ["/d/a", "/d/ab", "/d/b", "/d/e/a", "/d/e/b", "/d/g/a", "/d/g/b", "/d/e/g/a", "/f"];
const ACCESSES: [Access; 3] = [Access::Stat, Access::Read, Access::Write];
const ENDPOINTS: [&str; 4] = ["*:*", "*:80", "127.0.0.1:*", "127.0.0.1:80"];
const ADDRESSES: [&str; 4] = ["127.0.0.1:80", "127.0.0.1:81", "10.0.0.1:80", "10.0.0.1:81"];
#[rustfmt::skip]
const RULES: [&str; 11] = ["mmap", "mmap(any_code)", "mmap(file_code)", "mprotect", "mprotect(code)", "socket",
    "socket(AF_INET, SOCK_STREAM)", "futex", "fstat", "ioctl(TCGETS)", "ioctl"];

fn pick<T: Copy>(random: &mut Rng, items: &[T]) -> T {
    items[random.usize(..items.len())]
}

fn connect(place: &str) -> Endpoint {
    format!("connect tcp {place}").parse().unwrap()
}

fn grow(policy: &mut Policy, random: &mut Rng) {
    let program = policy.programs.entry(pick(random, &PROGRAMS).parse().unwrap()).or_default();
    // With all its threads in both policies, none is taken for renamed.
    THREADS.iter().for_each(|&name| _ = program.threads.entry(name.into()).or_default());
    let thread = program.threads.get_mut(pick(random, &THREADS)).unwrap();
    match random.u8(..8) {
        0 => _ = thread.threadbox.insert(pick(random, &[Promise::Net, Promise::Rpath])),
        1 | 2 => _ = thread.syscalls.insert(Rule::spelled(pick(random, &RULES))),
        3 => _ = program.network.insert(connect(pick(random, &ENDPOINTS))),
        4 => _ = program.pledge.insert(pick(random, &[Pledge::Inet, Pledge::Rpath])),
        5 => {
            let right = pick(random, &[Right::Read, Right::Write]);
            program.descriptors.entry("pipe".into()).or_default().insert(right);
        }
        _ => {
            let entry = program.paths.entry(pick(random, &PATTERNS).parse().unwrap());
            entry.or_default().insert(pick(random, &ACCESSES));
        }
    }
}

fn policy(random: &mut Rng, size: usize) -> Policy {
    let mut policy = Policy::default();
    (0..size).for_each(|_| grow(&mut policy, random));
    policy
}

/// Every operation of the small world that a policy allows. Syscalls go through the real filters.
fn allowed(policy: &Policy) -> BTreeSet<String> {
    let mut all = BTreeSet::new();
    for (path, program) in &policy.programs {
        let mut own = vec![String::new()];
        for (name, thread) in &program.threads {
            own.extend(thread.threadbox.iter().map(|promise| format!("{name} {promise}")));
            let filter = Plan::for_thread(program, name).verdicts(KILL);
            for call in ["mmap", "mprotect", "socket", "futex", "fstat", "ioctl", "fcntl", "lseek"]
            {
                #[rustfmt::skip]
                let samples = [[2, 1, 0, 0], [9, 9, 1, 2], [9, 9, 5, 2], [9, 9, 7, 0x22], [0, 0x5401, 0, 0], [0, 3, 0, 0]];
                let passes = |&[a, b, c, d]: &[u64; 4]| {
                    filter.verdict(Syscall::named(call), [a, b, c, d, 0, 0]) == ALLOW
                };
                own.extend(
                    samples
                        .iter()
                        .filter(|it| passes(it))
                        .map(|it| format!("{name} {call} {it:?}")),
                );
            }
        }
        for (file, access) in FILES.iter().flat_map(|file| ACCESSES.map(|access| (file, access))) {
            let is_given = program.paths.iter().any(|(pattern, held)| {
                PathPattern::spelling_covers(pattern.as_str(), file)
                    && held.iter().any(|held| held.includes(access))
            });
            own.extend(is_given.then(|| format!("{access} {file}")));
        }
        let reaches = |place: &&str| program.network.iter().any(|it| it.covers(&connect(place)));
        own.extend(ADDRESSES.into_iter().filter(reaches).map(str::to_owned));
        own.extend(program.pledge.iter().map(Pledge::to_string));
        own.extend(program.descriptors.values().flatten().map(Right::to_string));
        all.extend(own.into_iter().map(|operation| format!("{path} {operation}")));
    }
    all
}

fn growth(old: &Policy, new: &Policy) -> Vec<Finding> {
    let all = compare(Side::Policy(old), Side::Policy(new), <_>::default, Options::default());
    all.unwrap().into_iter().filter(Finding::is_growth).collect()
}

fn merged(first: &Policy, second: &Policy) -> Policy {
    let mut both = first.clone();
    both.merge(second.clone());
    both
}

#[test]
fn a_check_passes_exactly_when_the_old_policy_allows_all_that_the_new_does() {
    let (mut random, mut passed) = (Rng::with_seed(71), 0);
    for _ in 0..400 {
        let (old, new) = (policy(&mut random, 40), policy(&mut random, 2));
        let (found, beyond) = (growth(&old, &new), &allowed(&new) - &allowed(&old));
        assert_eq!(
            found.is_empty(),
            beyond.is_empty(),
            "{found:#?} {beyond:#?}\n{old:#?}\n{new:#?}"
        );
        passed += usize::from(found.is_empty());
    }
    assert!((60..340).contains(&passed), "{passed}");
}

#[test]
fn a_merge_is_a_union_that_keeps_every_denial() {
    let mut random = Rng::with_seed(72);
    for _ in 0..100 {
        let [a, b, c] = [(); 3].map(|()| {
            let mut policy = policy(&mut random, 6);
            let matter = Matter::Path(Access::Read, pick(&mut random, &PATTERNS).parse().unwrap());
            let errno = pick(&mut random, &["EPERM", "EACCES"]).parse().unwrap();
            policy.restrictions.deny.insert(matter, errno);
            policy
        });
        let both = merged(&a, &b);
        assert_eq!(both, merged(&b, &a));
        assert_eq!(merged(&a, &a), a);
        assert_eq!(merged(&both, &c), merged(&a, &merged(&b, &c)));
        for side in [a, b] {
            assert!(allowed(&side).is_subset(&allowed(&both)));
            assert!(growth(&side, &both).iter().all(|it| it.code() != "restriction-lifted"));
            let restrictions = both.restrictions.clone();
            assert_eq!(growth(&both, &Policy { restrictions, ..side }), []);
        }
    }
}
