//! Adds to the derived schemas the constraints that the service checks in code.

use serde_json::{Value, json};
use stockade::Language;

use super::super::labels::{MAX_LABEL_NAME, MAX_LABEL_VALUE, MAX_LABELS};
use super::super::{limits, piston};
use super::pattern::{self, FILE, HEX, NAME, NO_NUL, VARIABLE};
use crate::service::Service;

/// Each variant of a job requires some of these fields and forbids others. Null counts as absent.
const VARIANT_FIELDS: [&str; 7] =
    ["language", "code", "files", "entry", "packages", "compile_args", "command"];

/// What the specs of all package managers have in common.
const SPEC: &str = r"^[A-Za-z0-9@][A-Za-z0-9@/._*+!~^<>=,\[\]-]{0,199}$";

/// Its name and aliases, and those of its first version with each prefix of its own.
fn names_of(language: &Language, service: &Service) -> Vec<String> {
    let names = |language: &Language| [&[language.name().to_owned()], language.aliases()].concat();
    let version = service.versions.get(language.name()).map_or("", String::as_str);
    let ends = version.match_indices('.').map(|(at, _)| at).chain([version.len()]).filter(|end| *end > 0);
    let first = names(piston::first_version(service, language));
    let versioned = ends.flat_map(|end| first.iter().map(move |name| format!("{name}@{}", &version[..end])));
    names(language)
        .into_iter()
        .chain(versioned.filter(|name| service.stockade.language(name).is_ok()))
        .collect()
}

pub fn add_to(schemas: &mut Value, service: &Service) {
    // An image may have any language.
    let has_images = service.tenants.image_cache.is_some();
    let installed =
        service.stockade.languages().iter().filter(|language| has_images || language.locate().is_ok());
    let native_names = installed.flat_map(|language| names_of(language, service));
    let piston_names = piston::installed(service, has_images).flat_map(|(_, runtime)| runtime.into_names());
    let one_of = |names: Vec<String>| format!("^{}$", pattern::any_of(names.iter().map(String::as_str)));

    schemas["Limits"] = limits::schema();
    let time = json!({"anyOf": [schemas["Limits"]["properties"]["timeout"], {"type": "null"}]});
    for (name, field) in [("Cell", "timeout"), ("ShellCommand", "timeout"), ("NewAddress", "expires_in")] {
        schemas[name]["properties"][field] = time.clone();
    }
    schemas["ShellCommand"]["properties"]["command"]["pattern"] = NO_NUL.into();
    schemas["ProcessInput"]["allOf"] =
        json!([pattern_if_encoded("data", "encoding", "base64", &pattern::base64())]);
    schemas["File"]["properties"]["path"]["pattern"] = FILE.into();
    schemas["File"]["allOf"] =
        json!([pattern_if_encoded("content", "encoding", "base64", &pattern::base64())]);

    let execute = &mut schemas["PistonExecute"]["properties"];
    execute["language"]["pattern"] = one_of(piston_names.collect()).into();
    execute["args"]["items"]["pattern"] = NO_NUL.into();
    schemas["PistonFile"]["properties"]["name"]["pattern"] = format!("^$|{FILE}").into();
    schemas["PistonFile"]["allOf"] = json!([
        pattern_if_encoded("content", "encoding", "base64", &pattern::base64()),
        pattern_if_encoded("content", "encoding", "hex", HEX),
    ]);

    let mut fields = schemas["Job"]["properties"].take();
    fields["language"]["pattern"] = one_of(native_names.collect()).into();
    fields["packages"]["items"]["pattern"] = SPEC.into();
    schemas["NewSandbox"]["properties"]["packages"] = fields["packages"].clone();
    schemas["NewSandbox"]["properties"]["language"]["pattern"] = fields["language"]["pattern"].clone();
    fields["entry"]["pattern"] = NAME.into();
    fields["cwd"]["pattern"] = NO_NUL.into();
    fields["command"]["prefixItems"] = json!([{"type": "string", "pattern": NAME}]);
    fields["command"]["items"]["pattern"] = NO_NUL.into();
    fields["args"]["items"]["pattern"] = NO_NUL.into();
    fields["env"]["propertyNames"]["pattern"] = VARIABLE.into();
    fields["env"]["additionalProperties"]["pattern"] = NO_NUL.into();
    let new_sandbox = &mut schemas["NewSandbox"]["properties"];
    new_sandbox["cwd"]["pattern"] = NO_NUL.into();
    for part in ["propertyNames", "additionalProperties"] {
        new_sandbox["env"][part] = fields["env"][part].clone();
    }
    bound_labels(&mut new_sandbox["labels"]);
    bound_labels(&mut schemas["NewFork"]["properties"]["labels"]);
    bound_labels(&mut fields["labels"]);
    fields["compile_args"]["items"]["pattern"] = NO_NUL.into();
    schemas["Case"]["properties"]["args"]["items"]["pattern"] = NO_NUL.into();
    schemas["Case"]["allOf"] = ["stdin", "expected_output"]
        .map(|field| pattern_if_encoded(field, "encoding", "base64", &pattern::base64()))
        .into();
    let mut judge_fields = fields.clone();
    for (name, schema) in schemas["JudgeFields"]["properties"].as_object().into_iter().flatten() {
        judge_fields[name] = schema.clone();
    }
    judge_fields["stdin"] = json!({"type": "null"});
    let mut process_fields = fields.clone();
    process_fields["image"] = json!({"type": "null"});
    process_fields["encoding"] = json!({"type": "null"});
    process_fields["terminal"] = json!({"oneOf": [reference("TerminalSize"), {"type": "null"}]});
    let variants = [
        ("CodeJob", &["language", "code"][..], &["packages", "compile_args"][..]),
        ("FilesJob", &["language", "files"], &["entry", "packages", "compile_args"]),
        ("CommandJob", &["command"], &[]),
    ];
    let (description, examples) = (schemas["Job"]["description"].take(), schemas["Job"]["examples"].take());
    for (prefix, fields) in [("", fields), ("Process", process_fields), ("Judge", judge_fields)] {
        for (name, required, optional) in variants {
            schemas[format!("{prefix}{name}")] = job_variant(fields.clone(), required, optional);
        }
        let one_of = variants.map(|(name, ..)| reference(&format!("{prefix}{name}")));
        schemas[format!("{prefix}Job")] =
            json!({"description": description, "examples": examples, "oneOf": one_of});
    }
    let judge = &mut schemas["JudgeJob"];
    judge["required"] = json!(["cases"]);
    judge["examples"] =
        json!([{"language": "bash", "code": "rev", "cases": [{"stdin": "ab", "expected_output": "ba"}]}]);
    schemas.as_object_mut().map(|all| all.remove("JudgeFields"));
    let stored = &mut schemas["NewStoredJob"];
    stored["properties"] = json!({"run": reference("Job"), "judge": reference("JudgeJob")});
    (stored["minProperties"], stored["maxProperties"]) = (1.into(), 1.into());
}

pub fn reference(name: &str) -> Value {
    json!({"$ref": format!("#/components/schemas/{name}")})
}

fn bound_labels(labels: &mut Value) {
    labels["maxProperties"] = MAX_LABELS.into();
    labels["propertyNames"] = json!({"type": "string", "minLength": 1, "maxLength": MAX_LABEL_NAME});
    labels["additionalProperties"]["maxLength"] = MAX_LABEL_VALUE.into();
}

fn job_variant(mut fields: Value, required: &[&str], optional: &[&str]) -> Value {
    for name in VARIANT_FIELDS {
        if required.contains(&name) {
            // The derived type is `[T, "null"]`. Keep only `T`.
            fields[name]["type"] = fields[name]["type"][0].take();
        } else if !optional.contains(&name) {
            fields[name] = json!({"type": "null"});
        }
    }
    json!({
        "type": "object",
        "required": required,
        "properties": fields,
        "additionalProperties": false,
        "allOf": [pattern_if_encoded("stdin", "stdin_encoding", "base64", &pattern::base64())],
    })
}

/// If `selector` equals `encoding`, then `field` must match `pattern`.
fn pattern_if_encoded(field: &str, selector: &str, encoding: &str, pattern: &str) -> Value {
    json!({
        "if": {"required": [selector], "properties": {selector: {"const": encoding}}},
        "then": {"properties": {field: {"pattern": pattern}}},
    })
}
