# shellcheck shell=bash disable=SC2154  # lib.sh sets root and bin, and sdk.sh sets sdk_work.
# The upgrade lane.

released_commit=$(<"$root/tests/upgrade/released_commit.txt")
released=${bin%/*}/released/$released_commit

# Only the two binaries are kept, since the rest of the build takes gigabytes.
build_released() {
    [[ -d $released ]] && return
    say "building the released commit, once; AIRLOCK_RELEASED_BINARY can name a binary instead"
    local work=$released.part
    mkdir -p "$work/source" "$work/bin"
    git -C "$root" archive "$released_commit" | tar -C "$work/source" -x
    cargo build --release --locked --manifest-path "$work/source/Cargo.toml" --target-dir "$work/target" \
        --workspace --bin airlock --bin airlock-rootfs
    mv "$work"/target/release/{airlock,airlock-rootfs} "$work/bin/"
    mv "$work/bin" "$released"
    rm -rf "$work"
}

# The cluster lane's test of upgrades has no network, and the released binary has a base image of its own.
prepare_cluster_upgrade() {
    if [[ -z ${AIRLOCK_RELEASED_BINARY:-} && -d $released ]]; then
        export AIRLOCK_RELEASED_BINARY=$released/airlock
    fi
    [[ -n ${AIRLOCK_RELEASED_BINARY:-} ]] || return 0
    venv newest
    PYTHONPATH=$root/tests/sdk CARGO_TARGET_DIR=${bin%/*} "$sdk_work/newest/bin/python" "$root/tests/upgrade/released.py"
}

upgrade_venv() { venv_of tests/upgrade/requirements.txt upgrade; }

# Cargo succeeds when a filter matches nothing, as it would if the package lost this test target.
released_api_tests() {
    unit_tests the_released_ | awk '{ print } /^test .*the_released_.* ok$/ { ran = 1 } END { exit !ran }'
}

# Its arguments go to pytest. Without AIRLOCK_RELEASED_BINARY, pytest skips the tests that need it.
upgrade_tests() {
    [[ -n ${AIRLOCK_RELEASED_BINARY:-} ]] || note "short part; the skipped tests need the released binary"
    (($#)) || step released_api_tests
    upgrade_venv
    "$sdk_work/upgrade/bin/pytest" tests/upgrade "$@"
}

upgrade_lane() {
    if [[ -z ${AIRLOCK_RELEASED_BINARY:-} ]]; then
        build_released
        export AIRLOCK_RELEASED_BINARY=$released/airlock
    fi
    upgrade_tests "$@"
}
