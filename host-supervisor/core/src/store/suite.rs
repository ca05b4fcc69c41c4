//! What every [`RecordStore`] must do. The cluster's tests run it on etcd.

use super::backend::{RecordStore, Row};

/// Panics if `records`, which must be empty, breaks the contract.
pub async fn check(records: &dyn RecordStore) {
    let row = |kind, id: &str, json: &str| Row {
        kind,
        id: id.into(),
        owner: "team".into(),
        json: json.into(),
        was_local: false,
    };
    let all = |kind| {
        records.all(kind).map(|all| all.into_iter().collect::<std::collections::BTreeSet<_>>()).unwrap()
    };
    assert!(all("key").is_empty());
    records.put(&[row("key", "a", "1"), row("key", "a/é", "2"), row("keys", "a", "3")]).await.unwrap();
    records.put(&[row("key", "a", "4")]).await.unwrap();
    assert_eq!(all("key"), ["2".into(), "4".into()].into());
    for _ in 0..2 {
        records.delete("key", "a").await.unwrap();
    }
    assert_eq!((all("key"), all("keys")), (["2".into()].into(), ["3".into()].into()));
    let many: Vec<Row> = (0..256).map(|at| row("secret", &at.to_string(), &at.to_string())).collect();
    records.put(&many).await.unwrap();
    assert_eq!(all("secret").len(), 256);
}

#[tokio::test]
async fn sqlite_keeps_records() {
    let folder = tempfile::tempdir().unwrap();
    let home = airlock_common::home::Home::at(folder.path()).unwrap();
    check(&super::sqlite::Sqlite::open(&home).unwrap()).await;
}
