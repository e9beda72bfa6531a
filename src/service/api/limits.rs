//! A request's `limits`, which can only narrow its policy.

use serde::Deserialize;
use serde_json::{Map, Value};
use stockade::{Limits, Policy, Stage};
use utoipa::openapi::schema::{AdditionalProperties, AnyOfBuilder, ObjectBuilder, Type};
use utoipa::openapi::{RefOr, Schema};
use utoipa::{PartialSchema, ToSchema};

use crate::service::failure::{Failure, Reply};

const STAGES: [(&str, Stage); 2] = [("compile", Stage::Compile), ("install", Stage::Install)];

#[derive(Default, Deserialize)]
#[serde(transparent)]
pub(super) struct Narrowing(Map<String, Value>);

impl Narrowing {
    pub fn apply(&self, mut policy: Policy) -> Reply<Policy> {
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

/// Narrows one limit, whose value is spelled as in a policy.
pub(super) fn narrow(policy: Policy, stage: Stage, key: &str, value: &Value, field: &str) -> Reply<Policy> {
    let text = match value {
        Value::String(text) => text.clone(),
        Value::Number(number) => number.to_string(),
        _ => return Err(Failure::invalid(field, "write a number, or a string such as \"5s\" or \"64MiB\"")),
    };
    if key == "disk" && stage != Stage::Run {
        return Err(Failure::invalid(field, "disk is one limit for the whole sandbox. Set limits.disk"));
    }
    match Limits::new().set(key, &text).and_then(|asked| policy.limits_of(stage).narrowed(&asked)) {
        Ok(limits) => Ok(policy.stage_limits(stage, limits)),
        Err(error) => {
            let why = error.to_string().replace("Change the policy", "Ask the operator");
            Err(Failure::invalid(field, why.strip_prefix(&format!("{key}: ")).unwrap_or(&why)))
        }
    }
}

impl ToSchema for Narrowing {
    fn name() -> std::borrow::Cow<'static, str> {
        "Limits".into()
    }
}

impl PartialSchema for Narrowing {
    /// The keys are those that the library's policies have.
    fn schema() -> RefOr<Schema> {
        let table = |stage| {
            let example = serde_json::to_value(Policy::default().limits_of(stage)).unwrap_or_default();
            let keys = example.as_object().into_iter().flatten();
            let table =
                ObjectBuilder::new().additional_properties(Some(AdditionalProperties::FreeForm(false)));
            keys.fold(table, |table, (key, _)| {
                let of = |kind| ObjectBuilder::new().schema_type(kind);
                match key.as_str() {
                    "on_output_limit" => table.property(key, of(Type::String)),
                    _ => {
                        table.property(key, AnyOfBuilder::new().item(of(Type::Number)).item(of(Type::String)))
                    }
                }
            })
        };
        let about = "As in a policy: seconds or \"1.5s\", bytes or \"64MiB\". Asking for more than the policy's is a 400.";
        let run = table(Stage::Run).description(Some(about));
        STAGES.into_iter().fold(run, |run, (name, stage)| run.property(name, table(stage))).into()
    }
}
