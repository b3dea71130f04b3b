# Prometheus alert rules for keepwarm. They expect its scrape job to be named keepwarm.
groups:
  - name: keepwarm
    rules:
      - alert: KeepwarmHasNoLeader
        expr: absent(keepwarm_leader == 1)
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: No keepwarm instance leads, so nothing renews the keys. Run systemctl status keepwarm.
      - alert: KeepwarmDown
        expr: up{job="keepwarm"} == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: keepwarm on {{ $labels.instance }} does not answer. Run systemctl status keepwarm.
      - alert: KeepwarmStalled
        expr: keepwarm_stalled == 1
        labels: { severity: critical }
        annotations:
          summary: The scheduler has stopped making progress. Restart keepwarm.
      - alert: KeepwarmKeysAboutToLapse
        expr: keepwarm_keys_lapsing > 0 and on (instance) keepwarm_leader == 1
        for: 15s
        labels: { severity: critical }
        annotations:
          summary: Keys of cache {{ $labels.cache }} will expire unless they are read soon. Run keepwarm status.
      - alert: KeepwarmKeysLapsed
        expr: increase(keepwarm_lapses_total[5m]) > 0
        labels: { severity: warning }
        annotations:
          summary: Kept keys of cache {{ $labels.cache }} have expired. Run keepwarm status.
      - alert: KeepwarmCacheHeld
        expr: keepwarm_cache_held == 1
        labels: { severity: critical }
        annotations:
          summary: Cache {{ $labels.cache }} is held, and nothing is written to it. Run keepwarm status.
      - alert: KeepwarmCacheFailing
        expr: keepwarm_cache_failing == 1
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: Cache {{ $labels.cache }} cannot be refreshed, and its values are kept only up to max_stale. Run keepwarm status.
      - alert: KeepwarmBudgetTooSmall
        expr: keepwarm_source_needed_rate > keepwarm_source_budget
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: The budget of source {{ $labels.source }} cannot keep up. Raise its rate, or lengthen ttl.
      - alert: KeepwarmRedisUnreachable
        expr: keepwarm_redis_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: keepwarm cannot reach Redis.
      - alert: KeepwarmRedisFull
        expr: keepwarm_kept_share < 1
        labels: { severity: critical }
        annotations:
          summary: Redis is full, and the coldest keys are let go. Raise maxmemory.
      - alert: KeepwarmReloadFailed
        expr: keepwarm_reload_ok == 0
        for: 1m
        labels: { severity: warning }
        annotations:
          summary: The files on disk were not applied, and the last good plan is in force. Run keepwarm check.
      - alert: KeepwarmLeftPaused
        expr: keepwarm_rule_paused == 1 or keepwarm_source_paused == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.rule }}{{ $labels.source }} is still paused, and its keys lapse at max_stale. Run keepwarm resume."
