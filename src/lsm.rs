//! `tb lsm`.

use std::{io::Write, time::Duration};

use anyhow::Result;
use tb_abi::threadbox::LOG_ENTRIES;
use tb_enforce::lsm::{self, Lsm, LsmError};

use crate::{
    cli::LsmCommand,
    terminal::{counted, say},
};

const UNIT: &str = "[Unit]
Description=Threadbox LSM
DefaultDependencies=no
RequiresMountsFor=/sys/fs/bpf
Before=sysinit.target

[Service]
Type=oneshot
RemainAfterExit=yes
ExecStart=\"@TB@\" lsm load
ExecStop=\"@TB@\" lsm unload

[Install]
WantedBy=sysinit.target
";

fn log(out: &mut dyn Write, follow: bool) -> Result<()> {
    let (lsm, mut next) = (Lsm::open()?, 1);
    loop {
        let last = lsm.logged();
        let oldest = last.saturating_sub(LOG_ENTRIES as u32) + 1;
        if next < oldest {
            say(format_args!("{} no longer kept", counted((oldest - next) as usize, "older line")));
            next = oldest;
        }
        // A line that is still being written comes on the next round.
        while let Some((process, notice)) = lsm.line(next).filter(|_| next <= last) {
            writeln!(out, "[{process}] {notice}")?;
            next += 1;
        }
        if !follow {
            return Ok(());
        }
        std::thread::sleep(Duration::from_millis(100));
    }
}

pub(crate) fn run(command: &LsmCommand) -> Result<()> {
    let mut out = std::io::stdout();
    match command {
        LsmCommand::Load => say(if Lsm::load()? {
            "the Threadbox LSM is loaded"
        } else {
            "the Threadbox LSM was loaded already"
        }),
        LsmCommand::Unload => {
            Lsm::open()?.unload().map(|()| say("the Threadbox LSM is unloaded"))?
        }
        LsmCommand::Log { follow } => log(&mut out, *follow)?,
        LsmCommand::Status => match Lsm::open() {
            Ok(lsm) => writeln!(
                out,
                "loaded; {}, {}",
                counted(lsm.threads() as usize, "sandboxed thread"),
                counted(lsm.logged() as usize, "logged line")
            )?,
            Err(LsmError::NotRoot) if lsm::is_answering() => writeln!(out, "loaded")?,
            Err(LsmError::NotRoot | LsmError::NotLoaded) => {
                writeln!(out, "not loaded; Threadbox uses seccomp")?
            }
            Err(error) => return Err(error.into()),
        },
        LsmCommand::Unit => {
            let tb = std::env::current_exe()?.to_string_lossy().escape_default().to_string();
            write!(out, "{}", UNIT.replace("@TB@", &tb.replace('%', "%%")))?;
        }
    }
    Ok(())
}
