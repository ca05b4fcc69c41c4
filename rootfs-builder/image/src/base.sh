# Finishes the base image, from inside it. A change to the result needs a new BASE_RECIPE.
umask 022

# The modules were copied under the caller's umask.
chmod -R u=rwX,go=rX /usr/lib/modules
depmod "$(ls /usr/lib/modules)"

useradd --uid 1000 --user-group --create-home --shell /bin/bash --groups sudo user
# The sandbox's hostname needn't resolve, so sudo mustn't look it up.
printf '%s\n' 'Defaults !fqdn' 'user ALL=(ALL:ALL) NOPASSWD: ALL' > /etc/sudoers.d/user
chmod 0440 /etc/sudoers.d/user

# A setting survives an upgrade of Python, which would bring EXTERNALLY-MANAGED back.
printf '%s\n' '[global]' 'break-system-packages = true' 'root-user-action = ignore' > /etc/pip.conf

# The essential packages were first unpacked without dpkg's filters.
find /usr/share/doc -type f ! -name copyright -delete
find /usr/share/man /usr/share/info ! -type d -delete
find /usr/share/locale -mindepth 1 ! -name locale.alias -delete

# Nothing of the host stays: not its names, nor a password in its mirror's URL.
for file in hostname hosts resolv.conf machine-id; do
    # In a VM the agent has mounted its own over an empty one.
    if mountpoint -q "/etc/$file"; then continue; fi
    rm -f "/etc/$file"
    : > "/etc/$file"
done
find /etc/apt -type f -path '*/sources.list*' -exec sed -i 's|://[^/ ]*@|://|' {} +
