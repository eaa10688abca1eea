//! The options that every database's URL takes: `password_file`, `sslmode` and `sslrootcert`.

use std::fs;

use anyhow::{Context, Result, bail, ensure};
use percent_encoding::percent_decode_str;
use tokio_rustls::rustls::pki_types::CertificateDer;
use tokio_rustls::rustls::pki_types::pem::PemObject;
use tokio_rustls::rustls::{ClientConfig, RootCertStore};

pub struct Login {
    /// The URL without these options.
    pub url: String,
    /// For a URL that has none in it.
    pub password: Option<String>,
    /// Always verifies the server's certificate and name.
    pub tls: Option<ClientConfig>,
}

impl Login {
    /// Without a `password_file`, the password is that in the environment's `password_variable`.
    pub fn parse(url: &str, password_variable: &str) -> Result<Self> {
        // Otherwise part of the password would be taken for the host, and so be shown.
        ensure!(
            !user_and_password(url).contains(['@', '/', '?', '#']),
            "in a store's user and password, write @ / ? # as %40 %2F %3F %23"
        );
        let (base, query) = url.split_once('?').unwrap_or((url, ""));
        let (mut password, mut mode, mut authorities) = (std::env::var(password_variable).ok(), None, None);
        let mut others = Vec::new();
        for option in query.split('&').filter(|option| !option.is_empty()) {
            let (name, value) = option.split_once('=').unwrap_or((option, ""));
            let value = percent_decode_str(value).decode_utf8_lossy();
            let read = || {
                let bytes = fs::read(&*value).with_context(|| format!("cannot read the {name} {value}"))?;
                anyhow::Ok(encoding_rs::UTF_8.decode(&bytes).0.into_owned())
            };
            match name {
                "password_file" => password = Some(read()?.trim_end_matches(['\r', '\n']).into()),
                "sslrootcert" => authorities = Some(read()?),
                "sslmode" => mode = Some(value),
                _ => others.push(option),
            }
        }
        let tls = match (mode.as_deref(), &authorities) {
            (None | Some("disable"), None) => None,
            (Some("require" | "verify-full"), _) | (None, Some(_)) => Some(tls(authorities.as_deref())?),
            _ => bail!("a store's sslmode is verify-full, require (the same), or disable without an sslrootcert"),
        };
        let url = if others.is_empty() { base.into() } else { format!("{base}?{}", others.join("&")) };
        Ok(Self { url, password, tls })
    }
}

/// Whether a store's URL has a password in it.
pub fn holds_password(url: &str) -> bool {
    let is_password = |option: &str| percent_decode_str(option).decode_utf8_lossy().starts_with("password=");
    !url.starts_with("rocksdb:") && (user_and_password(url).contains(':') || url.split(['?', '&']).any(is_password))
}

fn user_and_password(url: &str) -> &str {
    url.split_once("//").and_then(|(_, rest)| rest.rsplit_once('@')).map_or("", |(login, _)| login)
}

/// Trusts these authorities, or else the public ones.
pub fn tls(authorities_pem: Option<&str>) -> Result<ClientConfig> {
    let mut roots = RootCertStore::empty();
    match authorities_pem {
        Some(pem) => _ = roots.add_parsable_certificates(CertificateDer::pem_slice_iter(pem.as_bytes()).flatten()),
        None => roots.extend(webpki_roots::TLS_SERVER_ROOTS.iter().cloned()),
    }
    ensure!(!roots.is_empty(), "the sslrootcert holds no certificate in PEM form");
    let builder = ClientConfig::builder_with_provider(tallygrid_proto::transport::cryptography());
    Ok(builder.with_safe_default_protocol_versions()?.with_root_certificates(roots).with_no_client_auth())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn our_options_are_taken_and_the_others_left() {
        let file = tempfile::NamedTempFile::new().unwrap();
        fs::write(&file, Vec::from_iter("\u{feff}p@ss word\r\n".encode_utf16().flat_map(u16::to_le_bytes))).unwrap();
        let url = format!("postgres://a@db/m?password_file={}&options=x&sslmode=require", file.path().display());
        let login = Login::parse(&url, "UNSET").unwrap();
        assert_eq!((&*login.url, login.password.as_deref()), ("postgres://a@db/m?options=x", Some("p@ss word")));
        assert!(login.tls.is_some() && !holds_password(&url));
        assert!(holds_password("postgres://a:b@db") && holds_password("postgres://db/m?user=a&password=b"));
        for refused in ["sslmode=prefer", "password_file=", &format!("sslrootcert={}", file.path().display())] {
            assert!(Login::parse(&format!("postgres://db/m?{refused}"), "UNSET").is_err(), "{refused}");
        }
    }
}
