//! What the load generator writes: 100,000 meters in 1,000 groups, 100 districts and 10 cities, each reporting once an
//! hour in shuffled order. A batch puts the meter's key, and adds to its three members' day, week, month and year.

use std::sync::OnceLock;

use jiff::ToSpan;
use jiff::civil::date;
use tallygrid_client::Batch;

const METERS: usize = 100_000;
pub const LEVELS: [(char, usize); 3] = [('g', 1000), ('d', 100), ('c', 10)];
const PERIOD_FORMATS: [&str; 4] = ["%F", "%G-W%V", "%Y-%m", "%Y"];
/// After this many days of readings the calendar starts again.
const DAYS: usize = 366;
const DELTA: i64 = 7;

pub const TOTALS_PER_BATCH: usize = LEVELS.len() * PERIOD_FORMATS.len();
/// What one batch adds to all counters together.
pub const ADDED_PER_BATCH: i128 = DELTA as i128 * TOTALS_PER_BATCH as i128;

/// The four keys of each member of one level.
type Level = Vec<[String; PERIOD_FORMATS.len()]>;

pub struct Workload {
    prefix: String,
    /// Each meter's number and key, in the order of their turns.
    pub meters: Vec<(usize, String)>,
    days: Vec<OnceLock<[Level; LEVELS.len()]>>,
}

impl Workload {
    pub fn new(prefix: &str) -> Self {
        let mut random = fastrand::Rng::with_seed(1);
        let mut numbers: Vec<usize> = (0..METERS).collect();
        random.shuffle(&mut numbers);
        let mut uuid = || {
            let hex = format!("{:032x}", random.u128(..));
            format!("{prefix}{}-{}-{}-{}-{}", &hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..])
        };
        let meters = numbers.into_iter().map(|number| (number, uuid())).collect();
        Self { prefix: prefix.into(), meters, days: (0..DAYS).map(|_| OnceLock::new()).collect() }
    }

    pub fn batch(&self, turn: usize) -> Batch {
        let mut batch = Batch::new();
        batch.put(&self.meters[turn % METERS].1, (turn as u64).to_le_bytes());
        self.totals(turn).for_each(|key| _ = batch.add(key, DELTA));
        batch
    }

    /// The keys of the counters that a turn's batch adds to.
    pub fn totals(&self, turn: usize) -> impl Iterator<Item = &str> {
        let (meter, day) = (self.meters[turn % METERS].0, turn / METERS / 24 % DAYS);
        let levels = self.days[day].get_or_init(|| {
            let periods =
                PERIOD_FORMATS.map(|format| (date(2024, 1, 1) + (day as i64).days()).strftime(format).to_string());
            let keys = |level: char, member: usize| {
                periods.each_ref().map(|period| format!("{}{level}{member}/{period}", self.prefix))
            };
            LEVELS.map(|(level, members)| (0..members).map(|member| keys(level, member)).collect())
        });
        levels.iter().flat_map(move |members| &members[meter % members.len()]).map(String::as_str)
    }
}
