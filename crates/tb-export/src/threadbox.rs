//! The `permissions` call for each of a program's threads.

use tb_policy::{
    Promise, Thread,
    text::{Printable, unescape},
};

use crate::{Export, Language, Subject, code::c_string};

/// A thread's name as a string literal.
pub(crate) fn label(name: &str, language: Language) -> String {
    let bytes = unescape(name).unwrap_or_else(|| name.into());
    let text = String::from_utf8_lossy(&bytes);
    match language {
        Language::C => c_string(&bytes),
        Language::Rust => format!("{text:?}"),
        // Java reads `\u` before anything else, so JSON's short escapes are needed for line ends.
        Language::Python | Language::Java => serde_json::Value::from(text).to_string(),
    }
}

pub(crate) fn promises(thread: &Thread) -> String {
    tb_policy::text::joined(&thread.threadbox)
}

pub(crate) fn code(mut subject: Subject, language: Language) -> Export {
    let (mark, preamble, call) = match language {
        Language::C => (
            "//",
            "#include <stdlib.h>\n#include <threadbox.h>",
            "if (permissions(@, 0) != 0) abort();",
        ),
        Language::Rust => ("//", "", "threadbox::permissions(@, false)?;"),
        Language::Python => ("#", "from threadbox import permissions", "permissions(@)"),
        Language::Java => ("//", "import threadbox.Threadbox;", "Threadbox.permissions(@, false);"),
    };
    for call in subject.program.beyond_threadbox.clone() {
        subject.note(format!(
            "no promise allows {call}, so the thread that calls it cannot be sandboxed"
        ));
    }
    let mut text = subject.heading(mark) + preamble + if preamble.is_empty() { "" } else { "\n" };
    for (name, thread) in &subject.program.threads {
        let way_out = if Promise::ways_out(&thread.threadbox).next().is_some() {
            " What it starts is not sandboxed."
        } else {
            ""
        };
        let arguments = format!("\"{}\", {}", promises(thread), label(name, language));
        // Java would take `\u` for an escape even in a comment.
        let shown = Printable(name).to_string().replace("\\u", "\\x5cu");
        text += &format!(
            "\n{mark} First in thread {shown}.{way_out}\n{}\n",
            call.replacen('@', &arguments, 1)
        );
    }
    subject.finish(text)
}
