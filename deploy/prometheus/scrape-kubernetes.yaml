# A Prometheus configuration for deploy/kubernetes, in the namespace `default`.
rule_files: [alerts.yaml]
scrape_configs:
  - job_name: chargefed
    authorization:
      credentials_file: dashboard.token
    dns_sd_configs:
      - names: [chargefed-metrics.default.svc.cluster.local]
        type: A
        port: 8472
