//! The store in PostgreSQL. A batch is one statement, so it is one round trip and one transaction.

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use parking_lot::Mutex;
use tallygrid_proto::v1::{Tweet, TweetUser};
use tokio::time::timeout;
use tokio_postgres::error::SqlState;
use tokio_postgres::types::ToSql;
use tokio_postgres::{Client, Row, Statement};

use super::{FORMAT, Rows, Store, random_id};
use crate::store::PostgresUrl;

const STATEMENT_TIMEOUT: Duration = Duration::from_secs(60);
/// Connections in use or idle. Further callers wait.
const CONNECTIONS: usize = 4;

/// Processes that start together take turns. The number is arbitrary.
const LOCK: &str = "SELECT pg_advisory_xact_lock(7400007)";
/// Without IF NOT EXISTS, so that somebody else's `users` is never written to.
const CREATE: &str = "
    CREATE TABLE tweet_store (format integer NOT NULL, id text NOT NULL, stream text NOT NULL, next_offset bigint NOT NULL);
    CREATE TABLE tweets (
        id bigint PRIMARY KEY, user_id bigint NOT NULL, created_at timestamptz, text text NOT NULL, lang text NOT NULL,
        favorite_count bigint NOT NULL, retweet_count bigint NOT NULL, retweet_of bigint,
        sentiment double precision NOT NULL, engagement double precision);
    CREATE TABLE users (
        id bigint PRIMARY KEY, screen_name text NOT NULL, followers_count bigint NOT NULL, friends_count bigint NOT NULL,
        statuses_count bigint NOT NULL, engagement double precision)";
const WRITE: &str = "
    WITH moved AS (
        UPDATE tweet_store SET next_offset = $3 WHERE stream = $1 AND next_offset = $2 RETURNING 1
    ), new_tweets AS (
        INSERT INTO tweets (id, user_id, created_at, text, lang, favorite_count, retweet_count, retweet_of, sentiment, engagement)
        SELECT id, user_id, to_timestamp(seconds), text, lang, favorites, retweets, original, sentiment, engagement
        FROM unnest($4::int8[], $5::int8[], $6::int8[], $7::text[], $8::text[], $9::int8[], $10::int8[], $11::int8[],
                    $12::float8[], $13::float8[])
            AS batch (id, user_id, seconds, text, lang, favorites, retweets, original, sentiment, engagement)
        WHERE EXISTS (SELECT FROM moved)
        ON CONFLICT (id) DO UPDATE SET
            user_id = excluded.user_id, created_at = excluded.created_at, text = excluded.text, lang = excluded.lang,
            favorite_count = excluded.favorite_count, retweet_count = excluded.retweet_count,
            retweet_of = excluded.retweet_of, sentiment = excluded.sentiment, engagement = excluded.engagement
    ), new_users AS (
        INSERT INTO users (id, screen_name, followers_count, friends_count, statuses_count, engagement)
        SELECT * FROM unnest($14::int8[], $15::text[], $16::int8[], $17::int8[], $18::int8[], $19::float8[])
        WHERE EXISTS (SELECT FROM moved)
        ON CONFLICT (id) DO UPDATE SET
            screen_name = excluded.screen_name, followers_count = excluded.followers_count,
            friends_count = excluded.friends_count, statuses_count = excluded.statuses_count, engagement = excluded.engagement
    )
    SELECT FROM moved";
const OFFSET: &str = "SELECT next_offset FROM tweet_store WHERE stream = $1";
const LIST_TWEETS: &str = "
    SELECT id, user_id, extract(epoch FROM created_at)::int8, text, lang, favorite_count, retweet_count, retweet_of,
           sentiment, engagement
    FROM tweets WHERE id >= $1 ORDER BY id LIMIT $2";
const LIST_USERS: &str = "
    SELECT id, screen_name, followers_count, friends_count, statuses_count, engagement
    FROM users WHERE id >= $1 ORDER BY id LIMIT $2";

pub struct Postgres {
    url: PostgresUrl,
    stream_id: Mutex<String>,
    /// The id that the store has, or is given if its tables must be made.
    id: Mutex<String>,
    turns: tokio::sync::Semaphore,
    idle: Mutex<Vec<Connection>>,
}

struct Connection {
    client: Client,
    prepared: foldhash::HashMap<&'static str, Statement>,
}

impl Postgres {
    pub fn new(url: PostgresUrl) -> Self {
        Self {
            url,
            stream_id: Mutex::default(),
            id: Mutex::new(random_id()),
            turns: tokio::sync::Semaphore::new(CONNECTIONS),
            idle: Mutex::default(),
        }
    }

    /// A connection is used again only after a statement that succeeded.
    async fn query(&self, sql: &'static str, parameters: &[&(dyn ToSql + Sync)]) -> Result<Vec<Row>> {
        let _turn = self.turns.acquire().await?;
        let idle = self.idle.lock().pop().filter(|connection| !connection.client.is_closed());
        let mut connection = match idle {
            Some(connection) => connection,
            None => Connection { client: self.url.connect().await?, prepared: Default::default() },
        };
        let query = async {
            if !connection.prepared.contains_key(sql) {
                connection.prepared.insert(sql, connection.client.prepare(sql).await?);
            }
            anyhow::Ok(connection.client.query(&connection.prepared[sql], parameters).await?)
        };
        let rows = timeout(STATEMENT_TIMEOUT, query).await.context("no answer").flatten();
        let state = rows.as_ref().err().and_then(|error| error.downcast_ref::<tokio_postgres::Error>()?.code());
        if state == Some(&SqlState::UNDEFINED_TABLE) {
            // The database came back empty. The next attempt finds it at offset 0, and it is filled like a new one.
            let stream_id = self.stream_id.lock().clone();
            self.attach(&stream_id).await?;
        }
        let rows = rows.with_context(|| format!("a statement failed at {}", self.url))?;
        self.idle.lock().push(connection);
        Ok(rows)
    }
}

#[tonic::async_trait]
impl Store for Postgres {
    async fn attach(&self, stream_id: &str) -> Result<String> {
        let id = self.id.lock().clone();
        let mut client = self.url.connect().await?;
        let transaction = client.transaction().await?;
        transaction.batch_execute(LOCK).await?;
        if transaction.query_one("SELECT to_regclass('tweet_store') IS NULL", &[]).await?.try_get(0)? {
            let advice = "to use another schema, add ?options=-csearch_path%3DSCHEMA to the URL";
            transaction
                .batch_execute(CREATE)
                .await
                .with_context(|| format!("cannot make the tweet tables ({advice})"))?;
            transaction.execute("INSERT INTO tweet_store VALUES ($1, $2, '', 0)", &[&i32::from(FORMAT), &id]).await?;
        }
        let store = transaction.query_one("SELECT format, id FROM tweet_store", &[]).await?;
        ensure!(store.try_get::<_, i32>(0)? == i32::from(FORMAT), "a newer version of tallygrid wrote {}", self.url);
        transaction
            .execute("UPDATE tweet_store SET stream = $1, next_offset = 0 WHERE stream <> $1", &[&stream_id])
            .await?;
        transaction.commit().await?;
        *self.stream_id.lock() = stream_id.into();
        let id: String = store.try_get(1)?;
        self.id.lock().clone_from(&id);
        Ok(id)
    }

    async fn offset(&self) -> Result<u64> {
        let stream_id = self.stream_id.lock().clone();
        let row = self.query(OFFSET, &[&stream_id]).await?.pop();
        let row = row.with_context(|| format!("{} now takes the tweets of another grid", self.url))?;
        Ok(row.try_get::<_, i64>(0)?.try_into()?)
    }

    async fn write(&self, offsets: Range<u64>, rows: Arc<Rows>) -> Result<bool> {
        let stream_id = self.stream_id.lock().clone();
        let Rows { tweets, users } = &*rows;
        let parameters: [&(dyn ToSql + Sync); 19] = [
            &stream_id,
            &i64::try_from(offsets.start)?,
            &i64::try_from(offsets.end)?,
            &column(tweets, |tweet| tweet.id),
            &column(tweets, |tweet| tweet.user_id),
            &column(tweets, |tweet| tweet.created_at),
            &column(tweets, |tweet| &tweet.text),
            &column(tweets, |tweet| &tweet.lang),
            &column(tweets, |tweet| tweet.favorite_count),
            &column(tweets, |tweet| tweet.retweet_count),
            &column(tweets, |tweet| tweet.retweet_of),
            &column(tweets, |tweet| tweet.sentiment),
            &column(tweets, |tweet| tweet.engagement),
            &column(users, |user| user.id),
            &column(users, |user| &user.screen_name),
            &column(users, |user| user.followers_count),
            &column(users, |user| user.friends_count),
            &column(users, |user| user.statuses_count),
            &column(users, |user| user.engagement),
        ];
        Ok(!self.query(WRITE, &parameters).await?.is_empty())
    }

    /// Each write is already durable when it is answered.
    async fn sync(&self) -> Result<()> {
        Ok(())
    }

    async fn tweets(&self, start_id: i64, limit: usize) -> Result<Vec<Tweet>> {
        let tweet = |row: &Row| {
            Ok(Tweet {
                id: row.try_get(0)?,
                user_id: row.try_get(1)?,
                created_at: row.try_get(2)?,
                text: row.try_get(3)?,
                lang: row.try_get(4)?,
                favorite_count: row.try_get(5)?,
                retweet_count: row.try_get(6)?,
                retweet_of: row.try_get(7)?,
                sentiment: row.try_get(8)?,
                engagement: row.try_get(9)?,
            })
        };
        self.query(LIST_TWEETS, &[&start_id, &i64::try_from(limit)?]).await?.iter().map(tweet).collect()
    }

    async fn users(&self, start_id: i64, limit: usize) -> Result<Vec<TweetUser>> {
        let user = |row: &Row| {
            Ok(TweetUser {
                id: row.try_get(0)?,
                screen_name: row.try_get(1)?,
                followers_count: row.try_get(2)?,
                friends_count: row.try_get(3)?,
                statuses_count: row.try_get(4)?,
                engagement: row.try_get(5)?,
            })
        };
        self.query(LIST_USERS, &[&start_id, &i64::try_from(limit)?]).await?.iter().map(user).collect()
    }
}

fn column<'a, R, T>(rows: &'a [R], field: impl Fn(&'a R) -> T) -> Vec<T> {
    rows.iter().map(field).collect()
}
