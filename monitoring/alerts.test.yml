# For `promtool test rules`. The instance "sick" has each fault from its fifth minute on, and "well" has only
# what a healthy deployment also has: polls, aborts, and a brief failure or wait now and then.
rule_files: [alerts.yml]
tests:
  - interval: 1m
    input_series:
      - {series: 'towline_errors_total{instance="sick", cause="Unfenced"}', values: 0x4 1x60}
      - {series: 'towline_errors_total{instance="sick", cause="Corrupt"}', values: 0x4 1x60}
      - {series: 'towline_errors_total{instance="sick", cause="Refused"}', values: 0x4 1x60}
      - {series: 'towline_errors_total{instance="sick", cause="PeerLost"}', values: 0x4 2+2x60}
      - {series: 'towline_operation_seconds_count{instance="sick", operation="get"}', values: 0+100x65}
      - {series: 'towline_fallback_bytes_total{instance="sick", cause="tcp_on_one_host"}', values: 0x4 1+1x60}
      - {series: 'towline_pool_waiters{instance="sick", node="10.0.0.1:7000"}', values: 0x4 1x60}
      - {series: 'towline_unanswered_processes{instance="sick"}', values: 0x4 1x60}
      - {series: 'vllm:towline_kv_connector_unclaimed_total{instance="sick"}', values: 0x65}
      - {series: 'vllm:towline_kv_connector_abandoned_total{instance="sick"}', values: 0x4 1+1x60}
      - {series: 'vllm:towline_kv_connector_failed_total{instance="sick"}', values: 0x4 1+1x60}
      - {series: 'vllm:towline_connector_pushes_failed_total{instance="sick"}', values: 0x4 1+1x60}
      - {series: 'vllm:towline_connector_fallbacks_total{instance="sick"}', values: 0x65}

      - {series: 'towline_errors_total{instance="well", cause="Unfenced"}', values: 0x65}
      - {series: 'towline_errors_total{instance="well", cause="NotFound"}', values: 0+1000x65}
      - {series: 'towline_errors_total{instance="well", cause="Cancelled"}', values: 0+50x65}
      - {series: 'towline_errors_total{instance="well", cause="Timeout"}', values: 0+1x65}
      - {series: 'towline_operation_seconds_count{instance="well", operation="get"}', values: 0+200x65}
      - {series: 'towline_fallback_bytes_total{instance="well", cause="tcp_on_one_host"}', values: 0x4 1x60}
      - {series: 'towline_pool_waiters{instance="well", node="10.0.0.2:7000"}', values: 0x14 1x2 0x9 1x2 0x30}
      - {series: 'towline_unanswered_processes{instance="well"}', values: 0x14 1x2 0x45}
      - {series: 'vllm:towline_kv_connector_unclaimed_total{instance="well"}', values: 0x14 1x50}
      - {series: 'vllm:towline_kv_connector_abandoned_total{instance="well"}', values: 0x65}
      - {series: 'vllm:towline_kv_connector_failed_total{instance="well"}', values: 0x14 1x50}
      - {series: 'vllm:towline_connector_pushes_failed_total{instance="well"}', values: 0x65}
      - {series: 'vllm:towline_connector_fallbacks_total{instance="well"}', values: 0x14 1x50}

    promql_expr_test:
      - expr: &firing count by (instance, alertname) (ALERTS{alertstate="firing"})
        eval_time: 4m
        exp_samples: []
      # One event is enough for these.
      - expr: *firing
        eval_time: 6m
        exp_samples:
          - {labels: '{instance="sick", alertname="TowlineCopyNotStopped"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineCorruptTransfer"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineRefusedByPeer"}', value: 1}
      # Those have passed, and the faults that last have been reported.
      - expr: *firing
        eval_time: 30m
        exp_samples:
          - {labels: '{instance="sick", alertname="TowlineTransfersFailing"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineSlowPath"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlinePoolFull"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineProcessNotAnswering"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineKVBlocksNotCollected"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineKVLoadsFailing"}', value: 1}
          - {labels: '{instance="sick", alertname="TowlineEncoderOutputsNotArriving"}', value: 1}
      - expr: count_over_time(ALERTS{instance="well", alertstate="firing"}[1h])
        eval_time: 1h
        exp_samples: []

    alert_rule_test:
      - alertname: TowlinePoolFull
        eval_time: 30m
        exp_alerts:
          - exp_labels: {instance: sick, node: "10.0.0.1:7000", severity: warning}
            exp_annotations:
              summary: Calls wait for room in the pool of node 10.0.0.1:7000 on sick.
              action: Run `towline top` with the node's address to see what holds the pool. Enlarge the pool, or find out why those items are not read.
