//! What `run` and `exec` take.

use std::ffi::OsStr;
use std::os::unix::ffi::OsStrExt;

use serde_json::json;

use crate::harness::{Launch, Scene, assert_has, shell, stockade};

#[test]
fn a_file_gets_its_arguments() {
    let scene = Scene::new();
    scene.write("args.py", "import sys; print(sys.argv[1:])");
    assert_eq!(scene.command("run args.py -- a --json -c").finish().ok(), "['a', '--json', '-c']\n");
}

#[test]
fn a_folder_starts_at_its_main() {
    let scene = Scene::new();
    scene.write("app/Main.py", "import lib").write("app/lib.py", "print('from lib')");
    assert_eq!(scene.command("run app").finish().ok(), "from lib\n");
}

#[test]
fn lang_names_the_language_of_a_snippet_or_a_file() {
    assert_eq!(stockade("run --lang python -c -1;print(6*7)").ok(), "42\n");
    assert_eq!(
        Scene::new().write("job.txt", "echo $((6 * 7))").command("run --lang bash job.txt").finish().ok(),
        "42\n"
    );
}

#[test]
fn options_after_the_program_are_the_programs() {
    assert_eq!(stockade("exec echo --json --timeout").ok(), "--json --timeout\n");
}

#[test]
fn a_source_file_from_windows_runs() {
    let scene = Scene::new();
    scene.write("mes données/été 1.sh", "\u{feff}x=é\r\necho \"[$x]\"\r\n");
    assert_eq!(scene.command("run").arg("mes données/été 1.sh").finish().ok(), "[é]\n");
}

#[test]
fn names_arguments_and_variables_need_not_be_utf8() {
    let os = OsStr::from_bytes;
    let scene = Scene::new();
    scene.write(os(b"\xff.sh"), b"printf %s \"$1$V\"; cat \xfd; echo made > \xfc").write(os(b"\xfd"), "!");
    let args: [&[u8]; 9] =
        [b"\xff.sh", b"--env", b"V=\xfe", b"--file", b"\xfd", b"--out", b"\xfb", b"--", b"\x80"];
    let ended = scene.command("run").args(args.map(os)).finish();
    assert_eq!((ended.code, &*ended.bytes), (0, &b"\x80\xfe!"[..]), "{}", ended.stderr);
    assert_eq!(scene.read(os(b"\xfb/\xfc")), "made\n");
}

#[test]
fn the_guest_has_only_the_variables_that_it_is_given() {
    let scene = Scene::new();
    let ended = scene.shell("--env A=b=c --cwd /tmp", "echo $A [$CANARY] $PWD").env("CANARY", "x").finish();
    assert_eq!(ended.ok(), "b=c [] /tmp\n");
}

#[test]
fn a_compile_error_goes_to_stderr() {
    let scene = Scene::new();
    scene.write("bad.c", "int main(void) { return missing; }");
    let ended = scene.command("run bad.c").finish();
    assert_eq!((ended.code, ended.stdout()), (1, ""));
    assert_has(&ended.stderr, &["bad.c:1", "missing"]);
    assert_eq!(scene.command("run --json bad.c").finish().json()["stage"], "compile");
}

#[test]
fn json_is_one_result_with_the_guests_exit_status() {
    let ended = shell("--json", "echo out; echo err >&2; exit 3");
    let result = ended.json();
    assert_eq!((ended.code, &*ended.stderr), (3, ""));
    let fields = ["status", "exit_code", "stdout", "stderr", "limits_hit"].map(|key| &result[key]);
    assert_eq!(json!(fields), json!(["exited", 3, "out\n", "err\n", []]));
}

#[test]
fn base64_keeps_bytes_that_are_not_text() {
    let result = shell("--json --base64", r"printf '\377\000'").json();
    assert_eq!(json!([result["encoding"], result["stdout"]]), json!(["base64", "/wA="]));
}

#[test]
fn root_takes_uids_from_the_range_and_others_keep_their_own() {
    let me = rustix::process::geteuid();
    let ended = stockade("exec --uid-range 1900000000:4 -- cat /proc/self/uid_map");
    let outside: u32 = ended.ok().split_whitespace().nth(1).unwrap().parse().unwrap();
    let expected = if me.is_root() { 1_900_000_000..1_900_000_004 } else { me.as_raw()..me.as_raw() + 1 };
    assert!(expected.contains(&outside), "{outside}");
}

#[test]
fn a_bare_name_passes_on_the_callers_variable() {
    let scene = Scene::new();
    let mut command = scene.shell("-e ONE -e EMPTY", "echo $ONE ${EMPTY+set} ${OTHER-unset}");
    command.envs([("ONE", "a=b"), ("EMPTY", ""), ("OTHER", "x")]);
    assert_eq!(command.finish().ok(), "a=b set unset\n");
}

#[test]
fn merged_streams_keep_their_order() {
    let scene = Scene::new();
    let script = "echo 1; echo 2 >&2; echo 3";
    assert_eq!(scene.shell("--merge-output", script).finish().ok(), "1\n2\n3\n");
    assert_eq!(scene.shell("--merge-output --json", script).finish().json()["stdout"], "1\n2\n3\n");
}
