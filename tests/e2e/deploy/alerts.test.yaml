# For `promtool test rules`. Each check lists all alerts that are firing.
rule_files: [../../../deploy/monitoring/alerts.yaml]
evaluation_interval: 1m

tests:
  - name: a sidecar is stale after two minutes, and not after a short gap
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_snapshot_age_seconds{instance="a"}', values: 0+60x9 }
      - { series: 'sidegate_snapshot_age_seconds{instance="b"}', values: 0 10 70 0x9 }
    promql_expr_test:
      - eval_time: 2m
        expr: &firing count by (alertname, instance, bound, upstream) (ALERTS{alertstate="firing"})
        exp_samples: []
      - eval_time: 3m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateSidecarStale", instance="a"}', value: 1 }

  - name: a sidecar that never had a snapshot has no age, and is not ready
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_ready{instance="a"}', values: 0x9 }
      - { series: 'sidegate_ready{instance="b"}', values: 0 0 1x9 }
    promql_expr_test:
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateSidecarNotReady", instance="a"}', value: 1 }

  - name: a sidecar's full table fires and ends, and a client's bound does not
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_bound_reached_total{instance="a", bound="limit_keys"}', values: 0 0 7x20 }
      - { series: 'sidegate_bound_reached_total{instance="a", bound="header_size"}', values: 0+9x20 }
    promql_expr_test:
      - eval_time: 1m
        expr: *firing
        exp_samples: []
      - eval_time: 2m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateSidecarTableFull", instance="a", bound="limit_keys"}', value: 1 }
      - eval_time: 15m
        expr: *firing
        exp_samples: []

  - name: a control plane's full table fires from its first count
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_control_bound_reached_total{instance="a", bound="auto_bans"}', values: 0 0 1x15 2x5 }
      - { series: 'sidegate_control_bound_reached_total{instance="a", bound="traffic"}', values: 1+9x25 }
    promql_expr_test:
      - eval_time: 2m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateControlTableFull", instance="a", bound="auto_bans"}', value: 1 }
      - eval_time: 15m
        expr: *firing
        exp_samples: []
      - eval_time: 19m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateControlTableFull", instance="a", bound="auto_bans"}', value: 1 }

  - name: an upstream is down when all sidecars agree
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_upstream_up{instance="a", upstream="x"}', values: 0x9 }
      - { series: 'sidegate_upstream_up{instance="b", upstream="x"}', values: 1x3 0x5 }
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateUpstreamDown", upstream="x"}', value: 1 }

  - name: failures count, and refusals do not
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_requests_total{instance="a", decision="forwarded"}', values: 0+90x9 }
      - { series: 'sidegate_requests_total{instance="a", decision="failed"}', values: 0+10x9 }
      - { series: 'sidegate_requests_total{instance="b", decision="banned"}', values: 0+99x9 }
      - { series: 'sidegate_requests_total{instance="b", decision="failed"}', values: 0+1x9 }
    promql_expr_test:
      - eval_time: 7m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateRequestsFailing", instance="a"}', value: 1 }

  - name: a lasting problem fires on either plane
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_problems{instance="a"}', values: 1x15 }
      - { series: 'sidegate_control_problems{instance="c"}', values: 2x15 }
    promql_expr_test:
      - eval_time: 9m
        expr: *firing
        exp_samples: []
      - eval_time: 10m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateProblem", instance="a"}', value: 1 }
          - { labels: '{alertname="SidegateProblem", instance="c"}', value: 1 }

  - name: a standby and a takeover are quiet, and two standbys are not
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="a"}', values: 1 1 0 0 0 0 0 0 }
      - { series: 'sidegate_control_active{instance="b"}', values: 0 0 0 1 1 0 0 0 }
    promql_expr_test:
      - eval_time: 2m
        expr: *firing
        exp_samples: []
      - eval_time: 4m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateNoActiveControlPlane"}', value: 1 }

  - name: control planes that are all gone are not active
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="a"}', values: 1 1 stale }
    promql_expr_test:
      - eval_time: 3m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateNoActiveControlPlane"}', value: 1 }

  - name: two control planes are active
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_control_active{instance="a"}', values: 1x9 }
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateSeveralActiveControlPlanes"}', value: 1 }

  - name: a killed pod lags too briefly to fire
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_control_sidecars_lagging{instance="c"}', values: 1x5 0 1x15 }
    promql_expr_test:
      - eval_time: 11m
        expr: *firing
        exp_samples: []
      - eval_time: 17m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateSidecarsLagging"}', value: 1 }

  - name: a held set fires once for the active control plane and its standby
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_control_sets_on_hold{instance="a"}', values: 0 1x6 0 }
      - { series: 'sidegate_control_sets_on_hold{instance="c"}', values: 0 1x6 0 }
    promql_expr_test:
      - eval_time: 5m
        expr: *firing
        exp_samples: []
      - eval_time: 6m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateSetOnHold"}', value: 1 }
      - eval_time: 8m
        expr: *firing
        exp_samples: []

  - name: a certificate with less than a week left is named, on either plane
    interval: 1m
    input_series:
      - { series: 'sidegate_control_active{instance="c"}', values: 1x30 }
      - { series: 'sidegate_certificate_expiry_seconds{instance="a", file="a.crt"}', values: 500000x30 }
      - { series: 'sidegate_certificate_expiry_seconds{instance="b", file="b.crt"}', values: 700000x30 }
      - { series: 'sidegate_control_certificate_expiry_seconds{instance="c", file="c.crt"}', values: 0x30 }
    promql_expr_test:
      - eval_time: 11m
        expr: *firing
        exp_samples:
          - { labels: '{alertname="SidegateCertificateExpiring", instance="a"}', value: 1 }
          - { labels: '{alertname="SidegateCertificateExpiring", instance="c"}', value: 1 }
