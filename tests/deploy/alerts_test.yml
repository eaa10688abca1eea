# For `promtool test rules`. Each case lists all alerts that fire, so it also shows that the others stay quiet.
rule_files: [../../deploy/monitoring/alerts.yml]
evaluation_interval: 30s

tests:
  - name: a restart with its failover is no alarm, and a node that stays down is a warning
    interval: 1m
    input_series:
      - {series: 'up{job="tallygrid-node", instance="a"}', values: 1 1 0 1 1 0+0x9}
      - {series: 'up{job="tallygrid-node", instance="b"}', values: 1x15}
      - {series: 'up{job="tallygrid-node", instance="c"}', values: 1x15}
      - {series: 'tallygrid_node_leader{instance="a", group="sequencer"}', values: 1 1 stale 0 0 stale}
      - {series: 'tallygrid_node_leader{instance="b", group="sequencer"}', values: 0 0 1x13}
      - {series: 'tallygrid_node_term{instance="b", group="sequencer"}', values: 1 1 2x13}
      - {series: 'tallygrid_node_members{instance="b"}', values: 3x15}
      - {series: 'tallygrid_node_unheard_members{instance="b"}', values: 0 0 1 0 0 1x9}
    promql_expr_test:
      - {eval_time: 4m, expr: &firing 'count by (alertname) (ALERTS{alertstate="firing"})', exp_samples: []}
      - {eval_time: 8m, expr: *firing, exp_samples: [{labels: '{alertname="TallygridProcessDown"}', value: 1}]}

  - name: two nodes of three go
    interval: 1m
    input_series:
      - {series: 'up{job="tallygrid-node", instance="a"}', values: 1 0+0x5}
      - {series: 'up{job="tallygrid-node", instance="b"}', values: 1 0+0x5}
      - {series: 'up{job="tallygrid-node", instance="c"}', values: 1x6}
      - {series: 'tallygrid_node_leader{instance="c", group="shard-0"}', values: 0+0x6}
      - {series: 'tallygrid_node_leader{instance="c", group="north/shard-0"}', values: 1x6}
      - {series: 'tallygrid_node_members{instance="c"}', values: 3x6}
      - {series: 'tallygrid_node_unheard_members{instance="c"}', values: 0 2x5}
    promql_expr_test:
      - eval_time: 2m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TallygridMajorityDown"}', value: 1}
          - {labels: '{alertname="TallygridNodeCutOff"}', value: 1}
          - {labels: '{alertname="TallygridGroupWithoutLeader"}', value: 1}

  - name: replicas may move for a while
    interval: 1m
    input_series:
      - {series: 'tallygrid_node_moving_groups{instance="a"}', values: 4x70}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: []}
      - {eval_time: 65m, expr: *firing, exp_samples: [{labels: '{alertname="TallygridMoveStuck"}', value: 1}]}

  - name: a certificate comes within 30 days of its end
    interval: 1m
    input_series:
      - {series: 'tallygrid_certificate_expiry_timestamp_seconds{instance="a"}', values: 2592300x10}
    promql_expr_test:
      - {eval_time: 2m, expr: *firing, exp_samples: []}
      - {eval_time: 8m, expr: *firing, exp_samples: [{labels: '{alertname="TallygridCertificateExpiring"}', value: 1}]}

  - name: memory fills up
    interval: 1m
    input_series:
      - {series: 'tallygrid_node_key_bytes{instance="a"}', values: 70+1x40}
      - {series: 'tallygrid_node_key_limit_bytes{instance="a"}', values: 100x40}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - {eval_time: 20m, expr: *firing, exp_samples: [&filling {labels: '{alertname="TallygridMemoryFilling"}', value: 1}]}
      - {eval_time: 35m, expr: *firing, exp_samples: [*filling, {labels: '{alertname="TallygridMemoryFull"}', value: 1}]}

  - name: a slow disk makes commits slow and leaders change
    interval: 1m
    input_series:
      - {series: 'tallygrid_node_fsync_seconds_bucket{instance="a", le="0.05"}', values: 0+90x20}
      - {series: 'tallygrid_node_fsync_seconds_bucket{instance="a", le="0.8"}', values: 0+100x20}
      - {series: 'tallygrid_node_fsync_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'tallygrid_node_fsync_seconds_bucket{instance="b", le="0.05"}', values: 0+100x20}
      - {series: 'tallygrid_node_fsync_seconds_bucket{instance="b", le="+Inf"}', values: 0+100x20}
      - {series: 'tallygrid_node_commit_seconds_bucket{instance="a", le="0.05"}', values: 0+90x20}
      - {series: 'tallygrid_node_commit_seconds_bucket{instance="a", le="0.8"}', values: 0+100x20}
      - {series: 'tallygrid_node_commit_seconds_bucket{instance="a", le="+Inf"}', values: 0+100x20}
      - {series: 'tallygrid_node_term{instance="a", group="sequencer"}', values: 1x5 2+1x14}
    promql_expr_test:
      - {eval_time: 8m, expr: *firing, exp_samples: []}
      - eval_time: 15m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TallygridSlowDisk"}', value: 1}
          - {labels: '{alertname="TallygridSlowCommits"}', value: 1}
          - {labels: '{alertname="TallygridLeadersFlapping"}', value: 1}

  - name: a database goes away, and the router stalls behind its writer
    interval: 1m
    input_series:
      - {series: 'tallygrid_stage_waiting{stage="writer"}', values: 1x30}
      - {series: 'tallygrid_stage_lag{stage="router"}', values: 0+500x30}
      - {series: 'tallygrid_stage_messages_in_total{stage="router"}', values: 7x30}
      - {series: 'tallygrid_stage_paused{stage="router"}', values: 0+0x30}
    promql_expr_test:
      - {eval_time: 4m, expr: *firing, exp_samples: []}
      - eval_time: 25m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TallygridStageWaiting"}', value: 1}
          - {labels: '{alertname="TallygridStageStalled"}', value: 1}
          - {labels: '{alertname="TallygridStageFallingBehind"}', value: 1}

  - name: a backlog that shrinks is no alarm, and a paused stage is not stalled
    interval: 1m
    input_series:
      - {series: 'tallygrid_stage_lag{stage="router"}', values: 90000-1000x70}
      - {series: 'tallygrid_stage_messages_in_total{stage="router"}', values: 0+1000x70}
      - {series: 'tallygrid_stage_lag{stage="analysis"}', values: 50x70}
      - {series: 'tallygrid_stage_messages_in_total{stage="analysis"}', values: 7x70}
      - {series: 'tallygrid_stage_paused{stage="analysis"}', values: 1x70}
    promql_expr_test:
      - {eval_time: 30m, expr: *firing, exp_samples: []}
      - {eval_time: 65m, expr: *firing, exp_samples: [{labels: '{alertname="TallygridStageLeftPaused"}', value: 1}]}

  - name: one crash is no alarm, but many are, and so is any dead letter
    interval: 1m
    input_series:
      - {series: 'tallygrid_stage_crashes_total{stage="router"}', values: 0 1x20}
      - {series: 'tallygrid_stage_crashes_total{stage="analysis"}', values: 0+1x20}
      - {series: 'tallygrid_stage_dead_letters_total{stage="analysis"}', values: 0+0x15 1x5}
    promql_expr_test:
      - {eval_time: 10m, expr: *firing, exp_samples: []}
      - eval_time: 20m
        expr: *firing
        exp_samples:
          - {labels: '{alertname="TallygridStageCrashing"}', value: 1}
          - {labels: '{alertname="TallygridDeadLetters"}', value: 1}
