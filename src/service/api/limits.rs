//! A request's `limits`, which can only narrow its policy.

use std::time::Duration;

use serde::{Deserialize, Serialize};
use serde_json::{Map, Value, json};
use stockade::{Limits, Policy, Stage};
use utoipa::ToSchema;

use super::openapi::pattern::any_of;
use crate::service::failure::{ApiResult, Failure, audience};

const STAGES: [(&str, Stage); 2] = [("compile", Stage::Compile), ("install", Stage::Install)];

/// [`schema`] describes it.
#[derive(Default, Serialize, Deserialize, ToSchema)]
#[serde(transparent)]
#[schema(as = Limits, value_type = Object)]
pub(super) struct RequestedLimits(Map<String, Value>);

impl RequestedLimits {
    /// For a background process, whose timeout the library checks, since it may be above the policy's.
    pub fn take_timeout(&mut self) -> ApiResult<Option<Duration>> {
        self.0.remove("timeout").map(|value| time(&value, "limits.timeout")).transpose()
    }

    /// Only those that it names, for a case, which has no stage but the run.
    pub fn of_run(&self, policy: &Policy) -> ApiResult<Limits> {
        self.0.iter().try_fold(Limits::new(), |limits, (key, value)| {
            let field = format!("limits.{key}");
            narrow(policy.clone(), Stage::Run, key, value, &field)?;
            limits.set(key, &text_of(value, &field)?).map_err(|error| Failure::invalid_value(&field, &error))
        })
    }

    pub fn apply(&self, mut policy: Policy) -> ApiResult<Policy> {
        for (key, value) in &self.0 {
            let field = format!("limits.{key}");
            policy = match (STAGES.iter().find(|(name, _)| name == key), value) {
                (None, _) => narrow(policy, Stage::Run, key, value, &field)?,
                (Some((_, stage)), Value::Object(table)) => {
                    table.iter().try_fold(policy, |policy, (key, value)| {
                        narrow(policy, *stage, key, value, &format!("{field}.{key}"))
                    })?
                }
                _ => return Err(Failure::invalid(&field, "write an object of limits")),
            };
        }
        Ok(policy)
    }
}

/// Lowers one limit. Its value has the same syntax as in a policy.
pub(super) fn narrow(
    policy: Policy,
    stage: Stage,
    key: &str,
    value: &Value,
    field: &str,
) -> ApiResult<Policy> {
    let text = text_of(value, field)?;
    if key == "disk" && stage == Stage::Compile {
        return Err(
            Failure::invalid(field, "disk is one limit for the whole sandbox").with_hint("Set limits.disk")
        );
    }
    let asked = Limits::new().set(key, &text).map_err(|error| Failure::invalid_value(field, &error))?;
    let limits = policy.limits_of(stage).narrowed(&asked).map_err(|error| {
        Failure::invalid_value(field, &error.with_hint(audience().how_to_raise_a_limit()))
    })?;
    Ok(policy.stage_limits(stage, limits))
}

/// A request's own `timeout` field, which can only narrow the policy's.
pub(super) fn timeout(policy: &Policy, asked: Option<&Value>) -> ApiResult<Option<Duration>> {
    let Some(asked) = asked else { return Ok(None) };
    Ok(narrow(policy.clone(), Stage::Run, "timeout", asked, "timeout")?.limits_of(Stage::Run).timeout)
}

pub(super) fn time(value: &Value, field: &str) -> ApiResult<Duration> {
    parse_time(&text_of(value, field)?).map_err(|error| Failure::invalid_value(field, &error))
}

/// With the syntax of a policy's `timeout`.
pub(super) fn parse_time(text: &str) -> stockade::Result<Duration> {
    Ok(Limits::new().set("timeout", text)?.timeout.unwrap_or_default())
}

fn text_of(value: &Value, field: &str) -> ApiResult<String> {
    match value {
        Value::String(text) => Ok(text.clone()),
        Value::Number(number) => Ok(number.to_string()),
        _ => Err(Failure::invalid(field, "write a number, or a string such as \"5s\" or \"64MiB\"")),
    }
}

/// The JSON Schema of `limits`. Its keys come from the library, so the two cannot drift apart.
pub(super) fn schema() -> Value {
    let table = |stage| {
        let mut keys = json!(Policy::default().limits_of(stage));
        if let Some(keys) = keys.as_object_mut() {
            keys.retain(|key, _| key != "disk" || stage != Stage::Compile);
            keys.iter_mut().for_each(|(key, value)| *value = schema_of(key));
        }
        json!({"type": "object", "properties": keys, "additionalProperties": false})
    };
    let mut run = table(Stage::Run);
    run["description"] =
        "As in a policy: seconds or \"1.5s\", bytes or \"64MiB\". Asking for more than the policy's is a 400.".into();
    for (name, stage) in STAGES {
        run["properties"][name] = table(stage);
    }
    run
}

fn schema_of(key: &str) -> Value {
    const NUMBER: &str = r"(_*[0-9][0-9_]*(\.[0-9_]*)?|_*\._*[0-9][0-9_]*)";
    const TIMES: &str = "ms msec millisecond milliseconds s sec secs second seconds m min mins minute minutes \
                         h hr hrs hour hours d day days";
    let unlimited = any_of(["unlimited"]);
    let (kind, least, text) = match key {
        "timeout" | "cpu_time" => {
            let parts = format!(r"({NUMBER}\s*{}\s*)+", any_of(TIMES.split(' ')));
            ("number", 0.001, format!("{unlimited}|{NUMBER}|{parts}"))
        }
        "cpus" => ("number", 0.01, format!("{unlimited}|{NUMBER}")),
        "processes" => ("integer", 1.0, r"\+?[0-9]+".into()),
        "on_output_limit" => {
            return json!({"type": "string", "pattern": format!(r"^\s*{}\s*$", any_of(["truncate", "kill"]))});
        }
        _ => (
            "number",
            if key == "stack" { 262_144.0 } else { 4096.0 },
            format!(r"{NUMBER}\s*([kKmMgGtT][iI]?[bB]?|{})?", any_of(["b", "byte", "bytes"])),
        ),
    };
    json!({"anyOf": [{"type": kind, "minimum": least}, {"type": "string", "pattern": format!(r"^\s*({text})\s*$")}]})
}
