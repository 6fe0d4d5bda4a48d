# Qwen3-Omni's thinker, talker and vocoder on two GPUs, joined by Towline.
async_chunk: true

connectors:
  # Both edges share this entry, as vllm-omni gives the talker only the settings of its input.
  towline:
    name: TowlineConnector
    extra:
      host: 127.0.0.1  # `auto` if the stages are on several hosts
      zmq_port: 50051
      memory_pool_size: 256MiB
      # The model's own settings.
      initial_codec_chunk_frames: 4
      codec_chunk_frames: 25
      codec_left_context_frames: 25

stages:
  - stage_id: 0
    devices: "0"
    gpu_memory_utilization: 0.9
    max_num_batched_tokens: 32768
    enable_prefix_caching: false
    trust_remote_code: true
    default_sampling_params: {temperature: 0.0, max_tokens: 2048}
    output_connectors: {to_stage_1: towline}

  - stage_id: 1
    devices: "1"
    gpu_memory_utilization: 0.6
    max_num_batched_tokens: 32768
    enable_prefix_caching: false
    trust_remote_code: true
    default_sampling_params: {temperature: 0.9, top_k: 50, max_tokens: 4096, repetition_penalty: 1.05}
    input_connectors: {from_stage_0: towline}
    output_connectors: {to_stage_2: towline}

  - stage_id: 2
    devices: "1"
    gpu_memory_utilization: 0.1
    max_num_batched_tokens: 65536
    enable_prefix_caching: false
    enable_chunked_prefill: false
    async_scheduling: false
    trust_remote_code: true
    default_sampling_params: {temperature: 0.0, max_tokens: 65536, repetition_penalty: 1.1}
    input_connectors: {from_stage_1: towline}
