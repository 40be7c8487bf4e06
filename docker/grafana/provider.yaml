apiVersion: 1
providers:
  - name: Keel
    type: file
    options:
      path: /etc/grafana/dashboards
