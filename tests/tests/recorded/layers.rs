//! Imports run one way: no crate has a circle of them, and `btl` keeps to its layers.

use std::collections::{BTreeMap, BTreeSet};
use std::path::{Path, PathBuf};

use crate::imports::{self, Import};

/// The modules of `btl` above the traits and plain types, each with its height.
const LAYERS: [(&str, u8); 4] = [
    ("protocol", 1),
    ("node", 2),
    ("shared", 3),
    ("conformance", 3),
];

fn height(module: &[String]) -> u8 {
    let layer = LAYERS.iter().find(|layer| module[0] == layer.0);
    layer.map_or(0, |layer| layer.1)
}

/// The two siblings that hold the user and the home. There are none if one holds the other.
fn siblings(import: &Import) -> Option<(String, String)> {
    let mut levels = import.user.iter().zip(&import.home);
    let level = levels.position(|(user, home)| user != home)?;
    let name = |path: &[String]| path[..=level].join("::");
    Some((name(&import.user), name(&import.home)))
}

/// A line for each step from a module to its sibling that is part of a circle.
fn circles(imports: &BTreeSet<Import>) -> Vec<String> {
    let mut steps = BTreeMap::<_, BTreeSet<&str>>::new();
    for import in imports {
        if let Some(step) = siblings(import) {
            steps.entry(step).or_default().insert(&import.item);
        }
    }
    let leads = |start: &String, goal: &String| {
        let (mut seen, mut due) = (BTreeSet::new(), vec![start]);
        while let Some(module) = due.pop() {
            let onward = steps.keys().filter(|step| step.0 == *module);
            due.extend(onward.map(|step| &step.1).filter(|&next| seen.insert(next)));
        }
        seen.contains(goal)
    };
    let circular = steps.iter().filter(|((from, to), _)| leads(to, from));
    circular
        .map(|((from, to), items)| format!("{from} -> {to}: {items:?}"))
        .collect()
}

fn entries(folder: PathBuf) -> impl Iterator<Item = PathBuf> {
    let entries = std::fs::read_dir(folder).into_iter().flatten();
    entries.map(|entry| entry.unwrap().path())
}

/// The root files of a package's library, programs, tests and examples.
fn crate_roots(package: &Path) -> impl Iterator<Item = PathBuf> {
    let main = ["src/lib.rs", "src/main.rs"].map(|file| package.join(file));
    let others = ["src/bin", "tests", "examples"].map(|folder| entries(package.join(folder)));
    let others = others
        .into_iter()
        .flatten()
        .map(|path| match path.is_dir() {
            true => path.join("main.rs"),
            false => path,
        });
    (main.into_iter().chain(others))
        .filter(|file| file.is_file() && file.extension().is_some_and(|it| it == "rs"))
}

#[test]
fn no_crate_has_a_circle_of_imports() {
    let packages = entries(crate::root()).filter(|it| it.join("Cargo.toml").exists());
    let (mut report, mut count) = (String::new(), 0);
    for root in packages
        .collect::<Vec<_>>()
        .iter()
        .flat_map(|it| crate_roots(it))
    {
        let imports = imports::of_file(&root);
        count += imports.iter().filter_map(siblings).count();
        let root = root.strip_prefix(crate::root()).unwrap().display();
        let lines = circles(&imports)
            .into_iter()
            .map(|it| format!("{root}: {it}\n"));
        report.extend(lines);
    }
    assert!(count > 0, "no import was found");
    assert!(report.is_empty(), "these imports are in circles:\n{report}");
}

#[test]
fn a_circle_is_found_however_its_names_are_reached() {
    let circles_with = |code_of_c: &str| {
        let source = format!(
            "pub use outer::a::A;
            mod outer {{
                pub struct Parent(a::A, c::C);
                pub use self::b::*;
                pub mod a {{ pub struct A(super::B, super::Parent); }}
                mod b {{ use super::c::{{self as next}}; pub struct B(next::inner::Inner); }}
                mod c {{ pub struct C; pub mod inner {{ pub struct Inner; }} {code_of_c} }}
            }}"
        );
        circles(&imports::of_source(&source, Path::new("")))
    };
    let circle = [
        r#"outer::a -> outer::b: {"B"}"#,
        r#"outer::b -> outer::c: {"Inner"}"#,
        r#"outer::c -> outer::a: {"A"}"#,
    ];
    for closing in [
        "use crate::A as Renamed;",
        "use crate::*; fn f(_: A) {}",
        "fn f() { use super::{a::A}; }",
        "fn f() { assert!(crate::A::is_fine()); }",
        "mod deeper { type T = super::super::a::A; }",
    ] {
        assert_eq!(circles_with(closing), circle, "{closing}");
    }
    for harmless in [
        "impl super::Parent {}",
        "#[cfg(test)] mod tests { use crate::A; }",
        "impl C { #[cfg(test)] fn f() -> crate::A {} }",
        "/** See [`crate::A`]. */ struct D;",
    ] {
        assert_eq!(circles_with(harmless), [""; 0], "{harmless}");
    }
}

#[test]
fn a_module_of_btl_names_none_of_a_higher_layer() {
    let imports = imports::of_file(&crate::root().join("btl/src/lib.rs"));
    let mut downward = 0;
    for Import { user, home, item } in &imports {
        if !user.is_empty() && !home.is_empty() {
            assert!(
                height(home) <= height(user),
                "{user:?} names {item} of {home:?}"
            );
            downward += usize::from(height(home) == 2 && height(user) == 3);
        }
    }
    assert!(downward > 0, "no use of the node was found");
}
