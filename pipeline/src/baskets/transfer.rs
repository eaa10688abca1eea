//! Moving baskets between servers: filling a copy's gaps, and retiring a copy once the others have all its rows.

use std::time::Duration;

use anyhow::{Context, Result, ensure};
use tallygrid_proto::v1::{Basket, BasketDemand, BasketGap, BasketLedger, BasketPage, ReadBasketRequest, SeriesRows};

use super::changes::{baskets_mut, remove_copy};
use super::config::{copy_on, staying};
use super::reader::{Reader, next_after};
use super::rows::Rows;
use super::servers::{Servers, demand};
use super::writer::Session;
use super::{codec, ledger};
use crate::metering::names::partition_of;
use crate::metering::row::Row;
use crate::runtime::Backoff;

const COPY_WAIT: Duration = Duration::from_secs(1);

/// Copies the rows that the server lacks, page by page. Each page is stored with the mark of how far the gap is filled,
/// so none is lost or doubled by a crash.
pub async fn fill(session: &Session, servers: &Servers) -> Result<()> {
    let (reader, mut backoff) = (Reader::over(servers.clone()), Backoff::default());
    let has_gaps = |ledger: &BasketLedger| ledger.baskets.values().any(|held| !held.gaps.is_empty());
    loop {
        let ledger = session.ledger.subscribe().wait_for(|ledger| has_gaps(ledger)).await?.clone();
        let mut has_progressed = false;
        for (basket, held) in &ledger.baskets {
            for gap in &held.gaps {
                match fill_page(session, &reader, &ledger, basket, gap).await {
                    Ok(()) => has_progressed = true,
                    Err(error) => tracing::info!(server = ledger.server, "waiting to copy: {error:#}"),
                }
            }
        }
        if !has_progressed {
            backoff.pause().await;
        }
    }
}

async fn fill_page(
    session: &Session,
    reader: &Reader,
    ledger: &BasketLedger,
    basket: &str,
    gap: &BasketGap,
) -> Result<()> {
    let demand = BasketDemand { from: gap.from.clone(), to: gap.to.clone(), ..BasketDemand::default() };
    let request =
        ReadBasketRequest { demand: None, basket: basket.into(), after: gap.after.clone(), series: Vec::new() };
    let page = reader.read_any_copy(request, demand, COPY_WAIT).await?;
    let through = next_after(&page);
    let page = BasketPage { basket: basket.into(), after: gap.after.clone(), through, series: page.series };
    store_page(session, ledger, gap, &page).await
}

/// Fills a basket's gaps from a page of a backup, which has the rows before `offsets`. Returns false if the server lacks
/// the basket, an earlier page or later rows.
pub async fn import(session: &Session, page: &BasketPage, offsets: &[u64]) -> Result<bool> {
    let needs_page = |gap: &&BasketGap| page.through.as_ref().is_none_or(|through| gap.after < *through);
    // The ledger is read again each time, since the server also fills its gaps from other copies.
    loop {
        let ledger = session.current();
        let Some(held) = ledger.baskets.get(&page.basket) else { return Ok(false) };
        match held.gaps.iter().find(needs_page) {
            None => return Ok(ledger::has_passed(&ledger.offsets, offsets)),
            Some(gap) if gap.after < page.after || !ledger::has_passed(offsets, &gap.to) => return Ok(false),
            Some(gap) => store_page(session, &ledger, gap, page).await?,
        }
    }
}

/// Stores a page's part of a gap, unless the gap is no longer as it was in `ledger`.
async fn store_page(session: &Session, ledger: &BasketLedger, gap: &BasketGap, page: &BasketPage) -> Result<()> {
    let basket = page.basket.as_str();
    let mut rows = Rows::new(basket);
    for series in page.series.iter().filter(|series| series.series > gap.after) {
        rows.push(&series.series, &between(series, &gap.from, &gap.to)?);
    }
    let advance = |now: &mut BasketLedger| {
        let held =
            now.baskets.get_mut(basket).filter(|held| held.taken_version == ledger.baskets[basket].taken_version);
        let Some((at, gaps)) =
            held.and_then(|held| Some((held.gaps.iter().position(|own| own == gap)?, &mut held.gaps)))
        else {
            return false;
        };
        match &page.through {
            Some(last) => gaps[at].after.clone_from(last),
            None => drop(gaps.remove(at)),
        }
        true
    };
    session.change(vec![rows], None, advance).await.map(drop)
}

/// Takes the server's leaving copies out of the config, each once it is safe. Adopting that config deletes the rows.
pub async fn retire(session: &Session, servers: &Servers) -> Result<()> {
    let (name, mut backoff) = (session.current().server.clone(), Backoff::default());
    let is_leaving = |basket: &&Basket| copy_on(basket, &name).is_some_and(|copy| copy.leaving);
    loop {
        let mut configs = servers.directory.subscribe();
        let sharding = configs.wait_for(|sharding| sharding.baskets().any(|basket| is_leaving(&basket))).await?.clone();
        for basket in sharding.baskets().filter(is_leaving) {
            if let Err(error) = retire_copy(session, servers, basket).await {
                tracing::info!(server = name, basket = basket.id, "keeping the copy for now: {error:#}");
            }
        }
        backoff.pause().await;
    }
}

async fn retire_copy(session: &Session, servers: &Servers, basket: &Basket) -> Result<()> {
    let own = session.current();
    // Of the copies, only those that stay count, and their holds on the stream keep everything after these offsets.
    for other in staying(basket) {
        let report = servers.report(demand(other, &own.offsets, COPY_WAIT), true).await?;
        let durable = report.durable.unwrap_or_default();
        let is_ready = ledger::is_whole(&durable, basket) && ledger::has_passed(&durable.offsets, &own.offsets);
        ensure!(is_ready, "{other} does not have it all yet");
    }
    let mut after = Some(String::new());
    while let Some(start) = after {
        let read = async |server: &str, after: String, series: Vec<String>| {
            let demand = Some(demand(server, &own.offsets, COPY_WAIT));
            let page = servers.read(ReadBasketRequest { demand, basket: basket.id.clone(), after, series }).await;
            page.with_context(|| format!("reading from {server}"))
        };
        let page = read(&own.server, start, Vec::new()).await?;
        for other in staying(basket) {
            let mut unchecked = page.series.as_slice();
            while !unchecked.is_empty() {
                let names = unchecked.iter().map(|series| series.series.clone()).collect();
                let theirs = read(other, String::new(), names).await?;
                let end = next_after(&theirs);
                let covered = unchecked.partition_point(|series| end.as_ref().is_none_or(|end| series.series <= *end));
                let is_same = stored(&unchecked[..covered], &own.offsets)? == stored(&theirs.series, &own.offsets)?;
                if !is_same {
                    tracing::error!(basket = basket.id, "the copies on {} and {other} differ", own.server);
                }
                ensure!(is_same, "the copy on {other} differs");
                unchecked = &unchecked[covered..];
            }
        }
        after = next_after(&page);
    }
    // `from` is left out: it changes when another leaving copy goes.
    let keepers = |basket: &Basket| -> Vec<_> {
        basket
            .copies
            .iter()
            .filter(|copy| !copy.leaving)
            .map(|copy| (copy.server.clone(), copy.added_version))
            .collect()
    };
    let removed = servers.directory.update(|config| {
        let least = config.copies as usize;
        let now = baskets_mut(config).find(|now| now.id == basket.id).context("the basket is gone")?;
        ensure!(keepers(now) == keepers(basket) && keepers(now).len() >= least, "the copies that stay have changed");
        remove_copy(now, &own.server);
        Ok(())
    });
    removed.await.map(drop)
}

/// The series that have rows before some offsets, and those rows.
fn stored<'a>(series: &'a [SeriesRows], offsets: &[u64]) -> Result<Vec<(&'a str, Vec<Row>)>> {
    let decoded = series.iter().map(|series| Ok((series.series.as_str(), between(series, &[], offsets)?)));
    let mut decoded = decoded.collect::<Result<Vec<_>>>()?;
    decoded.retain(|(_, rows)| !rows.is_empty());
    Ok(decoded)
}

/// A series' rows between two offsets of its partition, in order. `to` has one for every partition.
pub fn between(series: &SeriesRows, from: &[u64], to: &[u64]) -> Result<Vec<Row>> {
    let partition = partition_of(&series.series, to.len() as u32) as usize;
    let mut rows = Vec::new();
    codec::decode(&series.rows, &mut rows)?;
    codec::settle(&mut rows, ledger::offset(from, partition)..to[partition]);
    Ok(rows)
}

#[cfg(test)]
mod tests {
    use tallygrid_proto::v1::HeldBasket;

    use super::*;
    use crate::baskets::stores;
    use crate::store::StoreUrl;

    /// One row at each of the offsets 0 to 9, for each series.
    fn page(after: &str, names: &[&str], through: Option<&str>) -> BasketPage {
        let rows: Vec<Row> = (0..10).map(|offset| Row { time: offset as i64, offset, ..Row::default() }).collect();
        let series = names.iter().map(|name| SeriesRows { series: (*name).into(), rows: codec::encode(&rows).into() });
        BasketPage {
            basket: "b".into(),
            after: after.into(),
            through: through.map(Into::into),
            series: series.collect(),
        }
    }

    #[tokio::test(flavor = "multi_thread")]
    async fn the_pages_of_a_backup_store_each_missing_row_once_however_often_they_come() -> Result<()> {
        let folder = tempfile::tempdir()?;
        let (store, _) = stores::open(&StoreUrl::Embedded(folder.path().into())).await?;
        store.create("b").await?;
        // The second gap has had its first series from another copy.
        let gap = |from, to, after: &str| BasketGap { from: vec![from], to: vec![to], after: after.into() };
        let held = HeldBasket { gaps: vec![gap(0, 4, ""), gap(4, 10, "m1")], ..HeldBasket::default() };
        let baskets = [("b".into(), held)].into();
        let session = Session::new(store, BasketLedger { offsets: vec![10], baskets, ..BasketLedger::default() });

        let (first, last) = (page("", &["m1", "m2"], Some("m2")), page("m2", &["m3"], None));
        let mut outcomes = Vec::new();
        for (page, offset) in [(&last, 10), (&first, 3), (&first, 10), (&first, 10), (&last, 10), (&first, 10)] {
            outcomes.push((import(&session, page, &[offset]).await?, session.current().baskets["b"].rows));
        }
        assert_eq!(outcomes, [(false, 0), (false, 0), (true, 14), (true, 14), (true, 24), (true, 24)]);
        assert!(session.current().baskets["b"].gaps.is_empty());
        Ok(())
    }
}
