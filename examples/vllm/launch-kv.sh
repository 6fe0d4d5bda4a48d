#!/usr/bin/env bash
# Serves a model as prefiller, decoder and the proxy beside this script, on one host.
#
#   launch-kv.sh MODEL [OPTION...]
#
# The options go to both `vllm serve`. PREFILL_GPUS and DECODE_GPUS choose the devices, and PORT the first of four ports.
set -euo pipefail
(($# >= 1)) || { sed -n '2,6s/^# \?//p' "$0" >&2 && exit 2; }
model=$1
shift
host=127.0.0.1 port=${PORT:-8000}
prefill=$((port + 1)) decode=$((port + 2))
kv=$((port + 3)) # With tensor parallelism, the further ranks take the ports after this.
export VLLM_HOST_IP=$host

stop() {
  local running
  mapfile -t running < <(jobs -pr)
  ((${#running[@]} == 0)) || kill "${running[@]}"
  wait
}
trap stop EXIT

# serve GPUS HTTP_PORT SETTINGS OPTION...
serve() {
  CUDA_VISIBLE_DEVICES=$1 vllm serve "$model" --host $host --port "$2" "${@:4}" \
    --kv-transfer-config '{"kv_connector": "TowlineKVConnector", '"$3}" &
}

serve "${PREFILL_GPUS:-0}" $prefill '"kv_role": "kv_producer", "kv_port": '$kv "$@"
serve "${DECODE_GPUS:-1}" $decode '"kv_role": "kv_consumer"' "$@"

for server in $prefill $decode; do
  until curl --silent --fail --noproxy '*' "http://$host:$server/health" >/dev/null; do
    (($(jobs -pr | wc -l) == 2)) || { echo "A server has ended; its log is above." >&2 && exit 1; }
    sleep 1
  done
done

python "$(dirname "$0")/proxy.py" --port "$port" --prefill $host:$prefill --decode $host:$decode --kv-port $kv &
wait -n
