# Installs the packages in the working folder, on a root that has only the essential ones' files.
export DEBIAN_FRONTEND=noninteractive LC_ALL=C.UTF-8

# This shows a command's output only if it fails.
quietly() {
    "$@" >log 2>&1 || { tail -n 8 log && false; }
}

# The packages depend on each other in cycles, so all are unpacked before any is configured.
install_all() {
    quietly dpkg --force-unsafe-io --force-depends --unpack "$1"/*.deb
    quietly dpkg --force-unsafe-io "${@:2}" --configure --pending
}

# The essential packages were unpacked without dpkg's filters, and alternatives would link to their manuals.
rm -r /usr/share/man/*
echo '# The agent mounts the file systems.' >/etc/fstab

# No service may start.
printf '%s\n' '#!/bin/sh' 'exit 101' >/usr/sbin/policy-rc.d
chmod 755 /usr/sbin/policy-rc.d

echo "Installing the essential packages"
install_all essential --force-depends
echo "Installing Python, git and the other tools"
install_all others
rm /usr/sbin/policy-rc.d
: >/var/log/dpkg.log
echo "Setting up the user and the kernel's modules"
