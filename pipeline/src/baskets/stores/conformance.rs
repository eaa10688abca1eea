//! What every store must do, run against each of them. The databases are real servers.

use std::collections::BTreeMap;

use tallygrid_cluster::databases::Database;
use tallygrid_proto::v1::{BasketGap, HeldBasket};

use super::*;
use crate::baskets::codec;
use crate::metering::row::{Row, RowKind};

type Contents = BTreeMap<String, Vec<Row>>;

const BASKET: &str = "2024-01-2024-12-0";
/// As a pinned member could make it.
const ODD_BASKET: &str = "2024-01-2024-12-Cádiz \"a\"; `b` 'c' \\ /.-0";
const ODD_SERIES: [&str; 9] =
    ["a", "a\u{1f}kWh", "a\u{1f}m³", "a b", "B", "é", "'); DROP TABLE tallygrid_ledger; --", "\\N", "\"`\\"];

/// A store, and what it should hold.
struct Subject {
    url: StoreUrl,
    store: Arc<dyn Store>,
    ledger: BasketLedger,
    expected: BTreeMap<&'static str, Contents>,
    random: fastrand::Rng,
}

impl Subject {
    async fn open(url: &str) -> Result<Self> {
        let url = url.parse()?;
        let (store, ledger) = open(&url).await?;
        assert_eq!(ledger, None, "a new store has no ledger");
        let mut ledger = BasketLedger::default();
        for basket in [BASKET, ODD_BASKET] {
            store.create(basket).await?;
            ledger.baskets.insert(basket.into(), Default::default());
        }
        Ok(Self { url, store, ledger, expected: BTreeMap::new(), random: fastrand::Rng::with_seed(6) })
    }

    /// One record's rows, with copies and corrections of one instant among them.
    fn rows(&mut self, basket: &'static str, series: &[String], each: usize) -> Rows {
        let (mut all, random) = (Rows::new(basket), &mut self.random);
        for series in series {
            let mut row = |_| Row {
                time: [-62_135_596_800, -1, 0, 253_402_300_799, random.i64(0..99) * 3600][random.usize(..16).min(4)],
                value: [i64::MIN, i64::MAX, 7, random.i64(..)][random.usize(..9).min(3)],
                offset: self.ledger.serial,
                load: random.u32(..),
                seconds: random.u32(..),
                kind: RowKind::from_number(random.u8(..12)).unwrap_or_default(),
            };
            let mut rows: Vec<Row> = (0..each).map(&mut row).collect();
            rows.sort_by_key(|row| row.time);
            all.push(series, &rows);
        }
        all
    }

    async fn write(&mut self, rows: Vec<Rows>) -> Result<()> {
        for rows in &rows {
            let basket = [BASKET, ODD_BASKET].into_iter().find(|basket| *basket == rows.basket).unwrap();
            for (series, rows) in rows.groups() {
                let history = self.expected.entry(basket).or_default().entry(series.into()).or_default();
                history.extend(rows);
                history.sort_by_key(|row| row.time);
            }
        }
        self.ledger.serial += 1;
        self.store.write(rows, &self.ledger).await
    }

    async fn write_some(&mut self) -> Result<()> {
        let series: Vec<_> = ODD_SERIES.into_iter().filter(|_| self.random.bool()).map(String::from).collect();
        let rows = vec![self.rows(BASKET, &series, 20), self.rows(ODD_BASKET, &["a".into()], 2)];
        self.write(rows).await
    }

    /// The contents, and the number of pages that they came in.
    async fn read(&self, basket: &str, only: &[String]) -> Result<(Contents, usize)> {
        let (mut contents, mut after) = (Contents::new(), String::new());
        for pages in 1.. {
            let page = self.store.read(basket, after.clone(), only.into()).await?;
            for series in page.series {
                assert!(series.series > after, "series come in byte order, each once");
                after = series.series;
                let rows = contents.entry(after.clone()).or_default();
                codec::decode(&series.rows, rows)?;
                codec::settle(rows, 0..u64::MAX);
            }
            if !page.more {
                return Ok((contents, pages));
            }
        }
        unreachable!()
    }

    async fn check(&self) -> Result<()> {
        for (basket, expected) in &self.expected {
            assert!(self.read(basket, &[]).await?.0 == *expected, "a scan of {basket} differs");
            let mut some: Contents = expected.clone().into_iter().step_by(2).collect();
            some.insert("absent".into(), Vec::new());
            let names: Vec<_> = some.keys().cloned().collect();
            some.remove("absent");
            assert!(self.read(basket, &names).await?.0 == some, "a look-up in {basket} differs");
        }
        Ok(())
    }

    async fn reopen(self) -> Result<(Self, Option<BasketLedger>)> {
        drop(self.store);
        let (store, ledger) = open(&self.url).await?;
        Ok((Self { store, ..self }, ledger))
    }
}

async fn conforms(url: &str, database: Option<&Database>) -> Result<Subject> {
    let mut subject = Subject::open(url).await?;
    assert_eq!(subject.read(BASKET, &[]).await?.0, Contents::new());
    assert!(subject.read("never-made", &[]).await.is_err(), "a missing basket is not an empty one");

    // Rows can be read at once, and after syncs and merges.
    for round in 0..16 {
        subject.write_some().await?;
        if round % 2 == 1 {
            subject.store.sync().await?;
            while subject.store.tidy(round == 13).await? {}
        }
        if round % 3 == 0 {
            subject.check().await?;
        }
    }

    // Large answers come in pages: of many series, of a long one, and partly synced.
    let many: Vec<_> = (0..20_000).map(|number| format!("meter-{}", number * 7919 % 20_000)).collect();
    for (series, each) in [(&many[..9000], 1), (&["long".into()][..], table::SCAN_ROWS + 1), (&many[..], 1)] {
        subject.store.sync().await?;
        let rows = subject.rows(BASKET, series, each);
        subject.write(vec![rows]).await?;
    }
    assert!(subject.read(BASKET, &[]).await?.1 > 1);
    subject.check().await?;

    // What was synced survives a crash, with its ledger.
    subject.store.sync().await?;
    if let Some(database) = database {
        database.kill()?;
        assert!(subject.store.serial().await.is_err());
        database.start().await?;
    }
    let (mut subject, ledger) = subject.reopen().await?;
    assert_eq!(ledger.as_ref(), Some(&subject.ledger));
    subject.store.create(BASKET).await?;
    subject.check().await?;

    // A basket that is removed and made again is empty, and the other is untouched.
    for _ in 0..2 {
        subject.store.remove(BASKET).await?;
    }
    subject.store.create(BASKET).await?;
    subject.expected.insert(BASKET, Contents::new());
    subject.check().await?;
    Ok(subject)
}

/// A write that does not follow the stored ledger is refused, so a restored database is never taken for a whole one.
async fn notices_a_restore(subject: &mut Subject, database: &Database) -> Result<()> {
    let serial = subject.ledger.serial;
    let (rival, _) = open(&subject.url).await?;
    for serial in [serial, serial + 2] {
        assert!(rival.write(Vec::new(), &BasketLedger { serial, ..BasketLedger::default() }).await.is_err());
    }
    database.back_up().await?;
    subject.store = open(&subject.url).await?.0;
    subject.write_some().await?;
    database.restore().await?;
    subject.store = open(&subject.url).await?.0;
    assert_eq!(subject.store.serial().await?, Some(serial));
    assert!(subject.write_some().await.is_err());
    assert_eq!(subject.store.serial().await?, Some(serial));
    Ok(())
}

#[tokio::test]
async fn the_embedded_store_conforms_and_a_crash_takes_it_back_to_its_last_sync() -> Result<()> {
    let folder = tempfile::tempdir()?;
    let mut subject = conforms(&format!("rocksdb:{}", folder.path().display()), None).await?;
    subject.write_some().await?;
    subject.store.sync().await?;
    let synced = (subject.ledger.clone(), subject.expected.clone());
    subject.write_some().await?;
    let (mut subject, ledger) = subject.reopen().await?;
    assert_eq!(ledger, Some(synced.0));
    subject.expected = synced.1;
    subject.check().await?;

    let files =
        std::fs::read_dir(folder.path())?.flatten().filter(|file| file.path().extension() == Some("sst".as_ref()));
    let bytes: u64 = files.map(|file| file.metadata().map_or(0, |file| file.len())).sum();
    assert!(bytes < 100_000, "the removed basket still takes {bytes} bytes");
    Ok(())
}

#[tokio::test]
async fn postgres_conforms() -> Result<()> {
    let database = Database::postgres().await?;
    let mut subject = conforms(database.url(), Some(&database)).await?;
    notices_a_restore(&mut subject, &database).await
}

#[tokio::test]
async fn clickhouse_conforms_and_rows_that_are_written_again_read_once() -> Result<()> {
    let database = Database::clickhouse().await?;
    let mut subject = conforms(database.url(), Some(&database)).await?;
    let rows = subject.rows(BASKET, &ODD_SERIES.map(String::from), 50);
    subject.write(vec![rows.clone()]).await?;
    subject.ledger.serial += 1;
    subject.store.write(vec![rows], &subject.ledger).await?;
    subject.check().await?;
    notices_a_restore(&mut subject, &database).await
}

#[tokio::test]
async fn a_clickhouse_table_that_has_lost_rows_is_not_taken_for_whole() -> Result<()> {
    let database = Database::clickhouse().await?;
    let mut subject = Subject::open(database.url()).await?;
    let rows = [BASKET, ODD_BASKET].map(|basket| subject.rows(basket, &["a".into(), "b".into()], 3));
    subject.ledger.offsets = vec![1];
    subject.write(rows.into()).await?;
    // Rows that are there twice, ahead of the ledger, or not yet counted in a gap make up for none that are missing.
    let ahead = subject.rows(BASKET, &["A".into()], 9);
    let gap = BasketGap { from: vec![0], to: vec![1], after: "a".into() };
    subject.ledger.baskets = [(BASKET, 4), (ODD_BASKET, 3)]
        .map(|(basket, rows)| (basket.into(), HeldBasket { rows, gaps: vec![gap.clone()], ..HeldBasket::default() }))
        .into();
    let mut twice = Rows::new(BASKET);
    twice.push("a", &subject.expected[BASKET]["a"]);
    subject.write(vec![ahead, twice]).await?;
    let ledger = subject.reopen().await?.1.unwrap();
    assert_eq!([BASKET, ODD_BASKET].map(|basket| ledger.baskets[basket].gaps[0].after.as_str()), ["", "a"]);
    Ok(())
}
