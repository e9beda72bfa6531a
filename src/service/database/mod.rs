//! The SQLite database in the state folder, on a thread of its own.
//!
//! All calls that are waiting share one transaction, and so one `fsync`. None is answered before that is on the disk.

use std::fs::File;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc;
use std::time::{Duration, SystemTime};

use nix::sched::{CloneFlags, unshare};
use rusqlite::Connection;
use stockade::Result;
use tokio::sync::oneshot;

use super::internal_error;

pub(super) const FILE: &str = "state.sqlite";
/// How long to wait for another process that has the same state folder.
const BUSY_TIMEOUT: Duration = Duration::from_secs(30);
const MAX_BATCH: usize = 64;
const SETTINGS: &str = "PRAGMA auto_vacuum = FULL; PRAGMA journal_mode = WAL; PRAGMA synchronous = FULL;
    PRAGMA foreign_keys = ON; PRAGMA temp_store = MEMORY; PRAGMA journal_size_limit = 67108864;";

/// Does the work, and returns what answers its caller once the outcome of the commit is known.
type Call = Box<dyn FnOnce(Result<&mut Connection>) -> Answer + Send>;
type Answer = Box<dyn FnOnce(&Result<()>)>;

#[derive(Clone)]
pub(super) struct Database(mpsc::Sender<Call>);

impl Database {
    /// Nothing is opened before the first call, which comes after root has been given up.
    ///
    /// SQLite opens files by their real paths, and the service's user may be unable to traverse the folder's parents.
    /// So with `is_root`, the thread makes the folder its own root directory.
    pub fn start(folder: PathBuf, is_root: bool) -> Result<Self> {
        let ((calls, queue), (started, has_started)) = (mpsc::channel(), mpsc::channel());
        let run = move || {
            let entered = match is_root {
                true => unshare(CloneFlags::CLONE_FS)
                    .and_then(|()| nix::unistd::chroot(&folder))
                    .map(|()| "/".into()),
                false => Ok(folder),
            };
            let _ = started.send(entered.as_ref().map(drop).map_err(|cause| *cause));
            entered.into_iter().for_each(|folder: PathBuf| serve(&folder.join(FILE), &queue));
        };
        std::thread::Builder::new().name("stockade-sqlite".into()).spawn(run).map_err(failed)?;
        has_started.recv().map_err(failed)?.map_err(failed)?;
        Ok(Self(calls))
    }

    /// Random, and the same for every copy of this database.
    pub async fn identity(&self) -> Result<String> {
        self.call(|db| db.query_one("SELECT id FROM identity", [], |row| row.get(0))).await
    }

    /// Runs `work` whole or not at all, even if this future is dropped.
    pub async fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> Result<T> {
        let (sender, answer) = oneshot::channel();
        let call: Call = Box::new(|connection| {
            let done = connection.and_then(|connection| {
                let savepoint = connection.savepoint().map_err(failed)?;
                work(&savepoint).and_then(|value| savepoint.commit().map(|()| value)).map_err(failed)
            });
            Box::new(|committed| drop(sender.send(done.and_then(|value| committed.clone().map(|()| value)))))
        });
        self.0.send(call).map_err(failed)?;
        answer.await.map_err(failed)?
    }
}

fn serve(path: &Path, queue: &mpsc::Receiver<Call>) {
    let mut opened = Err(failed("it is not open"));
    while let Ok(first) = queue.recv() {
        opened = opened.or_else(|_| open(path));
        let mut connection = opened.as_mut().map_err(|error| error.clone()).and_then(|connection| {
            connection.execute_batch("BEGIN IMMEDIATE").map(|()| connection).map_err(failed)
        });
        let run = |call: Call| match &mut connection {
            // A full disk makes SQLite roll back by itself.
            Ok(connection) if connection.is_autocommit() => {
                call(Err(failed("its transaction was rolled back")))
            }
            Ok(connection) => call(Ok(connection)),
            Err(error) => call(Err(error.clone())),
        };
        let answers = Vec::from_iter([first].into_iter().chain(queue.try_iter().take(MAX_BATCH)).map(run));
        let committed = connection.and_then(|connection| {
            connection
                .execute_batch("COMMIT")
                .inspect_err(|_| drop(connection.execute_batch("ROLLBACK")))
                .map_err(failed)
        });
        answers.into_iter().for_each(|answer| answer(&committed));
    }
}

fn open(path: &Path) -> Result<Connection> {
    // SQLite would let every user read it. Its other files get this one's mode.
    let _ = File::options().write(true).create_new(true).mode(0o600).open(path);
    let mut connection = Connection::open(path).map_err(failed)?;
    connection
        .busy_timeout(BUSY_TIMEOUT)
        .and_then(|()| connection.execute_batch(SETTINGS))
        .map_err(failed)?;
    let transaction =
        connection.transaction_with_behavior(rusqlite::TransactionBehavior::Immediate).map_err(failed)?;
    match transaction.pragma_query_value(None, "user_version", |row| row.get::<_, i64>(0)).map_err(failed)? {
        0 => transaction
            .execute_batch(concat!(include_str!("schema.sql"), include_str!("3.sql")))
            .map_err(failed)?,
        2 => transaction.execute_batch(include_str!("3.sql")).map_err(failed)?,
        3 => {}
        other => {
            return Err(failed(format_args!(
                "its format is version {other}. Run the Stockade that wrote it"
            )));
        }
    }
    transaction.commit().map_err(failed)?;
    Ok(connection)
}

fn failed(cause: impl std::fmt::Display) -> stockade::Error {
    internal_error(&format!("use {FILE} in the state folder"), cause)
}

pub(super) fn to_millis(time: SystemTime) -> i64 {
    time.duration_since(SystemTime::UNIX_EPOCH).unwrap_or_default().as_millis().try_into().unwrap_or(i64::MAX)
}

pub(super) fn from_millis(millis: i64) -> SystemTime {
    SystemTime::UNIX_EPOCH + Duration::from_millis(millis.try_into().unwrap_or(0))
}

/// Both databases' integers are signed.
pub(super) fn signed(count: impl TryInto<i64>) -> i64 {
    count.try_into().unwrap_or(i64::MAX)
}
