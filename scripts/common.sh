# Sourced by the other scripts: moves to the project's root, and installs what they need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Otherwise each process that a test starts would compile NumPy or torch anew.
unset PYTHONDONTWRITEBYTECODE

# Prints the comment at the head of the script. With an argument, it is the complaint, and the script fails.
usage() {
  local text
  text=$(sed -n '1d; /^#/!q; s/^# \?//p' "scripts/${0##*/}")
  (($#)) || { echo "$text" && exit 0; }
  printf 'scripts/%s: %s\n\n%s\n' "${0##*/}" "$1" "$text" >&2
  exit 2
}

# Runs a command at fixed addresses. The sanitizers of older compilers cannot start under the address
# randomisation of newer kernels.
unrandomised() {
  if setarch --addr-no-randomize true 2>/dev/null; then setarch --addr-no-randomize "$@"; else "$@"; fi
}

# Installs the Debian packages that are missing. Elsewhere it only names them.
need_packages() {
  if ! command -v dpkg-query >/dev/null; then
    echo "Not Debian or Ubuntu: assuming that the equivalents of these are installed: $*" >&2
    return
  fi
  local package missing=() as_root=(env)
  for package in "$@"; do
    [[ $(dpkg-query -W -f='${db:Status-Status}' "$package" 2>/dev/null) == installed ]] || missing+=("$package")
  done
  ((${#missing[@]})) || return 0
  ((EUID == 0)) || as_root=(sudo)
  echo "Installing ${missing[*]}..." >&2
  # Scripts that run side by side take turns, as apt refuses to wait.
  flock scripts/common.sh "${as_root[@]}" apt-get update -qq
  flock scripts/common.sh "${as_root[@]}" DEBIAN_FRONTEND=noninteractive \
    apt-get install -y -qq --no-install-recommends "${missing[@]}" >/dev/null
}

# Activates .venv, which has uv to install the rest.
need_environment() {
  need_packages ccache g++ libssl-dev libibverbs-dev
  if ! python3 -c 'import ensurepip, os, sysconfig; os.stat(sysconfig.get_path("include") + "/Python.h")' 2>/dev/null; then
    need_packages python3 python3-dev python3-venv
  fi
  if [[ ! -x .venv/bin/uv ]]; then
    python3 -m venv .venv
    .venv/bin/pip install --quiet uv
  fi
  export VIRTUAL_ENV=$PWD/.venv PATH=$PWD/.venv/bin:$PATH CMAKE_BUILD_PARALLEL_LEVEL=${CMAKE_BUILD_PARALLEL_LEVEL:-$(nproc)}
  # The cache serves every clone, and a build with -Werror reuses one without.
  if CMAKE_CXX_COMPILER_LAUNCHER=$(command -v ccache); then
    export CMAKE_CXX_COMPILER_LAUNCHER CCACHE_BASEDIR=$PWD CCACHE_NOHASHDIR=1 CCACHE_IGNOREOPTIONS=-Werror
  fi
}

# Builds the extension in build/dev, and installs the package in place. Arguments are settings of scikit-build-core.
need_build() {
  need_environment
  # .ci/run builds once, as its scripts run side by side.
  [[ ${ALREADY_BUILT-} != "$PWD" ]] || return 0
  uv pip install --quiet --group build
  echo "Building Towline..." >&2
  uv pip install --quiet --no-build-isolation --reinstall-package towline --editable . \
    -Cbuild-dir=build/dev -Ccmake.define.CMAKE_EXPORT_COMPILE_COMMANDS=ON -Cbuild.targets=_core "${@/#/-C}"
}

# What the C++ and Python suites need of the system.
need_test_packages() {
  need_packages libgtest-dev espeak-ng git iproute2 mount nftables util-linux
}

# Builds what the Python suites need, and any further CMake targets given.
need_test_build() {
  need_test_packages
  local targets=(test_cuda_driver idle_verbs "$@")
  need_build cmake.define.TOWLINE_TESTS=ON "${targets[@]/#/build.targets=}"
  uv pip install --quiet --group test
}

# The tests often wait, so `-n auto` starts a worker more than there are cores. Thread pools would only spin.
run_pytest() {
  PYTEST_XDIST_AUTO_NUM_WORKERS=$(($(nproc) < 8 ? $(nproc) + 1 : 8)) OMP_NUM_THREADS=1 OPENBLAS_NUM_THREADS=1 \
    pytest "$@"
}

# What scripts/rdma-guest needs.
need_guest() {
  need_packages qemu-system-x86 kmod xz-utils iproute2 ibverbs-providers
}

# What tests/chaos needs beside the tests' packages, to delay a link.
need_chaos() {
  need_packages vde-switch vde-wirefilter
}

# The engines that the benchmark and the tests compare Towline with. Options go to `uv pip install`.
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

# Unpacks Prometheus and promtool into build/prometheus, as installing the package would start a service.
need_prometheus() {
  [[ ! -x build/prometheus/usr/bin/promtool ]] || return 0
  if ! command -v dpkg-query >/dev/null; then
    echo "Not Debian or Ubuntu: assuming that prometheus and promtool are installed" >&2
    return
  fi
  local package packages=(prometheus) as_root=(env)
  ((EUID == 0)) || as_root=(sudo)
  echo "Unpacking Prometheus..." >&2
  flock scripts/common.sh "${as_root[@]}" apt-get update -qq
  # Newer releases have a package for each.
  [[ -z $(apt-cache madison promtool) ]] || packages+=(promtool)
  mkdir -p build/prometheus
  (cd build/prometheus && apt-get download -qq -o APT::Sandbox::User=root "${packages[@]}")
  for package in build/prometheus/*.deb; do
    dpkg-deb --extract "$package" build/prometheus && rm "$package"
  done
}

need_peers() {
  need_mooncake
  uv pip install --quiet numpy memfabric-hybrid==1.3.0
  # It asks for torch, which host memory does not need.
  uv pip install --quiet --no-deps nixl-cu12==1.5.1
  # Mooncake's newest release comes only for CUDA. The tests load it on the test driver.
  need_packages ibverbs-providers
  uv pip install --quiet --no-deps --target build/mooncake-cuda mooncake-transfer-engine==0.3.14
}

# The frameworks are installed there, with Towline and without Mooncake.
frameworks=$PWD/build/frameworks
# Each version of vLLM has an environment of its own.
vllm_version=${VLLM_VERSION:-0.36.0}
[[ $vllm_version == *.*.* ]] || vllm_version+=.0
vllm=vllm-$vllm_version
omni=(vllm-omni==0.30.0 vllm==0.30.0)

# Packs what is in build/dev, so that nothing is compiled twice.
need_wheel() {
  need_packages curl iproute2 libnuma1 util-linux
  need_build
  uv build --quiet --wheel --no-build-isolation -Cbuild-dir=build/dev --clear --out-dir "$frameworks/wheel"
}

# Makes an environment with the wheel of need_wheel: need_framework NAME REQUIREMENT...
# $excluded names another list of the packages to leave out.
need_framework() {
  local environment=$frameworks/$1
  echo "Installing ${*:2}..." >&2
  [[ -x $environment/bin/python ]] || uv venv --quiet --clear --python .venv/bin/python "$environment"
  uv pip install --quiet --python "$environment" --excludes "${excluded:-tests/frameworks/excluded.txt}" \
    --reinstall-package towline "$frameworks"/wheel/*.whl pytest pytest-timeout "${@:2}"
}

# They cannot share an environment, as vllm-omni needs an older vLLM and an older transformers.
need_vllm() { need_framework "$vllm" "vllm==$vllm_version" transformers==5.25.1; }
need_omni() { need_framework omni "${omni[@]}"; }
# With a vLLM of its own, as vLLM would load Ray in the other tests too. uv links the files that the two share.
need_ray() { need_framework ray ray==2.61.0 "vllm==$vllm_version" transformers==5.25.1; }

# Installs SGLang so that it runs models on the CPU, with nothing compiled.
need_sglang() {
  excluded=tests/frameworks/sglang_cpu/excluded.txt need_framework sglang sglang==1.0.1
  cp tests/frameworks/sglang_cpu/sgl_kernel.py "$frameworks"/sglang/lib/python*/site-packages/
}

# The real engines for vLLM, each in a folder under $PEERS, as the tests prove that its environment has neither.
need_vllms_peers() {
  export PEERS=$frameworks/peers
  need_mooncake --no-deps --target "$PEERS/mooncake"
  uv pip install --quiet --no-deps --target "$PEERS/nixl" nixl==1.5.1 nixl-cu12==1.5.1 nixl-cu13==1.5.1
}

# Unpacks a source distribution into sources/PACKAGE-VERSION: need_source PACKAGE VERSION
need_source() {
  local target=$frameworks/sources/$1-$2 url sum
  [[ ! -d $target ]] || return 0
  # `pip download` would run the package's build, so uv only looks the file up in the configured index.
  read -r url sum < <(uv pip compile --quiet --no-deps --format pylock.toml - <<<"$1==$2" |
    sed -En 's/^sdist = \{ url = "([^"]+)".* sha256 = "(\w+)".*/\1 \2/p') ||
    { echo "The package index has no source distribution of $1 $2." >&2 && return 1; }
  mkdir -p "$target.part"
  curl --fail --silent --show-error --location --retry 5 --retry-all-errors --output "$target.tar.gz" "$url"
  sha256sum --check --quiet <<<"$sum  $target.tar.gz"
  # The package's own folders would hide the installed one from the tests beside it.
  tar -xf "$target.tar.gz" -C "$target.part" --strip-components=1 \
    --anchored --no-wildcards-match-slash --exclude="*/${1//-/_}*"
  mv "$target.part" "$target"
  rm "$target.tar.gz"
}

# Downloads a model's configuration and tokenizer, and any other files given.
# It takes the tool from the environment that $downloader names, or else from that of need_vllm.
need_model() {
  local patterns=('*.json' '*.txt' '*.jinja' "${@:2}")
  "$frameworks/${downloader:-$vllm}/bin/hf" download --quiet "$1" "${patterns[@]/#/--include=}" --exclude='*/*' >/dev/null
}

# Installs vLLM so that it runs models on the CPU, which its wheel alone does not.
need_serving() {
  need_vllm
  need_source vllm "$vllm_version"
  uv pip install --quiet --python "$frameworks/$vllm" --editable tests/frameworks/plain_cpu
  tests/frameworks/plain_cpu/build-kernels "$frameworks/$vllm" "$frameworks/sources/$vllm"
}

# The same for vllm-omni, in an environment of its own, as the plug-in would change the connector's tests.
need_omni_serving() {
  # Its server imports torchaudio.
  grep -vx torchaudio tests/frameworks/excluded.txt >"$frameworks/omni-excluded.txt"
  excluded=$frameworks/omni-excluded.txt need_framework omni-serving "${omni[@]}" --editable tests/frameworks/plain_cpu/omni
}

# Becomes a command of an environment: exec_isolated NAME COMMAND...
# It sees only loopback, as the frameworks listen on every interface and dial a public address to learn their own.
exec_isolated() {
  local unshare=(unshare --net)
  ((EUID == 0)) || unshare+=(--map-root-user)
  export VIRTUAL_ENV=$frameworks/$1 PATH=$frameworks/$1/bin:$PATH:/usr/sbin:/sbin
  export PYTHONPATH=$PWD/tests/frameworks:$PWD/tests/support:$PWD VLLM_CACHE_ROOT=$frameworks/$1/cache
  export HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
  exec "${unshare[@]}" sh -c 'ip link set lo up && exec "$@"' sh "${@:2}"
}
