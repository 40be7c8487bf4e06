groups:
  - name: keel
    rules:
      # Server utilisation. Streams are counted because a stream between turns reserves a slot
      # without using it. Slots are averaged because one long file can briefly fill a pool.
      - record: keel:use:ratio
        expr: |
          max without (pool) (
            keel_streams_active / keel_streams_limit
            or avg_over_time(keel_slots_in_use[5m]) / keel_slots_total
          )

      - record: keel:memory:bytes
        expr: sum without (process) (keel_process_rss_bytes)
        labels: {memory: host}

      - record: keel:memory:bytes
        expr: sum without (kind) (keel_device_memory_bytes)
        labels: {memory: device}

      - alert: KeelDown
        expr: up{job="keel"} == 0 or keel_engine_up == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no engine, or cannot be scraped"

      # A restart of the whole server appears only as a counter reset. One reset may be an upgrade.
      - alert: KeelRestarting
        expr: |
          increase(keel_engine_restarts_total[15m]) > 0
          or resets(keel_audio_seconds_total[15m]) > 1
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted; its log says why"

      # Compares 6 h minima to ignore peaks. `for` exceeds the rising phase of a daily load cycle.
      - alert: KeelMemoryCreep
        expr: |
          min_over_time(keel:memory:bytes[6h])
          - min_over_time(keel:memory:bytes[6h] offset 6h) > 64 * 2^20
        for: 15h
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps taking more {{ $labels.memory }} memory"

      - alert: KeelAllocationRetries
        expr: increase(keel_allocation_retries_total[15m]) > 0
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} ran short of memory; is its device shared?"

      - alert: KeelLagging
        expr: histogram_quantile(0.99, rate(keel_stream_lag_seconds_bucket[2m])) > 0.5
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is falling behind its live streams"

      - alert: KeelFull
        expr: rate(keel_refusals_total[2m]) > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} is turning clients away"
