//! `stockade judge`.

mod cases;
mod report;

use std::ffi::{OsStr, OsString};
use std::num::NonZero;
use std::path::{Path, PathBuf};

use cases::CaseFiles;
use clap::{Args, ValueEnum, ValueHint};
use report::Table;
use serde_json::json;
use stockade::{
    Case, Compare, Judge, Judgement, Limits, Manifest, Policy, Program, Result, Stage, Stockade, TestData,
    Verdict,
};

use super::options::{HostOptions, PolicyOptions, find_policy};
use super::signals::Signals;
use crate::console::{self, EXIT_FAILED, StdStream};
use crate::logging::{LogLevel, LogOptions};

const AFTER_HELP: &str = "\
The policy is strict unless you name another. The options for limits hold for the solution alone.

The exit status is 0 if every case is accepted, 1 if not, and 125 if Stockade or the request fails.";
const TESTLIB: &str = "testlib.h";

#[derive(Args)]
#[command(after_help = AFTER_HELP)]
pub struct JudgeCommand {
    /// A source file, or a folder whose entry is named main.*
    #[arg(value_hint = ValueHint::AnyPath)]
    solution: PathBuf,
    /// A folder that holds NAME.in with NAME.ans or NAME.out, also in subfolders
    #[arg(value_hint = ValueHint::DirPath)]
    cases: PathBuf,
    /// The solution's language, if its extension does not tell. NAME@VERSION chooses a version
    #[arg(short, long, value_name = "LANGUAGE")]
    lang: Option<String>,
    /// An option for the solution's compiler, such as -std=c++17
    #[arg(long, value_name = "ARG", allow_hyphen_values = true)]
    compile_arg: Vec<OsString>,
    /// How to compare the output with the answer [default: trim]
    #[arg(long, value_name = "HOW", conflicts_with_all = ["checker", "interactor"])]
    compare: Option<Comparison>,
    /// A program that judges each output, in testlib's convention
    #[arg(long, value_name = "FILE|DIR", value_hint = ValueHint::AnyPath)]
    checker: Option<PathBuf>,
    /// A program that talks to the solution, in testlib's convention
    #[arg(long, value_name = "FILE|DIR", value_hint = ValueHint::AnyPath)]
    interactor: Option<PathBuf>,
    /// Skip the cases after the first that is not accepted
    #[arg(long)]
    stop_on_failure: bool,
    /// Run at most this many cases at once [default: one for each core]
    #[arg(long, value_name = "N")]
    parallel: Option<NonZero<usize>>,
    /// Print one JSON object with every case's result
    #[arg(long)]
    pub json: bool,
    #[command(flatten)]
    policy: PolicyOptions,
    #[command(flatten)]
    host: HostOptions,
    #[command(flatten)]
    log: LogOptions,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Comparison {
    /// Ignore white space at the end of each line and of the whole
    Trim,
    /// Byte by byte
    Exact,
    /// Ignore which white space is between the words
    Tokens,
}

impl JudgeCommand {
    pub async fn execute(self) -> Result<u8> {
        self.log.install(LogLevel::Warn)?;
        let files = cases::find(&self.cases, self.checker.is_none() && self.interactor.is_none())?;
        let (policy, judge) = self.build(&files)?;
        let (mut signals, stockade) = (Signals::watch()?, self.host.builder().build().await?);
        let status = tokio::select! {
            status = self.judge(&stockade, &policy, judge, &files) => status,
            () = signals.next() => Ok(signals.status().unwrap_or(EXIT_FAILED)),
        };
        stockade.shutdown().await;
        status
    }

    fn build(&self, files: &[CaseFiles]) -> Result<(Policy, Judge)> {
        let base = find_policy(self.policy.policy.as_deref().or(Some(OsStr::new("strict"))))?;
        let (base, mut limits) = (self.policy.without_limits(base)?, self.policy.limits()?);
        let own = base.limits_of(Stage::Run);
        let longest =
            files.iter().filter_map(|case| Some(case.answer.as_ref()?.metadata().ok()?.len())).max();
        limits.output = limits.output.or(own.output.max(longest.map(|length| 2 * length.min(1 << 30))));
        // Otherwise the policy's wall time could end a run that is within the CPU time that was asked for.
        limits.timeout =
            limits.timeout.or(own.timeout.max(limits.cpu_time.map(|time| time.saturating_mul(2))));

        let solution = self.lang.iter().fold(Program::load(&self.solution)?, Program::language);
        let solution = solution.compile_args(&self.compile_arg).limits(limits);
        let is_exact = self.compare == Some(Comparison::Exact);
        let data = |path: &Path| if is_exact { TestData::file(path) } else { TestData::text_file(path) };
        let case = |files: &CaseFiles| {
            files.answer.iter().map(|path| data(path)).fold(Case::new(data(&files.input)), Case::expect)
        };
        let mut judge = Judge::new(solution).cases(files.iter().map(case)).compare(match self.compare {
            None | Some(Comparison::Trim) => Compare::Trim,
            Some(Comparison::Exact) => Compare::Exact,
            Some(Comparison::Tokens) => Compare::Tokens,
        });
        let helper = |path: &Option<PathBuf>, flag| {
            path.as_deref().map(with_testlib).transpose().map_err(|error| error.with_field(flag))
        };
        judge = helper(&self.checker, "--checker")?.into_iter().fold(judge, Judge::checker);
        judge = helper(&self.interactor, "--interactor")?.into_iter().fold(judge, Judge::interactor);
        judge = self.parallel.map(NonZero::get).into_iter().fold(judge, Judge::parallel);
        Ok((
            base.limits(wider(own, limits)),
            if self.stop_on_failure { judge.stop_on_failure() } else { judge },
        ))
    }

    async fn judge(
        &self,
        stockade: &Stockade,
        policy: &Policy,
        judge: Judge,
        files: &[CaseFiles],
    ) -> Result<u8> {
        let mut judging =
            stockade.start_judging(policy, judge).await.map_err(|error| in_files(error, files))?;
        let mut table = Table::new(files.iter().map(|case| case.name.as_str()));
        while !self.json
            && let Some(case) = judging.next_case().await
        {
            if let Err(cause) = StdStream::Stdout.write(table.add(case).as_bytes()) {
                return StdStream::Stdout.status_after(cause);
            }
        }
        let judgement = judging.wait().await?;
        let text = if self.json { named_json(&judgement, files)? } else { report::summary(&judgement) };
        console::print_result(StdStream::Stdout, text, (judgement.verdict != Verdict::Accepted).into())
    }
}

/// The policy's limits, raised to the solution's where those are higher. A checker gets these.
fn wider(mut own: Limits, asked: Limits) -> Limits {
    (own.timeout, own.cpu_time) = (own.timeout.max(asked.timeout), own.cpu_time.max(asked.cpu_time));
    (own.memory, own.stack) = (own.memory.max(asked.memory), own.stack.max(asked.stack));
    (own.disk, own.output) = (own.disk.max(asked.disk), own.output.max(asked.output));
    own.processes = own.processes.max(asked.processes);
    own.cpus = if asked.cpus > own.cpus { asked.cpus } else { own.cpus };
    own
}

/// A lone source file gets the `testlib.h` that is beside it.
fn with_testlib(path: &Path) -> Result<Program> {
    let header = path.with_file_name(TESTLIB);
    let is_cpp = path
        .extension()
        .is_some_and(|own| ["cpp", "cc", "cxx"].iter().any(|known| own.eq_ignore_ascii_case(known)));
    match path.file_name().filter(|_| is_cpp && path.is_file() && header.is_file()) {
        Some(name) => {
            Ok(Program::from_files("cpp", name, Manifest::new().copy(path, name).copy(header, TESTLIB)))
        }
        None => Program::load(path),
    }
}

/// Names a case's file, where the library names its place.
fn in_files(error: stockade::Error, files: &[CaseFiles]) -> stockade::Error {
    let index = error
        .field()
        .and_then(|field| field.strip_prefix("cases[")?.split(']').next()?.parse::<usize>().ok());
    match index.and_then(|index| files.get(index)) {
        Some(case) => error.with_field(format!("case {}", case.name)),
        None => error,
    }
}

fn named_json(judgement: &Judgement, files: &[CaseFiles]) -> Result<String> {
    let mut all = json!(judgement);
    for (case, files) in all["cases"].as_array_mut().into_iter().flatten().zip(files) {
        case["name"] = files.name.as_str().into();
    }
    console::json_line(&all)
}
