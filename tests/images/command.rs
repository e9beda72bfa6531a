//! Runs the `stockade` command with a home folder, and so an image cache, of its own.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::process::Command;

use serde_json::Value;
use tempfile::TempDir;

use crate::support::caller::Caller;

pub struct Cli {
    home: TempDir,
    variables: Vec<(&'static str, OsString)>,
}

impl Cli {
    pub fn new() -> Self {
        Self { home: tempfile::tempdir().unwrap(), variables: Vec::new() }
    }

    pub fn env(mut self, name: &'static str, value: impl Into<OsString>) -> Self {
        self.variables.push((name, value.into()));
        self
    }

    pub fn home(&self) -> &Path {
        self.home.path()
    }

    /// Writes a file in the home folder, and returns its path.
    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) -> String {
        let path = self.home().join(name);
        std::fs::create_dir_all(path.parent().unwrap()).unwrap();
        std::fs::write(&path, content).unwrap();
        path.to_str().unwrap().into()
    }

    /// It has none of the host's proxies and logins.
    pub fn command(&self, subcommand: &str, args: &[&str]) -> Command {
        let mut command = Caller::new().command(subcommand);
        command.env_clear().env("PATH", "/usr/sbin:/usr/bin:/sbin:/bin").env("HOME", self.home());
        command.envs(self.variables.clone()).args(args);
        command
    }

    /// What a subcommand that succeeds prints.
    #[track_caller]
    pub fn stdout(&self, subcommand: &str, args: &[&str]) -> String {
        let out = self.command(subcommand, args).output().unwrap();
        assert!(out.status.success(), "{args:?}: {out:?}");
        String::from_utf8(out.stdout).unwrap()
    }

    #[track_caller]
    pub fn json(&self, subcommand: &str, args: &[&str]) -> Value {
        serde_json::from_str(&self.stdout(subcommand, &[&["--json"], args].concat())).unwrap()
    }

    /// Pulls an image, and returns its digest.
    #[track_caller]
    pub fn pull(&self, args: &[&str]) -> String {
        self.json("image pull", args)["digest"].as_str().unwrap().into()
    }

    /// Returns the message, which has `cause`.
    #[track_caller]
    pub fn fails(&self, subcommand: &str, args: &[&str], code: &str, cause: &str) -> String {
        let out = self.command(subcommand, &["--json"]).args(args).output().unwrap();
        assert_eq!((out.status.code(), &out.stderr[..]), (Some(125), &[][..]), "{out:?}");
        let error = &serde_json::from_slice::<Value>(&out.stdout).unwrap()["error"];
        let message = error["message"].as_str().unwrap();
        assert!(error["code"] == code && message.contains(cause), "{error} is not {code} with {cause:?}");
        message.into()
    }

    pub fn listed(&self) -> Vec<String> {
        let images = self.json("image list", &[]);
        images.as_array().unwrap().iter().map(|image| image["name"].as_str().unwrap().into()).collect()
    }

    /// The folders in the cache: its layers, and whatever is half made or half removed.
    pub fn stored(&self) -> Vec<PathBuf> {
        let children =
            |folder: PathBuf| folder.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path());
        children(self.home().join(".cache/stockade"))
            .flat_map(children)
            .filter(|path| path.is_dir())
            .collect()
    }
}
