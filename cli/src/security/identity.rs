//! A node's folder, read: whom it trusts, and what it shows.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use anyhow::{Context, Result, ensure};
use jiff::Timestamp;
use tallygrid_proto::transport::{Connector, cryptography};
use tokio_rustls::rustls::client::WebPkiServerVerifier;
use tokio_rustls::rustls::client::danger::ServerCertVerifier;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::pki_types::{CertificateDer, PrivateKeyDer, ServerName, UnixTime};
use tokio_rustls::rustls::server::{ClientCertVerifierBuilder, WebPkiClientVerifier};
use tokio_rustls::rustls::{RootCertStore, ServerConfig};
use x509_cert::der::Decode;

use super::{AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE, TOKENS_FILE, read};

pub struct Identity {
    folder: PathBuf,
    authorities: Arc<RootCertStore>,
    /// This node's certificate first.
    chain: Vec<CertificateDer<'static>>,
    key: PrivateKeyDer<'static>,
    pub connector: Connector,
}

impl Identity {
    pub fn load(folder: &Path) -> Result<Self> {
        ensure!(
            !folder.join("nodes").is_dir() || folder.join(CERTIFICATE_FILE).exists(),
            "--security takes one node's folder: one of those in {}",
            folder.join("nodes").display()
        );
        let paths = [AUTHORITY_FILE, CERTIFICATE_FILE, KEY_FILE].map(|name| folder.join(name));
        let [authorities_pem, chain_pem, key_pem] =
            [read(&paths[0])?, read(&paths[1])?, read(&paths[2])?].map(String::into_bytes);
        let lacks = |at: usize, what| format!("{} holds no {what} in PEM form", paths[at].display());
        let mut authorities = RootCertStore::empty();
        authorities.add_parsable_certificates(CertificateDer::pem_slice_iter(&authorities_pem).flatten());
        ensure!(!authorities.is_empty(), lacks(0, "certificate"));
        let chain: Vec<_> = CertificateDer::pem_slice_iter(&chain_pem).flatten().collect();
        ensure!(!chain.is_empty(), lacks(1, "certificate"));
        let key = PrivateKeyDer::from_pem_slice(&key_pem).ok().with_context(|| lacks(2, "unencrypted key"))?;
        let connector = Connector::default().with_mutual_tls(&authorities_pem, &chain_pem, &key_pem);
        let connector = connector.with_context(|| format!("in {}", folder.display()))?;
        Ok(Self { folder: folder.into(), authorities: authorities.into(), chain, key, connector })
    }

    pub fn tokens_file(&self) -> PathBuf {
        self.folder.join(TOKENS_FILE)
    }

    /// Asks for a certificate without insisting, since clients have tokens instead. A bad one ends the handshake.
    pub fn server_config(&self) -> Result<ServerConfig> {
        let callers = self.caller_verifier().allow_unauthenticated().build()?;
        let mut config = ServerConfig::builder_with_provider(cryptography())
            .with_safe_default_protocol_versions()?
            .with_client_cert_verifier(callers)
            .with_single_cert(self.chain.clone(), self.key.clone_key())?;
        config.alpn_protocols = vec![b"h2".into(), b"http/1.1".into()];
        Ok(config)
    }

    /// Fails unless other nodes would take this certificate, both from a server at `host` and from a caller.
    pub fn check_for(&self, host: &str) -> Result<()> {
        let (own, rest, now) = (&self.chain[0], &self.chain[1..], UnixTime::now());
        let check = || {
            let servers =
                WebPkiServerVerifier::builder_with_provider(self.authorities.clone(), cryptography()).build()?;
            servers.verify_server_cert(own, rest, &ServerName::try_from(host)?, &[], now)?;
            self.caller_verifier().build()?.verify_client_cert(own, rest, now)?;
            anyhow::Ok(())
        };
        let file = self.folder.join(CERTIFICATE_FILE);
        check().with_context(|| format!("others, who reach this server at {host}, would refuse {}", file.display()))
    }

    fn caller_verifier(&self) -> ClientCertVerifierBuilder {
        WebPkiClientVerifier::builder_with_provider(self.authorities.clone(), cryptography())
    }

    pub fn expiry(&self) -> Result<Timestamp> {
        let certificate = x509_cert::Certificate::from_der(&self.chain[0]).context("the certificate is unreadable")?;
        Ok(certificate.tbs_certificate().validity().not_after.to_system_time().try_into()?)
    }
}
