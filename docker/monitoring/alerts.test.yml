# Run with: promtool test rules alerts.test.yml
rule_files:
  - alerts.yml

tests:
  - name: an ordinary run, which finishes and exits, raises nothing
    interval: 1m
    input_series:
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="training"}', values: 1x58 0 stale}
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="done"}', values: 0x58 1 stale}
      - {series: 'fedgant_round_elapsed_seconds{instance="a"}', values: 0+60x29 0+60x28 stale}
      - {series: 'fedgant_round_typical_seconds{instance="a"}', values: _x30 1800x29 stale}
      - {series: 'fedgant_round_timeout_seconds{instance="a"}', values: 3600x59 stale}
      # A client restarts, and the first files fill an empty disk quickly.
      - {series: 'fedgant_warnings{instance="a", kind="lost"}', values: 0x9 1x3 0x45 stale}
      - {series: 'fedgant_disk_free_bytes{instance="a"}', values: 1000-5x59 stale}
      - {series: 'fedgant_disk_size_bytes{instance="a"}', values: 1000x59 stale}
    promql_expr_test:
      - {expr: 'count_over_time(ALERTS{alertstate="firing"}[2h])', eval_time: 2h, exp_samples: []}

  - name: a coordinator that vanishes is down, until it is back at any address
    interval: 1m
    input_series:
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="training"}', values: 1x9 stale}
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="done"}', values: 0x9 stale}
      - {series: 'fedgant_phase{instance="b", run_id="r", phase="training"}', values: _x30 1x30}
      - {series: 'fedgant_phase{instance="b", run_id="r", phase="done"}', values: _x30 0x30}
    alert_rule_test:
      - {alertname: FedgantCoordinatorDown, eval_time: 14m, exp_alerts: []}
      - alertname: FedgantCoordinatorDown
        eval_time: 16m
        exp_alerts: &down
          - exp_labels: {run_id: r, severity: critical}
            exp_annotations:
              summary: Run r is unfinished, and has failed or its coordinator does not answer.
              description: See coordinator.log in the run folder. The command that started the run resumes it.
      - {alertname: FedgantCoordinatorDown, eval_time: 31m, exp_alerts: []}

  - name: so is one that goes on answering for a failed run
    interval: 1m
    input_series:
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="failed"}', values: 1x9}
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="training"}', values: 0x9}
      - {series: 'fedgant_phase{instance="a", run_id="r", phase="done"}', values: 0x9}
    alert_rule_test:
      - {alertname: FedgantCoordinatorDown, eval_time: 6m, exp_alerts: *down}

  - name: a round stalls, by the recent rounds or, as the first, by its deadline
    interval: 1m
    input_series:
      - {series: 'fedgant_round_elapsed_seconds{instance="later"}', values: 0+60x19 stale}
      - {series: 'fedgant_warnings{instance="later", kind="stalled"}', values: 0x7 1x11 0x40}
      - {series: 'fedgant_round_typical_seconds{instance="later"}', values: 120x60}
      - {series: 'fedgant_round_timeout_seconds{instance="later"}', values: 3600x60}
      - {series: 'fedgant_round_elapsed_seconds{instance="first"}', values: 0+60x60}
      - {series: 'fedgant_round_timeout_seconds{instance="first"}', values: 3600x60}
    alert_rule_test:
      - {alertname: FedgantRoundStalled, eval_time: 9m, exp_alerts: []}
      - alertname: FedgantRoundStalled
        eval_time: 10m
        exp_alerts:
          - exp_labels: {instance: later, severity: warning}
            exp_annotations:
              summary: A round at later has taken 10m 0s so far.
              description: The status says whom it waits for.
      - alertname: FedgantRoundStalled
        eval_time: 50m
        exp_alerts:
          - exp_labels: {instance: first, severity: warning}
            exp_annotations:
              summary: A round at first has taken 50m 0s so far.
              description: The status says whom it waits for.

  - name: clients are lost, and the quorum with them
    interval: 1m
    input_series:
      - {series: 'fedgant_warnings{instance="a", kind="lost"}', values: 2x9}
      - {series: 'fedgant_warnings{instance="a", kind="quorum"}', values: 1x9}
    alert_rule_test:
      - alertname: FedgantClientLost
        eval_time: 5m
        exp_alerts:
          - exp_labels: {instance: a, kind: lost, severity: warning}
            exp_annotations:
              summary: The coordinator at a has lost 2 of its clients.
              description: The status names them. Each gets its seat back when it is started again.
      - alertname: FedgantQuorumAtRisk
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, kind: quorum, severity: critical}
            exp_annotations:
              summary: Too few clients are left at a to close the round.
              description: Bring them back before the deadline, or lower the quorum with `fedgant amend`.

  - name: a disk that fills is told from one that is steady
    interval: 1m
    input_series:
      - {series: 'fedgant_disk_free_bytes{instance="filling"}', values: 300-1x120}
      - {series: 'fedgant_disk_size_bytes{instance="filling"}', values: 1000x120}
      - {series: 'fedgant_disk_free_bytes{instance="steady"}', values: 100x120}
      - {series: 'fedgant_disk_size_bytes{instance="steady"}', values: 1000x120}
      - {series: 'fedgant_warnings{instance="filling", kind="disk"}', values: 0x99 1x20}
    alert_rule_test:
      - alertname: FedgantDiskFilling
        eval_time: 1h
        exp_alerts:
          - exp_labels: {instance: filling, severity: warning}
            exp_annotations:
              summary: At this rate, the run folder's disk at filling is full within a day.
              description: Make room, or grow the volume.
      - {alertname: FedgantDiskLow, eval_time: 1h, exp_alerts: []}
      - alertname: FedgantDiskLow
        eval_time: 105m
        exp_alerts:
          - exp_labels: {instance: filling, kind: disk, severity: critical}
            exp_annotations:
              summary: The run folder's disk at filling is nearly full.
              description: On a full disk the coordinator stops. The run can be resumed once there is room.
