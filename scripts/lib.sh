# shellcheck shell=bash
# What the scripts share. Each works from the checkout's root.

root=$(cd "$(dirname "${BASH_SOURCE[0]}")/.." && pwd)
profile=${AIRLOCK_PROFILE:-release}
bin=${CARGO_TARGET_DIR:-$root/target}/$profile
tools=$bin/e2e-work/tools
PATH=$tools/bin:$tools/usr/bin:$PATH:$HOME/.cargo/bin:/usr/sbin:/sbin

# With full RELRO, rustc calls each function that it doesn't inline through the GOT, which every start of the CLI
# must then relocate. Asking rustc for less gives direct calls, and `-z now` has the linker restore full RELRO.
: "${CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS:=-Crelro-level=partial -Clink-arg=-Wl,-z,now}"
export CARGO_TARGET_X86_64_UNKNOWN_LINUX_GNU_RUSTFLAGS

say() { echo "${0##*/}: $*" >&2; }
die() { say "$@"; exit 1; }
as_root() { if ((EUID == 0)); then "$@"; else sudo "$@"; fi; }

# Takes PROGRAM=PACKAGE pairs, where PROGRAM may be a file's path, and installs those that are missing. Where dnf's
# name for the package differs, it follows a comma.
need() {
    local pair missing=()
    for pair in "$@"; do
        command -v "${pair%%=*}" >/dev/null || [[ ${pair%%=*} == /* && -e ${pair%%=*} ]] || missing+=("${pair#*=}")
    done
    ((${#missing[@]})) || return 0
    if ! command -v apt-get >/dev/null; then
        ! command -v dnf >/dev/null || die "run: sudo dnf install ${missing[*]#*,}"
        die "install what Debian calls: ${missing[*]%,*}"
    fi
    missing=("${missing[@]%,*}")
    say "installing ${missing[*]}"
    [[ -n ${apt_is_updated:-} ]] || as_root apt-get update -qq >&2
    apt_is_updated=yes
    as_root env DEBIAN_FRONTEND=noninteractive apt-get install -qq --no-install-recommends "${missing[@]}" >&2
}

need_to_build() {
    command -v cargo >/dev/null || die "Rust is missing; install it with rustup"
    need cc=gcc /usr/include/stdio.h=libc6-dev,glibc-devel
}

need_qemu() { need qemu-system-x86_64=qemu-system-x86,qemu-system-x86-core; }

# The tests and benchmarks run on QEMU even where KVM works.
need_to_test() {
    need_to_build
    need_qemu
    need mmdebstrap=mmdebstrap mke2fs=e2fsprogs newuidmap=uidmap,shadow-utils \
        /usr/share/keyrings/debian-archive-keyring.gpg=debian-archive-keyring,debian-keyring
}

# unpack_packages FOLDER PACKAGE...
unpack_packages() {
    local download=(env -C "$1" apt-get download -qq "${@:2}") deb
    "${download[@]}" 2>/dev/null || { as_root apt-get update -qq && "${download[@]}"; } >&2
    for deb in "$1"/*.deb; do
        dpkg-deb --extract "$deb" "$1"
        rm -f "$deb"
    done
}

# What the tests and benchmarks of images use. Two packages are only unpacked: one would start a service,
# and the other would replace the host's busybox.
need_for_images() {
    need skopeo=skopeo umoci=umoci openssl=openssl /usr/bin/time=time
    [[ -d $tools ]] && return
    rm -rf "$tools.part"
    mkdir -p "$tools.part"
    unpack_packages "$tools.part" docker-registry busybox-static
    mv "$tools.part" "$tools"
}

# The whole workspace decides the features, so that each script reuses the others' builds.
build() { cargo build --profile "$profile" --locked --manifest-path "$root/Cargo.toml" --workspace "$@"; }

# The agent is left out, since only its static build is of any use.
build_all() { build --bin airlock --bin airlock-rootfs --bin e2e --bin bench; }

have_firecracker() { command -v firecracker >/dev/null && command -v jailer >/dev/null; }

# lend_tools FOLDER TOOL...: copies this host's tools to the folder that the guest sees as /lane. They keep their own
# libraries, since ssh refuses any other OpenSSL than the one it was built with.
lend_tools() {
    local tool
    mkdir -p "$1/host"
    cp /lib64/ld-linux-x86-64.so.2 "$1/host/ld.so"
    for tool in "${@:2}"; do
        cp "$(command -v "$tool")" "$1/host/"
        ldd "$1/host/$tool" | awk '$2 == "=>" { print $3 }' | xargs cp -t "$1/host"
        printf '#!/bin/sh\nexec /lane/host/ld.so --library-path /lane/host /lane/host/%s "$@"\n' "$tool" >"$1/$tool"
        chmod +x "$1/$tool"
    done
}

# Runs one of the test programs on Firecracker: here if KVM works, and otherwise inside a QEMU sandbox.
on_firecracker() {
    have_firecracker || die "the Firecracker lane needs firecracker and jailer (musl builds) on PATH"
    local program=$1 images=$bin/e2e-work/images work wheels status=0
    shift
    mkdir -p "$bin/e2e-work"
    work=$(mktemp -d "$bin/e2e-work/lane.XXXX")
    local outer=(env "AIRLOCK_HOME=$work/outer" "$bin/airlock" --backend qemu)
    if grep -qE '^ok +kvm ' <<<"$("${outer[@]}" doctor)"; then
        rm -rf "$work"
        AIRLOCK_BACKEND=firecracker "$bin/$program" "$@"
        return
    fi
    say "KVM can't run a guest here, so Firecracker runs inside an emulated VM"
    [[ -d $images ]] || AIRLOCK_BACKEND=qemu AIRLOCK_TEST_LANE='' "$bin/e2e" run::stdio >&2
    mkdir -p "$work/payload/e2e-work"
    echo 'qemu.nested = true' >"$work/outer/config.toml"
    cp -al "$images" "$work/outer/"
    # Other lanes link to these files. That changes their ctime, so tar would fail on anything but a copy.
    cp -a "$images" "$work/payload/e2e-work/"
    for wheels in "$bin"/e2e-work/{,bench-}wheels; do
        [[ ! -d $wheels ]] || cp -a "$wheels" "$work/payload/e2e-work/"
    done
    [[ $program != bench || ! -d $bin/e2e-work/microsandbox ]] || cp -rH "$bin/e2e-work/microsandbox" "$work/payload/e2e-work/"
    [[ ! ${AIRLOCK_TEST_LANE:-} =~ ^(machine|agents)$ ]] || cp -al "$bin/e2e-work/$AIRLOCK_TEST_LANE" "$work/payload/e2e-work/"
    cp "$bin/airlock" "$bin/$program" "$(command -v firecracker)" "$(command -v jailer)" "$work/payload/"
    cp "$bin/airlock-rootfs" "$(command -v busybox)" "$work/payload/"
    [[ ${AIRLOCK_TEST_LANE:-} != machine ]] || cp "$(command -v docker-registry)" "$work/payload/"
    ! command -v other-firecracker >/dev/null || cp "$(command -v other-firecracker)" "$work/payload/"
    # The base image has no tools for file systems or SSH.
    lend_tools "$work/payload" mke2fs mkfs.ext4 e2fsck mkfs.xfs ssh ssh-agent scp sftp
    # shellcheck disable=SC2016  # The guest's shell expands these.
    tar -C "$work/payload" -c . | "${outer[@]}" run -i --memory 10G --disk 64G \
        -e AIRLOCK_BACKEND=firecracker -e "AIRLOCK_TEST_LANE=${AIRLOCK_TEST_LANE:-}" -e AIRLOCK_TEST_NESTED=1 -- sh -ec '
            mkdir /lane && tar -C /lane -x --no-same-owner && chmod 755 /lane
            cp /lane/ssh /usr/bin/
            modprobe -a kvm-amd loop veth && chgrp users /dev/kvm && chmod 660 /dev/kvm
            PATH=/lane:$PATH exec "$@"' lane "$program" "$@" || status=$?
    "${outer[@]}" shutdown
    rm -rf "$work"
    return $status
}
