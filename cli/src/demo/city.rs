//! A simulated city of electricity meters, which keeps its own sums.

use std::collections::BTreeMap;
use std::io::{self, Write};

use jiff::civil::{DateTime, Weekday, date};
use jiff::tz::TimeZone;
use jiff::{SignedDuration, Timestamp, ToSpan};

pub const ZONE: &str = "Europe/Madrid";
pub const HEADER: &str = "meter,time,value\n";
const HOUR: SignedDuration = SignedDuration::from_hours(1);
const DISTRICTS: [&str; 5] = ["centre", "east", "harbour", "north", "west"];
/// Each district's use on weekdays and at weekends, as a percentage of the profile.
const APPETITES: [[u64; 2]; 5] = [[170, 105], [80, 90], [130, 45], [95, 110], [60, 70]];
const METERS_IN_A_BLOCK: usize = 20;
/// A household's use in each hour of the day, in watt-hours.
const PROFILE: [u64; 24] = [
    220, 180, 160, 150, 150, 170, 260, 420, 460, 380, 340, 350, 400, 480, 500, 420, 380, 420, 560, 700, 780, 720, 540,
    340,
];

#[derive(Clone, Copy)]
pub struct City {
    pub meters: usize,
    pub days: i32,
}

/// A city that has run for some time, and can go on.
pub struct Simulation {
    pub truth: Truth,
    /// The time of the next readings.
    pub now: Timestamp,
    start: Timestamp,
    zone: TimeZone,
    random: fastrand::Rng,
    registers: Vec<u64>,
    held_back: Vec<String>,
}

/// What the city used, and what went wrong on the way.
#[derive(Default)]
pub struct Truth {
    /// Watt-hours by level, member and day.
    pub used: BTreeMap<(&'static str, String, String), u64>,
    pub late: u64,
    pub repeated: u64,
    pub zeros: u64,
}

fn members(meter: usize) -> [(&'static str, String); 3] {
    let block = meter / METERS_IN_A_BLOCK;
    let district = DISTRICTS[block % DISTRICTS.len()];
    [("block", format!("{district}-{block}")), ("district", district.into()), ("all", "all".into())]
}

impl City {
    pub fn dictionary(self) -> String {
        let row = |meter| {
            let [(_, block), (_, district), _] = members(meter);
            format!("m{meter},{block},{district}\n")
        };
        std::iter::once("meter,block,district\n".to_owned()).chain((0..self.meters).map(row)).collect()
    }

    /// Writes the city's days as CSV, and calls `halfway` in the middle.
    pub fn simulate(self, out: impl Write, halfway: impl FnOnce()) -> anyhow::Result<Simulation> {
        let zone = TimeZone::get(ZONE)?;
        // The Sunday of this week has 25 hours.
        let first_day = date(2024, 10, 21);
        let start = zone.to_timestamp(first_day.into())?;
        let hours = zone.to_timestamp((first_day + self.days.days()).into())?.duration_since(start).as_hours();

        let mut random = fastrand::Rng::with_seed(1);
        let registers = (0..self.meters).map(|_| random.u64(1_000_000..90_000_000)).collect();
        let (truth, held_back) = Default::default();
        let mut simulation = Simulation { truth, now: start, start, zone, random, registers, held_back };
        let (mut out, mut halfway) = (io::BufWriter::new(out), Some(halfway));
        out.write_all(HEADER.as_bytes())?;
        for hour in 0..=hours {
            simulation.write_hour(&mut out)?;
            if let Some(halfway) = halfway.take_if(|_| hour == hours / 2) {
                out.flush()?;
                halfway();
            }
        }
        out.write_all(std::mem::take(&mut simulation.held_back).concat().as_bytes())?;
        out.flush()?;
        Ok(simulation)
    }
}

impl Simulation {
    /// Writes every meter's register, and moves on by an hour.
    pub fn write_hour(&mut self, out: &mut impl Write) -> io::Result<()> {
        let Self { truth, now, start, zone, random, registers, held_back } = self;
        let (time, clock) = (now.to_string(), zone.to_datetime(*now));
        let began = zone.to_datetime(*now - HOUR);
        let overdue = std::mem::take(held_back);
        for (block, registers) in registers.chunks_mut(METERS_IN_A_BLOCK).enumerate() {
            let (mut used, appetite) = (0, APPETITES[block % DISTRICTS.len()][usize::from(is_weekend(began))]);
            for (meter, register) in (block * METERS_IN_A_BLOCK..).zip(registers) {
                let step = PROFILE[began.hour() as usize] * appetite * random.u64(30..170) / 10_000;
                *register += step;
                used += step;
                let mut row = format!("m{meter},{time},{}.{:03}\n", *register / 1000, *register % 1000);
                match random.u32(..2000) {
                    0..4 => {
                        truth.late += 1;
                        held_back.push(std::mem::take(&mut row));
                    }
                    4..8 => {
                        truth.repeated += 1;
                        held_back.push(row.clone());
                    }
                    // Without the reading at midnight, nobody could know each day's share.
                    8 if clock.hour() != 0 => {
                        truth.zeros += 1;
                        row = format!("m{meter},{time},0\n");
                    }
                    _ => {}
                }
                out.write_all(row.as_bytes())?;
            }
            for (level, member) in members(block * METERS_IN_A_BLOCK).into_iter().filter(|_| now > start) {
                *truth.used.entry((level, member, began.date().to_string())).or_default() += used;
            }
        }
        *now += HOUR;
        out.write_all(overdue.concat().as_bytes())
    }
}

fn is_weekend(time: DateTime) -> bool {
    matches!(time.weekday(), Weekday::Saturday | Weekday::Sunday)
}
