//! Code with which a program limits its descriptors and enters capability mode on FreeBSD.

use std::collections::BTreeSet;

use tb_learn::remedy;
use tb_policy::{Right, RightKind, event::Stream, text::Printable};

use crate::{Export, Subject, code::slug};

const INCLUDES: &str = "#include <sys/capsicum.h>\n#include <sys/filio.h>\n#include <sys/ioctl.h>\n#include <errno.h>\n#include <stddef.h>\n#include <termios.h>\n#include <unistd.h>\n";

/// Statements that limit `descriptor`'s commands, and leave its rights in `rights`.
fn limits(held: &BTreeSet<Right>, unless: &str, on_failure: &str) -> String {
    let words = |kind: RightKind| kind.among(held).map(Right::word).collect::<Vec<_>>();
    let (fcntls, ioctls) = (words(RightKind::Fcntl), words(RightKind::Ioctl));
    let mut text = format!(
        "    cap_rights_t rights;\n    cap_rights_init({});\n",
        [vec!["&rights"], words(RightKind::Right)].concat().join(", ")
    );
    if !ioctls.is_empty() && !held.contains(&Right::AnyIoctl) {
        text += &format!("    static const cap_ioctl_t ioctls[] = {{{}}};\n", ioctls.join(", "));
        text += &format!(
            "    if (cap_ioctls_limit(descriptor, ioctls, {}) == -1{unless}) {on_failure};\n",
            ioctls.len()
        );
    }
    if !fcntls.is_empty() {
        text += &format!(
            "    if (cap_fcntls_limit(descriptor, {}) == -1{unless}) {on_failure};\n",
            fcntls.join(" | ")
        );
    }
    text
}

fn limiter(function: &str, name: &str, held: &BTreeSet<Right>) -> String {
    format!(
        "\n// For {}.\nint {function}(int descriptor);\nint {function}(int descriptor) {{\n{}    \
         return cap_rights_limit(descriptor, &rights);\n}}\n",
        Printable(name),
        limits(held, "", "return -1")
    )
}

/// C for the inside of a function, which can know no descriptors but the standard streams.
pub(crate) fn statements(mut subject: Subject) -> Export {
    const UNLESS_CLOSED: &str = " && errno != EBADF";
    let block = |stream: Stream| {
        let rights = stream_rights(stream, subject.program.descriptors.get(stream.name()));
        format!(
            "{{\n    int descriptor = {}_FILENO;\n{}    \
             if (cap_rights_limit(descriptor, &rights) == -1{UNLESS_CLOSED}) abort();\n}}\n",
            stream.name().to_uppercase(),
            limits(&rights, UNLESS_CLOSED, "abort()")
        )
    };
    let blocks = Stream::ALL.map(block).concat();
    subject.note("only the standard streams are limited; a region outside a function gets code for the other descriptors");
    let headers = INCLUDES.replace("#include ", "").replace('\n', ", ");
    let needs = format!("// This needs {headers}and <stdlib.h>.\n");
    let text = subject.heading("//") + &needs + &blocks + "if (cap_enter() == -1) abort();\n";
    subject.finish(text)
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
