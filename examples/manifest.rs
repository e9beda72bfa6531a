//! Seeds a workspace with a clone, a file and a folder: `manifest [REPOSITORY [REVISION]]`.

use stockade::{Command, Manifest, Policy, Stockade};

#[tokio::main(flavor = "current_thread")]
async fn main() -> stockade::Result<()> {
    let mut args = std::env::args().skip(1);
    let repository = args.next().unwrap_or_else(|| ".".into());
    let manifest = match args.next() {
        Some(revision) => Manifest::new().git_revision(repository, "project", revision),
        None => Manifest::new().git(repository, "project"),
    };
    let manifest = manifest.file("project/TASK.md", "Make the tests pass.\n").folder("results");

    let sandbox = Stockade::new().await?.sandbox(&Policy::default()).await?;
    sandbox.seed(&manifest).await?;
    let out = sandbox.exec(Command::shell("git log --oneline -3; git status --short").cwd("project")).await?;
    print!("{}", out.stdout.text());
    eprint!("{}", out.stderr.text());
    Ok(())
}
