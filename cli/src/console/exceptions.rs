//! The largest open exceptions under one member.

use std::sync::Arc;

use anyhow::Result;
use serde_json::{Value, json};
use tallygrid_proto::v1::{ListExceptionsRequest, MeterException, Within};

use super::View;
use super::reach::Reach;
use crate::metering::rpc;

const SHOWN: u32 = 50;

pub async fn survey(reach: Arc<Reach>, View { keyspace, level, member, .. }: View) -> Result<Value> {
    let Some((metering, _)) = reach.metering(&keyspace).await? else { return Ok(json!({"absent": true})) };
    let within = (!level.is_empty()).then_some(Within { level, member });
    let request = ListExceptionsRequest { within, limit: SHOWN, ..Default::default() };
    let found = metering.call(request, rpc!(list_exceptions)).await?;
    let describe = |MeterException { meter, quantity, time, value, kind, size, previous_value, .. }| {
        json!({
            "meter": meter, "quantity": quantity, "time": time, "kind": kind,
            "value": value, "previous_value": previous_value, "size": size,
        })
    };
    Ok(json!({"count": found.count, "exceptions": Vec::from_iter(found.exceptions.into_iter().map(describe))}))
}
