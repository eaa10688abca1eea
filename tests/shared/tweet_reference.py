"""The rows that a file of tweet events must give, worked out with none of tallygrid's code.

Usage: tweet_reference.py EVENTS [LEXICON]. Prints JSON: tweets, users and the number of bad messages.
"""

import json
import re
import subprocess
import sys
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

Row = dict[str, Any]


def built_in_lexicon() -> Path:
    """The text file inside the crate that the default lexicon comes from."""
    command = ["cargo", "metadata", "--format-version=1"]
    packages = json.loads(subprocess.check_output(command, cwd=Path(__file__).parent))["packages"]
    crate = next(package for package in packages if "vader" in package["name"])
    return Path(crate["manifest_path"]).parent / "src/resources/vader_lexicon.txt"


def sentiment(text: str, lexicon: dict[str, float]) -> float:
    words = text.lower().split()
    total, at = 0.0, 0
    while at < len(words):
        for end in range(len(words), at, -1):
            bare = [re.sub(r"^[\W_]+|[\W_]+$", "", word) for word in words[at:end]]
            known = [term for term in (" ".join(words[at:end]), " ".join(bare)) if term in lexicon]
            if known:
                total += lexicon[known[0]]
                break
        at = end
    return total / len(words) if words else 0.0


def tweet_row(status: Row, lexicon: dict[str, float]) -> Row:
    text = status.get("extended_tweet", {}).get("full_text", status["text"])
    followers = status["user"]["followers_count"]
    created = datetime.strptime(status["created_at"], "%a %b %d %H:%M:%S %z %Y").astimezone(UTC)
    return {
        "id": status["id_str"],
        "user_id": status["user"]["id_str"],
        "created_at": created.strftime("%Y-%m-%dT%H:%M:%SZ"),
        "lang": status["lang"],
        "favorite_count": status["favorite_count"],
        "retweet_count": status["retweet_count"],
        "retweet_of": status.get("retweeted_status", {}).get("id_str"),
        "sentiment": sentiment(text, lexicon),
        "engagement": (status["favorite_count"] + status["retweet_count"]) / followers if followers else None,
        "text": text,
    }


def user_row(user: Row) -> Row:
    statuses = user["statuses_count"]
    return {
        "id": user["id_str"],
        **{name: user[name] for name in ("screen_name", "followers_count", "friends_count", "statuses_count")},
        "engagement": (user["followers_count"] - user["friends_count"]) / statuses if statuses else None,
    }


def main(events: str, lexicon_file: str | None = None) -> None:
    lines = Path(lexicon_file or built_in_lexicon()).read_text(encoding="utf-8").splitlines()
    lexicon = {fields[0].lower(): float(fields[1]) for fields in (line.split("\t") for line in lines)}
    tweets: dict[int, Row] = {}
    users: dict[int, Row] = {}
    bad = 0
    for data in re.findall(r"^data: (.*)$", Path(events).read_text(encoding="utf-8"), re.MULTILINE):
        try:
            tweet = json.loads(data)["message"]["tweet"]
        except json.JSONDecodeError:
            bad += 1
            continue
        for status in filter(None, [tweet.get("retweeted_status"), tweet]):
            tweets[status["id"]] = tweet_row(status, lexicon)
            users[status["user"]["id"]] = user_row(status["user"])
    ordered = {name: [rows[key] for key in sorted(rows)] for name, rows in (("tweets", tweets), ("users", users))}
    print(json.dumps({**ordered, "bad": bad}))


if __name__ == "__main__":
    main(*sys.argv[1:])
