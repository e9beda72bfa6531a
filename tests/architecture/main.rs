//! The rules for the layout of `src/`, which CONTRIBUTING.md explains.

mod source;

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use source::Source;

/// A module imports from the layers after its own, and from its own where that makes no cycle.
const LAYERS: [&[&str]; 5] = [
    &["main", "cli", "service", "mcp", "console", "flags", "logging", "adk", "fuzzing"],
    &["supervisor"],
    &["jail", "language", "egress", "packages", "image", "task", "host"],
    &["policy", "output", "worker", "discovery", "fs"],
    &["wire", "error", "toml_errors"],
];
/// What a security reviewer has to read.
const MAX_JAIL_LINES: usize = 4500;

/// The files that are not tests, by their paths in `src/`.
static SOURCES: LazyLock<BTreeMap<PathBuf, Source>> = LazyLock::new(|| {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).join("src");
    let (mut folders, mut sources) = (vec![root.clone()], BTreeMap::new());
    while let Some(folder) = folders.pop() {
        for path in fs::read_dir(folder).unwrap().map(|entry| entry.unwrap().path()) {
            match path.extension() {
                _ if path.file_stem().unwrap() == "tests" => {}
                None => folders.push(path),
                Some(extension) if extension == "rs" => {
                    let source = Source::parse(&fs::read_to_string(&path).unwrap());
                    sources.insert(path.strip_prefix(&root).unwrap().to_owned(), source);
                }
                Some(_) => {}
            }
        }
    }
    sources
});

struct Import {
    file: PathBuf,
    from: String,
    to: String,
    /// As it is written, from the crate's root.
    path: String,
}

/// Each use of one top-level module by another. A name that `lib.rs` re-exports counts as its module's.
fn imports() -> Vec<Import> {
    let exports = &SOURCES[Path::new("lib.rs")].paths;
    let mut imports = Vec::new();
    for (file, source) in SOURCES.iter().filter(|(file, _)| !file.ends_with("lib.rs")) {
        let stem = file.with_extension("");
        let module =
            Vec::from_iter(stem.iter().map(|name| name.to_str().unwrap()).filter(|name| *name != "mod"));
        for path in &source.paths {
            let climbs = path.iter().take_while(|name| *name == "super").count();
            let path = match path[0].as_str() {
                "crate" => &path[1..],
                "super" if climbs == module.len() => &path[climbs..],
                _ => continue,
            };
            // `pub(crate)` and `pub(super)` name nothing.
            let Some(name) = path.first() else { continue };
            let export = exports.iter().find(|export| export.len() > 1 && export.last() == Some(name));
            let to = export.map_or(name, |export| &export[0]).clone();
            if to != module[0] {
                imports.push(Import {
                    file: file.clone(),
                    from: module[0].into(),
                    to,
                    path: path.join("::"),
                });
            }
        }
    }
    assert!(imports.len() > 500, "only {} imports were found", imports.len());
    imports
}

fn forbid(rule: &str, breaks_it: impl Fn(&Import) -> bool) {
    let found = imports().into_iter().filter(breaks_it);
    let found = String::from_iter(found.map(|import| format!("\n  {:?} uses {}", import.file, import.path)));
    assert!(found.is_empty(), "{rule}:{found}");
}

#[test]
fn no_import_points_up() {
    let layer = |module: &str| {
        let found = LAYERS.iter().position(|layer| layer.contains(&module));
        found.unwrap_or_else(|| panic!("give the module {module} a place in LAYERS"))
    };
    forbid("an import may not point up", |import| layer(&import.to) < layer(&import.from));
}

#[test]
fn no_modules_form_a_cycle() {
    let mut edges = BTreeSet::from_iter(imports().into_iter().map(|import| (import.from, import.to)));
    loop {
        // An edge is on a cycle only if another leads to it and another leads on from it.
        let before = edges.clone();
        edges.retain(|(from, to)| {
            before.iter().any(|edge| edge.1 == *from) && before.iter().any(|edge| edge.0 == *to)
        });
        if edges == before {
            break;
        }
    }
    assert!(edges.is_empty(), "these imports form a cycle: {edges:?}");
}

#[test]
fn the_jail_imports_only_the_wire_errors_and_the_workers_entry_points() {
    let is_allowed = |import: &Import| {
        matches!(import.to.as_str(), "wire" | "error")
            || ["worker::CommandSetup", "worker::InitSetup", "worker::RawCalls"].contains(&&*import.path)
    };
    forbid("jail/ runs with privilege", |import| import.from == "jail" && !is_allowed(import));
}

#[test]
fn the_jail_stays_small() {
    let jail = SOURCES.iter().filter(|(file, _)| file.starts_with("jail"));
    let lines: usize = jail.map(|(_, source)| source.lines.len()).sum();
    println!("jail/ has {lines} lines of code");
    assert!(lines > 1000, "only {lines} lines were found");
    assert!(lines <= MAX_JAIL_LINES, "jail/ has {lines} lines of code. Move out what needs no privilege");
}

/// The other fronts are in the command's crate, where the compiler sees to this.
#[test]
fn the_adk_front_uses_only_the_public_api() {
    forbid("a front names only what lib.rs exports", |import| {
        import.from == "adk" && import.path.split("::").next() == Some(&import.to)
    });
}

#[test]
fn a_policy_reads_nothing_from_the_host() {
    const MODULES: [&str; 5] = ["fs", "env", "process", "rustix", "tokio"];
    const CALLS: [&str; 10] = [
        "canonicalize",
        "exists",
        "is_dir",
        "is_file",
        "is_symlink",
        "locate",
        "metadata",
        "read_dir",
        "read_link",
        "symlink_metadata",
    ];
    for (file, source) in SOURCES.iter().filter(|(file, _)| file.starts_with("policy")) {
        for path in source.paths.iter().filter(|path| path.len() > 1) {
            let is_module = path[0] != "." && path[..2].iter().any(|name| MODULES.contains(&name.as_str()));
            let is_call = CALLS.contains(&path[path.len() - 1].as_str())
                || path.ends_with(&["path".into(), "absolute".into()]);
            assert!(!is_module && !is_call, "{file:?} uses {}. Move that to host/", path.join("::"));
        }
    }
}

#[test]
fn every_module_is_where_its_name_says() {
    for (file, source) in SOURCES.iter() {
        assert!(!source.has_path_attribute, "{file:?} has a #[path]");
    }
}
