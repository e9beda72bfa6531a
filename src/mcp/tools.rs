//! The tools' descriptions and schemas, and the dispatch of a call.

use rmcp::handler::server::common::schema_for_input;
use rmcp::model::{JsonObject, Tool, ToolAnnotations};
use rmcp::schemars::JsonSchema;
use serde::de::DeserializeOwned;
use serde_json::Value;
use stockade::{Error, ErrorCode, Language, Result};

use super::ToolResult;
use super::changes::ListChanges;
use super::edit::EditFile;
use super::files::{ApplyPatch, ListDir, ReadFile, WriteFile};
use super::instructions::keeps_background;
use super::processes::ProcessCall;
use super::runs::{Exec, RunCode, RunPython, ShellCall};
use super::session::{Reset, Session};
use super::snapshots::{MAX_SNAPSHOTS, SnapshotCall};

pub(super) enum ToolCall {
    RunPython(RunPython),
    RunCode(RunCode),
    Exec(Exec),
    Shell(ShellCall),
    Process(ProcessCall),
    ReadFile(ReadFile),
    WriteFile(WriteFile),
    EditFile(EditFile),
    ListDir(ListDir),
    ApplyPatch(ApplyPatch),
    Reset(Reset),
    Snapshot(SnapshotCall),
    Changes(ListChanges),
}

impl ToolCall {
    /// `None` if there is no such tool.
    pub fn parse(name: &str, given: JsonObject) -> Option<Result<Self>> {
        Some(match name {
            "run_python" => arguments(given).map(Self::RunPython),
            "run_code" => arguments(given).map(Self::RunCode),
            "exec" => arguments(given).map(Self::Exec),
            "shell" => arguments(given).map(Self::Shell),
            "process" => arguments(given).map(Self::Process),
            "read_file" => arguments(given).map(Self::ReadFile),
            "write_file" => arguments(given).map(Self::WriteFile),
            "edit_file" => arguments(given).map(Self::EditFile),
            "list_dir" => arguments(given).map(Self::ListDir),
            "apply_patch" => arguments(given).map(Self::ApplyPatch),
            "reset" => arguments(given).map(Self::Reset),
            "snapshot" => arguments(given).map(Self::Snapshot),
            "changes" => arguments(given).map(Self::Changes),
            _ => return None,
        })
    }

    pub fn is_read_only(&self) -> bool {
        matches!(self, Self::ReadFile(_) | Self::ListDir(_) | Self::Changes(_))
    }

    pub async fn execute(self, session: &Session, result: &mut ToolResult) -> Result<()> {
        match self {
            Self::RunPython(call) => call.execute(&session.context(result).await?, result).await,
            Self::RunCode(call) => call.execute(&session.context(result).await?, result).await,
            Self::Exec(call) => call.execute(&session.context(result).await?, result).await,
            Self::Shell(call) => call.execute(&session.context(result).await?, result).await,
            Self::Process(call) => call.execute(&session.context(result).await?, result).await,
            Self::ReadFile(call) => call.execute(&session.context(result).await?, result).await,
            Self::WriteFile(call) => call.execute(&session.context(result).await?, result).await,
            Self::EditFile(call) => call.execute(&session.context(result).await?, result).await,
            Self::ListDir(call) => call.execute(&session.context(result).await?, result).await,
            Self::ApplyPatch(call) => call.execute(&session.context(result).await?, result).await,
            Self::Changes(call) => call.execute(&session.context(result).await?, result).await,
            Self::Reset(call) => call.execute(session, result).await,
            Self::Snapshot(call) => call.execute(session, result).await,
        }
    }
}

fn arguments<T: DeserializeOwned>(given: JsonObject) -> Result<T> {
    serde_path_to_error::deserialize(Value::Object(given))
        .map_err(|why| Error::new(ErrorCode::InvalidRequest, format!("the arguments are wrong: {why}")))
}

pub(super) fn list(session: &Session) -> Vec<Tool> {
    let guest = &session.guest;
    let needing = |language: &str, name: &str| match guest.lacks(language) {
        true => format!(" The image has no {name}, so this works only once that is installed."),
        false => String::new(),
    };
    let shell = if guest.lacks("bash") { "an sh" } else { "a Bash" };
    let reads = || ToolAnnotations::new().read_only(true).open_world(false);
    let (leftovers, lifetime) = match keeps_background(&session.policy) {
        true => ("What it leaves running becomes a background process", "until it ends or is stopped"),
        false => ("What it leaves running is killed", "for as long as one call may take"),
    };
    let mut tools = vec![
        tool::<RunPython>(
            "run_python",
            format!(
                "Run Python as a notebook cell. Variables and imports last between calls, and top-level await works. \
             Returns what it printed, the value of its last expression, and matplotlib figures as images. \
             `!command` runs a shell command, and magics such as %pip, %cd, %env, %%time and %%bash work.{}",
                needing("python", "Python")
            ),
        ),
        tool::<RunCode>(
            "run_code",
            format!("Compile if need be and run a whole program, in a new process. {}", languages(session)),
        ),
        tool::<Exec>(
            "exec",
            format!(
                "Run {shell} command line in a new shell, beside any other calls. Files last between calls, and \
                 variables and the working directory do not. {leftovers}."
            ),
        ),
        tool::<ShellCall>(
            "shell",
            format!(
                "Run a command line in the one lasting Bash, as in a terminal: the working directory, variables, \
             functions, an activated venv and & jobs carry over. Calls take turns. Stdin is empty, and stdout and \
             stderr come in their order. A timeout interrupts the command and keeps the shell.{}",
                needing("bash", "Bash")
            ),
        ),
        tool::<ProcessCall>(
            "process",
            format!(
                "Start a server, a watcher or an interactive program in the background, and look after it. It \
                 runs {lifetime}, without the shell's folder and variables. Every action but list returns the \
                 new output and the state. The last 1 MiB of output is kept."
            ),
        ),
        tool::<ReadFile>("read_file", "Read a text file, or see a PNG or JPEG image.").annotate(reads()),
        tool::<WriteFile>("write_file", "Create or replace a text file, with any folders above it."),
        tool::<EditFile>(
            "edit_file",
            "Replace exact text in a file. The rest of the file and its line endings stay as they are.",
        ),
        tool::<ListDir>("list_dir", "List a folder, with the size of each file.").annotate(reads()),
        tool::<ApplyPatch>(
            "apply_patch",
            "Change files with a unified diff, or a patch that starts with `*** Begin Patch`. Either all of it \
             applies or none.",
        ),
        tool::<Reset>(
            "reset",
            "Start afresh. `python` forgets the interpreter's variables. `shell` kills the lasting shell and its \
             jobs. `sandbox` replaces everything, and deletes the files that are not in a folder of the user's.",
        ),
    ];
    tools.extend(session.state_folder.is_some().then(|| {
        let about = format!(
            "Save the sandbox's files, list what was saved, or restore a snapshot in place of the sandbox. The \
             last {MAX_SNAPSHOTS} are kept, and the next connection starts from the newest. Processes, variables \
             and the user's own folders are not saved."
        );
        tool::<SnapshotCall>("snapshot", about)
    }));
    tools.extend(session.policy.has_review().then(|| {
        let about =
            "List the changes that are held back for the user to review, with their id. It applies nothing.";
        tool::<ListChanges>("changes", about).annotate(reads())
    }));
    tools
}

fn languages(session: &Session) -> String {
    let (guest, all) = (&session.guest, session.stockade.languages().iter().map(Language::name));
    let has = match guest.languages.join(", ") {
        none if none.is_empty() => "No language is installed.".into(),
        names => format!("The languages are {names}."),
    };
    match Vec::from_iter(all.filter(|name| guest.lacks(name))).join(", ") {
        none if none.is_empty() => has,
        others => format!("{has} These work once they are installed: {others}."),
    }
}

fn tool<T: JsonSchema + 'static>(name: &'static str, about: impl Into<String>) -> Tool {
    Tool::new(name, about.into(), schema_for_input::<T>().unwrap_or_default())
}
