//! `stockade judge`.

use crate::harness::{Launch, Scene, assert_has};

const SUM: &str = "print(sum(map(int, input().split())))";

fn problem() -> Scene {
    let scene = Scene::new();
    scene.write("sum.py", SUM).write("cases/2.in", "1 2\n").write("cases/2.ans", "3\n");
    scene.write("cases/10.in", "5 5\n").write("cases/10.out", "10\n");
    scene
}

#[test]
fn the_table_is_in_counting_order_and_shows_the_first_difference() {
    let scene = problem();
    let table = scene.command("judge sum.py cases").finish();
    let starts = table.ok().lines().map(|line| Vec::from_iter(line.split_whitespace().take(2)).join(" "));
    assert_eq!(Vec::from_iter(starts), ["CASE VERDICT", "2 accepted", "10 accepted", "accepted: 2"]);

    scene.write("cases/secret/1.in", "2 2").write("cases/secret/1.ans", "5");
    let table = scene.command("judge sum.py cases").finish();
    assert_eq!(table.code, 1);
    let row = table.stdout().lines().nth(3).unwrap();
    assert_has(row, &["secret/1", "wrong_answer", r#"line 1: expected "5", found "4""#]);
    assert!(table.stdout().ends_with("wrong_answer: 2 of 3 accepted\n"));
}

#[test]
fn json_names_each_case_and_limits_hold_for_the_solution() {
    let scene = problem();
    scene.write("spin.py", "while True: pass");
    let ended = scene.command("judge --json --cpu-time 200ms --stop-on-failure spin.py cases").finish();
    let json = ended.json();
    assert_eq!((ended.code, json["verdict"].as_str()), (1, Some("time_limit")));
    let of = |index: usize| ["name", "verdict"].map(|key| json["cases"][index][key].as_str().unwrap());
    assert_eq!([of(0), of(1)], [["2", "time_limit"], ["10", "skipped"]]);
}

#[test]
fn cases_saved_on_windows_or_a_mac_are_judged_like_clean_ones() {
    let scene = problem();
    let utf16 = Vec::from_iter("\u{feff}7\r\n".encode_utf16().flat_map(u16::to_le_bytes));
    scene.write("cases/3.IN", "\u{feff}3 4\r\n").write("cases/3.ANS", utf16).write("cases/._3.in", "\0");
    assert!(scene.command("judge sum.py cases").finish().ok().ends_with("3 of 3 accepted\n"));
}

#[test]
fn a_checker_replaces_the_answers_and_a_compile_error_shows_the_diagnostics() {
    let scene = Scene::new();
    scene.write("sum.py", SUM).write("cases/1.in", "1 2").write("check.sh", r#"grep -qx 3 "$2""#);
    assert!(
        scene.command("judge --checker check.sh sum.py cases").finish().ok().ends_with("1 of 1 accepted\n")
    );
    let broken = scene
        .write("bad.c", "int main() { nothing; }")
        .command("judge --checker check.sh bad.c cases")
        .finish();
    assert_eq!(broken.code, 1);
    assert_has(broken.stdout(), &["bad.c:1", "nothing", "compile_error: 0 of 1 accepted, 1 skipped"]);
}

#[test]
fn a_folder_that_would_be_judged_wrongly_is_refused() {
    let scene = problem();
    let refused = |words: &str, parts: &[&str]| scene.command(words).finish().assert_refused(parts);
    refused("judge sum.py nowhere", &["nowhere"]);
    scene
        .write("empty/notes.txt", "")
        .write("lone/1.in", "")
        .write("stray/1.in", "")
        .write("stray/2.ans", "");
    refused("judge sum.py empty", &["no cases", "NAME.in"]);
    refused("judge sum.py lone", &["1.in", "no answer"]);
    refused("judge sum.py stray", &["2.ans", "no input"]);
    scene.write("main.py", SUM);
    refused("judge . cases", &["the solution could read"]);
}
