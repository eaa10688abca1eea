//! Reads a message of the stream: a Twitter API v1.1 status, bare or in an envelope.

use std::borrow::Cow;

use anyhow::{Context, Result, ensure};
use jiff::fmt::strtime;
use serde::Deserialize;
use tallygrid_proto::v1::{Tweet, TweetUser};

use super::frames::MESSAGE_BYTES;

/// Above the longest post, 25,000 characters.
const TEXT_BYTES: usize = 128 << 10;
const TIME_FORMAT: &str = "%a %b %d %H:%M:%S %z %Y";
/// The feed's order to crash, with its spaces left out.
const CRASH_ORDER: &[u8] = br#"{"message":panic}"#;

/// A tweet and its author.
#[derive(Debug, Clone, PartialEq)]
pub struct Status {
    pub tweet: Tweet,
    pub user: TweetUser,
}

/// A status, or the envelope around one. One type for both, so that a message is parsed once.
#[derive(Deserialize)]
struct WireStatus<'a> {
    #[serde(borrow)]
    message: Option<Envelope<'a>>,
    id: Option<u64>,
    created_at: Option<Cow<'a, str>>,
    text: Option<String>,
    full_text: Option<String>,
    extended_tweet: Option<ExtendedTweet>,
    lang: Option<String>,
    favorite_count: Option<u64>,
    retweet_count: Option<u64>,
    user: Option<WireUser>,
    retweeted_status: Option<Box<WireStatus<'a>>>,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    #[serde(borrow)]
    tweet: Box<WireStatus<'a>>,
}

#[derive(Deserialize)]
struct ExtendedTweet {
    full_text: Option<String>,
}

#[derive(Deserialize)]
struct WireUser {
    id: u64,
    screen_name: Option<String>,
    followers_count: Option<u64>,
    friends_count: Option<u64>,
    statuses_count: Option<u64>,
}

/// The tweets of a message, without their scores: a retweet's original, then the retweet.
///
/// # Panics
///
/// On `{"message": panic}`, which the feed sends to make a worker crash.
pub fn split(message: &[u8]) -> Result<Vec<Status>> {
    ensure!(message.len() <= MESSAGE_BYTES, "the message is over the limit of {MESSAGE_BYTES} bytes");
    if message.iter().filter(|byte| !byte.is_ascii_whitespace()).eq(CRASH_ORDER) {
        // As `panic!`, without the report on standard error.
        std::panic::resume_unwind(Box::new("the message ordered a crash"));
    }
    let mut wire: WireStatus = serde_json::from_slice(message).context("not a tweet")?;
    if let Some(envelope) = wire.message.take() {
        wire = *envelope.tweet;
    }
    let mut statuses = Vec::with_capacity(1 + usize::from(wire.retweeted_status.is_some()));
    add(wire, &mut statuses)?;
    Ok(statuses)
}

/// Returns the tweet's id.
fn add(wire: WireStatus, statuses: &mut Vec<Status>) -> Result<i64> {
    let retweet_of = wire.retweeted_status.map(|original| add(*original, statuses)).transpose()?;
    let id = number(Some(wire.id.context("the tweet has no id")?))?;
    let author = wire.user.context("the tweet has no user")?;
    let user = TweetUser {
        id: number(Some(author.id))?,
        screen_name: text(author.screen_name)?,
        followers_count: number(author.followers_count)?,
        friends_count: number(author.friends_count)?,
        statuses_count: number(author.statuses_count)?,
        engagement: None,
    };
    let tweet = Tweet {
        id,
        user_id: user.id,
        created_at: wire.created_at.as_deref().map(seconds).transpose()?,
        text: text(wire.extended_tweet.and_then(|extended| extended.full_text).or(wire.full_text).or(wire.text))?,
        lang: text(wire.lang)?,
        favorite_count: number(wire.favorite_count)?,
        retweet_count: number(wire.retweet_count)?,
        retweet_of,
        sentiment: 0.0,
        engagement: None,
    };
    statuses.push(Status { tweet, user });
    Ok(id)
}

// The next three let through only what every store can hold. A row that a store refused would block the stream.

fn number(number: Option<u64>) -> Result<i64> {
    number.unwrap_or(0).try_into().ok().context("an id or a count is over 2^63 - 1")
}

fn text(text: Option<String>) -> Result<String> {
    let text = text.unwrap_or_default();
    ensure!(text.len() <= TEXT_BYTES, "a text is over the limit of {TEXT_BYTES} bytes");
    Ok(if text.contains('\0') { text.replace('\0', "\u{fffd}") } else { text })
}

fn seconds(time: &str) -> Result<i64> {
    let seconds = strtime::parse(TIME_FORMAT, time).and_then(|time| time.to_timestamp()).map(|time| time.as_second());
    seconds.ok().filter(|seconds| *seconds >= 0).context("created_at is not a time like Sat Jan 23 20:19:00 +0000 2016")
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_retweet_gives_its_original_first_and_ids_keep_every_digit() {
        let message = br#"{"message": {"tweet": {"id": 9007199254740993, "text": "RT cut", "retweet_count": 2,
            "user": {"id": 5, "favourites_count": 99},
            "retweeted_status": {"id": 3, "created_at": "Sat Jan 23 20:19:00 +0100 2016", "text": "cut",
                "extended_tweet": {"full_text": "whole\u0000"}, "user": {"id": 4, "followers_count": 7}}}}}"#;
        let [original, retweet] = &split(message).unwrap()[..] else { panic!("two tweets expected") };
        let (text, created_at) = ("whole\u{fffd}".into(), Some(1_453_576_740));
        assert_eq!(original.tweet, Tweet { id: 3, user_id: 4, text, created_at, ..Tweet::default() });
        assert_eq!(original.user.followers_count, 7);
        let (id, text, retweet_of) = (9_007_199_254_740_993, "RT cut".into(), Some(3));
        assert_eq!(retweet.tweet, Tweet { id, user_id: 5, text, retweet_count: 2, retweet_of, ..Tweet::default() });
    }

    #[test]
    fn a_bad_message_is_refused_with_its_cause() {
        let long = format!(r#"{{"id": 1, "user": {{"id": 1}}, "text": "{}"}}"#, "x".repeat(TEXT_BYTES + 1));
        let deep = r#"{"retweeted_status":"#.repeat(10_000);
        for (message, cause) in [
            ("panic", "not a tweet"),
            (r#"{"delete": {}}"#, "no id"),
            (r#"{"id": 1}"#, "no user"),
            (r#"{"id": -1, "user": {"id": 1}}"#, "invalid value"),
            (r#"{"id": 9223372036854775808, "user": {"id": 1}}"#, "over 2^63"),
            (r#"{"id": 1, "user": {"id": 1}, "created_at": "today"}"#, "created_at"),
            (&long, "over the limit"),
            (&deep, "recursion limit"),
        ] {
            let error = format!("{:#}", split(message.as_bytes()).unwrap_err());
            assert!(error.contains(cause), "{error}");
        }
    }

    #[test]
    #[should_panic(expected = "ordered a crash")]
    fn the_crash_order_is_obeyed() {
        let _ = split(br#"{"message": panic}"#);
    }
}
