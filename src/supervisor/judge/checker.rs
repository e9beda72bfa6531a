//! Runs a checker, and reads its verdict or an interactor's in testlib's convention.

use std::ffi::OsString;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use super::compiled::{Compiled, Role};
use crate::wire::PROGRAMS;
use crate::{CaseResult, Error, ErrorCode, ExecOutput, Manifest, Origin, Result, Status, Verdict};

/// testlib's `_wa`, `_pe`, `_dirt` and `_unexpected_eof`.
const REJECTIONS: [i32; 4] = [1, 2, 4, 8];
const MAX_MESSAGE: usize = 1000;

/// What a checker or an interactor is given.
pub(super) struct CaseFiles {
    pub input: Arc<Vec<u8>>,
    pub output: Arc<Vec<u8>>,
    pub answer: Arc<Vec<u8>>,
}

impl CaseFiles {
    pub fn path(name: &str) -> PathBuf {
        Path::new(PROGRAMS).join("case").join(name)
    }

    /// The files, and the arguments that name them.
    pub fn placed(&self) -> (Manifest, [OsString; 3]) {
        let files = [("input", &self.input), ("output", &self.output), ("answer", &self.answer)];
        let add = |all: Manifest, (name, bytes): (&str, &Arc<Vec<u8>>)| {
            all.shared_file(&Self::path(name), bytes.clone())
        };
        (files.into_iter().fold(Manifest::new(), add), files.map(|(name, _)| Self::path(name).into()))
    }
}

pub(super) async fn check(checker: &Compiled, files: &CaseFiles, judged: &mut CaseResult) -> Result<()> {
    let ((placed, args), limits) = (files.placed(), &checker.helper_limits());
    let run = async {
        checker.run(&checker.sandbox(limits, false, &placed).await?, &args, limits, Arc::default()).await
    };
    match run.await {
        Ok(out) => {
            (judged.verdict, judged.message) = verdict_of(checker, Role::Checker, &out, &files.output);
            judged.checker = Some(out);
            Ok(())
        }
        Err(error) => blame(Role::Checker, error, judged),
    }
}

/// Makes an error in starting a checker or an interactor the case's verdict, unless it is the host's.
pub(super) fn blame(role: Role, error: Error, judged: &mut CaseResult) -> Result<()> {
    use ErrorCode::{NotExecutable, NotFound, ProgramNotFound, TooLarge};
    if !matches!(error.code(), NotExecutable | NotFound | ProgramNotFound | TooLarge)
        || matches!(error.origin(), Some(Origin::Mount | Origin::StoppedSandbox))
    {
        return Err(error);
    }
    (judged.verdict, judged.message) =
        (Verdict::CheckerError, Some(format!("the {role} failed: {}", error.cause())));
    Ok(())
}

/// `quotable` is what the solution wrote. A checker that quotes it must not seem to have crashed.
pub(super) fn verdict_of(
    program: &Compiled,
    role: Role,
    out: &ExecOutput,
    quotable: &[u8],
) -> (Verdict, Option<String>) {
    // Some runtimes exit with 1 or 2 after an uncaught exception.
    let has_crashed = || {
        let stderr = out.stderr.text();
        let mut signs = program.language().into_iter().flat_map(|language| language.signs_of_crash(&stderr));
        signs.any(|sign| !quotable.windows(sign.len()).any(|part| part == sign.as_bytes()))
    };
    let said = Some(said(out)).filter(|said| !said.is_empty());
    match out.status {
        _ if out.success() => (Verdict::Accepted, said),
        Status::Exited if REJECTIONS.contains(&out.exit_code) && !has_crashed() => {
            (Verdict::WrongAnswer, said)
        }
        _ => (Verdict::CheckerError, Some(format!("the {role} failed: {}", explanation(out)))),
    }
}

/// Why a program failed, and what it said.
pub(super) fn explanation(out: &ExecOutput) -> String {
    let why = out
        .notes
        .first()
        .map_or_else(|| format!("it exited with {}", out.exit_code), |note| note.text.clone());
    match said(out) {
        said if said.is_empty() => why,
        said => format!("{why}, and said: {said}"),
    }
}

fn said(out: &ExecOutput) -> String {
    let mut stream = if out.stderr.written() > 0 { &out.stderr } else { &out.stdout }.clone();
    stream.cut_to(MAX_MESSAGE);
    stream.text().trim().into()
}
