//! Shows a stored job as Judge0 shows a submission.

use axum::http::StatusCode;
use serde::Deserialize;
use serde_json::{Map, Value, json};
use stockade::Verdict;

use super::submission::Submission;
use super::tables::{self, MULTI_FILE, Status};
use crate::logging::timestamp;
use crate::service::api::job::Encoding;
use crate::service::api::offload;
use crate::service::failure::{ApiResult, Failure};
use crate::service::jobs::{JobInfo, JobState};
use crate::service::{Service, internal_error};

const DEFAULT_FIELDS: &str = "stdout,time,memory,stderr,token,compile_output,message,status";
/// These are kept in base64.
const TEXTS: [&str; 7] =
    ["source_code", "stdin", "expected_output", "stdout", "stderr", "compile_output", "message"];

/// The parts of a judgement's JSON that Judge0 has a place for.
#[derive(Deserialize)]
struct Judgement {
    verdict: Verdict,
    compile: Option<Run>,
    cases: Vec<CaseResult>,
}

#[derive(Deserialize)]
struct CaseResult {
    result: Option<Run>,
}

#[derive(Deserialize)]
struct Run {
    exit_code: i32,
    signal: Option<i32>,
    stdout: String,
    stderr: String,
    duration_ms: f64,
    usage: Usage,
    notes: Vec<Note>,
}

#[derive(Deserialize)]
struct Usage {
    cpu_ms: Option<f64>,
    peak_rss_bytes: Option<u64>,
}

#[derive(Deserialize)]
struct Note {
    text: String,
}

/// The job's id, as a UUID is written.
pub(super) fn token(id: &str) -> String {
    [0..8, 8..12, 12..16, 16..20, 20..32].map(|part| id.get(part).unwrap_or_default()).join("-")
}

/// `None` if it has been removed meanwhile. `fields` are separated by commas, and `*` is all.
pub(super) async fn show(
    service: &Service,
    job: &JobInfo,
    fields: Option<&str>,
    encoding: Encoding,
) -> ApiResult<Option<Value>> {
    let store = &service.state.jobs.store;
    let result = if job.state.has_ended() { store.result(job).await? } else { None };
    let Some(request) = store.request(job).await? else { return Ok(None) };
    offload::if_large(job.bytes.try_into().unwrap_or(usize::MAX), || {
        let all = all_fields(service, job, &request, result.as_deref());
        let all = all.map_err(|cause| internal_error("read a stored submission", cause))?;
        select(all, fields.filter(|fields| !fields.is_empty()).unwrap_or(DEFAULT_FIELDS), encoding).map(Some)
    })
}

fn all_fields(
    service: &Service,
    job: &JobInfo,
    request: &[u8],
    result: Option<&[u8]>,
) -> serde_json::Result<Map<String, Value>> {
    let submission: Submission = serde_json::from_slice(request)?;
    let language = submission.language_id.and_then(|id| tables::language(service, id));
    let mut all = json!(submission);
    for name in [
        "stdout",
        "stderr",
        "compile_output",
        "message",
        "exit_code",
        "exit_signal",
        "time",
        "wall_time",
        "memory",
    ] {
        all[name] = Value::Null;
    }
    let status = match (job.state, result) {
        (JobState::Queued, _) => Status::InQueue,
        (JobState::Running, _) => Status::Processing,
        (JobState::Finished, Some(result)) => {
            let is_compiled =
                language.as_ref().is_none_or(|it| it.id == MULTI_FILE || it.language.is_compiled());
            add_outcome(&mut all, serde_json::from_slice(result)?, is_compiled)
        }
        (_, error) => {
            let error: Value = error.map(serde_json::from_slice).transpose()?.unwrap_or_default();
            all["message"] = encoded(error["message"].as_str().unwrap_or("it was cancelled"));
            Status::InternalError
        }
    };
    let seconds = |time: Option<f64>| time.map(|time| format!("{time:?}"));
    let more = json!({
        "token": token(&job.id),
        "status": status.to_json(),
        "status_id": status as usize,
        "language": language.map(|it| json!({"id": it.id, "name": it.name})),
        "created_at": timestamp(job.created),
        "finished_at": job.ended.map(timestamp),
        "cpu_time_limit": seconds(submission.cpu_time_limit),
        "wall_time_limit": seconds(submission.wall_time_limit),
        "cpu_extra_time": seconds(Some(0.0)),
        "memory_limit": whole(submission.memory_limit),
        "stack_limit": whole(submission.stack_limit),
        "max_file_size": whole(submission.max_file_size),
        "enable_per_process_and_thread_time_limit": false,
        "enable_per_process_and_thread_memory_limit": false,
    });
    let objects = [all, more].into_iter().map(serde_json::from_value::<Map<String, Value>>);
    Ok(objects.collect::<serde_json::Result<Vec<_>>>()?.into_iter().flatten().collect())
}

fn whole(number: Option<f64>) -> Option<u64> {
    format!("{:.0}", number?).parse().ok()
}

fn encoded(text: &str) -> Value {
    Encoding::Base64.encode(text.as_bytes()).into()
}

fn add_outcome(
    all: &mut Value,
    Judgement { verdict, compile, cases }: Judgement,
    is_compiled: bool,
) -> Status {
    let stream = |text: &str| json!(Some(text).filter(|text| !text.is_empty()));
    let mut runs = Vec::from_iter(cases.into_iter().filter_map(|case| case.result));
    match compile {
        Some(compile) if is_compiled => {
            all["compile_output"] =
                stream(if compile.stderr.is_empty() { &compile.stdout } else { &compile.stderr });
            if verdict == Verdict::CompileError {
                all["message"] = compile.notes.first().map(|note| encoded(&note.text)).into();
                return Status::CompilationError;
            }
        }
        // Judge0 meets a script's syntax error only in its run.
        Some(check) if verdict == Verdict::CompileError => runs.push(check),
        _ => {}
    }
    let Some(last) = runs.last() else { return Status::ExecFormatError };
    let mean = |of: &dyn Fn(&Run) -> Option<f64>| {
        runs.iter().map(of).sum::<Option<f64>>().map(|sum| sum / runs.len() as f64)
    };
    let seconds = |ms: Option<f64>| json!(ms.map(|ms| format!("{:.3}", ms / 1000.0)));
    (all["stdout"], all["stderr"]) = (stream(&last.stdout), stream(&last.stderr));
    (all["time"], all["wall_time"]) =
        (seconds(mean(&|run| run.usage.cpu_ms)), seconds(mean(&|run| Some(run.duration_ms))));
    all["memory"] = whole(mean(&|run| Some((run.usage.peak_rss_bytes? >> 10) as f64))).into();
    (all["exit_code"], all["exit_signal"]) =
        (json!(last.signal.is_none().then_some(last.exit_code)), json!(last.signal));
    let (status, message) = match (verdict, last.signal) {
        (Verdict::Accepted, _) => return Status::Accepted,
        (Verdict::WrongAnswer, _) => return Status::WrongAnswer,
        (Verdict::TimeLimit, _) => (Status::TimeLimit, "Time limit exceeded".into()),
        (Verdict::MemoryLimit, _) => (Status::OtherSignal, "Memory limit exceeded".into()),
        (Verdict::OutputLimit, _) => (Status::Sigxfsz, "Output limit exceeded".into()),
        (_, None) => (Status::NonZeroExit, format!("Exited with error status {}", last.exit_code)),
        (_, Some(signal)) => (of_signal(signal), format!("Caught fatal signal {signal}")),
    };
    all["message"] = encoded(&message);
    status
}

fn of_signal(signal: i32) -> Status {
    match signal {
        libc::SIGSEGV => Status::Sigsegv,
        libc::SIGXFSZ => Status::Sigxfsz,
        libc::SIGFPE => Status::Sigfpe,
        libc::SIGABRT => Status::Sigabrt,
        _ => Status::OtherSignal,
    }
}

fn select(mut all: Map<String, Value>, fields: &str, encoding: Encoding) -> ApiResult<Value> {
    let names = Vec::from_iter(fields.split(',').map(str::trim));
    let refuse = |why: String| {
        Failure::new(stockade::ErrorCode::InvalidRequest, why).with_status(StatusCode::BAD_REQUEST)
    };
    if let Some(unknown) = names.iter().find(|name| **name != "*" && !all.contains_key(**name)) {
        return Err(refuse(format!("invalid fields: [{unknown}]")));
    }
    all.retain(|name, _| names.contains(&"*") || names.contains(&name.as_str()));
    for (name, value) in
        all.iter_mut().filter(|(name, _)| encoding == Encoding::Utf8 && TEXTS.contains(&name.as_str()))
    {
        let Value::String(text) = value else { continue };
        *text = String::from_utf8(Encoding::Base64.decode(std::mem::take(text), name)?)
            .map_err(|_| refuse(format!("{name} is not UTF-8")).with_hint("Ask with base64_encoded=true"))?;
    }
    Ok(all.into())
}
