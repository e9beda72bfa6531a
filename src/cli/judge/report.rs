//! The table of verdicts, a row at a time.

use std::collections::BTreeMap;

use stockade::{CaseResult, ExecOutput, Judgement, Verdict};

use crate::console::escape;

const MAX_DETAIL: usize = 200;
/// Words in the line of stderr that says why a program failed.
const FAULTS: [&str; 4] = ["Error", "Exception", "overflow", "panicked"];

/// Holds a case back until those before it have been shown.
pub struct Table {
    names: Vec<String>,
    width: usize,
    waiting: BTreeMap<usize, CaseResult>,
    shown: usize,
}

impl Table {
    pub fn new<'n>(names: impl Iterator<Item = &'n str>) -> Self {
        let names = Vec::from_iter(names.map(escape));
        let width = names.iter().map(|name| name.chars().count()).fold("CASE".len(), usize::max);
        Self { names, width, waiting: BTreeMap::new(), shown: 0 }
    }

    /// The rows that can be shown now.
    pub fn add(&mut self, case: CaseResult) -> String {
        self.waiting.insert(case.index, case);
        let mut rows = String::new();
        while let Some(case) = self.waiting.remove(&self.shown) {
            if self.shown == 0 {
                rows += &self.row(["CASE", "VERDICT", "CPU", "MEMORY", ""]);
            }
            let usage = case.result.as_ref().map(|out| out.usage);
            let cpu = usage.and_then(|usage| usage.cpu).map(|cpu| format!("{} ms", cpu.as_millis()));
            let memory = usage
                .and_then(|usage| usage.peak_rss_bytes)
                .map(|bytes| format!("{:.1} MiB", bytes as f64 / 1_048_576.0));
            let [cpu, memory] = [cpu, memory].map(|cell| cell.unwrap_or_else(|| "-".into()));
            rows += &self.row([&self.names[case.index], case.verdict.name(), &cpu, &memory, &detail(&case)]);
            self.shown += 1;
        }
        rows
    }

    fn row(&self, [name, verdict, cpu, memory, detail]: [&str; 5]) -> String {
        format!("{name:0$}  {verdict:13}  {cpu:>8}  {memory:>10}  {detail}", self.width).trim_end().to_owned()
            + "\n"
    }
}

fn detail(case: &CaseResult) -> String {
    let failure = |out: &ExecOutput| {
        let why = out
            .notes
            .first()
            .map_or_else(|| format!("exited with {}", out.exit_code), |note| note.text.clone());
        let stderr = out.stderr.text();
        let lines =
            || stderr.lines().filter(|line| !line.trim().is_empty() && !line.starts_with([' ', '\t']));
        let names_fault = |line: &&str| FAULTS.iter().any(|word| line.contains(word));
        match lines().rfind(names_fault).or_else(|| lines().next_back()) {
            _ if case.verdict == Verdict::OutputLimit && out.stderr.written() > out.stdout.written() => {
                format!("{why} on stderr")
            }
            _ if out.signal == Some(libc::SIGSEGV) => format!("{why}. Deep recursion needs a larger --stack"),
            Some(line) if case.verdict == Verdict::RuntimeError => format!("{why}: {line}"),
            _ => why,
        }
    };
    let text = match case.verdict {
        Verdict::Accepted => return String::new(),
        _ => case
            .message
            .clone()
            .or_else(|| case.result.as_ref().filter(|out| !out.success()).map(failure))
            .unwrap_or_default(),
    };
    let text = escape(&Vec::from_iter(text.lines().map(str::trim)).join(" "));
    match text.len() {
        ..=MAX_DETAIL => text,
        _ => {
            let (start, end) = (
                text.floor_char_boundary(MAX_DETAIL / 2),
                text.ceil_char_boundary(text.len() - MAX_DETAIL / 2),
            );
            format!("{}…{}", &text[..start], &text[end..])
        }
    }
}

/// Why no case ran, if none did, and then the verdict.
pub fn summary(judgement: &Judgement) -> String {
    let compile = judgement.compile.as_ref().filter(|_| judgement.verdict == Verdict::CompileError);
    let diagnostics = compile.map(|out| out.stderr.text().into_owned());
    let notes = compile.into_iter().flat_map(|out| &out.notes).map(|note| note.text.as_str());
    let lines = diagnostics.iter().chain(&judgement.message).flat_map(|text| text.lines()).chain(notes);
    let count = |verdict| judgement.cases.iter().filter(|case| case.verdict == verdict).count();
    let skipped = match count(Verdict::Skipped) {
        0 => String::new(),
        skipped => format!(", {skipped} skipped"),
    };
    let (verdict, accepted, all) =
        (judgement.verdict.name(), count(Verdict::Accepted), judgement.cases.len());
    String::from_iter(lines.map(|line| escape(&line.replace('\t', "    ")) + "\n"))
        + &format!("{verdict}: {accepted} of {all} accepted{skipped}\n")
}
