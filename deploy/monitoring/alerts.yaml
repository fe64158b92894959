# Prometheus rules. They take the control planes of one job and namespace to be one group.
groups:
  - name: sidegate-sidecars
    rules:
      - alert: SidegateSidecarStale
        expr: sidegate_snapshot_age_seconds > 60
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} gets no new bans. Its log says why."
      - alert: SidegateSidecarNotReady
        expr: sidegate_ready == 0
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} is not ready. Its /readyz says why."
      # The other bounds are reached by one client's behaviour, and say nothing of the sidecar's size.
      - alert: SidegateSidecarTableFull
        expr: increase(sidegate_bound_reached_total{bound=~"connections|upstream_connections|file_descriptors|limit_keys|usage_report|access_log|session_report|owed_logouts"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has run out of room for {{ $labels.bound }}."
      - alert: SidegateUpstreamDown
        expr: max by (job, namespace, upstream) (sidegate_upstream_up) == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "No sidecar finds {{ $labels.upstream }} healthy."
      - alert: SidegateRequestsFailing
        expr: sum without (decision) (rate(sidegate_requests_total{decision=~"failed|not_ready"}[5m])) / sum without (decision) (rate(sidegate_requests_total[5m])) > 0.05
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.instance }} cannot serve over 5% of its requests."
      - alert: SidegateCertificateExpiring
        expr: (sidegate_certificate_expiry_seconds or sidegate_control_certificate_expiry_seconds) - time() < 7 * 86400
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.file }} on {{ $labels.instance }} has less than a week left."
      - alert: SidegateProblem
        expr: sidegate_problems > 0 or sidegate_control_problems > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has a problem, which `sidegate status` explains."

  - name: sidegate-control-planes
    rules:
      - alert: SidegateNoActiveControlPlane
        expr: max by (job, namespace) (sidegate_control_active) == 0 or absent(sidegate_control_active)
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: No control plane is active, so bans cannot change and new logins fail.
      - alert: SidegateSeveralActiveControlPlanes
        expr: sum by (job, namespace) (sidegate_control_active) > 1
        for: 5m
        labels: { severity: critical }
        annotations:
          summary: Several control planes are active. Give them the same Redis and prefix.
      # A sidecar that died without a goodbye lags for five minutes, and is then forgotten.
      - alert: SidegateSidecarsLagging
        expr: max by (job, namespace) (sidegate_control_sidecars_lagging) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: Some sidecars do not enforce the current version. `sidegate status` names them.
      - alert: SidegateSetOnHold
        expr: max by (job, namespace) (sidegate_control_sets_on_hold) > 0
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: Redis lost data, so a watched set lifts no bans. Write it again, or run `sidegate ban release`.
      # Estimated traffic statistics are no fault, and a stalled export is its reader's.
      - alert: SidegateControlTableFull
        expr: increase(sidegate_control_bound_reached_total{bound!~"traffic|export_timeout"}[10m]) > 0
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.instance }} has run out of room for {{ $labels.bound }}."
