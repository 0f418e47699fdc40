//! Code with which a program limits its descriptors and enters capability mode on FreeBSD.

use std::collections::BTreeSet;

use tb_learn::remedy;
use tb_policy::{Right, RightKind, event::Stream, text::Printable};

use crate::{Export, Subject, code::slug};

const INCLUDES: &str = "#include <sys/capsicum.h>\n#include <sys/filio.h>\n#include <sys/ioctl.h>\n#include <errno.h>\n#include <stddef.h>\n#include <termios.h>\n#include <unistd.h>\n";

fn limiter(function: &str, name: &str, held: &BTreeSet<Right>) -> String {
    let words = |kind: RightKind| kind.among(held).map(Right::word).collect::<Vec<_>>();
    let (fcntls, ioctls) = (words(RightKind::Fcntl), words(RightKind::Ioctl));
    let mut text = format!(
        "\n// For {}.\nint {function}(int descriptor);\nint {function}(int descriptor) {{\n    cap_rights_t rights;\n",
        Printable(name)
    );
    text += &format!(
        "    cap_rights_init({});\n",
        [vec!["&rights"], words(RightKind::Right)].concat().join(", ")
    );
    if !ioctls.is_empty() && !held.contains(&Right::AnyIoctl) {
        text += &format!("    static const cap_ioctl_t ioctls[] = {{{}}};\n", ioctls.join(", "));
        text += &format!(
            "    if (cap_ioctls_limit(descriptor, ioctls, {}) == -1) return -1;\n",
            ioctls.len()
        );
    }
    if !fcntls.is_empty() {
        text += &format!(
            "    if (cap_fcntls_limit(descriptor, {}) == -1) return -1;\n",
            fcntls.join(" | ")
        );
    }
    text + "    return cap_rights_limit(descriptor, &rights);\n}\n"
}

/// What a run to a pipe or a file does not show, and FreeBSD's stdio needs at a terminal or on an error.
fn stream_rights(stream: Stream, seen: Option<&BTreeSet<Right>>) -> BTreeSet<Right> {
    let mut rights = seen.cloned().unwrap_or_default();
    rights.extend((stream == Stream::Stderr).then_some(Right::Write));
    if !rights.is_empty() {
        rights.extend([Right::Fstat, Right::Ioctl, Right::Tiocgeta]);
    }
    rights
}

pub(crate) fn code(mut subject: Subject) -> Export {
    let mut descriptors = subject.program.descriptors.clone();
    let mut enter = String::from("int tb_capsicum(void);\nint tb_capsicum(void) {\n");
    for stream in Stream::ALL {
        descriptors.insert(
            stream.name().to_owned(),
            stream_rights(stream, descriptors.get(stream.name())),
        );
        enter += &format!(
            "    if (tb_limit_{}({}_FILENO) == -1 && errno != EBADF) return -1;\n",
            stream.name(),
            stream.name().to_uppercase()
        );
    }

    let (mut limiters, mut taken) = (String::new(), BTreeSet::new());
    let is_stream = |name: &str| Stream::ALL.iter().any(|stream| stream.name() == name);
    let (streams, others): (Vec<_>, Vec<_>) =
        descriptors.iter().partition(|(name, _)| is_stream(name));
    for (name, rights) in streams.into_iter().chain(others) {
        let base = format!("tb_limit_{}", slug(name.trim_start_matches("$CWD"), "_"));
        let mut candidates =
            std::iter::once(base.clone()).chain((2..).map(|number| format!("{base}_{number}")));
        let function =
            candidates.find(|function| taken.insert(function.clone())).unwrap_or(base.clone());
        limiters += &limiter(&function, name, rights);
        if rights.contains(&Right::AnyIoctl) {
            subject.note(format!("any ioctl is allowed on {name}, as the program makes one that FreeBSD names otherwise"));
        }
    }
    subject.note(
        "the standard streams also get what stdio needs at a terminal, and stderr can be written",
    );
    for later in subject.program.capsicum.later.clone() {
        subject.note(format!("after cap_enter the program would {later}: {}", remedy(&later)));
    }

    let points: Vec<String> =
        subject.program.capsicum.enter.iter().map(|point| Printable(point).to_string()).collect();
    let when = format!(
        "\n// Call this {}.\n// Limit each other descriptor when it is opened. All return 0, or -1 with errno set.\n",
        points.join(", and ")
    );
    let text = subject.heading("//")
        + INCLUDES
        + &limiters
        + &when
        + &enter
        + "    return cap_enter();\n}\n";
    subject.finish(text)
}
