//! The database's versioned migrations. CONTRIBUTING.md has the rules for adding one.

use stockade::Result;

use super::postgres::{Postgres, column, params};
use crate::service::config_error;

/// Each with the oldest version whose nodes can go on after it. A released one never changes.
const MIGRATIONS: [(&str, i64); 1] = [(include_str!("migrations/1.sql"), 1)];
const LOCK: &str = "SELECT pg_advisory_xact_lock(hashtext('stockade schema'), 0);";

/// The database's version, or an error if this release cannot work with it. An empty database has version 0.
pub(super) async fn version(database: &Postgres) -> Result<usize> {
    if database.value("SELECT to_regclass('migrations') IS NULL", params![]).await? {
        return Ok(0);
    }
    let sql = "SELECT version, oldest_compatible FROM migrations ORDER BY version DESC LIMIT 1";
    let Some(row) = database.row(sql, params![]).await? else { return Ok(0) };
    let read = |name| column::<i64>(&row, name).map(|number| usize::try_from(number).unwrap_or(0));
    let (version, known) = (read("version")?, MIGRATIONS.len());
    if read("oldest_compatible")? > known {
        return Err(config_error(format!(
            "the database's schema is version {version}, and this program knows {known}"
        ))
        .with_hint("Run the release that the other nodes run, or the one before it"));
    }
    Ok(version)
}

pub(super) async fn check_privilege(database: &Postgres) -> Result<()> {
    if database.value("SELECT has_schema_privilege(current_schema(), 'CREATE') IS TRUE", params![]).await? {
        return Ok(());
    }
    Err(config_error("cluster.database: its user may not make tables")
        .with_hint("Give the cluster a database that its user owns"))
}

/// Any number of nodes may do this at once.
pub(super) async fn migrate(database: &Postgres) -> Result<()> {
    for (index, (changes, oldest)) in MIGRATIONS.iter().enumerate().skip(version(database).await?) {
        let number = index + 1;
        let sql = format!(
            "{LOCK}
             CREATE TABLE IF NOT EXISTS migrations (version bigint PRIMARY KEY, oldest_compatible bigint NOT NULL);
             DO $migration$ BEGIN
                 INSERT INTO migrations VALUES ({number}, {oldest}) ON CONFLICT DO NOTHING;
                 IF found THEN EXECUTE $changes${changes}$changes$; END IF;
             END $migration$;"
        );
        database.with_long_timeout().batch(&sql).await?;
    }
    Ok(())
}
