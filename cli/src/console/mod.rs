//! The console: a read-only page at `/`, with its assets and its data under `/console/`.
//!
//! The page polls one address for each panel. The server gathers the answers over gRPC, like any client, so every
//! process shows the whole system. All viewers share the answers in a [`Cache`], which also limits what they can cost.
//! Those calls have the server's own rights, so nothing here may write.

mod baskets;
mod cache;
mod exceptions;
mod nodes;
mod reach;
mod stages;
mod totals;

use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use axum::Router;
use axum::middleware::map_response;
use axum::response::{IntoResponse, Response};
use axum::routing::{MethodRouter, get};
use http::header::CONTENT_TYPE;
use http::{HeaderValue, StatusCode, Uri};
use serde::Deserialize;
use serde_json::Value;
use tallygrid_client::Client;
use tallygrid_proto::keyspace;

use cache::{Cache, Pace};
use reach::Reach;

const SCRIPT: &str = "text/javascript; charset=utf-8";
const ASSETS: [(&str, &str, &str); 11] = [
    ("/", "text/html; charset=utf-8", include_str!("assets/index.html")),
    ("/console/console.css", "text/css; charset=utf-8", include_str!("assets/console.css")),
    ("/console/icon.svg", "image/svg+xml", include_str!("assets/icon.svg")),
    ("/console/main.js", SCRIPT, include_str!("assets/main.js")),
    ("/console/page.js", SCRIPT, include_str!("assets/page.js")),
    ("/console/charts.js", SCRIPT, include_str!("assets/charts.js")),
    ("/console/nodes.js", SCRIPT, include_str!("assets/nodes.js")),
    ("/console/stages.js", SCRIPT, include_str!("assets/stages.js")),
    ("/console/baskets.js", SCRIPT, include_str!("assets/baskets.js")),
    ("/console/totals.js", SCRIPT, include_str!("assets/totals.js")),
    ("/console/exceptions.js", SCRIPT, include_str!("assets/exceptions.js")),
];

const HEADERS: [(&str, &str); 6] = [
    // With trusted types and no policy, the browser refuses to parse any string as markup.
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; base-uri 'none'; \
         form-action 'none'; frame-ancestors 'none'; require-trusted-types-for 'script'; trusted-types 'none'",
    ),
    ("x-content-type-options", "nosniff"),
    ("x-frame-options", "DENY"),
    ("cross-origin-resource-policy", "same-origin"),
    ("referrer-policy", "no-referrer"),
    ("cache-control", "no-store"),
];

/// Room for the longest names, with every byte escaped.
const QUERY_BYTES: usize = 4096;

/// For figures that servers have in memory. The time that these take is spent waiting for a silent server.
const LIVE: Pace = Pace { least_rest: Duration::from_millis(500), rest_factor: 0, assumed_cost: Duration::ZERO };
const TOTALS: Pace = Pace { least_rest: Duration::from_secs(1), rest_factor: 20, assumed_cost: Duration::ZERO };
/// Finding exceptions reads whole histories.
const EXCEPTIONS: Pace = Pace { least_rest: Duration::from_secs(10), rest_factor: 100, assumed_cost: Duration::MAX };

/// What a panel is asked to show. An empty field has its default.
#[derive(Clone, Default, PartialEq, Eq, PartialOrd, Ord, Deserialize)]
#[serde(default, deny_unknown_fields)]
struct View {
    keyspace: String,
    level: String,
    member: String,
    window: String,
    quantity: String,
    /// How many chartfuls of periods to go back from the newest.
    back: u16,
}

impl View {
    fn parse(query: &str, own_keyspace: &str) -> Result<Self> {
        let mut view: Self = serde_urlencoded::from_str(query)?;
        if view.keyspace.is_empty() {
            view.keyspace = own_keyspace.into();
        }
        keyspace::check_name(&view.keyspace).map_err(anyhow::Error::msg)?;
        Ok(view)
    }
}

/// The routes of the process at `address`, which reaches its grid through `grid`.
pub fn routes(address: &str, grid: Client) -> Router {
    let reach = Arc::new(Reach::new(address, grid));
    let assets = ASSETS.into_iter().fold(Router::new(), |router, (path, kind, text)| {
        router.route(path, get(async move || ([(CONTENT_TYPE, kind)], text)))
    });
    assets
        .route("/console/nodes.json", panel(&reach, LIVE, nodes::survey))
        .route("/console/stages.json", panel(&reach, LIVE, stages::survey))
        .route("/console/baskets.json", panel(&reach, LIVE, baskets::survey))
        .route("/console/totals.json", panel(&reach, TOTALS, totals::survey))
        .route("/console/exceptions.json", panel(&reach, EXCEPTIONS, exceptions::survey))
        .route_layer(map_response(with_headers))
}

fn panel<F>(reach: &Arc<Reach>, pace: Pace, survey: fn(Arc<Reach>, View) -> F) -> MethodRouter
where
    F: Future<Output = Result<Value>> + Send + 'static,
{
    let (reach, cache) = (reach.clone(), Arc::new(Cache::new(pace)));
    get(async move |uri: Uri| {
        let query = uri.query().unwrap_or_default();
        if query.len() > QUERY_BYTES {
            return (StatusCode::URI_TOO_LONG, format!("a query has at most {QUERY_BYTES} bytes\n")).into_response();
        }
        match View::parse(query, reach.grid.keyspace()) {
            Ok(view) => {
                let answer = cache.get(view.clone(), survey(reach, view)).await;
                ([(CONTENT_TYPE, "application/json")], answer.to_string()).into_response()
            }
            Err(error) => (StatusCode::BAD_REQUEST, format!("{error}\n")).into_response(),
        }
    })
}

async fn with_headers(mut response: Response) -> Response {
    for (name, value) in HEADERS {
        response.headers_mut().insert(name, HeaderValue::from_static(value));
    }
    response
}
