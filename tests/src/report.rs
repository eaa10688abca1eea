//! The page that a run leaves. It stands alone: no script, and nothing fetched.

use std::time::Duration;

use maud::{DOCTYPE, Markup, PreEscaped, html};

use crate::history::{Episode, Op};
use crate::{Plan, Verdict};

const SHOWN_ANOMALIES: usize = 5;
/// Points along a chart.
const BUCKETS: usize = 300;
const SHORTEST_BUCKET: f64 = 0.2;
const WIDTH: f64 = 1000.0;
const HEIGHT: f64 = 200.0;
const STYLE: &str = "
    body { font: 15px/1.5 system-ui, sans-serif; color: #1c2430; max-width: 1080px; margin: 2em auto; padding: 0 1em }
    h1 { margin-bottom: 0 } h2 { margin: 1.6em 0 .3em; font-size: 1.15em } h3 { margin-bottom: 0; font-size: 1em }
    .pass { color: #17753a } .fail { color: #b3261e } .note { color: #5b6675; margin: 0 }
    pre { background: #f3f5f8; padding: .7em 1em; white-space: pre-wrap; overflow-wrap: anywhere; font-size: 13px }
    table { border-collapse: collapse; width: 100% } .number { text-align: right; white-space: nowrap }
    td, th { text-align: left; padding: .25em .8em; border-bottom: 1px solid #dfe4ea }
    svg { width: 100% } svg text { font-size: 12px; fill: #5b6675 } line { stroke: #dfe4ea }
    path { fill: none; stroke-width: 1.5; stroke-linecap: round; stroke-linejoin: round }
    .fault { fill: #f4b860; opacity: .35 } .recovery { fill: #9aa7b8; opacity: .25 }";

pub fn page(plan: &Plan, verdict: &Verdict) -> String {
    let (history, anomalies) = (&verdict.history, verdict.anomalies().count());
    let (class, title) = if anomalies == 0 { ("pass", "Passed") } else { ("fail", "Failed") };
    let timeline = Timeline::new(&history.ops, plan.duration);
    let page = html! {
        (DOCTYPE)
        html lang="en" {
            head { meta charset="utf-8"; title { (title) ": tallygrid chaos" } style { (PreEscaped(STYLE)) } }
            body {
                h1 class=(class) { (title) }
                p {
                    (verdict.answered()) " operations answered on " (plan.nodes) " nodes in " (format!("{:.0}", timeline.seconds))
                    " s, through " (history.faults.len()) " faults and " (verdict.elections) " elections, with "
                    (anomalies) " anomalies."
                }
                pre { (verdict.command) }
                @for anomaly in verdict.findings.iter().flat_map(|finding| finding.anomalies.iter().take(SHOWN_ANOMALIES)) {
                    h3.fail { (anomaly.kind) }
                    pre { (anomaly.explanation) @for op in &anomaly.ops { "\n\n" (op) } }
                }
                h2 { "Checks" }
                table {
                    tr { th { "Check" } th { "Covered" } th.number { "Anomalies" } }
                    @for finding in &verdict.findings {
                        tr {
                            td { (finding.checker) } td { (finding.covered) }
                            td.number.fail[!finding.anomalies.is_empty()] { (finding.anomalies.len()) }
                        }
                    }
                }
                h2 { "Operations answered a second" }
                p.note { "Orange is a fault, and grey the wait until every node was ready again. Point at one to see what it was." }
                (timeline.throughput(&history.faults))
                h2 { "Latency in ms, retries included" }
                p.note { span style="color: #2563a8" { "Median" } " and " span style="color: #b3261e" { "slowest" } ", by time of answer." }
                (timeline.latency(&history.faults))
                h2 { "Faults" }
                table {
                    tr { th.number { "At, s" } th.number { "Lasted, s" } th.number { "Recovery, s" } th { "What" } }
                    @for fault in &history.faults {
                        tr {
                            @for time in [fault.from, fault.to - fault.from, fault.recovered - fault.to] {
                                td.number { (format!("{:.2}", time.as_secs_f64())) }
                            }
                            td { (fault.description) }
                        }
                    }
                }
            }
        }
    };
    page.into_string()
}

/// The sorted latencies, in ms, of the operations answered in each stretch of a run.
struct Timeline {
    seconds: f64,
    buckets: Vec<Vec<f64>>,
}

impl Timeline {
    fn new(ops: &[Op], planned: Duration) -> Self {
        let seconds = ops.iter().map(|op| op.completed).fold(planned, Duration::max).as_secs_f64().max(SHORTEST_BUCKET);
        let count = BUCKETS.min((seconds / SHORTEST_BUCKET) as usize);
        let mut buckets = vec![Vec::new(); count];
        for op in ops.iter().filter(|op| op.is_answered()) {
            let at = (op.completed.as_secs_f64() / seconds * count as f64) as usize;
            buckets[at.min(count - 1)].push((op.completed - op.invoked).as_secs_f64() * 1e3);
        }
        buckets.iter_mut().for_each(|bucket| bucket.sort_by(f64::total_cmp));
        Self { seconds, buckets }
    }

    fn throughput(&self, faults: &[Episode]) -> Markup {
        let rate = |bucket: &[f64]| bucket.len() as f64 * self.buckets.len() as f64 / self.seconds;
        let step = round_step(self.buckets.iter().map(|bucket| rate(bucket)).fold(4.0, f64::max) / 4.0);
        let labels = [0.0, 1.0, 2.0, 3.0, 4.0].map(|steps| steps * step);
        self.chart(faults, &labels, self.line("#2563a8", |bucket| Some(rate(bucket) / labels[4])))
    }

    fn latency(&self, faults: &[Episode]) -> Markup {
        let labels = [0.1, 1.0, 10.0, 100.0, 1e3, 1e4, 1e5];
        let height = |ms: &f64| ((ms.log10() + 1.0) / 6.0).clamp(0.0, 1.0);
        let slowest = self.line("#b3261e", |bucket| bucket.last().map(height));
        let median = self.line("#2563a8", |bucket| bucket.get(bucket.len() / 2).map(height));
        self.chart(faults, &labels, html! { (slowest) (median) })
    }

    /// `height` is from 0 to 1. The line breaks where there is none.
    fn line(&self, colour: &str, height: impl Fn(&[f64]) -> Option<f64>) -> Markup {
        let (mut path, mut verb) = (String::new(), 'M');
        for (at, bucket) in self.buckets.iter().enumerate() {
            let x = (at as f64 + 0.5) / self.buckets.len() as f64 * WIDTH;
            let point = height(bucket).map(|height| format!("{verb}{x:.1} {:.1}h0", (1.0 - height) * HEIGHT));
            verb = if point.is_some() { 'L' } else { 'M' };
            path.extend(point);
        }
        html! { path d=(path) stroke=(colour) {} }
    }

    /// `labels` are spaced evenly, from the bottom to the top.
    fn chart(&self, faults: &[Episode], labels: &[f64], lines: Markup) -> Markup {
        let x = |seconds: f64| (seconds / self.seconds).min(1.0) * WIDTH;
        let step = round_step(self.seconds / 12.0).max(1.0);
        html! {
            svg viewBox={ "-55 -10 " (WIDTH + 80.0) " " (HEIGHT + 35.0) } role="img" {
                @for fault in faults {
                    @for (class, from, to) in [("fault", fault.from, fault.to), ("recovery", fault.to, fault.recovered)] {
                        @let (left, right) = (x(from.as_secs_f64()), x(to.as_secs_f64()));
                        rect class=(class) x=(format!("{left:.2}")) width=(format!("{:.2}", right - left)) height=(HEIGHT) {
                            title { (fault.description) }
                        }
                    }
                }
                @for (at, label) in labels.iter().enumerate() {
                    @let y = HEIGHT * (1.0 - at as f64 / (labels.len() - 1) as f64);
                    line x2=(WIDTH) y1=(y) y2=(y) {}
                    text x="-6" y=(y + 4.0) text-anchor="end" { (label) }
                }
                @for second in (0..).map(|at| f64::from(at) * step).take_while(|second| *second <= self.seconds) {
                    text x=(x(second)) y=(HEIGHT + 18.0) text-anchor="middle" { (second) " s" }
                }
                (lines)
            }
        }
    }
}

/// The least of 1, 2, 5, 10, 20, ... that is no less.
fn round_step(least: f64) -> f64 {
    let power = 10f64.powf(least.log10().floor());
    [1.0, 2.0, 5.0].into_iter().map(|digit| digit * power).find(|step| *step >= least).unwrap_or(10.0 * power)
}
