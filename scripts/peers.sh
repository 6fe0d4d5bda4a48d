# Sourced after common.sh: installs the engines that the benchmark and the tests compare Towline with.

# Options go to `uv pip install`.
need_mooncake() {
  need_packages libibverbs1 libnuma1 librdmacm1 iproute2 util-linux
  # Newer releases have renamed the package.
  dpkg-query -W -f='${db:Status-Status}' libcurl4t64 2>/dev/null | grep -qx installed || need_packages libcurl4
  need_environment
  uv pip install --quiet mooncake-transfer-engine-non-cuda==0.3.13.post1 "$@"
}

need_redis() {
  need_packages openssl redis-server
  need_environment
  uv pip install --quiet redis valkey
}

need_peers() {
  need_mooncake
  uv pip install --quiet numpy memfabric-hybrid==1.3.0
  # It asks for torch, which host memory does not need.
  uv pip install --quiet --no-deps nixl-cu12==1.5.1
}
