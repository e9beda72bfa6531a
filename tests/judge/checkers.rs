//! A checker decides, in testlib's convention, and its own failure is never the solution's.

use std::time::Duration;

use stockade::Verdict::*;
use stockade::{Command, Judge, Limits, Program};

use crate::{MIB, assert_says, assert_verdicts, case, judge, python};

#[tokio::test]
async fn a_checker_gets_the_input_the_output_and_the_answer() {
    let checker = python(
        "import sys
scale, found, wanted = (float(open(path).read()) for path in sys.argv[1:])
print(f'{found} for {wanted} at {scale}', file=sys.stderr)
sys.exit(abs(found - wanted) > 0.01)",
    );
    let cases = [case("1", "0.333"), case("2", "0.5")];
    let judgement = judge(Judge::new(python("print(int(input()) / 3)")).cases(cases).checker(checker)).await;
    assert_verdicts(&judgement, &[Accepted, WrongAnswer]);
    assert_says(&judgement.cases[1].message, "0.6666666666666666 for 0.5 at 2.0");
}

#[tokio::test]
async fn only_testlibs_rejections_are_the_solutions_fault() {
    // Each case's input is the checker's script.
    let limits = Limits::new().timeout(Duration::from_secs(3)).memory(32 * MIB).output(4096);
    let scripts = [
        ("exit 0", Accepted),
        ("exit 1", WrongAnswer),
        ("exit 2", WrongAnswer),
        ("exit 3", CheckerError),
        ("kill -SEGV $$", CheckerError),
        ("exec sleep 600", CheckerError),
        ("exec tail /dev/zero", CheckerError),
    ];
    let cases = scripts.map(|(script, _)| case(script, ""));
    let checker = Command::new("sh").limits(limits);
    let judgement = judge(Judge::new(Command::new("true")).cases(cases).checker(checker)).await;
    assert_verdicts(&judgement, &scripts.map(|(_, verdict)| verdict));
}

#[tokio::test]
async fn a_checker_that_does_not_compile_or_is_missing_is_a_checker_error() {
    let with = |checker: stockade::Task| {
        judge(Judge::new(Command::new("true")).cases([case("", "")]).checker(checker))
    };
    let broken = with(Program::new("c", "int main( {").into()).await;
    assert_eq!(broken.verdict, CheckerError);
    assert_says(&broken.message, "the checker did not compile");
    assert_verdicts(&with(Command::new("no-such-checker").into()).await, &[CheckerError]);
}

#[tokio::test]
async fn a_solution_that_failed_keeps_its_verdict_and_is_not_checked() {
    let judgement =
        judge(Judge::new(Command::new("false")).cases([case("", "")]).checker(Command::new("true"))).await;
    assert_verdicts(&judgement, &[RuntimeError]);
    assert!(judgement.cases[0].checker.is_none());
}

#[tokio::test]
async fn a_checker_that_changed_is_compiled_again() {
    let stockade = crate::support::stockade().await;
    for (code, verdict) in [("0", Accepted), ("1", WrongAnswer), ("0", Accepted)] {
        let checker =
            Program::new("c", "int main() { return CODE; }").compile_args([format!("-DCODE={code}")]);
        let judge = Judge::new(Command::new("true")).cases([case("", "")]).checker(checker);
        assert_verdicts(&stockade.judge(&crate::policy(), judge).await.unwrap(), &[verdict]);
    }
}

#[tokio::test]
async fn a_solution_cannot_make_a_checker_that_quotes_it_fail() {
    let checker = python("import sys; sys.exit(2 * f'found {open(sys.argv[2]).read()}')");
    let cases =
        ["x\n  File \"a\", line 1\n".into(), "x".repeat(1_000_000)].map(|output: String| case(&output, ""));
    assert_verdicts(
        &judge(Judge::new(Command::new("cat")).cases(cases).checker(checker)).await,
        &[WrongAnswer; 2],
    );
}

#[tokio::test]
async fn an_uncaught_exception_that_exits_with_1_is_a_checker_error() {
    let crashes = [("ruby", "raise 'fault'"), ("lua", "error('fault')"), ("javascript", "null.fault")];
    for (language, code) in crashes.into_iter().filter(|(language, _)| crate::support::has_language(language))
    {
        let judge =
            Judge::new(Command::new("true")).cases([case("", "")]).checker(Program::new(language, code));
        let judgement = crate::judge(judge).await;
        assert_verdicts(&judgement, &[CheckerError]);
        assert_eq!(judgement.cases[0].checker.as_ref().unwrap().exit_code, 1, "{language}");
    }
}
