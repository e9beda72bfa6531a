//! The supervisor's side of `sitecustomize.py`, which holds a Python interpreter just before it opens its script.
//!
//! The interpreter has its real command line, so Python's own code runs the script, prints its
//! traceback and chooses its exit code.

use std::ffi::OsString;
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use crate::Manifest;
use crate::task::ProgramSource;
use crate::wire::{ExecSpec, PROGRAMS, PassedAs};

const HOOK: &str = include_str!("sitecustomize.py");
const SEARCH_PATH: &str = "PYTHONPATH";
/// The largest script that an interpreter writes for itself, and so pays for from its own memory limit.
const MAX_SCRIPT: usize = 256 << 10;

/// The first byte on stdout of an interpreter that waits.
pub(crate) const READY: [u8; 1] = [6];

/// Behind the hook's folder, an empty search path would come to mean the working directory.
pub(crate) fn can_hook(exec: &ExecSpec) -> bool {
    !exec.env.iter().any(|(name, value)| name == SEARCH_PATH && value.is_empty())
}

/// The files to put in place, and `exec` changed to find them. The hook undoes both.
pub(crate) fn hooked(exec: &ExecSpec, modules: &[String]) -> (Manifest, ExecSpec) {
    let folder = Path::new(PROGRAMS).join("ahead");
    let files = Manifest::new()
        .file(folder.join("sitecustomize.py"), HOOK)
        .file(folder.join("modules"), modules.join(" "));
    let (mut hooked, mut first) =
        (ExecSpec { passed_as: PassedAs::Spare, ..exec.clone() }, folder.into_os_string());
    match hooked.env.iter_mut().find(|(name, _)| name == SEARCH_PATH) {
        Some((_, path)) => {
            first.extend([":".as_ref(), path.as_os_str()]);
            *path = first;
        }
        None => hooked.env.push((SEARCH_PATH.into(), first)),
    }
    (files, hooked)
}

/// What goes ahead of the program's input: a length, then NUL-ended fields, then the script if it is to be written.
pub(crate) fn request(args: &[OsString], script: Option<&[u8]>, has_input_file: bool) -> Vec<u8> {
    let [has_script, has_input_file] = [script.is_some(), has_input_file].map(u8::from);
    let mut body = format!("{}\0{has_script}\0{has_input_file}\0", args.len()).into_bytes();
    args.iter().for_each(|arg| body.extend(arg.as_bytes().iter().chain(&[0])));
    body.extend(script.unwrap_or_default());
    [&(body.len() as u64).to_le_bytes(), &body[..]].concat()
}

/// The text of `files`, if that is one script in `sources`, whose writing cannot fail.
pub(crate) fn lone_script<'a>(files: &'a Manifest, sources: &Path, disk: u64) -> Option<&'a [u8]> {
    let (path, text) = files.lone_file()?;
    (path.parent() == Some(sources) && text.len() <= MAX_SCRIPT && text.len() as u64 <= disk).then_some(text)
}

/// Whether a program is one file with an import line that names one of `modules`. Other programs get an
/// interpreter without them: they would pay for the memory, and could have a module of their own by the same
/// name.
pub(crate) fn imports_any(source: &ProgramSource, modules: &[String]) -> bool {
    let Some(text) = source.text().filter(|text| !modules.is_empty() && text.len() <= MAX_SCRIPT) else {
        return false;
    };
    let text = String::from_utf8_lossy(text);
    let statements = text.split(['\n', ';']).map(str::trim_start);
    let imports =
        statements.filter(|statement| statement.starts_with("import ") || statement.starts_with("from "));
    let mut words = imports.flat_map(|statement| statement.split(|c: char| !c.is_alphanumeric() && c != '_'));
    words.any(|word| modules.iter().any(|module| module.split('.').next() == Some(word)))
}
