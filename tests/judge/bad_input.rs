//! A judge whose verdicts could not be trusted is refused before any case runs.

use stockade::{Case, Command, ErrorCode, Judge, Limits, Program, TestData};

use crate::{MIB, case, policy, python, support};

#[tokio::test]
async fn each_refusal_names_its_field() {
    let (stockade, folder) = (support::stockade().await, support::public_folder());
    let sparse = folder.path().join("huge.in");
    std::fs::File::create(&sparse).unwrap().set_len(257 * MIB).unwrap();
    let with = |case: Case| Judge::new(Command::new("cat")).cases([Case::new(""), case]);
    let small = Limits::new().output(4);
    for (judge, code, field) in [
        (Judge::new(python("")), ErrorCode::InvalidRequest, "cases"),
        (with(Case::new("")).cases(vec![Case::new(""); Judge::MAX_CASES]), ErrorCode::TooLarge, "cases"),
        (with(Case::new(TestData::file(&sparse))), ErrorCode::TooLarge, "cases[1].stdin"),
        (with(Case::new(TestData::file(folder.path().join("no")))), ErrorCode::NotFound, "cases[1].stdin"),
        (with(case("", "too long").limits(small)), ErrorCode::InvalidRequest, "cases[1].expected_output"),
        (with(Case::new("").args(["a\0b"])), ErrorCode::InvalidRequest, "cases[1].args"),
        (with(Case::new("")).checker(python("").stdin("x")), ErrorCode::InvalidRequest, "checker.stdin"),
        (
            with(Case::new("")).interactor(python("").merge_output()),
            ErrorCode::InvalidRequest,
            "interactor.merge_output",
        ),
    ] {
        let error = stockade.judge(&policy(), judge).await.unwrap_err();
        assert_eq!((error.code(), error.field()), (code, Some(field)), "{error}");
    }
    let wider = with(Case::new("").limits(Limits::new().memory(1 << 40)));
    let error = stockade.judge(&policy(), wider).await.unwrap_err();
    assert!(error.field().unwrap().starts_with("cases[1].limits"), "{error}");
    let uncompiled = Judge::new(Program::new("bash", "").compile_args(["-O2"])).cases([Case::new("")]);
    assert_eq!(stockade.judge(&policy(), uncompiled).await.unwrap_err().field(), Some("compile_args"));
}
