//! The three figures that are worked out for a tweet.

use anyhow::{Context, Result, ensure};
use foldhash::HashMap;

use super::status::Status;

/// Far above any lexicon's scale, and low enough that no sum overflows.
const LARGEST_SCORE: f64 = 1e9;

/// Likes and retweets for each follower of the author.
pub fn tweet_engagement(Status { tweet, user }: &Status) -> Option<f64> {
    ratio(tweet.favorite_count as f64 + tweet.retweet_count as f64, user.followers_count)
}

/// Followers beyond those followed, for each status.
pub fn user_engagement(Status { user, .. }: &Status) -> Option<f64> {
    ratio((user.followers_count - user.friends_count) as f64, user.statuses_count)
}

fn ratio(amount: f64, count: i64) -> Option<f64> {
    (count != 0).then(|| amount / count as f64)
}

/// Scores of words and phrases, whatever their case.
#[derive(Debug)]
pub struct Lexicon {
    /// By first word, the longest first.
    terms: HashMap<String, Vec<Term>>,
}

#[derive(Debug)]
struct Term {
    further_words: Vec<String>,
    score: f64,
}

impl Lexicon {
    /// The VADER lexicon of C. J. Hutto and Eric Gilbert.
    pub fn vader() -> Self {
        Self::new(vader::LEXICON.iter().map(|(term, score)| (term.into_inner(), *score)))
    }

    /// Reads `term<TAB>score` lines. Of two lines for one term, the later counts.
    pub fn parse(text: &str) -> Result<Self> {
        let lines = (1..).zip(text.trim_start_matches('\u{feff}').lines()).filter(|(_, line)| !line.trim().is_empty());
        let terms = lines.map(|(number, line)| {
            let mut fields = line.split('\t').map(str::trim);
            let term = fields.next().filter(|term| !term.is_empty());
            let score =
                fields.next().and_then(|score| score.parse().ok()).filter(|score: &f64| score.abs() <= LARGEST_SCORE);
            term.zip(score).with_context(|| format!("line {number} is not of the form term<TAB>score"))
        });
        let terms = terms.collect::<Result<Vec<_>>>()?;
        ensure!(!terms.is_empty(), "it has no terms");
        Ok(Self::new(terms))
    }

    fn new<'a>(scored: impl IntoIterator<Item = (&'a str, f64)>) -> Self {
        let mut terms = HashMap::<_, Vec<Term>>::default();
        for (term, score) in scored {
            let term = fold(term);
            let mut words = term.split_whitespace().map(String::from);
            let rivals = terms.entry(words.next().unwrap_or_default()).or_default();
            let further_words: Vec<_> = words.collect();
            let place = rivals.partition_point(|rival| rival.further_words.len() > further_words.len());
            rivals.insert(place, Term { further_words, score });
        }
        Self { terms }
    }

    /// The sum of the terms' scores over the number of words, which are whatever spaces separate. The longest term
    /// that starts at a word takes all of its words.
    pub fn sentiment(&self, text: &str) -> f64 {
        let text = fold(text);
        let words: Vec<&str> = text.split_whitespace().collect();
        let (mut sum, mut rest) = (0.0, &words[..]);
        while let [word, following @ ..] = rest {
            let term =
                spellings(word).find_map(|word| self.terms.get(word)?.iter().find(|term| term.starts(following)));
            sum += term.map_or(0.0, |term| term.score);
            rest = &following[term.map_or(0, |term| term.further_words.len())..];
        }
        sum / words.len().max(1) as f64
    }
}

impl Term {
    fn starts(&self, words: &[&str]) -> bool {
        let matches = |(wanted, word): (&String, &&str)| spellings(word).any(|spelling| spelling == wanted);
        self.further_words.len() <= words.len() && self.further_words.iter().zip(words).all(matches)
    }
}

/// A word as it stands, which may be an emoticon, then without the punctuation around it.
fn spellings(word: &str) -> impl Iterator<Item = &str> {
    let bare = word.trim_matches(|c: char| !c.is_alphanumeric());
    std::iter::once(word).chain((bare.len() < word.len()).then_some(bare))
}

fn fold(text: &str) -> String {
    let lower = text.to_lowercase();
    if lower.contains('’') { lower.replace('’', "'") } else { lower }
}

#[cfg(test)]
mod tests {
    use tallygrid_proto::v1::{Tweet, TweetUser};

    use super::*;

    #[test]
    fn sentiment_takes_the_longest_term_and_divides_by_all_words() {
        let lexicon =
            Lexicon::parse("good\t1\nGood\t3\r\nnot good\t-2\n\nnot good at all\t-5\n:)\t2\ncan't stand\t-3\n")
                .unwrap();
        for (text, expected) in [
            ("", 0.0),
            ("GOOD, very #good!", 2.0),
            ("this is not good.", -0.5),
            ("not good at all", -1.25),
            ("not good at", -2.0 / 3.0),
            ("not not", 0.0),
            ("東京 :)", 1.0),
            ("Can’t stand goodness", -1.0),
        ] {
            assert_eq!(lexicon.sentiment(text), expected, "{text}");
        }
    }

    #[test]
    fn the_default_lexicon_scores_plain_words() {
        assert_eq!(Lexicon::vader().sentiment("the river LOVE tram"), 0.8);
    }

    #[test]
    fn a_bad_lexicon_names_its_line() {
        for line in ["good 3", "good\tNaN", "\t3", "good\t1e300"] {
            assert!(Lexicon::parse(&format!("bad\t-3\n{line}")).unwrap_err().to_string().contains("line 2"), "{line}");
        }
    }

    #[test]
    fn engagement_is_unset_when_its_divisor_is_zero() {
        let tweet = Tweet { favorite_count: 3, retweet_count: 2, ..Tweet::default() };
        let figures = |followers_count, statuses_count| {
            let user = TweetUser { followers_count, friends_count: 30, statuses_count, ..TweetUser::default() };
            let status = Status { tweet: tweet.clone(), user };
            (tweet_engagement(&status), user_engagement(&status))
        };
        assert_eq!(figures(10, 8), (Some(0.5), Some(-2.5)));
        assert_eq!(figures(0, 0), (None, None));
    }
}
