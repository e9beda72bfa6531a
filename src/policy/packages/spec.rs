//! What a caller may ask a package manager for: a name and versions, and nothing that it would take for
//! an option, a path, an address or an alias.

use super::Manager;
use crate::{Error, Result};

const MAX_SPECS: usize = 64;
const MAX_LENGTH: usize = 200;
/// pip and npm take a word with one of these endings for a file.
const ARCHIVES: [&str; 12] =
    [".whl", ".zip", ".tar", ".gz", ".tgz", ".bz2", ".tbz", ".xz", ".txz", ".lz", ".tlz", ".lzma"];
const OPERATORS: [&str; 7] = ["==", "!=", "~=", "<=", ">=", "<", ">"];

/// The specs in order and without repeats, which is how a set is known.
pub(crate) fn checked(manager: Manager, specs: &[String]) -> Result<Vec<String>> {
    if specs.len() > MAX_SPECS || specs.iter().any(|spec| spec.len() > MAX_LENGTH) {
        return Err(Error::too_large(format!(
            "the limit is {MAX_SPECS} packages, of {MAX_LENGTH} bytes each. Their dependencies need not be listed"
        )));
    }
    let (is_valid, examples): (fn(&str) -> bool, _) = match manager {
        Manager::Pip => (is_pip, "name, name==1.2 or name[extra]>=1,<2"),
        Manager::Npm => (is_npm, "name, name@1.2.3 or @scope/name@^1"),
        Manager::Nuget => (is_nuget, "Name, Name@1.2.3 or Name@1.*"),
        Manager::Cargo => return Err(Error::request("cargo installs no package set")),
    };
    if let Some(spec) = specs.iter().find(|spec| !is_valid(spec)) {
        return Err(Error::request(format!("{spec:?} is not a package for {manager}"))
            .with_hint(format!("Write {examples}, with no space, option, path or URL")));
    }
    let mut specs = specs.to_vec();
    specs.sort();
    specs.dedup();
    Ok(specs)
}

fn is_pip(spec: &str) -> bool {
    let (head, versions) = spec.split_at(spec.find(['=', '!', '~', '<', '>']).unwrap_or(spec.len()));
    let (name, extras) = head.strip_suffix(']').and_then(|head| head.split_once('[')).unwrap_or((head, "x"));
    let is_clause = |clause: &str| {
        let version = OPERATORS.iter().find_map(|operator| clause.strip_prefix(operator));
        version.is_some_and(|version| is_word(version, ".*+!-_") && !is_archive(version))
    };
    is_name(name)
        && !is_archive(name)
        && extras.split(',').all(is_name)
        && (versions.is_empty() || versions.split(',').all(is_clause))
}

fn is_npm(spec: &str) -> bool {
    let (scope, rest) = spec.strip_prefix('@').and_then(|rest| rest.split_once('/')).unwrap_or(("x", spec));
    let (name, range) = rest.split_once('@').unwrap_or((rest, "*"));
    let version = range.trim_start_matches(['^', '~', '<', '>', '=']);
    is_name(scope) && is_name(name) && (version == "*" || is_word(version, ".*+-")) && !is_archive(spec)
}

fn is_nuget(spec: &str) -> bool {
    let (name, version) = spec.split_once('@').unwrap_or((spec, "*"));
    is_name(name) && (version == "*" || is_word(version, ".*+-"))
}

fn is_name(name: &str) -> bool {
    is_word(name, "._-")
}

/// A letter or a digit, then more of those and of `marks`.
fn is_word(word: &str, marks: &str) -> bool {
    word.starts_with(|c: char| c.is_ascii_alphanumeric())
        && word.chars().all(|c| c.is_ascii_alphanumeric() || marks.contains(c))
}

fn is_archive(word: &str) -> bool {
    ARCHIVES.iter().any(|ending| word.to_ascii_lowercase().ends_with(ending))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_spec_is_a_name_and_versions_and_nothing_else() {
        let nowhere = "-e --pre -r/x . .. ./x /x ~/x a/b x;y $(x) x'y x\"y x\ny x\0 é @x x@ http://h/x git+ssh://h/x \
                       x@file:y x@npm:y x@../y x@. x@a/b x@~/y x@http://h github:a/b x@$(y) x@1\"/>";
        let cases = [
            (
                Manager::Pip,
                "a A_b.c-d a==1.* a[b,c]>=1,<2 a~=1!2.0+x",
                "x.whl x.TAR.GZ x.zip[a] x==1.zip x== x[] x@1",
            ),
            (
                Manager::Npm,
                "a a.js a@1.2.3-b.1 @s/a @s/a@^1 a@latest a@* a@>=2",
                "x.tgz x@y.tar.gz @s/../x @s/a/b",
            ),
            (Manager::Nuget, "A A.B@1.2.3 A@1.* A@*", "A@[1,2) A==1"),
        ];
        for (manager, good, bad) in cases {
            let is_accepted = |spec: &str| checked(manager, &[spec.into()]).is_ok();
            good.split(' ').for_each(|spec| assert!(is_accepted(spec), "{manager}: {spec}"));
            for spec in bad.split(' ').chain(nowhere.split(' ')).chain(["", "x y", "x --pre"]) {
                assert!(!is_accepted(spec), "{manager}: {spec:?}");
            }
            assert!(is_accepted(&"a".repeat(MAX_LENGTH)) && !is_accepted(&"a".repeat(MAX_LENGTH + 1)));
            assert!(checked(manager, &vec!["a".into(); MAX_SPECS + 1]).is_err());
            assert_eq!(checked(manager, &["b", "a", "b"].map(Into::into)).unwrap(), ["a", "b"]);
        }
    }
}
