//! Each package manager, as a user would try it.

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};
use stockade::{Command, ErrorCode, Program, Stage};

use crate::GREET;
use crate::command::{Launch, Scene, assert_has};
use crate::index::{Index, PASSWORD};
use crate::support::{has_language, has_program};

#[test]
fn pip_follows_the_hosts_settings_and_a_second_run_uses_the_cache() {
    let (scene, index) = (Scene::new(), Index::new(false));
    scene.write(".config/pip/pip.conf", format!("[global]\nindex-url = {}", index.url("/simple")));
    scene.write("script.py", GREET);
    assert_eq!(
        scene.at_home("run --package greeter --package words==1.* script.py").finish().ok(),
        "hello\n"
    );
    assert!(index.asked().contains(&"/files/words-1.0-py3-none-any.whl".into()));

    let mut again = scene.at_home("exec --package words==1.* --package greeter -- python3 -c");
    again.arg("import os, greeter; print(os.path.exists(greeter.__cached__)); os.system('greet')");
    assert_eq!(again.finish().ok(), "True\nhello\n");
    assert_eq!((index.asked(), scene.sets().len()), (vec![], 1));
}

#[test]
fn npm_serves_require_import_typescript_and_commands() {
    if !(has_program("npm") && has_language("typescript")) {
        return;
    }
    let (scene, index) = (Scene::new(), Index::new(false));
    scene.write(".npmrc", format!("registry={}", index.url("/npm/")));
    let import = "import { greet } from 'greeter'; console.log(greet())";
    scene.write("a.js", "console.log(require('greeter').greet())").write("b.mjs", import);
    scene.write("c.js", "require('child_process').execSync('greet', {stdio: 'inherit'})");
    scene.write("d.ts", import).write("e.mts", import);
    for (file, installs) in
        [("a.js", true), ("b.mjs", false), ("c.js", false), ("d.ts", true), ("e.mts", false)]
    {
        assert_eq!(
            scene.at_home(&format!("run --package greeter@1 {file}")).finish().ok(),
            "hello\n",
            "{file}"
        );
        assert_eq!(!index.asked().is_empty(), installs, "{file}");
    }
}

#[test]
fn csharp_gets_a_package_with_its_dependency_from_a_local_feed_or_an_index() {
    if !has_language("csharp") {
        return;
    }
    let (scene, index) = (Scene::new(), Index::for_nuget());
    scene.write(
        "main.cs",
        "class Own : Greeter { static void Main() => Console.WriteLine(new Own().Greet()); }",
    );
    scene.write("local.toml", format!("extends = 'strict'\n[packages]\nnuget = {:?}", index.path("")));
    assert_eq!(scene.at_home("run --policy local.toml --package Greeter main.cs").finish().ok(), "hello\n");
    assert_eq!(index.asked(), [""; 0]);

    let settings = format!(
        r#"<configuration><packageSources><add key="own" value="{}"/></packageSources><packageSourceCredentials><own>
           <add key="Username" value="me"/><add key="ClearTextPassword" value="{PASSWORD}"/>
           </own></packageSourceCredentials></configuration>"#,
        index.url("/index.json")
    );
    // With the first file there, NuGet's own source is not used even if the second is missed.
    scene
        .write(".nuget/NuGet/NuGet.Config", "<configuration/>")
        .write(".config/NuGet/NuGet.Config", settings);
    assert_eq!(scene.at_home("run --package Greeter@1.0.0 main.cs").finish().ok(), "hello\n");
}

#[test]
fn npms_global_file_is_found_beside_its_node() {
    let scene = Scene::new();
    scene.write("node/etc/npmrc", "registry is misspelt").write("node/bin/node", "").write("a.js", "");
    std::fs::copy("/bin/true", scene.path("node/bin/node")).unwrap();
    let mut run = scene.at_home("run --package greeter a.js");
    let ended = run.env_remove("npm_config_globalconfig").env("PATH", scene.path("node/bin")).finish();
    assert!(ended.code == 125 && ended.stderr.contains("node/etc/npmrc\": line 1"), "{}", ended.stderr);
}

#[test]
fn a_failed_install_is_a_result_and_leaves_nothing() {
    let (scene, index) = (Scene::new(), Index::new(false));
    scene.write("own.toml", index.table()).write("script.py", "print('ran')");
    let ended = scene.at_home("run --json --policy own.toml --package absent script.py").finish();
    let out = ended.json();
    assert_eq!((ended.code, out["stage"].as_str()), (1, Some("install")));
    assert_has(out["stderr"].as_str().unwrap(), &["No matching distribution found for absent"]);
    assert_eq!(scene.sets(), [""; 0]);
}

#[test]
fn a_terminal_shows_the_progress_of_an_install_and_is_left_clean() {
    let (scene, index) = (Scene::new(), Index::new(false));
    scene.write("own.toml", index.table() + "[limits.install]\ntimeout = '1s'");
    let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
    let master = openpt(flags).unwrap();
    unlockpt(&master).unwrap();
    let mut run = scene.at_home("run --policy own.toml --package sleeper -l python -c 1");
    assert_eq!(run.stderr(ioctl_tiocgptpeer(&master, flags).unwrap()).finish().code, 124);
    let mut shown = String::new();
    while !shown.contains("[limits.install]") {
        let mut bytes = [0; 4096];
        let count = rustix::io::read(&master, &mut bytes).unwrap();
        shown += &String::from_utf8_lossy(&bytes[..count]);
        // With no writer left, a read fails and does not wait.
        run.stderr(std::process::Stdio::null());
    }
    assert_has(&shown, &["\rstockade: [", "s] installing sleeper\x1b[K\r\x1b[K"]);
}

#[test]
fn a_bad_spec_or_language_is_refused_before_anything_runs() {
    let (scene, index) = (Scene::new(), Index::empty(false));
    scene.write("own.toml", index.table());
    let cases = [
        ("run --package --pre -l python -c 1", "not a package for pip"),
        ("run --package a@file:.. -l js -c 1", "not a package for npm"),
        ("run --package a -l bash -c 1", "bash has no packages"),
        ("exec --package a -- ls", "whose packages"),
    ];
    for (words, why) in cases {
        scene.at_home(&words.replacen(' ', " --policy own.toml ", 1)).finish().assert_refused(&[why]);
    }
    assert_eq!(index.asked(), [""; 0]);
}

#[tokio::test]
async fn runs_at_the_same_time_install_once_and_a_long_lived_sandbox_keeps_its_set() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let (stockade, policy) = (scene.stockade().await, index.policy("cache = '1B'"));
    let run = || stockade.run(&policy, Program::new("python", GREET).packages(["greeter"]));
    let (with_them, first, second) =
        tokio::join!(stockade.install(&policy, "python", ["greeter"]), run(), run());
    assert_eq!([first, second].map(|out| out.unwrap().stdout.text().into_owned()), ["hello\n"; 2]);
    assert_eq!(index.asked().iter().filter(|path| path.starts_with("/files/greeter")).count(), 1);

    // Each install evicts all that it may.
    let sandbox = stockade.sandbox(&with_them.unwrap()).await.unwrap();
    let failure = stockade.install(&policy, "python", ["absent"]).await.unwrap_err();
    assert_has(&failure.to_string(), &["the install failed", "for absent"]);
    assert_eq!(sandbox.exec(Command::new("greet")).await.unwrap().stdout.text(), "hello\n");
    let late = sandbox.exec(Program::new("python", "").packages(["other"])).await;
    assert_eq!(late.unwrap_err().code(), ErrorCode::InvalidRequest);
    drop(sandbox);
    let hasty = policy.stage_limits(Stage::Install, stockade::Limits::new().set("timeout", "1ms").unwrap());
    stockade.install(&hasty, "python", ["absent"]).await.unwrap_err();
    assert_eq!(scene.sets(), [""; 0]);
}

#[tokio::test]
async fn a_policy_keeps_its_set_and_works_with_another_cache() {
    let (scene, index) = (Scene::new(), Index::new(false));
    let (stockade, policy) = (scene.stockade().await, index.policy("cache = '1B'"));
    let with_them = stockade.install(&policy, "python", ["greeter"]).await.unwrap();
    let hasty = policy.stage_limits(Stage::Install, stockade::Limits::new().set("timeout", "1ms").unwrap());
    let evict = async || stockade.install(&hasty, "python", ["absent"]).await.unwrap_err();
    evict().await;
    index.asked();
    let greet = || Program::new("python", GREET);
    assert_eq!(stockade.run(&with_them, greet()).await.unwrap().stdout.text(), "hello\n");
    assert_eq!((scene.sets().len(), index.asked().len()), (1, 0));

    let elsewhere = Scene::new();
    assert_eq!(elsewhere.stockade().await.run(&with_them, greet()).await.unwrap().stdout.text(), "hello\n");
    assert_eq!(elsewhere.sets().len(), 1);

    drop(with_them);
    evict().await;
    assert_eq!(scene.sets(), [""; 0]);
}
