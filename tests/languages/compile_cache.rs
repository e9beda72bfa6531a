//! A tenant's source is compiled once, and nothing else ever gets that program.

use std::time::Duration;

use stockade::{Case, Command, ExecOutput, Judge, Limits, Policy, Program, Stage, Stockade, Task, Verdict};
use tokio::task::JoinSet;

use crate::support::{Tree, manifest};

const WORD: &str = "#include <stdio.h>\n#include \"word.h\"\nint main() { puts(WORD); }";

async fn with_cache(tree: &Tree) -> Stockade {
    Stockade::builder().package_cache(tree.at("cache")).build().await.unwrap()
}

fn saying(word: &str) -> Program {
    Program::from_files(
        "c",
        "main.c",
        manifest(&[("main.c", WORD), ("word.h", &format!("#define WORD {word:?}"))]),
    )
}

/// What it printed, and whether it came from the cache.
#[track_caller]
fn outcome(out: ExecOutput) -> (String, bool) {
    assert!(out.success(), "{out:#?}");
    (out.stdout.text().trim().into(), out.compile.unwrap().duration == Duration::ZERO)
}

async fn is_cached(stockade: &Stockade, policy: &Policy, program: Program) -> bool {
    outcome(stockade.run(policy, program).await.unwrap()).1
}

#[tokio::test]
async fn each_kind_of_product_runs_from_the_cache_with_the_compilers_warnings() {
    let (stockade, policy) = (Stockade::new().await.unwrap().group(), Policy::default());
    let java = "class Main { static class A {} public static void main(String[] a) { new A(); System.out.print(new Integer(7)); } }";
    for (language, code, warns) in [
        ("c", "#warning mind\n#include <stdio.h>\nint main() { putchar('7'); }", true),
        // Too large to be sent with the job.
        ("rust", "fn main() { let unused = 1; print!(\"7\"); }", true),
        ("java", java, true),
        ("csharp", "int unused; Console.Write(7);", true),
        ("typescript", "const seven: number = await 7; console.log(seven);", false),
    ] {
        let run = async || stockade.run(&policy, Program::new(language, code)).await.unwrap();
        let outs = [run().await, run().await];
        let [first, second] = outs.each_ref().map(|out| out.compile.clone().expect(language));
        assert_eq!((&first.stdout, &first.stderr), (&second.stdout, &second.stderr), "{language}");
        assert_eq!(second.stdout.written() + second.stderr.written() > 0, warns, "{language}");
        assert_eq!(second.usage.cpu, Some(Duration::ZERO));
        assert_eq!(outs.map(outcome), [("7".into(), false), ("7".into(), true)], "{language}");
    }
}

#[tokio::test]
async fn whatever_the_compiler_is_given_is_part_of_the_key() {
    let tree = Tree::new(&[]);
    let (stockade, policy) = (with_cache(&tree).await, Policy::default());
    assert!(!is_cached(&stockade, &policy, saying("a")).await);
    let others = [
        (policy.clone(), saying("b")),
        (policy.clone(), saying("a").compile_args(["-O0"])),
        (policy.clone(), saying("a").compile_limits(Limits::new().processes(100))),
        (policy.clone().env("CPATH", "/tmp"), saying("a")),
        ("syscalls.deny = ['link']".parse().unwrap(), saying("a")),
    ];
    for (index, (policy, program)) in others.into_iter().enumerate() {
        assert!(!is_cached(&stockade, &policy, program.clone()).await, "{index}");
        assert!(is_cached(&stockade, &policy, program).await, "{index}");
    }
    let run_differs = saying("a").args(["x"]).env("A", "1").stdin("in").limits(Limits::new().processes(9));
    assert!(is_cached(&stockade, &policy, run_differs).await);
    assert!(!is_cached(&stockade, &policy.compile_cache(0), saying("a")).await);
}

#[test]
fn the_command_keeps_programs_between_runs_and_sees_an_edit() {
    let tree = Tree::new(&[("app/main.c", WORD)]);
    for (word, is_cached) in [("a", false), ("a", true), ("b", false), ("a", true)] {
        tree.write("app/word.h", format!("#define WORD {word:?}"));
        let out = tree.stockade().env("XDG_CACHE_HOME", tree.at("cache")).json("run", &["app"]);
        assert_eq!(
            (&out["stdout"], out["compile"]["duration_ms"] == 0.0),
            (&format!("{word}\n").into(), is_cached)
        );
    }
}

#[tokio::test]
async fn no_tenant_finds_or_evicts_what_another_compiled() {
    let tree = Tree::new(&[]);
    // Room for two programs.
    let (stockade, policy) = (with_cache(&tree).await, Policy::default().compile_cache(48 << 10));
    let tenant = |name| stockade.tenant(name).unwrap();
    let callers = [tenant("a"), tenant("b"), stockade.group(), stockade.group(), stockade.clone()];
    for caller in &callers {
        assert!(!is_cached(caller, &policy, saying("same")).await);
    }
    for word in ["one", "two", "three"] {
        assert!(
            !is_cached(&callers[1], &policy, saying(word)).await
                && !is_cached(&callers[2], &policy, saying(word)).await
        );
    }
    for (caller, is_kept) in callers.iter().zip([true, false, false, true, true]) {
        assert_eq!(is_cached(caller, &policy, saying("same")).await, is_kept);
    }
    assert!(is_cached(&with_cache(&tree).await.tenant("a").unwrap(), &policy, saying("same")).await);
}

#[tokio::test]
async fn nothing_but_the_programs_own_files_decides_what_is_kept() {
    let tree = Tree::new(&[("include/word.h", "#define WORD \"mounted\"")]);
    let (stockade, policy) = (with_cache(&tree).await, Policy::default());
    let needs_header = || Task::from(Program::new("c", WORD).compile_args(["-I/tmp"]));
    for word in ["first", "second"] {
        let header = format!("#define WORD {word:?}");
        let sandboxes = [
            stockade.sandbox_for(&policy, &needs_header()).await.unwrap(),
            stockade.sandbox_for(&policy, &needs_header()).await.unwrap(),
            stockade.sandbox(&policy).await.unwrap(),
        ];
        sandboxes[0].write_file("/tmp/word.h", &header).await.unwrap();
        for sandbox in &sandboxes[1..] {
            sandbox.exec(Command::new("tee").arg("/tmp/word.h").stdin(&*header)).await.unwrap();
        }
        for sandbox in sandboxes {
            assert_eq!(outcome(sandbox.exec(needs_header()).await.unwrap()), (word.into(), false));
        }
        tree.write("include/word.h", header);
        let mounted = policy.clone().read_at(tree.at("include"), "/usr/local/include");
        let out = stockade.run(&mounted, Program::new("c", WORD)).await;
        assert_eq!(outcome(out.unwrap()), (word.into(), false));
        assert_eq!(stockade.run(&policy, needs_header()).await.unwrap().stage, Stage::Compile);
    }

    let replaces_itself = r#"#include <stdio.h>
#include <stdlib.h>
int main() { puts("own"); return system("cd /run/stockade/1/build && rm main && cp /bin/false main"); }"#;
    for is_cached in [false, true, true] {
        let out = stockade.run(&policy, Program::new("c", replaces_itself)).await.unwrap();
        assert_eq!(outcome(out), ("own".into(), is_cached));
    }
}

#[tokio::test]
async fn a_judge_keeps_its_solution_and_its_checker() {
    let tree = Tree::new(&[]);
    let (stockade, policy) = (with_cache(&tree).await, Policy::default());
    for is_cached in [false, true] {
        let judge = Judge::new(saying("a")).cases([Case::new(""), Case::new("")]).checker(saying("fine"));
        let judgement = stockade.judge(&policy, judge).await.unwrap();
        assert_eq!(
            (judgement.verdict, judgement.compile.unwrap().duration.is_zero()),
            (Verdict::Accepted, is_cached)
        );
        assert_eq!(judgement.cases[1].result.as_ref().unwrap().stdout.text(), "a\n");
    }
    assert!(is_cached(&stockade, &policy, saying("fine")).await);
}

#[tokio::test(flavor = "multi_thread")]
async fn runs_at_once_get_their_own_programs_while_the_cache_is_evicted_and_deleted() {
    let tree = Tree::new(&[]);
    let (stockade, policy) = (with_cache(&tree).await, Policy::default().compile_cache(48 << 10));
    let mut runs = JoinSet::new();
    for caller in 0..6 {
        let (stockade, policy, cache) = (stockade.clone(), policy.clone(), tree.at("cache/compiled-1"));
        runs.spawn(async move {
            let mut hits = 0;
            for round in 0..8 {
                let word = ((caller + round / 2) % 3).to_string();
                let (said, is_cached) = outcome(stockade.run(&policy, saying(&word)).await.unwrap());
                assert_eq!(said, word);
                hits += usize::from(is_cached);
                if (caller, round) == (0, 3) {
                    let _ = std::fs::remove_dir_all(&cache);
                }
            }
            hits
        });
    }
    assert!(runs.join_all().await.into_iter().sum::<usize>() > 0);
}

#[tokio::test]
async fn a_small_program_gets_the_same_files_with_its_job_as_from_a_worker() {
    let tree = Tree::new(&[
        ("app/main.sh", "find . /run/stockade -printf '%p %M %U %s\\n' | sort"),
        ("app/a/b/c", "é"),
    ]);
    tree.program("app/tool", "");
    std::fs::create_dir(tree.at("app/empty")).unwrap();
    let (stockade, task) =
        (Stockade::new().await.unwrap(), Task::from(Program::load(tree.at("app")).unwrap()));
    let seeded =
        stockade.sandbox_for(&Policy::default(), &task).await.unwrap().exec(task.clone()).await.unwrap();
    assert!(seeded.stdout.text().contains("./tool -rwx"), "{seeded:?}");
    for policy in ["", "syscalls.deny = ['mkdir', 'mkdirat']", "syscalls.deny = ['umask', 'fchmod']"] {
        let out = stockade.run(&policy.parse().unwrap(), task.clone()).await.unwrap();
        assert_eq!((policy, out.stdout), (policy, seeded.stdout.clone()));
    }
    let clash = Program::from_files("bash", "main.sh", manifest(&[("main.sh", ""), ("main.sh/below", "")]));
    let error = stockade.run(&Policy::default(), clash).await.unwrap_err();
    assert_eq!(error.code(), stockade::ErrorCode::NotAFolder);
}

#[test]
fn the_command_sees_an_edit_to_a_checkers_mounted_header_and_exports_what_a_compiler_leaves() {
    let checker = "#include \"/include/code.h\"\nint main() { return CODE; }";
    let tree = Tree::new(&[
        ("main.c", "int main() {}"),
        ("checker.c", checker),
        ("cases/1.in", ""),
        ("cases/1.ans", ""),
    ]);
    let command = || tree.stockade().env("XDG_CACHE_HOME", tree.at("cache"));
    for (code, verdict) in [("0", "accepted"), ("1", "wrong_answer")] {
        tree.write("include/code.h", format!("#define CODE {code}"));
        let judged = command()
            .json("judge", &["--ro", "include:/include", "--checker", "checker.c", "main.c", "cases"]);
        assert_eq!(judged["verdict"], verdict);
        command().printed("run", &["--compile-arg=-Wl,-Map=/workspace/map", "--out", code, "main.c"]);
        assert!(tree.at(code).join("map").exists());
    }
}

#[tokio::test]
async fn a_group_with_no_name_leaves_no_program_behind() {
    let tree = Tree::new(&[]);
    let group = with_cache(&tree).await.group();
    let folders = || std::fs::read_dir(tree.at("cache/compiled-1")).unwrap().count();
    assert!(!is_cached(&group, &Policy::default(), saying("a")).await && folders() == 1);
    drop(group);
    assert_eq!(folders(), 0);
}
