# promtool test rules tests/deploy/rules_test.yml
# Each case has instances for which the alert must fire, and instances for which it must not.
rule_files: [../../docker/prometheus/rules.yml]
evaluation_interval: 1m

tests:
  - name: down
    interval: 1m
    input_series:
      - {series: 'up{job="keel",instance="unreachable"}', values: 1 0x10}
      - {series: 'up{job="keel",instance="healthy"}', values: 1x11}
      - {series: 'up{job="other",instance="other-job"}', values: 0x11}
      - {series: 'keel_engine_up{job="keel",instance="dead"}', values: 1 0x10}
      - {series: 'keel_engine_up{job="keel",instance="reloaded"}', values: 1x7 0 0 0 1}
    alert_rule_test:
      - alertname: KeelDown
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, job: keel, instance: unreachable}
            exp_annotations: {summary: "unreachable has no engine, or cannot be scraped"}
          - exp_labels: {severity: critical, job: keel, instance: dead}
            exp_annotations: {summary: "dead has no engine, or cannot be scraped"}

  - name: restarts
    interval: 1m
    input_series:
      - {series: 'keel_engine_restarts_total{instance="crashed"}', values: 0x5 1x30}
      - {series: 'keel_engine_restarts_total{instance="old-increase"}', values: 3x36}
      - {series: 'keel_audio_seconds_total{instance="looping"}', values: 0+9x2 0+9x2 0+9x30}
      - {series: 'keel_audio_seconds_total{instance="upgraded"}', values: 0+9x5 0+9x30}
    alert_rule_test:
      - alertname: KeelRestarting
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: crashed}
            exp_annotations: {summary: crashed has restarted; its log says why}
          - exp_labels: {severity: warning, instance: looping}
            exp_annotations: {summary: looping has restarted; its log says why}
      - {alertname: KeelRestarting, eval_time: 30m}

  - name: memory growth
    interval: 5m # 288 samples are a day
    input_series:
      - series: keel_process_rss_bytes{instance="leaky",process="engine"}
        values: 3e9x576
      - series: keel_process_rss_bytes{instance="leaky",process="front-end-0"}
        values: 1e8+1.5e6x576
      - series: keel_device_memory_bytes{instance="leaky",kind="workspace"}
        values: 1e9+1.5e6x576
      - series: keel_process_rss_bytes{instance="daily-cycle",process="engine"}
        values: 3e9+1e7x143 4.44e9-1e7x143 3e9+1e7x143 4.44e9-1e7x144
      - series: keel_device_memory_bytes{instance="graphs-rebuilt",kind="graphs"}
        values: 0x200 2e9x376
    alert_rule_test:
      - alertname: KeelMemoryCreep
        eval_time: 26h
        exp_alerts: &leaks
          - exp_labels: {severity: warning, instance: leaky, memory: host}
            exp_annotations: {summary: leaky keeps taking more host memory}
          - exp_labels: {severity: warning, instance: leaky, memory: device}
            exp_annotations: {summary: leaky keeps taking more device memory}
      - {alertname: KeelMemoryCreep, eval_time: 18h}
      - {alertname: KeelMemoryCreep, eval_time: 40h, exp_alerts: *leaks}
      - {alertname: KeelMemoryCreep, eval_time: 42h, exp_alerts: *leaks}

  - name: retries
    interval: 1m
    input_series:
      - {series: 'keel_allocation_retries_total{instance="low-memory"}', values: 0x5 2x30}
      - {series: 'keel_allocation_retries_total{instance="old-increase"}', values: 7x36}
    alert_rule_test:
      - alertname: KeelAllocationRetries
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: low-memory}
            exp_annotations: {summary: "low-memory ran short of memory; is its device shared?"}
      - {alertname: KeelAllocationRetries, eval_time: 30m}

  - name: latency
    interval: 30s
    input_series:
      - {series: 'keel_stream_lag_seconds_bucket{instance="slow",le="0.5"}', values: 0+950x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="slow",le="1"}', values: 0+1000x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="slow",le="+Inf"}', values: 0+1000x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="healthy",le="0.5"}', values: 0+995x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="healthy",le="1"}', values: 0+1000x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="healthy",le="+Inf"}', values: 0+1000x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="idle",le="0.5"}', values: 0x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="idle",le="1"}', values: 9x20}
      - {series: 'keel_stream_lag_seconds_bucket{instance="idle",le="+Inf"}', values: 9x20}
    alert_rule_test:
      - {alertname: KeelLagging, eval_time: 4m}
      - alertname: KeelLagging
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: slow}
            exp_annotations: {summary: slow is falling behind its live streams}

  - name: rejected requests
    interval: 30s
    input_series:
      - {series: 'keel_refusals_total{instance="full"}', values: 0+5x20}
      - {series: 'keel_refusals_total{instance="one-burst"}', values: 0x18 500x2}
    alert_rule_test:
      - alertname: KeelFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: warning, instance: full}
            exp_annotations: {summary: full is turning clients away}

  - name: utilisation for the autoscaler
    interval: 1m
    input_series:
      - {series: 'keel_streams_limit{pod="between-turns"}', values: 100x10}
      - {series: 'keel_streams_active{pod="between-turns"}', values: 75x10}
      - {series: 'keel_slots_total{pod="between-turns",pool="live"}', values: 100x10}
      - {series: 'keel_slots_in_use{pod="between-turns",pool="live"}', values: 10x10}
      - {series: 'keel_streams_limit{pod="many-files"}', values: 100x10}
      - {series: 'keel_streams_active{pod="many-files"}', values: 0x10}
      - {series: 'keel_slots_total{pod="many-files",pool="files"}', values: 8x10}
      - {series: 'keel_slots_in_use{pod="many-files",pool="files"}', values: 7x10}
      - {series: 'keel_slots_total{pod="one-file",pool="files"}', values: 8x10}
      - {series: 'keel_slots_in_use{pod="one-file",pool="files"}', values: 0x9 8}
    promql_expr_test:
      - expr: keel:use:ratio > 0.25
        eval_time: 10m
        exp_samples:
          - {labels: 'keel:use:ratio{pod="between-turns"}', value: 0.75}
          - {labels: 'keel:use:ratio{pod="many-files"}', value: 0.875}
