//! What a sandbox holds back, and when it stores that.

use std::os::unix::fs::MetadataExt;
use std::time::Duration;

use stockade::{Case, Command, ErrorCode, Judge, Limit, Limits, Policy, Pool, Status};

use crate::{Scene, changes_of, id, listed, shell, support, tree};

#[tokio::test]
async fn what_is_copied_up_and_not_changed_is_no_change() {
    let Some(scene) = Scene::new("mkdir d; echo a > d/a; echo b > b; ln -s b l").await else { return };
    let script =
        "touch d/a; chmod 600 b; chmod 644 b; cp b c; mv c b; ln -sf b l; mv d e; mv e d; mkdir x; rmdir x";
    let changes = scene.run(script).await;
    assert_eq!((changes.id, changes.files, changes.folders), (None, vec![], vec![scene.path("")]));
    assert_eq!(scene.store.list().await.unwrap(), []);
}

#[tokio::test]
async fn holes_times_and_hard_links_are_kept_and_sockets_are_not() {
    let Some(scene) = Scene::new("echo old > old").await else { return };
    let script = "truncate -s 1T sparse; echo end >> sparse; touch -d @1000000000 sparse; ln old twin; \
                  perl -MSocket -e 'socket(S, AF_UNIX, SOCK_STREAM, 0); bind(S, pack_sockaddr_un(\"s\")) or die'";
    let changes = scene.run(script).await;
    assert_eq!(listed(&scene.apply(&changes, &[]).await.unwrap()), "+sparse +twin");
    let [sparse, old, twin] = ["sparse", "old", "twin"].map(|name| scene.path(name).metadata().unwrap());
    assert_eq!((sparse.len(), sparse.mtime(), old.ino()), ((1 << 40) + 4, 1_000_000_000, twin.ino()));
    assert!(sparse.blocks() < 1000);
    assert_eq!(scene.host("tail -c 4 sparse"), "end\n");
}

#[tokio::test]
async fn a_socket_of_the_hosts_that_is_only_copied_up_stays() {
    let Some(scene) = Scene::new("").await else { return };
    let _listener = std::os::unix::net::UnixListener::bind(scene.path("socket")).unwrap();
    assert_eq!(listed(&scene.run("touch socket").await), "");
    assert_eq!(listed(&scene.run("rm socket").await), "-socket");
}

#[tokio::test]
async fn a_write_to_one_name_leaves_the_hosts_other_names_of_that_file_alone() {
    let Some(scene) = Scene::new("echo old > a; ln a ../outside").await else { return };
    scene.apply(&scene.run("echo new >> a").await, &[]).await.unwrap();
    assert_eq!([scene.read("a"), scene.read("../outside")], ["old\nnew\n", "old\n"]);
}

#[tokio::test]
async fn no_set_id_bit_is_applied_and_a_shared_folder_keeps_its_own() {
    let set_up = "echo a > tool; echo b > moved; chmod 6755 tool moved; mkdir shared; chmod 2775 shared";
    let Some(scene) = Scene::new(set_up).await else { return };
    let script =
        "touch tool; mv moved renamed; ln tool twin; mkdir d shared/d; chmod g+s d; chmod o-rx shared";
    let changes = scene.run(script).await;
    assert_eq!(
        listed(&scene.apply(&changes, &[]).await.unwrap()),
        "+d -moved +renamed ~shared +shared/d +twin"
    );
    assert_eq!(
        scene.host("stat -c %a tool renamed twin d shared shared/d"),
        "6755\n755\n755\n755\n2770\n2755\n"
    );
}

#[tokio::test]
async fn needs_root_a_device_is_not_made_and_files_get_the_folders_owner() {
    if !support::is_root() {
        return support::skip("it needs root");
    }
    let Some(scene) = Scene::new("mkdir d; mknod d/null c 1 3; chown -R 1234:1234 .").await else { return };
    let changes = scene.run("! mv d/null moved; rm d/null; touch d/f").await;
    assert_eq!(listed(&scene.apply(&changes, &[]).await.unwrap()), "+d/f -d/null");
    assert_eq!(scene.host("find . -mindepth 1 -printf '%p %U:%G\\n'"), "./d 1234:1234\n./d/f 1234:1234\n");
}

#[tokio::test]
async fn a_folder_that_was_moved_stays_whole_after_an_apply_while_the_sandbox_lives() {
    let Some(scene) = Scene::new("mkdir old; echo kept > old/f").await else { return };
    let sandbox = scene.sandbox().await;
    scene.apply(&changes_of(sandbox.exec(shell("mv old new")).await.unwrap()), &[]).await.unwrap();
    assert_eq!(listed(&changes_of(sandbox.exec(shell("cp new/f copy")).await.unwrap())), "+copy");
}

#[tokio::test]
async fn a_timeout_and_a_full_disk_keep_the_changes() {
    let Some(scene) = Scene::new("").await else { return };
    let policy = scene.policy().limits(Limits::new().disk(1 << 20));
    let sandbox = scene.stockade.sandbox_for(&policy, &shell("").into()).await.unwrap();
    let out = sandbox.exec(shell("head -c 4M /dev/zero > big")).await.unwrap();
    assert_eq!((listed(&out.changes.unwrap()), out.limits_hit), ("+big".into(), vec![Limit::Disk]));
    sandbox.remove("big").await.unwrap();
    sandbox.write_file("early", "").await.unwrap();
    let out = sandbox
        .exec(shell("sleep 300").limits(Limits::new().timeout(Duration::from_millis(50))))
        .await
        .unwrap();
    assert_eq!((out.status, listed(&out.changes.unwrap())), (Status::TimedOut, "+early".into()));
}

#[tokio::test]
async fn a_sandbox_has_one_set_whose_id_changes_with_it() {
    let Some(scene) = Scene::new("echo a > a").await else { return };
    let sandbox = scene.sandbox().await;
    let first = changes_of(sandbox.exec(shell("echo shown > a")).await.unwrap());
    assert_eq!(sandbox.changes().await.unwrap(), first);
    let second = changes_of(sandbox.exec(shell("echo later > a")).await.unwrap());
    assert_eq!(scene.apply(&first, &[]).await.unwrap_err().code(), ErrorCode::NotFound);
    assert_eq!((scene.store.list().await.unwrap(), scene.read("a")), (vec![second.clone()], "a\n".into()));

    // What the person has applied is not taken for a change of the host's.
    scene.apply(&second, &[]).await.unwrap();
    assert_eq!(sandbox.changes().await.unwrap().files, []);
    sandbox.write_file("a", "last").await.unwrap();
    scene.stockade.clone().shutdown().await;
    let last = sandbox.changes().await.unwrap();
    scene.apply(&last, &[]).await.unwrap();
    assert_eq!(scene.read("a"), "last");
}

#[tokio::test]
async fn several_folders_make_one_set() {
    let Some(scene) = Scene::new("mkdir ../other").await else { return };
    let other = scene.top.path().join("other");
    let policy: Policy = format!("[filesystem]\nreview = [{:?}, {other:?}]", scene.spec()).parse().unwrap();
    assert_eq!(policy.to_string().parse::<Policy>().unwrap().to_string(), policy.to_string());
    let script = format!("echo 1 > a; echo 2 > {other:?}/a");
    let changes = changes_of(scene.stockade.run(&policy, shell(&script)).await.unwrap());
    assert_eq!(
        serde_json::json!(changes)["files"][0],
        serde_json::json!({"path": "a", "kind": "created", "folder": other})
    );
    scene.apply(&changes, &[other.join("a").to_str().unwrap()]).await.unwrap();
    assert_eq!((scene.read("../other/a"), scene.host("ls")), ("2\n".into(), String::new()));
    scene.apply(&changes, &["a"]).await.unwrap();
    assert_eq!(scene.read("a"), "1\n");
}

#[tokio::test]
async fn git_a_compiler_npm_and_editors_work_in_the_folder() {
    let git = "git -c user.name=a -c user.email=a@example.com";
    let set_up = format!(
        "git init -q; mkdir src dep; echo 'int main() {{ return 1; }}' > src/main.c; echo {{}} > package.json
         echo '{{\"name\": \"dep\", \"version\": \"1.0.0\"}}' > dep/package.json; git add .; {git} commit -qm first"
    );
    let Some(scene) = Scene::new(&set_up).await else { return };
    // Node takes minutes to start under emulation.
    let has_npm = !support::is_emulated() && support::has_program("npm");
    let npm = if has_npm {
        "npm install --offline --no-audit --install-links ./dep; test -f node_modules/dep/package.json"
    } else {
        ""
    };
    let script = format!(
        "sed -i s/1/0/ src/main.c; mv src lib; cc lib/main.c -o lib/main; lib/main
         {npm}
         git checkout -qb work; git add .; {git} commit -qm second; git gc -q; git checkout -q -; git merge -q work"
    );
    let policy = Policy::named("agent").unwrap().review(scene.spec());
    let changes = changes_of(scene.stockade.run(&policy, shell(&script)).await.unwrap());
    scene.apply(&changes, &[]).await.unwrap();
    assert_eq!(
        scene.host("git fsck; git status --short; git log --format=%s; cat lib/main.c"),
        "second\nfirst\nint main() { return 0; }\n"
    );
}

#[tokio::test]
async fn a_read_only_mount_inside_stays_so_and_cannot_be_moved_away() {
    let Some(scene) = Scene::new("mkdir -p a/keep; echo old > a/keep/f").await else { return };
    let policy = scene.policy().read_at(scene.path("a/keep"), "/workspace/a/keep");
    let run = async |script| changes_of(scene.stockade.run(&policy, shell(script)).await.unwrap());
    assert_eq!(listed(&run("! touch a/keep/f; touch a/new").await), "+a/new");
    assert_eq!(listed(&run("! perl -e 'rename q(a), q(b) or die'").await), "");
}

#[tokio::test]
async fn what_cannot_be_reviewed_is_refused_before_anything_runs() {
    let Some(scene) = Scene::new("mkdir inner ../state; touch file").await else { return };
    let (before, with) = (tree::exact(&scene.path("")), |name| scene.policy().review(scene.path(name)));
    for (policy, cause) in [
        (with("file"), "it is not a folder"),
        (with("missing"), "does not exist"),
        (with("inner"), "which is reviewed too"),
        (scene.policy().review("/usr"), "a whole system folder"),
        (scene.policy().lifetime(Duration::from_secs(9)), "would lose the changes"),
        (scene.policy().read_at(scene.path(""), "/run"), "a review needs /run/review"),
        (scene.policy().write(scene.path("../state")), "could alter the stored changes"),
        (Policy::default().review(scene.top.path()), "could alter the stored changes"),
        (scene.policy().write(scene.top.path()), "could write it at once"),
    ] {
        let error = scene.stockade.run(&policy, shell("touch ran")).await.unwrap_err();
        assert!(error.code() == ErrorCode::InvalidPolicy && error.cause().contains(cause), "{error}");
    }
    for folder in ["", "inner/new", ".."] {
        let error = scene.sandbox().await.export(scene.path(folder)).await.unwrap_err();
        assert!(error.cause().ends_with("without a review"), "{error}");
    }
    let judge = Judge::new(Command::new("true")).cases([Case::new("").expect("")]);
    assert_eq!(scene.stockade.judge(&scene.policy(), judge).await.unwrap_err().field(), Some("policy"));
    assert!(scene.sandbox().await.fork().await.unwrap_err().cause().contains("reviewed folder"));
    let error = scene.stockade.restrict_to(&[scene.policy()]).await.unwrap_err();
    assert_eq!((error.field(), tree::exact(&scene.path(""))), (Some("filesystem.review"), before));
}

#[tokio::test]
async fn the_pool_serves_no_review() {
    let Some(scene) = Scene::new("").await else { return };
    let builder = support::builder().change_store(scene.top.path().join("state/stockade-review"));
    let stockade = builder.pool(Pool::new()).build().await.unwrap();
    stockade.prepare(&scene.policy(), shell("")).await.unwrap();
    let changes = changes_of(stockade.run(&scene.policy(), shell("touch a")).await.unwrap());
    assert_eq!(
        (listed(&scene.store.get(id(&changes), &[]).await.unwrap()), stockade.pool_stats().hits),
        ("+a".into(), 0)
    );
}
