# The metrics name no client, so `fedgant status` or the dashboard says which one an alert is about.
groups:
  - name: fedgant
    rules:
      # By run and not by `up`, so that a finished run or a replaced pod raises nothing.
      - alert: FedgantCoordinatorDown
        expr: >
          max by (run_id) (last_over_time(fedgant_phase{phase="done"}[3d])) == 0
          unless on (run_id) fedgant_phase{phase!="failed"} == 1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: Run {{ $labels.run_id }} is unfinished, and has failed or its coordinator does not answer.
          description: See coordinator.log in the run folder. The command that started the run resumes it.

      # The second half is for round 1, which has no earlier round to go by.
      - alert: FedgantRoundStalled
        expr: >
          (fedgant_round_elapsed_seconds and ignoring (kind) fedgant_warnings{kind="stalled"} > 0)
          or (fedgant_round_elapsed_seconds > 0.75 * fedgant_round_timeout_seconds
              unless fedgant_round_typical_seconds)
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: A round at {{ $labels.instance }} has taken {{ $value | humanizeDuration }} so far.
          description: The status says whom it waits for.

      - alert: FedgantClientLost
        expr: fedgant_warnings{kind="lost"} > 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: The coordinator at {{ $labels.instance }} has lost {{ $value }} of its clients.
          description: The status names them. Each gets its seat back when it is started again.

      - alert: FedgantQuorumAtRisk
        expr: fedgant_warnings{kind="quorum"} > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: Too few clients are left at {{ $labels.instance }} to close the round.
          description: Bring them back before the deadline, or lower the quorum with `fedgant amend`.

      # A disk that is mostly empty may fill quickly for a while, as at the start of a run.
      - alert: FedgantDiskFilling
        expr: >
          predict_linear(fedgant_disk_free_bytes[6h], 24 * 3600) < 0
          and fedgant_disk_free_bytes / fedgant_disk_size_bytes < 0.4
        for: 30m
        labels:
          severity: warning
        annotations:
          summary: At this rate, the run folder's disk at {{ $labels.instance }} is full within a day.
          description: Make room, or grow the volume.

      - alert: FedgantDiskLow
        expr: fedgant_warnings{kind="disk"} > 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: The run folder's disk at {{ $labels.instance }} is nearly full.
          description: On a full disk the coordinator stops. The run can be resumed once there is room.
