# Keel on a CPU, with Prometheus and Grafana. Add `-f compose.cuda.yaml` for a GPU.
name: keel

services:
  keel:
    image: keel:cpu
    build:
      context: ..
      dockerfile: docker/Dockerfile
    environment:
      KEEL_API_KEY: ${KEEL_API_KEY:?choose the key that clients will send}
      KEEL_MODEL:
      KEEL_MAX_STREAMS:
      KEEL_MEMORY_LIMIT:
      HF_TOKEN:
    ports: ["127.0.0.1:8000:8000"]
    volumes: ["cache:/cache"]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]
    stop_grace_period: 35s # Keel drains for up to 25 s
    restart: unless-stopped

  prometheus:
    image: prom/prometheus:v3.5.0
    secrets: [keel_api_key]
    ports: ["127.0.0.1:9090:9090"]
    volumes:
      - ./prometheus:/etc/prometheus:ro
      - prometheus:/prometheus
    restart: unless-stopped

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_SECURITY_ADMIN_PASSWORD: ${GRAFANA_PASSWORD:?choose the password of the admin user}
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboards/keel.json
    ports: ["127.0.0.1:3000:3000"]
    volumes:
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/keel.yaml:ro
      - ./grafana/provider.yaml:/etc/grafana/provisioning/dashboards/keel.yaml:ro
      - ./grafana/dashboard.json:/etc/grafana/dashboards/keel.json:ro
      - grafana:/var/lib/grafana
    restart: unless-stopped

secrets:
  keel_api_key:
    environment: KEEL_API_KEY

volumes:
  cache:
  prometheus:
  grafana:
