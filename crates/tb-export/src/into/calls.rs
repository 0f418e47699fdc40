//! Finds the calls that declare Threadbox promises.

use std::collections::HashMap;

use tree_sitter::Node;

use super::{
    literal::Literal,
    syntax::{Source, children},
};

const DECORATOR: &[u8] = b"sandbox_function";
/// Each takes promises and then a label.
const FUNCTIONS: [&[u8]; 3] = [b"permissions", b"sandboxed", DECORATOR];
const MODULES: [&[u8]; 2] = [b"threadbox", b"Threadbox"];

pub(super) struct Call<'a> {
    pub(super) node: Node<'a>,
    /// These are `None` where they are not constant strings.
    pub(super) promises: Option<Literal>,
    pub(super) label: Option<Vec<u8>>,
}

/// A call as any language has it.
struct Shape<'a> {
    qualifier: Option<Node<'a>>,
    name: Node<'a>,
    arguments: Node<'a>,
}

/// The last name of a path such as `a::b` or `a.b`, and what comes before it.
fn split(path: Node) -> (Option<Node>, Node) {
    let field = |names: &[&str]| names.iter().find_map(|name| path.child_by_field_name(name));
    let qualifier = field(&["path", "object", "value", "argument"]);
    (qualifier, qualifier.and(field(&["name", "attribute", "field"])).unwrap_or(path))
}

fn shapes(node: Node) -> Vec<Shape> {
    let call = |(qualifier, name)| {
        Some(Shape { qualifier, name, arguments: node.child_by_field_name("arguments")? })
    };
    let found = match node.kind() {
        "call_expression" | "call" => {
            node.child_by_field_name("function").map(split).and_then(call)
        }
        "method_invocation" => node
            .child_by_field_name("name")
            .and_then(|name| call((node.child_by_field_name("object"), name))),
        // What is given to a Rust macro is only tokens.
        "token_tree" => {
            let tokens = children(node);
            let lists = (1..tokens.len()).filter(|&index| tokens[index].kind() == "token_tree");
            let shape = |index: usize| {
                let before =
                    index.checked_sub(3).filter(|&at| matches!(tokens[at + 1].kind(), "::" | "."));
                Shape {
                    qualifier: before.map(|at| tokens[at]),
                    name: tokens[index - 1],
                    arguments: tokens[index],
                }
            };
            return lists.map(shape).collect();
        }
        _ => None,
    };
    found.into_iter().collect()
}

/// What each name that an import gives stands for.
fn aliases<'a>(source: &Source<'a>) -> HashMap<&'a [u8], &'a [u8]> {
    let imports =
        source.nodes().filter(|node| matches!(node.kind(), "aliased_import" | "use_as_clause"));
    let alias = |node: Node| {
        let original = source.text(split(node.named_child(0)?).1);
        Some((source.text(node.child_by_field_name("alias")?), original))
    };
    imports.filter_map(alias).collect()
}

/// The argument at a position, or with a keyword. It is `Some(None)` if that is several tokens.
fn argument<'a>(
    source: &Source,
    list: Node<'a>,
    position: usize,
    keyword: &[u8],
) -> Option<Option<Node<'a>>> {
    let tokens = children(list);
    let mut each = tokens.get(1..tokens.len().checked_sub(1)?)?.split(|token| token.kind() == ",");
    let is_named = |node: &Node| node.kind() == "keyword_argument";
    let mut named = tokens.iter().copied().filter(is_named);
    let by_keyword = named
        .find(|it| it.child_by_field_name("name").is_some_and(|name| source.text(name) == keyword));
    match (by_keyword, each.nth(position)) {
        (Some(named), _) => Some(named.child_by_field_name("value")),
        (_, Some([only])) => (!is_named(only)).then_some(Some(*only)),
        (_, Some([_, ..])) => Some(None),
        _ => None,
    }
}

/// The name of the function that a decorator is on.
fn decorated<'a>(source: &Source<'a>, call: Node) -> Option<&'a [u8]> {
    let definition = call.parent().filter(|it| it.kind() == "decorator")?.parent()?;
    Some(source.text(definition.child_by_field_name("definition")?.child_by_field_name("name")?))
}

pub(super) fn find<'a>(source: &'a Source) -> Vec<Call<'a>> {
    let aliases = aliases(source);
    let meaning = |node: Node| {
        let text = source.text(node);
        aliases.get(text).copied().unwrap_or(text)
    };
    let read = |Shape { qualifier, name, arguments }: Shape<'a>| {
        let function = Some(meaning(name)).filter(|it| FUNCTIONS.contains(it))?;
        qualifier.is_none_or(|it| MODULES.contains(&meaning(split(it).1))).then_some(())?;
        let literal = |node: Option<Node>| Literal::of(source, node?);
        let promises = literal(argument(source, arguments, 0, b"promises")?);
        let label = argument(source, arguments, 1, b"name")
            .map_or(Some(Vec::new()), |it| Some(literal(it)?.value));
        let label = match label {
            Some(empty) if empty.is_empty() && function == DECORATOR => {
                arguments.parent().and_then(|call| decorated(source, call)).map(Vec::from)
            }
            label => label,
        };
        Some(Call { node: arguments, promises, label })
    };
    // The body of a C macro is not parsed, so a call in one can only be reported.
    let in_macro = |node: Node<'a>| {
        let is_it = node.kind() == "preproc_arg"
            && source
                .text(node)
                .split(|byte| !byte.is_ascii_alphanumeric() && *byte != b'_')
                .any(|word| word == FUNCTIONS[0]);
        is_it.then_some(Call { node, promises: None, label: None })
    };
    source
        .nodes()
        .flat_map(|node| shapes(node).into_iter().filter_map(read).chain(in_macro(node)))
        .collect()
}
