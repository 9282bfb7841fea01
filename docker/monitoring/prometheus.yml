# For a coordinator on this machine that has --metrics 127.0.0.1:9464.
global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files:
  - alerts.yml

scrape_configs:
  - job_name: fedgant
    static_configs:
      - targets: ["127.0.0.1:9464"]
