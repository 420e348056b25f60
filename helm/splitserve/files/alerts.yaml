# A Prometheus rule file. The chart narrows each matcher on `namespace` to its own release.
groups:
  - name: splitserve
    rules:
      - alert: SplitserveNoRouter
        expr: absent(splitserve_workers{namespace=~".*"})
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: No router is being scraped.
      - alert: SplitserveNoDecodeWorker
        expr: max by (namespace, model) (splitserve_workers{namespace=~".*", role="decode", state="ready"}) == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.model }} has no ready decode worker. The router's /health says why."
      - alert: SplitserveWorkerDead
        expr: max by (namespace, model, role) (splitserve_workers{namespace=~".*", state="dead"}) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "A {{ $labels.role }} worker of {{ $labels.model }} does not answer. See /v1/workers."
      - alert: SplitserveRequestsFail
        expr: >-
          sum by (namespace, model) (rate(splitserve_requests_total{namespace=~".*", outcome="failed"}[5m]))
          / sum by (namespace, model) (rate(splitserve_requests_total{namespace=~".*"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $value | humanizePercentage }} of the requests to {{ $labels.model }} fail. The router logs each."
      - alert: SplitserveOverloaded
        expr: >-
          sum by (namespace) (rate(splitserve_rejections_total{namespace=~".*", reason="overloaded"}[5m]))
          / sum by (namespace) (rate(splitserve_requests_total{namespace=~".*"}[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value | humanizePercentage }} of requests get 429. Add workers, or raise --max-queue or --max-requests."
      - alert: SplitserveSlowFirstToken
        expr: >-
          histogram_quantile(0.95, sum by (namespace, model, le)
          (rate(splitserve_time_to_first_token_seconds_bucket{namespace=~".*"}[5m]))) > 10
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "1 in 20 requests to {{ $labels.model }} waits over 10 s for a token. The dashboard shows in which stage."
      - alert: SplitserveFailovers
        expr: sum by (namespace, model) (increase(splitserve_failovers_total{namespace=~".*"}[10m])) > 0
        for: 20m
        labels: {severity: warning}
        annotations:
          summary: "Requests to {{ $labels.model }} keep losing their decode workers."
      - alert: SplitserveHandoffsFail
        expr: sum by (namespace, model) (increase(splitserve_worker_handoff_failures_total{namespace=~".*"}[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Handoffs of {{ $labels.model }} keep failing. The decode workers log why."
      - alert: SplitserveKvCacheFull
        expr: splitserve_worker_kv_blocks_held{namespace=~".*"} / splitserve_worker_kv_blocks{namespace=~".*"} > 0.95
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.worker }} is out of KV blocks, so requests wait or are preempted."
      - alert: SplitserveCorruptTransfer
        expr: increase(splitserve_worker_checksum_mismatches_total{namespace=~".*"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.worker }} read pages that did not match their checksums."
