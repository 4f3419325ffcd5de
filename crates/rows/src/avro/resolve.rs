//! Brings a writer's records to the reader's: a field is renamed by the reader's aliases, and one
//! that the writer lacks takes the reader's default.
//!
//! Unlike Avro's own resolution it drops nothing. A field or symbol that the reader lacks is passed
//! on, and whether a value fits the reader's type is decided as it is for any column.

use std::collections::{HashMap, HashSet};

use super::plan::{Branch, Member, Node, NodeId};

pub fn apply(nodes: &mut [Node], writer: NodeId, reader: NodeId) {
    let (mut waiting, mut done) = (vec![(writer, reader)], HashSet::new());
    while let Some((writer, reader)) = waiting.pop() {
        if !done.insert(writer) {
            continue;
        }
        if let Node::Union(branches) = &nodes[writer] {
            waiting.extend(branches.iter().map(|it| (it.node, counterpart(nodes, it, reader))));
            take_tags(nodes, writer, reader);
            continue;
        }
        let unnamed = Branch { name: String::new(), node: writer, tag: None };
        match (&nodes[writer], &nodes[counterpart(nodes, &unnamed, reader)]) {
            (Node::Array(written), Node::Array(read)) | (Node::Map(written), Node::Map(read)) => {
                waiting.push((*written, *read));
            }
            (Node::Record(written), Node::Record(read)) => {
                nodes[writer] = Node::Record(members(written.clone(), read, &mut waiting));
            }
            _ => {}
        }
    }
}

/// A branch that is alone among the writer's may be one of several among the reader's.
fn take_tags(nodes: &mut [Node], writer: NodeId, reader: NodeId) {
    let Ok([Node::Union(written), Node::Union(read)]) = nodes.get_disjoint_mut([writer, reader])
    else {
        return;
    };
    for branch in written.iter_mut().filter(|it| it.tag.is_none()) {
        branch.tag = read.iter().find(|it| it.name == branch.name).and_then(|it| it.tag.clone());
    }
}

/// Of a reader's union, the branch with the writer's name, or else the first of the same kind.
fn counterpart(nodes: &[Node], writer: &Branch, reader: NodeId) -> NodeId {
    let Node::Union(branches) = &nodes[reader] else { return reader };
    let kind = |branch: &Branch| std::mem::discriminant(&nodes[branch.node]);
    let named = branches.iter().find(|branch| branch.name == writer.name);
    let alike = || branches.iter().find(|branch| kind(branch) == kind(writer));
    named.or_else(alike).map_or(reader, |branch| branch.node)
}

fn members(
    mut written: Vec<Member>,
    read: &[Member],
    waiting: &mut Vec<(NodeId, NodeId)>,
) -> Vec<Member> {
    let mut unmatched: HashMap<String, usize> =
        written.iter().enumerate().map(|(at, member)| (member.name.clone(), at)).collect();
    // Names go before aliases, so that an alias never takes a field that is wanted by its name.
    let by_name: Vec<_> = read.iter().map(|wanted| unmatched.remove(&wanted.name)).collect();
    for (wanted, found) in read.iter().zip(by_name) {
        match found.or_else(|| wanted.aliases.iter().find_map(|alias| unmatched.remove(alias))) {
            Some(at) => {
                written[at].name.clone_from(&wanted.name);
                waiting.push((written[at].node, wanted.node));
            }
            None if wanted.default.is_some() => {
                written.push(Member { is_written: false, ..wanted.clone() });
            }
            None => {}
        }
    }
    written
}
