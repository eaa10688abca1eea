//! `tallygrid kv`: values and counters. Each command is one batch or one snapshot.

mod batch;

use anyhow::Result;
use clap::{Args, Subcommand};
use jiff::Timestamp;
use tallygrid_client::{Client, Expiry, KeyRange, Scan};

use crate::Global;
use crate::output::{Cell, Rows, shown};
use batch::{Changes, Conditions, keyed, whole_number};

#[derive(Subcommand)]
pub enum Command {
    /// Read values at one version; a key without one has an empty cell
    Get {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        #[command(flatten)]
        columns: Columns,
    },
    /// Set a value, and remove any deadline that it had
    #[command(after_help = "Example:\n  tallygrid kv put lock/report mine --expire 30s --if-absent lock/report")]
    Put {
        key: String,
        #[arg(allow_hyphen_values = true)]
        value: String,
        /// Have it deleted then: 90s, 7d or 2030-01-31T00:00Z
        #[arg(long, value_name = "WHEN", value_parser = batch::when)]
        expire: Option<Expiry>,
        #[command(flatten)]
        conditions: Conditions,
    },
    /// Add to counters, all or none
    #[command(
        after_help = "Examples:\n  tallygrid kv add stock/apples=-3 sold/apples=3 --if-at-least stock/apples=3\n  \
                            tallygrid kv add calls/ada=1 --window 1m --totals"
    )]
    Add {
        #[arg(required = true, value_name = "KEY=DELTA", value_parser = keyed(whole_number))]
        increments: Vec<(String, i64)>,
        /// Print the new totals
        #[arg(long)]
        totals: bool,
        /// Have them deleted then, whatever deadlines they had: 90s, 7d, 2030-01-31T00:00Z or never
        #[arg(long, value_name = "WHEN", value_parser = batch::when)]
        expire: Option<Expiry>,
        /// Have those that have no deadline deleted after this long
        #[arg(long, value_name = "DURATION", value_parser = batch::window, conflicts_with = "expire")]
        window: Option<Expiry>,
        #[command(flatten)]
        conditions: Conditions,
    },
    /// Read counters at one version
    Count {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        #[command(flatten)]
        columns: Columns,
    },
    /// Remove values, all or none
    Delete {
        #[arg(required = true, value_name = "KEY")]
        keys: Vec<String>,
        /// Remove counters instead
        #[arg(long)]
        counters: bool,
        #[command(flatten)]
        conditions: Conditions,
    },
    /// Apply any mix of changes, all or none: deletes, then puts, increments and deadlines
    #[command(
        after_help = "Example:\n  tallygrid kv batch --if-absent order/17 --put order/17 paid --delete cart/17 \\\n    \
                            --add stock/apples=-3 --total stock/apples"
    )]
    Batch {
        #[command(flatten)]
        changes: Changes,
        #[command(flatten)]
        conditions: Conditions,
    },
    /// List the values whose keys start with a prefix, in order and at one version
    Scan {
        #[arg(default_value = "")]
        prefix: String,
        /// List counters instead
        #[arg(long)]
        counters: bool,
        /// Start at this key
        #[arg(long, value_name = "KEY")]
        from: Option<String>,
        /// Stop before this key
        #[arg(long, value_name = "KEY")]
        to: Option<String>,
        /// Stop after this many keys
        #[arg(long, value_name = "N", value_parser = clap::value_parser!(u64).range(1..))]
        limit: Option<u64>,
        #[command(flatten)]
        columns: Columns,
    },
    /// Print each change to the keys that start with a prefix, until interrupted
    Watch {
        #[arg(default_value = "")]
        prefix: String,
        /// Start after this version instead of now
        #[arg(long, value_name = "VERSION")]
        after: Option<u64>,
    },
}

#[derive(Args)]
pub struct Columns {
    /// Also print when each key expires, and the version of the read
    #[arg(long)]
    long: bool,
}

/// The keys of one read or scan.
struct Listing {
    rows: Rows,
    width: usize,
    version: u64,
}

impl Listing {
    fn new(columns: &Columns, version: u64, global: &Global) -> Self {
        let width = if columns.long { 4 } else { 2 };
        Self { rows: global.rows(&["key", "value", "expires", "version"][..width]), width, version }
    }

    fn write(&mut self, key: &str, content: Cell, deadline: Option<u64>) -> Result<()> {
        self.rows.write(&[key.into(), content, deadline.map_or(Cell::Empty, time), self.version.into()][..self.width])
    }
}

/// One that is past the calendar's end is shown as its number.
fn time(unix_ms: u64) -> Cell<'static> {
    let time = unix_ms.try_into().ok().and_then(|unix_ms| Timestamp::from_millisecond(unix_ms).ok());
    time.map_or_else(|| unix_ms.to_string(), |time| time.to_string()).into()
}

pub async fn run(command: Command, global: &Global) -> Result<()> {
    let client = global.client()?;
    let commit = async |changes, conditions| batch::commit(changes, &conditions, &client, global).await;
    match command {
        Command::Put { key, value, expire, conditions } => {
            let expire = expire.map(|when| (key.clone(), when)).into_iter().collect();
            commit(Changes { put: vec![key, value], expire, ..Changes::default() }, conditions).await
        }
        Command::Add { increments, totals, expire, window, conditions } => {
            let keys = || increments.iter().map(|(key, _)| key.clone());
            let expire_counter = keys().filter_map(|key| Some((key, expire.or(window)?))).collect();
            let total = keys().filter(|_| totals).collect();
            commit(Changes { add: increments, expire_counter, total, ..Changes::default() }, conditions).await
        }
        Command::Delete { keys, counters, conditions } => {
            let (delete, delete_counter) = if counters { (Vec::new(), keys) } else { (keys, Vec::new()) };
            commit(Changes { delete, delete_counter, ..Changes::default() }, conditions).await
        }
        Command::Batch { changes, conditions } => commit(changes, conditions).await,
        Command::Get { keys, columns } => {
            let found = client.read(&keys, &[]).await?;
            let mut listing = Listing::new(&columns, found.version, global);
            for ((key, value), deadline) in keys.iter().zip(&found.values).zip(found.value_deadlines) {
                listing.write(key, value.as_deref().map_or(Cell::Empty, shown), deadline)?;
            }
            listing.rows.finish()
        }
        Command::Count { keys, columns } => {
            let found = client.read(&[], &keys).await?;
            let mut listing = Listing::new(&columns, found.version, global);
            for ((key, total), deadline) in keys.iter().zip(found.counters).zip(found.counter_deadlines) {
                listing.write(key, total.unwrap_or(0).into(), deadline)?;
            }
            listing.rows.finish()
        }
        Command::Scan { prefix, counters, from, to, limit, columns } => {
            let (start, end, limit) = (from.unwrap_or_default(), to.unwrap_or_default(), limit.unwrap_or(0));
            let range = KeyRange { prefix, start, end, limit };
            match counters {
                true => list(client.scan_counters(&range).await?, |total| (*total).into(), &columns, global).await,
                false => list(client.scan_values(&range).await?, |value| shown(value), &columns, global).await,
            }
        }
        Command::Watch { prefix, after } => watch(&client, &prefix, after, global).await,
    }
}

async fn list<T>(mut scan: Scan<T>, cell: fn(&T) -> Cell<'_>, columns: &Columns, global: &Global) -> Result<()> {
    let mut listing = Listing::new(columns, scan.version, global);
    while let Some(page) = scan.next_page_with_deadlines().await? {
        page.iter().try_for_each(|(key, content, deadline)| listing.write(key, cell(content), *deadline))?;
    }
    listing.rows.finish()
}

async fn watch(client: &Client, prefix: &str, after: Option<u64>, global: &Global) -> Result<()> {
    let mut watch = client.watch(prefix, after).await?;
    let mut rows = global.rows(&["version", "change", "key", "value"]);
    loop {
        let batch = watch.next().await?;
        let (delete, delete_counter) =
            if batch.expired { ("expired", "expired-counter") } else { ("delete", "delete-counter") };
        let deletes = batch.deletes.iter().map(|key| (delete, key, Cell::Empty));
        let counter_deletes = batch.counter_deletes.iter().map(|key| (delete_counter, key, Cell::Empty));
        let puts = batch.puts.iter().map(|put| ("put", &put.key, shown(&put.value)));
        let increments = batch.increments.iter().map(|add| ("add", &add.key, Cell::number(add.delta)));
        let expiries = batch.expiries.iter().map(|expiry| {
            let change = match (expiry.keep_existing, expiry.counter) {
                (false, false) => "expire",
                (false, true) => "expire-counter",
                (true, false) => "window-value",
                (true, true) => "window",
            };
            (change, &expiry.key, if expiry.at_unix_ms == 0 { "never".into() } else { time(expiry.at_unix_ms) })
        });
        for (change, key, value) in deletes.chain(counter_deletes).chain(puts).chain(increments).chain(expiries) {
            rows.write([Cell::number(batch.version), change.into(), key.into(), value])?;
        }
        rows.flush()?;
    }
}
