//! A process's figures over HTTP: Prometheus text at `/metrics`, and JSON at `/metrics.json?window=SECONDS`.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::time::Duration;

use axum::Router;
use axum::routing::get;
use http::header::CONTENT_TYPE;
use http::{StatusCode, Uri};
use prometheus_client::encoding::text::{encode, encode_registry};
use prometheus_client::metrics::counter::Counter;
use prometheus_client::metrics::family::Family;
use prometheus_client::metrics::gauge::Gauge;
use prometheus_client::registry::Registry;
use serde_json::{Value, json};
use tallygrid_proto::v1::{Distribution, StageStats};

use super::Runtime;

const OPEN_METRICS: &str = "application/openmetrics-text; version=1.0.0; charset=utf-8";
const DEFAULT_WINDOW_SECONDS: u64 = 60;

/// A figure's name, its meaning, and where to find it.
type Figure<T> = (&'static str, &'static str, fn(&StageStats) -> T);
type Labels = Vec<(&'static str, String)>;

const COUNTERS: [Figure<u64>; 5] = [
    ("messages_in", "Messages taken in", |stats| stats.messages_in),
    ("messages_out", "Messages passed on", |stats| stats.messages_out),
    ("batches", "Batches handled", |stats| stats.batches),
    ("crashes", "Tasks and workers restarted", |stats| stats.crashes),
    ("dead_letters", "Messages given up on", |stats| stats.dead_letters),
];
const GAUGES: [Figure<u64>; 5] = [
    ("lag", "Stream records yet to be handled", |stats| stats.lag),
    ("queue_depth", "Messages waiting in memory", |stats| stats.queue_depth),
    ("pool_size", "Workers in the pool", |stats| stats.pool_size),
    ("paused", "1 while paused by command", |stats| stats.paused.into()),
    ("waiting", "1 while something outside, such as a database, is away", |stats| (!stats.waiting.is_empty()).into()),
];
const DISTRIBUTIONS: [Figure<Distribution>; 2] = [
    ("batch_size", "Messages in a batch", |stats| stats.batch_size.unwrap_or_default()),
    ("execution_seconds", "The time to handle a batch", |stats| stats.execution_seconds.unwrap_or_default()),
];

/// The routes for a process. `others` holds its figures from outside the runtime, such as a grid node's.
pub fn metrics_routes(runtime: Option<Runtime>, others: Registry) -> Router {
    let stats = move |window_seconds| {
        let runtime = runtime.clone();
        async move {
            match runtime {
                Some(runtime) => runtime.stats(Duration::from_secs(window_seconds)).await,
                None => Vec::new(),
            }
        }
    };
    let (json_stats, others) = (stats.clone(), Arc::new(others));
    let as_text = async move || ([(CONTENT_TYPE, OPEN_METRICS)], text(&stats(0).await, &others));
    let as_json = async move |uri: Uri| {
        let window =
            uri.query().map_or(Some(DEFAULT_WINDOW_SECONDS), |query| query.strip_prefix("window=")?.parse().ok());
        let window = window.ok_or((StatusCode::BAD_REQUEST, "the only parameter is window=SECONDS\n"))?;
        let stages: Vec<Value> = json_stats(window).await.iter().map(stage_json).collect();
        let body = json!({"window_seconds": window, "stages": stages});
        Ok::<_, (StatusCode, &str)>(([(CONTENT_TYPE, "application/json")], format!("{body}\n")))
    };
    Router::new().route("/metrics", get(as_text)).route("/metrics.json", get(as_json))
}

fn text(stages: &[StageStats], others: &Registry) -> String {
    let mut registry = Registry::with_prefix("tallygrid_stage");
    let labels = |stats: &StageStats| vec![("stage", stats.stage.clone())];
    for (name, help, figure) in COUNTERS {
        let family = Family::<Labels, Counter>::default();
        stages.iter().for_each(|stats| _ = family.get_or_create(&labels(stats)).inc_by(figure(stats)));
        registry.register(name, help, family);
    }
    for (name, help, figure) in GAUGES {
        let family = Family::<Labels, Gauge<u64, AtomicU64>>::default();
        stages.iter().for_each(|stats| _ = family.get_or_create(&labels(stats)).set(figure(stats)));
        registry.register(name, help, family);
    }
    for (name, help, figure) in DISTRIBUTIONS {
        let family = Family::<Labels, Gauge<f64, AtomicU64>>::default();
        for stats in stages {
            for (statistic, value) in statistics(figure(stats)) {
                family.get_or_create(&[labels(stats), vec![("statistic", statistic.into())]].concat()).set(value);
            }
        }
        registry.register(name, help, family);
    }
    let mut text = String::new();
    encode_registry(&mut text, others).and_then(|()| encode(&mut text, &registry)).expect("a String takes any text");
    text
}

/// A stage's figures, as `/metrics.json` has them.
pub fn stage_json(stats: &StageStats) -> Value {
    let mut object =
        json!({"stage": stats.stage, "recent_crashes": stats.recent_crashes, "waiting_for": stats.waiting});
    for (name, _, figure) in COUNTERS.iter().chain(&GAUGES) {
        object[name] = figure(stats).into();
    }
    for (name, _, figure) in DISTRIBUTIONS {
        object[name] = statistics(figure(stats)).into_iter().collect();
    }
    object
}

fn statistics(Distribution { mean, p75, p90, p95, p99 }: Distribution) -> [(&'static str, f64); 5] {
    [("mean", mean), ("p75", p75), ("p90", p90), ("p95", p95), ("p99", p99)]
}
