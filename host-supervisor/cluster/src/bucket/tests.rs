use std::sync::Arc;

use airlock_common::error::Result;
use airlock_common::ids;
use object_store::ObjectStoreExt;
use object_store::memory::InMemory;
use serde_json::json;
use sha2::{Digest, Sha256};
use tokio::runtime::Runtime;

use super::cipher::{Key, RootKey, is_encrypted};
use super::client::{Bucket, MAX_UNCHECKED};
use super::manifest::{Manifest, sha256};

struct Fixture {
    runtime: Runtime,
    bucket: Bucket,
    key: Key,
}

fn root() -> RootKey {
    RootKey::new(&[7; 32])
}

/// These bytes don't compress, so an unencrypted pack holds them as they are.
fn noise(len: u32) -> Vec<u8> {
    (0..len / 32).flat_map(|at| Sha256::digest(at.to_le_bytes())).collect()
}

impl Fixture {
    fn new() -> Self {
        let bucket = Bucket { store: Arc::new(InMemory::new()), prefix: "p/".into() };
        Self { runtime: Runtime::new().unwrap(), bucket, key: root().of_owner("team") }
    }

    fn upload(&self, data: &[u8], base: Option<&str>, encrypt: bool) -> (String, u64) {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, data).unwrap();
        let base = base.map_or_else(Manifest::default, |base| self.manifest(base).unwrap());
        let _inside = self.runtime.enter();
        let key = encrypt.then_some(&self.key);
        self.bucket.upload(&ids::new(), &[("disk", file.path().into())], &base, key).unwrap()
    }

    fn manifest(&self, name: &str) -> Result<Manifest> {
        self.runtime.block_on(self.bucket.manifest(name, &self.key))
    }

    fn download(&self, name: &str) -> Result<Vec<u8>> {
        let folder = tempfile::tempdir().unwrap();
        let manifest = self.manifest(name)?;
        let _inside = self.runtime.enter();
        self.bucket.download(&manifest, &self.key, folder.path())?;
        Ok(std::fs::read(folder.path().join("disk")).unwrap())
    }

    fn get(&self, name: &str) -> Vec<u8> {
        let path = self.bucket.path(name);
        self.runtime.block_on(async { self.bucket.store.get(&path).await?.bytes().await }).unwrap().to_vec()
    }

    fn put(&self, name: &str, data: Vec<u8>) {
        self.runtime.block_on(self.bucket.store.put(&self.bucket.path(name), data.into())).unwrap();
    }

    /// Stores an unencrypted manifest under its right name.
    fn put_manifest(&self, object: Vec<u8>) -> String {
        let name = format!("u/{}", sha256(&object));
        self.put(&name, object);
        name
    }
}

#[test]
fn only_changes_are_sent() {
    let fixture = Fixture::new();
    let mut data = [noise(9_600_000), vec![0; 200_001]].concat();
    for encrypt in [false, true] {
        let (first, all) = fixture.upload(&data, None, encrypt);
        data[5_000_000] ^= 1;
        let (second, change) = fixture.upload(&data, Some(&first), encrypt);
        assert_eq!(fixture.manifest(&first).unwrap().packs.len(), 2);
        assert!(change < all / 100 && fixture.download(&second).unwrap() == data);
    }
}

#[test]
fn an_encrypted_upload_inherits_no_plain_pack_and_shows_no_data_or_hash() {
    let fixture = Fixture::new();
    let data = noise(200_000);
    let shows_data = |manifest: &str| {
        let packs = fixture.manifest(manifest).unwrap().packs;
        packs.iter().any(|pack| fixture.get(pack).windows(32).any(|bytes| bytes == &data[..32]))
    };
    let (plain, _) = fixture.upload(&data, None, false);
    let (encrypted, _) = fixture.upload(&data, Some(&plain), true);
    let (plain_again, _) = fixture.upload(&data, Some(&encrypted), false);
    assert!(shows_data(&plain) && !shows_data(&encrypted) && shows_data(&plain_again));
    assert!(is_encrypted(&encrypted) && fixture.download(&encrypted).unwrap() == data);

    // The same data twice has no name and no ciphertext in common.
    let (twin, _) = fixture.upload(&data, None, true);
    let [one, other] = [&encrypted, &twin].map(|name| fixture.manifest(name).unwrap().packs.remove(0));
    assert_ne!(one.split_once('/').unwrap().1, other.split_once('/').unwrap().1);
    assert_ne!(fixture.get(&one)[..32], fixture.get(&other)[..32]);

    for stranger in
        [root().of_owner("other"), root().of_image("team"), RootKey::new(&[8; 32]).of_owner("team")]
    {
        let refusal = fixture.runtime.block_on(fixture.bucket.manifest(&encrypted, &stranger)).err().unwrap();
        assert!(refusal.to_string().contains("another key"));
    }
}

#[test]
fn a_changed_cut_swapped_or_unencrypted_object_is_refused() {
    let fixture = Fixture::new();
    let data = noise(200_000);
    let objects = |data: &[u8], encrypt| {
        let (manifest, _) = fixture.upload(data, None, encrypt);
        [fixture.manifest(&manifest).unwrap().packs.remove(0), manifest]
    };
    for encrypt in [false, true] {
        let own = objects(&data, encrypt);
        let of_other_data = objects(&Vec::from_iter(data.iter().map(|byte| !byte)), encrypt);
        let of_other_mode = objects(&data, !encrypt);
        for (index, name) in own.iter().enumerate() {
            let intact = fixture.get(name);
            let flipped = |at: usize| {
                let mut object = intact.clone();
                object[at] ^= 1;
                object
            };
            let forgeries = [
                flipped(0),
                flipped(intact.len() / 2),
                flipped(intact.len() - 1),
                intact[..10].to_vec(),
                fixture.get(&of_other_data[index]),
                fixture.get(&of_other_mode[index]),
            ];
            for forgery in forgeries {
                fixture.put(name, forgery);
                let refusal = fixture.download(&own[1]).unwrap_err().to_string();
                assert!(refusal.contains(&format!("{name} is damaged")), "{refusal}");
            }
            fixture.put(name, intact);
        }
        assert!(fixture.download(&own[1]).unwrap() == data);
    }
}

#[test]
fn a_manifest_whose_numbers_point_nowhere_is_refused() {
    let fixture = Fixture::new();
    let is_read = |chunk: [u64; 3], file: &str, part: [u64; 2]| {
        let chunks = json!([["hash", chunk[0], chunk[1], chunk[2]]]);
        let manifest =
            json!({"packs": ["u/p"], "chunks": chunks, "files": {file: {"len": 9, "parts": [part]}}});
        let object = zstd::encode_all(manifest.to_string().as_bytes(), 1).unwrap();
        fixture.manifest(&fixture.put_manifest(object)).is_ok()
    };
    assert!(is_read([0, 0, 9], "disk", [0, 0]));
    for chunk in [[1, 0, 9], [0, u64::MAX, 9], [0, 0, 0], [0, 0, 1 << 40]] {
        assert!(!is_read(chunk, "disk", [0, 0]), "{chunk:?}");
    }
    assert!(!is_read([0, 0, 9], "disk", [0, 1]) && !is_read([0, 0, 9], "disk", [9, 0]));
    assert!(!is_read([0, 0, 9], "../disk", [0, 0]));
}

#[test]
fn a_long_manifest_is_read_whole() {
    let fixture = Fixture::new();
    let (short, _) = fixture.upload(b"data", None, false);
    // zstd skips a frame with this magic number.
    let header = [0x184D_2A50, MAX_UNCHECKED as u32].map(u32::to_le_bytes).concat();
    let long = fixture.put_manifest([header, vec![0; MAX_UNCHECKED], fixture.get(&short)].concat());
    assert_eq!(fixture.download(&long).unwrap(), b"data");
}

/// Python's `cryptography` made these. If they change, no existing bucket opens.
#[test]
fn the_keys_and_nonces_stay_the_same() {
    let mut chunk = hex::decode("f4b6f674cfeef125df09b4741fab79d34c4a905c5c").unwrap();
    assert_eq!(root().of_owner("team").for_pack("u/p.enc").decrypt(300, &mut chunk).unwrap(), b"chunk");
    let mut manifest =
        [vec![9; 32], hex::decode("0d9c2eb9a5d53da36c20d292cb03c822999dae7e").unwrap()].concat();
    assert_eq!(root().of_image("id").decrypt_manifest(&mut manifest).unwrap(), b"list");
}
