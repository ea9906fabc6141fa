//! Which module of a crate uses which, read from its source.
//!
//! A name counts for the module that defines it, however many imports and re-exports lie between.
//! Code under `#[cfg(test)]` and doc links do not count.

use std::collections::{BTreeMap, BTreeSet};
use std::path::Path;

use proc_macro2::{Delimiter, TokenStream, TokenTree};
use quote::ToTokens;
use syn::{Attribute, Item, UseTree};

/// The segments of a path. A module's path starts below the crate's root.
pub(crate) type Segments = Vec<String>;

/// One module's use of an item that another defines.
#[derive(Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) struct Import {
    pub(crate) user: Segments,
    pub(crate) home: Segments,
    pub(crate) item: String,
}

#[derive(Default)]
struct Module {
    defined: BTreeSet<String>,
    imported: BTreeMap<String, Segments>,
    globs: Vec<Segments>,
    mentioned: BTreeSet<Segments>,
}

enum Target {
    Module(Segments),
    Item(Segments, String),
}

#[derive(Default)]
struct Crate(BTreeMap<Segments, Module>);

/// The imports of the crate whose root is this file.
pub(crate) fn of_file(root: &Path) -> BTreeSet<Import> {
    let source = std::fs::read_to_string(root).unwrap();
    of_source(&source, root.parent().unwrap())
}

/// `folder` holds the files of the root's modules.
pub(crate) fn of_source(source: &str, folder: &Path) -> BTreeSet<Import> {
    let mut tree = Crate::default();
    tree.read(&[], &syn::parse_file(source).unwrap().items, folder);
    let mut imports = BTreeSet::new();
    for (user, module) in &tree.0 {
        for path in &module.mentioned {
            if let Some(Target::Item(home, item)) = tree.resolve(user, path, &mut Vec::new()) {
                let user = user.clone();
                imports.insert(Import { user, home, item });
            }
        }
    }
    imports
}

fn joined(path: &[String], last: impl ToString) -> Segments {
    [path, &[last.to_string()]].concat()
}

fn is_test_only(attribute: impl ToTokens) -> bool {
    let text = attribute.to_token_stream().to_string().replace(' ', "");
    let text = text.trim_start_matches('#');
    text.starts_with("[cfg(test)") || text.starts_with("[cfg(all(test,")
}

fn path_attribute(attributes: &[Attribute]) -> Option<String> {
    let attribute = attributes.iter().find(|it| it.path().is_ident("path"))?;
    let value = &attribute.meta.require_name_value().ok()?.value;
    Some(value.to_token_stream().to_string().replace('"', ""))
}

fn defined_name(item: &Item) -> Option<&syn::Ident> {
    match item {
        Item::Const(it) => Some(&it.ident),
        Item::Enum(it) => Some(&it.ident),
        Item::Fn(it) => Some(&it.sig.ident),
        Item::Macro(it) => it.ident.as_ref(),
        Item::Static(it) => Some(&it.ident),
        Item::Struct(it) => Some(&it.ident),
        Item::Trait(it) => Some(&it.ident),
        Item::Type(it) => Some(&it.ident),
        Item::Union(it) => Some(&it.ident),
        _ => None,
    }
}

/// What an invocation such as `bitflags! { struct Access .. }` seems to define.
fn names_in_macro(tokens: TokenStream) -> Vec<String> {
    let words: Vec<_> = tokens.into_iter().map(|it| it.to_string()).collect();
    let keywords = ["const", "enum", "fn", "static", "struct"];
    let definitions = words.windows(2).filter(|it| keywords.contains(&&*it[0]));
    definitions.map(|it| it[1].clone()).collect()
}

impl Module {
    fn import(&mut self, prefix: &[String], tree: &UseTree) {
        let (ident, name) = match tree {
            UseTree::Path(it) => return self.import(&joined(prefix, &it.ident), &it.tree),
            UseTree::Group(it) => return it.items.iter().for_each(|it| self.import(prefix, it)),
            UseTree::Glob(_) => return self.globs.push(prefix.to_vec()),
            UseTree::Name(it) => (&it.ident, None),
            UseTree::Rename(it) => (&it.ident, Some(it.rename.to_string())),
        };
        let path = match ident == "self" {
            true => prefix.to_vec(),
            false => joined(prefix, ident),
        };
        let name = name.unwrap_or_else(|| path[path.len() - 1].clone());
        self.mentioned.insert(path.clone());
        self.imported.insert(name, path);
    }

    /// Notes every path in some code. It reads tokens, so that it sees inside macro calls too.
    fn scan(&mut self, code: TokenStream) {
        let tokens: Vec<_> = code.into_iter().collect();
        let is = |at: usize, sign: char| match tokens.get(at) {
            Some(TokenTree::Punct(it)) => it.as_char() == sign,
            _ => false,
        };
        let is_block = |at: usize| match &tokens[at] {
            TokenTree::Group(it) => it.delimiter() == Delimiter::Brace,
            _ => false,
        };
        let mut at = 0;
        while let Some(token) = tokens.get(at) {
            let find_end = |is_end: &dyn Fn(usize) -> bool| {
                (at..tokens.len()).find(|&it| is_end(it)).unwrap_or(at)
            };
            match token {
                TokenTree::Group(_) if at > 0 && is(at - 1, '#') && is_test_only(token) => {
                    at = find_end(&|it| is(it, ';') || is(it, ',') || is_block(it));
                }
                TokenTree::Group(group) => self.scan(group.stream()),
                TokenTree::Ident(word) if word == "use" && !is(at + 1, '<') => {
                    let end = find_end(&|it| is(it, ';'));
                    if let Ok(tree) = syn::parse2(tokens[at..end].iter().skip(1).cloned().collect())
                    {
                        self.import(&[], &tree);
                    }
                    at = end;
                }
                // A field or a method.
                TokenTree::Ident(_) if at > 1 && is(at - 1, '.') && !is(at - 2, '.') => {}
                TokenTree::Ident(word) => {
                    let mut path = vec![word.to_string()];
                    while is(at + 1, ':')
                        && is(at + 2, ':')
                        && let Some(TokenTree::Ident(next)) = tokens.get(at + 3)
                    {
                        path.push(next.to_string());
                        at += 3;
                    }
                    self.mentioned.insert(path);
                }
                _ => {}
            }
            at += 1;
        }
    }
}

impl Crate {
    fn read(&mut self, path: &[String], items: &[Item], folder: &Path) {
        let mut module = Module::default();
        for item in items {
            match item {
                Item::Mod(child) if child.attrs.iter().any(is_test_only) => {}
                Item::Mod(child) => self.read_child(path, child, folder),
                _ => module.scan(item.to_token_stream()),
            }
            if let Item::Macro(call @ syn::ItemMacro { ident: None, .. }) = item {
                module
                    .defined
                    .extend(names_in_macro(call.mac.tokens.clone()));
            }
            module
                .defined
                .extend(defined_name(item).map(|it| it.to_string()));
        }
        self.0.insert(path.to_vec(), module);
    }

    fn read_child(&mut self, parent: &[String], child: &syn::ItemMod, folder: &Path) {
        let path = joined(parent, &child.ident);
        let mut own_folder = folder.join(child.ident.to_string());
        if let Some((_, items)) = &child.content {
            return self.read(&path, items, &own_folder);
        }
        let mut file = own_folder.with_extension("rs");
        if let Some(given) = path_attribute(&child.attrs) {
            file = folder.join(given);
            own_folder = file.parent().unwrap().into();
        } else if !file.exists() {
            file = own_folder.join("mod.rs");
        }
        let source = std::fs::read_to_string(&file).unwrap_or_else(|it| panic!("{file:?}: {it}"));
        self.read(&path, &syn::parse_file(&source).unwrap().items, &own_folder);
    }

    /// `None` for what is not of this crate. `open` holds the lookups under way, since globs may
    /// lead back to where they began.
    fn resolve(
        &self,
        from: &[String],
        path: &[String],
        open: &mut Vec<Segments>,
    ) -> Option<Target> {
        let mut module = from.to_vec();
        for (index, segment) in path.iter().enumerate() {
            match segment.as_str() {
                "crate" => module.clear(),
                "super" => drop(module.pop()?),
                "self" => {}
                name => match self.look_up(&module, name, index + 1 == path.len(), open)? {
                    Target::Module(next) => module = next,
                    item => return Some(item),
                },
            }
        }
        Some(Target::Module(module))
    }

    fn look_up(
        &self,
        home: &[String],
        name: &str,
        is_last: bool,
        open: &mut Vec<Segments>,
    ) -> Option<Target> {
        let (module, full) = (&self.0[home], joined(home, name));
        let is_child = self.0.contains_key(&full);
        // A function may have the name of a module, and only a module is followed by more.
        if is_child && !is_last {
            return Some(Target::Module(full));
        }
        if module.defined.contains(name) {
            return Some(Target::Item(home.to_vec(), name.into()));
        }
        if open.contains(&full) {
            return None;
        }
        open.push(full.clone());
        let target = match module.imported.get(name) {
            Some(path) => self.resolve(home, path, open),
            None if is_child => Some(Target::Module(full)),
            None => module
                .globs
                .iter()
                .find_map(|glob| match self.resolve(home, glob, open)? {
                    Target::Module(source) => self.look_up(&source, name, is_last, open),
                    Target::Item(..) => None,
                }),
        };
        open.pop();
        target
    }
}
