//! Writes a policy file: sorted, and one permission a line.

use std::{
    collections::{BTreeMap, BTreeSet},
    fmt::Display,
};

use toml_writer::{ToTomlKey, ToTomlValue, TomlKeyBuilder, TomlStringBuilder};

use super::{
    VERSION,
    comments::{Comments, Subject, subject_part},
};
use crate::{ARCHITECTURE, Capsicum, Policy, Program, Restrictions};

/// `text` as a key of a table, or a part of a table's name.
pub fn key(text: &str) -> String {
    let key = TomlKeyBuilder::new(text);
    key.as_unquoted().unwrap_or_else(|| key.as_basic()).to_toml_key()
}

fn string(text: &str) -> String {
    TomlStringBuilder::new(text).as_basic().to_toml_value()
}

struct Writer<'a> {
    text: String,
    comments: Comments<'a>,
    table: Subject,
}

impl Writer<'_> {
    /// Writes a line about `parts` of the present table. A `whole` line has no others inside it.
    fn line(&mut self, indent: &str, parts: &[&str], whole: bool, line: &str) {
        let mut beside = Vec::new();
        if !self.comments.about.is_empty() {
            let parts = parts.iter().copied().map(subject_part);
            let remarks =
                self.comments.take(&self.table.iter().cloned().chain(parts).collect(), whole);
            remarks.above.iter().for_each(|comment| self.text.extend([indent, comment, "\n"]));
            beside = remarks.beside;
        }
        self.text.extend([indent, line]);
        beside.iter().for_each(|comment| self.text.extend([" ", comment]));
        self.text.push('\n');
    }

    fn table(&mut self, names: &[&str]) {
        self.table = names.iter().copied().map(subject_part).collect();
        self.text.push('\n');
        let keys: Vec<String> = names.iter().copied().map(key).collect();
        self.line("", &[], false, &format!("[{}]", keys.join(".")));
    }

    /// Writes a list even if it is empty, to say so.
    fn list<T: Display>(&mut self, name: &str, items: &BTreeSet<T>) {
        if items.is_empty() {
            return self.line("", &[name], true, &format!("{name} = []"));
        }
        self.line("", &[name], false, &format!("{name} = ["));
        for item in items.iter().map(T::to_string) {
            self.line("  ", &[name, &item], true, &(string(&item) + ","));
        }
        self.text.push_str("]\n");
    }

    fn list_if_any<T: Display>(&mut self, name: &str, items: &BTreeSet<T>) {
        if !items.is_empty() {
            self.list(name, items);
        }
    }

    fn map<K: Display, T: Display>(&mut self, names: &[&str], entries: &BTreeMap<K, BTreeSet<T>>) {
        if !entries.is_empty() {
            self.table(names);
        }
        for (name, words) in entries {
            let name = name.to_string();
            let words: Vec<String> = words.iter().map(|word| string(&word.to_string())).collect();
            self.line("", &[&name], true, &format!("{} = [{}]", key(&name), words.join(", ")));
        }
    }

    fn restrictions(&mut self, Restrictions { deny, log, hide, read_only }: &Restrictions) {
        self.list_if_any("hide", hide);
        self.list_if_any("read_only", read_only);
        self.list_if_any("log", log);
        if !deny.is_empty() {
            self.table(&["deny"]);
        }
        for (matter, errno) in deny {
            let matter = matter.to_string();
            self.line("", &[&matter], true, &format!("{} = \"{errno}\"", key(&matter)));
        }
    }

    fn program(&mut self, path: &str, program: &Program) {
        let Program {
            start_up_unseen,
            pledge,
            pledge_after_start_up,
            start_up_ends,
            capsicum,
            beyond_pledge,
            beyond_threadbox,
            network,
            paths,
            descriptors,
            threads,
            runtime,
        } = program;
        self.table(&["programs", path]);
        if *start_up_unseen {
            self.line("", &["start_up_unseen"], true, "start_up_unseen = true");
        }
        self.list("pledge", pledge);
        if let Some(promises) = pledge_after_start_up {
            self.list("pledge_after_start_up", promises);
        }
        self.list_if_any("start_up_ends", start_up_ends);
        self.list_if_any("beyond_pledge", beyond_pledge);
        self.list_if_any("beyond_threadbox", beyond_threadbox);
        self.list_if_any("network", network);
        self.map(&["programs", path, "paths"], paths);
        self.map(&["programs", path, "descriptors"], descriptors);
        if *capsicum != Capsicum::default() {
            self.table(&["programs", path, "capsicum"]);
            self.list("enter", &capsicum.enter);
            self.list_if_any("later", &capsicum.later);
        }
        for (name, thread) in threads {
            self.table(&["programs", path, "threads", name]);
            self.list("threadbox", &thread.threadbox);
            self.list("syscalls", &thread.syscalls);
        }
        if !runtime.syscalls.is_empty() {
            self.table(&["programs", path, "runtime"]);
            self.list("syscalls", &runtime.syscalls);
        }
        self.map(&["programs", path, "runtime", "paths"], &runtime.paths);
    }
}

/// The text of `policy`, with the comments of the `previous` texts. A comment whose entry is gone
/// moves to the end.
pub fn render(policy: &Policy, previous: &[impl AsRef<str>]) -> String {
    let mut comments = Comments::default();
    previous.iter().for_each(|text| comments.join(Comments::find(text.as_ref())));
    let mut writer = Writer { text: String::new(), comments, table: Vec::new() };
    writer.line("", &["version"], true, &format!("version = {VERSION}"));
    writer.line("", &["architecture"], true, &format!("architecture = {}", string(ARCHITECTURE)));
    writer.list_if_any("incomplete", &policy.incomplete);
    writer.list("launched", &policy.launched);
    writer.restrictions(&policy.restrictions);
    for (path, program) in policy.programs_in_order() {
        writer.program(path.as_str(), program);
    }

    let Writer { mut text, comments, .. } = writer;
    let orphans =
        comments.about.into_values().flat_map(|left| left.above.into_iter().chain(left.beside));
    for (index, comment) in orphans.chain(comments.closing).enumerate() {
        text.extend([if index == 0 { "\n" } else { "" }, comment, "\n"]);
    }
    text
}
