//! `TweetService`.

use std::sync::{Arc, OnceLock};
use std::time::Duration;

use prost::Message;
use tallygrid_client::Error;
use tallygrid_proto::v1::tweet_service_server::TweetService;
use tallygrid_proto::v1::{
    DescribeTweetStoreRequest, DescribeTweetStoreResponse, GetTweetRequest, GetTweetResponse, GetUserRequest,
    GetUserResponse, ImportTweetsRequest, ImportTweetsResponse, ListTweetsRequest, ListTweetsResponse,
    ListUsersRequest, ListUsersResponse, SendTweetsRequest, SendTweetsResponse,
};
use tokio::time::{Instant, sleep};
use tonic::{Request, Response, Status};

use super::consumer::Consumer;
use super::intake::Intake;
use super::store::{Rows, Store};
use crate::runtime::Runtime;
use crate::store::unavailable;

const PAGE_ROWS: u32 = 1000;
/// Under the 4 MiB that a gRPC client takes by default.
const PAGE_BYTES: usize = 3 << 20;
const LONGEST_WAIT: Duration = Duration::from_secs(2);
/// The store is asked, since another process may be the one that writes to it.
const POLL_INTERVAL: Duration = Duration::from_millis(20);

type Reply<T> = Result<Response<T>, Status>;

pub struct Service {
    pub runtime: Runtime,
    pub intake: Intake,
    /// Set once the store and the grid have answered.
    pub consumer: Arc<OnceLock<Arc<Consumer>>>,
}

impl Service {
    fn consumer(&self) -> Result<&Consumer, Status> {
        self.consumer.get().map(Arc::as_ref).ok_or_else(|| Status::unavailable("the tweet store is not open yet"))
    }

    async fn whole_store(&self) -> Result<&dyn Store, Status> {
        self.runtime.check_not_restoring()?;
        let consumer = self.consumer()?;
        consumer.offset().await.map_err(unavailable)?;
        Ok(&*consumer.store)
    }
}

#[tonic::async_trait]
impl TweetService for Service {
    async fn send_tweets(&self, request: Request<SendTweetsRequest>) -> Reply<SendTweetsResponse> {
        self.runtime.check_not_restoring()?;
        let messages = request.into_inner().messages;
        if messages.is_empty() {
            return Err(Status::invalid_argument("the request has no messages"));
        }
        match self.intake.append(messages).await {
            Err(Error::Unknown(cause)) => Err(Status::unavailable(cause)),
            appended => Ok(Response::new(SendTweetsResponse { end_offset: appended? })),
        }
    }

    async fn describe_tweet_store(
        &self,
        request: Request<DescribeTweetStoreRequest>,
    ) -> Reply<DescribeTweetStoreResponse> {
        let (consumer, deadline) = (self.consumer()?, Instant::now() + LONGEST_WAIT);
        loop {
            let offset = consumer.offset().await.map_err(unavailable)?;
            if offset >= request.get_ref().await_offset || Instant::now() >= deadline {
                return Ok(Response::new(DescribeTweetStoreResponse { store: consumer.name.clone(), offset }));
            }
            sleep(POLL_INTERVAL).await;
        }
    }

    async fn list_tweets(&self, request: Request<ListTweetsRequest>) -> Reply<ListTweetsResponse> {
        let ListTweetsRequest { start_id, limit } = request.into_inner();
        let tweets = self.whole_store().await?.tweets(start_id, page_rows(limit)).await.map_err(unavailable)?;
        Ok(Response::new(ListTweetsResponse { tweets: page(tweets) }))
    }

    async fn list_users(&self, request: Request<ListUsersRequest>) -> Reply<ListUsersResponse> {
        let ListUsersRequest { start_id, limit } = request.into_inner();
        let users = self.whole_store().await?.users(start_id, page_rows(limit)).await.map_err(unavailable)?;
        Ok(Response::new(ListUsersResponse { users: page(users) }))
    }

    async fn get_tweet(&self, request: Request<GetTweetRequest>) -> Reply<GetTweetResponse> {
        let id = request.get_ref().id;
        let tweet = self.whole_store().await?.tweets(id, 1).await.map_err(unavailable)?.pop_if(|tweet| tweet.id == id);
        let tweet = tweet.ok_or_else(|| Status::not_found(format!("there is no tweet {id}")))?;
        Ok(Response::new(GetTweetResponse { tweet: Some(tweet) }))
    }

    async fn get_user(&self, request: Request<GetUserRequest>) -> Reply<GetUserResponse> {
        let id = request.get_ref().id;
        let user = self.whole_store().await?.users(id, 1).await.map_err(unavailable)?.pop_if(|user| user.id == id);
        let user = user.ok_or_else(|| Status::not_found(format!("there is no user {id}")))?;
        Ok(Response::new(GetUserResponse { user: Some(user) }))
    }

    async fn import_tweets(&self, request: Request<ImportTweetsRequest>) -> Reply<ImportTweetsResponse> {
        if !self.runtime.is_restoring() {
            return Err(Status::failed_precondition("no restore is under way"));
        }
        let ImportTweetsRequest { tweets, users, offset } = request.into_inner();
        self.consumer()?.import(Rows { tweets, users }, offset).await.map_err(unavailable)?;
        Ok(Response::new(ImportTweetsResponse {}))
    }
}

fn page_rows(limit: u32) -> usize {
    (if limit == 0 { PAGE_ROWS } else { limit.min(PAGE_ROWS) }) as usize
}

fn page<T: Message>(rows: Vec<T>) -> Vec<T> {
    let mut bytes = 0;
    let fits = |row: &T| {
        bytes += row.encoded_len();
        bytes <= PAGE_BYTES
    };
    rows.into_iter().take_while(fits).collect()
}
