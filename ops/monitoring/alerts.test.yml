# promtool test rules alerts.test.yml
# Each alert is silent through ten healthy minutes, and is firing by the fortieth.
rule_files:
  - alerts.yml

tests:
  - interval: 1m
    input_series:
      - series: 'up{region="eu",job="mayfly-worker",instance="w1"}'
        values: 1x10 0x30
      - series: 'up{region="eu",job="node",instance="other"}'
        values: 0x40
    alert_rule_test:
      - { alertname: MayflyNodeDown, eval_time: 10m }
      - alertname: MayflyNodeDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, job: mayfly-worker, instance: w1, severity: warning }
            exp_annotations:
              summary: "w1 does not answer scrapes"
              description: "Look at `systemctl status` and the journal on that host."

  - interval: 1m
    input_series:
      - series: 'mayfly_ready{region="eu",instance="s1"}'
        values: 1x10 0x30
    alert_rule_test:
      - { alertname: MayflyNotReady, eval_time: 10m }
      - alertname: MayflyNotReady
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, instance: s1, severity: warning }
            exp_annotations:
              summary: "s1 is not ready"
              description: "Its /readyz gives the reason."

  - interval: 1m
    input_series:
      - series: 'up{region="eu",job="mayfly-scheduler",instance="s1"}'
        values: 1x10 0x30
      - series: 'mayfly_raft_leader{region="eu",instance="s1"}'
        values: 1x10 stale
    alert_rule_test:
      - { alertname: MayflyNoLeader, eval_time: 10m }
      - alertname: MayflyNoLeader
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: critical }
            exp_annotations:
              summary: "eu has no leader, and starts nothing"
              description: "Bring a majority of its schedulers back."

  - interval: 1m
    input_series:
      - series: 'mayfly_schedulers{region="eu",state="leader"}'
        values: 1x40
      - series: 'mayfly_schedulers{region="eu",state="follower"}'
        values: 2x10 1x30
      - series: 'mayfly_raft_voters{region="eu"}'
        values: 3x40
    alert_rule_test:
      - { alertname: MayflyQuorumAtRisk, eval_time: 10m }
      - alertname: MayflyQuorumAtRisk
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "eu has a scheduler that the leader does not hear"
              description: "`mayfly node list` names it. Bring it back, or replace it."

  - interval: 1m
    input_series:
      - series: 'mayfly_raft_term{region="eu",instance="s1"}'
        values: 2x10 3+1x30
    alert_rule_test:
      - { alertname: MayflyFrequentElections, eval_time: 10m }
      - alertname: MayflyFrequentElections
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "eu keeps electing leaders"
              description: "Look for a slow disk, a lossy network or too little CPU on its schedulers."

  - interval: 1m
    input_series:
      - series: 'mayfly_raft_lag_entries{region="eu"}'
        values: 1x10 20000x30
    alert_rule_test:
      - { alertname: MayflyReplicaBehind, eval_time: 10m }
      - alertname: MayflyReplicaBehind
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "A scheduler in eu is far behind"
              description: "Compare mayfly_raft_applied_index to find it."

  - interval: 1m
    input_series:
      - series: 'mayfly_raft_commit_seconds_bucket{region="eu",le="0.01"}'
        values: 0+100x10 1000x30
      - series: 'mayfly_raft_commit_seconds_bucket{region="eu",le="1"}'
        values: 0+100x40
      - series: 'mayfly_raft_commit_seconds_bucket{region="eu",le="+Inf"}'
        values: 0+100x40
    alert_rule_test:
      - { alertname: MayflySlowCommits, eval_time: 10m }
      - alertname: MayflySlowCommits
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "Commits in eu are slow, and every start waits for one"
              description: "Look at the schedulers' disks, and the network between them."

  - interval: 1m
    input_series:
      - series: 'mayfly_workers{region="eu",state="lost"}'
        values: 0x10 1x30
      - series: 'mayfly_workers{region="eu",state="ready"}'
        values: 3x40
    alert_rule_test:
      - { alertname: MayflyWorkerLost, eval_time: 10m }
      - alertname: MayflyWorkerLost
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "eu has lost a worker, and given up its work"
              description: "`mayfly node list` names it. Bring it back, or `mayfly node remove` it."

  - interval: 1m
    input_series:
      - series: 'mayfly_workers{region="eu",state="quarantined"}'
        values: 0x10 1x30
    alert_rule_test:
      - { alertname: MayflyWorkerQuarantined, eval_time: 10m }
      - alertname: MayflyWorkerQuarantined
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: critical }
            exp_annotations:
              summary: "A worker in eu is quarantined"
              description: "`mayfly audit` shows who did that, and what ran there."

  - interval: 1m
    input_series:
      - series: 'mayfly_queue_depth{region="eu"}'
        values: 50x40
      - series: 'mayfly_attempts_total{region="eu",outcome="exited"}'
        values: 0+10x10 100x30
    alert_rule_test:
      - { alertname: MayflyQueueStuck, eval_time: 10m }
      - alertname: MayflyQueueStuck
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "Work waits in eu, and none has ended lately"
              description: "Look for missing workers, a full quota, or sandboxes that hold all the room."

  - interval: 1m
    input_series:
      - series: 'mayfly_attempts_total{region="eu",outcome="exited"}'
        values: 0+100x40
      - series: 'mayfly_attempts_total{region="eu",outcome="infra_error"}'
        values: 0+1x10 30+20x30
    alert_rule_test:
      - { alertname: MayflyInfraErrors, eval_time: 10m }
      - alertname: MayflyInfraErrors
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: critical }
            exp_annotations:
              summary: "The fleet fails more than 5% of the attempts in eu"
              description: "The workers' logs give the cause."

  - interval: 1m
    input_series:
      - series: 'mayfly_pool_requests_total{region="eu",pool="hit"}'
        values: 0+10x40
      - series: 'mayfly_pool_requests_total{region="eu",pool="miss"}'
        values: 0+1x10 60+50x30
    alert_rule_test:
      - { alertname: MayflyPoolMisses, eval_time: 10m }
      - alertname: MayflyPoolMisses
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: info }
            exp_annotations:
              summary: "Most starts in eu find no warm VM"
              description: "Raise the workers' `pool`, or add workers."

  - interval: 1m
    input_series:
      - series: 'mayfly_disk_bytes{region="eu",instance="s1",space="free"}'
        values: 50x10 5x30
      - series: 'mayfly_disk_bytes{region="eu",instance="s1",space="total"}'
        values: 100x40
    alert_rule_test:
      - { alertname: MayflyDiskLow, eval_time: 10m }
      - alertname: MayflyDiskLow
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, instance: s1, severity: critical }
            exp_annotations:
              summary: "s1 has less than a tenth of its disk left"
              description: "Make room: a scheduler stops when its disk is full."

  - interval: 1m
    input_series:
      - series: 'mayfly_certificate_expiry_timestamp_seconds{region="eu",instance="s1",certificate="public"}'
        values: 1210800x40
    alert_rule_test:
      - { alertname: MayflyCertificateExpiring, eval_time: 10m }
      - alertname: MayflyCertificateExpiring
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, instance: s1, certificate: public, severity: warning }
            exp_annotations:
              summary: "The public certificate of s1 has less than 14 days left"
              description: "Renew a public one and reload. A node's renews itself while it can reach a scheduler; with a certificate-lifetime under 21 days, lower this rule's limit."

  - interval: 1m
    input_series:
      - series: 'mayfly_tripwires_total{region="eu",tripwire="outbound"}'
        values: 0+5x40
      - series: 'mayfly_tripwires_total{region="eu",tripwire="host-mount"}'
        values: 0x35 1x5
    alert_rule_test:
      - { alertname: MayflyTripwire, eval_time: 10m }
      - alertname: MayflyTripwire
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, tripwire: host-mount, severity: critical }
            exp_annotations:
              summary: "A VM in eu has set off host-mount"
              description: "`mayfly audit` names the task and its tenant."

  - interval: 1m
    input_series:
      - series: 'mayfly_rollout{region="eu",state="running"}'
        values: 1x10 0x30
      - series: 'mayfly_rollout{region="eu",state="halted"}'
        values: 0x10 1x30
    alert_rule_test:
      - { alertname: MayflyRolloutFailed, eval_time: 10m }
      - alertname: MayflyRolloutFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, state: halted, severity: warning }
            exp_annotations:
              summary: "A rollout in eu is halted"
              description: "`mayfly rollout status` gives the reason."

  - interval: 1m
    input_series:
      - series: 'mayfly_rollout{region="eu",state="running"}'
        values: 1x10 0x30
      - series: 'mayfly_rollout{region="eu",state="rolled_back"}'
        values: 0x10 1x30
    alert_rule_test:
      - { alertname: MayflyRolloutRolledBack, eval_time: 10m }
      - alertname: MayflyRolloutRolledBack
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: warning }
            exp_annotations:
              summary: "A rollout in eu was rolled back in the last hour"
              description: "Its workers run the earlier version. `mayfly rollout status` gives the reason."

  - interval: 1m
    input_series:
      - series: 'mayfly_region_reachable{region="eu",instance="s1",peer="us"}'
        values: 0x40
      - series: 'mayfly_region_reachable{region="eu",instance="s2",peer="us"}'
        values: 1x10 0x30
    alert_rule_test:
      - { alertname: MayflyRegionUnreachable, eval_time: 10m }
      - alertname: MayflyRegionUnreachable
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, peer: us, severity: critical }
            exp_annotations:
              summary: "No scheduler in eu reaches us"
              description: "`mayfly region list` gives the cause. Until it is back, changes to keys do not cross."

  - interval: 1m
    input_series:
      - series: 'mayfly_otlp_failures_total{region="eu",signal="traces"}'
        values: 0x10 1+1x30
    alert_rule_test:
      - { alertname: MayflyCollectorFailing, eval_time: 10m }
      - alertname: MayflyCollectorFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { region: eu, severity: info }
            exp_annotations:
              summary: "Telemetry from eu is being dropped"
              description: "Look at the OTLP collector. Tasks are not affected."
