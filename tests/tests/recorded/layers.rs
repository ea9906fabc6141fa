//! Inside `btl`, a module names only those of its own layer or a lower one.

use std::collections::BTreeMap;
use std::path::Path;

use proc_macro2::{TokenStream, TokenTree};
use syn::{Item, UseTree};

/// The modules above the traits and plain types, each with its height.
const LAYERS: [(&str, u8); 4] = [
    ("protocol", 1),
    ("node", 2),
    ("shared", 3),
    ("conformance", 3),
];

fn height(module: &str) -> u8 {
    let layer = LAYERS.iter().find(|layer| layer.0 == module);
    layer.map_or(0, |layer| layer.1)
}

/// The module of each name that the root exports.
fn exports(root: &Path) -> BTreeMap<String, String> {
    let file = syn::parse_file(&std::fs::read_to_string(root).unwrap()).unwrap();
    let mut exports = BTreeMap::new();
    for item in file.items {
        if let Item::Use(syn::ItemUse {
            tree: UseTree::Path(path),
            ..
        }) = item
        {
            let rest = quote::ToTokens::to_token_stream(&path.tree);
            let names = first_segments(rest.into_iter().next());
            exports.extend(names.into_iter().map(|name| (name, path.ident.to_string())));
        }
    }
    exports
}

/// `a` for `a::b`, and `a` and `c` for `{a::b, c}`.
fn first_segments(token: Option<TokenTree>) -> Vec<String> {
    match token {
        Some(TokenTree::Ident(name)) => vec![name.to_string()],
        Some(TokenTree::Group(group)) => {
            let tokens: Vec<_> = group.stream().into_iter().collect();
            let paths = tokens.split(|token| token.to_string() == ",");
            paths
                .flat_map(|path| first_segments(path.first().cloned()))
                .collect()
        }
        _ => Vec::new(),
    }
}

/// What follows each `crate::`.
fn named_from_root(source: TokenStream, names: &mut Vec<String>) {
    let tokens: Vec<_> = source.into_iter().collect();
    for (at, token) in tokens.iter().enumerate() {
        match token {
            TokenTree::Group(group) => named_from_root(group.stream(), names),
            TokenTree::Ident(word) if word == "crate" => {
                names.extend(first_segments(tokens.get(at + 3).cloned()));
            }
            _ => {}
        }
    }
}

fn names_in(path: &Path, names: &mut Vec<String>) {
    match std::fs::read_dir(path) {
        Ok(entries) => entries.for_each(|entry| names_in(&entry.unwrap().path(), names)),
        Err(_) if path.extension().is_some_and(|it| it == "rs") => {
            let source = std::fs::read_to_string(path).unwrap();
            named_from_root(source.parse().unwrap(), names);
        }
        Err(_) => {}
    }
}

#[test]
fn imports_run_one_way() {
    let source = crate::root().join("btl/src");
    let (exports, mut downward) = (exports(&source.join("lib.rs")), 0);
    for path in std::fs::read_dir(source)
        .unwrap()
        .map(|entry| entry.unwrap().path())
    {
        let (module, mut names) = (path.file_stem().unwrap().to_str().unwrap(), Vec::new());
        names_in(&path, &mut names);
        for name in &names {
            let home = exports.get(name).unwrap_or(name);
            assert!(
                height(home) <= height(module),
                "{module} names {name} of {home}"
            );
            downward += usize::from(height(home) == 2 && height(module) == 3);
        }
    }
    assert!(downward > 0, "no use of the node was found");
}
