#!/usr/bin/env bash
# Serves a multimodal model as encoder, decoder and vLLM's proxy, with a shared store, on one host.
#
#   launch.sh MODEL PROXY [OPTION...]
#
# PROXY is examples/disaggregated/disaggregated_encoder/disagg_epd_proxy.py in vLLM's source. The options go to
# both `vllm serve`. ENCODER_GPUS and DECODER_GPUS choose the devices, and PORT the first of six ports.
set -euo pipefail
(($# >= 2)) || { sed -n '2,7s/^# \?//p' "$0" >&2 && exit 2; }
model=$1 proxy=$2
shift 2
host=127.0.0.1 port=${PORT:-8000}
encoder_http=$((port + 1)) decoder_http=$((port + 2)) store=$((port + 3)) encoder=$((port + 4))
decoder=$((port + 5)) # With tensor parallelism, the further ranks take the ports after this.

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
    --ec-transfer-config '{"ec_connector": "TowlineECConnector", '"$3}" &
}

towline store --listen $host:$store --pool "${STORE_SIZE:-4GiB}" &
serve "${ENCODER_GPUS:-0}" $encoder_http \
  '"ec_role": "ec_producer", "ec_port": '$encoder', "ec_connector_extra_config": {"store": "'$host:$store'"}' \
  --no-enable-prefix-caching "$@"
serve "${DECODER_GPUS:-1}" $decoder_http '"ec_role": "ec_consumer", "ec_port": '$decoder "$@"

for server in $encoder_http $decoder_http; do
  until curl --silent --fail --noproxy '*' "http://$host:$server/health" >/dev/null; do
    (($(jobs -pr | wc -l) == 3)) || { echo "A server has ended; its log is above." >&2 && exit 1; }
    sleep 1
  done
done

# With --no-rewrite the decoder keeps the media, and encodes it itself if the encoder dies.
python "$proxy" --host $host --port "$port" --no-rewrite --prefill-servers-urls disable \
  --encode-servers-urls http://$host:$encoder_http --decode-servers-urls http://$host:$decoder_http \
  --ec-consumer-zmq-addrs tcp://$host:$decoder &
wait -n
