//! Failures that mean the two ends do not trust each other, which trying again cannot mend.

use std::error::Error;
use std::{io, iter};

use tokio_rustls::rustls::{self, CertificateError};
use tonic::{Code, ConnectError, Status};

/// Whether a server turned the caller away. That attempt had no effect, though an earlier one may have had.
pub fn is_denial(status: &Status) -> bool {
    matches!(status.code(), Code::Unauthenticated | Code::PermissionDenied)
}

/// Whether a call failed before there was a connection to send it on.
pub fn was_never_sent(status: &Status) -> bool {
    causes(status).any(|cause| cause.is::<ConnectError>())
}

/// Says what is wrong, if a call failed in the TLS handshake.
pub fn tls_failure(status: &Status) -> Option<String> {
    let failure = causes(status).find_map(|cause| cause.downcast_ref::<io::Error>()?.get_ref()?.downcast_ref())?;
    Some(match failure {
        rustls::Error::InvalidMessage(_) => "it does not speak TLS".into(),
        rustls::Error::InvalidCertificate(CertificateError::UnknownIssuer | CertificateError::BadSignature) => {
            "its certificate is not from the authority (ca.pem) that this client was given".into()
        }
        other => other.to_string(),
    })
}

fn causes(status: &Status) -> impl Iterator<Item = &(dyn Error + 'static)> {
    iter::successors(status.source(), |cause| (*cause).source())
}
