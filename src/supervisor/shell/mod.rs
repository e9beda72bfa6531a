//! A sandbox's lasting shell, in which the folder, variables and functions carry over between commands.

mod protocol;
mod session;

use std::time::Duration;

use session::{Answer, Request};
use tokio::sync::{Mutex, mpsc, oneshot, watch};

use crate::error::Context;
use crate::{Error, ErrorCode, ExecOutput, Limits, Result, Sandbox, Stage};

const MAX_LINE: usize = 1 << 20;
const RESTARTED: &str =
    "the shell had ended, so this command ran in a new one, without the earlier folder and variables";

/// Runs command lines in one Bash, one at a time, as a terminal would. Cloning is cheap.
///
/// Bash starts with the first command, and again after it has ended. It lives on the runtime of the call that
/// started it. Its background jobs last as long as it does, and their output comes with the next result.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// # use stockade::{Policy, Stockade};
/// let shell = Stockade::new().await?.sandbox(&Policy::default()).await?.shell();
/// shell.run("cd /tmp && export A=1").await?;
/// assert_eq!(shell.run("echo $PWD $A").await?.stdout.text(), "/tmp 1\n");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Shell(Sandbox);

/// Input for a [`Shell`], of at most 1 MiB. It may have several lines. Its standard input is empty.
#[derive(Debug, Clone)]
pub struct ShellCommand {
    line: String,
    timeout: Option<Duration>,
    merges_output: bool,
}

#[derive(Debug, Default)]
pub(super) struct ShellState {
    /// Held for the length of a command.
    queue: Mutex<Option<mpsc::Sender<Request>>>,
    /// Apart from `queue`, so that a reset need not wait for a command. The session holds the receiver.
    reset: std::sync::Mutex<Option<watch::Sender<bool>>>,
    /// The result of a shell that ended between two commands.
    unreported: std::sync::Mutex<Option<ExecOutput>>,
}

impl Sandbox {
    /// The sandbox's one lasting shell.
    pub fn shell(&self) -> Shell {
        Shell(self.clone())
    }
}

impl Shell {
    /// Runs a command line, after any that came before it.
    ///
    /// At a timeout, or if the future is dropped, the processes of this command get SIGINT and then SIGKILL. The
    /// shell and its earlier jobs go on. If the shell does end, as at an `exit`, the result has a note.
    pub async fn run(&self, command: impl Into<ShellCommand>) -> Result<ExecOutput> {
        let command: ShellCommand = command.into();
        let timeout = command.checked_timeout(&self.0)?;
        let mut queue = self.0.shell_state().queue.lock().await;
        let request = || {
            let (ShellCommand { line, merges_output, .. }, (answer, answered)) =
                (command.clone(), oneshot::channel());
            (Request { line, timeout, merges_output, answer }, answered)
        };
        let (mut answer, mut has_restarted) = (None, false);
        if let Some(queue) = &*queue {
            let (request, mut answered) = request();
            let _ = queue.send(request).await;
            // A request that is not answered did not reach the shell, which had ended since the last command.
            answer = tokio::select! {
                        answer = &mut answered => answer.ok(),
            () = queue.closed() => answered.try_recv().ok(),
                        };
            has_restarted = answer.is_none() && self.reset_sender().is_some_and(|reset| !*reset.borrow());
        }
        let Answer { result, has_shell_ended } = match answer {
            Some(answer) => answer,
            None => {
                let (request, answered) = request();
                *queue = Some(self.start(request));
                answered.await.doing("wait for the shell")?
            }
        };
        queue.take_if(|_| has_shell_ended);
        result.map(|out| if has_restarted { self.with_restart_notes(out) } else { out })
    }

    /// Says that the shell before had ended, and what its own result would have said.
    fn with_restart_notes(&self, mut out: ExecOutput) -> ExecOutput {
        out.add_remark(RESTARTED, None);
        if let Some(last) = self.0.shell_state().unreported.lock().ok().and_then(|mut last| last.take()) {
            last.notes
                .into_iter()
                .for_each(|note| out.add_remark(format!("the earlier shell: {}", note.text), note.key));
            if let Some(id) = last.background {
                out.add_remark(format!("the earlier shell's jobs are now the background process {id}"), None);
            }
        }
        out
    }

    /// Kills the shell with all of its jobs and any command that is running, and waits until they are dead.
    pub async fn reset(&self) {
        if let Some(reset) = self.reset_sender() {
            reset.send_replace(true);
            reset.closed().await;
        }
    }

    /// Whether Bash is running, and so holds memory.
    pub fn is_running(&self) -> bool {
        self.reset_sender().is_some_and(|reset| !reset.is_closed())
    }

    fn reset_sender(&self) -> Option<watch::Sender<bool>> {
        self.0.shell_state().reset.lock().ok()?.clone()
    }

    /// A task of its own, so that refused calls are answered and output is taken between commands too.
    fn start(&self, first: Request) -> mpsc::Sender<Request> {
        let ((queue, requests), (reset, resets)) = (mpsc::channel(1), watch::channel(false));
        self.0.shell_state().reset.lock().into_iter().for_each(|mut own| *own = Some(reset.clone()));
        tokio::spawn(session::serve(self.0.unowned(), first, requests, resets));
        queue
    }
}

impl ShellCommand {
    /// A command line with the policy's timeout.
    pub fn new(line: impl Into<String>) -> Self {
        Self { line: line.into(), timeout: None, merges_output: false }
    }

    /// Narrows the policy's timeout. A wider one is an error.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// As [`Command::merge_output`](crate::Command::merge_output).
    #[must_use]
    pub fn merge_output(self) -> Self {
        Self { merges_output: true, ..self }
    }

    fn checked_timeout(&self, sandbox: &Sandbox) -> Result<Duration> {
        if self.line.len() > MAX_LINE {
            return Err(
                Error::too_large("the command exceeds 1 MiB").with_hint("Write it to a file, and run that")
            );
        }
        if self.line.contains('\0') {
            return Err(
                Error::request("the command holds a NUL byte").with_hint("Write it as \\0 for printf")
            );
        }
        let asked = Limits { timeout: self.timeout, ..Limits::new() };
        asked.check(ErrorCode::InvalidRequest)?;
        Ok(sandbox.policy().limits_of(Stage::Run).narrowed(&asked)?.command_limits().timeout)
    }
}

impl From<&str> for ShellCommand {
    fn from(line: &str) -> Self {
        Self::new(line)
    }
}

impl From<String> for ShellCommand {
    fn from(line: String) -> Self {
        Self::new(line)
    }
}
