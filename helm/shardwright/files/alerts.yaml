# Labels that come and go, such as a pod or a reason, are summed away, for a change would start an alert's wait again.
groups:
  - name: shardwright
    rules:
      - alert: ShardwrightModelDown
        expr: |
          max by (namespace, model) (shardwright_epoch) == 0
          and max by (namespace, model) (max_over_time(shardwright_epoch[1d])) > 0
          unless max by (namespace, model) (max_over_time(shardwright_scaled_to_zero[10m])) == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} has stopped serving."
          description: "Its gateway has no plan that works. See: kubectl describe ic -n {{ $labels.namespace }} {{ $labels.model }}"
      - alert: ShardwrightModelNotReady
        expr: max by (namespace, model) (shardwright_condition{condition="Ready", status!="True", reason!="ScaledToZero"})
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} is not Ready."
          description: "It may still be loading. See: kubectl describe ic -n {{ $labels.namespace }} {{ $labels.model }}"
      - alert: ShardwrightModelStalled
        expr: max by (namespace, model) (shardwright_condition{condition="Stalled", status="True"})
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} is Stalled."
          description: "The condition names the cure. See: kubectl describe ic -n {{ $labels.namespace }} {{ $labels.model }}"
      - alert: ShardwrightModelDegraded
        expr: max by (namespace, model) (shardwright_condition{condition="Degraded", status="True"})
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} has a lower precision than preferred, or lacks a GPU or a replica."
          description: "The condition says where. See: kubectl describe ic -n {{ $labels.namespace }} {{ $labels.model }}"
      - alert: ShardwrightRequestsFailing
        expr: |
          sum by (namespace, model) (rate(shardwright_responses_total{code=~"429|5.."}[5m]))
          / sum by (namespace, model) (rate(shardwright_responses_total[5m])) > 0.05
          or sum by (namespace, model) (rate(shardwright_answers_total{outcome="error"}[5m]))
          / sum by (namespace, model) (rate(shardwright_answers_total[5m])) > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.namespace }}/{{ $labels.model }} fails {{ $value | humanizePercentage }} of its requests."
          description: "429 means a full queue, and 503 that no plan serves. The gateway's log has each request."
      - alert: ShardwrightQueueLong
        expr: |
          sum by (namespace, model) (shardwright_requests_waiting)
          > sum by (namespace, model) (shardwright_requests_running) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More requests wait for {{ $labels.namespace }}/{{ $labels.model }} than run."
          description: "Raise spec.cacheTokens if the cache is full, and otherwise spec.maxConcurrency or spec.replicas."
      - alert: ShardwrightLinkLossy
        expr: min by (namespace, model, from, to) (shardwright_link_delivery_ratio) < 0.95
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "The link from {{ $labels.from }} to {{ $labels.to }} delivers {{ $value | humanizePercentage }} of its packets."
          description: "{{ $labels.namespace }}/{{ $labels.model }} still uses it. Mend the network, or add a node to route around it."
      - alert: ShardwrightPlanFlapping
        expr: sum by (namespace, model) (increase(shardwright_plan_changes_total{cause!~"first|model|spec|pods"}[30m])) > 6
        labels: {severity: warning}
        annotations:
          summary: "The plan of {{ $labels.namespace }}/{{ $labels.model }} keeps changing."
          description: "Each change pauses its answers. Its Events name the node; cordon that one."
      - alert: ShardwrightOperatorFailing
        expr: |
          sum by (namespace, model) (rate(shardwright_turns_failed_total[5m])) > 0.05
          unless on (namespace, model) shardwright_condition{condition="Stalled", status="True"}
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The operator cannot look after {{ $labels.namespace }}/{{ $labels.model }}."
          description: "Its conditions may be out of date. The operator's log has the cause."
      - alert: ShardwrightOperatorDown
        expr: absent(shardwright_models)
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Shardwright's operator is down, or is not scraped."
          description: "Models go on serving, but none will recover from a node's loss."
