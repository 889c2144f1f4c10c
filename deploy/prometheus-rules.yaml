# Alerts for darkserve. Add this file to Prometheus's rule_files, and call the scrape job darkserve.
groups:
  - name: darkserve
    rules:
      - alert: DarkserveDown
        expr: up{job="darkserve"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot be scraped. It is down, or Prometheus lacks its key."

      - alert: DarkserveNotReady
        expr: darkserve_ready == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has no ready engine on {{ $labels.device }}."

      - alert: DarkserveErrors
        expr: |
          sum by (instance) (rate(darkserve_requests_total{status=~"5..", route!~"/readyz|/healthz"}[5m]))
            / sum by (instance) (rate(darkserve_requests_total{route!~"/readyz|/healthz|/metrics"}[5m])) > 0.01
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} fails {{ $value | humanizePercentage }} of its requests."

      - alert: DarkserveOverloaded
        expr: |
          sum by (instance, model) (rate(darkserve_requests_total{status="429"}[5m]))
            / sum by (instance, model) (rate(darkserve_requests_total[5m])) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} refuses {{ $value | humanizePercentage }} of the requests for {{ $labels.model }}."

      - alert: DarkserveSlow
        expr: |
          histogram_quantile(0.99, sum by (instance, model, le) (rate(darkserve_request_seconds_bucket{model!=""}[5m]))) > 1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The 99th percentile of {{ $labels.model }} on {{ $labels.instance }} is {{ $value | humanizeDuration }}."

      # A counter appears at its first event, which increase() cannot see. So these also look for a new series.
      - alert: DarkserveRestarted
        expr: |
          increase(darkserve_restarts_total[15m]) > 0
            or (darkserve_restarts_total unless darkserve_restarts_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has restarted a process: {{ $labels.process }}. Its log says why."

      - alert: DarkserveReloadRefused
        expr: |
          increase(darkserve_reloads_total{outcome="refused"}[15m]) > 0
            or (darkserve_reloads_total{outcome="refused"} unless darkserve_reloads_total offset 15m)
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} has refused a model's files. /models says why."
