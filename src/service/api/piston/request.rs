//! Converts Piston's request to a job. As in Piston, unknown fields are ignored.

use std::cmp::Reverse;
use std::path::Path;

use base64::prelude::{BASE64_STANDARD, Engine};
use nodejs_semver::{Range, Version};
use serde::Deserialize;
use stockade::{ErrorCode, Language, Policy, Stage};
use utoipa::ToSchema;

use super::Runtime;
use crate::service::api::body::Object;
use crate::service::api::job::{self, Encoding, Job};
use crate::service::api::limits::narrow;
use crate::service::failure::{ApiResult, Failure};

const MAX_RANGE: usize = 256;

/// Times are in milliseconds and memory in bytes. Zero or less means the policy's limit.
#[derive(Deserialize, ToSchema)]
#[schema(as = PistonExecute, examples(json!({"language": "bash", "version": "*", "files": [{"content": "echo hi"}]})))]
pub(crate) struct ExecuteRequest {
    language: String,
    /// A semver range, as npm spells them.
    version: String,
    /// The first that is not in base64 or hex starts the program, or else the first.
    #[schema(value_type = Vec<PistonFile>, min_items = 1, max_items = 1000)]
    files: Vec<Object<PistonFile>>,
    stdin: Option<String>,
    args: Option<Vec<String>>,
    run_timeout: Option<f64>,
    run_cpu_time: Option<f64>,
    run_memory_limit: Option<f64>,
    compile_timeout: Option<f64>,
    compile_cpu_time: Option<f64>,
    compile_memory_limit: Option<f64>,
}

#[derive(Deserialize, ToSchema)]
#[schema(as = PistonFile)]
struct PistonFile {
    name: Option<String>,
    content: String,
    /// `base64` or `hex`. Anything else means UTF-8.
    encoding: Option<String>,
}

impl ExecuteRequest {
    pub(super) fn runtime<'a>(
        &self,
        installed: impl Iterator<Item = (&'a Language, Runtime)>,
        any_version: bool,
    ) -> ApiResult<(&'a Language, Runtime)> {
        // Clients look for these words.
        let unknown = format!("{}-{} runtime is unknown", self.language, self.version);
        let is_named = |name: &String| name.eq_ignore_ascii_case(&self.language);
        let mut named = Vec::from_iter(
            installed
                .filter(|(_, runtime)| is_named(&runtime.language) || runtime.aliases.iter().any(is_named)),
        );
        if named.is_empty() {
            return Err(Failure::new(ErrorCode::InvalidRequest, &unknown));
        }
        // The first is the one that the bare name selects. After it, the newest is preferred.
        named[1..].sort_by_cached_key(|(_, runtime)| Reverse(Version::parse(&runtime.version).ok()));
        let range = Some(self.version.trim()).filter(|range| range.len() <= MAX_RANGE);
        let range = range.and_then(|range| Range::parse(if range.is_empty() { "*" } else { range }).ok());
        let fits = |(_, runtime): &(_, Runtime)| {
            let ours = Version::parse(&runtime.version).ok();
            range.as_ref().zip(ours).is_some_and(|(range, ours)| range.satisfies(&ours))
        };
        match named.iter().position(fits).or(any_version.then_some(0)) {
            Some(index) => Ok(named.swap_remove(index)),
            None => {
                let versions =
                    Vec::from_iter(named.iter().map(|(_, runtime)| runtime.version.as_str())).join(", ");
                Err(Failure::new(ErrorCode::InvalidRequest, format!("{unknown}. This host has {versions}"))
                    .with_hint("Ask for that, or for *"))
            }
        }
    }

    pub(super) fn narrow(&self, policy: Policy) -> ApiResult<Policy> {
        let asked = [
            ("run_timeout", self.run_timeout, Stage::Run, "timeout", "ms"),
            ("run_cpu_time", self.run_cpu_time, Stage::Run, "cpu_time", "ms"),
            ("run_memory_limit", self.run_memory_limit, Stage::Run, "memory", "B"),
            ("compile_timeout", self.compile_timeout, Stage::Compile, "timeout", "ms"),
            ("compile_cpu_time", self.compile_cpu_time, Stage::Compile, "cpu_time", "ms"),
            ("compile_memory_limit", self.compile_memory_limit, Stage::Compile, "memory", "B"),
        ];
        asked.into_iter().try_fold(policy, |policy, (field, value, stage, key, unit)| match value {
            Some(value) if value > 0.0 => {
                narrow(policy, stage, key, &format!("{}{unit}", value.ceil()).into(), field)
            }
            _ => Ok(policy),
        })
    }

    pub(super) fn into_job(self, language: &Language) -> ApiResult<Job> {
        let is_text =
            |file: &Object<PistonFile>| !matches!(file.0.encoding.as_deref(), Some("base64" | "hex"));
        let entry = self.files.iter().position(is_text).unwrap_or(0);
        let convert = |(index, Object(file)): (usize, Object<PistonFile>)| {
            file.into_job_file(index, index == entry, language).map(Object)
        };
        let files: Vec<_> = self.files.into_iter().enumerate().map(convert).collect::<ApiResult<_>>()?;
        let mut stdin = self.stdin.unwrap_or_default();
        // Piston adds a final newline, and its users' programs rely on that.
        if !stdin.ends_with('\n') {
            stdin.push('\n');
        }
        Ok(Job {
            language: Some(language.name().into()),
            entry: files.get(entry).map(|file| file.0.path.clone()),
            files: Some(files),
            args: self.args,
            stdin: Some(stdin),
            ..Job::default()
        })
    }
}

impl PistonFile {
    fn into_job_file(self, index: usize, is_entry: bool, language: &Language) -> ApiResult<job::File> {
        let (content, encoding) = match self.encoding.as_deref() {
            Some("base64") => (self.content, Encoding::Base64),
            Some("hex") => {
                let wrong = |cause| {
                    Failure::invalid(&format!("files[{index}].content"), format!("it is not hex: {cause}"))
                };
                (BASE64_STANDARD.encode(hex::decode(self.content).map_err(wrong)?), Encoding::Base64)
            }
            _ => (self.content, Encoding::Utf8),
        };
        let given = self.name.filter(|name| !name.is_empty());
        // Compilers go by the extension.
        let needs_extension =
            |name: &String| is_entry && language.is_compiled() && !job::is_source(language, Path::new(name));
        let extension = language.extensions().first().map_or("code", String::as_str);
        let path = match given {
            Some(name) if needs_extension(&name) => format!("{name}.{extension}"),
            Some(name) => name,
            None => format!("file{index}.{extension}"),
        };
        Ok(job::File { path, content, encoding: Some(encoding) })
    }
}
