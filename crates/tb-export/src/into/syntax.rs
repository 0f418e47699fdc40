//! A parsed source file.

use tree_sitter::{Node, Parser, Tree};

use super::SourceError;
use crate::Language;

pub(super) struct Source<'a> {
    pub(super) language: Language,
    pub(super) bytes: &'a [u8],
    tree: Tree,
}

pub(super) fn line(node: Node) -> usize {
    node.start_position().row + 1
}

pub(super) fn ancestors(node: Node) -> impl Iterator<Item = Node> {
    std::iter::successors(node.parent(), Node::parent)
}

pub(super) fn children(node: Node) -> Vec<Node> {
    node.children(&mut node.walk()).filter(|child| !child.is_extra()).collect()
}

fn unreadable(node: Node) -> SourceError {
    SourceError::At(line(node), "tb cannot parse this; correct the syntax, or check --lang".into())
}

impl<'a> Source<'a> {
    pub(super) fn parse(language: Language, bytes: &'a [u8]) -> Result<Self, SourceError> {
        let grammar = match language {
            Language::C => tree_sitter_c::LANGUAGE,
            Language::Rust => tree_sitter_rust::LANGUAGE,
            Language::Python => tree_sitter_python::LANGUAGE,
            Language::Java => tree_sitter_java::LANGUAGE,
        };
        let mut parser = Parser::new();
        parser.set_language(&grammar.into()).expect("the grammars are built with the parser");
        let tree = (!bytes.contains(&0)).then(|| parser.parse(bytes, None)).flatten();
        Ok(Self { language, bytes, tree: tree.ok_or(SourceError::Binary)? })
    }

    pub(super) fn text(&self, node: Node) -> &'a [u8] {
        &self.bytes[node.byte_range()]
    }

    /// Every node in the order of the file, with no recursion however deep it nests.
    pub(super) fn nodes(&self) -> impl Iterator<Item = Node<'_>> {
        let mut cursor = self.tree.walk();
        std::iter::from_fn(move || {
            if !cursor.goto_first_child() {
                while !cursor.goto_next_sibling() {
                    cursor.goto_parent().then_some(())?;
                }
            }
            Some(cursor.node())
        })
        .fuse()
    }

    /// Refuses a file with a syntax error at a byte that is not `excused`. Macros make much good C
    /// look wrong, so there only an unclosed bracket counts.
    pub(super) fn require_valid(&self, excused: impl Fn(usize) -> bool) -> Result<(), SourceError> {
        let root = self.tree.root_node();
        let is_fault = |node: &Node| match self.language {
            Language::C => node.is_missing() && node.kind() == "}",
            _ => node.is_error() || node.is_missing(),
        };
        let mut faults = [root]
            .into_iter()
            .chain(self.nodes())
            .take_while(|_| root.has_error())
            .filter(is_fault);
        faults.find(|node| !excused(node.start_byte())).map_or(Ok(()), |node| Err(unreadable(node)))
    }

    /// Refuses a node that was not understood, or whose surroundings were not.
    pub(super) fn require_sound(&self, node: Node) -> Result<(), SourceError> {
        let is_lost =
            || self.tree.root_node().has_error() && ancestors(node).any(|it| it.is_error());
        if node.has_error() || is_lost() { Err(unreadable(node)) } else { Ok(()) }
    }
}
