#!/bin/sh
# slim_debian.sh FOLDER: makes FOLDER/root.tar, a slim Debian with Node under /usr/local as in Node's own images, and
# FOLDER/archive, a flat apt archive of some tools that it lacks.
# shellcheck disable=SC2016  # mmdebstrap's shell expands these.
set -eu
rm -rf "$1.part"
mkdir -p "$1.part/archive"
cd "$1.part"
npm pack --silent --ignore-scripts npm@10.9.2 >/dev/null
mmdebstrap --quiet --variant=apt --include=nodejs --format=tar \
    --dpkgopt='path-exclude=/usr/share/doc/*' --dpkgopt='path-exclude=/usr/share/locale/*' \
    --dpkgopt='path-exclude=/usr/share/man/*' \
    --customize-hook='copy-in npm-10.9.2.tgz /tmp' \
    --customize-hook='cd "$1/usr/local" && cp ../bin/node bin/ && mkdir -p lib/node_modules/npm &&
        tar -xzf ../../tmp/npm-*.tgz -C lib/node_modules/npm --strip-components 1 &&
        ln -s ../lib/node_modules/npm/bin/npm-cli.js bin/npm && chmod +x bin/npm' \
    --customize-hook='rm -f "$1"/var/cache/apt/archives/*.deb &&
        APT_CONFIG=$MMDEBSTRAP_APT_CONFIG apt-get install -qqy --download-only git iproute2 sudo' \
    --customize-hook='sync-out /var/cache/apt/archives archive' \
    trixie root.tar
rm npm-*.tgz
cd archive
for deb in *.deb; do
    dpkg-deb --field "$deb"
    # A name's %3a would be decoded by the server.
    name=$(sha256sum "$deb" | cut -c -64)
    printf 'Filename: %s.deb\nSize: %s\nSHA256: %s\n\n' "$name" "$(stat -c %s "$deb")" "$name"
    mv "$deb" "$name.deb"
done >Packages
mv "$1.part" "$1"
