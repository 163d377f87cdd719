# Every daemon needs `metrics-listen` on an address that Prometheus can reach.
# The rules and the dashboard rely on the jobs' names, and on a `region` for each target.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: mayfly-scheduler
    static_configs:
      - targets: ["10.0.0.1:7074", "10.0.0.2:7074", "10.0.0.3:7074"]
        labels:
          region: home
  - job_name: mayfly-worker
    static_configs:
      - targets: ["10.0.1.1:7075"]
        labels:
          region: home
