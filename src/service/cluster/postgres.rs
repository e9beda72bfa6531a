//! Connections to PostgreSQL.
//!
//! Each call is one unnamed statement, in one round trip. So no connection has any state, and a paused node holds no lock.

use std::sync::Arc;
use std::time::{Duration, SystemTime};

use deadpool_postgres::{Manager, Object, Pool};
use stockade::{Error, Result};
use tokio::sync::OwnedSemaphorePermit;
use tokio::time::{Instant, timeout_at};
use tokio_postgres::Row;
use tokio_postgres::config::{Host, SslMode};
use tokio_postgres::types::{FromSql, ToSql, Type};
use tokio_postgres_rustls::MakeRustlsConnect;

use super::config::ClusterConfig;
use super::shares::TenantShares;
use super::tls::client_config;
use super::{causes, unavailable};
use crate::service::reloadable_file::ReloadableFile;
use crate::service::{config_error, internal_error};

const CALL_TIMEOUT: Duration = Duration::from_secs(10);
const MAX_IDLE: Duration = Duration::from_secs(30);

/// A pool, and how long a call may take with its wait for a connection.
#[derive(Clone)]
pub(crate) struct Postgres {
    pool: Pool,
    shares: Arc<TenantShares>,
    timeout: Duration,
}

/// Apart, so that a flood of commits delays neither a run's admission nor the lease.
pub(super) struct Pools {
    pub lease: Postgres,
    /// For calls that wait for no commit.
    pub quick: Postgres,
    pub general: Postgres,
}

pub(super) type Param<'a> = (&'a (dyn ToSql + Sync), Type);

/// An unnamed statement has to be given its parameters' types.
pub(super) trait Typed: ToSql + Sync {
    const TYPE: Type;
}

macro_rules! typed {
    ($($rust:ty => $sql:ident),*) => { $(impl Typed for $rust { const TYPE: Type = Type::$sql; })* };
}

typed!(
    bool => BOOL, i64 => INT8, f64 => FLOAT8, &str => TEXT, String => TEXT, &[u8] => BYTEA, Vec<u8> => BYTEA,
    SystemTime => TIMESTAMPTZ, Vec<bool> => BOOL_ARRAY, Vec<i64> => INT8_ARRAY, Vec<String> => TEXT_ARRAY,
    Vec<Option<String>> => TEXT_ARRAY, Vec<Vec<u8>> => BYTEA_ARRAY
);

impl<T: Typed> Typed for Option<T> {
    const TYPE: Type = T::TYPE;
}

pub(super) fn param<T: Typed>(value: &T) -> Param<'_> {
    (value, T::TYPE)
}

macro_rules! params {
    ($($value:expr),* $(,)?) => { &[$($crate::service::cluster::postgres::param(&$value)),*] };
}
pub(super) use params;

/// For a parameter that the statement casts to `interval`.
pub(super) fn interval(time: Duration) -> String {
    format!("{} milliseconds", time.as_millis())
}

/// For a client's text, which is only compared. PostgreSQL refuses NUL, and no id has the character that replaces it.
pub(super) fn comparable(text: &str) -> String {
    text.replace('\0', "\u{fffd}")
}

pub(super) fn column<'a, T: FromSql<'a>>(row: &'a Row, name: &str) -> Result<T> {
    row.try_get(name).map_err(|cause| internal_error("read the database's answer", causes(&cause)))
}

/// A column that is never negative.
pub(super) fn count(row: &Row, name: &str) -> Result<u64> {
    column(row, name).map(i64::unsigned_abs)
}

impl Pools {
    /// Reads the files that `config` names, and connects to nothing.
    pub fn new(config: &ClusterConfig) -> Result<Self> {
        // The parser lacks that mode, and here `require` verifies as much.
        let url = config.database.replace("sslmode=verify-full", "sslmode=require");
        // The parser's error names an option, and never repeats the password.
        let mut options: tokio_postgres::Config = url.parse().map_err(|cause| {
            config_error(format!("cluster.database: {}", causes(&cause))).with_hint(
                "Write postgres://USER@HOST/NAME, with sslmode=require or sslmode=disable if need be",
            )
        })?;
        if options.get_hosts().is_empty() {
            return Err(config_error("cluster.database: it names no host")
                .with_hint("Write postgres://USER@HOST/NAME"));
        }
        if let Some(file) = &config.password_file {
            let password = ReloadableFile::open(file).and_then(|file| file.read_secret());
            options.password(password.map_err(|error| error.within("cluster.password_file"))?);
        }
        // With `prefer`, whoever is on the network could turn TLS off.
        if options.get_ssl_mode() == SslMode::Prefer {
            let is_local =
                options.get_hostaddrs().is_empty() && options.get_hosts().iter().all(is_on_this_host);
            options.ssl_mode(if is_local { SslMode::Disable } else { SslMode::Require });
        }
        options.application_name("stockade").keepalives_idle(MAX_IDLE);
        let tls =
            client_config(config.ca_file.as_deref()).map_err(|error| error.within("cluster.ca_file"))?;
        let tls = MakeRustlsConnect::new(tls);
        let pool = |size, timeout| {
            let pool = Pool::builder(Manager::new(options.clone(), tls.clone())).max_size(size).build();
            Ok::<_, Error>(Postgres {
                pool: pool.map_err(|cause| internal_error("make a pool", cause))?,
                shares: TenantShares::half_of(size).into(),
                timeout,
            })
        };
        Ok(Self {
            lease: pool(1, config.lease.0 / 3)?,
            quick: pool(2, CALL_TIMEOUT)?,
            general: pool(4, CALL_TIMEOUT)?,
        })
    }

    pub fn close_idle(&self) {
        for Postgres { pool, .. } in [&self.quick, &self.general] {
            pool.retain(|_, metrics| metrics.last_used() < MAX_IDLE);
        }
    }
}

fn is_on_this_host(host: &Host) -> bool {
    match host {
        Host::Tcp(name) => {
            name == "localhost" || name.parse::<std::net::IpAddr>().is_ok_and(|ip| ip.is_loopback())
        }
        Host::Unix(_) => true,
    }
}

impl Postgres {
    /// For a call that carries a job's request or result, or changes the schema.
    pub(super) fn with_long_timeout(&self) -> Self {
        Self { timeout: 6 * CALL_TIMEOUT, ..self.clone() }
    }

    /// An error does not mean that nothing was committed.
    pub(super) async fn rows(&self, sql: &str, params: &[Param<'_>]) -> Result<Vec<Row>> {
        self.call(async |client| client.query_typed(sql, params).await).await
    }

    pub(super) async fn row(&self, sql: &str, params: &[Param<'_>]) -> Result<Option<Row>> {
        Ok(self.rows(sql, params).await?.into_iter().next())
    }

    /// The only column of the only row.
    pub(super) async fn value<T: for<'a> FromSql<'a>>(&self, sql: &str, params: &[Param<'_>]) -> Result<T> {
        self.call(async |client| client.query_typed_one(sql, params).await?.try_get(0)).await
    }

    /// Returns whether it changed any row.
    pub(super) async fn execute(&self, sql: &str, params: &[Param<'_>]) -> Result<bool> {
        Ok(self.call(async |client| client.execute_typed(sql, params).await).await? > 0)
    }

    /// Several statements, in one transaction.
    pub(super) async fn batch(&self, sql: &str) -> Result<()> {
        self.call(async |client| client.batch_execute(sql).await).await
    }

    async fn call<T>(
        &self,
        work: impl AsyncFnOnce(&Object) -> Result<T, tokio_postgres::Error>,
    ) -> Result<T> {
        let (deadline, failed) =
            (Instant::now() + self.timeout, |cause: String| unavailable("use the database", cause));
        let late = |_| failed(format!("no answer in {:?}", self.timeout));
        let share = timeout_at(deadline, self.shares.take()).await.map_err(late)?;
        let client =
            timeout_at(deadline, self.pool.get()).await.map_err(late)?.map_err(|cause| match cause {
                deadpool_postgres::PoolError::Backend(cause) => failed(causes(&cause)),
                other => failed(other.to_string()),
            })?;
        let mut call = Unanswered { client: None, share, deadline };
        let done = timeout_at(deadline, work(call.client.insert(client))).await.map_err(late)?;
        call.client = None;
        done.map_err(|cause| failed(causes(&cause)))
    }
}

/// A statement goes on after its caller has hung up. Until it ends, its connection stays out of the pool, where the next
/// call would wait behind it, and counts against its tenant.
struct Unanswered {
    client: Option<Object>,
    share: Option<OwnedSemaphorePermit>,
    deadline: Instant,
}

impl Drop for Unanswered {
    fn drop(&mut self) {
        let (Some(client), Ok(runtime)) = (self.client.take(), tokio::runtime::Handle::try_current()) else {
            return;
        };
        let (share, deadline) = (self.share.take(), self.deadline);
        runtime.spawn(async move {
            if timeout_at(deadline, client.check_connection()).await.is_err() {
                drop(Object::take(client));
            }
            drop(share);
        });
    }
}
