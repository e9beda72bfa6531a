//! `--image` and `--user` in each subcommand that takes them, and doctor's line.

use crate::command::Cli;
use crate::images::{Image, Layer};

fn bash() -> Layer {
    Layer::new()
        .executable("usr/bin/bash", "#!/bin/sh\nexec sh \"$@\"\n")
        .symlink("bin/bash", "/usr/bin/bash")
}

#[test]
fn run_takes_an_image_and_a_user_and_copies_files_through_its_workdir() {
    let Some(image) = Image::from_busybox() else { return };
    let (cli, layout) = (Cli::new(), image.layer(bash()).config("WorkingDir", "/app").build());
    let (script, input) = (cli.write("main.sh", "id -un; pwd; cat in > made"), cli.write("in", "text"));
    let (image, out) = (format!("--image={}", layout.reference()), cli.home().join("out"));
    let args = [&image, "--user=nobody", "--file", &input, "--out", out.to_str().unwrap(), &script];
    assert_eq!(cli.stdout("run", &args), "nobody\n/app\n");
    assert_eq!(std::fs::read(out.join("made")).unwrap(), b"text");
}

#[test]
fn a_wrong_image_or_user_is_refused_with_its_cause() {
    let (cli, layout) = (Cli::new(), Image::from_scratch().build());
    cli.fails("exec", &["--image=localhost/App", "true"], "invalid_request", "lower-case");
    cli.fails(
        "exec",
        &["--image=oci:/nonexistent", "true"],
        "not_found",
        "name a folder that has index.json",
    );
    cli.fails("exec", &["--user=root", "true"], "invalid_request", "--image");
    cli.fails(
        "exec",
        &["--image", &layout.reference(), "--user=absent", "true"],
        "invalid_request",
        "absent",
    );
}

#[cfg(feature = "mcp")]
#[test]
fn mcp_tells_the_model_of_its_image_and_runs_commands_there() {
    use std::io::{BufRead, BufReader, Write};
    use std::process::Stdio;

    use serde_json::{Value, json};

    let Some(image) = Image::from_busybox() else { return };
    let (cli, layout) = (Cli::new(), image.layer(bash()).config("WorkingDir", "/app").build());
    let mut command =
        cli.command("mcp", &["--image", &layout.reference(), "--user=root", "--allow-host=a.test"]);
    let mut server = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
    let (mut stdin, mut lines) =
        (server.stdin.take().unwrap(), BufReader::new(server.stdout.take().unwrap()).lines());
    let mut ask = |method: &str, params: Value| {
        writeln!(stdin, "{}", json!({ "jsonrpc": "2.0", "id": 1, "method": method, "params": params }))
            .unwrap();
        serde_json::from_str::<Value>(&lines.next().unwrap().unwrap()).unwrap()["result"].take()
    };
    let client = json!({ "name": "test", "version": "1" });
    let hello = ask(
        "initialize",
        json!({ "protocolVersion": "2025-06-18", "capabilities": {}, "clientInfo": client }),
    );
    for part in ["beneath /app.", &layout.reference(), "the user root.", "need no sudo"] {
        assert!(hello["instructions"].as_str().unwrap().contains(part), "{hello}");
    }
    let result =
        ask("tools/call", json!({ "name": "exec", "arguments": { "command": "echo $(id -u) $PWD" } }));
    assert_eq!(result["content"][0]["text"].as_str().map(str::trim), Some("0 /app"), "{result}");
    drop(stdin);
    assert!(server.wait().unwrap().success());
}

#[test]
fn doctor_says_whether_images_work_and_leaves_none() {
    let cli = Cli::new();
    assert_eq!(cli.json("doctor", &[])["images"]["status"], "ok");
    assert_eq!(cli.listed(), [""; 0]);
    let file = cli.write("file", "");
    let report = cli.env("XDG_CACHE_HOME", &file).stdout("doctor", &[]);
    assert!(report.contains("\nimages      FAILED ") && report.contains(&file), "{report}");
}
