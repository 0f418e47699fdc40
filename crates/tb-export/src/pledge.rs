//! Code with which a program pledges and unveils on OpenBSD.

use tb_learn::unveil::{Unveils, unveils};
use tb_policy::text::joined;
use tb_policy::{
    PathPattern,
    text::{Printable, unescape},
};

use crate::{
    Export, Language, Subject,
    code::{c_string, rust_bytes},
};

fn line(path: &PathPattern, letters: &str, language: Language) -> String {
    let text = path.as_str();
    let (is_in_home, rest) = text.strip_prefix("$HOME").map_or((false, text), |rest| (true, rest));
    let bytes =
        unescape(&rest.strip_prefix("$CWD").map_or(rest.to_owned(), |rest| format!(".{rest}")))
            .unwrap_or_default();
    match language {
        Language::C => {
            format!("        {{{}, {}, \"{letters}\"}},\n", u8::from(is_in_home), c_string(&bytes))
        }
        _ => {
            format!("        ({is_in_home}, {}, c\"{letters}\"),\n", rust_bytes(&bytes))
        }
    }
}

fn in_c(template: &str, on_failure: &str) -> String {
    template
        .replace("@UNVEIL@\n", &include_str!("templates/unveil.c").replace("@FAIL@", on_failure))
}

pub(crate) fn code(subject: Subject, language: Language) -> Export {
    let template = match language {
        Language::C => in_c(include_str!("templates/pledge.c"), "return -1"),
        _ => include_str!("templates/pledge.rs.in").to_owned(),
    };
    fill(subject, language, &template)
}

/// C for the inside of a function.
pub(crate) fn statements(subject: Subject) -> Export {
    fill(subject, Language::C, &in_c(include_str!("templates/pledge-statements.c"), "abort()"))
}

fn fill(mut subject: Subject, language: Language, template: &str) -> Export {
    let program = subject.program.clone();
    let Unveils { entries, widened, left_out } = unveils(&program);
    for call in &program.beyond_pledge {
        subject.note(format!("no promise allows {call}, so a port must do without it"));
    }
    widened.iter().for_each(|path| {
        subject.note(format!(
            "all of {path} is unveiled, as unveil has no patterns and holds 128 names"
        ))
    });
    left_out.iter().for_each(|path| subject.note(format!("{path} is not unveiled")));

    let mut paths: String =
        entries.iter().map(|(path, letters)| line(path, letters, language)).collect();
    if paths.is_empty() {
        // Until something is unveiled, everything is visible.
        paths = line(&PathPattern::from_spelling("/"), "", language);
    }
    let ends =
        program.start_up_ends.iter().map(|end| Printable(end).to_string()).collect::<Vec<_>>();
    let when = match ends.is_empty() {
        true => "Every promise was needed to the end, so this narrows nothing".to_owned(),
        false => {
            format!("Call this once start-up is over: {}", ends.join(", and "))
        }
    };
    // The program's own text goes in last, and each part once, so that none is taken for a marker.
    let template = template
        .replace("@PROMISES@", &joined(&program.pledge))
        .replace("@NARROWED@", &joined(program.narrowed_pledge()));
    let (before, after) = template.split_once("        @PATHS@\n").unwrap_or_default();
    let text = subject.heading("//") + before + &paths + &after.replace("@WHEN@", &when);
    subject.finish(text)
}
