//! What a release stored must open in every later one. The fixtures are never edited.

use std::fs;

use airlock_common::home::Home;
use airlock_egress::{Gateway, SecretRecord, names};
use airlock_vmm::VmMetadata;
use serde_json::{Value, json};

use crate::records::{KeyRecord, SandboxRecord, SnapshotRecord, TemplateRecord};
use crate::store::Store;

fn home() -> (Home, tempfile::TempDir) {
    let folder = tempfile::tempdir().unwrap();
    (Home::at(folder.path()).unwrap(), folder)
}

/// A later release may add fields, and must lose none.
fn holds(now: &Value, then: &Value) -> bool {
    match then {
        Value::Object(fields) => {
            fields.iter().all(|(name, value)| now.get(name).is_some_and(|now| holds(now, value)))
        }
        _ => now == then,
    }
}

#[test]
fn records_of_format_1_open_whole() {
    let (home, _folder) = home();
    let rows: Vec<_> = crate::fixtures::rows().collect();
    let old = rusqlite::Connection::open(home.path().join("airlock.db")).unwrap();
    let schema = "CREATE TABLE records (kind TEXT, id TEXT, owner TEXT NOT NULL, json TEXT NOT NULL, PRIMARY KEY (kind, id))";
    old.execute_batch(&format!("{schema}; PRAGMA user_version = 1")).unwrap();
    for (kind, record) in &rows {
        let row = (kind, record["id"].as_str(), record["owner"].as_str(), record.to_string());
        old.execute("INSERT INTO records VALUES (?, ?, ?, ?)", row).unwrap();
    }
    let store = Store::open(&home).unwrap();
    let now = json!({
        "key": store.all::<KeyRecord>().unwrap(),
        "secret": store.all::<SecretRecord>().unwrap(),
        "template": store.all::<TemplateRecord>().unwrap(),
        "sandbox": store.all::<SandboxRecord>().unwrap(),
        "snapshot": store.all::<SnapshotRecord>().unwrap(),
    });
    for (kind, then) in &rows {
        assert!(now[kind].as_array().unwrap().iter().any(|now| holds(now, then)), "{then}");
    }
}

#[tokio::test]
async fn a_secret_of_format_1_opens() {
    let (home, _folder) = home();
    fs::create_dir(home.path().join("keys")).unwrap();
    fs::write(home.path().join("keys/secrets.key"), [7; 32]).unwrap();
    let record = json!({
        "id": "team/TOKEN", "owner": "team", "name": "TOKEN", "hosts": ["example.com"], "header": "X-Key: {}",
        "sealed": "000102030405060708090a0b63a39f11717cbc6b4d908de991304e878853fdf5974060b50681a083a50e9d6e",
    });
    let store = Store::open(&home).unwrap();
    store.put(&serde_json::from_value::<SecretRecord>(record).unwrap()).await.unwrap();
    let gateway = Gateway::open(&home, Default::default()).unwrap();
    gateway.load_secrets(store.all().unwrap()).unwrap();
    let secret = gateway.secrets.find("team", "TOKEN").unwrap();
    assert_eq!(secret.reveal().await.unwrap().value, "hush");
}

#[test]
fn a_vm_and_its_names_of_format_1_open() {
    let facts = json!({
        "id": "v1", "uid": 7, "build": {"backend": "qemu", "version": "7.2.0", "cpu": "c", "devices": 1},
        "machine": {"cpus": 1, "memory_bytes": 536870912, "disk_bytes": 8589934592u64},
        "cgroup": [{"path": "/sys/fs/cgroup/airlock/v1", "controllers": ["cpu"], "is_v2": true}],
    });
    assert!(holds(&json!(serde_json::from_value::<VmMetadata>(facts.clone()).unwrap()), &facts));
    let (home, _folder) = home();
    fs::write(home.path().join("names"), "3 example.com\n").unwrap();
    assert_eq!(names::read(&home.path().join("names")), [(3, "example.com".into())].into());
}

#[test]
fn an_export_of_format_1_opens_and_a_newer_one_is_refused() {
    let (home, _folder) = home();
    home.prepare().unwrap();
    let path = home.path().join("export");
    let mut export = hex::decode(include_str!("../fixtures/export-1.hex").replace('\n', "")).unwrap();
    fs::write(&path, &export).unwrap();
    let (record, folder) = crate::snapshot::archive::import(&home, &path, true).unwrap();
    assert_eq!((record.name.as_str(), record.has_memory), ("before", true));
    assert!(fs::read(folder.path().join("disk")).unwrap().starts_with(b"disk"));

    export[24] = 2;
    let body = export.len() - 40;
    let checksum = export.len() - 32;
    let sum = <sha2::Sha256 as sha2::Digest>::digest(&export[..body]);
    export[checksum..].copy_from_slice(&sum);
    fs::write(&path, &export).unwrap();
    assert!(
        crate::snapshot::archive::import(&home, &path, true).unwrap_err().to_string().contains("format 2")
    );
}
