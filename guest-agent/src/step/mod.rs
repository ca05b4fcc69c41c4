//! Runs a build's steps one after another, each as if the VM had just booted from the earlier layers.
//!
//! ```text
//! initramfs --begin_step--> running --stop_step--> stopped --end_step--> initramfs
//! ```
//!
//! Between steps neither drive is mounted and nothing of them is cached, so the host may rewrite or replace both.
//! A step boots the usual system, with an agent of its own, on a thread that has new namespaces. Only the control
//! link lasts, and its other requests are passed to that agent.

mod kernel_state;
mod mount_points;
mod mounts;
mod service;
mod session;
mod volumes;
mod wait;

pub use self::service::StepService;
