# shellcheck shell=bash disable=SC2154  # lib.sh sets bin and tools, and sdk.sh sets sdk_work.
# The cluster lane.

can_get_seaweedfs() { [[ -x $tools/seaweedfs/bin/weed ]] || command -v weed >/dev/null || command -v micromamba >/dev/null; }

# etcd is only unpacked, since its package would start a service.
need_for_cluster() {
    can_get_seaweedfs || die "the cluster lane needs SeaweedFS's weed on PATH, or micromamba to install that"
    need curl=curl ip=iproute2 nsenter=util-linux
    if [[ ! -x $tools/usr/bin/etcd ]]; then
        say "unpacking etcd"
        unpack_packages "$tools" etcd-server
    fi
    if [[ ! -x $tools/seaweedfs/bin/weed ]] && ! command -v weed >/dev/null; then
        say "installing SeaweedFS"
        micromamba create --quiet --yes --prefix "$tools/seaweedfs" --channel conda-forge seaweedfs >&2
    fi
    PATH=$PATH:$tools/seaweedfs/bin
}

# Its arguments go to pytest. The namespace has no way out, so the base image is built before.
cluster_tests() {
    venv newest
    [[ -d $bin/e2e-work/images ]] || "$bin/e2e" run::stdio >&2
    local settings
    mapfile -t settings < <(env | grep ^AIRLOCK_)
    as_root env "PATH=$PATH" "CARGO_TARGET_DIR=${bin%/*}" "${settings[@]}" \
        unshare --net "$sdk_work/newest/bin/pytest" tests/cluster "$@"
}

short_cluster_lane() {
    can_get_seaweedfs || skip "it needs SeaweedFS's weed, or micromamba to install that"
    note "short part"
    need_for_cluster
    cluster_tests -m short
}

cluster_lane() {
    need_for_cluster
    step unit_tests keeps_records -- --include-ignored
    prepare_cluster_upgrade
    cluster_tests "$@"
}
