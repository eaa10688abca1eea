//! Made-up tweets of about 2 KB, shaped like real ones, for demonstrations and benchmarks.

use std::fmt::Write;

use fastrand::Rng;

/// The id of tweet number 0. Like real ids, it is too large for a double.
pub const FIRST_ID: u64 = 1_500_000_000_000_000_000;
/// Tweet `n` is by user `n % USERS`.
pub const USERS: u64 = 100_003;
/// The feed orders a crash before each tweet whose number is one less than a multiple of this.
pub const TWEETS_FOR_A_CRASH: u64 = 1000;
const WORDS: [&str; 24] = [
    "the", "tram", "river", "today", "near", "market", "again", "morning", "bridge", "with", "our", "coffee", "#city",
    "ação", "東京", "rain", "love", "great", "happy", "thanks!", "bad", "late,", "terrible", "broken",
];

/// The messages for tweet `number`, which are the same on every call. Every third is a retweet of an earlier one.
pub fn messages(number: u64) -> impl Iterator<Item = String> {
    let crash = (number + 1).is_multiple_of(TWEETS_FOR_A_CRASH).then(|| r#"{"message": panic}"#.to_owned());
    let mut message = String::with_capacity(3500);
    message.push_str(r#"{"message": {"tweet": "#);
    write_status(&mut message, number);
    message.push_str(r#", "unix_timestamp_100us": 16523062290197}}"#);
    crash.into_iter().chain([message])
}

fn write_status(out: &mut String, number: u64) {
    let mut random = Rng::with_seed(number);
    let (id, user) = (FIRST_ID + number, number % USERS);
    let text = (0..random.usize(4..28)).map(|_| WORDS[random.usize(..WORDS.len())]).collect::<Vec<_>>().join(" ");
    let (likes, retweets) = (random.u32(..200), random.u32(..50));
    let (followers, friends, statuses) = (random.u32(..5000), random.u32(..2000), random.u32(..90_000));
    // Writing to a String cannot fail.
    let _ = write!(
        out,
        "{{\"created_at\":\"Wed May 11 21:57:09 +0000 2022\",\"id\":{id},\"id_str\":\"{id}\",\"text\":\"{text}\",\
         \"source\":\"\\u003ca href=\\\"https:\\/\\/example.com\\/app\\\" rel=\\\"nofollow\\\"\\u003eAn app\\u003c\\/a\\u003e\",\
         \"truncated\":false,\"in_reply_to_status_id\":null,\"in_reply_to_status_id_str\":null,\"in_reply_to_user_id\":null,\
         \"in_reply_to_user_id_str\":null,\"in_reply_to_screen_name\":null,\"user\":{{\"id\":{user},\"id_str\":\"{user}\",\
         \"name\":\"User {user}\",\"screen_name\":\"user{user}\",\"location\":\"By the river\",\"url\":null,\
         \"description\":\"A made-up account that writes about trams, bridges, coffee and the weather.\",\
         \"translator_type\":\"none\",\"protected\":false,\"verified\":false,\"followers_count\":{followers},\
         \"friends_count\":{friends},\"listed_count\":3,\"favourites_count\":1204,\"statuses_count\":{statuses},\
         \"created_at\":\"Tue Mar 03 09:14:51 +0000 2015\",\"utc_offset\":null,\"time_zone\":null,\"geo_enabled\":false,\
         \"contributors_enabled\":false,\"is_translator\":false,\"profile_background_color\":\"C0DEED\",\
         \"profile_image_url_https\":\"https:\\/\\/example.com\\/profile_images\\/{user}\\/picture_normal.jpg\",\
         \"default_profile\":true,\"default_profile_image\":false,\"following\":null,\"notifications\":null}},\
         \"geo\":null,\"coordinates\":null,\"place\":null,\"contributors\":null,\"is_quote_status\":false,\"quote_count\":0,\
         \"reply_count\":0,\"retweet_count\":{retweets},\"favorite_count\":{likes},\
         \"entities\":{{\"hashtags\":[],\"urls\":[],\"user_mentions\":[],\"symbols\":[]}},\
         \"favorited\":false,\"retweeted\":false,\"filter_level\":\"low\",\"lang\":\"en\",\"timestamp_ms\":\"1652306229019\""
    );
    if number % 3 == 2 {
        out.push_str(",\"retweeted_status\":");
        write_status(out, number - 2 - 3 * random.u64(..=(number / 3).min(1000)));
    }
    out.push('}');
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::super::status::split;
    use super::*;

    #[test]
    fn the_first_n_tweets_are_n_distinct_ones_of_about_two_kilobytes() {
        let messages: Vec<String> = (0..999).flat_map(messages).collect();
        let statuses = messages.iter().flat_map(|message| split(message.as_bytes()).unwrap());
        let ids: BTreeSet<u64> = statuses.map(|status| status.tweet.id as u64).collect();
        assert!(ids.into_iter().eq(FIRST_ID..FIRST_ID + 999));
        let mean_bytes = messages.concat().len() / messages.len();
        assert!((2000..2200).contains(&mean_bytes), "{mean_bytes}");
    }
}
