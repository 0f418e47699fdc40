//! Where events come from: a launched program, a running one, or files.

use std::{
    collections::BTreeMap,
    fs::{self, File},
    io::{self, BufRead, BufReader, Read},
    path::{Path, PathBuf},
};

use anyhow::{Context, Result, anyhow, bail};
use indicatif::{ProgressBar, ProgressStyle};
use tb_policy::Variables;
use tb_supervisor::{Ending, Launch, Signals, Task};
use tb_trace::{Sink, Stance, ebpf, rootless, saved, strace};

use crate::{
    cli::{Backend, Lsm, Recording},
    terminal::{say, shown},
};

/// Logs from this size take long enough for a progress bar.
const LONG_LOG_BYTES: u64 = 100 << 20;

pub(crate) enum Recorder {
    Ebpf(Box<ebpf::Recorder>),
    Rootless,
}

impl Recorder {
    pub(crate) fn choose(options: &Recording, attaches: bool) -> Result<Self> {
        let loaded = match options.backend {
            Backend::Rootless if options.lsm == Lsm::Always => {
                bail!("LSM hooks need eBPF; drop --lsm or --backend")
            }
            Backend::Rootless => return Ok(Self::Rootless),
            Backend::Auto | Backend::Ebpf => ebpf::Recorder::load(options.buffer_size, attaches),
        };
        let mut recorder = match loaded {
            Err(_) if options.backend == Backend::Auto && options.lsm != Lsm::Always => {
                if !options.is_quiet {
                    say(
                        "eBPF is not available, so recording rootless, which is slower (see `tb doctor`)",
                    );
                }
                return Ok(Self::Rootless);
            }
            loaded => loaded?,
        };
        match options.lsm {
            Lsm::Always => recorder
                .add_lsm_hooks()
                .map_err(|why| anyhow!("BPF LSM does not work here: {why}; {}", why.remedy()))?,
            // Without the hooks, a recording in which a ring is used says that it is incomplete.
            Lsm::Auto if options.allow_io_uring => drop(recorder.add_lsm_hooks()),
            Lsm::Auto | Lsm::Never => {}
        }
        Ok(Self::Ebpf(recorder.into()))
    }

    pub(crate) fn launch(
        self,
        launch: &Launch,
        signals: &Signals,
        stance: Stance,
        sink: &mut dyn Sink,
    ) -> Result<Ending> {
        Ok(match self {
            Self::Ebpf(recorder) => recorder.record(launch, signals, &stance, sink)?,
            Self::Rootless => rootless::record(launch, signals, stance, sink)?,
        })
    }

    pub(crate) fn attach(
        self,
        task: Task,
        signals: &Signals,
        sink: &mut dyn Sink,
    ) -> Result<Ending> {
        Ok(match self {
            Self::Ebpf(recorder) => recorder.attach(task, signals, sink)?,
            Self::Rootless => rootless::attach(task, signals, sink)?,
        })
    }
}

/// Records a program in order to learn from it.
pub(crate) fn launch(launch: &Launch, options: &Recording, sink: &mut dyn Sink) -> Result<Ending> {
    let stance = Stance::Learning { allow_io_uring: options.allow_io_uring };
    Recorder::choose(options, false)?.launch(launch, &Signals::hold()?, stance, sink)
}

pub(crate) fn attach(task: Task, options: &Recording, sink: &mut dyn Sink) -> Result<Ending> {
    Recorder::choose(options, true)?.attach(task, &Signals::hold()?, sink)
}

/// The files of one recording.
pub(crate) enum Saved {
    Whole(PathBuf),
    /// Those of `strace -ff`, by task.
    Split(BTreeMap<Task, PathBuf>),
}

/// The name that `strace -ff -o` was given, and the task, if `path` is named as its files are.
fn split_name(path: &Path) -> Option<(PathBuf, Task)> {
    Some((path.with_extension(""), path.extension()?.to_str()?.parse().ok()?))
}

/// Whether a file holds one task's lines. Numbered whole logs and traces do not.
fn is_part(path: &Path) -> bool {
    let mut start = Vec::new();
    let read = File::open(path).and_then(|file| file.take(16).read_to_end(&mut start));
    let digits = start.iter().take_while(|byte| byte.is_ascii_digit()).count();
    read.is_ok()
        && !start.starts_with(saved::MAGIC)
        && (digits == 0 || start.get(digits) != Some(&b' '))
}

/// Sorts files into recordings. The name that `strace -ff -o` was given stands for all its files.
pub(crate) fn group(paths: &[PathBuf]) -> Vec<Saved> {
    let (mut recordings, mut split) = (Vec::new(), BTreeMap::<_, BTreeMap<_, _>>::new());
    for path in paths {
        if let Some((prefix, task)) = split_name(path).filter(|_| is_part(path)) {
            split.entry(prefix).or_default().insert(task, path.clone());
            continue;
        }
        let siblings = (!path.exists() && path != "-")
            .then(|| fs::read_dir(Path::new(".").join(path).parent()?).ok());
        let names = siblings
            .flatten()
            .into_iter()
            .flatten()
            .filter_map(|entry| Some(path.with_file_name(entry.ok()?.file_name())));
        let parts: BTreeMap<_, _> = names
            .filter_map(|name| {
                split_name(&name).filter(|(prefix, _)| prefix == path).map(|(_, task)| (task, name))
            })
            .collect();
        recordings.push(if parts.is_empty() {
            Saved::Whole(path.clone())
        } else {
            Saved::Split(parts)
        });
    }
    recordings.extend(split.into_values().map(Saved::Split));
    recordings
}

impl Saved {
    /// `variables` stands in for what a log does not say.
    pub(crate) fn replay(&self, variables: Variables, sink: &mut dyn Sink) -> Result<()> {
        let size = |path: &PathBuf| path.metadata().map_or(0, |metadata| metadata.len());
        let (first, bytes) = match self {
            Self::Whole(path) => (path, size(path)),
            Self::Split(parts) => (
                parts.values().next().context("no files")?,
                2 * parts.values().map(size).sum::<u64>(),
            ),
        };
        let progress =
            if bytes < LONG_LOG_BYTES { ProgressBar::hidden() } else { ProgressBar::new(bytes) };
        progress.set_style(ProgressStyle::with_template(
            "tb: reading {wide_bar} {percent}% {binary_bytes_per_sec}",
        )?);
        let open = |path: &Path| {
            let file = File::open(if path == "-" { Path::new("/dev/stdin") } else { path })?;
            io::Result::Ok(BufReader::with_capacity(256 << 10, progress.wrap_read(file)))
        };
        let read = || match self {
            Self::Whole(path) => {
                let mut input = open(path)?;
                if input.fill_buf()?.starts_with(saved::MAGIC) {
                    return Ok(saved::read(input, sink)?);
                }
                anyhow::Ok(strace::read(&shown(path).to_string(), input, variables, sink)?)
            }
            Self::Split(parts) => {
                let names =
                    parts.iter().map(|(&task, path)| (task, shown(path).to_string())).collect();
                Ok(strace::read_split(names, |task| open(&parts[&task]), variables, sink)?)
            }
        };
        let result = read().with_context(|| format!("cannot read {}", shown(first)));
        progress.finish_and_clear();
        result
    }
}
