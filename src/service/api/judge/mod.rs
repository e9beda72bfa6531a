//! Judging a solution on many cases, with the judgement as JSON or as server-sent events.

mod prepared;
mod request;

use axum::http::{HeaderMap, header};
use axum::response::{IntoResponse, Response};
use futures_util::stream;
pub(super) use prepared::PreparedJudge;
pub(super) use request::{Case, JudgeFields, JudgeRequest};
use serde_json::{Map, Value};

use super::auth::Caller;
use super::body::JsonBody;
use super::events::JobEvent;
use super::openapi::results::Judgement;
use super::sse;
use crate::service::failure::ApiResult;

/// Compile a solution once, and judge it on each case
///
/// Whatever the solution, the checker or the interactor does is a 200. With `Accept: text/event-stream` the answer is
/// the events `start` and `case`, then `result` or `error`. A client that disconnects cancels the judge.
#[utoipa::path(post, path = "/v1/judge", tag = "judging", request_body = JudgeFields, responses(
    (status = 200, description = "The verdicts", body = Judgement)
))]
pub(super) async fn judge(
    caller: Caller,
    headers: HeaderMap,
    JsonBody(fields): JsonBody<Map<String, Value>>,
) -> ApiResult<Response> {
    let prepared = PreparedJudge::new(&caller, "judge", JudgeRequest::read(fields)?).await?;
    let (id, id_header) = (prepared.id().to_owned(), prepared.id_header());
    let running = prepared.start().await?;
    if !sse::is_wanted(&headers) {
        let json = String::from(Box::<str>::from(running.finish().await?));
        return Ok((id_header, [(header::CONTENT_TYPE, "application/json")], json).into_response());
    }
    let events = stream::unfold(Some(running), async |running| {
        let (mut running, failed) = (running?, |error| JobEvent::Error { error });
        Some(match running.next_case().await {
            Some(Ok(case)) => (JobEvent::Case(case), Some(running)),
            Some(Err(error)) => (failed(error), None),
            None => (running.finish().await.map_or_else(failed, JobEvent::Judgement), None),
        })
    });
    Ok((id_header, sse::respond(caller, id, events)).into_response())
}
