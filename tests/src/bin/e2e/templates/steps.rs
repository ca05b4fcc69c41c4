//! The VM that a build keeps for its steps.

use airlock_tests::images::{Layer, Layout};
use airlock_tests::{Folder, Home};
use serde_json::json;

use super::dockerfiles::build;
use super::{VM_STARTED, logged};
use crate::{Test, test};

pub fn tests() -> Vec<Test> {
    vec![test!(a_step_sees_nothing_of_the_last_but_its_layer).needs_busybox().slow()]
}

/// A context, with busybox as the image `oci:image`.
pub fn context(script: &str) -> Folder {
    let context = Folder::with(script);
    Layout::new(context.join("image")).add("v1", &[Layer::of_busybox()], json!({}));
    context
}

/// `state` prints what a fresh VM would always show alike.
const STATE: &str = r#"#!/bin/sh -e
busybox hostname
cat /etc/hosts /etc/resolv.conf /proc/sys/net/ipv4/ip_default_ttl /proc/sys/kernel/shmmni /proc/sys/vm/swappiness
cat /proc/net/route /proc/self/cgroup /sys/fs/cgroup/pids.max
busybox md5sum /etc/ssl/certs/ca-certificates.crt
busybox cut -d' ' -f2,3 /proc/mounts
ls /dev /dev/shm /sys/fs/cgroup
busybox pidof sleep || true
"#;

const STEPS: &str = r#"FROM oci:image AS first
COPY --chmod=755 state /
RUN mkdir /tmp && /state >/fresh && echo one >/file && cat /proc/sys/kernel/random/boot_id >/boot
RUN <<EOF
set -e
busybox setsid sleep 600 &
busybox hostname other
echo '10.0.0.1 db' >>/etc/hosts
echo 9 >/proc/sys/net/ipv4/ip_default_ttl
busybox ip route del default
mkdir /mounted /sys/fs/cgroup/own
busybox mount -t tmpfs none /mounted
touch /mounted/gone /dev/shm/gone
EOF
RUN /state | busybox diff /fresh - && test ! -e /mounted/gone && test $(cat /file) = one
COPY two /file
RUN test $(cat /file) = two

FROM oci:image AS other
RUN test ! -e /file && echo other >/file

FROM first
RUN test $(cat /file) = two
COPY --from=other /file /file
RUN test $(cat /file) = other && busybox cmp /boot /proc/sys/kernel/random/boot_id
RUN echo 7 >/proc/sys/vm/swappiness
RUN /state | busybox diff /fresh - && rm /dev/zero
RUN /state | busybox diff /fresh - && exit 42
"#;

fn a_step_sees_nothing_of_the_last_but_its_layer() {
    let home = Home::fresh();
    let context = context("echo two >two");
    std::fs::write(context.join("state"), STATE).unwrap();
    build(&home, &context, STEPS).fails(125, "RUN exited with code 42");
    // Only the steps that changed the whole kernel's state cost a boot.
    assert_eq!(logged(&home, VM_STARTED), 3);
    assert!(home.vmm_pids().is_empty() && home.entries("scratch").is_empty());
}
