//! Reviewed folders: what is held back, and applying it.

#[path = "../support/mod.rs"]
mod support;

mod applying;
mod command;
mod conflicts;
mod holding;
mod property;
mod tree;

use std::fs;
use std::path::{Path, PathBuf};

use stockade::{ChangeStore, Changes, Command, Layer, Policy, Sandbox, Stockade};
use support::caller::Caller;
use support::cgroup::Cgroup;
use tempfile::TempDir;

/// A project folder, and an engine with a store of its own.
struct Scene {
    stockade: Stockade,
    store: ChangeStore,
    top: TempDir,
}

impl Scene {
    /// The project starts with what `set_up` makes, as shell code on the host. `None` on a host that cannot review,
    /// after checking that it fails closed and says why.
    async fn new(set_up: &str) -> Option<Self> {
        let top = tempfile::tempdir().unwrap();
        let stockade =
            support::builder().change_store(top.path().join("state/stockade-review")).build().await.unwrap();
        let scene = Self { store: stockade.change_store(), stockade, top };
        fs::create_dir(scene.path("")).unwrap();
        scene.host(set_up);
        if support::can_review() {
            return Some(scene);
        }
        // Describing a locked folder unlocks it.
        tree::contents(&scene.path(""));
        let before = tree::exact(&scene.path(""));
        let error = scene.stockade.run(&scene.policy(), shell("touch ran")).await.unwrap_err();
        assert_eq!((error.layer(), tree::exact(&scene.path(""))), (Some(Layer::Root), before), "{error}");
        assert!(error.to_string().ends_with("Fix: use Linux 6.6 or later, or run as root"), "{error}");
        None
    }

    fn path(&self, name: impl AsRef<Path>) -> PathBuf {
        self.top.path().join("project").join(name).components().collect()
    }

    fn read(&self, name: &str) -> String {
        fs::read_to_string(self.path(name)).unwrap()
    }

    fn spec(&self) -> String {
        format!("{}:/workspace", self.path("").display())
    }

    fn policy(&self) -> Policy {
        Policy::default().review(self.spec())
    }

    /// Runs the test's own shell code in the project, and returns what it printed.
    #[track_caller]
    fn host(&self, script: &str) -> String {
        let mut command = std::process::Command::new("sh");
        let out = command
            .args(["-ec", &format!("umask 022; {script}")])
            .current_dir(self.path(""))
            .output()
            .unwrap();
        assert!(out.status.success(), "{out:?}");
        String::from_utf8_lossy(&out.stdout).into()
    }

    async fn run(&self, script: &str) -> Changes {
        changes_of(self.stockade.run(&self.policy(), shell(script)).await.unwrap())
    }

    async fn sandbox(&self) -> Sandbox {
        self.stockade.sandbox_for(&self.policy(), &shell("").into()).await.unwrap()
    }

    async fn apply(&self, changes: &Changes, paths: &[&str]) -> stockade::Result<Changes> {
        self.store.apply(id(changes), &Vec::from_iter(paths.iter().map(Path::new))).await
    }

    /// `stockade SUBCOMMAND`, with the same store.
    fn command(&self, subcommand: &str) -> std::process::Command {
        let mut command = Caller::new().command(subcommand);
        command.env("XDG_STATE_HOME", self.top.path().join("state")).current_dir(self.top.path());
        command
    }
}

impl Drop for Scene {
    /// Without root, a locked folder could not be removed.
    fn drop(&mut self) {
        _ = std::process::Command::new("chmod").args(["-R", "u+rwX"]).arg(self.top.path()).status();
    }
}

fn shell(script: &str) -> Command {
    Command::new("/bin/sh").args(["-ec", script])
}

#[track_caller]
fn changes_of(out: stockade::ExecOutput) -> Changes {
    assert!(out.success() && out.changes.is_some(), "{out:#?}");
    out.changes.unwrap()
}

fn id(changes: &Changes) -> &str {
    changes.id.as_deref().unwrap()
}

/// Such as `+new ~changed -gone`.
fn listed(changes: &Changes) -> String {
    let word = |file: &stockade::ChangedFile| match file.kind {
        stockade::ChangeKind::Created => format!("+{}", file.path.display()),
        stockade::ChangeKind::Deleted => format!("-{}", file.path.display()),
        _ => format!("~{}", file.path.display()),
    };
    Vec::from_iter(changes.files.iter().map(word)).join(" ")
}

/// The emulated guest has a boot of its own for each user.
#[test]
fn the_same_holds_for_an_ordinary_user() {
    let Some(cgroup) = (support::is_root() && !support::is_emulated()).then(Cgroup::new).flatten() else {
        return;
    };
    let caller = Caller::unprivileged(&cgroup);
    let skipped = ["the_same_holds", "command::", "needs_root_"].map(|name| ["--skip", name]);
    let out = caller.own_tests().args(skipped.as_flattened()).output().unwrap();
    let said = String::from_utf8_lossy(&[out.stdout, out.stderr].concat()).into_owned();
    assert!(out.status.success() && !said.contains(" 0 passed"), "{said}");
}
