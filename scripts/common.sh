# Sourced by the other scripts: moves to the project's root, and installs what they need.
set -euo pipefail
cd "$(dirname "${BASH_SOURCE[0]}")/.."

# Otherwise each process that a test starts would compile NumPy or torch anew.
unset PYTHONDONTWRITEBYTECODE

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
