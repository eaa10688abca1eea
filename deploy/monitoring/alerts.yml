# For one cluster, scraped as the jobs `tallygrid-node` and `tallygrid-service`.
groups:
  - name: tallygrid-grid
    rules:
      - alert: TallygridProcessDown
        expr: up{job=~"tallygrid-(node|service)"} == 0
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} does not answer. Start it again, or replace it if its data is lost."
      - alert: TallygridMajorityDown
        expr: 2 * sum(up{job="tallygrid-node"}) <= count(up{job="tallygrid-node"})
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "Half of the nodes or more do not answer. Bring them back; restarting the others does not help."
      - alert: TallygridNodeCutOff
        expr: tallygrid_node_unheard_members > 0 and 2 * tallygrid_node_unheard_members >= tallygrid_node_members
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} runs, but cannot hear a majority. Look at the network and the certificates."
      - alert: TallygridGroupWithoutLeader
        expr: sum by (group) (tallygrid_node_leader) == 0
        for: 30s
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.group }} has no leader, so calls that need it wait. Look at the nodes that hold it."
      - alert: TallygridLeadersFlapping
        expr: max by (group) (delta(tallygrid_node_term[15m])) > 8
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.group }} keeps changing its leader. Look for a slow disk, a starved CPU or a lossy link."
      - alert: TallygridMemoryFilling
        expr: tallygrid_node_key_bytes / tallygrid_node_key_limit_bytes > 0.8
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Keys take {{ $value | humanizePercentage }} of their limit on {{ $labels.instance }}. Delete some, or add nodes."
      - alert: TallygridMemoryFull
        expr: tallygrid_node_key_bytes >= tallygrid_node_key_limit_bytes
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} is full, so writes are refused. Delete keys, raise memory_bytes, or add nodes."
      - alert: TallygridMoveStuck
        expr: min(tallygrid_node_moving_groups) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "Replicas have been moving for an hour. `tallygrid nodes list` shows which node is away."
      - alert: TallygridSlowDisk
        expr: histogram_quantile(0.99, sum by (instance, le) (rate(tallygrid_node_fsync_seconds_bucket[5m]))) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One fsync in a hundred takes over 100 ms on {{ $labels.instance }}. Every write waits for fsyncs."
      - alert: TallygridSlowCommits
        expr: histogram_quantile(0.99, sum by (le) (rate(tallygrid_node_commit_seconds_bucket[5m]))) > 0.5
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "One commit in a hundred takes over 500 ms. The grid is overloaded, or its disks or links are slow."
      - alert: TallygridCertificateExpiring
        expr: tallygrid_certificate_expiry_timestamp_seconds - time() < 30 * 86400
        labels: {severity: warning}
        annotations:
          summary: "The certificate of {{ $labels.instance }} ends within 30 days. `tallygrid security add-node --renew` renews it."

  - name: tallygrid-pipeline
    rules:
      - alert: TallygridStageStalled
        expr: |
          sum by (stage) (tallygrid_stage_lag) > 0
          and sum by (stage) (rate(tallygrid_stage_messages_in_total[5m])) == 0
          unless max by (stage) (tallygrid_stage_paused) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.stage }} has a backlog and takes none of it. When the stream is full, ingest will wait."
      - alert: TallygridStageFallingBehind
        expr: sum by (stage) (tallygrid_stage_lag) > 1000 and sum by (stage) (deriv(tallygrid_stage_lag[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "The backlog of {{ $labels.stage }} keeps growing. Give it more processes or a faster store."
      - alert: TallygridStageWaiting
        expr: tallygrid_stage_waiting == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stage }} on {{ $labels.instance }} waits for something outside. `tallygrid stats` says what."
      - alert: TallygridStageLeftPaused
        expr: max by (stage) (tallygrid_stage_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stage }} has been paused for an hour. `tallygrid resume` starts it again."
      - alert: TallygridStageCrashing
        expr: sum by (stage) (rate(tallygrid_stage_crashes_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stage }} keeps crashing. Its log has the cause."
      - alert: TallygridDeadLetters
        expr: sum by (stage) (increase(tallygrid_stage_dead_letters_total[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.stage }} has given up on messages. `tallygrid dead-letters` lists them."
