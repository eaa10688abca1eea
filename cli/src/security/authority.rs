//! A cluster's own certificate authority.

use std::net::IpAddr;
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use rcgen::{
    BasicConstraints, CertificateParams, DistinguishedName, DnType, ExtendedKeyUsagePurpose, IsCa, Issuer, KeyPair,
    KeyUsagePurpose,
};
use ring::digest::{SHA256, digest};
use tokio_rustls::rustls::pki_types::DnsName;

pub const AUTHORITY_DAYS: u32 = 20 * 365;
/// A certificate counts from this long ago, for machines whose clocks are behind.
const CLOCK_SKEW: Duration = Duration::from_hours(24);
/// Every certificate has these, for probes and tunnels.
const LOOPBACK: [&str; 3] = ["localhost", "127.0.0.1", "::1"];

pub struct Authority {
    key: KeyPair,
}

/// A certificate and its key, as PEM.
pub struct Issued {
    pub certificate: String,
    pub key: String,
}

/// The names and IP addresses at which one server is reached.
#[derive(Clone)]
pub struct Hosts(Vec<String>);

impl Authority {
    pub fn generate() -> Result<Self> {
        Ok(Self { key: KeyPair::generate()? })
    }

    pub fn from_key(pem: &str) -> Result<Self> {
        Ok(Self { key: KeyPair::from_pem(pem).ok().context("it is not a key in PEM form")? })
    }

    pub fn own_certificate(&self) -> Result<Issued> {
        Ok(Issued { certificate: self.params().self_signed(&self.key)?.pem(), key: self.key.serialize_pem() })
    }

    /// A certificate with which a node both serves and calls other nodes.
    pub fn issue(&self, hosts: &Hosts, days: u32) -> Result<Issued> {
        let loopback = LOOPBACK.map(String::from).into_iter().filter(|host| !hosts.0.contains(host));
        let mut params = params(&format!("tallygrid node {:.48}", hosts.first()), days);
        params.subject_alt_names =
            CertificateParams::new(hosts.0.iter().cloned().chain(loopback).collect::<Vec<_>>())?.subject_alt_names;
        params.is_ca = IsCa::ExplicitNoCa;
        params.key_usages = vec![KeyUsagePurpose::DigitalSignature];
        params.extended_key_usages = vec![ExtendedKeyUsagePurpose::ServerAuth, ExtendedKeyUsagePurpose::ClientAuth];
        params.use_authority_key_identifier_extension = true;
        let key = KeyPair::generate()?;
        let certificate = params.signed_by(&key, &Issuer::new(self.params(), &self.key))?.pem();
        Ok(Issued { certificate, key: key.serialize_pem() })
    }

    /// The name comes from the key, so the key alone is enough to issue with, and two authorities never share a name.
    fn params(&self) -> CertificateParams {
        let fingerprint = hex::encode(&digest(&SHA256, self.key.public_key_raw()).as_ref()[..8]);
        let mut params = params(&format!("tallygrid authority {fingerprint}"), AUTHORITY_DAYS);
        params.is_ca = IsCa::Ca(BasicConstraints::Constrained(0));
        params.key_usages = vec![KeyUsagePurpose::KeyCertSign, KeyUsagePurpose::CrlSign];
        params
    }
}

fn params(name: &str, days: u32) -> CertificateParams {
    let mut params = CertificateParams::default();
    params.distinguished_name = DistinguishedName::new();
    params.distinguished_name.push(DnType::CommonName, name);
    params.not_before = (SystemTime::now() - CLOCK_SKEW).into();
    params.not_after = (SystemTime::now() + Duration::from_hours(24) * days).into();
    params
}

impl Hosts {
    /// Names the server's folder.
    pub fn first(&self) -> &str {
        &self.0[0]
    }
}

impl std::str::FromStr for Hosts {
    type Err = anyhow::Error;

    fn from_str(list: &str) -> Result<Self> {
        let hosts: Vec<String> = list.split(',').map(|host| host.trim().to_ascii_lowercase()).collect();
        for host in &hosts {
            let is_name = DnsName::try_from(host.strip_prefix("*.").unwrap_or(host)).is_ok();
            ensure!(
                is_name || host.parse::<IpAddr>().is_ok(),
                "`{host}` is not a host name or IP address; give no port"
            );
        }
        ensure!(!hosts[0].starts_with('*'), "the first name is also a folder's: put a plain one before `{}`", hosts[0]);
        Ok(Self(hosts))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_host_is_a_name_or_an_address_and_never_a_path() {
        for good in ["Node-1.example.org", "10.0.0.1,fd00::1", "grid, *.grid.svc"] {
            assert!(good.parse::<Hosts>().is_ok(), "{good}");
        }
        for bad in ["", "a,", "a:7400", "..", "../a", "a/b", "*.grid", "a b", "é"] {
            assert!(bad.parse::<Hosts>().is_err(), "{bad}");
        }
    }
}
