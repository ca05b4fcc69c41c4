//! Builds the requests that Airlock sends to Firecracker.
//!
//! They use `firecracker-rs-sdk`'s models where those match Firecracker 1.16, and each struct here says
//! why its model doesn't. Some models send `null` for an unset option, which Firecracker reads as absent.

use airlock_common::units::MIB;
use firecracker_rs_sdk::models::{
    ActionType, BackendType, BootSource, EntropyDevice, InstanceActionInfo, MachineConfiguration,
    MemoryBackend, SnapshotCreateParams, SnapshotType, TokenBucket, VM_STATE_PAUSED, VM_STATE_RESUMED, Vsock,
};
use hyper::Method;
use serde::Serialize;

use super::paths::{DISK, IMAGE, INITRAMFS, KERNEL, MEMORY, SAVED_MEMORY, SAVED_STATE, STATE, VSOCK_SOCKET};
use crate::cpu::VIRTUALIZATION_BITS;
use crate::machine::Machine;

const GUEST_CID: u32 = 3;

pub struct Request {
    pub method: Method,
    pub path: String,
    pub body: String,
    /// This adds a field that Firecracker 1.16 lacks.
    pub newer_body: Option<String>,
}

impl Request {
    fn new(method: Method, path: &str, body: &impl Serialize) -> Self {
        let body = serde_json::to_string(body).expect("every path in a request is UTF-8");
        Self { method, path: path.into(), body, newer_body: None }
    }

    fn with_newer_field(self, name: &str, value: bool) -> Self {
        let mut body: serde_json::Value = serde_json::from_str(&self.body).expect("it was just written");
        body[name] = value.into();
        Self { newer_body: Some(body.to_string()), ..self }
    }
}

/// The SDK spells the cache type `WriteBack`, which Firecracker refuses.
#[derive(Serialize)]
struct Drive {
    drive_id: &'static str,
    path_on_host: &'static str,
    is_root_device: bool,
    is_read_only: bool,
    cache_type: &'static str,
}

/// The SDK's `PartialDrive` holds the SDK's misspelt rate limiter.
#[derive(Serialize)]
struct DriveUpdate {
    drive_id: &'static str,
    rate_limiter: RateLimiter,
}

/// The SDK's `PartialDrive` would send its rate limiter too.
#[derive(Serialize)]
struct DrivePath {
    drive_id: &'static str,
    path_on_host: &'static str,
}

/// The SDK sends `bandwidth` as `banwidth`, which Firecracker refuses.
#[derive(Serialize)]
struct RateLimiter {
    bandwidth: TokenBucket,
    ops: TokenBucket,
}

/// The SDK lacks `free_page_reporting`.
#[derive(Serialize)]
struct Balloon {
    amount_mib: u32,
    deflate_on_oom: bool,
    free_page_reporting: bool,
}

/// The SDK lacks `track_dirty_pages`, and has only the deprecated `enable_diff_snapshots`.
#[derive(Serialize)]
struct SnapshotLoad {
    snapshot_path: &'static str,
    mem_backend: MemoryBackend,
    track_dirty_pages: bool,
    resume_vm: bool,
}

/// The SDK's `CPUConfig` also sends fields that only ARM has, which Firecracker refuses.
#[derive(Serialize)]
struct CpuTemplate {
    cpuid_modifiers: [LeafModifier; 2],
}

#[derive(Serialize)]
struct LeafModifier {
    leaf: String,
    subleaf: &'static str,
    flags: u32,
    modifiers: [RegisterModifier; 1],
}

#[derive(Serialize)]
struct RegisterModifier {
    register: &'static str,
    /// An `x` leaves that bit as it is.
    bitmap: String,
}

/// Without VMX or SVM in its CPUID, KVM refuses a guest nested virtualisation. That would expose much of the
/// host's kernel, and no snapshot holds its state.
fn hide_virtualization() -> Request {
    let cpuid_modifiers = VIRTUALIZATION_BITS.map(|(leaf, bit)| {
        let bitmap = format!("0b{}0{}", "x".repeat(31 - bit as usize), "x".repeat(bit as usize));
        let modifiers = [RegisterModifier { register: "ecx", bitmap }];
        LeafModifier { leaf: format!("{leaf:#x}"), subleaf: "0x0", flags: 0, modifiers }
    });
    Request::new(Method::PUT, "/cpu-config", &CpuTemplate { cpuid_modifiers })
}

/// Returns the requests that configure and start a new VM, in order.
pub fn boot(machine: Machine, kernel_arguments: String) -> [Request; 9] {
    let config = MachineConfiguration {
        vcpu_count: machine.cpus as isize,
        mem_size_mib: (machine.memory_bytes / MIB) as isize,
        track_dirty_pages: Some(true),
        cpu_template: None,
        smt: None,
        huge_pages: None,
    };
    let source = BootSource {
        kernel_image_path: KERNEL.into(),
        initrd_path: Some(INITRAMFS.into()),
        boot_args: Some(kernel_arguments),
    };
    let vsock = Vsock { guest_cid: GUEST_CID, uds_path: VSOCK_SOCKET.into(), vsock_id: None };
    let balloon = Balloon { amount_mib: 0, deflate_on_oom: true, free_page_reporting: true };
    [
        Request::new(Method::PUT, "/machine-config", &config),
        hide_virtualization(),
        Request::new(Method::PUT, "/boot-source", &source),
        add_drive(IMAGE, true),
        add_drive(DISK, false).with_newer_field("discard", true),
        Request::new(Method::PUT, "/vsock", &vsock),
        Request::new(Method::PUT, "/balloon", &balloon),
        Request::new(Method::PUT, "/entropy", &EntropyDevice { rate_limiter: None }),
        Request::new(Method::PUT, "/actions", &InstanceActionInfo { action_type: ActionType::InstanceStart }),
    ]
}

fn add_drive(name: &'static str, is_read_only: bool) -> Request {
    // The default cache type, "Unsafe", ignores the guest's flushes.
    let drive = Drive {
        drive_id: name,
        path_on_host: name,
        is_root_device: false,
        is_read_only,
        cache_type: "Writeback",
    };
    Request::new(Method::PUT, &format!("/drives/{name}"), &drive)
}

pub fn limit_rate(drive_id: &'static str, bytes_per_second: u64, operations_per_second: u64) -> Request {
    let per_second = |size| TokenBucket { size, refill_time: 1000, one_time_burst: None };
    let rate_limiter =
        RateLimiter { bandwidth: per_second(bytes_per_second), ops: per_second(operations_per_second) };
    Request::new(Method::PATCH, &format!("/drives/{drive_id}"), &DriveUpdate { drive_id, rate_limiter })
}

/// Firecracker reads the file's size again, and tells the guest.
pub fn reopen_drive(drive_id: &'static str) -> Request {
    Request::new(
        Method::PATCH,
        &format!("/drives/{drive_id}"),
        &DrivePath { drive_id, path_on_host: drive_id },
    )
}

pub fn pause() -> Request {
    Request::new(Method::PATCH, "/vm", &VM_STATE_PAUSED)
}

pub fn resume() -> Request {
    Request::new(Method::PATCH, "/vm", &VM_STATE_RESUMED)
}

pub fn load_snapshot(resume_vm: bool) -> Request {
    let mem_backend = MemoryBackend { backend_type: BackendType::File, backend_path: MEMORY.into() };
    let load = SnapshotLoad { snapshot_path: STATE, mem_backend, track_dirty_pages: true, resume_vm };
    Request::new(Method::PUT, "/snapshot/load", &load)
}

pub fn create_snapshot(kind: SnapshotType) -> Request {
    // Its files are read once and unlinked, so a sync would only keep the guest stopped for longer.
    create_snapshot_at(SAVED_STATE, SAVED_MEMORY, Some(kind)).with_newer_field("sync_snapshot_files", false)
}

/// This request always fails, since both of its paths name a folder.
pub fn create_unwritable_snapshot() -> Request {
    create_snapshot_at(".", ".", None)
}

fn create_snapshot_at(state: &str, memory: &str, snapshot_type: Option<SnapshotType>) -> Request {
    let create = SnapshotCreateParams {
        snapshot_path: state.into(),
        mem_file_path: memory.into(),
        snapshot_type,
        // Firecracker no longer has this field, and refuses unknown ones.
        version: None,
    };
    Request::new(Method::PUT, "/snapshot/create", &create)
}

#[cfg(test)]
mod tests {
    use serde_json::{Value, json};

    use super::*;

    #[track_caller]
    fn assert_sends(request: Request, line: &str, body: Value) {
        assert_eq!(format!("{} {}", request.method, request.path), line);
        assert_eq!(serde_json::from_str::<Value>(&request.body).unwrap(), body);
    }

    #[test]
    fn boot_requests_match_firecrackers_api() {
        let machine = Machine { cpus: 2, memory_bytes: 512 * MIB, disk_bytes: 0 };
        let [config, cpu, source, image, disk, vsock, balloon, entropy, start] =
            boot(machine, "quiet".into());
        assert_sends(
            config,
            "PUT /machine-config",
            json!({"vcpu_count": 2, "mem_size_mib": 512, "track_dirty_pages": true}),
        );
        let without = |leaf: &str, bitmap: &str| {
            let modifiers = json!([{"register": "ecx", "bitmap": bitmap}]);
            json!({"leaf": leaf, "subleaf": "0x0", "flags": 0, "modifiers": modifiers})
        };
        let vmx = without("0x1", "0bxxxxxxxxxxxxxxxxxxxxxxxxxx0xxxxx");
        let svm = without("0x80000001", "0bxxxxxxxxxxxxxxxxxxxxxxxxxxxxx0xx");
        assert_sends(cpu, "PUT /cpu-config", json!({"cpuid_modifiers": [vmx, svm]}));
        assert_sends(
            source,
            "PUT /boot-source",
            json!({"kernel_image_path": "kernel", "initrd_path": "initramfs", "boot_args": "quiet"}),
        );
        for (request, name, is_read_only) in [(image, "image", true), (disk, "disk", false)] {
            let body = json!({
                "drive_id": name, "path_on_host": name, "is_root_device": false,
                "is_read_only": is_read_only, "cache_type": "Writeback",
            });
            assert_sends(request, &format!("PUT /drives/{name}"), body);
        }
        assert_sends(vsock, "PUT /vsock", json!({"guest_cid": 3, "uds_path": "vsock.sock"}));
        assert_sends(
            balloon,
            "PUT /balloon",
            json!({"amount_mib": 0, "deflate_on_oom": true, "free_page_reporting": true}),
        );
        assert_sends(entropy, "PUT /entropy", json!({"rate_limiter": null}));
        assert_sends(start, "PUT /actions", json!({"action_type": "InstanceStart"}));
    }

    #[test]
    fn the_rate_limit_request_matches_firecrackers_api() {
        let bucket = |size: u64| json!({"size": size, "refill_time": 1000, "one_time_burst": null});
        let body = json!({"drive_id": "disk", "rate_limiter": {"bandwidth": bucket(5), "ops": bucket(7)}});
        assert_sends(limit_rate(DISK, 5, 7), "PATCH /drives/disk", body);
    }

    #[test]
    fn snapshot_requests_match_firecrackers_api() {
        assert_sends(pause(), "PATCH /vm", json!({"state": "Paused"}));
        assert_sends(resume(), "PATCH /vm", json!({"state": "Resumed"}));
        for (kind, name) in [(SnapshotType::Full, "Full"), (SnapshotType::Diff, "Diff")] {
            let body = json!({"snapshot_type": name, "snapshot_path": "saved-state", "mem_file_path": "saved-memory"});
            assert_sends(create_snapshot(kind), "PUT /snapshot/create", body);
        }
        assert_sends(
            create_unwritable_snapshot(),
            "PUT /snapshot/create",
            json!({"snapshot_path": ".", "mem_file_path": "."}),
        );
        for resume_vm in [true, false] {
            let body = json!({
                "snapshot_path": "state", "mem_backend": {"backend_type": "File", "backend_path": "memory"},
                "track_dirty_pages": true, "resume_vm": resume_vm,
            });
            assert_sends(load_snapshot(resume_vm), "PUT /snapshot/load", body);
        }
    }
}
