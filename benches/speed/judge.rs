//! A judge's cases per second, and the cost of talking to an interactor.

use std::process::Stdio;
use std::time::Duration;

use stockade::{Case, Command, Judge, Policy, Verdict};

use crate::contenders::{Library, TRUE, bubblewrap, command, finish};
use crate::rounds::{Contender, Rounds};
use crate::support::public_folder;

const CASES: usize = 200;
const ROUNDS: Rounds = Rounds { rounds: 11, runs_per_turn: 1, pause: Duration::ZERO };

/// With an argument it asks 5,000 questions. Without one it answers them.
const TALKER: &str = r#"
#include <stdio.h>
int main(int count, char **args) {
    for (int turn = 0, heard; turn < 5000; turn++) {
        if (count > 1) printf("%d\n", turn), fflush(stdout);
        if (scanf("%d", &heard) != 1 || heard != turn) return 1;
        if (count == 1) printf("%d\n", heard), fflush(stdout);
    }
}"#;

impl Library {
    fn judge(&self, policy: &Policy, judge: Judge) {
        let judgement = self.runtime.block_on(self.stockade.judge(policy, judge)).unwrap();
        assert_eq!(judgement.verdict, Verdict::Accepted, "{judgement:#?}");
    }
}

pub fn cases() {
    let (library, policy) = (Library::new(|builder| builder), Policy::named("strict").unwrap());
    let cores = std::thread::available_parallelism().unwrap().get();
    for at_once in [1, cores] {
        let judge = |solution: Command| {
            library.judge(
                &policy,
                Judge::new(solution).cases(vec![Case::new("").expect(""); CASES]).parallel(at_once),
            );
        };
        let starts = || (0..CASES / at_once).for_each(|_| finish(&mut command(&bubblewrap())));
        let mut contenders: [Contender<'_>; 3] = [
            (
                "bubblewrap",
                Box::new(|| std::thread::scope(|scope| (0..at_once).for_each(|_| _ = scope.spawn(starts)))),
            ),
            ("trivial cases", Box::new(|| judge(Command::new(TRUE)))),
            ("cases that write a file", Box::new(|| judge(Command::new("/usr/bin/touch").arg("file")))),
        ];
        ROUNDS.compare(&format!("{CASES} runs, {at_once} at once"), 1, &mut contenders);
    }
}

pub fn interactor() {
    let folder = public_folder();
    let [source, talker] = ["talker.c", "talker"].map(|name| folder.path().join(name).display().to_string());
    std::fs::write(&source, TALKER).unwrap();
    finish(&mut command(&["cc", "-O2", "-o", &talker, &source]));

    let bare = || {
        let mut answers = command(&[&talker]).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (input, output) = (answers.stdout.take().unwrap(), answers.stdin.take().unwrap());
        finish(command(&[&talker, "ask"]).stdin(input).stdout(output));
        assert!(answers.wait().unwrap().success());
    };
    let library = Library::new(|builder| builder);
    let policy = Policy::named("strict").unwrap().read(folder.path());
    let judge = Judge::new(Command::new(&talker)).cases([Case::new("")]).interactor(Command::new(&talker));
    let mut contenders: [Contender<'_>; 2] = [
        ("bare pipes", Box::new(bare)),
        ("a case with an interactor", Box::new(|| library.judge(&policy, judge.clone()))),
    ];
    Rounds { rounds: 31, ..ROUNDS }.compare("5,000 exchanges", 1, &mut contenders);
}
