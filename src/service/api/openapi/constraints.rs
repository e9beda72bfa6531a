//! Adds to the derived schemas the constraints that the service checks in code.

use serde_json::{Value, json};

use super::super::{limits, piston};
use super::pattern::{self, FILE, HEX, NAME, NO_NUL, VARIABLE};
use crate::service::Service;

/// Each variant of a job requires some of these fields and forbids others. Null counts as absent.
const VARIANT_FIELDS: [&str; 6] = ["language", "code", "files", "entry", "packages", "command"];

/// What the specs of all package managers have in common.
const SPEC: &str = r"^[A-Za-z0-9@][A-Za-z0-9@/._*+!~^<>=,\[\]-]{0,199}$";

pub fn add_to(schemas: &mut Value, service: &Service) {
    let installed = service.stockade.languages().iter().filter(|language| language.locate().is_ok());
    let native_names =
        installed.flat_map(|language| [&[language.name().to_owned()], language.aliases()].concat());
    let piston_names = piston::installed(service).flat_map(|(_, runtime)| runtime.into_names());
    let one_of = |names: Vec<String>| format!("^{}$", pattern::any_of(names.iter().map(String::as_str)));

    schemas["Limits"] = limits::schema();
    schemas["Cell"]["properties"]["timeout"] =
        json!({"anyOf": [schemas["Limits"]["properties"]["timeout"], {"type": "null"}]});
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
    let variants = [
        ("CodeJob", &["language", "code"][..], &["packages"][..]),
        ("FilesJob", &["language", "files"], &["entry", "packages"]),
        ("CommandJob", &["command"], &[]),
    ];
    for (name, required, optional) in variants {
        schemas[name] = job_variant(fields.clone(), required, optional);
    }
    schemas["Job"] = json!({
        "description": schemas["Job"]["description"],
        "examples": schemas["Job"]["examples"],
        "oneOf": variants.map(|(name, ..)| json!({"$ref": format!("#/components/schemas/{name}")})),
    });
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
