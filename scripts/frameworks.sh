# Sourced after common.sh: installs vLLM and vllm-omni, with Towline and without Mooncake, in build/frameworks.
frameworks=$PWD/build/frameworks
# Each version of vLLM has an environment of its own.
vllm_version=${VLLM_VERSION:-0.36.0}
[[ $vllm_version == *.*.* ]] || vllm_version+=.0
vllm=vllm-$vllm_version

# Packs what is in build/dev, so that nothing is compiled twice.
need_wheel() {
  need_packages curl iproute2 libnuma1 util-linux
  need_build
  uv build --quiet --wheel --no-build-isolation -Cbuild-dir=build/dev --clear --out-dir "$frameworks/wheel"
}

# Makes an environment with the wheel of need_wheel: need_framework NAME REQUIREMENT...
need_framework() {
  local environment=$frameworks/$1
  echo "Installing ${*:2}..." >&2
  [[ -x $environment/bin/python ]] || uv venv --quiet --clear --python .venv/bin/python "$environment"
  uv pip install --quiet --python "$environment" --excludes tests/frameworks/excluded.txt \
    --reinstall-package towline "$frameworks"/wheel/*.whl pytest pytest-timeout "${@:2}"
}

# They cannot share an environment, as vllm-omni needs an older vLLM and an older transformers.
need_vllm() { need_framework "$vllm" "vllm==$vllm_version" transformers==5.25.1; }
need_omni() { need_framework omni vllm-omni==0.30.0 vllm==0.30.0; }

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

# Downloads a model's configuration and tokenizer, and any other files given. Follows need_vllm.
need_model() {
  local patterns=('*.json' '*.txt' '*.jinja' "${@:2}")
  "$frameworks/$vllm/bin/hf" download --quiet "$1" "${patterns[@]/#/--include=}" --exclude='*/*' >/dev/null
}

# Installs vLLM so that it runs models on the CPU, which its wheel alone does not.
need_serving() {
  need_vllm
  need_source vllm "$vllm_version"
  uv pip install --quiet --python "$frameworks/$vllm" --editable tests/frameworks/plain_cpu
  tests/frameworks/plain_cpu/build-kernels "$frameworks/$vllm" "$frameworks/sources/$vllm"
}

# Becomes a command of an environment: exec_isolated NAME COMMAND...
# It sees only loopback, as the frameworks listen on every interface and dial a public address to learn their own.
exec_isolated() {
  local unshare=(unshare --net)
  ((EUID == 0)) || unshare+=(--map-root-user)
  export VIRTUAL_ENV=$frameworks/$1 PATH=$frameworks/$1/bin:$PATH:/usr/sbin:/sbin
  export PYTHONPATH=$PWD/tests/frameworks:$PWD VLLM_CACHE_ROOT=$frameworks/$1/cache
  export HF_HUB_OFFLINE=1 VLLM_HOST_IP=127.0.0.1 GLOO_SOCKET_IFNAME=lo VLLM_NO_USAGE_STATS=1 DO_NOT_TRACK=1
  exec "${unshare[@]}" sh -c 'ip link set lo up && exec "$@"' sh "${@:2}"
}
