//! Finds the cases in a folder.

use std::fs;
use std::path::{Path, PathBuf};

use stockade::{Error, ErrorCode, Judge, Result};

use crate::console::bad_request;

const ANSWERS: [&str; 2] = ["ans", "out"];
/// Deep enough for a problem package's `data/secret/GROUP`, and it ends a loop of links.
const MAX_DEPTH: usize = 8;
const MAX_ENTRIES: usize = 20 * Judge::MAX_CASES;

pub struct CaseFiles {
    /// The input's path beneath the folder, without `.in`.
    pub name: String,
    pub input: PathBuf,
    pub answer: Option<PathBuf>,
}

/// Each `NAME.in` in the folder and its subfolders, in the order that a person would count them.
pub fn find(folder: &Path, needs_answers: bool) -> Result<Vec<CaseFiles>> {
    let mut files = Vec::new();
    list(folder, 0, &mut files)?;
    files.sort();
    let has = |path: &Path, extension: &str| {
        path.extension().is_some_and(|own| own.eq_ignore_ascii_case(extension))
    };
    let of_kind = |extension: &str| {
        let found = files.iter().filter(|path| has(path, extension));
        std::collections::BTreeMap::from_iter(found.map(|path| (path.with_extension(""), path)))
    };
    let (inputs, answers) = (of_kind("in"), ANSWERS.map(of_kind));
    if inputs.is_empty() {
        return Err(bad_request(format!("{folder:?} has no cases"))
            .with_hint("Name them NAME.in, with NAME.ans or NAME.out"));
    }
    // A case whose input is misnamed would otherwise go unjudged.
    if let Some((_, lone)) = answers[0].iter().find(|(stem, _)| !inputs.contains_key(*stem)) {
        return Err(
            bad_request(format!("{lone:?} has no input")).with_hint("Add its .in file, even an empty one")
        );
    }
    let mut cases = Vec::new();
    for (stem, input) in inputs {
        let answer = answers.iter().find_map(|kind| kind.get(&stem)).map(|path| path.to_path_buf());
        if needs_answers && answer.is_none() {
            return Err(bad_request(format!("{input:?} has no answer"))
                .with_hint("Add its .ans or .out file, or give --checker"));
        }
        let name = stem.strip_prefix(folder).unwrap_or(&stem).to_string_lossy().into();
        cases.push(CaseFiles { name, input: input.clone(), answer });
    }
    cases.sort_by_cached_key(|case| counting_order(&case.name));
    Ok(cases)
}

/// Hidden files are left out, such as those that macOS adds to an archive.
fn list(folder: &Path, depth: usize, files: &mut Vec<PathBuf>) -> Result<()> {
    let unreadable = |cause: std::io::Error| {
        let code = if cause.kind() == std::io::ErrorKind::NotFound {
            ErrorCode::NotFound
        } else {
            ErrorCode::InvalidRequest
        };
        Error::new(code, format!("cannot read the cases in {folder:?}: {cause}"))
    };
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let entry = entry.map_err(unreadable)?;
        if entry.file_name().as_encoded_bytes().starts_with(b".") {
            continue;
        }
        if depth > MAX_DEPTH || files.len() >= MAX_ENTRIES {
            let why = format!("{folder:?} is over {MAX_DEPTH} folders deep, or past {MAX_ENTRIES} files");
            return Err(Error::new(ErrorCode::TooLarge, why).with_hint("Name a folder that holds only cases"));
        }
        match entry.path() {
            path if path.is_dir() => list(&path, depth + 1, files)?,
            path => files.push(path),
        }
    }
    Ok(())
}

/// Puts `2` before `10`.
fn counting_order(name: &str) -> Vec<(usize, Vec<u8>)> {
    let runs = name.as_bytes().chunk_by(|a, b| a.is_ascii_digit() == b.is_ascii_digit());
    let key = |run: &[u8]| match run.first().is_some_and(u8::is_ascii_digit) {
        true => {
            let digits = Vec::from_iter(run.iter().copied().skip_while(|digit| *digit == b'0'));
            (digits.len(), digits)
        }
        false => (usize::MAX, run.into()),
    };
    runs.map(key).collect()
}
