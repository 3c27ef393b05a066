# Prometheus rules for one Moorage, scraped as the job "moorage".
groups:
  - name: moorage
    rules:
      - alert: MoorageReplicaDown
        expr: up{job="moorage"} == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped."
          description: Check that it runs, and that Prometheus has its CA and a token.
      - alert: MoorageNoLeader
        expr: absent(moorage_admission_leader == 1)
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No replica of admission leads, so nothing starts.
          description: Running jobs carry on. Check admission's log, the ledger and Postgres.
      - alert: MoorageDatabaseDown
        expr: max(moorage_ledger_database_up) == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: No ledger reaches Postgres, so nothing starts or stops.
          description: Check Postgres and the ledger's database URL.
      - alert: MoorageStalled
        expr: max(moorage_admission_stalled) == 1
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: Admission decides nothing, as placement or the adapter is away.
          description: The console's Queue page says which.
      - alert: MooragePaused
        expr: max by (what) (moorage_admission_paused) == 1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.what }} have been paused for an hour."
          description: The console's Overview says by whom. `moorage resume --dry-run` says what resuming would do.
      - alert: MoorageNodesQuarantined
        expr: max(moorage_admission_quarantined_nodes) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} nodes take no work, as too many pods have failed on them."
          description: "`moorage get nodes` says which, and `describe node` why. Mend or drain them, or run `moorage unquarantine`."
      - alert: MoorageQuarantineFull
        expr: max(moorage_admission_quarantined_nodes) >= (max(moorage_admission_max_quarantined_nodes) > 0)
        for: 15m
        labels: {severity: critical}
        annotations:
          summary: No more nodes may be quarantined, so other broken nodes keep getting work.
          description: Look for a common cause, such as a new driver. Drain the nodes that are broken, and unquarantine them.
      - alert: MoorageMemberUnreachable
        expr: max by (cluster) (moorage_hub_member_reachable) == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The hub cannot reach {{ $labels.cluster }}, whose work starts nowhere else."
          description: "`moorage get clusters` says why. If the cluster is gone for good, run `moorage declare-lost`."
      - alert: MoorageSlowCommits
        expr: histogram_quantile(0.9, sum by (le) (rate(moorage_admission_commit_seconds_bucket[10m]))) > 1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: One commit in ten takes over a second.
          description: Every decision waits for one. Check the disk of Postgres.
      - alert: MoorageCallsFailing
        expr: sum by (reason) (rate(moorage_rpcs_total{reason=~"INTERNAL|OVERLOADED"}[10m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Calls keep failing as {{ $labels.reason }}.
          description: The log has the cause of INTERNAL. OVERLOADED means that a limit on waiting work is reached.
      - alert: MoorageApiServerErrors
        expr: |
          sum(rate(moorage_k8s_requests_total{code=~"0|403|429|5.."}[10m]))
            / sum(rate(moorage_k8s_requests_total[10m])) > 0.1
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the adapter's calls to Kubernetes fail.
          description: Check the API server, and the adapter's rights.
      - alert: MoorageGpusUnavailable
        expr: sum(moorage_admission_gpus{kind="available"}) / sum(moorage_admission_gpus{kind="fleet"}) < 0.9
        for: 30m
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the GPUs are on nodes that are not ready, cordoned or drained.
          description: The console's Fleet page, by state, shows where.
      - alert: MoorageIdleWhileWorkWaits
        expr: |
          sum(moorage_admission_gpus{kind="held"}) / sum(moorage_admission_gpus{kind="available"}) < 0.8
            and sum(moorage_admission_gpus{kind="waiting"}) > 0
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Over a fifth of the available GPUs are idle although work waits.
          description: The console's Overview says where they are, and why the work waits.
      - alert: MoorageSharesNotDelivered
        expr: sum(moorage_admission_gpus{kind="delivered"}) / sum(moorage_admission_gpus{kind="owed"}) < 0.9
        for: 6h
        labels: {severity: warning}
        annotations:
          summary: Budgets got under 90% of the GPU time that they were owed.
          description: The console's Budgets page shows whose. Work that can never fit also counts as demand.
      - alert: MoorageLosingWork
        expr: |
          sum(rate(moorage_admission_gpu_seconds_total{kind="lost"}[6h]))
            / sum(rate(moorage_admission_gpu_seconds_total{kind="held"}[6h])) > 0.1
        for: 1h
        labels: {severity: warning}
        annotations:
          summary: Over a tenth of the GPU time goes to restarts and unsaved work.
          description: Raise minimum runtimes, or have jobs checkpoint more often.
