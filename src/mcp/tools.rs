//! The tools' descriptions and schemas, and the dispatch of a call.

use rmcp::handler::server::common::schema_for_input;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::{Value, json};
use stockade::{Error, ErrorCode, Policy, Result, Stage, Stockade};

use super::files::{ApplyPatch, ListDir, ReadFile, WriteFile};
use super::runs::{Exec, RunCode, RunPython};
use super::{ToolContext, ToolResult};

pub(super) enum ToolCall {
    RunPython(RunPython),
    RunCode(RunCode),
    Exec(Exec),
    ReadFile(ReadFile),
    WriteFile(WriteFile),
    ListDir(ListDir),
    ApplyPatch(ApplyPatch),
}

impl ToolCall {
    /// `None` if there is no such tool.
    pub fn parse(name: &str, given: JsonObject) -> Option<Result<Self>> {
        Some(match name {
            "run_python" => arguments(given).map(Self::RunPython),
            "run_code" => arguments(given).map(Self::RunCode),
            "exec" => arguments(given).map(Self::Exec),
            "read_file" => arguments(given).map(Self::ReadFile),
            "write_file" => arguments(given).map(Self::WriteFile),
            "list_dir" => arguments(given).map(Self::ListDir),
            "apply_patch" => arguments(given).map(Self::ApplyPatch),
            _ => return None,
        })
    }

    pub async fn execute(self, context: &ToolContext, result: &mut ToolResult) -> Result<()> {
        match self {
            Self::RunPython(call) => call.execute(context, result).await,
            Self::RunCode(call) => call.execute(context, result).await,
            Self::Exec(call) => call.execute(context, result).await,
            Self::ReadFile(call) => call.execute(&context.sandbox, result).await,
            Self::WriteFile(call) => call.execute(&context.sandbox, result).await,
            Self::ListDir(call) => call.execute(&context.sandbox, result).await,
            Self::ApplyPatch(call) => call.execute(&context.sandbox, result).await,
        }
    }
}

fn arguments<T: DeserializeOwned>(given: JsonObject) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(given))
        .map_err(|why| Error::new(ErrorCode::InvalidRequest, format!("the arguments are wrong: {why}")))
}

pub(super) fn list(stockade: &Stockade) -> Vec<Tool> {
    let installed = stockade.languages().iter().filter(|language| language.locate().is_ok());
    let languages = Vec::from_iter(installed.map(stockade::Language::name)).join(", ");
    let reads = || ToolAnnotations::new().read_only(true).open_world(false);
    vec![
        tool::<RunPython>(
            "run_python",
            "Run Python as a notebook cell. Variables and imports last between calls, and top-level await works. \
             Returns what it printed, the value of its last expression, and matplotlib figures as images.",
        ),
        tool::<RunCode>(
            "run_code",
            format!(
                "Compile if need be and run a whole program, in a new process. The languages are {languages}."
            ),
        ),
        tool::<Exec>(
            "exec",
            "Run a Bash command line in /workspace. Files last between calls. The shell's variables, its working \
             directory and its background processes do not.",
        ),
        tool::<ReadFile>("read_file", "Read a text file, or see a PNG or JPEG image.").annotate(reads()),
        tool::<WriteFile>("write_file", "Create or replace a text file, with any folders above it."),
        tool::<ListDir>("list_dir", "List a folder, with the size of each file.").annotate(reads()),
        tool::<ApplyPatch>(
            "apply_patch",
            "Change files with a unified diff. Either all of it applies or none.",
        ),
    ]
}

fn tool<T: JsonSchema + 'static>(name: &'static str, about: impl Into<String>) -> Tool {
    Tool::new(name, about.into(), schema_for_input::<T>().unwrap_or_default())
}

pub(super) fn instructions(policy: &Policy) -> String {
    let limits = json!(policy.limits_of(Stage::Run));
    let limit = |key: &str| limits[key].as_str().unwrap_or_default();
    let network = match policy.has_network() {
        true => "It reaches only the hosts that the operator listed, through the proxy in its variables",
        false => "It has no network, so nothing can be downloaded or installed",
    };
    format!(
        "All tools share one Linux sandbox, which lasts as long as this connection. Relative paths are beneath \
         /workspace. {network}. A call may take {} and use {} of memory, and the sandbox's own files may come to {}.",
        limit("timeout"),
        limit("memory"),
        limit("disk"),
    )
}
