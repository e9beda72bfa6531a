//! E2B's code interpreter: each context is one of the sandbox's Python interpreters.

use std::collections::BTreeMap;
use std::io;
use std::path::PathBuf;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Arc, Mutex};
use std::time::{Duration, UNIX_EPOCH};

use axum::Json;
use axum::body::Body;
use axum::extract::FromRequestParts;
use axum::http::StatusCode;
use axum::http::request::Parts;
use axum::response::{IntoResponse, Response};
use futures_util::{Stream, StreamExt, stream};
use serde::{Deserialize, Serialize};
use serde_json::value::RawValue;
use serde_json::{Value, json};
use stockade::{Cell, CellOutput, CellStatus, ErrorCode, Rich};

use super::connect::MESSAGE_COST;
use super::guest::{Guest, Running};
use super::not_supported;
use crate::service::api::auth::{Caller, path_parameter};
use crate::service::api::body::JsonBody;
use crate::service::api::cells::{self, Turn};
use crate::service::api::events::JobEvent;
use crate::service::api::files::failure_at;
use crate::service::api::job::Job;
use crate::service::api::{offload, pacing};
use crate::service::failure::{ApiResult, Failure};
use crate::service::interpreters::MAX_NAMED;
use crate::service::{keys, lock};

/// It is the sandbox's interpreter that has no name.
const DEFAULT_CONTEXT: &str = "default";
/// How long the start of a line waits for its end, and up to what size.
const LINE_TIMEOUT: Duration = Duration::from_millis(200);
const MAX_LINE: usize = 64 << 10;
const STATE_LOST: &str = "The interpreter had ended since the last cell, so earlier variables were gone";

/// Oldest first.
#[derive(Default)]
pub(super) struct Contexts(Mutex<Vec<Arc<Context>>>);

struct Context {
    id: String,
    cwd: PathBuf,
    cells: AtomicU64,
}

/// The route's `{context}`.
pub(super) struct ContextId(String);

#[derive(Deserialize)]
pub(super) struct NewContext {
    language: Option<String>,
    cwd: Option<String>,
}

#[derive(Deserialize)]
pub(super) struct Execution {
    code: String,
    context_id: Option<String>,
    language: Option<String>,
    env_vars: Option<BTreeMap<String, String>>,
}

#[derive(Serialize)]
struct ResultLine {
    #[serde(rename = "type")]
    kind: &'static str,
    is_main_result: bool,
    json: Option<Box<RawValue>>,
    #[serde(flatten)]
    forms: Rich,
}

impl<S: Send + Sync> FromRequestParts<S> for ContextId {
    type Rejection = Failure;

    async fn from_request_parts(parts: &mut Parts, _: &S) -> ApiResult<Self> {
        Ok(Self(path_parameter(parts, "context").await))
    }
}

impl Context {
    fn new(id: String, cwd: PathBuf) -> Arc<Self> {
        Arc::new(Self { id, cwd, cells: AtomicU64::new(0) })
    }

    fn interpreter_name(&self) -> Option<String> {
        (self.id != DEFAULT_CONTEXT).then(|| self.id.clone())
    }

    fn describe(&self) -> Value {
        json!({"id": self.id, "language": "python", "cwd": self.cwd.to_string_lossy()})
    }
}

fn contexts(guest: &Guest) -> std::sync::MutexGuard<'_, Vec<Arc<Context>>> {
    let mut all = lock(&guest.live.e2b.contexts.0);
    if all.is_empty() {
        all.push(Context::new(DEFAULT_CONTEXT.into(), guest.locate("")));
    }
    all
}

fn find(guest: &Guest, id: &str) -> ApiResult<Arc<Context>> {
    contexts(guest).iter().find(|context| context.id == id).cloned().ok_or_else(|| {
        Failure::new(
            ErrorCode::NotFound,
            "there is no such context. A pause or a restart of the service ends them",
        )
    })
}

fn check_language(name: Option<&str>) -> ApiResult<()> {
    match name.filter(|name| !name.eq_ignore_ascii_case("python")) {
        None => Ok(()),
        Some(name) => {
            Err(not_supported(&format!("cells in {:?}", name.chars().take(40).collect::<String>()))
                .with_hint("Use Python, where a cell can start with %%bash, or run a command"))
        }
    }
}

/// The interpreter's routes run as the default user, whatever the request says.
async fn default_guest(caller: Caller, running: Running) -> ApiResult<Guest> {
    Guest::new(caller, running, None).await
}

pub(super) async fn create_context(
    caller: Caller,
    running: Running,
    JsonBody(new): JsonBody<NewContext>,
) -> ApiResult<Json<Value>> {
    check_language(new.language.as_deref())?;
    let guest = default_guest(caller, running).await?;
    let context = Context::new(keys::new_id()?, guest.locate(new.cwd.unwrap_or_default()));
    Job { cwd: Some(context.cwd.to_string_lossy().into()), ..Job::default() }.check_strings()?;
    let mut all = contexts(&guest);
    if all.len() > MAX_NAMED {
        return Err(Failure::over_quota(format!("the sandbox has {MAX_NAMED} contexts beside its default"))
            .with_hint("Remove one"));
    }
    all.push(context.clone());
    Ok(Json(context.describe()))
}

pub(super) async fn list_contexts(caller: Caller, running: Running) -> ApiResult<Json<Vec<Value>>> {
    let guest = default_guest(caller, running).await?;
    Ok(Json(contexts(&guest).iter().map(|context| context.describe()).collect()))
}

/// The default context stays, and starts afresh.
pub(super) async fn remove_context(
    caller: Caller,
    running: Running,
    ContextId(id): ContextId,
) -> ApiResult<StatusCode> {
    let guest = default_guest(caller, running).await?;
    end_interpreter(&guest, &id).await?;
    contexts(&guest).retain(|context| context.id != id || id == DEFAULT_CONTEXT);
    Ok(StatusCode::NO_CONTENT)
}

pub(super) async fn restart_context(
    caller: Caller,
    running: Running,
    ContextId(id): ContextId,
) -> ApiResult<StatusCode> {
    end_interpreter(&default_guest(caller, running).await?, &id).await.map(|()| StatusCode::NO_CONTENT)
}

async fn end_interpreter(guest: &Guest, id: &str) -> ApiResult<()> {
    let context = find(guest, id)?;
    cells::end(&guest.live, &context.interpreter_name()).await;
    context.cells.store(0, Ordering::Relaxed);
    Ok(())
}

/// It answers in JSON lines.
pub(super) async fn execute(
    caller: Caller,
    running: Running,
    JsonBody(asked): JsonBody<Execution>,
) -> ApiResult<Response> {
    check_language(asked.language.as_deref())?;
    let guest = default_guest(caller, running).await?;
    let context = find(&guest, asked.context_id.as_deref().unwrap_or(DEFAULT_CONTEXT))?;
    // Not when the context is made, since the traffic token is enough for that.
    if context.id != DEFAULT_CONTEXT && context.cells.load(Ordering::Relaxed) == 0 {
        let _permit = guest.caller.admit_file_call().await?;
        guest.files.make_dir(&context.cwd).await.map_err(failure_at(&guest.live, "cwd"))?;
    }
    let Guest { caller, live, .. } = guest;
    let variables = asked.env_vars.into_iter().flatten();
    let cell = variables.fold(Cell::new(asked.code), |cell, (name, value)| cell.env(name, value));
    let turn = Turn::take(&caller, &live, context.interpreter_name(), Some(context.cwd.clone())).await?;
    let events = in_whole_lines(turn.spawn(cell).await?);
    let count = context.cells.fetch_add(1, Ordering::Relaxed) + 1;
    let first = line(&json!({"type": "number_of_executions", "execution_count": count}));
    let lines = events.map(move |event| match event {
        // The SDKs take a broken connection to mean that the sandbox is gone, and then check.
        event if event.is_last() && live.sandbox.is_stopped() => {
            Err(io::Error::from(io::ErrorKind::ConnectionAborted))
        }
        event => {
            if matches!(&event, JobEvent::CellResult(out) if out.exit_code.is_some()) {
                context.cells.store(0, Ordering::Relaxed);
            }
            Ok(offload::if_large(event.size(), || lines_of(event)))
        }
    });
    let lines = stream::iter([Ok(first)]).chain(lines);
    let lines =
        pacing::paced(caller, lines, |lines| lines.as_ref().ok().map(|lines| MESSAGE_COST + lines.len()));
    // The SDKs skip a line of a type that they do not know.
    let body = Body::from_stream(
        lines.map(|lines| lines.unwrap_or_else(|| Ok(line(&json!({"type": "keepalive"}))))),
    );
    Ok(([("content-type", "application/x-ndjson"), ("x-accel-buffering", "no")], body).into_response())
}

/// One `print` is several writes. The SDKs' users expect it as one entry of their logs, as Jupyter's buffering gives.
fn in_whole_lines(events: impl Stream<Item = JobEvent>) -> impl Stream<Item = JobEvent> {
    stream::unfold(Box::pin(events.fuse().peekable()), async |mut events| {
        let (mut event, deadline) = (events.next().await?, tokio::time::Instant::now() + LINE_TIMEOUT);
        let stream = std::mem::discriminant(&event);
        while let JobEvent::Stdout(piece) | JobEvent::Stderr(piece) = &mut event
            && !piece.data.ends_with('\n')
            && piece.data.len() < MAX_LINE
            && let more = events.as_mut().next_if(|next| std::mem::discriminant(next) == stream)
            && let Ok(Some(JobEvent::Stdout(more) | JobEvent::Stderr(more))) =
                tokio::time::timeout_at(deadline, more).await
        {
            piece.data += &more.data;
        }
        Some((event, events))
    })
}

/// Python's client also splits lines at three characters that JSON leaves unescaped.
fn line(value: &impl Serialize) -> String {
    let text = serde_json::to_string(value).unwrap_or_default().replace(['\n', '\r'], " ");
    text.replace('\u{85}', "\\u0085").replace('\u{2028}', "\\u2028").replace('\u{2029}', "\\u2029") + "\n"
}

fn lines_of(event: JobEvent) -> String {
    let output = |kind, text: String| {
        let now = u64::try_from(UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos()).unwrap_or(u64::MAX);
        line(&json!({"type": kind, "text": text, "timestamp": now}))
    };
    match event {
        JobEvent::Stdout(piece) => output("stdout", piece.data),
        JobEvent::Stderr(piece) => output("stderr", piece.data),
        JobEvent::Display(rich) => result_line(*rich, false),
        JobEvent::CellResult(mut out) => {
            let value = out.value.take().map(|value| result_line(value, true));
            value.into_iter().chain(error_of(&out)).collect()
        }
        JobEvent::Error { error } => error_line("SandboxError", &error.message, ""),
        _ => String::new(),
    }
}

/// As in E2B, a string's text has no quotes.
fn result_line(mut forms: Rich, is_main_result: bool) -> String {
    let unquoted = ['\'', '"'].iter().find_map(|quote| forms.text.strip_prefix(*quote)?.strip_suffix(*quote));
    forms.text = unquoted.unwrap_or(&forms.text).into();
    let json = forms.json.take().and_then(|text| RawValue::from_string(text).ok());
    line(&ResultLine { kind: "result", is_main_result, json, forms })
}

/// What Stockade has to say of a failure, such as which limit it reached, follows the traceback.
fn error_of(out: &CellOutput) -> Option<String> {
    let lost = (out.state_lost && out.exit_code.is_none()).then_some(STATE_LOST);
    let notes = Vec::from_iter(out.notes.iter().map(|note| note.text.as_str()).chain(lost));
    let explained = |traceback: &str| {
        notes.iter().fold(traceback.to_owned(), |all, note| format!("{all}\nstockade: {note}"))
    };
    match &out.error {
        _ if out.status == CellStatus::Ok => None,
        Some(error) if out.status == CellStatus::Error => {
            Some(error_line(&error.name, &error.message, &explained(&error.traceback)))
        }
        error => {
            let name = if out.status == CellStatus::TimedOut { "TimeoutError" } else { "InterpreterEnded" };
            let exit = out
                .exit_code
                .map(|code| format!("the interpreter ended with {code}, so its variables are gone"));
            let message = Vec::from_iter(notes.iter().copied().chain(exit.as_deref())).join(". ");
            Some(error_line(name, &message, error.as_ref().map_or("", |error| &error.traceback)))
        }
    }
}

fn error_line(name: &str, value: &str, traceback: &str) -> String {
    line(&json!({"type": "error", "name": name, "value": value, "traceback": traceback}))
}
