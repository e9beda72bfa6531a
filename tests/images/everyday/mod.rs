//! What works on the host's root works in an image: languages, sessions, files, the pool, installs and MCP.

#[cfg(feature = "mcp")]
#[path = "../../cli/harness.rs"]
#[allow(dead_code)]
mod harness;
#[path = "../../packages/index.rs"]
#[allow(dead_code)]
mod index;
mod installs;
mod languages;
#[cfg(feature = "mcp")]
mod mcp;
mod pool;
mod sessions;
mod workloads;

use std::path::Path;

use stockade::{Builder, Command, ExecOutput, Policy, Sandbox, Stockade, Task};

use crate::images::{Image, Layer, Layout};
use crate::support;

/// A language whose toolchain is a script, so that busybox is enough for it.
const SHOUT: &str = r#"
[shout]
extensions = ["shout"]
search = ["$SHOUT_HOME/*/bin", "$PATH"]
workspace_env = { SHOUT_PATH = "{workspace}/lib" }

[[shout.toolchain]]
program = ["shoutc"]
needs = ["cat"]
at_least = { version = 2, file = "{bin}/../version", after = "major" }
newest = { runtime = "{bin}/../runtime-*" }
every = { plugins = "{runtime}/*.so" }
env = { SHOUT_ROOT = "{bin}", SHOUT_MODE = "default" }
compile = ["{program}", "{entry}", "{build}/main"]
run = ["/bin/sh", "{build}/main", "{program}", "{plugins}"]
"#;
const SHOUTC: &str = "#!/bin/sh\n{ echo \"compiler=$(id -un)\"; cat \"$1\"; } > \"$2\"\n";

/// The cache is kept between tests, so that Debian is unpacked once.
fn builder() -> Builder {
    support::builder().image_cache(Path::new(env!("CARGO_TARGET_TMPDIR")).join("images"))
}

async fn stockade() -> Stockade {
    builder().build().await.unwrap()
}

async fn with_shout(builder: Builder) -> Stockade {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, SHOUT).unwrap();
    builder.languages(file.path()).build().await.unwrap()
}

/// A toolchain for [`SHOUT`] in this folder.
fn shout_at(layer: Layer, folder: &str, major: u32) -> Layer {
    layer
        .executable(&format!("{folder}/bin/shoutc"), SHOUTC)
        .file(&format!("{folder}/version"), format!("major = {major}"))
        .file(&format!("{folder}/runtime-9/old.so"), "")
        .file(&format!("{folder}/runtime-10/a.so"), "")
        .file(&format!("{folder}/runtime-10/b.so"), "")
}

/// Debian with Python, whose `WORKDIR` has a module and a `main.py` of its own.
fn project() -> Option<Layout> {
    let files = Layer::new().file("srv/app/own.py", "NAME = 'own'\n").file("srv/app/main.py", "kept\n");
    let image = Image::from_debian("python")?.layer(files.file("opt/lib/more.py", "NAME = 'more'\n"));
    let env = ["PATH=/usr/local/bin:/usr/bin:/bin", "PYTHONPATH=/opt/lib"];
    Some(image.config("WorkingDir", "/srv/app").config("Env", env).build())
}

/// The default mode, and root inside.
fn both_modes(policy: Policy) -> [Policy; 2] {
    [policy.clone(), policy.user("root")]
}

fn of(layout: &Layout) -> Policy {
    Policy::default().image(layout.reference())
}

#[track_caller]
fn stdout(out: stockade::Result<ExecOutput>) -> String {
    let out = out.unwrap();
    assert!(out.success(), "{}{}\n{out:?}", out.stdout.text(), out.stderr.text());
    out.stdout.text().into()
}

async fn run(stockade: &Stockade, policy: &Policy, task: impl Into<Task>) -> String {
    stdout(stockade.run(policy, task).await)
}

async fn sh(sandbox: &Sandbox, script: &str) -> String {
    stdout(sandbox.exec(Command::shell(script)).await)
}

#[track_caller]
fn assert_has(text: &str, parts: &[&str]) {
    for part in parts {
        assert!(text.contains(part), "{part:?} is not in {text:?}");
    }
}
