//! The pure rules together: changes to the config, routing by it, and what a server's ledger makes of it.

use anyhow::Result;
use tallygrid_proto::v1::change_sharding_request::Change;
use tallygrid_proto::v1::*;

use super::changes::{self, Reports};
use super::config::{self, Sharding, spread, staying};
use super::homes::Known;
use super::ledger;
use super::month::Month;
use super::placement::open_period;
use super::router::route;
use crate::metering::record::RecordWriter;
use crate::metering::row::Row;

const FIRST: &str = "2024-01-2024-12-0";
const NEW_YEAR: i64 = 1_704_067_200;

/// A config, and servers that have adopted it and stand at offset 100 of one partition.
struct System {
    config: ShardingConfig,
    reports: Reports,
}

impl System {
    fn new(servers: &[&str]) -> Self {
        let entries = servers.iter().map(|name| {
            let group = name.split_once('/').map_or("", |(group, _)| group).into();
            (name.to_string(), BasketServer { group, ..BasketServer::default() })
        });
        let (format, version, copies, period_months, basket_count) = (1, 1, 2, 12, 6);
        let config = ShardingConfig { format, version, copies, period_months, basket_count, ..Default::default() };
        let report = |name: &&str| {
            let ledger = Some(BasketLedger { server: name.to_string(), offsets: vec![100], ..Default::default() });
            (name.to_string(), BasketServerReport { durable: ledger.clone(), ledger, ..Default::default() })
        };
        Self {
            config: ShardingConfig { servers: entries.collect(), ..config },
            reports: servers.iter().map(report).collect(),
        }
    }

    fn sharding(&self) -> Sharding {
        Sharding::new(self.config.clone()).unwrap()
    }

    fn edit(&mut self, edit: impl FnOnce(&mut ShardingConfig, &Reports) -> Result<()>) -> Result<()> {
        if let Some(new) = config::edited(&self.config, |config| edit(config, &self.reports))? {
            self.config = new;
        }
        let sharding = self.sharding();
        for durable in self.reports.values_mut().filter_map(|report| report.durable.as_mut()) {
            ledger::adopt(durable, &sharding);
        }
        Ok(())
    }

    fn open(&mut self, month: &str) {
        self.edit(|config, reports| open_period(config, month.parse()?, reports)).unwrap();
    }

    fn change(&mut self, change: Change) -> Result<()> {
        self.edit(|config, reports| changes::apply(config, &change, reports))
    }

    fn refusal(&mut self, change: Change) -> String {
        self.change(change).unwrap_err().to_string()
    }

    fn periods(&self) -> Vec<String> {
        self.config.periods.iter().map(|p| format!("{} {} {}", p.from_month, p.to_month, p.baskets.len())).collect()
    }

    /// How many copies are staying on each server.
    fn loads(&self) -> Vec<usize> {
        let load =
            |name: &String| config::baskets(&self.config).flat_map(staying).filter(|other| other == name).count();
        self.reports.keys().map(load).collect()
    }

    fn ledger(&mut self, server: &str) -> &mut BasketLedger {
        self.reports.get_mut(server).unwrap().durable.as_mut().unwrap()
    }

    fn skip(&mut self, server: &str, offset: u64) {
        let sharding = self.sharding();
        ledger::skip_to(self.ledger(server), &sharding, &[offset]);
    }

    fn is_whole(&mut self, server: &str) -> bool {
        let sharding = self.sharding();
        ledger::is_whole(self.ledger(server), sharding.basket(FIRST).unwrap())
    }

    fn lose(&mut self, server: &str) {
        self.reports.insert(server.into(), BasketServerReport::default());
    }
}

fn period(from: &str, to: &str, basket_count: u32) -> Change {
    Change::Period(SetBasketPeriod { from_month: from.into(), to_month: to.into(), basket_count })
}

fn resize(copies: u32) -> ResizePeriod {
    ResizePeriod { month: "2024-06".into(), copies }
}

fn drain(server: &str) -> Change {
    Change::Drain(DrainServer { server: server.into(), undo: false })
}

fn rebuild(server: &str) -> Change {
    Change::Rebuild(RebuildServer { server: server.into() })
}

#[test]
fn the_hash_of_a_meter_never_changes() {
    assert_eq!(["a", "meter-1", "Málaga"].map(|name| spread(name, 256)), [31, 12, 189]);
}

#[test]
fn an_uncovered_month_gets_a_period_that_fits_between_the_planned_ones() {
    let mut system = System::new(&["a", "b"]);
    system.change(period("2024-05", "2024-08", 2)).unwrap();
    for month in ["2024-02", "2024-11", "1970-01", "1999-12", "2024-06"] {
        system.open(month);
    }
    assert_eq!(system.periods(), ["0000-01 1999-12 6", "2024-01 2024-04 6", "2024-05 2024-08 2", "2024-09 2024-12 6"]);
}

#[test]
fn a_period_can_be_planned_again_until_it_holds_readings() {
    let mut system = System::new(&["a", "b"]);
    system.change(period("2025-01", "2025-12", 2)).unwrap();
    system.change(period("2025-06", "2026-12", 9)).unwrap();
    system.open("2026-01");
    assert_eq!(system.periods(), ["2025-06 2026-12 9"]);
    assert!(system.refusal(period("2026-12", "2027-06", 3)).contains("strand"));
    assert!(system.refusal(period("2025-06", "2026-12", 0)).contains("strand"));
    assert!(system.refusal(period("2028-13", "2029-01", 3)).contains("2028-13"));
}

#[test]
fn new_baskets_go_by_free_space_to_servers_that_answer() {
    let mut even = System::new(&["a", "b", "c"]);
    even.open("2024-01");
    assert_eq!(even.loads(), [4, 4, 4]);

    let mut uneven = System::new(&["a", "b", "c", "d"]);
    for (server, free) in [("a", 1000), ("b", 1000), ("c", 210)] {
        uneven.reports.get_mut(server).unwrap().free_bytes = Some(free);
    }
    uneven.lose("d");
    uneven.open("2024-01");
    assert_eq!(uneven.loads(), [6, 5, 1, 0]);
}

#[test]
fn a_pinned_member_has_its_own_baskets_on_its_own_group() {
    let mut system = System::new(&["a", "b", "south/c", "south/d"]);
    let pin = |group: &str| {
        Change::Pin(SetBasketPin {
            member: "Cádiz".into(),
            pin: Some(BasketPin { group: group.into(), basket_count: 1 }),
        })
    };
    assert!(system.refusal(pin("south")).contains("hash by a level"));
    system.change(Change::Defaults(SetShardingDefaults { level: Some("city".into()), ..Default::default() })).unwrap();
    assert!(system.refusal(pin("north")).contains("north"));
    system.change(pin("south")).unwrap();
    system.open("2024-01");
    assert_eq!(system.loads(), [6, 6, 1, 1]);
    assert!(system.ledger("south/c").baskets.contains_key("2024-01-2024-12-Cádiz-0"));
}

#[test]
fn widening_and_thinning_end_where_they_began_and_never_below_the_minimum() {
    let mut system = System::new(&["a", "b", "c"]);
    system.open("2024-01");
    assert!(system.refusal(Change::Widen(resize(4))).contains("needs 4 servers"));
    system.change(Change::Widen(resize(3))).unwrap();
    assert_eq!(system.loads(), [6, 6, 6]);
    assert!(system.refusal(Change::Thin(resize(1))).contains("at least 2"));
    system.change(Change::Thin(resize(2))).unwrap();
    assert_eq!(system.loads(), [4, 4, 4]);
    assert!(config::baskets(&system.config).all(|basket| basket.copies[2].leaving));
}

#[test]
fn a_server_is_drained_or_forgotten_only_if_its_baskets_have_somewhere_to_be() {
    let mut system = System::new(&["a", "b", "c"]);
    system.open("2024-01");
    assert!(system.refusal(rebuild("a")).contains("not lost"));
    system.change(drain("a")).unwrap();
    assert_eq!(system.loads(), [0, 6, 6]);
    assert!(system.refusal(drain("b")).contains("needs 2 servers"));

    system.lose("a");
    let whole = system.ledger("b").clone();
    system.skip("b", 200);
    assert!(system.refusal(rebuild("a")).contains("no other server that answers has all"));
    *system.ledger("b") = whole;
    system.change(rebuild("a")).unwrap();
    assert!(config::baskets(&system.config).all(|basket| basket.copies.len() == 2));
}

#[test]
fn a_migration_is_safe_to_ask_for_twice_and_its_target_lacks_exactly_the_past() {
    let mut system = System::new(&["a", "b", "c"]);
    system.open("2024-01");
    assert!(system.is_whole("a"), "a new period has no past");
    let before = system.config.clone();
    let migrate = || Change::Migrate(MigrateBasket { basket: FIRST.into(), from: "a".into(), to: "c".into() });
    for _ in 0..2 {
        system.change(migrate()).unwrap();
        assert_eq!(system.config.version, before.version + 1);
    }
    let steps =
        [format!("{FIRST} on a: remove once the other copies are verified"), format!("{FIRST} on c: keep a copy")];
    assert_eq!(changes::steps(&before, &system.config), steps);
    let target = system.ledger("c");
    assert!(!ledger::is_whole_between(target, FIRST, &[99], &[500]));
    assert!(ledger::is_whole_between(target, FIRST, &[100], &[500]));
}

#[test]
fn a_stalled_server_is_passed_only_as_far_as_whole_staying_copies_are_durable() {
    let mut system = System::new(&["a", "b", "c"]);
    system.open("2024-01");
    let spared = |system: &System| ledger::spared_offset(&system.sharding(), &system.reports, "a", 0);
    system.ledger("b").offsets = vec![900];
    system.ledger("c").offsets = vec![700];
    assert_eq!(spared(&system), 700);
    let whole = system.ledger("c").clone();
    system.skip("c", 800);
    assert_eq!(spared(&system), 0, "the other copy has a gap");
    *system.ledger("c") = whole;
    system.change(drain("c")).unwrap();
    assert_eq!(spared(&system), 0, "the other copy is leaving");
    system.lose("b");
    assert_eq!(spared(&system), 0, "no other server answers");
}

#[test]
fn every_row_is_routed_to_each_server_of_one_basket_once_its_period_is_open() {
    let mut system = System::new(&["a", "b", "c"]);
    let mut record = RecordWriter::default();
    let rows = [NEW_YEAR - 1, NEW_YEAR, NEW_YEAR].map(|time| Row { time, ..Row::default() });
    (0..50).for_each(|number| record.push(&format!("meter-{number}\u{1f}kWh"), &rows));
    let records = [record.finish(1)];
    let routed = |system: &System, server| route(&system.sharding(), &Known::default(), server, 7, &records).unwrap();

    system.open("2024-01");
    assert_eq!(Vec::from_iter(routed(&system, "a").unopened), [Month::of(NEW_YEAR - 1)]);
    system.open("2023-12");
    let mut count = 0;
    for rows in ["a", "b", "c"].into_iter().flat_map(|server| routed(&system, server).rows) {
        for (series, group) in rows.groups() {
            let year = if group[0].time < NEW_YEAR { 2023 } else { 2024 };
            assert_eq!(rows.basket, format!("{year}-01-{year}-12-{}", spread(series.trim_end_matches("\u{1f}kWh"), 6)));
            assert_eq!((group.len(), group[0].offset), (year - 2022, 7));
            count += group.len();
        }
    }
    assert_eq!(count, 50 * 3 * 2);
}

#[test]
fn skipping_records_from_before_a_period_opened_leaves_no_gap_in_it() {
    let mut system = System::new(&["a", "b"]);
    system.open("2024-01");
    system.ledger("a").offsets = vec![5];
    system.skip("a", 100);
    assert!(system.is_whole("a"));
    system.skip("a", 101);
    assert!(!system.is_whole("a"));
}

#[test]
fn a_copy_from_before_a_basket_left_and_came_back_does_not_count() {
    let mut system = System::new(&["a", "b", "c"]);
    system.open("2024-01");
    let stale = system.ledger("a").clone();
    let retire = |config: &mut ShardingConfig, _: &Reports| {
        changes::remove_copy(&mut config.periods[0].baskets[0], "a");
        Ok(())
    };
    system.edit(retire).unwrap();
    system.change(Change::Widen(resize(3))).unwrap();
    *system.ledger("a") = stale;
    assert!(!system.is_whole("a"));
}
