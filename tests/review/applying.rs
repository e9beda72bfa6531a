//! Choosing paths, calls at the same time, and a store that has been tampered with.

use std::fs;

use stockade::ErrorCode;

use crate::{Scene, id, listed, tree};

#[tokio::test]
async fn a_path_brings_the_folders_that_it_needs_and_the_rest_waits() {
    let Some(scene) = Scene::new("mkdir old; touch old/a old/b file").await else { return };
    let changes = scene.run("rm -r old file; mkdir -p new/deep file; touch new/deep/a new/b file/a").await;
    let apply = async |paths: &[&str]| scene.apply(&changes, paths).await.map(|applied| listed(&applied));
    let tree = || scene.host("find . -mindepth 1 | LC_ALL=C sort | xargs");
    assert_eq!(apply(&["./new/deep/a", "old/a"]).await.unwrap(), "+new/deep/a -old/a");
    assert_eq!(tree(), "./file ./new ./new/deep ./new/deep/a ./old ./old/b\n");
    assert_eq!(listed(&scene.store.get(id(&changes), &[]).await.unwrap()), "~file +file/a +new/b -old/b");

    for path in ["old/a", "missing", "../project/file", "/etc", "ne"] {
        assert_eq!(apply(&["new", path]).await.unwrap_err().code(), ErrorCode::NotFound, "{path}");
    }
    assert_eq!(apply(&["file/a"]).await.unwrap_err().cause(), r#""file" has to become a folder for that"#);
    assert_eq!(apply(&["old/b", "file", "new/"]).await.unwrap(), "~file +file/a +new/b -old/b");
    assert_eq!(tree(), "./file ./file/a ./new ./new/b ./new/deep ./new/deep/a\n");
    assert_eq!(scene.store.list().await.unwrap(), []);
}

#[tokio::test(flavor = "multi_thread")]
async fn of_calls_at_the_same_time_exactly_one_takes_effect() {
    let Some(scene) = Scene::new("echo old | tee a b").await else { return };
    let (one, two) = (scene.run("echo one | tee a b").await, scene.run("echo two | tee a b").await);
    let outcomes = tokio::join!(scene.apply(&one, &[]), scene.apply(&two, &[]), scene.apply(&one, &[]));
    let text = match outcomes {
        (Ok(_), Err(_), Err(_)) | (Err(_), Err(_), Ok(_)) => "one\n",
        (Err(_), Ok(_), Err(_)) => "two\n",
        outcomes => panic!("{outcomes:?}"),
    };
    assert_eq!([scene.read("a"), scene.read("b")], [text; 2]);

    let three = scene.run("touch c").await;
    let (applied, discarded) = tokio::join!(scene.apply(&three, &[]), scene.store.discard(id(&three)));
    assert_eq!([applied.is_ok(), discarded.is_err()], [scene.path("c").exists(); 2]);
}

#[tokio::test]
async fn a_record_that_was_altered_is_neither_shown_nor_applied() {
    let Some(scene) = Scene::new("mkdir locked; chmod 555 locked").await else { return };
    let before = tree::contents(&scene.path(""));
    for (shown, swapped) in [("harmless", "harmful!"), ("notes", ".bash")] {
        let changes =
            scene.run("chmod u+w locked; touch locked/a; chmod u-w locked; echo harmless > notes").await;
        let record = scene.path("../state/stockade-review/changes").join(id(&changes));
        let mut bytes = fs::read(&record).unwrap();
        let at = bytes.windows(shown.len()).position(|it| it == shown.as_bytes()).unwrap();
        bytes[at..at + shown.len()].copy_from_slice(swapped.as_bytes());
        fs::write(record, bytes).unwrap();
        let errors =
            [scene.store.diff(id(&changes), &[]).await.err(), scene.apply(&changes, &[]).await.err()];
        assert!(
            errors.iter().all(|it| it.as_ref().is_some_and(|it| it.cause().contains("damaged"))),
            "{errors:?}"
        );
        assert_eq!(tree::contents(&scene.path("")), before);
        scene.store.discard(id(&changes)).await.unwrap();
    }
    for bad in ["", "..", "../changes/store.lock", "store.lock", "0123456789abcdef", &"a".repeat(9999)] {
        assert_eq!(scene.store.discard(bad).await.unwrap_err().code(), ErrorCode::NotFound);
    }
}

#[tokio::test]
async fn the_diff_escapes_what_a_guest_chose_and_flags_what_the_host_would_run() {
    let Some(scene) = Scene::new("mkdir -p .git/hooks; seq 9 > text; ln -s /etc out").await else { return };
    let script = r#"sed -i s/5/five/ text; printf '\0' > binary; printf 'a\0\033[2J\r\342\200\256\377' > .git/hooks/pre-push
        touch HEAD "$(printf 'x\ncreated \033y')" .bashrc; ln -s text inside; ln -s out/passwd through; ln -s .. up"#;
    let changes = scene.run(script).await;
    assert_eq!(scene.store.diff(id(&changes), &[]).await.unwrap(), include_str!("escaped.diff"));
    let flagged =
        changes.files.iter().filter(|file| file.warning.is_some()).map(|file| file.path.to_str().unwrap());
    assert_eq!(Vec::from_iter(flagged), [".bashrc", ".git/hooks/pre-push", "HEAD", "through", "up"]);
}

#[tokio::test]
async fn no_change_hides_behind_a_folder_another_name_or_a_nul() {
    let set_up = "mkdir -p .git/hooks r.git/hooks sub; touch .git/config; echo make | tee build.sh large.sh";
    let Some(scene) = Scene::new(set_up).await else { return };
    let script = r"chmod 750 .; touch r.git/hooks/update; ln .git/config notes; rmdir sub; ln -s . sub
        truncate -s 5G sparse; yes '#' | head -c 4200000 >> large.sh
        printf 'first\n#\0\n' >> build.sh; printf 'second\343\205\244\n#\0\n' > new.sh";
    let changes = scene.run(script).await;
    let flagged =
        changes.files.iter().filter(|file| file.warning.is_some()).map(|file| file.path.to_str().unwrap());
    assert_eq!(Vec::from_iter(flagged), [".", "large.sh", "notes", "r.git/hooks/update", "sparse", "sub"]);
    let diff = scene.store.diff(id(&changes), &[]).await.unwrap();
    assert!(diff.contains("\n+first\n") && diff.contains("\n+second\\u{3164}\n"), "{diff}");
}
