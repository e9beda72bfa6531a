//! The job store on SQLite. A node is a process, which shows that it lives by holding a lock on one byte of `nodes`.

use std::fs::File;
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::{Duration, SystemTime};

use futures_util::FutureExt;
use nix::fcntl::{FcntlArg, fcntl};
use rusqlite::types::Type;
use rusqlite::{Connection, OptionalExtension, Row, params};
use serde::de::DeserializeOwned;
use sha2::{Digest, Sha256};

use super::store::{
    ClaimedJob, Ending, JobInfo, JobQuota, JobStore, NewJob, Page, Refusal, Waiting, name_of,
};
use crate::service::database::{Database, from_millis, signed, to_millis};
use crate::service::store::StoreFuture;

/// What a job's rows take beside its request and its result.
const ROW_BYTES: usize = 1024;
/// How many jobs one sweep removes, so that it does not hold up other calls.
const MAX_SWEPT: u32 = 2000;
const INFO: &str = "sequence, id, kind, state, attempts, created, ended, expires, bytes";

pub(crate) struct SqliteJobs {
    database: Database,
    node: i64,
    nodes: Arc<File>,
    has_swept: AtomicBool,
    /// This node runs only the jobs that were submitted with a key of this name.
    pub only_key: Option<String>,
}

impl SqliteJobs {
    pub fn new(database: Database, folder: &Path) -> io::Result<Self> {
        let nodes = File::options()
            .read(true)
            .write(true)
            .create(true)
            .truncate(false)
            .mode(0o600)
            .open(folder.join("nodes"))?;
        let node = (getrandom::u64().map_err(io::Error::other)? >> 2).cast_signed();
        fcntl(&nodes, FcntlArg::F_OFD_SETLK(&lock_of(node)))?;
        Ok(Self { database, node, nodes: nodes.into(), has_swept: false.into(), only_key: None })
    }

    fn call<T: Send + 'static>(
        &self,
        work: impl FnOnce(&Connection) -> rusqlite::Result<T> + Send + 'static,
    ) -> StoreFuture<'_, T> {
        self.database.call(work).boxed()
    }

    fn body(&self, table: &'static str, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>> {
        // By its id, since a removed job's sequence can be given again if the clock steps back.
        let sql = format!("SELECT body FROM {table} JOIN jobs ON job = sequence WHERE id = ?");
        let job = job.id.clone();
        self.call(move |db| db.query_row(&sql, [job], |row| row.get(0)).optional())
    }
}

#[expect(clippy::cast_possible_truncation, reason = "both constants are below 3")]
fn lock_of(node: i64) -> libc::flock {
    libc::flock {
        l_type: libc::F_WRLCK as i16,
        l_whence: libc::SEEK_SET as i16,
        l_start: node,
        l_len: 1,
        l_pid: 0,
    }
}

fn is_unlocked(nodes: &File, mut lock: libc::flock) -> bool {
    fcntl(nodes, FcntlArg::F_OFD_GETLK(&mut lock)).is_ok() && i32::from(lock.l_type) == libc::F_UNLCK
}

/// Whether any process is a node of this state folder.
pub(crate) fn has_running_service(folder: &Path) -> bool {
    // A length of 0 reaches to the end of the file, however long.
    File::open(folder.join("nodes"))
        .is_ok_and(|nodes| !is_unlocked(&nodes, libc::flock { l_len: 0, ..lock_of(0) }))
}

fn named<T: DeserializeOwned>(row: &Row<'_>, column: usize) -> rusqlite::Result<T> {
    serde_json::from_value(row.get::<_, String>(column)?.into())
        .map_err(|cause| rusqlite::Error::FromSqlConversionFailure(column, Type::Text, cause.into()))
}

/// From the columns of [`INFO`].
fn info(row: &Row<'_>) -> rusqlite::Result<JobInfo> {
    Ok(JobInfo {
        sequence: row.get(0)?,
        id: row.get(1)?,
        kind: named(row, 2)?,
        state: named(row, 3)?,
        attempts: row.get(4)?,
        created: from_millis(row.get(5)?),
        ended: row.get::<_, Option<_>>(6)?.map(from_millis),
        expires: row.get::<_, Option<_>>(7)?.map(from_millis),
        bytes: row.get::<_, i64>(8)?.unsigned_abs(),
    })
}

/// The queued jobs, and the bytes of all.
fn load_of(db: &Connection, tenant: &str) -> rusqlite::Result<(i64, i64)> {
    let sql = "SELECT queued_jobs, job_bytes FROM tenants WHERE name = ?";
    Ok(db.query_row(sql, [tenant], |row| row.try_into()).optional()?.unwrap_or_default())
}

/// The time now, and when a job that ends now expires.
fn end_times(retention: Duration) -> (i64, i64) {
    let now = to_millis(SystemTime::now());
    (now, now.saturating_add(signed(retention.as_millis())))
}

fn add(
    db: &Connection,
    tenant: &str,
    jobs: Vec<NewJob>,
    quota: JobQuota,
) -> rusqlite::Result<Result<Vec<JobInfo>, Refusal>> {
    let ((mut queued, mut stored), mut checked) = (load_of(db, tenant)?, Vec::new());
    let find = format!("SELECT {INFO}, request_sha256 FROM jobs WHERE tenant = ? AND idempotency_key = ?");
    for job in jobs {
        let (hash, bytes) = (Sha256::digest(&job.request).to_vec(), signed(job.request.len() + ROW_BYTES));
        let earlier = db.query_row(&find, params![tenant, job.idempotency_key], |row| {
            Ok((info(row)?, row.get::<_, Vec<u8>>(9)?))
        });
        match earlier.optional()? {
            Some((earlier, own)) if own == hash && earlier.kind == job.kind => checked.push(Err(earlier)),
            Some(_) => return Ok(Err(Refusal::KeyIsTaken)),
            None if queued >= quota.queued.into() => return Ok(Err(Refusal::QueueIsFull)),
            None if stored + bytes > signed(quota.bytes) => return Ok(Err(Refusal::OverBytes)),
            None => {
                (queued, stored) = (queued + 1, stored + bytes);
                checked.push(Ok((job, hash, bytes)));
            }
        }
    }
    let insert = format!(
        "INSERT INTO jobs (sequence, id, tenant, kind, idempotency_key, request_sha256, key_name, request_id, needs_callback, created, bytes, max_attempts)
         VALUES (max(?9 * 1000, (SELECT coalesce(max(sequence), 0) + 1 FROM jobs)), ?1, ?2, ?3, ?4, ?5, ?6, ?7, ?8, ?9, ?10, ?11)
         RETURNING {INFO}"
    );
    let insert = |(job, hash, bytes): (NewJob, Vec<u8>, i64)| {
        let NewJob { id, kind, idempotency_key, key_name, request_id, request, needs_callback, max_attempts } =
            job;
        let now = to_millis(SystemTime::now());
        let values = params![
            id,
            tenant,
            name_of(kind),
            idempotency_key,
            hash,
            key_name,
            request_id,
            needs_callback,
            now,
            bytes,
            max_attempts
        ];
        let added = db.prepare(&insert)?.query_one(values, info)?;
        db.execute("INSERT INTO requests VALUES (?, ?)", params![added.sequence, request]).map(|_| added)
    };
    checked.into_iter().map(|job| job.map_or_else(Ok, &insert)).collect::<rusqlite::Result<_>>().map(Ok)
}

fn claim(
    db: &Connection,
    tenant: String,
    node: i64,
    only_key: Option<String>,
) -> rusqlite::Result<Option<ClaimedJob>> {
    let sql = format!(
        "UPDATE jobs SET state = 'running', node = ?1, attempts = attempts + 1
         WHERE sequence = (SELECT sequence FROM jobs WHERE state = 'queued' AND tenant = ?2
                           AND (?3 IS NULL OR key_name = ?3) ORDER BY sequence LIMIT 1)
         RETURNING {INFO}, key_name, request_id, needs_callback, max_attempts"
    );
    let read = |row: &Row<'_>| Ok((info(row)?, row.get(9)?, row.get(10)?, row.get(11)?, row.get(12)?));
    let Some((info, key_name, request_id, needs_callback, max_attempts)) =
        db.query_one(&sql, params![node, tenant, only_key], read).optional()?
    else {
        return Ok(None);
    };
    let request =
        db.query_row("SELECT body FROM requests WHERE job = ?", [info.sequence], |row| row.get(0))?;
    let stored_bytes = load_of(db, &tenant)?.1.unsigned_abs();
    Ok(Some(ClaimedJob {
        tenant,
        info,
        key_name,
        request_id,
        request,
        needs_callback,
        stored_bytes,
        max_attempts,
        token: None,
    }))
}

impl JobStore for SqliteJobs {
    fn add(
        &self,
        tenant: &str,
        jobs: Vec<NewJob>,
        quota: JobQuota,
    ) -> StoreFuture<'_, Result<Vec<JobInfo>, Refusal>> {
        let tenant = tenant.to_owned();
        self.call(move |db| add(db, &tenant, jobs, quota))
    }

    fn get(&self, tenant: &str, id: &str) -> StoreFuture<'_, Option<JobInfo>> {
        let names = [tenant, id].map(str::to_owned);
        self.call(move |db| {
            db.query_row(&format!("SELECT {INFO} FROM jobs WHERE tenant = ? AND id = ?"), names, info)
                .optional()
        })
    }

    fn request(&self, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>> {
        self.body("requests", job)
    }

    fn result(&self, job: &JobInfo) -> StoreFuture<'_, Option<Vec<u8>>> {
        self.body("results", job)
    }

    fn list(&self, tenant: &str, Page { state, before, limit }: Page) -> StoreFuture<'_, Vec<JobInfo>> {
        let (tenant, filter) = (tenant.to_owned(), if state.is_some() { "state = ?" } else { "? IS NULL" });
        let sql = format!(
            "SELECT {INFO} FROM jobs WHERE {filter} AND tenant = ? AND sequence < ? ORDER BY sequence DESC LIMIT ?"
        );
        self.call(move |db| {
            db.prepare(&sql)?
                .query_map(params![name_of(state), tenant, before.unwrap_or(i64::MAX), limit], info)?
                .collect()
        })
    }

    fn cancel(&self, tenant: &str, id: &str, retention: Duration) -> StoreFuture<'_, ()> {
        let ([tenant, id], (now, expires)) = ([tenant, id].map(str::to_owned), end_times(retention));
        let sql = "UPDATE jobs SET state = 'cancelled', needs_callback = 0, ended = ?, expires = ?
                   WHERE tenant = ? AND id = ? AND ended IS NULL";
        self.call(move |db| db.execute(sql, params![now, expires, tenant, id]).map(drop))
    }

    fn remove(&self, tenant: &str, id: &str) -> StoreFuture<'_, ()> {
        let names = [tenant, id].map(str::to_owned);
        self.call(move |db| {
            db.execute("DELETE FROM jobs WHERE tenant = ? AND id = ? AND ended IS NOT NULL", names).map(drop)
        })
    }

    fn waiting_tenants(&self) -> StoreFuture<'_, Vec<Waiting>> {
        self.call(|db| {
            db.prepare("SELECT name FROM tenants WHERE queued_jobs > 0")?
                .query_map([], |row| Ok(Waiting { tenant: row.get(0)?, running: 0, last_claim: None }))?
                .collect()
        })
    }

    fn claim(&self, tenant: &str, _: u32) -> StoreFuture<'_, Option<ClaimedJob>> {
        let (tenant, node, only_key) = (tenant.to_owned(), self.node, self.only_key.clone());
        self.call(move |db| claim(db, tenant, node, only_key))
    }

    fn end<'a>(
        &'a self,
        attempt: &'a ClaimedJob,
        ending: Arc<Ending>,
        retention: Duration,
    ) -> StoreFuture<'a, bool> {
        const FENCE: &str = "WHERE sequence = ?1 AND attempts = ?2 AND node = ?3 AND state = 'running'";
        let (job, attempts, node, (now, expires)) =
            (attempt.info.sequence, attempt.info.attempts, self.node, end_times(retention));
        self.call(move |db| {
            let (state, body) = match &*ending {
                Ending::Finished(body) => ("finished", body),
                Ending::Failed(body) => ("failed", body),
                Ending::Interrupted | Ending::NotAdmitted => {
                    let sql = format!("UPDATE jobs SET state = 'queued', attempts = attempts - ?4 {FENCE}");
                    return Ok(db.execute(
                        &sql,
                        params![job, attempts, node, matches!(*ending, Ending::NotAdmitted)],
                    )? == 1);
                }
            };
            let sql =
                format!("UPDATE jobs SET state = ?4, ended = ?5, expires = ?6, bytes = bytes + ?7, attempts = min(attempts, max_attempts) {FENCE}");
            Ok(db.execute(&sql, params![job, attempts, node, state, now, expires, signed(body.len())])? == 1
                && db.execute("INSERT INTO results VALUES (?, ?)", params![job, body])? == 1)
        })
    }

    fn sweep(&self) -> StoreFuture<'_, Vec<(String, String)>> {
        let (own, nodes, is_first) =
            (self.node, self.nodes.clone(), !self.has_swept.swap(true, Ordering::Relaxed));
        self.call(move |db| {
            let mut others =
                db.prepare("SELECT DISTINCT node FROM jobs WHERE state = 'running' AND node != ?")?;
            for node in others.query_map([own], |row| row.get(0))?.collect::<rusqlite::Result<Vec<i64>>>()? {
                if is_unlocked(&nodes, lock_of(node)) {
                    db.execute(
                        "UPDATE jobs SET state = 'queued' WHERE state = 'running' AND node = ?",
                        [node],
                    )?;
                }
            }
            let sql =
                "DELETE FROM jobs WHERE sequence IN (SELECT sequence FROM jobs WHERE expires <= ? LIMIT ?)";
            db.execute(sql, params![to_millis(SystemTime::now()), MAX_SWEPT])?;
            if !is_first {
                return Ok(Vec::new());
            }
            let sql = "SELECT tenant, id FROM jobs WHERE needs_callback AND ended IS NOT NULL";
            db.prepare(sql)?.query_map([], |row| row.try_into())?.collect()
        })
    }

    fn mark_called_back(&self, id: &str) -> StoreFuture<'_, ()> {
        let id = id.to_owned();
        self.call(|db| db.execute("UPDATE jobs SET needs_callback = 0 WHERE id = ?", [id]).map(drop))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::service::jobs::{JobKind, JobState};

    #[tokio::test]
    async fn only_a_dead_nodes_job_is_taken_over_and_only_its_last_attempt_gives_a_result() {
        let folder = tempfile::tempdir().unwrap();
        let node =
            || SqliteJobs::new(Database::start(folder.path().into(), false).unwrap(), folder.path()).unwrap();
        let (first, second, keep) = (node(), node(), Duration::from_secs(60));
        let job = NewJob {
            id: "a".into(),
            kind: JobKind::Run,
            idempotency_key: None,
            key_name: None,
            request_id: String::new(),
            request: b"{}".into(),
            needs_callback: false,
            max_attempts: 2,
        };
        first.add("acme", vec![job], JobQuota { queued: 1, bytes: 4096 }).await.unwrap().unwrap();
        let stale = first.claim("acme", 1).await.unwrap().unwrap();
        second.sweep().await.unwrap();
        assert!(second.claim("acme", 1).await.unwrap().is_none());

        let unlock = libc::flock { l_type: libc::F_UNLCK.try_into().unwrap(), ..lock_of(first.node) };
        fcntl(&*first.nodes, FcntlArg::F_OFD_SETLK(&unlock)).unwrap();
        second.sweep().await.unwrap();
        let latest = second.claim("acme", 1).await.unwrap().unwrap();
        let result = |text: &str| Arc::new(Ending::Finished(text.into()));
        assert!(!first.end(&stale, result("1"), keep).await.unwrap());
        assert!(second.end(&latest, result("2"), keep).await.unwrap());
        assert!(!second.end(&latest, result("3"), keep).await.unwrap());
        let ended = first.get("acme", "a").await.unwrap().unwrap();
        assert_eq!((ended.state, ended.attempts), (JobState::Finished, 2));
        assert_eq!(first.result(&ended).await.unwrap().unwrap(), b"2");
    }
}
