//! The figures that a contestant is judged by.

use stockade::{Case, Command, Judge, Limits, Verdict};

use crate::{MIB, assert_verdicts, case, judge, policy, python, support};

#[tokio::test]
async fn pythons_output_is_buffered() {
    let solution = python("import sys; print(sys.stdout.write_through, sys.stdout.line_buffering)");
    let judgement = judge(Judge::new(solution).cases([case("", "False False")])).await;
    assert_verdicts(&judgement, &[Verdict::Accepted]);
}

#[tokio::test]
async fn peak_rss_leaves_out_files_and_starts_anew_with_each_case() {
    let solution = python(
        "kind = input()
if kind == 'file':
    with open('/tmp/data', 'wb') as file:
        for _ in range(48): file.write(bytes(1 << 20))
kept = b'x' * (48 << 20) if kind == 'heap' else None",
    );
    let judge = Judge::new(solution).cases(["heap", "none", "file"].map(Case::new)).parallel(1);
    let roomy = policy().limits(Limits::new().disk(128 * MIB));
    let judgement = support::stockade().await.judge(&roomy, judge).await.unwrap();
    assert_verdicts(&judgement, &[Verdict::Accepted; 3]);
    let usage = Vec::from_iter(judgement.cases.iter().map(|case| case.result.as_ref().unwrap().usage));
    let is_large = Vec::from_iter(usage.iter().map(|usage| usage.peak_rss_bytes.unwrap() > 40 * MIB));
    assert_eq!(is_large, [true, false, false], "{usage:#?}");
    assert!(usage[2].peak_memory_bytes.unwrap() > 40 * MIB, "{usage:#?}");
}

#[tokio::test]
async fn no_more_cases_run_at_once_than_there_are_cores() {
    let (stockade, policy) = (support::stockade().await, policy());
    let cores = std::thread::available_parallelism().unwrap().get();
    let solution = Command::new("sh").args(["-c", "date +%s%N; sleep 0.05; date +%s%N"]);
    let mut judges = tokio::task::JoinSet::new();
    for _ in 0..4 {
        let judge = Judge::new(solution.clone()).cases(vec![Case::new(""); cores]);
        judges.spawn(stockade.start_judging(&policy, judge).await.unwrap().wait());
    }
    let mut changes = Vec::new();
    for case in judges.join_all().await.into_iter().flat_map(|judgement| judgement.unwrap().cases) {
        let times = case.result.unwrap().stdout.text().into_owned();
        changes.extend(times.lines().map(|time| time.parse::<u128>().unwrap()).zip([1, -1]));
    }
    assert_eq!(changes.len(), 8 * cores);
    changes.sort();
    let running = changes.iter().scan(0, |running: &mut isize, (_, change)| {
        *running += change;
        Some(running.unsigned_abs())
    });
    assert!(running.max().unwrap() <= cores, "{changes:?}");
}

#[tokio::test]
async fn dropping_a_judge_kills_its_cases() {
    let sleeper = support::process::Sleeper::new();
    let judge = Judge::new(Command::new("sh").args(["-c", &sleeper.to_string()])).cases([Case::new("")]);
    let stockade = support::stockade().await;
    let judging = stockade.start_judging(&policy(), judge).await.unwrap();
    support::until("the case runs", || sleeper.count() == 1).await;
    drop(judging);
    support::until("the case is gone", || sleeper.count() == 0).await;
}
