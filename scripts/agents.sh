# shellcheck shell=bash disable=SC2154  # lib.sh sets bin.
# The agents lane: the real coding agents, and the other tests that need downloads of their own.

# A package's build for this platform is a package, or a version, of its own.
agent_packages=(
    @anthropic-ai/claude-code{,-linux-x64}@2.1.358
    @openai/codex@0.177.3{,-linux-x64}
    opencode-{ai,linux-x64}@1.19.5
)

# The packages are only downloaded here. They are installed, and run, in guests.
fetch_agent_packages() {
    local packages=$1/packages tarball
    [[ $(cat "$packages/list" 2>/dev/null) != "${agent_packages[*]}" ]] || return 0
    need npm=npm
    rm -rf "$packages" "$1/cache"
    mkdir -p "$packages"
    env -C "$packages" npm pack --silent --ignore-scripts "${agent_packages[@]}" >&2
    for tarball in "$packages"/*.tgz; do
        tar -xzOf "$tarball" --occurrence package/package.json >"${tarball%.tgz}.json"
    done
    echo "${agent_packages[*]}" >"$packages/list"
}

agents_lane() {
    local inputs=$bin/e2e-work/agents
    mkdir -p "$inputs"
    fetch_agent_packages "$inputs"
    if [[ ! -e $inputs/debian.tar ]]; then
        mmdebstrap --quiet --variant=minbase --format=tar \
            --include=ca-certificates,curl,git,procps,python3,nodejs,npm,ripgrep trixie "$inputs/part"
        mv "$inputs/part" "$inputs/debian.tar"
    fi
    export AIRLOCK_TEST_LANE=agents
    step "$bin/e2e" --test-threads 1 "$@"
    if have_firecracker; then on_firecracker e2e --test-threads 1 "$@"; else note "on QEMU only"; fi
}
