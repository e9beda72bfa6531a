//! Source code to run: a snippet, or files with an entry.

use std::ffi::{OsStr, OsString};
use std::fs;
use std::path::{Path, PathBuf};

use super::TaskOptions;
use crate::error::{Hint, Setting};
use crate::fs::host_paths::WritableMounts;
use crate::{Error, Limits, Manifest, Result};

/// The largest source file whose text is looked at. A larger one is run as it is.
pub(crate) const MAX_INSPECTED: u64 = 16 << 20;

pub(crate) const BOM: &[u8] = b"\xEF\xBB\xBF";

/// Whether `text` starts with a byte-order mark of UTF-16. That of UTF-32 has two more bytes, both zero.
pub(crate) fn is_utf16(text: &[u8]) -> bool {
    matches!(text, [0xFE, 0xFF, ..] | [0xFF, 0xFE, ..]) && text.get(2..4) != Some(&[0, 0])
}

/// The text of a source file as UTF-8 if it was UTF-16, and otherwise as it is.
pub(crate) fn decoded(name: &Path, text: Vec<u8>) -> Result<Vec<u8>> {
    if !is_utf16(&text) {
        return Ok(text);
    }
    let unit = if text.starts_with(&[0xFF]) { u16::from_le_bytes } else { u16::from_be_bytes };
    let (pairs, rest) = text.as_chunks();
    let units = Vec::from_iter(pairs.iter().skip(1).copied().map(unit));
    String::from_utf16(&units).ok().filter(|_| rest.is_empty()).map(String::into_bytes).ok_or_else(|| {
        Error::request(format!("{name:?} starts as UTF-16, but is not valid UTF-16"))
            .with_hint("Save it as UTF-8")
    })
}

/// Only a first line that ends in CRLF marks a Windows file: a later one may be a script's data.
pub(crate) fn has_bom_or_crlf(text: &[u8]) -> bool {
    text.starts_with(BOM) || has_windows_lines(text)
}

fn has_windows_lines(text: &[u8]) -> bool {
    text.split_inclusive(|&byte| byte == b'\n').next().is_some_and(|line| line.ends_with(b"\r\n"))
}

pub(crate) fn without_bom_or_crlf(text: &[u8]) -> Vec<u8> {
    let text = text.strip_prefix(BOM).unwrap_or(text);
    if !has_windows_lines(text) {
        return text.to_vec();
    }
    let mut plain = Vec::with_capacity(text.len());
    for line in text.split(|&byte| byte == b'\n') {
        plain.extend(line.strip_suffix(b"\r").unwrap_or(line));
        plain.push(b'\n');
    }
    plain.pop();
    plain
}

/// Source code, with the arguments, input and limits of its run.
///
/// ```
/// use stockade::{Manifest, Program};
///
/// let snippet = Program::new("python", "print(6 * 7)");
/// let files = Manifest::new().file("app.py", "import lib").file("lib.py", "print('hi')");
/// let project = Program::from_files("python", "app.py", files);
/// ```
#[derive(Debug, Clone)]
pub struct Program {
    pub(crate) source: ProgramSource,
    pub(crate) options: TaskOptions,
}

#[derive(Debug, Clone)]
pub(crate) struct ProgramSource {
    pub(crate) language: Option<String>,
    pub(crate) body: Body,
    pub(crate) compile_args: Vec<OsString>,
    /// In place of the language's compiler.
    pub(crate) compile_command: Option<Vec<OsString>>,
}

#[derive(Debug, Clone)]
pub(crate) enum Body {
    Snippet(Vec<u8>),
    /// One host file, under the name that the caller gave it.
    File {
        host: PathBuf,
        name: PathBuf,
    },
    /// A host folder, and its files named `main.*`.
    Folder {
        host: PathBuf,
        mains: Vec<PathBuf>,
    },
    Files {
        manifest: Manifest,
        entry: PathBuf,
    },
}

impl Program {
    /// A snippet in the language with this name or alias. One such as `python@3.12` also chooses a version.
    pub fn new(language: impl Into<String>, code: impl Into<Vec<u8>>) -> Self {
        Self::of(Body::Snippet(code.into())).language(language)
    }

    /// Several files, which start at `entry`. All their names are relative.
    pub fn from_files(language: impl Into<String>, entry: impl Into<PathBuf>, manifest: Manifest) -> Self {
        Self::of(Body::Files { manifest, entry: entry.into() }).language(language)
    }

    /// A file on the host, or a whole folder whose entry is named `main.*`, in any case.
    ///
    /// The entry's extension, or else its `#!` line, gives the language. The files are copied when
    /// the program runs, and of a file's folder nothing else is.
    ///
    /// # Errors
    /// If the path is neither a file nor a folder with a `main.*` in it.
    pub fn load(path: impl AsRef<Path>) -> Result<Self> {
        let path = path.as_ref();
        let unreadable = |cause| Error::file("read", path, cause);
        let kind = fs::metadata(path).map_err(unreadable)?;
        // Links stay unresolved: only the sandbox knows whether a guest could have left one.
        let host = || std::path::absolute(path).map_err(unreadable);
        match path.file_name() {
            _ if kind.is_dir() => Ok(Self::of(Body::Folder { host: host()?, mains: mains_in(path)? })),
            Some(name) if kind.is_file() => Ok(Self::of(Body::File { host: host()?, name: name.into() })),
            _ => Err(Error::request(format!("cannot run {path:?}: it is not a regular file or a folder"))),
        }
    }

    /// Sets the language by its name or an alias, whatever the entry's extension.
    #[must_use]
    pub fn language(mut self, name: impl Into<String>) -> Self {
        self.source.language = Some(name.into());
        self
    }

    /// Narrows the policy's limits for the compile stage. A wider one is an error.
    #[must_use]
    pub fn compile_limits(mut self, limits: Limits) -> Self {
        self.options.compile_limits = self.options.compile_limits.overlaid(&limits);
        self
    }

    /// Adds options for the compiler, such as `-std=c++17`, after the language's own. There are at most 256. It is an
    /// error for a language that takes none.
    #[must_use]
    pub fn compile_args(mut self, args: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.source.compile_args.extend(args.into_iter().map(|arg| arg.as_ref().to_owned()));
        self
    }

    /// Makes this the compile stage, which then starts in the folder of the sources.
    #[doc(hidden)]
    #[must_use]
    pub fn compile_command(mut self, argv: impl IntoIterator<Item = impl AsRef<OsStr>>) -> Self {
        self.source.compile_command = Some(argv.into_iter().map(|arg| arg.as_ref().to_owned()).collect());
        self
    }

    super::option_methods!();

    fn of(body: Body) -> Self {
        let source = ProgramSource { language: None, body, compile_args: Vec::new(), compile_command: None };
        Self { source, options: TaskOptions::default() }
    }
}

impl ProgramSource {
    /// The host's files and folders that are copied for it.
    pub fn host_paths(&self) -> Vec<&Path> {
        match &self.body {
            Body::Snippet(_) => Vec::new(),
            Body::File { host, .. } | Body::Folder { host, .. } => vec![host],
            Body::Files { manifest, .. } => manifest.host_paths().collect(),
        }
    }

    /// The file that starts the program. Among several `main.*`, it is the one that is source code.
    pub(crate) fn entry(&self, is_source: impl Fn(&Path) -> bool) -> Result<&Path> {
        let (host, mains) = match &self.body {
            Body::Snippet(_) => return Ok(Path::new("main")),
            Body::File { name: entry, .. } | Body::Files { entry, .. } => return Ok(entry),
            Body::Folder { host, mains } => (host, mains),
        };
        let sources: Vec<_> = mains.iter().filter(|main| is_source(main)).collect();
        match (mains.as_slice(), sources.as_slice()) {
            ([only], _) | (_, &[only]) => Ok(only),
            _ => Err(Error::request(format!("cannot choose an entry in {host:?} among {mains:?}"))
                .with_remedies(
                    Hint::from("Keep one").or(Hint::using("choose its language", Setting::Language)),
                )),
        }
    }

    /// The text of a program that is one file, in memory.
    pub(crate) fn text(&self) -> Option<&[u8]> {
        match &self.body {
            Body::Snippet(code) => Some(code),
            Body::Files { manifest, .. } => manifest.lone_file().map(|(_, text)| text),
            Body::File { .. } | Body::Folder { .. } => None,
        }
    }

    /// The command on a file's `#!` line.
    pub(crate) fn interpreter(&self, file: &Path) -> Option<String> {
        let (text, _) = self.files(file).read(file, MAX_INSPECTED, &WritableMounts::default())?;
        let text = decoded(file, text).ok()?;
        let line = text
            .strip_prefix(BOM)
            .unwrap_or(&text)
            .strip_prefix(b"#!")?
            .split(|&byte| byte == b'\n')
            .next()?;
        let words = str::from_utf8(line).ok()?.split_whitespace().filter(|word| !word.contains('='));
        let mut commands = words.filter_map(|word| word.rsplit('/').next());
        commands.find(|word| *word != "env" && !word.starts_with('-')).map(str::to_owned)
    }

    /// The files by relative names, with a lone one named `entry`.
    pub(crate) fn files(&self, entry: &Path) -> Manifest {
        match &self.body {
            Body::Snippet(code) => Manifest::new().file(entry, code.clone()),
            Body::File { host, .. } => Manifest::new().copy(host, entry),
            Body::Folder { host, .. } => Manifest::new().copy(host, "."),
            Body::Files { manifest, .. } => manifest.clone(),
        }
    }
}

fn mains_in(folder: &Path) -> Result<Vec<PathBuf>> {
    let mut mains = Vec::new();
    let unreadable = |cause| Error::file("read", folder, cause);
    for entry in fs::read_dir(folder).map_err(unreadable)? {
        let name = PathBuf::from(entry.map_err(unreadable)?.file_name());
        if name.file_stem().is_some_and(|stem| stem.eq_ignore_ascii_case("main"))
            && folder.join(&name).is_file()
        {
            mains.push(name);
        }
    }
    if mains.is_empty() {
        return Err(Error::request(format!("{folder:?} has no entry file"))
            .with_hint("Name one main.*, such as main.py"));
    }
    mains.sort();
    Ok(mains)
}
