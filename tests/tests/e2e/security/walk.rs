//! Every method and page, with every kind of credential, against the table in docs/security.md.

use std::collections::BTreeMap;
use std::future::poll_fn;

use base64::prelude::{BASE64_STANDARD, Engine};
use http::{Request, Response, StatusCode};
use prost::Message;
use prost_types::FileDescriptorSet;
use tallygrid_client::Channel;
use tonic::body::Body;
use tonic::codegen::Service;
use tonic::{Code, Status};

use super::{Result, Site};

const MANUAL: &str = include_str!("../../../../docs/security.md");
const DESCRIPTORS: [&[u8]; 4] = [
    tallygrid_proto::DESCRIPTORS,
    include_bytes!(concat!(env!("OUT_DIR"), "/node.bin")),
    tonic_reflection::pb::v1::FILE_DESCRIPTOR_SET,
    tonic_reflection::pb::v1alpha::FILE_DESCRIPTOR_SET,
];
/// The sources that name pages, each as a string that starts with a slash.
const PAGE_SOURCES: [&str; 2] =
    [include_str!("../../../../cli/src/console/mod.rs"), include_str!("../../../../pipeline/src/runtime/export.rs")];
/// From the weakest.
const LEVELS: [&str; 4] = ["read", "write", "admin", "node"];

/// The path of each method, and the place in `LEVELS` that the manual gives it.
fn methods() -> Result<BTreeMap<String, usize>> {
    let mut manual = BTreeMap::new();
    for row in MANUAL.lines().filter(|line| line.starts_with("| `")) {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        if let ["", service, levels @ .., ""] = &cells[..]
            && levels.len() == LEVELS.len()
        {
            for (level, names) in levels.iter().enumerate() {
                let names = names.split(", ").filter(|name| !name.is_empty());
                manual.extend(names.map(|name| (format!("{}/{name}", service.trim_matches('`')), level)));
            }
        }
    }
    let (mut methods, mut unused, mut unlisted) = (BTreeMap::new(), manual.clone(), Vec::new());
    for set in DESCRIPTORS {
        for file in FileDescriptorSet::decode(set)?.file {
            for (service, method) in file.service.iter().flat_map(|one| one.method.iter().map(move |m| (one, m))) {
                let name = format!("{}/{}", service.name(), method.name());
                unused.remove(&name);
                match manual.get(&name) {
                    Some(level) => _ = methods.insert(format!("/{}.{name}", file.package()), *level),
                    None => unlisted.push(name),
                }
            }
        }
    }
    assert!(unlisted.is_empty(), "docs/security.md gives these no level: {unlisted:?}");
    assert!(unused.is_empty(), "docs/security.md names methods that do not exist: {unused:?}");
    Ok(methods)
}

async fn send(channel: &Channel, request: http::request::Builder, authorization: &str) -> Result<Response<Body>> {
    let request = if authorization.is_empty() { request } else { request.header("authorization", authorization) };
    let mut channel = channel.clone();
    poll_fn(|context| channel.poll_ready(context)).await?;
    Ok(channel.call(request.body(Body::empty())?).await?)
}

/// The call has no message, so a method that is reached does nothing.
async fn call(channel: &Channel, path: &str, authorization: &str) -> Result<Status> {
    let request = Request::post(path).header("content-type", "application/grpc");
    let response = send(channel, request, authorization).await?;
    assert_eq!(response.status(), StatusCode::OK, "{path}");
    Ok(Status::from_header_map(response.headers()).unwrap_or(Status::ok("")))
}

fn basic(token: &str) -> String {
    format!("Basic {}", BASE64_STANDARD.encode(format!("anyone:{token}")))
}

/// None, and tokens that are nearly right.
fn bad_credentials(site: &Site) -> Result<Vec<String>> {
    let admin = site.token("admin");
    let hash = String::from_utf8(site.read("tokens"))?.split_whitespace().last().unwrap().to_owned();
    let wrong = [format!("{admin}0"), admin[..admin.len() - 1].into(), hash, String::new()];
    let wrong = wrong.iter().flat_map(|token| [format!("Bearer {token}").trim().into(), basic(token)]);
    Ok(wrong.chain([String::new(), admin.clone()]).collect())
}

#[tokio::test]
async fn every_method_refuses_no_token_a_wrong_one_and_too_weak_a_one() -> Result<()> {
    let site = Site::with_server().await?;
    let address = site.address(1);
    let (client, node) = (site.tls().channel(&address)?, site.as_node("nodes/a").channel(&address)?);
    let plaintext = tallygrid_proto::transport::channel(&address)?;
    let bearer = |level: &str| format!("Bearer {}", site.token(level));
    let mut methods = methods()?;
    assert!(methods.len() > 50 && methods.contains_key("/tallygrid.node.PeerService/Link"));
    methods.insert("/tallygrid.v1.GridService/Absent".into(), 2);

    for (path, needed) in &methods {
        for credentials in bad_credentials(&site)?.into_iter().chain([basic(&site.token("admin"))]) {
            assert_eq!(call(&client, path, &credentials).await?.code(), Code::Unauthenticated, "{path}");
        }
        assert_eq!(call(&plaintext, path, &bearer("admin")).await?.code(), Code::Unauthenticated, "{path}");
        for (held, level) in LEVELS.into_iter().enumerate() {
            let answer = match level {
                "node" => call(&node, path, "").await?,
                _ => call(&client, path, &bearer(level)).await?,
            };
            let is_absent = path.ends_with("/Absent") || path.contains("FaultService");
            let code = answer.code();
            let is_as_expected = match held >= *needed {
                false => code == Code::PermissionDenied,
                true if is_absent => code == Code::Unimplemented,
                // The method itself says so, since the call names no cluster.
                true if answer.message().contains("another cluster") => true,
                true => ![Code::Unauthenticated, Code::PermissionDenied, Code::Unimplemented].contains(&code),
            };
            assert!(is_as_expected, "{path} needs {}, and with {level} answers {answer}", LEVELS[*needed]);
        }
    }
    Ok(())
}

#[tokio::test]
async fn every_page_refuses_no_token_a_wrong_one_and_too_weak_a_one() -> Result<()> {
    let site = Site::with_server().await?;
    let channel = site.tls().channel(&site.address(1))?;
    let strings = PAGE_SOURCES.iter().flat_map(|source| source.split("(\"/").skip(1));
    let pages: Vec<String> = strings.map(|rest| format!("/{}", rest.split('"').next().unwrap())).collect();
    assert!(["/", "/metrics", "/console/nodes.json"].iter().all(|page| pages.iter().any(|found| found == page)));

    let (read, write) = (site.token("read"), format!("Bearer {}", site.token("write")));
    for page in &pages {
        for credentials in bad_credentials(&site)? {
            let response = send(&channel, Request::get(page), &credentials).await?;
            assert_eq!(response.status(), StatusCode::UNAUTHORIZED, "{page}");
            assert!(response.headers()["www-authenticate"].to_str()?.starts_with("Basic"));
        }
        for credentials in [format!("Bearer {read}"), basic(&read)] {
            let response = send(&channel, Request::get(page), &credentials).await?;
            assert!(response.status().is_success() && !response.headers().contains_key("grpc-status"), "{page}");
        }
        assert_eq!(send(&channel, Request::post(page), &write).await?.status(), StatusCode::FORBIDDEN, "{page}");
        let from_elsewhere = Request::get(page).header("origin", "https://other.example");
        assert_eq!(send(&channel, from_elsewhere, &basic(&read)).await?.status(), StatusCode::FORBIDDEN, "{page}");
    }
    assert_eq!(send(&channel, Request::get("/absent"), &write).await?.status(), StatusCode::FORBIDDEN);
    Ok(())
}
