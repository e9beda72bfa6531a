//! What an install script, and the program after it, cannot get at.

use std::fs::{self, Permissions};
use std::os::unix::fs::{PermissionsExt, chown, symlink};
use std::process::Command;

use serde_json::{Value, json};
use stockade::{Pool, Program, Stage, Status};

use crate::command::{Launch, Scene, assert_has};
use crate::index::{ENCODED, Index, PASSWORD};
use crate::support;

#[test]
fn an_install_script_gets_nothing_of_the_callers_and_no_credentials() {
    if !support::has_program("npm") {
        return;
    }
    let (scene, canaries, listener) = (Scene::new(), support::public_folder(), Index::empty(false));
    fs::write(canaries.path().join("canary"), "of the host").unwrap();
    let index = Index::aimed_at(true, canaries.path(), listener.port);
    // The run stage has all that the script tries.
    let policy = format!(
        "env.CANARY = 'x'\nfilesystem.write = [{:?}]\nnetwork.allow = ['127.0.0.1:{}']\npackages.pip = '{}'",
        canaries.path(),
        listener.port,
        index.with_password("/simple")
    );
    let npmrc = format!("registry={}\n//127.0.0.1:{}/:_authToken={PASSWORD}", index.url("/npm/"), index.port);
    scene.write("own.toml", policy).write(".npmrc", npmrc);
    scene.write("a.py", "print(open('/packages/python/report.json').read())");
    scene.write("a.js", "console.log(JSON.stringify(require('nosy/report.json')))");
    for (file, manager) in [("a.py", "pip"), ("a.js", "npm")] {
        let ended = scene.at_home(&format!("run --policy own.toml --package nosy {file}")).finish();
        let report: Value = serde_json::from_str(ended.ok()).unwrap();
        assert_eq!((&report["worked"], &report["relays"]), (&json!(["scratch"]), &json!(["shut"])), "{file}");
        // A relay that followed the redirect would take the credentials along.
        assert_eq!(report["statuses"], json!([200, 200, 404, 302]), "{file}");
        let loot = report["loot"].to_string();
        assert_has(&loot, &[manager, "http://127.0.1.1:", "GET /quote", "GET /echo"]);
        assert!(!loot.contains(PASSWORD) && !loot.contains(ENCODED), "{file} got the credentials");
    }
    assert_eq!((listener.asked(), fs::read_dir(canaries.path()).unwrap().count()), (vec![], 1));
    let mut search = Command::new("grep");
    search.args(["-R", "-l", "-e", PASSWORD, "-e", ENCODED]).arg(scene.path(".cache"));
    assert_eq!(search.output().unwrap().status.code(), Some(1));
    for set in scene.sets() {
        assert!(scene.path(format!(".cache/stockade/packages-1/{set}/link")).symlink_metadata().is_err());
    }
}

#[test]
fn credentials_are_in_no_failure_and_no_printed_policy() {
    let (scene, index) = (Scene::new(), Index::empty(true));
    scene.write("own.toml", format!("packages.npm = '{}'", index.with_password("/npm/")));
    for (words, part) in [
        ("run --policy own.toml --package absent -l js -c 1", "404"),
        ("policy show --policy own.toml", "/npm/"),
    ] {
        let ended = scene.at_home(words).finish();
        let said = format!("{}{}", ended.stdout(), ended.stderr);
        assert!(said.contains(part) && !said.contains(PASSWORD) && !said.contains(ENCODED), "{said}");
    }
}

#[tokio::test]
async fn the_run_stage_has_no_index_no_credentials_and_cannot_change_the_set() {
    let (scene, index) = (Scene::new(), Index::new(true));
    let policy = format!("packages.pip = '{}'", index.with_password("/simple")).parse().unwrap();
    let stockade = scene.stockade().await;
    let policy = stockade.install(&policy, "python", ["words"]).await.unwrap();
    index.asked();
    let code = "
import os, sys, urllib.request, words
os.environ['no_proxy'] = ''
for attempt in (lambda: urllib.request.urlopen(sys.argv[1]), lambda: os.remove(words.__file__), lambda: os.mkdir('/packages/x')):
    try: attempt()
    except OSError as error: print(os.strerror(getattr(error, 'reason', error).errno))
print(os.environ, file=sys.stderr)";
    let out =
        stockade.run(&policy, Program::new("python", code).arg(index.url("/simple/words/"))).await.unwrap();
    assert_eq!(out.stdout.text(), "Connection refused\nRead-only file system\nRead-only file system\n");
    assert!(out.stderr.text().contains("/packages/python") && !out.stderr.text().contains(PASSWORD));
    assert_eq!(index.asked(), [""; 0]);
}

#[tokio::test]
async fn an_install_script_is_held_to_the_install_limits() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let policy = index.policy("[limits.install]\ntimeout = '2s'");
    let out =
        scene.stockade().await.run(&policy, Program::new("python", "").packages(["sleeper"])).await.unwrap();
    assert_eq!((out.stage, out.status, scene.sets().len()), (Stage::Install, Status::TimedOut, 0));
}

#[tokio::test]
async fn an_install_is_refused_the_calls_that_its_policy_denies() {
    let (scene, index) = (Scene::new(), Index::empty(false));
    let (policy, program) = (index.policy("[syscalls]\ndeny = ['uname']"), Program::new("python", ""));
    let out = scene.stockade().await.run(&policy, program.packages(["absent"])).await.unwrap();
    assert!(
        out.stage == Stage::Install && out.denials.iter().any(|denial| denial.name == "uname"),
        "{out:#?}"
    );
}

#[test]
fn a_download_host_is_reached_only_when_the_policy_lists_it() {
    let (scene, files, index) = (Scene::new(), Index::new(false), Index::empty(false));
    fs::rename(files.path("simple"), index.path("simple")).unwrap();
    let run = || scene.at_home("run --policy own.toml --package words -l python -c 1").finish();
    let (address, name) = (format!("127.0.0.1:{}", files.port), format!("localhost:{}", files.port));
    scene.write("own.toml", format!("{}download_hosts = ['{address}']", index.table()));
    run().ok();
    files.asked();

    // Nor does the cache give this policy what came from there.
    scene.write("own.toml", index.table());
    let said = run().stderr;
    assert_has(&said, &[&format!("{address}: it is not the index"), "download_hosts"]);
    assert!(!said.contains("--allow-host"), "{said}");

    let page = index.path("simple/words/index.html");
    fs::write(&page, fs::read_to_string(&page).unwrap().replace(&address, &name)).unwrap();
    scene.write("own.toml", format!("{}download_hosts = ['{name}']", index.table()));
    assert_has(&run().stderr, &[&format!("{name}: it resolves"), "that address too under [packages]"]);
    assert_eq!(files.asked(), [""; 0]);
}

#[tokio::test]
async fn installs_that_are_abandoned_do_not_pile_up_in_the_cache() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let (stockade, policy) = (scene.stockade().await, index.policy(""));
    let cache = scene.path(".cache/stockade/packages-1");
    let names = || Vec::from_iter(cache.read_dir().into_iter().flatten().map(|entry| entry.unwrap().path()));
    let mut left = Vec::new();
    for spec in ["sleeper", "sleeper==1.0"] {
        tokio::select! {
            ended = stockade.install(&policy, "python", [spec]) => panic!("it ended: {ended:?}"),
            () = support::until("only its own lock is there", || names().len() == 1 && names() != left) => {}
        }
        // As if it had got as far as its files.
        left = names();
        fs::create_dir_all(left[0].with_extension("draft").join("python")).unwrap();
    }
}

#[tokio::test]
async fn neither_the_pool_nor_a_template_passes_a_set_on() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let builder = support::builder().package_cache(scene.path("cache")).pool(Pool::new());
    let (stockade, policy) = (builder.build().await.unwrap(), index.policy(""));
    let (acme, bolt) = (stockade.tenant("acme").unwrap(), stockade.tenant("bolt").unwrap());
    let look = || Program::new("python", "import glob; print(*sorted(glob.glob('/packages/python/*-info')))");
    let (words, greeter) = ("/packages/python/words-1.0.dist-info", "/packages/python/greeter-1.0.dist-info");
    // The second sandbox of a tree makes a template, and the third takes it.
    for _ in 0..3 {
        for (tenant, spec, has) in
            [(&acme, "greeter", &*format!("{greeter} {words}")), (&bolt, "words", words)]
        {
            tenant.prepare(&policy, look()).await.unwrap();
            assert_eq!(tenant.run(&policy, look().packages([spec])).await.unwrap().stdout.text().trim(), has);
            assert_eq!(tenant.run(&policy, look()).await.unwrap().stdout.text(), "\n");
        }
    }
    assert_eq!(stockade.pool_stats().hits, 6);
}

#[tokio::test]
async fn a_set_serves_only_its_own_group_and_only_from_a_private_cache() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let stockade = scene.stockade().await;
    for name in ["", "@own", "a.b", "a/b", ".."] {
        assert!(stockade.tenant(name).is_err(), "{name}");
    }
    let group = stockade.group();
    group.install(&index.policy(""), "python", ["words"]).await.unwrap();
    // No install fits in this, so only the cache can answer.
    let hasty = index.policy("[limits.install]\ntimeout = '1ms'");
    for (handle, has_it) in [(&group, true), (&stockade.group(), false), (&stockade, false)] {
        assert_eq!(handle.install(&hasty, "python", ["words"]).await.is_ok(), has_it);
    }

    let (cache, moved) = (scene.path(".cache/stockade/packages-1"), scene.path(".cache/stockade/moved"));
    let assert_refused = async || {
        let error = group.install(&hasty, "python", ["words"]).await.unwrap_err();
        assert_has(&error.to_string(), &["it is a link, or another user"]);
    };
    fs::rename(&cache, &moved).and(symlink("moved", &cache)).unwrap();
    assert_refused().await;
    fs::remove_file(&cache).and(fs::rename(&moved, &cache)).unwrap();
    for mode in [0o770, 0o707] {
        fs::set_permissions(&cache, Permissions::from_mode(mode)).unwrap();
        assert_refused().await;
    }
    if support::is_root() {
        fs::set_permissions(&cache, Permissions::from_mode(0o700)).and(chown(&cache, Some(1), None)).unwrap();
        assert_refused().await;
    }
}
