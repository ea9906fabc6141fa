//! The public API, one line per item, so that a change to it shows in review.
//!
//! The `unreachable_pub` lint keeps `pub` off everything that is not public, so reading the
//! source is enough. Private modules are left out of the lines, and so files can move freely.

use std::collections::BTreeSet;
use std::path::Path;

use quote::{ToTokens, quote};
use syn::{Attribute, Fields, ImplItem, Item, TraitItem, UseTree, Visibility};

const CRATES: [(&str, &str); 6] = [
    ("btl", "btl"),
    ("btl-loopback", "btl_loopback"),
    ("btl-openib", "btl_openib"),
    ("btl-sm", "btl_sm"),
    ("btl-tcp", "btl_tcp"),
    ("help-text", "btl_help_text"),
];

#[derive(Default)]
struct Api {
    lines: BTreeSet<String>,
    types: BTreeSet<String>,
    private_types: BTreeSet<String>,
    /// Trait implementations, each with the name of a type in it that may turn out to be private.
    impls: Vec<(String, String)>,
}

fn text(tokens: impl ToTokens) -> String {
    let spaced = tokens.to_token_stream().to_string();
    let tight = [" :: ", " < ", " >", " ,", " :", "& ", " (", "# [", " ;"];
    let text = tight.iter().fold(spaced, |text, from| {
        text.replace(from, &from.replace(' ', ""))
    });
    text.replace(",)", ")")
}

fn is_public(visibility: &Visibility) -> bool {
    matches!(visibility, Visibility::Public(_))
}

/// The attributes that users depend on, or `None` for an item that is not for them.
fn marks(attributes: &[Attribute]) -> Option<String> {
    let all: Vec<String> = attributes.iter().map(text).collect();
    let hidden = [
        "#[doc(hidden)]",
        "#[cfg(test)]",
        "#[cfg(all(test",
        "#[cfg(fuzzing)]",
    ];
    let kept = |mark: &&String| {
        ["#[cfg(", "#[derive(", "#[non_exhaustive]"]
            .iter()
            .any(|start| mark.starts_with(start))
    };
    let is_hidden = all
        .iter()
        .any(|mark| hidden.iter().any(|start| mark.starts_with(start)));
    (!is_hidden).then(|| {
        all.iter()
            .filter(kept)
            .map(|mark| format!(" {mark}"))
            .collect()
    })
}

fn leaves(tree: &UseTree) -> Vec<String> {
    match tree {
        UseTree::Path(path) => leaves(&path.tree),
        UseTree::Group(group) => group.items.iter().flat_map(leaves).collect(),
        UseTree::Rename(rename) => vec![rename.rename.to_string()],
        leaf => vec![text(leaf)],
    }
}

impl Api {
    fn add(&mut self, line: String, attributes: &[Attribute]) {
        self.lines
            .extend(marks(attributes).map(|marks| line + &marks));
    }

    fn add_fields(&mut self, owner: &str, fields: &Fields, all: bool) {
        for (index, field) in fields
            .iter()
            .enumerate()
            .filter(|(_, f)| all || is_public(&f.vis))
        {
            let name = field.ident.as_ref().map_or(index.to_string(), text);
            self.add(format!("{owner}.{name}: {}", text(&field.ty)), &field.attrs);
        }
    }

    /// `folder` holds the files of the module's children; `path` is its nearest public ancestor.
    fn read(&mut self, file: &Path, folder: &Path, path: &str, is_private: bool) {
        let source = std::fs::read_to_string(file).unwrap();
        for item in syn::parse_file(&source).unwrap().items {
            // A private module's re-exports give users no name.
            if !(is_private && matches!(item, Item::Use(_))) {
                self.item(&item, folder, path);
            }
        }
    }

    fn item(&mut self, item: &Item, folder: &Path, path: &str) {
        match item {
            Item::Mod(module) if marks(&module.attrs).is_some() => {
                let (folder, mut path) = (folder.join(module.ident.to_string()), path.to_owned());
                if is_public(&module.vis) {
                    path = format!("{path}::{}", module.ident);
                    self.add(format!("mod {path}"), &module.attrs);
                }
                let file = [folder.with_extension("rs"), folder.join("mod.rs")]
                    .into_iter()
                    .find(|f| f.exists());
                match &module.content {
                    Some((_, items)) => items
                        .iter()
                        .for_each(|item| self.item(item, &folder, &path)),
                    // The checks of the conformance suite are reached through its macro alone.
                    None if path.ends_with("::conformance") && !is_public(&module.vis) => {}
                    None => {
                        let file = file.expect("the module has a file");
                        self.read(&file, &folder, &path, !is_public(&module.vis));
                    }
                }
            }
            Item::Use(item) if is_public(&item.vis) => {
                leaves(&item.tree)
                    .iter()
                    .for_each(|leaf| self.add(format!("use {path}::{leaf}"), &item.attrs));
            }
            Item::Struct(item) if is_public(&item.vis) && marks(&item.attrs).is_some() => {
                self.types.insert(item.ident.to_string());
                self.add(
                    format!("{}{} struct", item.ident, text(&item.generics)),
                    &item.attrs,
                );
                self.add_fields(&item.ident.to_string(), &item.fields, false);
            }
            Item::Enum(item) if is_public(&item.vis) && marks(&item.attrs).is_some() => {
                self.types.insert(item.ident.to_string());
                self.add(
                    format!("{}{} enum", item.ident, text(&item.generics)),
                    &item.attrs,
                );
                for variant in &item.variants {
                    let name = format!("{}::{}", item.ident, variant.ident);
                    self.add_fields(&name, &variant.fields, true);
                    self.add(name, &variant.attrs);
                }
            }
            Item::Struct(syn::ItemStruct { ident, .. })
            | Item::Enum(syn::ItemEnum { ident, .. }) => {
                self.private_types.insert(ident.to_string());
            }
            Item::Trait(item) if is_public(&item.vis) => {
                self.add(
                    format!("{} trait: {}", item.ident, text(&item.supertraits)),
                    &item.attrs,
                );
                for member in &item.items {
                    let (line, attributes) = match member {
                        TraitItem::Fn(f) => (
                            text(&f.sig) + if f.default.is_some() { " { .. }" } else { ";" },
                            &f.attrs,
                        ),
                        TraitItem::Type(t) => {
                            (format!("type {}: {}", t.ident, text(&t.bounds)), &t.attrs)
                        }
                        other => (text(other), &Vec::new()),
                    };
                    self.add(format!("{}: {line}", item.ident), attributes);
                }
            }
            Item::Impl(item) => {
                let (Some(marks), owner) = (marks(&item.attrs), text(&item.self_ty)) else {
                    return;
                };
                if let Some((_, name, _)) = &item.trait_ {
                    let bare = owner
                        .trim_start_matches('&')
                        .split('<')
                        .next()
                        .unwrap()
                        .to_owned();
                    self.impls
                        .push((bare, format!("{owner}: impl {}{marks}", text(name))));
                }
                for member in &item.items {
                    match member {
                        ImplItem::Fn(f) if is_public(&f.vis) => {
                            self.add(format!("{owner}: {}{marks}", text(&f.sig)), &f.attrs)
                        }
                        ImplItem::Const(c) if is_public(&c.vis) => {
                            self.add(
                                format!("{owner}: const {}: {}{marks}", c.ident, text(&c.ty)),
                                &c.attrs,
                            );
                        }
                        _ => {}
                    }
                }
            }
            Item::Fn(item) if is_public(&item.vis) => self.add(text(&item.sig), &item.attrs),
            Item::Const(syn::ItemConst {
                vis,
                ident,
                ty,
                attrs,
                ..
            })
            | Item::Static(syn::ItemStatic {
                vis,
                ident,
                ty,
                attrs,
                ..
            }) if is_public(vis) => {
                self.add(
                    format!("value {path}::{}", text(quote!(#ident: #ty))),
                    attrs,
                );
            }
            Item::Type(syn::ItemType {
                vis,
                ident,
                generics,
                ty,
                attrs,
                ..
            }) if is_public(vis) => {
                self.add(text(quote!(type #ident #generics = #ty)), attrs);
            }
            Item::Macro(item)
                if item
                    .attrs
                    .iter()
                    .any(|mark| mark.path().is_ident("macro_export")) =>
            {
                self.add(format!("macro {}!", text(&item.ident)), &item.attrs);
            }
            _ => {}
        }
    }
}

#[test]
fn the_public_api_is_as_recorded() {
    let mut record =
        "Generated by tests/tests/recorded. A line that goes or changes breaks users.\n".to_owned();
    for (folder, name) in CRATES {
        let (mut api, source) = (Api::default(), crate::root().join(folder).join("src"));
        api.read(&source.join("lib.rs"), &source, name, false);
        let impls = api
            .impls
            .into_iter()
            .filter(|(owner, _)| api.types.contains(owner))
            .filter(|(_, line)| {
                !(api.private_types.difference(&api.types))
                    .any(|it| line.ends_with(&format!("From<{it}>")))
            });
        api.lines.extend(impls.map(|(_, line)| line));
        record += &format!("\n[{name}]\n");
        record.extend(api.lines.into_iter().map(|line| line + "\n"));
    }
    crate::check("docs/public-api.txt", &record);
}

/// What the record cannot show: these may cross threads.
const _: () = {
    const fn moves<T: Send>() {}
    const fn is_shared<T: Send + Sync>() {}
    moves::<(btl::Node, btl::Builder)>();
    is_shared::<(btl::Error, btl::Address, btl::Region, btl::Completion)>();
    is_shared::<btl::shared::SharedNode>();
};
