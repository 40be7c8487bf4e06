global:
  scrape_interval: 15s
  evaluation_interval: 15s

rule_files: [rules.yml]

scrape_configs:
  - job_name: keel
    authorization:
      credentials_file: /run/secrets/keel_api_key
    static_configs:
      - targets: ["keel:8000"] # scrape each server directly, not through a load balancer
