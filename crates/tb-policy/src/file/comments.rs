//! Finds the comments in a policy file, and what each is about.

use std::collections::BTreeMap;

use toml::de::{DeTable, DeValue};
use toml_parser::{Source, lexer::TokenKind};

use crate::PathPattern;

/// The keys that lead to a table, a list or a list's item.
pub(super) type Subject = Vec<String>;

/// Spells a key or an item so that it matches however it was typed.
pub(super) fn subject_part(text: &str) -> String {
    text.parse::<PathPattern>().map_or_else(|_| text.trim().to_lowercase(), |path| path.to_string())
}

#[derive(Default)]
pub(super) struct Remarks<'a> {
    pub(super) above: Vec<&'a str>,
    pub(super) beside: Vec<&'a str>,
}

#[derive(Default)]
pub(super) struct Comments<'a> {
    pub(super) about: BTreeMap<Subject, Remarks<'a>>,
    /// Those after the last entry.
    pub(super) closing: Vec<&'a str>,
}

fn find_subjects(table: &DeTable, above: &Subject, found: &mut Vec<(usize, Subject)>) {
    let within = |above: &Subject, part: &str| [above.as_slice(), &[subject_part(part)]].concat();
    for (key, value) in table {
        let subject = within(above, key.get_ref());
        match value.get_ref() {
            DeValue::Table(table) => find_subjects(table, &subject, found),
            DeValue::Array(items) => found.extend(items.iter().filter_map(|item| {
                Some((item.span().start, within(&subject, item.get_ref().as_str()?)))
            })),
            _ => {}
        }
        found.push((key.span().start, subject));
    }
}

impl<'a> Comments<'a> {
    /// A comment is about the last thing on its line, or else about the next line's.
    pub(super) fn find(source: &'a str) -> Self {
        let mut comments = Self::default();
        let tokens = Source::new(source).lex().filter(|token| token.kind() == TokenKind::Comment);
        let spans: Vec<_> = tokens.map(|token| token.span().start()..token.span().end()).collect();
        let mut subjects = Vec::new();
        if !spans.is_empty() {
            find_subjects(
                DeTable::parse_recoverable(source).0.get_ref(),
                &Vec::new(),
                &mut subjects,
            );
            subjects.sort_unstable();
        }
        let line_start = |at: usize| source[..at].rfind('\n').map_or(0, |end| end + 1);
        let first_from = |at: usize| subjects.partition_point(|(start, _)| *start < at);

        for span in spans {
            let text = source[span.clone()].trim_end();
            let next = first_from(span.start);
            if next > first_from(line_start(span.start)) {
                comments.about.entry(subjects[next - 1].1.clone()).or_default().beside.push(text);
            } else if let Some(&(start, _)) = subjects.get(next) {
                let line_end = source[start..].find('\n').map_or(source.len(), |end| start + end);
                let subject = subjects[first_from(line_end) - 1].1.clone();
                comments.about.entry(subject).or_default().above.push(text);
            } else {
                comments.closing.push(text);
            }
        }
        comments
    }

    /// Adds another file's comments, less those that both files have.
    pub(super) fn join(&mut self, other: Self) {
        let add = |mine: &mut Vec<&'a str>, mut theirs: Vec<&'a str>| {
            theirs.retain(|comment| !mine.contains(comment));
            mine.extend(theirs);
        };
        for (subject, theirs) in other.about {
            let mine = self.about.entry(subject).or_default();
            add(&mut mine.above, theirs.above);
            add(&mut mine.beside, theirs.beside);
        }
        add(&mut self.closing, other.closing);
    }

    /// Takes the comments about `subject`, and with `whole` those about anything inside it.
    pub(super) fn take(&mut self, subject: &Subject, whole: bool) -> Remarks<'a> {
        let inside = self.about.range(subject.clone()..).map(|(key, _)| key);
        let wanted = |key: &&Subject| *key == subject || (whole && key.starts_with(subject));
        let keys: Vec<Subject> = inside.take_while(wanted).cloned().collect();
        let mut taken = Remarks::default();
        for remarks in keys.iter().filter_map(|key| self.about.remove(key)) {
            taken.above.extend(remarks.above);
            taken.beside.extend(remarks.beside);
        }
        taken
    }
}
