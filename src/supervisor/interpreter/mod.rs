//! A Python interpreter that keeps its variables between cells.

mod events;
mod pipes;
mod session;

use std::path::PathBuf;
use std::sync::Arc;
use std::time::Duration;

use events::EventSender;
pub use events::{CellEvent, RunningCell};
use tokio::sync::{Mutex, mpsc, oneshot};
use tokio::task::JoinHandle;

use super::Sandbox;
use crate::language::cells::MAX_CODE;
use crate::policy::strings::check_variable;
use crate::{CellOutput, Error, ErrorCode, Limits, Result, Stage};

/// Runs cells of Python, one at a time, in a process that lasts between them.
///
/// The process starts with the first cell, and again after it has ended. Clones share it, and it is killed
/// with the last of them. It lives on the runtime of the call that started it.
///
/// ```
/// # #[tokio::main(flavor = "current_thread")]
/// # async fn main() -> stockade::Result<()> {
/// # use stockade::{Policy, Stockade};
/// let python = Stockade::new().await?.sandbox(&Policy::default()).await?.interpreter();
/// python.run("x = 6").await?;
/// assert_eq!(python.run("x * 7").await?.value.unwrap().text, "42");
/// # Ok(())
/// # }
/// ```
#[derive(Debug, Clone)]
pub struct Interpreter {
    sandbox: Sandbox,
    state: Arc<Mutex<State>>,
}

/// Code for an [`Interpreter`], of at most 4 MiB.
#[derive(Debug, Clone)]
pub struct Cell {
    code: String,
    timeout: Option<Duration>,
    variables: Vec<(String, String)>,
}

#[derive(Debug, Default)]
struct State {
    /// Where each process starts, in place of the policy's folder.
    cwd: Option<PathBuf>,
    session: Option<Handle>,
    /// A process has ended, and no result has said so.
    is_lost: bool,
}

#[derive(Debug)]
struct Handle {
    queue: mpsc::Sender<QueuedCell>,
    task: JoinHandle<()>,
}

/// A cell on its way to the session. Dropping the other end of `answer` interrupts it.
#[derive(Debug)]
struct QueuedCell {
    cell: Cell,
    timeout: Duration,
    events: Option<EventSender>,
    answer: oneshot::Sender<Answer>,
}

#[derive(Debug)]
enum Answer {
    Ran(Box<Result<CellOutput>>),
    /// The process had ended before this cell reached it.
    Returned(Cell),
}

impl Sandbox {
    /// A new interpreter in this sandbox, which shares its files and nothing else with any other.
    pub fn interpreter(&self) -> Interpreter {
        Interpreter { sandbox: self.clone(), state: Arc::default() }
    }

    /// As [`interpreter`](Self::interpreter), with a working directory of its own.
    #[doc(hidden)]
    pub fn interpreter_in(&self, cwd: Option<PathBuf>) -> Interpreter {
        Interpreter { sandbox: self.clone(), state: Arc::new(State { cwd, ..State::default() }.into()) }
    }
}

impl Interpreter {
    /// Runs a cell, after any that came before it. Dropping the future interrupts the cell as a timeout does.
    pub async fn run(&self, cell: impl Into<Cell>) -> Result<CellOutput> {
        let cell = cell.into();
        let timeout = cell.checked_timeout(&self.sandbox)?;
        self.state.lock().await.run(&self.sandbox, cell, timeout, None).await
    }

    /// Starts a cell, once any that came before it have ended, and gives its output and displays as they come.
    ///
    /// ```
    /// # #[tokio::main(flavor = "current_thread")]
    /// # async fn main() -> stockade::Result<()> {
    /// # use stockade::{CellEvent, Policy, Stockade};
    /// let python = Stockade::new().await?.sandbox(&Policy::default()).await?.interpreter();
    /// let mut cell = python.spawn("display(6)\n6 * 7").await?;
    /// let Some(CellEvent::Display(shown)) = cell.next_event().await else { panic!() };
    /// assert_eq!(shown.text, "6");
    /// assert_eq!(cell.wait().await?.value.unwrap().text, "42");
    /// # Ok(())
    /// # }
    /// ```
    pub async fn spawn(&self, cell: impl Into<Cell>) -> Result<RunningCell> {
        let cell = cell.into();
        let timeout = cell.checked_timeout(&self.sandbox)?;
        let (mut state, sandbox) = (self.state.clone().lock_owned().await, self.sandbox.clone());
        Ok(RunningCell::new(|events| async move { state.run(&sandbox, cell, timeout, Some(events)).await }))
    }

    /// Kills the process, once any cell that is running has ended. The next cell has no variables.
    pub async fn restart(&self) {
        let session = {
            let mut state = self.state.lock().await;
            state.is_lost = false;
            state.session.take()
        };
        if let Some(mut session) = session {
            // The session kills its process, and waits for it, when no more cells can come.
            session.queue = mpsc::channel(1).0;
            let _ = (&mut session.task).await;
        }
    }
}

impl State {
    async fn run(
        &mut self,
        sandbox: &Sandbox,
        mut cell: Cell,
        timeout: Duration,
        events: Option<EventSender>,
    ) -> Result<CellOutput> {
        let had_state = self.session.is_some();
        // The process of a sandbox that is stopping may live long enough to take a cell.
        self.session.take_if(|_| sandbox.is_stopped());
        // The process may have ended since the last cell. A new one never gives a cell back.
        for _ in 0..2 {
            let queue = self.session_in(sandbox);
            let (answer, answered) = oneshot::channel();
            let answer = match queue.send(QueuedCell { cell, timeout, events: events.clone(), answer }).await
            {
                Ok(()) => answered.await,
                Err(unsent) => Ok(Answer::Returned(unsent.0.cell)),
            };
            match answer {
                Ok(Answer::Ran(result)) => return self.record_result(*result, had_state),
                Ok(Answer::Returned(returned)) => (cell, self.session, self.is_lost) = (returned, None, true),
                Err(_) => break,
            }
        }
        self.record_result(
            Err(Error::internal("run the cell", "the interpreter's runtime has stopped")),
            had_state,
        )
    }

    fn session_in(&mut self, sandbox: &Sandbox) -> &mpsc::Sender<QueuedCell> {
        let cwd = self.cwd.clone();
        let start = || {
            let (queue, receiver) = mpsc::channel(1);
            // A task of its own, so that refused calls are answered and output is taken between cells too.
            Handle { queue, task: tokio::spawn(session::serve(sandbox.clone(), cwd, receiver)) }
        };
        &self.session.get_or_insert_with(start).queue
    }

    fn record_result(&mut self, mut result: Result<CellOutput>, had_state: bool) -> Result<CellOutput> {
        if result.as_ref().ok().is_none_or(|out| out.state_lost) {
            self.session = None;
        }
        match &mut result {
            Ok(out) => out.state_lost |= std::mem::take(&mut self.is_lost),
            Err(_) => self.is_lost |= had_state,
        }
        result
    }
}

impl Drop for Handle {
    fn drop(&mut self) {
        self.task.abort();
    }
}

impl Cell {
    /// A cell with the policy's timeout.
    pub fn new(code: impl Into<String>) -> Self {
        Self { code: code.into(), timeout: None, variables: Vec::new() }
    }

    /// Narrows the policy's timeout. A wider one is an error.
    #[must_use]
    pub fn timeout(self, timeout: Duration) -> Self {
        Self { timeout: Some(timeout), ..self }
    }

    /// Sets an environment variable for as long as the cell runs.
    #[doc(hidden)]
    #[must_use]
    pub fn env(mut self, name: impl Into<String>, value: impl Into<String>) -> Self {
        self.variables.push((name.into(), value.into()));
        self
    }

    fn checked_timeout(&self, sandbox: &Sandbox) -> Result<Duration> {
        for (name, value) in &self.variables {
            check_variable(name.as_ref(), value.as_ref())?;
            sandbox.policy().check_no_secret(name.as_ref(), value.as_ref())?;
        }
        let variables = self.variables.iter().map(|(name, value)| name.len() + value.len() + 2);
        if self.code.len() + variables.sum::<usize>() > MAX_CODE {
            return Err(Error::too_large("the cell exceeds 4 MiB: put its data in a file"));
        }
        let asked = Limits { timeout: self.timeout, ..Limits::new() };
        asked.check(ErrorCode::InvalidRequest)?;
        Ok(sandbox.policy().limits_of(Stage::Run).narrowed(&asked)?.command_limits().timeout)
    }
}

impl From<&str> for Cell {
    fn from(code: &str) -> Self {
        Self::new(code)
    }
}

impl From<String> for Cell {
    fn from(code: String) -> Self {
        Self::new(code)
    }
}
