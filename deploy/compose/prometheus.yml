global:
  scrape_interval: 5s
  evaluation_interval: 15s

rule_files: [alerts.yml]

# The alerts and the dashboard know these two job names.
scrape_configs:
  - job_name: tallygrid-node
    static_configs:
      - targets: [node-1:7400, node-2:7400, node-3:7400]
    scheme: https
    tls_config: {ca_file: tallygrid/ca.pem}
    authorization: {credentials_file: tallygrid/read.token}
  - job_name: tallygrid-service
    static_configs:
      - targets: [ingest:7400, enrichment:7400, analysis:7400, router:7400, writer-1:7400, writer-2:7400]
    scheme: https
    tls_config: {ca_file: tallygrid/ca.pem}
    authorization: {credentials_file: tallygrid/read.token}
