//! The audit trail: a JSON object on a line for each operation that a `log` rule is about.

use std::{
    fs::File,
    io::{self, Write},
    os::unix::fs::{MetadataExt, OpenOptionsExt},
    path::{Path, PathBuf},
    sync::Arc,
    time::SystemTime,
};

use serde::Serialize;
use tb_policy::{Errno, PathPattern};
use tb_supervisor::{Task, Verdict};

#[derive(Clone)]
pub struct Trail {
    file: Arc<File>,
    /// Where it is, unless it is a stream.
    pub(crate) path: Option<PathBuf>,
}

impl Trail {
    /// Opens a trail to add to it. It must be no link, which an earlier run could have planted.
    pub fn open(path: &Path) -> io::Result<Self> {
        let is_stream = path.parent().is_some_and(|above| {
            ["/dev", "/dev/fd", "/proc/self/fd"].iter().any(|streams| above == *streams)
        });
        let is_link = |it: std::fs::Metadata| it.is_symlink() || (it.is_file() && it.nlink() > 1);
        if !is_stream && path.symlink_metadata().is_ok_and(is_link) {
            return Err(io::Error::other("it is a link"));
        }
        let flags = libc::O_NOCTTY | if is_stream { 0 } else { libc::O_NOFOLLOW };
        let file =
            File::options().append(true).create(true).mode(0o600).custom_flags(flags).open(path)?;
        let path = (!is_stream).then(|| path.canonicalize()).transpose()?;
        Ok(Self { file: Arc::new(file), path })
    }
}

/// Who does what.
#[derive(Clone, Debug, Serialize)]
pub struct Deed {
    /// As the policy names it, and the thread too.
    pub program: PathPattern,
    pub thread: String,
    #[serde(rename = "pid")]
    pub process: Task,
    #[serde(rename = "tid")]
    pub task: Task,
    /// In words. The program chose the paths in it.
    pub operation: String,
}

#[derive(Serialize)]
struct Line<'a> {
    time: String,
    #[serde(flatten)]
    deed: &'a Deed,
    verdict: &'static str,
    #[serde(skip_serializing_if = "Option::is_none")]
    errno: Option<Errno>,
}

impl Trail {
    /// Writes a line before the call goes on. A call whose line cannot be written does not.
    pub(crate) fn record(&self, deed: &Deed, verdict: Verdict) -> Verdict {
        let (word, errno) = match verdict {
            Verdict::Fail(errno) => ("deny", Some(Errno(errno as u16))),
            Verdict::Kill => ("kill", None),
            _ => ("allow", None),
        };
        let time = humantime::format_rfc3339_micros(SystemTime::now()).to_string();
        let line = serde_json::to_string(&Line { time, deed, verdict: word, errno });
        // One write keeps the lines of several runs apart.
        let written = line
            .map_err(io::Error::from)
            .and_then(|line| (&*self.file).write_all((line + "\n").as_bytes()));
        match written {
            Err(error) if word == "allow" => {
                Verdict::Fail(error.raw_os_error().unwrap_or(libc::EIO))
            }
            _ => verdict,
        }
    }
}
