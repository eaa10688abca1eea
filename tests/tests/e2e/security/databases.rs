//! Passwords and TLS on the way to a store.

use tallygrid_cluster::databases::Database;
use tallygrid_pipeline::store::PostgresUrl;

use super::{Result, Site};
use crate::harness::eventually;

#[tokio::test]
async fn a_password_among_the_arguments_is_refused_without_being_repeated() -> Result<()> {
    let site = Site::new().await?;
    let at = site.address(2);
    for store in
        [format!("--store=clickhouse://a:secret@{at}"), format!("--tweet-store postgres://{at}/m?password=secret")]
    {
        let complaint = site.run(&format!("up --listen {} {store}", site.address(1))).await.unwrap_err().to_string();
        assert!(complaint.contains("password_file") && !complaint.contains("secret"), "{complaint}");
    }
    Ok(())
}

#[tokio::test]
async fn postgres_is_reached_over_tls_only_if_its_certificate_is_trusted() -> Result<()> {
    let (site, database) = tokio::try_join!(Site::new(), Database::postgres())?;
    site.run("security init a --dir other").await?;
    let connect = async |options: &str| format!("{}{options}", database.url()).parse::<PostgresUrl>()?.connect().await;
    let trusting = |folder: &str| format!("&sslrootcert={}", site.path(folder).join("ca.pem").display());
    let failure = async |options: &str| format!("{:#}", connect(options).await.expect_err(options));
    assert!(failure("&sslmode=require").await.contains("does not support TLS"));

    // The server writes its own files, so that they have the owner that it insists on.
    let sql = connect("").await?;
    for (from, to) in [("node.pem", "server.crt"), ("node.key", "server.key")] {
        let pem = String::from_utf8(site.read(&format!("nodes/a/{from}")))?;
        sql.batch_execute(&format!("COPY (SELECT unnest(string_to_array('{pem}', E'\\n'))) TO PROGRAM 'cat > {to}'"))
            .await?;
    }
    sql.batch_execute("ALTER SYSTEM SET ssl = on").await?;
    sql.batch_execute("SELECT pg_reload_conf()").await?;
    let trusted = trusting("tallygrid-security");
    eventually("PostgreSQL offers TLS", async || connect(&trusted).await.is_ok()).await;
    let is_encrypted = "SELECT ssl FROM pg_stat_ssl WHERE pid = pg_backend_pid()";
    assert!(connect(&trusted).await?.query_one(is_encrypted, &[]).await?.get::<_, bool>(0));
    for options in [trusting("other"), "&sslmode=require".into()] {
        assert!(failure(&options).await.contains("UnknownIssuer"));
    }
    Ok(())
}
