//! A kernel that was booted without Landlock.

use super::*;

#[test]
fn nothing_runs() {
    assert_fails_closed(&[], &parent_option(), "landlock", &["lsm=", "--without landlock"]);
}

#[test]
fn the_operator_can_waive_it_and_the_other_layers_hold() {
    let options = format!("--without landlock {}", parent_option());
    let (status, out) = exec(&[], &options, "echo ran");
    assert!(status == 0 && out["stdout"] == "ran\n", "{out}");
    assert_eq!(out["enforced"].get("landlock_abi"), Some(&Value::Null));

    let (status, report) = json(&mut command(&[], &format!("doctor --json {options}")));
    assert_eq!(status, 0, "{report}");
    for finding in report["layers"].as_array().unwrap() {
        assert_eq!(
            finding["status"],
            if finding["layer"] == "landlock" { "waived" } else { "ok" },
            "{report}"
        );
    }
}
