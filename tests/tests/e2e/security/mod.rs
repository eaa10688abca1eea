//! TLS, tokens and the guards of a server that has neither.

mod databases;
mod unprotected;
mod walk;

use std::fs::{self, File};
use std::os::unix::fs::PermissionsExt;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::time::Duration;

use anyhow::ensure;
use tallygrid_client::{Batch, Client, Connector, Error, KeyRange};
use tokio::io::AsyncWriteExt;
use tokio::net::TcpStream;
use tokio::process::{Child, Command};
use tonic::Code;

use crate::harness::*;

const AS_NODE: &str = "--security tallygrid-security/nodes/a";
const CA: &str = "--ca tallygrid-security/ca.pem";
/// A client that used any of this would outlast the test.
const ENDLESS: Duration = Duration::from_secs(3600);

/// A folder in which `tallygrid security init a` has run, and the servers that were started there.
struct Site {
    servers: Vec<Child>,
    /// Stopped. It lends its folder and its ports.
    lender: Cluster,
}

impl Site {
    async fn new() -> Result<Self> {
        let lender = cluster(1).grid_only().start().await?;
        lender.down().await?;
        let site = Self { servers: Vec::new(), lender };
        site.run("security init a").await?;
        Ok(site)
    }

    /// A site with one ready `tallygrid up`.
    async fn with_server() -> Result<Self> {
        let mut site = Self::new().await?;
        site.start(1, &format!("up {AS_NODE}"))?;
        site.ready(1, AS_NODE).await;
        Ok(site)
    }

    fn path(&self, name: &str) -> PathBuf {
        self.lender.folder().join(name)
    }

    fn address(&self, server: u16) -> String {
        let first: std::net::SocketAddr = self.lender.address(1).parse().unwrap();
        format!("{}:{}", first.ip(), first.port() + server - 1)
    }

    fn command(&self, line: &str) -> Command {
        let mut command = Command::new(binary());
        command.args(line.split_whitespace()).current_dir(self.path("")).env("TALLYGRID_ADDR", self.address(1));
        command.kill_on_drop(true);
        command
    }

    fn start(&mut self, server: u16, line: &str) -> Result<()> {
        let line = format!("{line} --listen {} --data data-{server} --stop-with-stdin", self.address(server));
        let log = File::create(self.path(&format!("log-{server}")))?;
        self.servers.push(self.command(&line).stdin(Stdio::piped()).stderr(log).spawn()?);
        Ok(())
    }

    fn log(&self, server: u16) -> String {
        fs::read_to_string(self.path(&format!("log-{server}"))).unwrap()
    }

    async fn ready(&self, server: u16, options: &str) {
        let status = format!("status --addr {} {options}", self.address(server));
        eventually("the server is ready", async || {
            assert!(!self.log(server).contains("\nerror: "), "{}", self.log(server));
            self.run(&status).await.is_ok()
        })
        .await;
    }

    async fn run(&self, line: &str) -> Result<String> {
        let output = self.command(line).output().await?;
        ensure!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
        Ok(String::from_utf8(output.stdout)?)
    }

    async fn refuses(&self, line: &str, cause: &str) {
        let complaint = self.run(line).await.expect_err(line).to_string();
        assert!(complaint.contains(cause), "{line}: {complaint}");
    }

    fn read(&self, name: &str) -> Vec<u8> {
        fs::read(self.path("tallygrid-security").join(name)).unwrap()
    }

    fn token(&self, name: &str) -> String {
        String::from_utf8(self.read(&format!("clients/{name}.token"))).unwrap().trim().into()
    }

    fn tls(&self) -> Connector {
        Connector::default().with_tls(&self.read("ca.pem")).unwrap()
    }

    /// Trusts this site, and shows the certificate in a node's folder.
    fn as_node(&self, folder: &str) -> Connector {
        let [certificate, key] = ["node.pem", "node.key"].map(|name| self.read(&format!("{folder}/{name}")));
        Connector::default().with_mutual_tls(&self.read("ca.pem"), &certificate, &key).unwrap()
    }

    fn client(&self, token: &str) -> Result<Client> {
        Ok(Client::with_connector([self.address(1)], self.tls().with_token(&self.token(token))?, ENDLESS)?)
    }
}

fn with_token(name: &str) -> String {
    format!("{CA} --token-file tallygrid-security/clients/{name}.token")
}

async fn add_one(client: &Client) -> Result<(), Error> {
    let mut batch = Batch::new();
    batch.add("n", 1);
    client.commit(batch).await.map(drop)
}

fn assert_private(path: &Path) {
    assert_eq!(fs::metadata(path).unwrap().permissions().mode() & 0o077, 0, "{}", path.display());
    fs::read_dir(path).into_iter().flatten().for_each(|entry| assert_private(&entry.unwrap().path()));
}

#[tokio::test]
async fn nodes_and_services_work_together_over_mutual_tls_in_a_keyspace() -> Result<()> {
    let mut site = Site::new().await?;
    site.run("security add-node b").await?;
    let members = [1, 2].map(|node| site.address(node)).join(",");
    for node in 1..=2 {
        site.start(node, &format!("node --members {members} --number {node} {AS_NODE}"))?;
    }
    site.start(3, &format!("node --join {members} {AS_NODE}"))?;
    site.ready(3, AS_NODE).await;
    site.ready(1, AS_NODE).await;
    site.refuses(&format!("keyspaces create water {}", with_token("write")), "level admin").await;
    site.run(&format!("keyspaces create water {}", with_token("admin"))).await?;
    let service = "service --security tallygrid-security/nodes/b --keyspace water";
    site.start(4, &format!("{service} ingest analysis router writer"))?;
    site.start(5, &format!("{service} enrichment writer"))?;
    for service in [4, 5] {
        site.ready(service, &with_token("read")).await;
    }

    fs::write(site.path("meters.csv"), "meter,district\nm,north\n")?;
    fs::write(site.path("in.csv"), "meter,time,value\nm,2024-03-05T00:00:00Z,1\nm,2024-03-06T00:00:00Z,13.5\n")?;
    let at = |token| format!("--addr {} {}", site.address(4), with_token(token));
    site.run(&format!("meters import meters.csv --keyspace water {}", at("write"))).await?;
    site.run(&format!("ingest in.csv --wait --keyspace water {}", at("write"))).await?;
    let totals = site.run(&format!("rollup district month --format csv --keyspace water {}", at("read"))).await?;
    assert!(totals.contains("north,2024-03,12.5"), "{totals}");
    site.run(&format!("verify --keyspace water {}", at("write"))).await?;
    let stats = site.run(&format!("stats --keyspace water {}", at("read"))).await?;
    assert!(stats.contains("enrichment"), "{stats}");
    site.refuses(&format!("rollup district month {}", at("read")), "runs in keyspace `water`").await;
    site.run(&format!("backup saved {}", with_token("admin"))).await?;

    let grid = site.client("read")?;
    let everything = KeyRange::default();
    assert!(!grid.in_keyspace("water").list_values(&everything).await?.1.is_empty());
    assert!(grid.list_values(&everything).await?.1.is_empty());
    assert!(grid.in_keyspace("no\nsuch").read(&[], &["n"]).await.unwrap_err().to_string().contains("keyspace"));
    Ok(())
}

#[tokio::test]
async fn each_mistake_in_connecting_is_named() -> Result<()> {
    let mut site = Site::with_server().await?;
    site.run("security init a --dir other").await?;
    site.start(2, "node")?;
    site.ready(2, "").await;
    for (options, cause) in [
        (String::new(), "speaks only TLS"),
        (CA.into(), "needs a token"),
        ("--ca other/ca.pem".into(), "not from the authority"),
        ("--security other/nodes/a".into(), "not from the authority"),
        ("--ca other/ca.key".into(), "no certificate"),
        (format!("{CA} --token-file other/clients/admin.token"), "unknown here"),
        (format!("{CA} --token-file other/tokens"), "one word"),
        ("--token-file other/clients/admin.token".into(), "never sent without TLS"),
        (format!("{AS_NODE} --token-file tallygrid-security/clients/read.token"), "level write"),
        (format!("{CA} --addr {}", site.address(2)), "does not speak TLS"),
    ] {
        site.refuses(&format!("kv put k v {options}"), cause).await;
    }
    let mut from_environment = site.command("kv put k v");
    from_environment.env("TALLYGRID_CA", "tallygrid-security/ca.pem").env("TALLYGRID_TOKEN", site.token("write"));
    assert!(from_environment.output().await?.status.success());

    // A node of another cluster, even one that trusts this one.
    let stranger = Client::with_connector([site.address(1)], site.as_node("../other/nodes/a"), Duration::ZERO)?;
    assert!(stranger.status().await.is_err());

    let node = format!("node --data spare --listen {}", site.address(3));
    site.refuses(&format!("{node} {AS_NODE} --members elsewhere:1 --number 1"), "not valid for name").await;
    site.refuses(&format!("{node} {AS_NODE} --allow-faults"), "only on a local test cluster").await;
    site.refuses(&format!("{node} --security tallygrid-security"), "one node's folder").await;
    fs::copy(site.path("tallygrid-security/ca.pem"), site.path("other/nodes/a/ca.pem"))?;
    site.refuses(&format!("{node} --security other/nodes/a"), "UnknownIssuer").await;
    Ok(())
}

#[tokio::test]
async fn files_that_windows_has_saved_work_as_before() -> Result<()> {
    let mut site = Site::new().await?;
    let save = |name: &str, encode: fn(String) -> Vec<u8>| {
        let text = format!("\u{feff}{}", String::from_utf8_lossy(&site.read(name)).replace('\n', "\r\n"));
        fs::write(site.path("tallygrid-security").join(name), encode(text))
    };
    for name in ["clients/read.token", "nodes/a/ca.pem", "nodes/a/node.key"] {
        save(name, String::into_bytes)?;
    }
    for name in ["clients/write.token", "ca.pem", "nodes/a/node.pem", "nodes/a/tokens"] {
        save(name, |text| text.encode_utf16().flat_map(u16::to_le_bytes).collect())?;
    }
    site.start(1, &format!("node {AS_NODE}"))?;
    site.ready(1, &with_token("read")).await;
    site.run(&format!("kv put k v {}", with_token("write"))).await.map(drop)
}

#[tokio::test]
async fn the_files_are_private_and_nothing_replaces_them_unasked() -> Result<()> {
    let site = Site::new().await?;
    let keys = || [site.read("ca.key"), site.read("nodes/a/node.key"), site.read("clients/read.token")];
    let before = keys();
    site.refuses("security init b", "exists").await;
    site.refuses("security add-node a", "--renew").await;
    site.refuses("security add-node b:7400", "no port").await;
    site.refuses("security token add read --level admin", "already named").await;
    site.refuses("security token revoke nobody", "no token is named").await;
    assert_eq!(keys(), before);
    site.run("security add-node a --renew").await?;
    assert_ne!(keys()[1], before[1]);
    assert_private(&site.path("tallygrid-security"));
    assert!(!String::from_utf8(site.read("nodes/a/tokens"))?.contains(&site.token("read")));
    Ok(())
}

#[tokio::test]
async fn a_revoked_token_ends_its_open_streams_and_never_reaches_the_log() -> Result<()> {
    let mut site = Site::new().await?;
    site.start(1, &format!("node {AS_NODE} --log trace,openraft=off"))?;
    site.ready(1, AS_NODE).await;
    let refusal = add_one(&site.client("read")?).await.unwrap_err();
    std::assert_matches!(&refusal, Error::Refused(status) if status.code() == Code::PermissionDenied);

    site.run("security token add new --level write").await?;
    let (token, new, old) = (site.token("new"), site.client("new")?, site.client("write")?);
    eventually("the new token counts", async || new.status().await.is_ok()).await;
    add_one(&new).await?;
    let mut watch = new.watch("n", None).await?;
    add_one(&old).await?;
    watch.next().await?;

    site.run("security token revoke new").await?;
    eventually("the token no longer counts", async || new.status().await.is_err()).await;
    assert!(add_one(&new).await.unwrap_err().to_string().contains("revoked"));
    add_one(&old).await?;
    assert!(watch.next().await.unwrap_err().to_string().contains("revoked"));
    assert_eq!(old.read(&[], &["n"]).await?.counters, [Some(3)]);

    fs::write(site.path("tallygrid-security/nodes/a/tokens"), &token)?;
    eventually("the bad file is noticed", async || site.log(1).contains("the tokens stay as they were")).await;
    add_one(&old).await?;
    let shown = site.log(1) + &format!("{:?}", old.connector());
    assert!(!shown.contains(&token) && !shown.contains(&site.token("write")));
    Ok(())
}

#[tokio::test]
async fn unfinished_handshakes_keep_no_caller_waiting() -> Result<()> {
    let site = Site::with_server().await?;
    let mut stalled = Vec::new();
    // More than a server keeps.
    for _ in 0..300 {
        let mut connection = TcpStream::connect(site.address(1)).await?;
        connection.write_all(&[22, 3, 1]).await?;
        stalled.push(connection);
    }
    // To wait out each in turn would take the server most of an hour.
    site.ready(1, &with_token("read")).await;
    Ok(())
}
