//! A server without TLS and tokens.

use tokio::io::{AsyncBufReadExt, AsyncWriteExt, BufReader};
use tokio::net::TcpStream;

use super::{Result, Site};
use crate::harness::cluster;

#[tokio::test]
async fn it_listens_beyond_loopback_only_when_told_to_and_never_with_fault_controls() -> Result<()> {
    let site = Site::new().await?;
    for server in ["up", "node", "service tweets", "tweets replay"] {
        site.refuses(&format!("{server} --listen 0.0.0.0:0"), "--insecure").await;
    }
    site.refuses("node --listen [::]:0", "--insecure").await;
    site.refuses("node --listen 0.0.0.0:0 --insecure --allow-faults", "only on a local test cluster").await;
    Ok(())
}

#[tokio::test]
async fn no_other_web_site_reaches_it_through_a_browser() -> Result<()> {
    let cluster = cluster(1).grid_only().start().await?;
    let own = cluster.address(1);
    let answer = async |request: &str, headers: &str| -> Result<String> {
        let mut connection = TcpStream::connect(own).await?;
        connection
            .write_all(format!("{request} HTTP/1.1\r\n{headers}\r\ncontent-length: 0\r\n\r\n").as_bytes())
            .await?;
        Ok(BufReader::new(connection).lines().next_line().await?.unwrap_or_default())
    };
    for request in ["GET /", "GET /metrics", "POST /tallygrid.v1.GridService/Commit"] {
        for headers in [format!("host: {own}\r\norigin: http://{own}"), "host: localhost:1".into()] {
            assert_eq!(answer(request, &headers).await?, "HTTP/1.1 200 OK", "{request} {headers}");
        }
        for headers in [
            "host: other.example\r\norigin: http://other.example".into(),
            format!("host: {own}\r\norigin: http://other.example"),
            format!("host: {own}\r\nsec-fetch-site: cross-site\r\nsec-fetch-dest: image"),
        ] {
            assert_eq!(answer(request, &headers).await?, "HTTP/1.1 403 Forbidden", "{request} {headers}");
        }
    }
    Ok(())
}
