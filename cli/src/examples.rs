//! The examples that `--help` ends with. They are in one place so that a test can parse them all.

use clap::Command;

/// Each command's examples, without the word `tallygrid`.
const EXAMPLES: &[(&str, &[&str])] = &[
    ("", &["demo", "up --data tallygrid-data", "ingest readings.csv --wait", "rollup all month"]),
    (
        "up",
        &[
            "up --data /var/lib/tallygrid --config config.toml",
            "up --join 10.0.0.1:7400 --listen 10.0.0.4:7400 --security /etc/tallygrid/grid4",
        ],
    ),
    ("node", &["node --members 127.0.0.1:7400,127.0.0.1:7401,127.0.0.1:7402 --number 1 --data node-1"]),
    (
        "service",
        &["service router writer --listen 127.0.0.1:7410 --server-name east --store postgres://meters@db/meters"],
    ),
    ("cluster", &["cluster up --nodes 3", "cluster kill leader", "cluster down"]),
    ("security init", &["security init grid1,10.0.0.1 grid2,10.0.0.2 grid3,10.0.0.3"]),
    ("meters import", &["meters import meters.csv --wait"]),
    (
        "ingest",
        &[
            "ingest march.csv --meter-column Serial --time-column Date --value-column Index --dry-run",
            "ingest hours.csv --meter house --kind interval --interval 1h --stamp start --wait",
        ],
    ),
    ("rollup", &["rollup district month --from 2024-01-01", "rollup all day --follow"]),
    ("readings", &["readings W-101 --from 2024-03-01 --to 2024-04-01"]),
    ("bill", &["bill --from 2024-03-01 --to 2024-04-01 --format csv"]),
    ("tweets load", &["tweets load tweets.jsonl --wait"]),
    ("baskets", &["baskets list", "baskets drain node-3 --plan", "baskets set --copies 3 --wait"]),
];

/// Adds their examples to a command and to all below it. `path` is its name after `tallygrid`.
pub fn add(mut command: Command, path: &str) -> Command {
    if let Some((_, examples)) = EXAMPLES.iter().find(|(name, _)| *name == path) {
        let notes = command.get_after_help().map(|notes| format!("{notes}\n\n")).unwrap_or_default();
        let lines: String = examples.iter().map(|example| format!("\n  tallygrid {example}")).collect();
        command = command.after_help(format!("{notes}Example{}:{lines}", if examples.len() > 1 { "s" } else { "" }));
    }
    command.mut_subcommands(|below| {
        let path = format!("{path} {}", below.get_name());
        add(below, path.trim_start())
    })
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::command_line;

    #[test]
    fn every_example_is_shown_and_is_accepted() {
        for (path, examples) in EXAMPLES {
            let asking = ["tallygrid"].into_iter().chain(path.split_whitespace()).chain(["--help"]);
            let help = command_line().try_get_matches_from(asking).unwrap_err().to_string();
            for example in examples.iter().map(|example| format!("tallygrid {example}")) {
                assert!(help.contains(&example), "{help}");
                command_line()
                    .try_get_matches_from(example.split(' '))
                    .unwrap_or_else(|error| panic!("{example}: {error}"));
            }
        }
    }
}
