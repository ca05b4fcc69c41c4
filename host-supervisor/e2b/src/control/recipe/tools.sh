# Installs the programs that SDKs' helpers and templates count on, with the image's own package manager.

has() { command -v "$1" >/dev/null; }

# missing_tools [PACKAGE OF ss] [OF pgrep] [OF ssh]: prints a package's name for each, or else the program's.
missing_tools() {
    [ -x /bin/bash ] || printf ' bash'
    for tool in curl git jq less socat sudo "ss:${1:-ss}" "pgrep:${2:-pgrep}" "ssh:${3:-ssh}"; do
        has "${tool%:*}" || printf ' %s' "${tool#*:}"
    done
}

# A package that no source has doesn't stop the others. Nor does a source that is down, unless it may be the one.
install_with_apt() {
    export DEBIAN_FRONTEND=noninteractive DEBCONF_NOWARNINGS=yes
    set -- -q -o Acquire::Retries=0 -o Acquire::http::Timeout=15 -o Dpkg::Use-Pty=0
    wanted=$(missing_tools iproute2 procps openssh-client)
    has update-ca-certificates || wanted="$wanted ca-certificates"
    apt-get "$@" -o Acquire::Languages=none -o APT::Update::Error-Mode=any update
    update_status=$?
    # shellcheck disable=SC2086  # It is a list.
    known=$(apt-cache show --no-all-versions $wanted 2>/dev/null | sed -n 's/^Package: //p')
    # shellcheck disable=SC2086
    [ -n "$known" ] && apt-get "$@" -qy --no-install-recommends install $known && apt-get clean &&
        { [ "$update_status" = 0 ] || [ -z "$(missing_tools)" ]; }
}

# It fails only where another try may do better.
# shellcheck disable=SC2046  # These are lists.
install_tools() {
    missing=$(missing_tools)
    [ -n "$missing" ] || return 0
    if has apt-get; then
        install_with_apt
    elif has apk; then
        apk add --no-cache ca-certificates $(missing_tools iproute2 procps openssh-client)
    elif manager=$(command -v dnf || command -v microdnf || command -v yum); then
        "$manager" -y install $(missing_tools iproute procps-ng openssh-clients)
    elif has pacman; then
        pacman -Syu --noconfirm --needed $(missing_tools iproute2 procps-ng openssh)
    else
        echo "warning: the image has no package manager, so it still lacks:$missing"
        return 0
    fi || {
        echo "warning: no tools could be installed, so the image still lacks:$missing; the next build tries again"
        return 1
    }
    missing=$(missing_tools)
    [ -z "$missing" ] || echo "warning: the image's sources have no package for:$missing"
}
