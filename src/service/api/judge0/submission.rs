//! Converts a submission to a judge with one case for each run. As in Judge0, unknown fields are ignored.

use serde::{Deserialize, Deserializer, Serialize};
use serde_json::{Map, Value};
use stockade::{Limits, Policy, Stage};

use super::tables::{self, MULTI_FILE};
use crate::service::api::auth::Caller;
use crate::service::api::body::{self, Object};
use crate::service::api::job::{Encoding, File, Job};
use crate::service::api::judge::{Case, JudgeFields, JudgeRequest};
use crate::service::api::limits::narrow;
use crate::service::failure::{ApiResult, Failure};

pub(super) const MAX_RUNS: u32 = 20;
const MAX_OPTIONS: usize = 512;
const MULTI_FILE_COMPILE: &str = "for name in compile compile.sh; do [ ! -f $name ] || exec bash $name; done";
const MULTI_FILE_RUN: &str = r#"[ ! -f run.sh ] || exec bash run.sh "$@"; exec bash run "$@""#;

/// Times are in seconds and sizes in KiB. It is stored as the job's request, with its three texts in base64.
#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub(in crate::service::api) struct Submission {
    pub source_code: Option<String>,
    pub stdin: Option<String>,
    pub expected_output: Option<String>,
    #[serde(deserialize_with = "lenient")]
    pub language_id: Option<u32>,
    pub additional_files: Option<String>,
    compiler_options: Option<String>,
    command_line_arguments: Option<String>,
    pub callback_url: Option<String>,
    #[serde(deserialize_with = "lenient")]
    number_of_runs: Option<u32>,
    #[serde(deserialize_with = "lenient")]
    pub cpu_time_limit: Option<f64>,
    #[serde(deserialize_with = "lenient")]
    pub wall_time_limit: Option<f64>,
    #[serde(deserialize_with = "lenient")]
    pub memory_limit: Option<f64>,
    #[serde(deserialize_with = "lenient")]
    pub stack_limit: Option<f64>,
    #[serde(deserialize_with = "lenient")]
    max_processes_and_or_threads: Option<u32>,
    #[serde(deserialize_with = "lenient")]
    pub max_file_size: Option<f64>,
    #[serde(deserialize_with = "lenient")]
    redirect_stderr_to_stdout: Option<bool>,
    #[serde(deserialize_with = "lenient")]
    enable_network: Option<bool>,
}

/// Judge0 also takes a number or a boolean in quotes, and an empty string for none.
fn lenient<'de, D: Deserializer<'de>, T: serde::de::DeserializeOwned>(
    from: D,
) -> Result<Option<T>, D::Error> {
    let parsed = match Value::deserialize(from)? {
        Value::String(text) if text.trim().is_empty() => Ok(None),
        Value::String(text) => serde_json::from_str(&text),
        other => serde_json::from_value(other),
    };
    parsed.map_err(serde::de::Error::custom)
}

impl Submission {
    /// Fills in the limits that it leaves to the policy.
    pub fn read(fields: Value, encoding: Encoding, policy: &Policy) -> ApiResult<Self> {
        let Object(mut this): Object<Self> = body::read(fields, "submission")?;
        let texts = [
            ("source_code", &mut this.source_code),
            ("stdin", &mut this.stdin),
            ("expected_output", &mut this.expected_output),
        ];
        for (field, text) in texts {
            *text = text
                .take()
                .map(|text| encoding.decode(padded(text, encoding), field))
                .transpose()?
                .map(|bytes| Encoding::Base64.encode(&bytes));
        }
        let usual = Defaults::of(&policy.limits_of(Stage::Run));
        // Judge0's own default for the wall time would cut a longer limit on CPU time short.
        let wall = this
            .cpu_time_limit
            .map_or(usual.wall_time, |cpu| (2.0 * cpu).max(usual.wall_time).min(usual.max_wall_time));
        this.cpu_time_limit.get_or_insert(usual.cpu_time);
        this.wall_time_limit.get_or_insert(wall);
        this.memory_limit.get_or_insert(usual.memory as f64);
        this.stack_limit.get_or_insert(usual.stack as f64);
        this.max_processes_and_or_threads.get_or_insert(usual.processes);
        this.max_file_size.get_or_insert(usual.output as f64);
        this.number_of_runs.get_or_insert(1);
        this.redirect_stderr_to_stdout.get_or_insert(false);
        this.enable_network.get_or_insert(policy.has_network());
        this.callback_url.take_if(|url| url.is_empty());
        this.additional_files.take_if(|zip| zip.is_empty());
        Ok(this)
    }

    fn limits(&self, policy: &Policy) -> ApiResult<Map<String, Value>> {
        let asked = [
            ("cpu_time_limit", self.cpu_time_limit, "cpu_time", "s"),
            ("wall_time_limit", self.wall_time_limit, "timeout", "s"),
            ("memory_limit", self.memory_limit, "memory", "KiB"),
            (
                "max_processes_and_or_threads",
                self.max_processes_and_or_threads.map(Into::into),
                "processes",
                "",
            ),
            ("stack_limit", self.stack_limit, "stack", "KiB"),
            ("max_file_size", self.max_file_size, "output", "KiB"),
        ];
        let checked = |(field, number, key, unit): (&str, Option<f64>, &str, &str)| {
            let value = Value::from(format!("{}{unit}", number?));
            Some(narrow(policy.clone(), Stage::Run, key, &value, field).map(|_| (key.into(), value)))
        };
        asked.into_iter().filter_map(checked).collect()
    }
}

/// What a submission gets of a policy's limits if it names none, in Judge0's units.
pub(super) struct Defaults {
    pub cpu_time: f64,
    pub wall_time: f64,
    pub max_cpu_time: f64,
    pub max_wall_time: f64,
    pub memory: u64,
    pub stack: u64,
    pub output: u64,
    pub processes: u32,
}

impl Defaults {
    pub fn of(limits: &Limits) -> Self {
        let seconds =
            |time: Option<std::time::Duration>| time.unwrap_or_default().as_secs_f64().min(86_400.0);
        let max_wall_time = seconds(limits.timeout);
        let max_cpu_time = seconds(limits.cpu_time).min(max_wall_time);
        let [memory, stack, output] =
            [limits.memory, limits.stack, limits.output].map(|bytes| bytes.unwrap_or(0) >> 10);
        let (cpu_time, wall_time) = (max_cpu_time.min(5.0), max_wall_time.min(10.0));
        Self {
            cpu_time,
            wall_time,
            max_cpu_time,
            max_wall_time,
            memory,
            stack,
            output,
            processes: limits.processes.unwrap_or(1),
        }
    }
}

/// It runs under the tenant's first policy.
pub(in crate::service::api) fn to_request(
    caller: &Caller,
    submission: Submission,
) -> ApiResult<JudgeRequest> {
    let effective = caller.tenant.effective();
    let policy = effective.policy(None)?.policy;
    let limits = body::read(Value::Object(submission.limits(&policy)?), "submission")?;
    let Submission { source_code, stdin, expected_output, language_id, additional_files, .. } = submission;
    let id = language_id.ok_or_else(|| Failure::invalid("language_id", "can't be blank"))?;
    let found =
        tables::languages(&caller.service, policy.image_name().is_some()).find(|language| language.id == id);
    let found = found
        .ok_or_else(|| Failure::invalid("language_id", format!("language with id {id} doesn't exist")))?;
    let runs = submission.number_of_runs.filter(|runs| (1..=MAX_RUNS).contains(runs));
    let runs = runs
        .ok_or_else(|| Failure::invalid("number_of_runs", format!("write a number from 1 to {MAX_RUNS}")))?;
    if submission.enable_network == Some(true) && !policy.has_network() {
        return Err(
            Failure::invalid("enable_network", "your policy has no network").with_hint("Ask the operator")
        );
    }
    if let Some(url) = &submission.callback_url {
        let hint = "Ask the operator to list its host in callback_hosts";
        let refused =
            |error: stockade::Error| Failure::invalid("callback_url", error.cause()).with_hint(hint);
        effective.config.callback_policy().check_url(url).map_err(refused)?;
    }
    let content = match (id, source_code.filter(|code| !code.is_empty())) {
        (MULTI_FILE, _) if additional_files.is_none() => {
            return Err(Failure::invalid("additional_files", "can't be blank"));
        }
        (MULTI_FILE, _) => Encoding::Base64.encode(MULTI_FILE_RUN.as_bytes()),
        (_, code) => code.ok_or_else(|| Failure::invalid("source_code", "can't be blank"))?,
    };
    let encoding = Some(Encoding::Base64);
    let solution = Job {
        language: Some(found.language.name().into()),
        files: Some(vec![Object(File { path: found.source_file.into(), content, encoding })]),
        zip: additional_files.map(|zip| Encoding::Base64.decode(zip, "additional_files")).transpose()?,
        compile_command: (id == MULTI_FILE)
            .then(|| ["bash", "-c", MULTI_FILE_COMPILE].map(Into::into).into()),
        compile_args: words(submission.compiler_options, "compiler_options")?,
        args: words(submission.command_line_arguments, "command_line_arguments")?,
        merge_output: submission.redirect_stderr_to_stdout,
        limits: Some(limits),
        encoding,
        ..Job::default()
    };
    let cases = vec![Object(Case { stdin, expected_output, encoding, ..Case::default() })];
    Ok(JudgeRequest {
        solution,
        own: JudgeFields {
            cases,
            runs: Some(runs as usize),
            stop_on_failure: Some(true),
            ..JudgeFields::default()
        },
    })
}

/// Judge0 takes base64 without its padding.
fn padded(text: String, encoding: Encoding) -> String {
    let length = text.bytes().filter(|byte| !byte.is_ascii_whitespace()).count();
    if encoding == Encoding::Base64 { text + &"=".repeat(length.next_multiple_of(4) - length) } else { text }
}

/// Splits as a shell does, and expands nothing.
fn words(text: Option<String>, field: &str) -> ApiResult<Option<Vec<String>>> {
    let Some(text) = text.filter(|text| !text.trim().is_empty()) else { return Ok(None) };
    if text.chars().count() > MAX_OPTIONS {
        return Err(Failure::invalid(field, format!("it is over {MAX_OPTIONS} characters")));
    }
    shlex::split(&text).map(Some).ok_or_else(|| Failure::invalid(field, "a quote is not closed"))
}
