//! A long-lived sandbox whose workspace is the image's `WORKDIR`.

use std::io::{Read, Write};
use std::path::PathBuf;
use std::time::Duration;

use stockade::{Manifest, Program, ShellCommand, Status};

use super::*;

async fn in_both_modes(check: impl AsyncFn(Sandbox)) {
    let Some(layout) = project() else { return };
    let stockade = stockade().await;
    let [default, root] = both_modes(of(&layout));
    let check = async |policy| check(stockade.sandbox(&policy).await.unwrap()).await;
    tokio::join!(check(default), check(root));
}

#[tokio::test]
async fn cells_run_commands_and_name_their_files_from_the_workspace() {
    in_both_modes(async |sandbox| {
        let python = sandbox.interpreter();
        let out = python
            .run("import own, more\n!mkdir out; echo {own.NAME} > out/a; touch /tmp/b\nmore.NAME")
            .await
            .unwrap();
        assert_eq!((out.value.unwrap().text.as_str(), out.files), ("'more'", vec!["out/a".to_owned()]));
        let out = python.run("%%bash\ncat out/a; pwd").await.unwrap();
        assert_eq!((&*out.stdout.text(), out.files), ("own\n/srv/app\n", vec![]));
    })
    .await;
}

#[tokio::test]
async fn the_lasting_shell_takes_a_bash_from_anywhere_on_the_path() {
    in_both_modes(async |sandbox| {
        let shell = sandbox.shell();
        assert_eq!(stdout(shell.run("pwd; mv /bin/bash /usr/local/bin").await), "/srv/app\n");
        shell.reset().await;
        stdout(shell.run("cd /tmp; A=$(echo 1)").await);
        let slow = ShellCommand::new("sleep 300").timeout(Duration::from_millis(50));
        assert_eq!(shell.run(slow).await.unwrap().status, Status::TimedOut);
        assert_eq!(stdout(shell.run("PATH=; echo $PWD $(echo $A)").await), "/tmp 1\n");
        assert_eq!(sh(&sandbox, "echo $BASH").await, "/usr/local/bin/bash\n");
    })
    .await;
}

#[tokio::test]
async fn a_background_server_is_reached_on_its_port_and_a_command_gets_a_terminal() {
    const SERVER: &str = "import socket
server = socket.create_server(('127.0.0.1', 8000))
print('ready')
while client := server.accept()[0]:
    client.sendall(client.recv(2).upper())
    client.close()";
    in_both_modes(async |sandbox| {
        let server = sandbox.start(Program::new("python", SERVER)).await.unwrap();
        server.follow(0).await;
        let (mut stream, mut answer) = (sandbox.connect(8000).await.unwrap(), String::new());
        stream.set_nonblocking(false).unwrap();
        stream.write_all(b"hi").unwrap();
        stream.read_to_string(&mut answer).unwrap();
        assert_eq!(answer, "HI");
        assert_eq!(server.stop().await.unwrap().status, Status::Cancelled);

        let size = Command::shell("stty size </dev/tty >$(tty)").terminal(11, 77);
        assert_eq!(stdout(sandbox.exec(size).await), "11 77\r\n");
    })
    .await;
}

#[tokio::test]
async fn patches_manifests_exports_and_archives_start_at_the_workspace() {
    if !support::has_program("git") {
        return;
    }
    let repository = support::public_folder();
    let commit = "git init -q && echo cloned > a && git add a && git -c user.name=a -c user.email=a@a.test commit -qm one";
    assert!(
        std::process::Command::new("sh")
            .args(["-c", commit])
            .current_dir(&repository)
            .status()
            .unwrap()
            .success()
    );
    in_both_modes(async |sandbox| {
        sandbox
            .seed(&Manifest::new().file("in/seeded", "seeded\n").git(repository.path(), "/opt/clone"))
            .await
            .unwrap();
        sandbox.apply_patch("--- a/main.py\n+++ b/main.py\n@@ -1 +1 @@\n-kept\n+patched\n").await.unwrap();
        assert_eq!(
            sh(&sandbox, "cat in/seeded /opt/clone/a /srv/app/main.py | tee made").await,
            "seeded\ncloned\npatched\n"
        );

        let folder = support::public_folder();
        let mut exported = sandbox.export(folder.path()).await.unwrap();
        exported.sort();
        assert_eq!(exported, ["made", "main.py"].map(PathBuf::from));

        let (mut reader, mut writer) = (sandbox.read_archive(".").await.unwrap(), Vec::new());
        while let Some(chunk) = reader.next_chunk().await.unwrap() {
            writer.extend(chunk);
        }
        let mut copy = sandbox.write_archive("copy").await.unwrap();
        copy.write(writer).await.unwrap();
        copy.finish().await.unwrap();
        assert_eq!(sh(&sandbox, "cd /srv/app/copy; cat own.py in/seeded").await, "NAME = 'own'\nseeded\n");

        sandbox.seed(&Manifest::new().git(repository.path(), "clone")).await.unwrap();
        assert_eq!(sh(&sandbox, "git -C /srv/app/clone log --format=%s").await, "one\n");
    })
    .await;
}
