//! `demo --keep`: the city goes on, an hour every second, while the user watches the console and breaks things.

use std::io::Cursor;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use jiff::Timestamp;
use tallygrid_cluster::Cluster;
use tallygrid_pipeline::files::Input;
use tokio::time::{MissedTickBehavior, interval};

use super::city::{HEADER, Simulation};
use super::{begin_load, console, send};
use crate::metering::{Metering, Report};

const SIMULATED_HOUR: Duration = Duration::from_secs(1);

pub async fn keep_running(cluster: &Cluster, mut simulation: Simulation) -> Result<()> {
    cluster.heal().await?;
    let load = begin_load(&Metering::new(cluster.client())).await?;
    let command = format!("{} cluster --data {}", std::env::current_exe()?.display(), cluster.folder().display());
    eprintln!("\nThe killed node is back, and the city goes on, an hour every second. Ctrl-C stops it all.");
    eprintln!("Watch {} while you try these:", console(cluster).await?);
    eprintln!("    {command} kill leader\n    {command} heal");

    let report = Arc::new(Report::new("city", None));
    let mut hours = interval(SIMULATED_HOUR);
    hours.set_missed_tick_behavior(MissedTickBehavior::Delay);
    loop {
        hours.tick().await;
        // Readings from the future would be refused.
        if simulation.now > Timestamp::now() {
            continue;
        }
        let mut readings = Vec::from(HEADER);
        simulation.write_hour(&mut readings)?;
        // Nothing checks the sums from here on, so they need not pile up.
        simulation.truth.used.clear();
        while let Err(error) = send(&load, Input::pipe(Cursor::new(readings.clone()), None), &report).await {
            report.say(&format!("The city waits for the cluster: {error:#}"));
            hours.tick().await;
        }
    }
}
