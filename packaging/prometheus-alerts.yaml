# Add it to `rule_files` in Prometheus. docs/operating.md lists the metrics.
groups:
  - name: forebay
    rules:
      - alert: ForebayDown
        expr: up{job="forebay"} == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} does not answer, and its disk may hold the only copy of messages"
      - alert: ForebayConsumerHalted
        expr: forebay_consumer_halted == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.consumer }} is halted on {{ $labels.instance }}; `forebay status` says why"
      - alert: ForebayMessagesLost
        expr: increase(forebay_lost_total[15m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "A repair has given up messages of {{ $labels.consumer }} on {{ $labels.instance }}"
      - alert: ForebaySourceDisconnected
        expr: forebay_source_connected == 0 and forebay_consumer_running == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} takes no messages on {{ $labels.instance }}"
      - alert: ForebayLagGrowing
        expr: forebay_source_lag > 10000 and deriv(forebay_source_lag[10m]) > 0
        for: 15m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} is falling behind its broker on {{ $labels.instance }}"
      - alert: ForebayTargetPaused
        expr: forebay_target_paused == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} cannot deliver to {{ $labels.target }} on {{ $labels.instance }}"
      # Raise it above the longest `ttl` of a batch.
      - alert: ForebayDeliveryLate
        expr: forebay_oldest_pending_age_seconds > 900
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "Messages for {{ $labels.target }} have waited for over 15 minutes on {{ $labels.instance }}"
      - alert: ForebayDeadLetters
        expr: delta(forebay_dead_letters[15m]) > 0 or increase(forebay_forwarded_total[15m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.consumer }} has new dead letters for {{ $labels.target }} on {{ $labels.instance }}"
      - alert: ForebayNewNotice
        expr: delta(forebay_notices[15m]) > 0
        labels: { severity: info }
        annotations:
          summary: "{{ $labels.consumer }} has a new notice on {{ $labels.instance }}; see `forebay status`"
