//! The synthetic IPs that DNS has given out. A guest's memory holds them, so they travel with its snapshots.
//!
//! On disk, the table is a line for each name: its serial number, a space, and the name.

use std::collections::{BTreeMap, HashMap};
use std::fs::{self, File};
use std::io::{self, Write};
use std::net::Ipv4Addr;
use std::path::{Path, PathBuf};

use crate::policy::rule::host_name;

const FIRST_ADDRESS: u32 = Ipv4Addr::new(198, 18, 1, 0).to_bits();
const ADDRESS_COUNT: u64 = (Ipv4Addr::new(198, 19, 255, 255).to_bits() - FIRST_ADDRESS) as u64;
/// This is far below [`ADDRESS_COUNT`], so an address stays unused for long before it means another name.
const MAX_NAMES: usize = 16_384;

/// The key is a serial number, from which the address follows.
pub type Table = BTreeMap<u64, String>;

pub fn read(path: &Path) -> Table {
    let text = fs::read_to_string(path).unwrap_or_default();
    // A line without its newline was never given out.
    let entries = text.split_inclusive('\n').filter_map(|line| {
        let (serial, name) = line.strip_suffix('\n')?.split_once(' ')?;
        Some((serial.parse().ok()?, host_name(name)?))
    });
    let all: Table = entries.collect();
    all.into_iter().rev().take(MAX_NAMES).collect()
}

pub fn write(path: &Path, table: &Table) -> io::Result<()> {
    if table.is_empty() {
        return Ok(());
    }
    let lines: String = table.iter().map(|(serial, name)| format!("{serial} {name}\n")).collect();
    let temporary = path.with_extension("new");
    fs::write(&temporary, lines).and_then(|()| fs::rename(temporary, path))
}

pub struct Names {
    /// This is unset once the sandbox's folder may be removed.
    path: Option<PathBuf>,
    table: Table,
    serials: HashMap<String, u64>,
}

impl Names {
    pub fn open(path: PathBuf) -> Self {
        let table = read(&path);
        let serials = table.iter().map(|(serial, name)| (name.clone(), *serial)).collect();
        Self { path: Some(path), table, serials }
    }

    pub fn close(&mut self) {
        self.path = None;
    }

    pub fn address_of(&mut self, name: &str) -> Ipv4Addr {
        let serial = self.serials.get(name).copied().unwrap_or_else(|| self.add(name));
        Ipv4Addr::from_bits(FIRST_ADDRESS + (serial % ADDRESS_COUNT) as u32)
    }

    pub fn name_at(&self, address: Ipv4Addr) -> Option<&str> {
        let offset = Some(u64::from(address.to_bits().checked_sub(FIRST_ADDRESS)?))
            .filter(|&offset| offset < ADDRESS_COUNT)?;
        let newest = *self.table.last_key_value()?.0;
        let serial = newest.checked_sub((newest % ADDRESS_COUNT + ADDRESS_COUNT - offset) % ADDRESS_COUNT)?;
        self.table.get(&serial).map(String::as_str)
    }

    fn add(&mut self, name: &str) -> u64 {
        let serial = self.table.last_key_value().map_or(0, |(newest, _)| newest.saturating_add(1));
        self.table.insert(serial, name.into());
        self.serials.insert(name.into(), serial);
        if let Some((_, oldest)) = (self.table.len() > MAX_NAMES).then(|| self.table.pop_first()).flatten() {
            self.serials.remove(&oldest);
        }
        // On a full disk the name still works, until the sandbox is next restored.
        let _ = self.path.as_ref().map(|path| match serial % MAX_NAMES as u64 {
            0 => write(path, &self.table),
            _ => File::options()
                .append(true)
                .create(true)
                .open(path)?
                .write_all(format!("{serial} {name}\n").as_bytes()),
        });
        serial
    }
}

#[test]
fn the_newest_names_keep_their_addresses_in_bounded_storage() {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("names");
    let start = ADDRESS_COUNT - 10;
    write(&path, &[(start, "first.test".into())].into()).unwrap();
    let mut names = Names::open(path.clone());
    let given: Vec<_> = (0..3 * MAX_NAMES)
        .map(|n| format!("n{n}.test"))
        .map(|name| (names.address_of(&name), name))
        .collect();
    assert!(fs::read_to_string(&path).unwrap().lines().count() <= 2 * MAX_NAMES);
    let mut names = Names::open(path);
    for (at, (address, name)) in given.iter().enumerate() {
        assert_eq!(names.name_at(*address), (at >= 2 * MAX_NAMES).then_some(name.as_str()));
    }
    assert_eq!(names.address_of(&given[3 * MAX_NAMES - 1].1), given[3 * MAX_NAMES - 1].0);
    assert_eq!(names.name_at(Ipv4Addr::LOCALHOST), None);
}
