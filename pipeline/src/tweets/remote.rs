//! `TweetService` from the caller's side, with the client's failover.

use std::time::Duration;

use anyhow::Result;
use bytes::Bytes;
use futures::{Stream, stream};
use tallygrid_client::{Client, Error};
use tallygrid_proto::v1::tweet_service_client::TweetServiceClient;
use tallygrid_proto::v1::{
    DescribeTweetStoreRequest, DescribeTweetStoreResponse, GetTweetRequest, GetUserRequest, ListTweetsRequest,
    ListUsersRequest, SendTweetsRequest, Tweet, TweetUser,
};

/// Longer than a server waits for a full stream, so that a slow append is not sent a second time.
const SEND_TIMEOUT: Duration = Duration::from_secs(40);

/// The tweet pipeline of the servers that a client talks to.
#[derive(Clone)]
pub struct Remote(pub Client);

impl Remote {
    /// Makes messages durable, and returns the offset after the last.
    pub async fn send(&self, messages: Vec<Bytes>) -> Result<u64, Error> {
        let send = |channel| {
            let request = SendTweetsRequest { messages: messages.clone() };
            async { TweetServiceClient::new(channel).send_tweets(request).await }
        };
        match self.0.call_within(SEND_TIMEOUT, send).await {
            Err(Error::Unavailable(cause)) => Err(Error::Unknown(cause)),
            sent => Ok(sent?.end_offset),
        }
    }

    /// Returns once the store has every message before `await_offset`.
    pub async fn stored(&self, await_offset: u64) -> Result<DescribeTweetStoreResponse, Error> {
        let request = DescribeTweetStoreRequest { await_offset };
        loop {
            let describe =
                |channel| async move { TweetServiceClient::new(channel).describe_tweet_store(request).await };
            let store = self.0.call(describe).await?;
            if store.offset >= await_offset {
                return Ok(store);
            }
        }
    }

    pub async fn tweet(&self, id: i64) -> Result<Tweet, Error> {
        let get = |channel| async move { TweetServiceClient::new(channel).get_tweet(GetTweetRequest { id }).await };
        Ok(self.0.call(get).await?.tweet.unwrap_or_default())
    }

    pub async fn user(&self, id: i64) -> Result<TweetUser, Error> {
        let get = |channel| async move { TweetServiceClient::new(channel).get_user(GetUserRequest { id }).await };
        Ok(self.0.call(get).await?.user.unwrap_or_default())
    }

    /// Pages of the tweets from an id on.
    pub fn tweets(&self, start_id: i64) -> impl Stream<Item = Result<Vec<Tweet>, Error>> {
        pages(
            start_id,
            |tweet: &Tweet| tweet.id,
            move |start_id| async move {
                let request = ListTweetsRequest { start_id, limit: 0 };
                Ok(self
                    .0
                    .call(|channel| async move { TweetServiceClient::new(channel).list_tweets(request).await })
                    .await?
                    .tweets)
            },
        )
    }

    /// Pages of the users from an id on.
    pub fn users(&self, start_id: i64) -> impl Stream<Item = Result<Vec<TweetUser>, Error>> {
        pages(
            start_id,
            |user: &TweetUser| user.id,
            move |start_id| async move {
                let request = ListUsersRequest { start_id, limit: 0 };
                Ok(self
                    .0
                    .call(|channel| async move { TweetServiceClient::new(channel).list_users(request).await })
                    .await?
                    .users)
            },
        )
    }
}

fn pages<T, F>(start_id: i64, id: fn(&T) -> i64, page: impl Fn(i64) -> F) -> impl Stream<Item = Result<Vec<T>, Error>>
where
    F: Future<Output = Result<Vec<T>, Error>>,
{
    stream::try_unfold(Some(start_id), move |start_id| {
        let rows = start_id.map(&page);
        async move {
            let Some(rows) = rows else { return Ok(None) };
            let rows = rows.await?;
            Ok(rows.last().map(id).map(|last| (rows, last.checked_add(1))))
        }
    })
}
