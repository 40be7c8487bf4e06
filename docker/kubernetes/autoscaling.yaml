# Needs the Prometheus Operator with ../prometheus/rules.yml loaded, and prometheus-adapter with
# adapter-values.yaml.
apiVersion: monitoring.coreos.com/v1
kind: PodMonitor
metadata:
  name: keel
spec:
  jobLabel: app
  selector:
    matchLabels: {app: keel}
  podMetricsEndpoints:
    - port: http
      interval: 15s
      authorization:
        credentials: {name: keel, key: api-key}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: keel
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: keel}
  minReplicas: 2
  maxReplicas: 8
  metrics:
    - type: Pods
      pods:
        metric: {name: keel_use}
        target: {type: AverageValue, averageValue: 700m}
  behavior:
    scaleDown: # this closes a pod's live streams, so delay it and remove one pod at a time
      stabilizationWindowSeconds: 1800
      policies:
        - {type: Pods, value: 1, periodSeconds: 600}
