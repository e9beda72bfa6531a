//! The connection's one sandbox: its start, its replacement, and the ports that lead to it.

use std::ffi::OsStr;
use std::path::PathBuf;
use std::sync::Arc;

use rmcp::schemars::{self, JsonSchema};
use serde::Deserialize;
use stockade::{Error, ErrorCode, Forward, Interpreter, Policy, Result, Sandbox, Stockade};
use tokio::sync::Mutex;

use super::ToolResult;
use super::guest::Guest;
use super::processes::ReadOffsets;
use super::snapshots::StateFolder;
use crate::console::print_note;
use crate::flags::PublishedPort;

const MAX_WAITING_SETS: usize = 32;

pub(super) struct Session {
    pub stockade: Stockade,
    pub policy: Policy,
    pub guest: Guest,
    pub ports: Vec<PublishedPort>,
    pub state_folder: Option<StateFolder>,
    current: Mutex<Current>,
}

struct Current {
    context: ToolContext,
    /// One for each of the session's ports. `None` is one that has yet to lead to this sandbox.
    forwards: Vec<Option<Forward>>,
}

/// What the tools share, for as long as one sandbox lasts.
#[derive(Clone)]
pub(super) struct ToolContext {
    pub sandbox: Sandbox,
    pub python: Interpreter,
    pub policy: Policy,
    pub read_offsets: Arc<ReadOffsets>,
    /// Held by each tool that writes a file, so that none comes between an edit's read and its write.
    pub write_lock: Arc<Mutex<()>>,
}

#[derive(Deserialize, JsonSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Reset {
    target: ResetTarget,
}

#[derive(Deserialize, JsonSchema)]
#[serde(rename_all = "snake_case")]
#[schemars(inline)]
enum ResetTarget {
    Python,
    Shell,
    Sandbox,
}

impl ToolContext {
    /// Models expect `~` to expand as in a shell. A folder literally named `~` would invite `rm -r ~`.
    pub fn expand_tilde(&self, path: &str) -> PathBuf {
        match path.strip_prefix('~').filter(|rest| rest.is_empty() || rest.starts_with('/')) {
            Some(rest) => [self.sandbox.home().as_os_str(), rest.as_ref()].join(OsStr::new("")).into(),
            None => path.into(),
        }
    }

    fn new(sandbox: Sandbox, policy: &Policy) -> Self {
        let (python, policy) = (sandbox.interpreter(), policy.clone());
        Self { sandbox, python, policy, read_offsets: Arc::default(), write_lock: Arc::default() }
    }
}

impl Session {
    /// Also says whether the sandbox was resumed from a snapshot.
    pub async fn start(
        stockade: Stockade,
        policy: Policy,
        mut ports: Vec<PublishedPort>,
        state_folder: Option<StateFolder>,
    ) -> Result<(Self, bool)> {
        let (sandbox, is_resumed) = resume_or_create(&stockade, &policy, state_folder.as_ref()).await?;
        let mut forwards = Vec::new();
        for port in &mut ports {
            forwards.push(Some(port.open(&sandbox).await?));
            print_note(&port.announcement());
        }
        let guest = Guest::of(&sandbox, &policy).await?;
        let current = Current { context: ToolContext::new(sandbox, &policy), forwards }.into();
        Ok((Self { stockade, policy, guest, ports, state_folder, current }, is_resumed))
    }

    /// The sandbox as it is, even if it has stopped.
    pub async fn sandbox(&self) -> Sandbox {
        self.current.lock().await.context.sandbox.clone()
    }

    /// For one call. A sandbox that has stopped is replaced first.
    pub async fn context(&self, result: &mut ToolResult) -> Result<ToolContext> {
        let mut current = self.current.lock().await;
        if current.context.sandbox.is_stopped() {
            let (sandbox, is_resumed) =
                resume_or_create(&self.stockade, &self.policy, self.state_folder.as_ref()).await?;
            current.replace(ToolContext::new(sandbox, &self.policy)).await;
            let lost = match is_resumed {
                true => "It has the files of the newest snapshot. Variables and processes are gone",
                false => "Files and variables are gone",
            };
            result.push_note(&format!(
                "the sandbox had reached the end of its time, so this is a new one. {lost}."
            ));
        }
        current.publish(&self.ports, result).await;
        Ok(current.context.clone())
    }

    /// So that the user can review them at any time, and a client that kills the server loses none.
    pub async fn store_changes(&self, result: &mut ToolResult) {
        if self.policy.has_review()
            && let Err(error) = Box::pin(self.sandbox().await.recent_changes()).await
        {
            result.push_note(&format!("{error}."));
        }
    }

    /// Each sandbox leaves a set of changes on the host's disk, so a model must not be able to make any number.
    pub async fn check_room_for_changes(&self) -> Result<()> {
        match self.policy.has_review() && self.stockade.change_store().list().await?.len() >= MAX_WAITING_SETS
        {
            true => Err(Error::new(
                ErrorCode::OverQuota,
                format!("{MAX_WAITING_SETS} sets of changes wait already"),
            )
            .with_hint("Ask the user to apply or discard some, with `stockade changes`")),
            false => Ok(()),
        }
    }

    /// Stops the present sandbox, with any calls that are running in it.
    pub async fn replace(&self, sandbox: Sandbox, result: &mut ToolResult) {
        let mut current = self.current.lock().await;
        current.replace(ToolContext::new(sandbox, &self.policy)).await;
        current.publish(&self.ports, result).await;
    }
}

async fn resume_or_create(
    stockade: &Stockade,
    policy: &Policy,
    folder: Option<&StateFolder>,
) -> Result<(Sandbox, bool)> {
    match folder.zip(folder.map(StateFolder::newest).transpose()?.flatten()) {
        Some((folder, id)) => Ok((folder.snapshots.resume(stockade, policy, &id).await?, true)),
        None => Ok((stockade.sandbox(policy).await?, false)),
    }
}

impl Current {
    async fn replace(&mut self, context: ToolContext) {
        let old = std::mem::replace(&mut self.context, context);
        self.forwards.fill_with(|| None);
        old.sandbox.stop().await;
    }

    /// A port that cannot be opened is tried again at the next call.
    async fn publish(&mut self, ports: &[PublishedPort], result: &mut ToolResult) {
        let closed = ports.iter().copied().zip(&mut self.forwards).filter(|(_, forward)| forward.is_none());
        for (mut port, forward) in closed {
            match port.open(&self.context.sandbox).await {
                Ok(opened) => *forward = Some(opened),
                Err(error) => result.push_note(&format!(
                    "port {} is not published for now: {}.",
                    port.port,
                    error.cause()
                )),
            }
        }
    }
}

impl Reset {
    pub async fn execute(self, session: &Session, result: &mut ToolResult) -> Result<()> {
        let done = match self.target {
            ResetTarget::Python => {
                session.context(result).await?.python.restart().await;
                "The interpreter's variables and imports are gone. Files are kept."
            }
            ResetTarget::Shell => {
                session.context(result).await?.sandbox.shell().reset().await;
                "The shell's folder, variables and jobs are gone. Files are kept."
            }
            ResetTarget::Sandbox => {
                session.check_room_for_changes().await?;
                session.replace(session.stockade.sandbox(&session.policy).await?, result).await;
                "This is a new sandbox. Variables, processes and the sandbox's own files are gone."
            }
        };
        result.push_text(done);
        Ok(())
    }
}
