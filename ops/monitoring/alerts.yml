groups:
  - name: mayfly
    rules:
      - alert: MayflyNodeDown
        expr: up{job=~"mayfly-.+"} == 0
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} does not answer scrapes"
          description: "Look at `systemctl status` and the journal on that host."

      - alert: MayflyNotReady
        expr: mayfly_ready == 0
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.instance }} is not ready"
          description: "Its /readyz gives the reason."

      - alert: MayflyNoLeader
        expr: |
          group by (region) (up{job="mayfly-scheduler"})
          unless on (region) mayfly_raft_leader == 1
        for: 1m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.region }} has no leader, and starts nothing"
          description: "Bring a majority of its schedulers back."

      - alert: MayflyQuorumAtRisk
        expr: |
          sum by (region) (max by (region, state) (mayfly_schedulers{state=~"leader|follower"}))
          < max by (region) (mayfly_raft_voters)
        for: 5m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.region }} has a scheduler that the leader does not hear"
          description: "`mayfly node list` names it. Bring it back, or replace it."

      - alert: MayflyFrequentElections
        expr: max by (region) (changes(mayfly_raft_term[15m])) > 5
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.region }} keeps electing leaders"
          description: "Look for a slow disk, a lossy network or too little CPU on its schedulers."

      - alert: MayflyReplicaBehind
        expr: max by (region) (mayfly_raft_lag_entries) > 10000
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "A scheduler in {{ $labels.region }} is far behind"
          description: "Compare mayfly_raft_applied_index to find it."

      - alert: MayflySlowCommits
        expr: histogram_quantile(0.99, sum by (region, le) (rate(mayfly_raft_commit_seconds_bucket[5m]))) > 0.25
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Commits in {{ $labels.region }} are slow, and every start waits for one"
          description: "Look at the schedulers' disks, and the network between them."

      - alert: MayflyWorkerLost
        expr: max by (region) (mayfly_workers{state="lost"}) > 0
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.region }} has lost a worker, and given up its work"
          description: "`mayfly node list` names it. Bring it back, or `mayfly node remove` it."

      - alert: MayflyWorkerQuarantined
        expr: max by (region) (mayfly_workers{state="quarantined"}) > 0
        labels:
          severity: critical
        annotations:
          summary: "A worker in {{ $labels.region }} is quarantined"
          description: "`mayfly audit` shows who did that, and what ran there."

      - alert: MayflyQueueStuck
        expr: |
          max by (region) (mayfly_queue_depth) > 0
          unless sum by (region) (rate(mayfly_attempts_total[10m])) > 0
        for: 10m
        labels:
          severity: warning
        annotations:
          summary: "Work waits in {{ $labels.region }}, and none has ended lately"
          description: "Look for missing workers, a full quota, or sandboxes that hold all the room."

      - alert: MayflyInfraErrors
        expr: |
          sum by (region) (rate(mayfly_attempts_total{outcome="infra_error"}[5m]))
          / sum by (region) (rate(mayfly_attempts_total[5m])) > 0.05
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "The fleet fails more than 5% of the attempts in {{ $labels.region }}"
          description: "The workers' logs give the cause."

      - alert: MayflyPoolMisses
        expr: |
          sum by (region) (rate(mayfly_pool_requests_total{pool="miss"}[5m]))
          / sum by (region) (rate(mayfly_pool_requests_total{pool=~"hit|miss"}[5m])) > 0.5
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Most starts in {{ $labels.region }} find no warm VM"
          description: "Raise the workers' `pool`, or add workers."

      - alert: MayflyDiskLow
        expr: mayfly_disk_bytes{space="free"} / ignoring (space) mayfly_disk_bytes{space="total"} < 0.1
        for: 5m
        labels:
          severity: critical
        annotations:
          summary: "{{ $labels.instance }} has less than a tenth of its disk left"
          description: "Make room: a scheduler stops when its disk is full."

      - alert: MayflyCertificateExpiring
        expr: mayfly_certificate_expiry_timestamp_seconds - time() < 14 * 86400
        labels:
          severity: warning
        annotations:
          summary: "The {{ $labels.certificate }} certificate of {{ $labels.instance }} has less than 14 days left"
          description: "Renew a public one and reload. A node's renews itself while it can reach a scheduler; with a certificate-lifetime under 21 days, lower this rule's limit."

      - alert: MayflyTripwire
        expr: |
          sum by (region, tripwire) (
            increase(mayfly_tripwires_total{tripwire=~"closed-address|runtime-socket|host-mount|vmm-seccomp"}[10m])
          ) > 0
        labels:
          severity: critical
        annotations:
          summary: "A VM in {{ $labels.region }} has set off {{ $labels.tripwire }}"
          description: "`mayfly audit` names the task and its tenant."

      - alert: MayflyRolloutFailed
        expr: max by (region, state) (mayfly_rollout{state=~"halted|rolling_back"}) == 1
        labels:
          severity: warning
        annotations:
          summary: "A rollout in {{ $labels.region }} is {{ $labels.state }}"
          description: "`mayfly rollout status` gives the reason."

      - alert: MayflyRolloutRolledBack
        expr: |
          max by (region) (mayfly_rollout{state="rolled_back"}) == 1
          and min by (region) (min_over_time(mayfly_rollout{state="rolled_back"}[1h])) == 0
        labels:
          severity: warning
        annotations:
          summary: "A rollout in {{ $labels.region }} was rolled back in the last hour"
          description: "Its workers run the earlier version. `mayfly rollout status` gives the reason."

      - alert: MayflyRegionUnreachable
        expr: max by (region, peer) (mayfly_region_reachable) == 0
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "No scheduler in {{ $labels.region }} reaches {{ $labels.peer }}"
          description: "`mayfly region list` gives the cause. Until it is back, changes to keys do not cross."

      - alert: MayflyCollectorFailing
        expr: sum by (region) (rate(mayfly_otlp_failures_total[5m])) > 0
        for: 15m
        labels:
          severity: info
        annotations:
          summary: "Telemetry from {{ $labels.region }} is being dropped"
          description: "Look at the OTLP collector. Tasks are not affected."
