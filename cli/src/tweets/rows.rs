//! Tweets and users as rows of output.

use jiff::Timestamp;
use tallygrid_proto::v1::{Tweet, TweetUser};

use crate::output::Cell;

pub trait Row {
    const COLUMNS: &[&str];

    fn cells(&self) -> Vec<Cell<'_>>;
}

impl Row for Tweet {
    const COLUMNS: &[&str] = &[
        "id",
        "user_id",
        "created_at",
        "lang",
        "favorite_count",
        "retweet_count",
        "retweet_of",
        "sentiment",
        "engagement",
        "text",
    ];

    fn cells(&self) -> Vec<Cell<'_>> {
        let created_at = self.created_at.and_then(|seconds| Timestamp::from_second(seconds).ok());
        vec![
            id(self.id),
            id(self.user_id),
            created_at.map(|time| time.to_string()).into(),
            (&self.lang).into(),
            self.favorite_count.into(),
            self.retweet_count.into(),
            self.retweet_of.map(id).into(),
            Cell::number(self.sentiment),
            self.engagement.map(Cell::number).into(),
            (&self.text).into(),
        ]
    }
}

impl Row for TweetUser {
    const COLUMNS: &[&str] = &["id", "screen_name", "followers_count", "friends_count", "statuses_count", "engagement"];

    fn cells(&self) -> Vec<Cell<'_>> {
        vec![
            id(self.id),
            (&self.screen_name).into(),
            self.followers_count.into(),
            self.friends_count.into(),
            self.statuses_count.into(),
            self.engagement.map(Cell::number).into(),
        ]
    }
}

/// As text, since many readers of JSON round numbers above 2^53.
fn id(id: i64) -> Cell<'static> {
    id.to_string().into()
}
