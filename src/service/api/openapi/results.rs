//! Schemas for the library's result types, which do not derive them so that utoipa stays out of the public
//! API. A test compares these with the real JSON.

#![expect(dead_code, reason = "only their schemas are used")]

use utoipa::ToSchema;

use crate::service::api::job::Encoding;

/// What a job did.
#[derive(ToSchema)]
pub(crate) struct ExecOutput {
    /// `exited`, `signaled`, `timed_out`, `cpu_limit`, `memory_limit`, `output_limit` or `cancelled`.
    status: String,
    /// The step that ended the job: `install`, `compile` or `run`.
    stage: String,
    /// The guest's own, 128+N for signal N, 137 for a limit, or 124 for a timeout.
    exit_code: i32,
    #[schema(required)]
    signal: Option<i32>,
    timed_out: bool,
    /// Past the `output` limit, the first and the last half.
    stdout: String,
    stderr: String,
    encoding: Encoding,
    /// All that was written, kept or not.
    stdout_bytes: u64,
    stderr_bytes: u64,
    stdout_truncated: bool,
    stderr_truncated: bool,
    duration_ms: f64,
    usage: Usage,
    /// Any of `memory`, `processes`, `disk` and `output`, fatal or not.
    limits_hit: Vec<String>,
    denials: Vec<Denial>,
    /// Only under a policy that has some.
    #[schema(nullable = false)]
    secrets: Option<Vec<SecretUse>>,
    notes: Vec<Note>,
    enforced: Enforced,
    /// The compile stage's own result, after it succeeded.
    #[schema(no_recursion, nullable = false)]
    compile: Option<Box<ExecOutput>>,
    /// The id of the background process that holds what it left running, under `background = "keep"`.
    #[schema(nullable = false)]
    background: Option<String>,
}

/// What a judge found.
#[derive(ToSchema)]
pub(crate) struct Judgement {
    /// That of the first case that was not accepted, unless no case could run.
    verdict: String,
    /// Why no case could run.
    #[schema(required)]
    message: Option<String>,
    #[schema(required)]
    compile: Option<ExecOutput>,
    cases: Vec<CaseResult>,
}

#[derive(ToSchema)]
struct CaseResult {
    /// Its place among the cases, from 0.
    index: usize,
    /// `accepted`, `wrong_answer`, `time_limit`, `memory_limit`, `output_limit`, `runtime_error`, `checker_error` or
    /// `skipped`. Only a judgement has `compile_error`.
    verdict: String,
    /// The first difference, or what the checker or the interactor said. It can quote the expected output.
    #[schema(required)]
    message: Option<String>,
    /// What the solution did, if it ran.
    #[schema(required)]
    result: Option<ExecOutput>,
    #[schema(nullable = false)]
    checker: Option<ExecOutput>,
    #[schema(nullable = false)]
    interactor: Option<ExecOutput>,
}

/// A figure that cannot be measured is null.
#[derive(ToSchema)]
struct Usage {
    #[schema(required)]
    cpu_ms: Option<f64>,
    #[schema(required)]
    peak_memory_bytes: Option<u64>,
    /// Of its largest process, without the page cache of the files that it read and wrote.
    peak_rss_bytes: Option<u64>,
}

/// Something that the guest tried and was refused.
#[derive(ToSchema)]
struct Denial {
    kind: String,
    name: String,
    count: u64,
}

/// How often the proxy put one of the operator's secrets in a request.
#[derive(ToSchema)]
struct SecretUse {
    /// The variable that holds its placeholder.
    name: String,
    uses: u64,
}

/// A limit, a refusal or a signal that may explain a failure.
#[derive(ToSchema)]
struct Note {
    /// One line, such as `timed out after 30s`. The words can change.
    text: String,
    /// What governs it in a policy: a limit's key, `syscalls` or `network`.
    #[schema(required)]
    key: Option<String>,
    /// The stage whose limit it is.
    stage: String,
    /// How to work within the limit, for a model or anyone else who cannot change the policy.
    #[schema(required)]
    advice: Option<String>,
}

/// The layers that were applied. A waived one is null.
#[derive(ToSchema)]
pub(in crate::service::api) struct Enforced {
    namespaces: Vec<String>,
    #[schema(required)]
    landlock_abi: Option<u32>,
    seccomp: bool,
    #[schema(required)]
    cgroup: Option<String>,
    /// The digest of the image that was the root.
    #[schema(nullable = false)]
    image: Option<String>,
    /// `id_range` or `one_id`, if the guest was root inside its image.
    #[schema(nullable = false)]
    root_inside: Option<String>,
}

/// What a cell did. The guest chooses `value`, `displays`, `error` and `files`, as it does its streams.
#[derive(ToSchema)]
pub(crate) struct CellOutput {
    /// `ok`, `error`, `timed_out`, `cpu_limit`, `memory_limit`, `output_limit` or `died`.
    status: String,
    stdout: String,
    stderr: String,
    /// The last expression.
    #[schema(required)]
    value: Option<Rich>,
    /// Figures, and what was passed to `display()`.
    displays: Vec<Rich>,
    #[schema(required)]
    error: Option<Exception>,
    /// Those that it made or changed, relative to the workspace.
    files: Vec<String>,
    /// Whether anything was cut short or left out to fit a limit.
    truncated: bool,
    /// The interpreter ended during this cell or since the one before, so earlier variables are gone.
    state_lost: bool,
    /// The interpreter's, if it ended during this cell.
    #[schema(required)]
    exit_code: Option<i32>,
    duration_ms: f64,
    limits_hit: Vec<String>,
    denials: Vec<Denial>,
    /// Only under a policy that has some.
    #[schema(nullable = false)]
    secrets: Option<Vec<SecretUse>>,
    notes: Vec<Note>,
}

/// A value in each form that it offers.
#[derive(ToSchema)]
struct Rich {
    text: String,
    html: Option<String>,
    markdown: Option<String>,
    latex: Option<String>,
    svg: Option<String>,
    /// As text.
    json: Option<String>,
    /// In base64.
    png: Option<String>,
    /// In base64.
    jpeg: Option<String>,
}

#[derive(ToSchema)]
struct Exception {
    name: String,
    message: String,
    /// As Python prints it.
    traceback: String,
    /// Outermost first.
    frames: Vec<Frame>,
}

#[derive(ToSchema)]
struct Frame {
    file: String,
    line: u32,
    function: String,
    code: String,
}
