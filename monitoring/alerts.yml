# Prometheus alert rules for Hedgerow's metrics. List this file under `rule_files`.
# `job` is the service that makes the calls. docs/on-call.md says what to do about each alert.
groups:
  - name: hedgerow
    rules:
      - alert: HedgerowCallsFailing
        # By what the last attempt met, and not by the stop reason: an outage can outlast a deadline too.
        # Timeouts and rate limits have alerts of their own.
        expr: |
          sum by (job, hedgerow_target) (rate(hedgerow_give_ups_total{
            hedgerow_call_stop_reason!="cancelled",
            error_type!~"DEADLINE_EXCEEDED|504|.*(Deadline|Timeout).*|RESOURCE_EXHAUSTED|429|rate_limited"
          }[5m]))
          / sum by (job, hedgerow_target) (rate(hedgerow_call_duration_seconds_count[5m]))
          > 0.05
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls from {{ $labels.job }} to {{ $labels.hedgerow_target }} fail"

      - alert: HedgerowCallsTimingOut
        # A call's or an attempt's time ran out here, or else the server said that it had there.
        expr: |
          sum by (job, hedgerow_target) (
            rate(hedgerow_give_ups_total{error_type=~"DEADLINE_EXCEEDED|504|.*(Deadline|Timeout).*"}[5m])
          )
          / sum by (job, hedgerow_target) (rate(hedgerow_call_duration_seconds_count[5m]))
          > 0.05
        for: 2m
        labels:
          severity: critical
        annotations:
          summary: "{{ $value | humanizePercentage }} of the calls from {{ $labels.job }} to {{ $labels.hedgerow_target }} run out of time"

      - alert: HedgerowRateLimited
        # By attempts, since calls that wait their turn and then succeed are slowed too.
        expr: |
          sum by (job, hedgerow_target) (
            rate(hedgerow_attempt_duration_seconds_count{error_type=~"RESOURCE_EXHAUSTED|429|rate_limited"}[5m])
          )
          / sum by (job, hedgerow_target) (rate(hedgerow_attempt_duration_seconds_count[5m]))
          > 0.05
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.hedgerow_target }} rate limits {{ $value | humanizePercentage }} of the attempts from {{ $labels.job }}"

      - alert: HedgerowReplicaSlow
        # By the time spent for each answer, since a slow replica gets too few attempts for a percentile.
        # An attempt that was cancelled or cut off adds time and no answer, so a hedge hides nothing.
        # No answers count as one. Failures do not make another replica look fast.
        expr: |
          (
            sum by (job, hedgerow_target, hedgerow_operation, hedgerow_replica) (increase(hedgerow_attempt_duration_seconds_sum[5m]))
            / (
              sum by (job, hedgerow_target, hedgerow_operation, hedgerow_replica) (
                increase(hedgerow_attempt_duration_seconds_count{hedgerow_attempt_outcome!="cancelled", hedgerow_deadline_source=""}[5m])
              ) > 1
              or group by (job, hedgerow_target, hedgerow_operation, hedgerow_replica) (hedgerow_attempt_duration_seconds_count)
            )
            > 0.2
          )
          > on (job, hedgerow_target, hedgerow_operation) group_left ()
          5 * min by (job, hedgerow_target, hedgerow_operation) (
            sum by (job, hedgerow_target, hedgerow_operation, hedgerow_replica) (rate(hedgerow_attempt_duration_seconds_sum[5m]))
            / sum by (job, hedgerow_target, hedgerow_operation, hedgerow_replica) (rate(hedgerow_attempt_duration_seconds_count{hedgerow_attempt_outcome="ok"}[5m]))
          )
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "Replica {{ $labels.hedgerow_replica }} of {{ $labels.hedgerow_target }} takes {{ $value | humanizeDuration }} for each answer to {{ $labels.hedgerow_operation }}, over five times the fastest"

      - alert: HedgerowReplicaLeftOut
        # Most of a job's processes avoid it. If they avoid every replica, that is an outage.
        # A job that hardly calls has only old news.
        expr: |
          avg by (job, hedgerow_target, hedgerow_replica) (
            max without (hedgerow_replica_reason) (hedgerow_replica_left_out)
          ) > 0.5
          and on (job, hedgerow_target)
          avg by (job, hedgerow_target, hedgerow_replica) (
            max without (hedgerow_replica_reason) (hedgerow_replica_left_out)
          ) <= 0.5
          and on (job, hedgerow_target)
          sum by (job, hedgerow_target) (rate(hedgerow_call_duration_seconds_count[5m])) > 0.1
        for: 2m
        labels:
          severity: warning
        annotations:
          summary: "{{ $labels.job }} is avoiding replica {{ $labels.hedgerow_replica }} of {{ $labels.hedgerow_target }}"
