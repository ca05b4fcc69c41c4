//! The code that `build.rs` generates.

#![allow(dead_code)]

include!(concat!(env!("OUT_DIR"), "/etcdserverpb.rs"));
