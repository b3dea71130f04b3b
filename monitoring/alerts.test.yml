# promtool test rules alerts.test.yml
# Each alert is quiet while all is well, and fires once its trouble has lasted.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - { series: 'keepwarm_leader', values: 1 1 0x60 }
    alert_rule_test:
      - { alertname: KeepwarmHasNoLeader, eval_time: 1m }
      - alertname: KeepwarmHasNoLeader
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: No keepwarm instance leads, so nothing renews the keys. Run systemctl status keepwarm.
  - interval: 1m
    input_series:
      - { series: 'up{job="keepwarm",instance="a"}', values: 1 1 0x60 }
    alert_rule_test:
      - { alertname: KeepwarmDown, eval_time: 1m }
      - alertname: KeepwarmDown
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, job: keepwarm, instance: a }
            exp_annotations:
              summary: keepwarm on a does not answer. Run systemctl status keepwarm.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_stalled', values: 0 0 1x60 }
    alert_rule_test:
      - { alertname: KeepwarmStalled, eval_time: 1m }
      - alertname: KeepwarmStalled
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: The scheduler has stopped making progress. Restart keepwarm.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_keys_lapsing{instance="a",cache="product"}', values: 0 0 9x60 }
      - { series: 'keepwarm_leader{instance="a"}', values: 1x62 }
      - { series: 'keepwarm_keys_lapsing{instance="b",cache="product"}', values: 9x62 }
      - { series: 'keepwarm_leader{instance="b"}', values: 0x62 }
    alert_rule_test:
      - { alertname: KeepwarmKeysAboutToLapse, eval_time: 1m }
      - alertname: KeepwarmKeysAboutToLapse
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, instance: a, cache: product }
            exp_annotations:
              summary: Keys of cache product will expire unless they are read soon. Run keepwarm status.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_lapses_total{cache="product"}', values: 4 4 5+1x60 }
    alert_rule_test:
      - { alertname: KeepwarmKeysLapsed, eval_time: 1m }
      - alertname: KeepwarmKeysLapsed
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, cache: product }
            exp_annotations:
              summary: Kept keys of cache product have expired. Run keepwarm status.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_cache_held{cache="product"}', values: 0 0 1x60 }
    alert_rule_test:
      - { alertname: KeepwarmCacheHeld, eval_time: 1m }
      - alertname: KeepwarmCacheHeld
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, cache: product }
            exp_annotations:
              summary: Cache product is held, and nothing is written to it. Run keepwarm status.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_cache_failing{cache="product"}', values: 0 0 1x60 }
    alert_rule_test:
      - { alertname: KeepwarmCacheFailing, eval_time: 1m }
      - alertname: KeepwarmCacheFailing
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, cache: product }
            exp_annotations:
              summary: Cache product cannot be refreshed, and its values are kept only up to max_stale. Run keepwarm status.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_source_needed_rate{source="shop"}', values: 1900 1900 2100x60 }
      - { series: 'keepwarm_source_budget{source="shop"}', values: 2000x62 }
    alert_rule_test:
      - { alertname: KeepwarmBudgetTooSmall, eval_time: 1m }
      - alertname: KeepwarmBudgetTooSmall
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical, source: shop }
            exp_annotations:
              summary: The budget of source shop cannot keep up. Raise its rate, or lengthen ttl.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_redis_up', values: 1 1 0x60 }
    alert_rule_test:
      - { alertname: KeepwarmRedisUnreachable, eval_time: 1m }
      - alertname: KeepwarmRedisUnreachable
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: keepwarm cannot reach Redis.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_kept_share', values: 1 1 0.6x60 }
    alert_rule_test:
      - { alertname: KeepwarmRedisFull, eval_time: 1m }
      - alertname: KeepwarmRedisFull
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: critical }
            exp_annotations:
              summary: Redis is full, and the coldest keys are let go. Raise maxmemory.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_reload_ok', values: 1 1 0x60 }
    alert_rule_test:
      - { alertname: KeepwarmReloadFailed, eval_time: 1m }
      - alertname: KeepwarmReloadFailed
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning }
            exp_annotations:
              summary: The files on disk were not applied, and the last good plan is in force. Run keepwarm check.
  - interval: 1m
    input_series:
      - { series: 'keepwarm_rule_paused{rule="sale"}', values: 0 0 1x60 }
    alert_rule_test:
      - { alertname: KeepwarmLeftPaused, eval_time: 1m }
      - alertname: KeepwarmLeftPaused
        eval_time: 40m
        exp_alerts:
          - exp_labels: { severity: warning, rule: sale }
            exp_annotations:
              summary: sale is still paused, and its keys lapse at max_stale. Run keepwarm resume.
