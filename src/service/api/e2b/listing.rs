//! A sandbox's description in E2B's words, and the list of them.

use std::collections::BTreeMap;
use std::time::{Duration, SystemTime, UNIX_EPOCH};

use axum::Json;
use axum::response::{AppendHeaders, IntoResponse, Response};
use percent_encoding::percent_decode_str;
use serde::Deserialize;
use serde_json::{Value, json};
use stockade::Limits;

use super::{ENVD_VERSION, resolve_template};
use crate::logging::timestamp;
use crate::service::addresses::Addresses;
use crate::service::api::auth::{Caller, PathId};
use crate::service::api::body::Query;
use crate::service::api::sandboxes;
use crate::service::failure::{ApiResult, Failure};
use crate::service::internal_error;
use crate::service::tokens::TokenScope;

const MAX_PAGE: usize = 100;
/// Without a domain, the SDK would make up a host at E2B's own, and a client might send its token there.
const NO_DOMAIN: &str = "the-operator-has-set-no-ports-origin.invalid";

/// Part of what `GET /v1/sandboxes/{id}` shows. Its times have one length, so they compare as text.
#[derive(Default, Deserialize)]
#[serde(default)]
pub(super) struct Description {
    id: String,
    policy: String,
    image: Option<String>,
    limits: Limits,
    created: String,
    labels: BTreeMap<String, String>,
    parked: bool,
    paused: bool,
    deadline: Option<String>,
    pauses_at_deadline: bool,
    resumes_on_use: bool,
}

#[derive(Deserialize)]
#[serde(rename_all = "camelCase")]
pub(super) struct Filter {
    /// A query string, whose names and values are percent-encoded once more.
    metadata: Option<String>,
    state: Option<String>,
    template: Option<String>,
    started_after: Option<String>,
    order: Option<String>,
    next_token: Option<String>,
    limit: Option<usize>,
}

impl Description {
    pub fn read(native: Value) -> ApiResult<Self> {
        Ok(serde_json::from_value(native)
            .map_err(|cause| internal_error("read a sandbox's description", cause))?)
    }

    /// One that a drain parked can reach its deadline meanwhile.
    fn state(&self) -> &'static str {
        let is_due = self.deadline.as_ref().is_some_and(|at| *at <= timestamp(SystemTime::now()));
        if self.paused || self.parked && self.pauses_at_deadline && is_due { "paused" } else { "running" }
    }

    fn position(&self) -> String {
        format!("{}_{}", self.created, self.id)
    }

    fn to_e2b(&self, caller: &Caller) -> Value {
        let idle_end = || timestamp(SystemTime::now() + caller.tenant.effective().config.idle_timeout.0);
        let cores = std::thread::available_parallelism().map_or(1, std::num::NonZero::get);
        let cpus = (1..cores).find(|count| self.limits.cpus.is_some_and(|cpus| cpus <= *count as f64));
        json!({
            "sandboxID": self.id,
            "templateID": self.image.as_ref().filter(|image| caller.tenant.may_name(image)).unwrap_or(&self.policy),
            "clientID": "stockade",
            "envdVersion": ENVD_VERSION,
            "domain": caller.service.addresses.as_ref().map_or(NO_DOMAIN.into(), Addresses::domain),
            "state": self.state(),
            "startedAt": self.created,
            "endAt": self.deadline.clone().unwrap_or_else(idle_end),
            "metadata": self.labels,
            "cpuCount": cpus.unwrap_or(cores),
            "memoryMB": self.limits.memory.unwrap_or(0) >> 20,
            "diskSizeMB": self.limits.disk.unwrap_or(0) >> 20,
            "lifecycle": {"onTimeout": if self.pauses_at_deadline { "pause" } else { "kill" }, "autoResume": self.resumes_on_use},
            "pausedRetentionSeconds": null,
            "expiresAt": null,
        })
    }

    pub fn with_tokens(&self, caller: &Caller) -> Value {
        let mut described = self.to_e2b(caller);
        if let Some((tokens, key)) = caller.service.tokens.as_ref().zip(caller.key) {
            described["envdAccessToken"] = tokens.issue(&self.id, TokenScope::All, &key).into();
            described["trafficAccessToken"] = tokens.issue(&self.id, TokenScope::Ports, &key).into();
        }
        described
    }
}

/// Whether a description is of a sandbox that is paused, and does not resume on use.
pub(crate) fn stays_paused(native: &Value) -> bool {
    Description::deserialize(native).is_ok_and(|it| it.state() == "paused" && !it.resumes_on_use)
}

pub(super) async fn show(caller: Caller, id: PathId) -> ApiResult<Json<Value>> {
    let Json(native) = sandboxes::show(caller.clone(), id).await?;
    Ok(Json(Description::read(native)?.with_tokens(&caller)))
}

/// Newest first, unless `order` is `asc`.
pub(super) async fn list(caller: Caller, Query(filter): Query<Filter>) -> ApiResult<Response> {
    let decode = |text: &str| percent_decode_str(text).decode_utf8_lossy().into_owned();
    let metadata = form_urlencoded::parse(filter.metadata.as_deref().unwrap_or_default().as_bytes());
    let metadata = Vec::from_iter(metadata.map(|(name, value)| (decode(&name), decode(&value))));
    let template = filter.template.map(|name| resolve_template(&caller.tenant, &name).ok());
    let since = filter.started_after.as_deref().map(parse_time).transpose()?;
    let is_ascending = filter.order.as_deref() == Some("asc");
    let is_wanted = |it: &Description| {
        let has_template = |(policy, image): &(Option<String>, Option<String>)| match image {
            Some(_) => *image == it.image,
            None => policy.as_ref() == Some(&it.policy),
        };
        let is_after =
            |last: &String| if is_ascending { it.position() > *last } else { it.position() < *last };
        metadata.iter().all(|(name, value)| it.labels.get(name) == Some(value))
            && filter.state.as_ref().is_none_or(|states| states.split(',').any(|state| state == it.state()))
            && template.as_ref().is_none_or(|found| found.as_ref().is_some_and(has_template))
            && since.as_ref().is_none_or(|since| it.created >= *since)
            && filter.next_token.as_ref().is_none_or(is_after)
    };
    let all = sandboxes::describe_all(&caller).await?.into_iter().map(Description::read);
    let mut all = all.collect::<ApiResult<Vec<_>>>()?;
    all.retain(is_wanted);
    all.sort_by_cached_key(Description::position);
    if !is_ascending {
        all.reverse();
    }
    let limit = filter.limit.unwrap_or(MAX_PAGE).clamp(1, MAX_PAGE);
    let next = (all.len() > limit).then(|| ("x-next-token", all[limit - 1].position()));
    let page = Vec::from_iter(all.iter().take(limit).map(|it| it.to_e2b(&caller)));
    Ok((AppendHeaders(next), Json(page)).into_response())
}

/// RFC 3339, with any offset.
fn parse_time(text: &str) -> ApiResult<String> {
    let time = text
        .parse::<jiff::Timestamp>()
        .map_err(|cause| Failure::invalid("startedAfter", cause.to_string()))?;
    Ok(timestamp(UNIX_EPOCH + Duration::from_millis(time.as_millisecond().try_into().unwrap_or(0))))
}
