//! A result says what happened, and which layers applied.

use serde_json::{Value, json};
use stockade::{CgroupVersion, Command, ErrorCode, Layer, Limits, Program, Stage, Status};

use crate::support::cgroup;
use crate::support::process::Sleeper;
use crate::{assert_prints, policy, python, run, sh, support};

#[tokio::test]
async fn exits_and_signals_are_told_apart() {
    let stockade = support::stockade().await;
    for (command, status, exit_code, signal) in [
        (sh("exit 139"), Status::Exited, 139, None),
        (python("import ctypes; ctypes.string_at(0)"), Status::Signaled, 139, Some(11)),
        (sh("exit 127"), Status::Exited, 127, None),
        (sh("exit 125"), Status::Exited, 125, None),
        (sh("exit 124"), Status::Exited, 124, None),
        (sh("exit 137"), Status::Exited, 137, None),
        (python("import os; os.abort()"), Status::Signaled, 134, Some(6)),
        (sh("kill -TERM $$"), Status::Signaled, 143, Some(15)),
        (sh("kill -KILL $$"), Status::Signaled, 137, Some(9)),
        (sh("kill -PIPE $$"), Status::Signaled, 141, Some(13)),
        (sh("kill -64 $$"), Status::Signaled, 192, Some(64)),
    ] {
        let out = stockade.run(&policy(), command).await.unwrap();
        assert_eq!((out.status, out.exit_code, out.signal), (status, exit_code, signal), "{out:#?}");
        assert_eq!((out.timed_out, out.limits_hit), (false, vec![]));
    }
}

#[tokio::test]
async fn a_program_that_never_started_is_an_error() {
    let sandbox = support::stockade().await.sandbox(&policy()).await.unwrap();
    let make = "echo '#!/no/such' > orphan; echo text > text; touch plain; chmod +x orphan text";
    assert_prints(&sandbox.exec(sh(make)).await.unwrap(), "");
    for (command, code, named) in [
        (Command::new("no-such-program"), ErrorCode::ProgramNotFound, "no-such-program"),
        (Command::new("./plain"), ErrorCode::NotExecutable, "plain"),
        (Command::new("./text"), ErrorCode::NotExecutable, "text"),
        (Command::new("./orphan"), ErrorCode::NotExecutable, "interpreter"),
        (Command::new("true").cwd("nowhere"), ErrorCode::NotFound, "nowhere"),
    ] {
        for error in
            [sandbox.exec(command.clone()).await.unwrap_err(), sandbox.spawn(command).await.unwrap_err()]
        {
            assert_eq!(error.code(), code, "{error}");
            assert!(error.to_string().contains(named), "{error}");
        }
    }
}

#[tokio::test]
async fn a_compile_error_is_its_own_stage() {
    let policy = policy().stage_limits(Stage::Compile, Limits::new().timeout(support::WAIT_TIMEOUT));
    let stockade = support::stockade().await;
    let out = stockade.run(&policy, Program::new("c", "int main(void) { return missing; }")).await.unwrap();
    assert_eq!((out.stage, out.success(), out.compile.is_some()), (Stage::Compile, false, false));
    assert!(out.stderr.text().contains("missing"), "{out:#?}");
    // No compiler fits in the run stage's limits.
    let program = Program::new("c", "int main(void) { return 3; }").limits(Limits::new().processes(1));
    let json = serde_json::to_value(stockade.run(&policy, program).await.unwrap()).unwrap();
    assert_eq!((&json["stage"], &json["exit_code"]), (&json!("run"), &json!(3)));
    assert_eq!((&json["compile"]["stage"], &json["compile"]["exit_code"]), (&json!("compile"), &json!(0)));
}

#[tokio::test]
async fn the_json_form_is_the_documented_one() {
    let line = r"printf '42\377\n'; mknod f c 0 0 2>&-; printf 0123456789 >&2; exit 3";
    let out = run(sh(line).limits(Limits::new().output(6))).await;
    let mut json = serde_json::to_value(&out).unwrap();
    for figure in [
        "/duration_ms",
        "/usage/cpu_ms",
        "/usage/peak_memory_bytes",
        "/usage/peak_rss_bytes",
        "/enforced/landlock_abi",
    ] {
        let figure = json.pointer_mut(figure).unwrap();
        assert!(figure.as_f64().unwrap() > 0.0);
        *figure = if figure.is_u64() { "integer" } else { "fraction" }.into();
    }
    let expected = json!({
        "status": "exited", "stage": "run", "exit_code": 3, "signal": null, "timed_out": false,
        "stdout": "42\u{fffd}\n", "stderr": "012\n[... 4 bytes truncated ...]\n789", "encoding": "utf8",
        "stdout_bytes": 4, "stderr_bytes": 10, "stdout_truncated": false, "stderr_truncated": true,
        "duration_ms": "fraction",
        "usage": {"cpu_ms": "fraction", "peak_memory_bytes": "integer", "peak_rss_bytes": "integer"},
        "limits_hit": ["output"],
        "denials": [{"kind": "syscall", "name": out.denials[0].name, "count": 1}],
        "notes": [
            {
                "text": "the output was truncated to 6B", "key": "output", "stage": "run",
                "advice": "Print less, or write to a file and read parts of it with head, tail or grep",
            },
            {
                "text": format!(
                    "refused the system call {}. No policy allows the arguments that were used", out.denials[0].name
                ),
                "key": "syscalls", "stage": "run",
                "advice": "Trying again will not help: do the task another way",
            },
        ],
        "enforced": {
            "namespaces": ["user", "mount", "pid", "net", "ipc", "uts", "cgroup"],
            "landlock_abi": "integer", "seccomp": true,
            "cgroup": if cgroup::version() == CgroupVersion::V1 { "v1" } else { "v2" },
        },
    });
    assert_eq!(json, expected);
    assert!(out.denials[0].name.contains("mknod"));
    let json = serde_json::to_value(out.with_base64()).unwrap();
    assert_eq!((&json["encoding"], &json["stdout"]), (&json!("base64"), &json!("NDL/Cg==")));
}

#[test]
fn statuses_and_limits_have_their_documented_names() {
    use Status::*;
    use stockade::Limit;
    assert_eq!(
        json!([Exited, Signaled, TimedOut, CpuLimit, MemoryLimit, OutputLimit, Cancelled]),
        json!(["exited", "signaled", "timed_out", "cpu_limit", "memory_limit", "output_limit", "cancelled"])
    );
    assert_eq!(
        json!([Limit::Memory, Limit::Processes, Limit::Disk, Limit::Output]),
        json!(["memory", "processes", "disk", "output"])
    );
}

#[tokio::test]
async fn the_namespaces_and_the_filter_that_a_result_lists_are_real() {
    let kinds = ["user", "mnt", "pid", "net", "ipc", "uts", "cgroup"];
    let out = run(sh(format!("cd /proc/self/ns; readlink {}; cat ../status", kinds.join(" ")))).await;
    let text = out.stdout.text();
    for (kind, guest) in kinds.iter().zip(text.lines()) {
        assert!(guest.starts_with(&format!("{kind}:[")), "{out:#?}");
        assert_ne!(std::fs::read_link(format!("/proc/self/ns/{kind}")).unwrap().to_str(), Some(guest));
    }
    let empty_sets = ["Inh", "Prm", "Eff", "Bnd", "Amb"].map(|set| format!("Cap{set}:\t{:016}", 0));
    for line in empty_sets.iter().map(String::as_str).chain(["Seccomp:\t2", "NoNewPrivs:\t1"]) {
        assert!(text.lines().any(|found| found == line), "no {line:?} in {text}");
    }
}

#[tokio::test]
async fn a_waived_layer_is_null_and_the_others_stand() {
    let host_cgroups = cgroup::folder_of(std::process::id(), "memory");
    for waived in [&[][..], &[Layer::Landlock], &[Layer::Cgroup], &[Layer::Landlock, Layer::Cgroup]] {
        let builder = waived.iter().copied().fold(support::builder(), stockade::Builder::without);
        let sandbox = builder.build().await.unwrap().sandbox(&policy()).await.unwrap();
        let sleeper = Sleeper::new();
        let child = sandbox.spawn(sh(format!("{sleeper} & cat"))).await.unwrap();
        sleeper.until_there_are(1).await;
        let has_cgroup = cgroup::folder_of(sleeper.pids()[0], "memory") != host_cgroups;
        let json = serde_json::to_value(child.wait().await.unwrap()).unwrap();
        let enforced = &json["enforced"];
        assert_eq!(has_cgroup, !waived.contains(&Layer::Cgroup));
        assert_eq!(enforced["cgroup"] != Value::Null, has_cgroup);
        assert_eq!(json["usage"]["peak_memory_bytes"] != Value::Null, has_cgroup);
        assert_eq!(enforced["landlock_abi"] == Value::Null, waived.contains(&Layer::Landlock));
        assert_eq!(
            (&enforced["seccomp"], enforced["namespaces"].as_array().unwrap().len()),
            (&json!(true), 7)
        );
        sleeper.until_there_are(0).await;

        // A process has room for 16 Landlock domains, so the guest can count those that it is in.
        let out = sandbox.exec(python(LANDLOCK_ROOM)).await.unwrap();
        assert!(out.success(), "{out:#?}");
        assert_eq!(out.stdout.text() == "16\n", waived.contains(&Layer::Landlock), "{out:#?}");
    }
}

/// 444 and 446 are `landlock_create_ruleset` and `landlock_restrict_self` on every architecture.
const LANDLOCK_ROOM: &str = "
import ctypes
call = ctypes.CDLL(None).syscall
rules = call(444, ctypes.byref(ctypes.c_uint64(1)), ctypes.c_size_t(8), 0)
print(sum(call(446, rules, 0) == 0 for _ in range(20)))
";

#[tokio::test]
async fn no_other_layer_can_be_waived() {
    for layer in [Layer::Namespaces, Layer::Identity, Layer::Root, Layer::Seccomp] {
        let error = support::builder().without(layer).build().await.unwrap_err();
        assert_eq!(error.code(), ErrorCode::InvalidRequest, "{error}");
    }
}

#[tokio::test]
async fn a_very_long_name_still_gets_its_own_error() {
    let (stockade, name) = (crate::support::stockade().await, "é/".repeat(10_000));
    let error = stockade.run(&crate::policy(), stockade::Command::new(&name)).await.unwrap_err();
    assert_eq!(error.code(), stockade::ErrorCode::ProgramNotFound);
    let error = stockade.run(&crate::policy(), crate::sh("true").cwd(&name)).await.unwrap_err();
    assert_eq!(error.code(), stockade::ErrorCode::InvalidRequest);
}

#[tokio::test]
async fn a_set_up_failure_is_an_error_that_names_its_layer() {
    // An ordinary folder is no cgroup, and gets no files.
    let folder = tempfile::tempdir().unwrap();
    let error = support::builder().cgroup_parent(&folder).build().await.unwrap_err();
    assert_eq!((error.code(), error.layer()), (ErrorCode::LayerUnavailable, Some(Layer::Cgroup)), "{error}");
    assert_eq!(std::fs::read_dir(&folder).unwrap().count(), 0);
}
