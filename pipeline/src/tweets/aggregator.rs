//! Joins the pools' results, which come in any order, and puts them back in the order of the stream.
//!
//! The join is on a record's offset, not the tweet's id: one tweet comes many times, each with other counts.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::status::Status;

/// One figure for each tweet of each record of a run. A record that a pool gave up on has none.
pub type Figures = Vec<Option<Vec<Option<f64>>>>;

/// What one pool has to say of a run.
pub enum Part {
    /// The tweets of each record. A dead letter has none.
    Statuses(Arc<[Vec<Status>]>),
    Sentiment(Figures),
    TweetEngagement(Figures),
    UserEngagement(Figures),
}

#[derive(Default)]
struct Parts {
    statuses: Option<Arc<[Vec<Status>]>>,
    figures: [Option<Figures>; 3],
}

pub struct Aggregator {
    next_offset: u64,
    /// By the offset of the run.
    open: BTreeMap<u64, Parts>,
}

impl Aggregator {
    pub fn new(offset: u64) -> Self {
        Self { next_offset: offset, open: BTreeMap::new() }
    }

    pub fn add(&mut self, offset: u64, part: Part) {
        let parts = self.open.entry(offset).or_default();
        match part {
            Part::Statuses(statuses) => parts.statuses = Some(statuses),
            Part::Sentiment(figures) => parts.figures[0] = Some(figures),
            Part::TweetEngagement(figures) => parts.figures[1] = Some(figures),
            Part::UserEngagement(figures) => parts.figures[2] = Some(figures),
        }
    }

    /// The scored tweets of each record of the next run, if all of its parts are here. The run is then forgotten.
    pub fn pop(&mut self) -> Option<Vec<Vec<Status>>> {
        let Parts { statuses: Some(records), figures: [Some(sentiment), Some(of_tweet), Some(of_user)] } =
            self.open.get(&self.next_offset)?
        else {
            return None;
        };
        let score = |(at, statuses): (usize, &Vec<Status>)| {
            let (sentiment, of_tweet, of_user) =
                (sentiment[at].as_ref()?, of_tweet[at].as_ref()?, of_user[at].as_ref()?);
            let mut statuses = statuses.clone();
            for (at, Status { tweet, user }) in statuses.iter_mut().enumerate() {
                (tweet.sentiment, tweet.engagement, user.engagement) = (sentiment[at]?, of_tweet[at], of_user[at]);
            }
            Some(statuses)
        };
        let scored: Vec<_> = records.iter().enumerate().map(|record| score(record).unwrap_or_default()).collect();
        self.open.remove(&self.next_offset);
        self.next_offset += scored.len() as u64;
        Some(scored)
    }
}

#[cfg(test)]
mod tests {
    use tallygrid_proto::v1::{Tweet, TweetUser};

    use super::*;

    /// Runs of two records, each of one tweet whose id is its offset. The sentiment pool gave up on record 13.
    fn parts(offset: u64) -> [(u64, Part); 4] {
        let ids = [offset, offset + 1];
        let status = |id| Status { tweet: Tweet { id: id as i64, ..Tweet::default() }, user: TweetUser::default() };
        let figures = |scale, lost| ids.map(|id| (id != lost).then(|| vec![Some(id as f64 * scale)])).into();
        let statuses = Part::Statuses(ids.map(|id| vec![status(id)]).into());
        [
            statuses,
            Part::Sentiment(figures(1.0, 13)),
            Part::TweetEngagement(figures(2.0, 0)),
            Part::UserEngagement(figures(3.0, 0)),
        ]
        .map(|part| (offset, part))
    }

    #[test]
    fn parts_in_any_order_come_out_joined_in_stream_order_and_nothing_stays() {
        for seed in 0..200 {
            let mut arrivals: Vec<_> = [10, 12, 14].into_iter().flat_map(parts).collect();
            fastrand::Rng::with_seed(seed).shuffle(&mut arrivals);
            let (mut aggregator, mut records) = (Aggregator::new(10), Vec::new());
            for (offset, part) in arrivals {
                aggregator.add(offset, part);
                records.extend(std::iter::from_fn(|| aggregator.pop()).flatten());
            }
            let row = |Status { tweet, user }: &Status| (tweet.id, tweet.sentiment, tweet.engagement, user.engagement);
            let rows: Vec<_> = records.iter().map(|statuses| statuses.first().map(row)).collect();
            let expected = |id| (id != 13).then_some((id, id as f64, Some(id as f64 * 2.0), Some(id as f64 * 3.0)));
            assert_eq!(rows, Vec::from_iter((10..16).map(expected)), "seed {seed}");
            assert!(aggregator.open.is_empty());
        }
    }
}
