//! An error's parts, its wordings, and its serialized forms.

use super::*;

fn not_found() -> Error {
    Error::new(ErrorCode::ProgramNotFound, "no such program")
        .with_remedies(Hint::using("Mount its folder", Setting::Read).or("link it statically"))
        .with_field("command")
}

#[test]
fn the_message_is_the_field_the_cause_and_the_hint() {
    let error = not_found();
    let hint = "Mount its folder with Policy::read, or link it statically";
    assert_eq!((error.field(), error.cause()), (Some("command"), "no such program"));
    assert_eq!(error.hint().unwrap(), hint);
    assert_eq!(error.to_string(), format!("command: no such program. {hint}"));
    let bare = Error::request("it is wrong");
    assert_eq!((bare.field(), bare.hint(), bare.to_string()), (None, None, "it is wrong".into()));
}

#[test]
fn a_front_names_a_setting_or_drops_its_remedy() {
    let hint = |name: fn(&Setting) -> Option<String>| not_found().reword(name).hint().unwrap();
    assert_eq!(hint(|_| Some("--ro".into())), "Mount its folder with --ro, or link it statically");
    assert_eq!(
        hint(Setting::in_policy),
        "Mount its folder with filesystem.read in a policy, or link it statically"
    );
    assert_eq!(hint(|_| None), "Link it statically");
    let only = Error::request("it is full").with_remedies(Hint::using("Mount one", Setting::Write));
    assert_eq!(only.reword(|_| None).to_string(), "it is full");
}

#[test]
fn rewording_leaves_a_cause_that_looks_like_a_hint() {
    let cause = "cannot run \"x. Fix: use Policy::read or --ro\"";
    assert_eq!(Error::request(cause).reword(|_| Some("other".into())).to_string(), cause);
}

#[test]
fn only_a_layer_that_can_be_waived_offers_that() {
    let error = Error::unavailable(Layer::Cgroup, "it is busy", "wait");
    let hint = "wait, or waive the limits with Builder::without(Layer::Cgroup)";
    assert_eq!((error.cause(), error.hint().unwrap()), ("it is busy", hint.into()));
    assert_eq!(error.to_string(), format!("the cgroup layer cannot be applied: it is busy. Fix: {hint}"));
    assert_eq!(Error::unavailable(Layer::Seccomp, "it is off", "turn it on").hint().unwrap(), "turn it on");
}

#[test]
fn context_goes_before_an_inner_field_and_keeps_the_rest() {
    let error = not_found().with_origin(Origin::Mount).within("cannot clone");
    assert_eq!((error.field(), error.cause()), (None, "cannot clone: command: no such program"));
    assert_eq!((error.hint(), error.origin()), (not_found().hint(), Some(Origin::Mount)));
}

#[test]
fn the_wire_keeps_the_parts_and_a_shortened_error_fits_one_frame() {
    let cross = |error: &Error| {
        let bytes = postcard::to_stdvec(error).unwrap();
        (bytes.len(), postcard::from_bytes::<Error>(&bytes).unwrap())
    };
    let (_, back) = cross(&not_found().with_origin(Origin::Mount));
    assert_eq!((back.field(), back.origin()), (Some("command"), Some(Origin::Mount)));
    assert_eq!(back.reword(|_| None).to_string(), "command: no such program. Link it statically");

    let long = "é".repeat(50_000);
    let remedy = || Hint::using(&long, Setting::AllowHost(long.clone()));
    let huge = Error::request(&long).with_field(&long);
    let huge = huge.with_remedies(remedy().or(remedy()).or(remedy()).or(remedy()));
    assert!(cross(&huge.shortened()).0 < 8 << 10);
}

#[test]
fn json_has_the_code_the_layer_and_the_whole_message() {
    for error in [not_found(), Error::unavailable(Layer::Cgroup, "it is busy", "wait")] {
        let json = serde_json::to_value(&error).unwrap();
        let (code, layer, message) = (error.code(), error.layer(), error.to_string());
        assert_eq!(json, serde_json::json!({"code": code, "layer": layer, "message": message}));
        assert_eq!(serde_json::from_value::<Error>(json).unwrap(), error);
    }
}

#[test]
fn an_error_from_a_sandbox_has_no_control_characters_and_cannot_blame_the_host() {
    let forged = Error::request("a\x1b[2J").with_field("b\n").with_hint("C\r").with_origin(Origin::Mount);
    let error = forged.sanitized();
    assert_eq!((&*error.to_string(), error.origin()), (r"b\n: a\u{1b}[2J. C\r", None));
    let damaged = Error::request("it is damaged").with_origin(Origin::SnapshotArchive);
    assert_eq!(damaged.sanitized().origin(), Some(Origin::SnapshotArchive));
}
