//! How the pipelines name and open their databases.

mod clickhouse;
mod login;
mod postgres;

use std::fmt;
use std::path::PathBuf;
use std::str::FromStr;
use std::time::Duration;

use anyhow::{Result, bail, ensure};
use rocksdb::{DBCompressionType, DBRecoveryMode, LogLevel, Options};
use tonic::Status;

pub use clickhouse::{ClickHouse, ClickHouseUrl};
pub use login::holds_password;
pub use postgres::PostgresUrl;

const CONNECT_TIMEOUT: Duration = Duration::from_secs(3);
/// How long a server's machine may be silent before its connections are probed.
const SILENCE: Duration = Duration::from_secs(10);
/// Leaves most of the usual limit of 1,024 to sockets and to the other databases in the process.
const OPEN_FILES: i32 = 256;

/// Where a store is. Neither `Display` nor `Debug` shows a password.
#[derive(Clone)]
pub enum StoreUrl {
    /// A RocksDB folder, written `rocksdb:PATH`.
    Embedded(PathBuf),
    Postgres(PostgresUrl),
    ClickHouse(ClickHouseUrl),
}

impl FromStr for StoreUrl {
    type Err = anyhow::Error;

    fn from_str(url: &str) -> Result<Self> {
        match url.split_once(':') {
            Some(("rocksdb", path)) => {
                let path = path.strip_prefix("//").unwrap_or(path);
                ensure!(!path.is_empty(), "`rocksdb:` needs a folder after it");
                Ok(Self::Embedded(path.into()))
            }
            Some(("postgres" | "postgresql", _)) => url.parse().map(Self::Postgres),
            Some(("clickhouse", _)) => url.parse().map(Self::ClickHouse),
            _ => bail!(
                "a store is rocksdb:FOLDER, postgres://USER@HOST:PORT/DATABASE or clickhouse://USER@HOST:PORT/DATABASE"
            ),
        }
    }
}

impl fmt::Display for StoreUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Embedded(path) => write!(out, "rocksdb:{}", path.display()),
            Self::Postgres(url) => url.fmt(out),
            Self::ClickHouse(url) => url.fmt(out),
        }
    }
}

impl fmt::Debug for StoreUrl {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        fmt::Display::fmt(self, out)
    }
}

/// The options that every embedded store starts from. Writes still need `set_sync`.
pub fn rocksdb_options() -> Options {
    let mut options = Options::default();
    options.create_if_missing(true);
    options.create_missing_column_families(true);
    options.set_compression_type(DBCompressionType::None);
    // The default drops everything after a damaged record, in silence.
    options.set_wal_recovery_mode(DBRecoveryMode::TolerateCorruptedTailRecords);
    options.set_max_open_files(OPEN_FILES);
    options.set_log_level(LogLevel::Warn);
    options.set_keep_log_file_num(2);
    options
}

/// Tells a caller of a failure, with all its causes, as one that is worth trying again.
pub(crate) fn unavailable(error: anyhow::Error) -> Status {
    Status::unavailable(format!("{error:#}"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn no_password_shows_in_a_url_or_in_its_refusal() {
        for (url, shown) in [
            ("postgres://ana:secret@db:5433/meters", "postgres://ana@db:5433/meters"),
            ("postgresql://ana@db/meters?password=secret", "postgres://ana@db:5432/meters"),
            ("clickhouse://ana:secret%40@db/meters", "clickhouse://ana@db:8123/meters"),
            ("rocksdb:///var/baskets", "rocksdb:/var/baskets"),
        ] {
            assert_eq!(format!("{:?}", url.parse::<StoreUrl>().unwrap()), shown);
        }
        for url in [
            "mysql://a:secret@db",
            "postgres://a:secret@db:port",
            "clickhouse://a:secret/x@db",
            "clickhouse://a:1?secret@db",
            "postgres://a:p@secret@db",
            "postgres://db/m?password=secret@x",
            "rocksdb:",
        ] {
            assert!(!format!("{:#}", url.parse::<StoreUrl>().unwrap_err()).contains("secret"));
        }
    }
}
