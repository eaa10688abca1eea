//! Keeps other web sites from using a visitor's browser, and its place or its login, to reach this server.

use std::net::IpAddr;

use http::header::{HOST, ORIGIN};
use http::uri::Authority;
use http::{Method, Request};

/// Refuses a request that a page of another site made. A link from there may still be followed.
pub fn check_origin<B>(request: &Request<B>) -> Result<(), &'static str> {
    let header = |name: &str| request.headers().get(name).map(|value| value.to_str().unwrap_or_default());
    let is_own = |origin: &str| {
        origin.split_once("://").zip(authority(request)).is_some_and(|((_, from), to)| from.eq_ignore_ascii_case(to))
    };
    let is_link = request.method() == Method::GET && header("sec-fetch-dest") == Some("document");
    let is_foreign = header(ORIGIN.as_str()).is_some_and(|origin| !is_own(origin))
        || header("sec-fetch-site").is_some_and(|site| !matches!(site, "same-origin" | "none") && !is_link);
    if is_foreign { Err("pages of other sites may not call this server") } else { Ok(()) }
}

/// Refuses a host name that another site could have pointed at this machine, to pass for this server's own origin.
pub fn check_host<B>(request: &Request<B>, own_host: &str) -> Result<(), &'static str> {
    // Browsers always name one.
    let Some(authority) = authority(request) else { return Ok(()) };
    let is_safe = authority.parse::<Authority>().is_ok_and(|authority| {
        let host = authority.host().trim_matches(['[', ']']);
        host.parse::<IpAddr>().is_ok() || ["localhost", own_host].iter().any(|name| host.eq_ignore_ascii_case(name))
    });
    if is_safe {
        Ok(())
    } else {
        Err("a server without tokens answers only to localhost or an IP address, unless it is --insecure")
    }
}

fn authority<B>(request: &Request<B>) -> Option<&str> {
    let header = || request.headers().get(HOST).map(|host| host.to_str().unwrap_or_default());
    request.uri().authority().map(Authority::as_str).or_else(header)
}

#[cfg(test)]
mod tests {
    use super::*;

    fn passes(method: &str, host: &str, headers: &[(&str, &str)]) -> bool {
        let request = Request::builder().method(method).uri("/").header(HOST, host);
        let request = headers.iter().fold(request, |request, (name, value)| request.header(*name, *value));
        let request = request.body(()).unwrap();
        check_origin(&request).and(check_host(&request, "grid")).is_ok()
    }

    #[test]
    fn only_names_that_no_other_site_can_own_are_answered() {
        for host in ["localhost:7400", "LOCALHOST", "127.0.0.1:7400", "[::1]:7400", "grid:7400"] {
            assert!(passes("GET", host, &[]), "{host}");
        }
        for host in ["other.example:7400", "localhost.other.example", "127.0.0.1.other.example", "", "a b"] {
            assert!(!passes("GET", host, &[]), "{host}");
        }
    }

    #[test]
    fn another_site_may_link_here_and_nothing_more() {
        let passes = |method, headers: &[_]| passes(method, "localhost:7400", headers);
        let from = |site, destination| [("sec-fetch-site", site), ("sec-fetch-dest", destination)];
        assert!(passes("POST", &[("origin", "http://localhost:7400")]));
        assert!(passes("GET", &from("same-origin", "empty")) && passes("GET", &from("cross-site", "document")));
        for origin in ["http://other.example", "http://localhost:3000", "null"] {
            assert!(!passes("POST", &[("origin", origin)]), "{origin}");
        }
        assert!(!passes("GET", &from("cross-site", "iframe")) && !passes("GET", &from("same-site", "script")));
        assert!(!passes("POST", &from("cross-site", "document")));
    }
}
