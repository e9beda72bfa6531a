use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};

use serde_json::Value;
use stockade::{ExecOutput, Manifest, Policy, Program, Result, Stockade};
use tempfile::TempDir;

pub type Files<'a> = &'a [(&'a str, &'a str)];

pub async fn try_run(program: Program) -> Result<ExecOutput> {
    try_run_under(&Policy::default(), program).await
}

pub async fn try_run_under(policy: &Policy, program: Program) -> Result<ExecOutput> {
    Stockade::new().await.unwrap().run(policy, program).await
}

/// The standard output of a program that must succeed.
pub async fn printed(program: Program) -> String {
    let out = try_run(program).await.unwrap();
    assert_eq!(out.exit_code, 0, "{}\n{out:?}", out.stderr.text());
    out.stdout.text().to_string()
}

pub fn manifest(files: Files) -> Manifest {
    files.iter().fold(Manifest::new(), |manifest, (name, text)| manifest.file(name, *text))
}

/// A folder of what `scripts/install-toolchains` installed.
pub fn installed(name: &str) -> PathBuf {
    let cache = std::env::var_os("STOCKADE_TOOLCHAINS");
    PathBuf::from(cache.expect("run the tests with scripts/test, which installs the toolchains")).join(name)
}

/// A temporary folder on the host.
pub struct Tree(TempDir);

impl Tree {
    pub fn new(files: Files) -> Self {
        let tree = Self(TempDir::new().unwrap());
        for (name, text) in files {
            tree.write(name, text);
        }
        tree
    }

    pub fn at(&self, name: &str) -> PathBuf {
        self.0.path().join(name).components().collect()
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.prepared(name), content).unwrap();
    }

    pub fn program(&self, name: &str, content: impl AsRef<[u8]>) {
        self.write(name, content);
        fs::set_permissions(self.at(name), Permissions::from_mode(0o755)).unwrap();
    }

    pub fn link(&self, name: &str, target: impl AsRef<Path>) {
        symlink(target, self.prepared(name)).unwrap();
    }

    /// The command, with this folder as its home and only the system's folders on its `PATH`.
    pub fn stockade(&self) -> Cli {
        let mut cli = Cli::new().env("HOME", self.at("")).path(&[]);
        cli.0.current_dir(self.at(""));
        for variable in CHOOSERS {
            cli.0.env_remove(variable);
        }
        cli
    }

    fn prepared(&self, name: &str) -> PathBuf {
        fs::create_dir_all(self.at(name).parent().unwrap()).unwrap();
        self.at(name)
    }
}

/// The variables through which the tester's own set-up would choose a toolchain.
const CHOOSERS: [&str; 12] = [
    "CARGO_HOME",
    "CONDA_PREFIX",
    "DOTNET_ROOT",
    "GOROOT",
    "JAVA_HOME",
    "KOTLIN_HOME",
    "NVM_DIR",
    "PYENV_VERSION",
    "RUSTUP_HOME",
    "RUSTUP_TOOLCHAIN",
    "VIRTUAL_ENV",
    "XDG_CONFIG_HOME",
];

/// The `stockade` command, for tests that need an environment of their own.
pub struct Cli(Command);

impl Cli {
    pub fn new() -> Self {
        Self(Command::new(env!("CARGO_BIN_EXE_stockade")))
    }

    pub fn env(mut self, name: &str, value: impl AsRef<OsStr>) -> Self {
        self.0.env(name, value);
        self
    }

    pub fn path(self, first: &[PathBuf]) -> Self {
        let folders = first.iter().cloned().chain(["/usr/bin".into(), "/bin".into()]);
        self.env("PATH", std::env::join_paths(folders).unwrap())
    }

    pub fn json(mut self, subcommand: &str, args: &[&str]) -> Value {
        let out = self.0.args([subcommand, "--json"]).args(args).stdin(Stdio::null()).output().unwrap();
        serde_json::from_slice(&out.stdout).unwrap_or_else(|_| panic!("{out:?}"))
    }

    /// The standard output of a run that must succeed.
    pub fn printed(self, subcommand: &str, args: &[&str]) -> String {
        let out = self.json(subcommand, args);
        assert_eq!(out["exit_code"], 0, "{out:#}");
        out["stdout"].as_str().unwrap().to_owned()
    }

    pub fn snippet(self, language: &str, code: &str) -> String {
        self.printed("run", &["--lang", language, "-c", code])
    }

    /// The message of a run that must be refused with this code.
    pub fn refused(self, code: &str, args: &[&str]) -> String {
        let out = self.json("run", args);
        assert_eq!(out["error"]["code"], code, "{out:#}");
        out["error"]["message"].as_str().unwrap().to_owned()
    }
}

#[track_caller]
pub fn assert_mentions(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "no {part:?} in:\n{text}");
    }
}
