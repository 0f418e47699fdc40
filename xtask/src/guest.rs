//! Runs a command under one of Debian's kernels, in QEMU, with the host's files shared read-only.

use std::{
    io::{BufRead, BufReader},
    path::{Path, PathBuf},
    process::{Command, Stdio},
};

use anyhow::{Context, Result, ensure};
use xshell::{Shell, cmd};

use crate::{build_fixtures, root, setup};

pub(crate) const SERIES: [&str; 2] = ["6.1", "6.12"];
const MODULES: [&str; 3] = ["virtio_pci", "9pnet_virtio", "9p"];
const STATUS: &str = "guest status:";
const WITHOUT_BPF_LSM: &str = "lsm=yama";

/// A directory with the kernel as `vmlinuz`, and the modules to load, in order, in `modules`.
pub(crate) fn kernel(shell: &Shell, series: &str) -> Result<PathBuf> {
    let directory = setup::cache()?.join(format!("linux-{series}"));
    if directory.join("vmlinuz").exists() {
        return Ok(directory);
    }
    setup::update_apt(shell)?;
    let meta = if series == "6.1" {
        "linux-image-amd64".to_owned()
    } else {
        format!("linux-image-{series}-amd64")
    };
    let depends = cmd!(shell, "apt-cache depends {meta}").read()?;
    let release =
        depends.lines().find_map(|line| line.trim().strip_prefix("Depends: linux-image-"));
    let release = release.filter(|release| release.starts_with(&format!("{series}.")));
    let release = release.with_context(|| format!("apt has no Linux {series}; Debian 12 does"))?;

    let unpacked = shell.create_temp_dir()?;
    let (unpacked, _inside) = (unpacked.path(), shell.push_dir(unpacked.path()));
    cmd!(shell, "apt-get download -qq -o APT::Sandbox::User=root linux-image-{release}").run()?;
    let package = shell.read_dir(".")?;
    cmd!(shell, "dpkg-deb -x {package...} .").run()?;
    cmd!(shell, "/usr/sbin/depmod -b . {release}").run()?;
    let order =
        cmd!(shell, "/usr/sbin/modprobe -d {unpacked} -S {release} --show-depends -a {MODULES...}")
            .read()?;
    let mut loaded = Vec::new();
    for module in order.lines().filter_map(|line| line.strip_prefix("insmod ")).map(str::trim) {
        if !loaded.contains(&module) {
            loaded.push(module);
            let plain = cmd!(shell, "xz -dcf {module}").output()?.stdout;
            shell.write_file(directory.join(format!("modules/{:02}.ko", loaded.len())), plain)?;
        }
    }
    shell.copy_file(format!("boot/vmlinuz-{release}"), directory.join("vmlinuz"))?;
    Ok(directory)
}

/// Passes on what the guest prints, and returns it.
pub(crate) fn boot(
    shell: &Shell,
    series: &str,
    kernel_options: &str,
    command: &str,
) -> Result<String> {
    eprintln!("== Linux {series} {kernel_options}");
    let kernel = kernel(shell, series)?;
    let scratch = shell.create_temp_dir()?;
    let _inside = shell.push_dir(scratch.path());
    shell.write_file(
        "command",
        format!("cd '{}' && ({command}); echo {STATUS} $?", root().display()),
    )?;
    shell.write_file("init", include_str!("../assets/init"))?;
    cmd!(shell, "cp -r /usr/bin/busybox {kernel}/modules .").quiet().run()?;
    cmd!(shell, "sh -c 'chmod +x init && find init command busybox modules | cpio --quiet -o -H newc > initrd'").quiet().run()?;

    let append =
        format!("console=ttyS0 quiet loglevel=3 panic=-1 mitigations=off {kernel_options}");
    let share = "local,path=/,mount_tag=host,security_model=none,readonly=on,multidevs=remap";
    // With a host thread for each CPU it is faster, but a guest can lock up.
    let mut qemu: Command = cmd!(
        shell,
        "timeout 900 qemu-system-x86_64 -accel tcg,thread=single -cpu max -smp 2 -m 2G -nic none -no-reboot -display none
         -serial stdio -kernel {kernel}/vmlinuz -initrd initrd -append {append} -virtfs {share}"
    )
    .into();
    let mut qemu = qemu.stdin(Stdio::null()).stdout(Stdio::piped()).spawn()?;
    let mut output = String::new();
    for line in BufReader::new(qemu.stdout.take().context("no console")?).split(b'\n') {
        let line = String::from_utf8_lossy(&line?).replace('\r', "") + "\n";
        eprint!("{line}");
        output += &line;
    }
    qemu.wait()?;
    ensure!(
        output.lines().any(|line| line == format!("{STATUS} 0")),
        "the command failed on Linux {series}"
    );
    Ok(output)
}

/// Builds an end-to-end test, and returns its executable.
fn build_test(shell: &Shell, name: &str) -> Result<PathBuf> {
    let messages = cmd!(
        shell,
        "cargo test --locked --no-run --message-format=json-render-diagnostics --test {name}"
    )
    .read()?;
    let executable = messages.lines().find_map(|line| {
        let message: serde_json::Value = serde_json::from_str(line).ok()?;
        (message["target"]["name"] == name)
            .then_some(Path::new(message["executable"].as_str()?).to_owned())
    });
    executable.context("cargo named no executable")
}

pub(crate) fn run(shell: &Shell, only: Option<&str>, command: Option<&str>) -> Result<()> {
    setup::packages(shell)?;
    build_fixtures(shell)?;
    for series in SERIES.into_iter().filter(|series| only.is_none_or(|only| only == *series)) {
        let show = |options, command: &str| boot(shell, series, options, command).map(drop);
        if let Some(command) = command {
            show("", command)?;
        } else {
            let tests = build_test(shell, "guest")?;
            let test = format!("'{}'", tests.display());
            show("", &format!("{test} --skip without_lsm --skip alone_ && {test} alone_"))?;
            show(WITHOUT_BPF_LSM, &format!("{test} without_lsm"))?;
        }
    }
    Ok(())
}
