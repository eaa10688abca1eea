//! Who may call what. docs/security.md has the same table, and a test holds the two together.

use http::Method;

use crate::security::Level::{self, Admin, Read, Write};
use Need::{Node, Token};

#[derive(Debug, Clone, Copy, PartialEq, Eq)]
pub enum Need {
    /// A token of at least this level, or a node's certificate.
    Token(Level),
    /// A node's certificate. No token will do.
    Node,
}

/// What a request needs. One that is not listed needs an admin's token.
pub fn need(method: &Method, path: &str) -> Need {
    if is_page(method, path) { Token(Read) } else { listed(path).unwrap_or(Token(Admin)) }
}

pub fn is_page(method: &Method, path: &str) -> bool {
    matches!(*method, Method::GET | Method::HEAD)
        && (matches!(path, "/" | "/console" | "/favicon.ico" | "/metrics" | "/metrics.json")
            || path.starts_with("/console/"))
}

fn listed(path: &str) -> Option<Need> {
    let (service, method) = path.strip_prefix('/')?.split_once('/')?;
    let Some(service) = service.strip_prefix("tallygrid.v1.") else {
        return match service {
            "grpc.health.v1.Health"
            | "grpc.reflection.v1.ServerReflection"
            | "grpc.reflection.v1alpha.ServerReflection" => Some(Token(Read)),
            _ => service.starts_with("tallygrid.node.").then_some(Node),
        };
    };
    Some(match (service, method) {
        ("GridService", "Read" | "Scan" | "Watch") => Token(Read),
        ("GridService", "OpenSession" | "Commit" | "CommitStream") => Token(Write),

        ("StreamService", "Fetch" | "Describe" | "List") => Token(Read),
        ("StreamService", "OpenProducer" | "Append" | "Hold" | "Release") => Token(Write),
        ("StreamService", "Import") => Token(Admin),

        ("ClusterService", "Status" | "ListKeyspaces") => Token(Read),
        ("ClusterService", "CreateKeyspace" | "DropKeyspace" | "DrainNode" | "RemoveNode") => Token(Admin),

        (
            "MeteringService",
            "DescribeMetering" | "ListMeters" | "ListLoads" | "CatchUp" | "Rollup" | "ListReadings" | "Bill"
            | "TopMeters" | "ListExceptions" | "ListSilentMeters",
        ) => Token(Read),
        // Verify can repair.
        ("MeteringService", "ImportMeters" | "BeginLoad" | "Ingest" | "Settle" | "VoidLoad" | "Verify") => Token(Write),
        ("MeteringService", "AddWindow") => Token(Admin),

        ("TweetService", "DescribeTweetStore" | "ListTweets" | "ListUsers" | "GetTweet" | "GetUser") => Token(Read),
        ("TweetService", "SendTweets") => Token(Write),
        ("TweetService", "ImportTweets") => Token(Admin),

        ("StageService", "GetReadiness" | "GetStats" | "ListDeadLetters") => Token(Read),
        ("StageService", "SetPaused" | "ClearDeadLetters") => Token(Admin),

        ("ShardingService", "DescribeSharding") => Token(Read),
        ("ShardingService", "ChangeSharding") => Token(Admin),

        ("FaultService", "SetFaults") => Token(Admin),

        // A backup and a restore call these.
        ("BasketWriterService", "ReportBaskets" | "ReadBasket" | "ImportBasket") => Token(Admin),
        ("EnrichmentService" | "AnalysisService" | "BasketWriterService", _) => Node,
        _ => return None,
    })
}

/// Whether a call is answered by a process's pipeline, which knows only the keyspace that it runs in.
pub fn is_for_pipeline(path: &str) -> bool {
    // The last is about the process.
    const OTHERS: [&str; 5] =
        ["GridService/", "StreamService/", "ClusterService/", "FaultService/", "StageService/GetReadiness"];
    path.strip_prefix("/tallygrid.v1.").is_some_and(|call| !OTHERS.iter().any(|other| call.starts_with(other)))
}

#[cfg(test)]
mod tests {
    use prost::Message;
    use prost_types::FileDescriptorSet;

    use super::*;

    #[test]
    fn every_method_is_listed() {
        let mut paths = Vec::new();
        for file in FileDescriptorSet::decode(tallygrid_proto::DESCRIPTORS).unwrap().file {
            for service in &file.service {
                let path = |method: &str| format!("/{}.{}/{method}", file.package(), service.name());
                paths.extend(service.method.iter().map(|method| path(method.name())));
            }
        }
        assert!(paths.len() > 40);
        paths.retain(|path| listed(path).is_none());
        assert!(paths.is_empty(), "give these a level here and in docs/security.md: {paths:?}");
    }

    #[test]
    fn what_is_not_listed_needs_an_admin() {
        for path in ["/tallygrid.v1.GridService/New", "/tallygrid.v1.GridService/Read/", "//metrics", "/consoles", ""] {
            assert_eq!(need(&Method::GET, path), Token(Admin), "{path}");
        }
        assert_eq!(need(&Method::POST, "/console/nodes"), Token(Admin));
        assert_eq!(need(&Method::POST, "/tallygrid.node.NewService/New"), Node);
    }
}
