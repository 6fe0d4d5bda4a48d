# Prometheus alert rules for Towline. docs/operations/monitoring.md says how to install them.
groups:
  - name: towline
    rules:
      - alert: TowlineCopyNotStopped
        expr: increase(towline_errors_total{cause="Unfenced"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} could not stop a copy, so bytes may still land in its buffer."
          action: Restart the process. Check the kernel's log for a hung GPU, NIC or file system.

      - alert: TowlineCorruptTransfer
        expr: increase(towline_errors_total{cause="Corrupt"}[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} has received data that does not match its checksum."
          action: Find the peer in the error's message. Check that nothing writes to a tensor while it is offered, then the memory and the NICs of both hosts.

      # NotFound, Cancelled and Expired also end polls, aborted requests and unread offers.
      - alert: TowlineTransfersFailing
        expr: |
          sum by (job, instance) (rate(towline_errors_total{cause=~"Timeout|PeerLost|PoolFull|Unavailable"}[5m]))
            > 0.01 * sum by (job, instance) (rate(towline_operation_seconds_count[5m]))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "More than 1 in 100 transfers of {{ $labels.instance }} fail."
          action: Look up the cause in the dashboard's panel Errors, and the peer in the log. Run `towline doctor` with that peer's address.

      - alert: TowlineRefusedByPeer
        expr: sum by (job, instance) (increase(towline_errors_total{cause="Refused"}[15m])) > 0
        labels: {severity: warning}
        annotations:
          summary: "A peer refuses {{ $labels.instance }}."
          action: Give both the same TOWLINE_TOKEN, and releases of Towline that speak the same protocol.

      - alert: TowlineSlowPath
        expr: sum by (job, instance, cause) (rate(towline_fallback_bytes_total[5m])) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "Transfers of {{ $labels.instance }} take a slower route than the hardware allows: {{ $labels.cause }}."
          action: The node has logged one warning that names the cure. `towline top` shows it too.

      - alert: TowlinePoolFull
        expr: towline_pool_waiters > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "Calls wait for room in the pool of node {{ $labels.node }} on {{ $labels.instance }}."
          action: Run `towline top` with the node's address to see what holds the pool. Enlarge the pool, or find out why those items are not read.

      - alert: TowlineProcessNotAnswering
        expr: towline_unanswered_processes > 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "A process of {{ $labels.instance }} does not answer, so its metrics are missing."
          action: Look for a worker that is stopped or hangs, for example with `py-spy dump`, and restart the server.

      - alert: TowlineKVBlocksNotCollected
        expr: |
          sum by (job, instance) (
            rate(vllm:towline_kv_connector_unclaimed_total[5m]) + rate(vllm:towline_kv_connector_abandoned_total[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The prefill instance {{ $labels.instance }} keeps freeing KV blocks that no decode instance has read."
          action: Check that the decode instances are up and can reach this instance's kv_port, and that the router passes kv_transfer_params on.

      - alert: TowlineKVLoadsFailing
        expr: sum by (job, instance) (rate(vllm:towline_kv_connector_failed_total[5m])) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The decode instance {{ $labels.instance }} keeps failing to load KV caches."
          action: Search its log for "cannot be loaded", which is followed by the cause.

      - alert: TowlineEncoderOutputsNotArriving
        expr: |
          sum by (job, instance) (
            rate(vllm:towline_connector_pushes_failed_total[5m]) + rate(vllm:towline_connector_fallbacks_total[5m])
          ) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "Encoder outputs keep failing to leave or to reach {{ $labels.instance }}."
          action: Its log names the request and the cause. Check ec_ip and ec_port at both ends, and the consumers' addresses that the proxy is given.
