//! The dictionary: where each meter stands, and how it counts, at each time. No I/O.
//!
//! It is the sum of numbered changes, and answers as of any of them. Analysis needs that to take back exactly what it
//! once booked.

use std::collections::BTreeMap;
use std::sync::Arc;

use foldhash::{HashMap, HashMapExt, HashSet};
use tallygrid_proto::v1::{
    AwaitChangesResponse, DictionaryChange, DictionaryRow, EnrichResponse, MeterPlacement, MeterProfile, TotalsLayout,
};

use super::table::Table;
use super::{decimal, names};

/// The member of a meter that the dictionary does not place.
pub const UNASSIGNED: &str = "unassigned";
/// The level, and its one member, that holds every meter.
pub const ALL: &str = "all";
/// The level at which each meter is its own member.
pub const METER: &str = "meter";
/// The columns that are not levels.
pub const FROM: &str = "from";
pub const ROLLOVER: &str = "rollover";
pub const MULTIPLIER: &str = "multiplier";
pub const NET: &str = "net";
pub const RESETS: &str = "resets";
pub const QUANTITY: &str = "quantity";
pub const RESERVED: [&str; 6] = [FROM, ROLLOVER, MULTIPLIER, NET, RESETS, QUANTITY];
/// Each says what a fall means, so setting one clears the others.
pub const BEHAVIOURS: [&str; 3] = [ROLLOVER, NET, RESETS];

/// Past this many, it is cheaper to say that all meters changed than to list them.
const LISTED_METERS: usize = 100_000;

#[derive(Default)]
pub struct Dictionary {
    /// The first is change 1.
    changes: Vec<Change>,
    meters: HashMap<Arc<str>, Vec<Entry>>,
    /// The distinct rows of cells. Most meters share theirs with many others.
    cells: Table<Cells, Cells>,
    quantities: Vec<String>,
    timezone_configured: bool,
}

/// Columns, each with its cell.
type Cells = Arc<[(String, String)]>;

struct Change {
    layout: Arc<TotalsLayout>,
    meters: Vec<Arc<str>>,
}

/// One row about a meter. They sort in the order in which they take effect.
#[derive(Debug, Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Entry {
    from: i64,
    change: u32,
    cells: u32,
}

impl Dictionary {
    /// The number of the newest change, or 0.
    pub fn change(&self) -> u32 {
        self.changes.len() as u32
    }

    /// Adds the next change.
    pub fn apply(&mut self, change: DictionaryChange) {
        let number = self.change() + 1;
        let before = self.layout(self.change());
        let mut layout = TotalsLayout::clone(&before);
        if number == 1 {
            (layout.timezone, layout.attribution) = (change.timezone, change.attribution);
        }
        self.timezone_configured |= change.timezone_configured;
        add_new(&mut layout.windows, &change.windows);
        add_new(&mut layout.levels, change.columns.iter().filter(|column| !RESERVED.contains(&column.as_str())));
        add_new(&mut self.quantities, &change.quantities);

        let (mut numbers, mut meters) = (HashMap::new(), Vec::new());
        for row in change.rows {
            let cells = *numbers.entry(row.cells).or_insert_with_key(|cells| {
                self.cells.number(change.columns.iter().cloned().zip(cells.clone()).collect(), Cells::clone)
            });
            let entry = Entry { from: row.from.unwrap_or(i64::MIN), change: number, cells };
            let meter = self.meters.entry(row.meter.into());
            meters.push(meter.key().clone());
            let entries = meter.or_insert_with(|| Vec::with_capacity(1));
            entries.insert(entries.partition_point(|earlier| *earlier < entry), entry);
        }
        let layout = if layout == *before { before } else { Arc::new(layout) };
        self.changes.push(Change { layout, meters });
    }

    /// The totals that are kept as of a change.
    pub fn layout(&self, change: u32) -> Arc<TotalsLayout> {
        self.changes[..change as usize].last().map(|change| change.layout.clone()).unwrap_or_default()
    }

    /// The labels that readings have come with.
    pub fn quantities(&self) -> &[String] {
        &self.quantities
    }

    pub fn timezone_configured(&self) -> bool {
        self.timezone_configured
    }

    pub fn contains(&self, meter: &str) -> bool {
        self.meters.contains_key(meter)
    }

    /// In no set order.
    pub fn meters(&self) -> impl Iterator<Item = &Arc<str>> {
        self.meters.keys()
    }

    /// Whether storing this row would change nothing.
    pub fn holds(&self, columns: &[String], row: &DictionaryRow) -> bool {
        let Some(entries) = self.meters.get(row.meter.as_str()) else { return false };
        let same_time = entries.iter().filter(|entry| entry.from == row.from.unwrap_or(i64::MIN));
        let mut stored = BTreeMap::new();
        same_time.for_each(|entry| self.overlay(entry.cells, &mut stored));
        columns.iter().zip(&row.cells).all(|(column, cell)| stored.get(column.as_str()) == Some(&cell.as_str()))
    }

    /// Which meters the changes after `after` affect.
    pub fn changes_after(&self, after: u32) -> AwaitChangesResponse {
        let Some(changes @ [_, ..]) = self.changes.get(after as usize..) else {
            return AwaitChangesResponse { change: after, ..AwaitChangesResponse::default() };
        };
        let rows: usize = changes.iter().map(|change| change.meters.len()).sum();
        let all_meters = rows > LISTED_METERS || self.layout(after) != self.layout(self.change());
        let listed = changes.iter().filter(|_| !all_meters).flat_map(|change| &change.meters);
        AwaitChangesResponse { change: self.change(), all_meters, meters: listed.map(|id| id.to_string()).collect() }
    }

    /// The profiles of some series as of a change, which must have been applied.
    pub fn enrich(&self, series: impl IntoIterator<Item = impl AsRef<str>>, change: u32) -> EnrichResponse {
        let layout = self.layout(change);
        let (mut profiles, mut profile_indexes, mut indexes) = (Vec::new(), Vec::new(), HashMap::new());
        // All that a profile depends on: the start and the cells of each row, the label, and whether it may be replaced.
        let mut key = (Vec::new(), String::new(), false);
        for series in series {
            let (meter, label) = names::split_series(series.as_ref());
            let entries = self.meters.get(meter).into_iter().flatten().filter(|entry| entry.change <= change);
            key.0.splice(.., entries.map(|entry| (entry.from, entry.cells)));
            label.clone_into(&mut key.1);
            key.2 = may_relabel(meter, label);
            profile_indexes.push(indexes.get(&key).copied().unwrap_or_else(|| {
                profiles.push(self.profile(&key.0, label, key.2, &layout.levels));
                *indexes.entry(key.clone()).or_insert(profiles.len() as u32 - 1)
            }));
        }
        EnrichResponse { layout: Some(TotalsLayout::clone(&layout)), profiles, profile_indexes }
    }

    fn profile(&self, rows: &[(i64, u32)], label: &str, may_relabel: bool, levels: &[String]) -> MeterProfile {
        let placement = |from, cells: &BTreeMap<&str, &str>| {
            let cell = |column: &str| cells.get(column).copied().filter(|cell| !cell.is_empty());
            let number = |column| cell(column).and_then(|cell| decimal::parse(cell.as_bytes()).ok());
            MeterPlacement {
                from,
                members: levels.iter().map(|level| cell(level).unwrap_or(UNASSIGNED).into()).collect(),
                quantity: cell(QUANTITY).filter(|_| may_relabel).unwrap_or(label).into(),
                multiplier: number(MULTIPLIER).unwrap_or(decimal::ONE),
                rollover: number(ROLLOVER).unwrap_or(0),
                net: cell(NET).is_some(),
                resets: cell(RESETS).is_some(),
            }
        };
        let (mut cells, mut placements) = (BTreeMap::new(), Vec::new());
        if rows.first().is_none_or(|(from, _)| *from > i64::MIN) {
            placements.push(placement(i64::MIN, &cells));
        }
        for same_time in rows.chunk_by(|(a, _), (b, _)| a == b) {
            same_time.iter().for_each(|(_, row)| self.overlay(*row, &mut cells));
            placements.push(placement(same_time[0].0, &cells));
        }
        MeterProfile { placements }
    }

    /// Lays a row of cells over those of earlier rows.
    fn overlay<'a>(&'a self, row: u32, cells: &mut BTreeMap<&'a str, &'a str>) {
        let row = self.cells.values[row as usize].iter().map(|(column, cell)| (column.as_str(), cell.as_str()));
        if row.clone().any(|(column, cell)| BEHAVIOURS.contains(&column) && !cell.is_empty()) {
            cells.extend(BEHAVIOURS.map(|column| (column, "")));
        }
        cells.extend(row);
    }
}

/// A label may be all that keeps a meter's import from its export, so the dictionary leaves it alone, unless the id does
/// that too: `site/import`, labelled `import kWh`.
fn may_relabel(meter: &str, label: &str) -> bool {
    label.is_empty()
        || meter.rsplit_once('/').is_some_and(|(_, last)| format!(" {label} ").contains(&format!(" {last} ")))
}

/// The placement that holds at a time.
pub fn placement_at(profile: &MeterProfile, time: i64) -> &MeterPlacement {
    &profile.placements[profile.placements.partition_point(|placement| placement.from <= time) - 1]
}

/// The profile of each series that was asked for, in that order.
pub fn profiles(enriched: &EnrichResponse) -> impl Iterator<Item = &MeterProfile> {
    enriched.profile_indexes.iter().map(|index| &enriched.profiles[*index as usize])
}

fn add_new<'a>(names: &mut Vec<String>, more: impl IntoIterator<Item = &'a String>) {
    let mut known: HashSet<String> = names.iter().cloned().collect();
    names.extend(more.into_iter().filter(|name| known.insert(name.to_string())).cloned());
}

#[cfg(test)]
mod tests {
    use super::*;

    fn change(from: Option<i64>, cells: &[(&str, &str)]) -> DictionaryChange {
        let (columns, cells) = cells.iter().map(|(column, cell)| (column.to_string(), cell.to_string())).unzip();
        DictionaryChange { columns, rows: vec![DictionaryRow { meter: "m".into(), from, cells }], ..Default::default() }
    }

    #[test]
    fn each_column_holds_from_its_date_and_every_change_can_be_looked_back_at() {
        let mut dictionary = Dictionary::default();
        dictionary.apply(change(Some(10), &[("group", "G1"), ("city", "Oslo")]));
        dictionary.apply(change(Some(30), &[("group", "G2"), (QUANTITY, "kWh")]));
        dictionary.apply(change(Some(10), &[("city", "Lima")]));
        dictionary.apply(change(Some(40), &[("group", "")]));

        let place = |change, time| {
            let enriched = dictionary.enrich(["m"], change);
            let MeterPlacement { members, quantity, .. } = placement_at(&enriched.profiles[0], time);
            format!("{} {quantity}", members.join(" "))
        };
        assert_eq!(place(4, 9), "unassigned unassigned ");
        assert_eq!(place(4, 10), "G1 Lima ");
        assert_eq!(place(4, 30), "G2 Lima kWh");
        assert_eq!(place(4, 40), "unassigned Lima kWh");
        assert_eq!(place(2, 40), "G2 Oslo kWh");
        assert!(dictionary.changes_after(0).all_meters);
        assert_eq!(dictionary.changes_after(3).meters, ["m"]);
    }

    #[test]
    fn a_declared_quantity_never_joins_the_labelled_series_of_one_meter() {
        let mut dictionary = Dictionary::default();
        let mut declared = change(None, &[(QUANTITY, "kWh")]);
        declared.rows.push(DictionaryRow { meter: "m/hall".into(), ..declared.rows[0].clone() });
        dictionary.apply(declared);
        let series = [("m", ""), ("m", "import"), ("m/hall", "hall Wh"), ("m/hall", "hallway")];
        let enriched = dictionary.enrich(series.map(|(meter, label)| names::series(meter, label)), 1);
        let quantities: Vec<&str> = profiles(&enriched).map(|profile| &*profile.placements[0].quantity).collect();
        assert_eq!(quantities, ["kWh", "import", "kWh", "hallway"]);
    }

    #[test]
    fn a_rollover_ends_a_meters_being_net() {
        let mut dictionary = Dictionary::default();
        let net = change(None, &[(NET, "true")]);
        dictionary.apply(net.clone());
        dictionary.apply(change(None, &[(ROLLOVER, "1")]));
        let placement = &dictionary.enrich(["m"], 2).profiles[0].placements[0];
        assert_eq!((placement.net, placement.rollover), (false, decimal::ONE));
        assert!(!dictionary.holds(&net.columns, &net.rows[0]));
    }
}
