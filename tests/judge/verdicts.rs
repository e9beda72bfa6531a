//! Each verdict in the four languages that contests use most, and how cases are compared and ordered.

use std::time::Duration;

use stockade::Verdict::*;
use stockade::{Case, Compare, Judge, Limits, Program};

use crate::support::{self, has_language};
use crate::{MIB, assert_says, assert_verdicts, case, judge, policy, python};

/// Each does what the first word of its input says. Without one it crashes, as a faulty checker would.
const CPP: &str = r#"
#include <cstdio>
#include <cstring>
#include <vector>
int main() {
    char word[16];
    if (scanf("%15s", word) != 1) throw 1;
    if (!strcmp(word, "spin")) for (volatile int i = 0;; i = 1) {}
    if (!strcmp(word, "grow")) for (std::vector<std::vector<char>> all;;) all.emplace_back(8 << 20, 1);
    if (!strcmp(word, "flood")) for (;;) puts("0123456789");
    if (!strcmp(word, "crash")) return std::vector<int>().at(1);
    puts(word);
}"#;

const PYTHON: &str = "
word, kept = input(), []
while word == 'spin': pass
while word == 'grow': kept.append(b'x' * (8 << 20))
while word == 'flood': print('0123456789')
if word == 'crash': kept[1]
print(word)";

const JAVA: &str = r#"
import java.util.*;
public class Main {
    public static void main(String[] args) {
        String word = new Scanner(System.in).next();
        List<byte[]> kept = new ArrayList<>();
        while (word.equals("spin")) {}
        while (word.equals("grow")) { byte[] more = new byte[8 << 20]; Arrays.fill(more, (byte) 1); kept.add(more); }
        while (word.equals("flood")) System.out.println("0123456789");
        if (word.equals("crash")) kept.get(1);
        System.out.println(word);
    }
}"#;

const CSHARP: &str = r#"
using System;
using System.Collections.Generic;
var word = Console.ReadLine().Trim();
var kept = new List<byte[]>();
while (word == "spin") {}
while (word == "grow") { var more = new byte[8 << 20]; Array.Fill(more, (byte)1); kept.Add(more); }
while (word == "flood") Console.WriteLine("0123456789");
if (word == "crash") Console.WriteLine(kept[1]);
Console.WriteLine(word);"#;

async fn each_verdict(language: &str, code: &str) {
    if !has_language(language) {
        return;
    }
    let (program, limits) = (Program::new(language, code), Limits::new());
    let cases = [
        case("right", "right"),
        case("wrong", "right"),
        case("spin", "").limits(limits.cpu_time(Duration::from_millis(700))),
        case("grow", "").limits(limits.memory(128 * MIB)),
        case("flood", "").limits(limits.output(4096)),
        case("crash", "crash"),
    ];
    let all = judge(Judge::new(program.clone()).cases(cases)).await;
    assert_verdicts(&all, &[Accepted, WrongAnswer, TimeLimit, MemoryLimit, OutputLimit, RuntimeError]);
    assert_eq!(all.verdict, WrongAnswer);
    assert_says(&all.cases[1].message, r#"line 1: expected "right", found "wrong""#);

    let broken = judge(Judge::new(Program::new(language, "int (")).cases([case("", "")])).await;
    assert_eq!(broken.verdict, CompileError);
    assert_verdicts(&broken, &[Skipped]);
    let compile = broken.compile.unwrap();
    assert!(compile.stdout.written() + compile.stderr.written() > 0, "{compile:#?}");

    // Python and Java exit with 1 after an exception, which is also how a checker rejects.
    let checked = judge(Judge::new(python("")).cases([case("", "")]).checker(program)).await;
    assert_verdicts(&checked, &[CheckerError]);
}

#[tokio::test]
async fn each_verdict_in_cpp() {
    each_verdict("cpp", CPP).await;
}

#[tokio::test]
async fn each_verdict_in_python() {
    each_verdict("python", PYTHON).await;
}

#[tokio::test]
async fn python_that_is_not_in_its_encoding_does_not_compile() {
    let sources: [(&[u8], _); 3] = [
        (b"# Jos\xe9\n", CompileError),
        (b"# coding: latin-1\n# Jos\xe9\n", Accepted),
        (b"\xef\xbb\xbfpass", Accepted),
    ];
    for (source, verdict) in sources {
        assert_eq!(
            judge(Judge::new(Program::new("python", source)).cases([case("", "")])).await.verdict,
            verdict
        );
    }
}

#[tokio::test]
async fn each_verdict_in_java() {
    each_verdict("java", JAVA).await;
}

#[tokio::test]
async fn each_verdict_in_csharp() {
    each_verdict("csharp", CSHARP).await;
}

fn cat() -> stockade::Command {
    stockade::Command::new("cat")
}

#[tokio::test]
async fn each_comparison_ignores_only_what_it_says() {
    let outputs = ["1 2\n3\n", "1 2 \r\n3\n\n", "1\n2 3", " 1 2\n3\n", "1 2\n3 4\n", "12\n3\n", ""];
    let (yes, no) = (Accepted, WrongAnswer);
    for (compare, expected) in [
        (Compare::Exact, [yes, no, no, no, no, no, no]),
        (Compare::Trim, [yes, yes, no, no, no, no, no]),
        (Compare::Tokens, [yes, yes, yes, yes, no, no, no]),
    ] {
        let cases = outputs.map(|output| case(output, "1 2\n3\n"));
        assert_verdicts(&judge(Judge::new(cat()).cases(cases).compare(compare)).await, &expected);
    }
}

#[tokio::test]
async fn cases_stream_in_order_and_stop_at_the_first_failure() {
    let cases = (0..20).map(|index| case("a", if index % 5 == 4 { "b" } else { "a" }));
    let judge = Judge::new(cat()).cases(cases).stop_on_failure();
    let mut judging = support::stockade().await.start_judging(&policy(), judge).await.unwrap();
    let mut streamed = Vec::new();
    while let Some(case) = judging.next_case().await {
        streamed.push(case.index);
    }
    assert_eq!(streamed, [0, 1, 2, 3, 4]);
    let expected = [&[Accepted; 4][..], &[WrongAnswer], &[Skipped; 15]].concat();
    assert_verdicts(&judging.wait().await.unwrap(), &expected);
}

#[tokio::test]
async fn compile_args_reach_the_compiler_and_a_case_adds_its_arguments() {
    let code =
        "#include <stdio.h>\nint main(int n, char **v) { printf(\"%d %s %s\", JUDGE, v[1], v[n - 1]); }";
    let solution = Program::new("c", code).compile_args(["-DJUDGE=7"]).args(["own"]);
    let cases = [case("", "7 own own"), case("", "7 own more").args(["more"])];
    assert_verdicts(&judge(Judge::new(solution).cases(cases)).await, &[Accepted; 2]);
}

#[tokio::test]
async fn a_solution_that_sleeps_is_over_its_time_limit() {
    let sleeping = Case::new("").limits(Limits::new().timeout(Duration::from_millis(200)));
    let judgement = judge(Judge::new(stockade::Command::new("sleep").arg("600")).cases([sleeping])).await;
    assert_verdicts(&judgement, &[TimeLimit]);
}

#[tokio::test]
async fn all_of_a_large_output_is_judged_although_only_its_start_is_kept() {
    let data = "0123456789abcde\n".repeat(1 << 16);
    let wrong = format!("{}!\n", &data[..data.len() - 2]);
    let cases = (0..40).map(|index| case(&data, if index == 39 { &wrong } else { &data }));
    let policy = policy().limits(Limits::new().output(2 * MIB));
    let judgement = support::stockade().await.judge(&policy, Judge::new(cat()).cases(cases)).await.unwrap();
    let verdicts = Vec::from_iter(judgement.cases.iter().map(|case| case.verdict));
    assert_eq!(verdicts, [&[Accepted; 39][..], &[WrongAnswer]].concat());
    assert_says(&judgement.cases[39].message, "line 65536");
    let kept = judgement.cases.iter().map(|case| case.result.as_ref().unwrap().stdout.bytes().len() as u64);
    assert!((15 * MIB..=16 * MIB).contains(&kept.sum()));
}
