//! An interactor and a solution talk directly, and whichever failed first is at fault.

use std::time::Duration;

use stockade::Verdict::*;
use stockade::{Case, Command, Judge, Limits};

use crate::{assert_says, assert_verdicts, case, judge, python};

/// The solution guesses the number in the case's input, in at most 11 tries.
const GUESSING: &str = "
import sys
secret = int(open(sys.argv[1]).read())
for tries in range(1, 12):
    line = sys.stdin.readline()
    if not line.strip().isdigit(): sys.exit('no guess')
    guess = int(line)
    print('=' if guess == secret else '<' if secret < guess else '>', flush=True)
    if guess == secret:
        open(sys.argv[2], 'w').write(str(tries))
        sys.exit()
sys.exit('too many tries')";

/// Its argument names a mistake.
const SEARCH: &str = "
import os, sys, time
mistake, low, high = sys.argv[1], 1, 1000
if mistake == 'crash': os.abort()
if mistake == 'quit': sys.exit()
while True:
    guess = low if mistake == 'slow' else (low + high) // 2
    print(guess, flush=mistake != 'buffer')
    reply = sys.stdin.buffer.readline().strip()
    if reply == b'=': sys.exit(mistake == 'code')
    low, high = (low, guess - 1) if reply == b'<' else (guess + 1, high)";

#[tokio::test]
async fn each_mistake_of_a_solution_gets_its_own_verdict() {
    let mistakes = [
        ("none", Accepted),
        ("slow", WrongAnswer),
        ("quit", WrongAnswer),
        ("crash", RuntimeError),
        ("code", RuntimeError),
        ("buffer", TimeLimit),
    ];
    let cases = mistakes.map(|(mistake, verdict)| {
        let case = Case::new("777").args([mistake]);
        if verdict == TimeLimit { case.limits(Limits::new().timeout(Duration::from_secs(1))) } else { case }
    });
    let judgement = judge(Judge::new(python(SEARCH)).cases(cases).interactor(python(GUESSING))).await;
    assert_verdicts(&judgement, &mistakes.map(|(_, verdict)| verdict));
    assert_says(&judgement.cases[1].message, "too many tries");
    let first = &judgement.cases[0];
    assert!(first.result.as_ref().unwrap().success() && first.interactor.as_ref().unwrap().success());
}

#[tokio::test]
async fn a_checker_gets_the_file_that_the_interactor_wrote() {
    let checker = Command::new("sh").args(["-c", r#"cmp -s "$1" "$2""#]);
    let cases = [case("500", "1"), case("250", "1")];
    let judge = Judge::new(python(SEARCH).args(["none"])).cases(cases).interactor(python(GUESSING));
    assert_verdicts(&crate::judge(judge.checker(checker)).await, &[Accepted, WrongAnswer]);
}

#[tokio::test]
async fn an_interactor_that_crashes_or_hangs_is_a_checker_error() {
    let second = Limits::new().timeout(Duration::from_secs(1));
    // Each case's input is the interactor's script.
    let cases = ["kill -SEGV $$", "exit 3", "exec sleep 600"].map(Case::new);
    let solution = Command::new("sh").args(["-c", "read line"]).limits(second);
    let judgement =
        judge(Judge::new(solution).cases(cases).interactor(Command::new("sh").limits(second))).await;
    assert_verdicts(&judgement, &[CheckerError; 3]);
}
