//! The launcher prepares a network and keeps a template of the root. Neither carries anything between sandboxes.

use stockade::Limits;

use crate::{MIB, assert_prints, policy, python, sh, support};

/// The first is built whole, the second leaves a template, and the others are copies of that.
const ROUNDS: usize = 4;

/// Only what keeps its owner is in a template: a system folder, but not `/dev/shm`. Without root there are none.
pub fn templated_folder() -> tempfile::TempDir {
    let folder = if support::is_root() { tempfile::tempdir_in("/run") } else { tempfile::tempdir() }.unwrap();
    std::fs::set_permissions(&folder, std::os::unix::fs::PermissionsExt::from_mode(0o755)).unwrap();
    folder
}

#[tokio::test]
async fn a_sandbox_from_a_template_has_the_mounts_of_one_that_was_built_whole() {
    let (stockade, folder) = (support::stockade().await, support::public_folder());
    std::fs::create_dir(folder.path().join("inner")).unwrap();
    let policy =
        policy().write_at(&folder, "/tmp/a/b").read_at(folder.path().join("inner"), "/tmp/a/b/inner");
    let policy = policy.read_at("/usr/share", "/data").limits(Limits::new().disk(8 * MIB));
    // The place, the options, and any sign of a peer on the host.
    let look = "cut -d' ' -f5-7 /proc/self/mountinfo | sort; ls -A / /etc /dev /tmp ~; touch /x /etc/x left ~/left 2>&1; true";
    let first = stockade.run(&policy, sh(look)).await.unwrap();
    assert!(first.stdout.text().contains("/data ro,nosuid,nodev"), "{first:#?}");
    for _ in 1..ROUNDS {
        assert_prints(&stockade.run(&policy, sh(look)).await.unwrap(), &first.stdout.text());
    }
}

#[tokio::test]
async fn a_template_is_not_used_once_a_source_has_been_replaced() {
    let folder = templated_folder();
    let (stockade, file) = (support::stockade().await, folder.path().join("file"));
    for round in 0..2 * ROUNDS {
        if round % ROUNDS == 0 {
            std::fs::write(folder.path().join("new"), round.to_string()).unwrap();
            std::fs::rename(folder.path().join("new"), &file).unwrap();
        }
        let out = stockade.run(&policy().read_at(&file, "/file"), sh("cat /file")).await.unwrap();
        assert_prints(&out, &(round - round % ROUNDS).to_string());
    }
}

#[tokio::test]
async fn sandboxes_that_are_asked_for_at_once_or_in_turn_each_have_a_network_of_their_own() {
    let stockade = support::stockade().await;
    let make = || async { stockade.sandbox(&policy()).await.unwrap() };
    let mut sandboxes = Vec::from(<[_; 4]>::from(tokio::join!(make(), make(), make(), make())));
    for _ in 0..ROUNDS {
        sandboxes.push(make().await);
    }
    let code = "import os, socket; socket.create_server(('127.0.0.1', 8000)); print(os.readlink('/proc/self/ns/net'))";
    let mut networks = std::collections::HashSet::from([format!(
        "{}\n",
        std::fs::read_link("/proc/self/ns/net").unwrap().display()
    )]);
    for sandbox in &sandboxes {
        let out = sandbox.exec(python(code)).await.unwrap();
        assert!(out.success() && networks.insert(out.stdout.text().into()), "{out:#?}");
    }
    // Init has a pair to the launcher, and the command one for reports. Any more would be another init's.
    for sandbox in &sandboxes {
        assert_prints(&sandbox.exec(sh("tail -n +2 /proc/net/unix | wc -l")).await.unwrap(), "4\n");
    }
}
