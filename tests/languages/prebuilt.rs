//! What toolchains build once, and the compiler that the pool starts ahead. None of it changes a program.

use stockade::{Command, Limits, Policy, Pool, Program, Stage, Status, Stockade};

use crate::skip::has_language;
use crate::support::{Tree, assert_mentions, manifest, printed, try_run};

const ALL: &str = "#include <bits/stdc++.h>\n";
const JAVA: &str = "class Main { public static void main(String[] a) { System.out.print(7); } }";

#[tokio::test]
async fn cpp_uses_the_precompiled_header_only_where_that_changes_nothing() {
    let main = r#"int main() { assert(std::cout << "checked "); std::cout << __cplusplus / 100; }"#;
    for (head, flags, is_used, expected) in [
        (ALL.repeat(2), "-DONLINE_JUDGE", true, "checked 2020"),
        (ALL.into(), "-std=c++17", false, "checked 2017"),
        (format!("#define NDEBUG\n{ALL}"), "-O2", false, "2020"),
    ] {
        let out = try_run(Program::new("cpp", head + main).compile_args([flags, "-H"])).await.unwrap();
        let listed = out.compile.as_ref().expect(flags).stderr.text();
        assert_eq!(
            (listed.starts_with("! /run/prebuilt/"), &*out.stdout.text()),
            (is_used, expected),
            "{flags}"
        );
    }
    let own = manifest(&[
        ("main.cpp", &format!("{ALL}int main() {{ puts(OWN); }}")),
        ("bits/stdc++.h", "#include <cstdio>\n#define OWN \"own\""),
    ]);
    assert_eq!(printed(Program::from_files("cpp", "main.cpp", own)).await, "own\n");
}

#[tokio::test]
async fn javac_starts_from_its_class_data_archive() {
    // With this, a JVM that cannot use its archive does not start.
    let program = Program::new("java", JAVA).compile_args(["-J-Xshare:on", "-J-Xlog:class+load"]);
    let out = try_run(program).await.unwrap();
    assert_mentions(
        &out.compile.unwrap().stdout.text(),
        &["com.sun.tools.javac.comp.Attr source: shared objects file"],
    );
}

#[tokio::test]
#[ignore = "needs Go, and scripts/test-release runs it"]
async fn go_compiles_no_package_of_the_standard_library() {
    if has_language("go") {
        let code = "package main\nimport (\"fmt\"; \"net/http\")\nfunc main() { fmt.Print(http.StatusOK) }";
        let policy = Policy::default().env("GOFLAGS", "-v");
        let out = Stockade::new().await.unwrap().run(&policy, Program::new("go", code)).await.unwrap();
        assert_eq!(out.stdout.text(), "200");
        assert_eq!(out.compile.unwrap().stderr.text(), "command-line-arguments\n");
    }
}

#[tokio::test]
async fn a_csharp_compiler_from_the_pool_gives_what_a_new_one_does() {
    let (cold, policy) = (Stockade::new().await.unwrap(), Policy::default().compile_cache(0));
    let pooled = Stockade::builder().pool(Pool::new().size(1)).build().await.unwrap();
    let generated = r#"Console.Write(A.Digits().Match("a7"));
partial class A { [System.Text.RegularExpressions.GeneratedRegex(@"\d")] public static partial System.Text.RegularExpressions.Regex Digits(); }"#;
    for (code, expected) in [("int é; Console.Write(7);", "7"), ("Console.Write(é);", ""), (generated, "7")]
    {
        let program = Program::new("csharp", code).compile_args(["-define:A"]);
        pooled.prepare(&policy, program.clone()).await.unwrap();
        let hits = pooled.pool_stats().hits;
        let outs =
            [pooled.run(&policy, program.clone()).await.unwrap(), cold.run(&policy, program).await.unwrap()];
        let [ahead, new] = outs
            .map(|out| (out.exit_code, out.stdout, out.stderr, out.compile.map(|it| (it.stdout, it.stderr))));
        assert_eq!((&*ahead.1.text(), pooled.pool_stats().hits), (expected, hits + 1));
        assert_eq!(ahead, new);
    }

    let limited =
        Program::new("csharp", generated).compile_limits(Limits::new().set("timeout", "5ms").unwrap());
    pooled.prepare(&policy, limited.clone()).await.unwrap();
    let out = pooled.run(&policy, limited).await.unwrap();
    assert_eq!((out.stage, out.status), (Stage::Compile, Status::TimedOut));
    assert_mentions(&out.notes[0].with_advice(), &["Compile less"]);

    let out =
        cold.run(&Policy::named("strict").unwrap(), Program::new("csharp", "int a = \"\";")).await.unwrap();
    assert_eq!((out.stage, out.notes), (Stage::Compile, Vec::new()));

    let program = Program::new("csharp", "Console.Write(7);");
    pooled.prepare(&policy, program.clone()).await.unwrap();
    assert!(has_waiting_compiler("/proc/thread-self"));

    // Any other command could reach the waiting compiler, so it ends that.
    let sandbox = pooled.sandbox_for(&policy, &program.clone().into()).await.unwrap();
    let until_gone =
        Command::new("sh").args(["-c", "while grep -qs 'ahead[.]dll' /proc/[0-9]*/cmdline; do :; done"]);
    assert!(sandbox.exec(until_gone).await.unwrap().success());
    assert_eq!(sandbox.exec(program).await.unwrap().stdout.text(), "7");
}

/// Among the descendants of the thread with this folder.
fn has_waiting_compiler(thread: &str) -> bool {
    let read = |name| std::fs::read_to_string(format!("{thread}/{name}")).unwrap_or_default();
    let has_it = |pid| has_waiting_compiler(&format!("/proc/{pid}/task/{pid}"));
    read("cmdline").contains("/ahead.dll") || read("children").split_whitespace().any(has_it)
}

#[tokio::test]
async fn compiles_that_start_at_once_share_one_build_and_outlast_its_deletion() {
    let tree = Tree::new(&[]);
    let start = async || Stockade::builder().package_cache(tree.at("cache")).build().await.unwrap();
    let (first, second, policy) = (start().await, start().await, Policy::default().compile_cache(0));
    let run =
        async |stockade: &Stockade| stockade.run(&policy, Program::new("java", JAVA)).await.unwrap().stdout;
    let sandbox = first.sandbox(&policy).await.unwrap();
    assert_eq!(
        <[_; 2]>::from(tokio::join!(run(&first), run(&second))).map(|out| out.text().into_owned()),
        ["7", "7"]
    );
    assert_eq!(std::fs::read_dir(tree.at("cache/prebuilt-1/files")).unwrap().count(), 1);

    std::fs::remove_dir_all(tree.at("cache")).unwrap();
    assert_eq!(run(&first).await.text(), "7");
    let out = sandbox.exec(Program::new("java", JAVA)).await.unwrap();
    assert_eq!((&*out.stdout.text(), out.compile.unwrap().stdout.written()), ("7", 0));
}

#[tokio::test]
async fn a_build_that_a_shutdown_prevents_is_tried_again_at_once() {
    let tree = Tree::new(&[]);
    let start = async || Stockade::builder().package_cache(tree.at("cache")).build().await.unwrap();
    let (stopped, policy) = (start().await, Policy::default());
    stopped.restrict_to(std::slice::from_ref(&policy)).await.unwrap();
    stopped.clone().shutdown().await;
    stopped.prebuild().await;
    assert_eq!(start().await.run(&policy, Program::new("java", JAVA)).await.unwrap().stdout.text(), "7");
    assert_eq!(std::fs::read_dir(tree.at("cache/prebuilt-1/files")).unwrap().count(), 1);
}

#[test]
fn a_prebuild_gets_nothing_of_the_request_and_one_that_fails_is_not_repeated() {
    let definition = |prebuild: &str| {
        format!(
            r#"[own]
extensions = ["own"]
[[own.toolchain]]
program = ["sh"]
prebuild = ["{{program}}", "-c", "{prebuild}"]
compile = ["{{program}}", "-c", "cat $0/seen >{{build}}/seen; chmod 777 $0/seen && echo changed >>$0/seen; true", "{{prebuilt}}"]
run = ["cat", "{{build}}/seen"]"#
        )
    };
    let tree = Tree::new(&[("main.own", ""), ("data/secret", ""), ("policy.toml", "env.CANARY = 'set'")]);
    let run = || {
        let args = [
            "--languages",
            "own.toml",
            "--policy",
            "policy.toml",
            "--ro",
            "data:/data",
            "-e",
            "CANARY=set",
            "main.own",
        ];
        tree.stockade().env("XDG_CACHE_HOME", tree.at("cache")).printed("run", &args)
    };
    tree.write("own.toml", definition("echo built $CANARY $(ls /data /workspace/*.own) >seen"));
    assert_eq!([run(), run()], ["built\n", "built\n"]);

    tree.write("own.toml", definition("echo half >seen; exit 1"));
    let markers = || {
        let files = std::fs::read_dir(tree.at("cache/stockade/prebuilt-1"))
            .unwrap()
            .map(|entry| entry.unwrap().path());
        Vec::from_iter(
            files
                .filter(|path| path.extension().is_some_and(|it| it == "failed"))
                .map(|path| path.metadata().unwrap().modified().unwrap()),
        )
    };
    let (first, second) = ((run(), markers()), (run(), markers()));
    assert_eq!((&*first.0, first.1.len()), ("", 1));
    assert_eq!(first, second);
}
