# Finishes the code interpreter's image, inside its chroot, after base.sh.
umask 022
export HOME=/root

# It was copied under the caller's umask.
package=/usr/lib/python3/dist-packages/airlock_interpreter
chmod -R u=rwX,go=rX "$package"
python3 -m compileall -q "$package"

# Listing the fonts takes long in a guest.
python3 -c 'import matplotlib.font_manager'

# A script of its own, so that it outlives a `pkill python`.
cat > /usr/local/bin/airlock-interpreter <<'END'
#!/bin/sh
cd /
until python3 -P -m airlock_interpreter; do sleep 1; done
END
chmod 0755 /usr/local/bin/airlock-interpreter
