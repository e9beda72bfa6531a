//! Judge0's numbers for languages and statuses, as its version 1.13.1 has them.

use serde_json::{Value, json};
use stockade::Language;

use crate::service::Service;

/// The SDK chooses its table of language ids by this.
pub(super) const VERSION: &str = "1.13.1";
/// A zip archive with a `run` script, and perhaps a `compile` script.
pub(super) const MULTI_FILE: u32 = 89;

/// Each id, its name, the language here, and the name of its source file. Several compilers' ids share one language.
const LANGUAGES: [(u32, &str, &str, &str); 27] = [
    (46, "Bash", "bash", "script.sh"),
    (48, "C", "c", "main.c"),
    (49, "C", "c", "main.c"),
    (50, "C", "c", "main.c"),
    (51, "C#", "csharp", "Main.cs"),
    (52, "C++", "cpp", "main.cpp"),
    (53, "C++", "cpp", "main.cpp"),
    (54, "C++", "cpp", "main.cpp"),
    (59, "Fortran", "fortran", "main.f90"),
    (60, "Go", "go", "main.go"),
    (61, "Haskell", "haskell", "main.hs"),
    (62, "Java", "java", "Main.java"),
    (63, "JavaScript", "javascript", "script.js"),
    (64, "Lua", "lua", "script.lua"),
    (67, "Pascal", "pascal", "main.pas"),
    (68, "PHP", "php", "script.php"),
    (71, "Python", "python", "script.py"),
    (72, "Ruby", "ruby", "script.rb"),
    (73, "Rust", "rust", "main.rs"),
    (74, "TypeScript", "typescript", "script.ts"),
    (75, "C", "c", "main.c"),
    (76, "C++", "cpp", "main.cpp"),
    (78, "Kotlin", "kotlin", "Main.kt"),
    (80, "R", "r", "script.r"),
    (82, "SQL", "sql", "script.sql"),
    (85, "Perl", "perl", "script.pl"),
    (MULTI_FILE, "Multi-file program", "bash", ".stockade-run.sh"),
];

const STATUSES: [&str; 14] = [
    "In Queue",
    "Processing",
    "Accepted",
    "Wrong Answer",
    "Time Limit Exceeded",
    "Compilation Error",
    "Runtime Error (SIGSEGV)",
    "Runtime Error (SIGXFSZ)",
    "Runtime Error (SIGFPE)",
    "Runtime Error (SIGABRT)",
    "Runtime Error (NZEC)",
    "Runtime Error (Other)",
    "Internal Error",
    "Exec Format Error",
];

/// In the order of [`STATUSES`].
#[derive(Clone, Copy, PartialEq)]
pub(super) enum Status {
    InQueue = 1,
    Processing,
    Accepted,
    WrongAnswer,
    TimeLimit,
    CompilationError,
    Sigsegv,
    Sigxfsz,
    Sigfpe,
    Sigabrt,
    NonZeroExit,
    OtherSignal,
    InternalError,
    ExecFormatError,
}

pub(super) struct Judge0Language<'a> {
    pub id: u32,
    /// With the version that this host has.
    pub name: String,
    pub language: &'a Language,
    pub source_file: &'static str,
}

/// Those that the host has. An image may have any.
pub(super) fn languages(service: &Service, has_image: bool) -> impl Iterator<Item = Judge0Language<'_>> {
    LANGUAGES.into_iter().filter_map(move |(id, name, own, source_file)| {
        let name = match service.versions.get(own) {
            None if !has_image => return None,
            Some(version) if !has_image && id != MULTI_FILE => format!("{name} ({version})"),
            _ => name.into(),
        };
        Some(Judge0Language { id, name, language: service.stockade.language(own).ok()?, source_file })
    })
}

/// Whether or not the host still has it.
pub(super) fn language(service: &Service, id: u32) -> Option<Judge0Language<'_>> {
    [false, true]
        .into_iter()
        .find_map(|has_image| languages(service, has_image).find(|language| language.id == id))
}

pub(super) fn statuses() -> Vec<Value> {
    (1..).zip(STATUSES).map(|(id, description)| json!({"id": id, "description": description})).collect()
}

impl Status {
    pub fn to_json(self) -> Value {
        json!({"id": self as usize, "description": STATUSES[self as usize - 1]})
    }
}
