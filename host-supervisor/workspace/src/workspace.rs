//! What the home keeps of each workspace. A sandbox names its workspace by a label, which its forks inherit.
//!
//! | In `workspaces/ID` | Holds |
//! |---|---|
//! | `workspace.json` | The [`Record`] |
//! | `store/` | The [`Store`] |
//! | `bases/COMMIT` | One for each send and sync: the commit that the project had checked out |
//! | `sandboxes/ID` | The [`Kept`] of each sandbox that has been looked at |

use std::fs;
use std::io::Write;
use std::path::{Path, PathBuf};
use std::time::Duration;

use airlock_common::error::{Context, Result, error};
use airlock_common::home::Home;
use airlock_common::ids::{self, Named};
use airlock_common::{files, units};
use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::Remark;
use crate::ignores::Filters;
use crate::store::Store;

pub const LABEL: &str = "airlock.workspace";
const RECORD: &str = "workspace.json";
/// A result stays this long after its last use, once no sandbox or checkpoint needs its workspace.
const RESULT_RETENTION: Duration = Duration::from_hours(30 * 24);
/// A new workspace may still be waiting for its sandbox's template.
const GRACE: Duration = Duration::from_hours(24);

#[derive(Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Record {
    pub dir: PathBuf,
    pub guest_dir: PathBuf,
    pub filters: Filters,
    /// Patterns for the project's files that its git hooks are, or link to.
    pub hooks: Vec<String>,
    /// This stands in if a guest loses its index.
    pub first_base: String,
}

/// What is remembered of one sandbox. Each commit is in the store, unless it is only `reviewed`.
#[derive(Clone, Default, Serialize, Deserialize)]
#[serde(default)]
pub struct Kept {
    pub id: String,
    pub name: String,
    pub(crate) workspace: String,
    pub(crate) kept_ms: u64,
    pub(crate) base: String,
    /// This serves once the sandbox is gone.
    pub(crate) result: Option<String>,
    /// The first few files that the result lacks.
    pub(crate) left_out: Vec<Remark>,
    /// The result of which the user last saw a patch.
    pub(crate) reviewed: Option<String>,
    /// The base, with all that has been applied from it.
    pub(crate) applied: Option<String>,
}

impl Named for Kept {
    fn id(&self) -> &str {
        &self.id
    }

    fn name(&self) -> &str {
        &self.name
    }
}

fn read_json<T: DeserializeOwned>(path: &Path) -> Result<T> {
    let reading = format!("reading {}", path.display());
    serde_json::from_slice(&fs::read(path).context(&reading)?).context(reading)
}

fn write_whole(path: &Path, contents: &[u8]) -> Result<()> {
    let write = || {
        let folder = path.parent().unwrap_or(path);
        fs::create_dir_all(folder)?;
        let mut file = tempfile::NamedTempFile::new_in(folder)?;
        file.write_all(contents)?;
        file.persist(path).map(drop).map_err(|failure| failure.error)
    };
    write().context(format_args!("writing {}", path.display()))
}

fn write_json(path: &Path, value: &impl Serialize) -> Result<()> {
    write_whole(path, &serde_json::to_vec(value).context("the workspace's path")?)
}

fn entries(folder: &Path) -> impl Iterator<Item = fs::DirEntry> + use<> {
    fs::read_dir(folder).into_iter().flatten().flatten()
}

fn results_in(workspace: &Path) -> impl Iterator<Item = Kept> + use<> {
    let all = entries(&workspace.join("sandboxes")).filter_map(|entry| read_json::<Kept>(&entry.path()).ok());
    all.filter(|kept| kept.result.is_some())
}

pub struct Workspace {
    pub id: String,
    pub folder: PathBuf,
    pub record: Record,
    pub store: Store,
}

impl Workspace {
    pub fn save(&self) -> Result<()> {
        write_json(&self.folder.join(RECORD), &self.record)
    }

    pub fn add_base(&self, commit: &str, head: Option<&str>) -> Result<()> {
        write_whole(&self.folder.join("bases").join(commit), head.unwrap_or_default().as_bytes())
    }

    /// A guest says which base it has, so this checks that the host did send it.
    pub fn has_base(&self, commit: &str) -> bool {
        commit.len() == 40
            && commit.bytes().all(|c| c.is_ascii_hexdigit())
            && self.folder.join("bases").join(commit).exists()
    }

    /// Returns the commit that the project had checked out when a base was sent.
    pub fn head_of(&self, base: &str) -> Result<Option<String>> {
        let head = fs::read_to_string(self.folder.join("bases").join(base))
            .context("reading the workspace's base")?;
        Ok(Some(head).filter(|head| !head.is_empty()))
    }

    /// What was kept or applied from another base no longer holds. The review does, since the guest names the base.
    pub fn recall(&self, id: &str, name: &str, base: &str) -> Kept {
        match read_json::<Kept>(&self.folder.join("sandboxes").join(id)).unwrap_or_default() {
            old if old.base == base => old,
            Kept { reviewed, .. } => {
                let [id, name, workspace, base] = [id, name, &self.id, base].map(String::from);
                Kept { id, name, workspace, base, reviewed, ..Kept::default() }
            }
        }
    }

    pub fn remember(&self, kept: &Kept) -> Result<()> {
        write_json(
            &self.folder.join("sandboxes").join(&kept.id),
            &Kept { kept_ms: units::now_ms(), ..kept.clone() },
        )
    }
}

/// The workspaces of one home.
#[derive(Clone)]
pub struct Workspaces {
    pub(crate) home: PathBuf,
}

impl Workspaces {
    pub fn new(home: &Home) -> Self {
        Self { home: home.path().into() }
    }

    fn folder(&self) -> PathBuf {
        self.home.join("workspaces")
    }

    pub(crate) fn create(&self, record: Record) -> Result<Workspace> {
        let id = ids::new();
        let folder = self.folder().join(&id);
        let workspace = Workspace { id, record, store: Store::create(folder.join("store"))?, folder };
        workspace.save()?;
        Ok(workspace)
    }

    pub(crate) fn open(&self, id: &str) -> Result<Workspace> {
        ids::check_name(id)?;
        let folder = self.folder().join(id);
        if !folder.exists() {
            return Err(error!(
                NotFound,
                "its workspace was sent from another home; take its files with `airlock cp`"
            ));
        }
        Ok(Workspace {
            id: id.into(),
            record: read_json(&folder.join(RECORD))?,
            store: Store::open(folder.join("store")),
            folder,
        })
    }

    /// Finds the result of a sandbox that is gone. Of several with one name, this takes the newest.
    pub fn find_kept(&self, wanted: &str) -> Result<Option<Kept>> {
        let mut all: Vec<Kept> =
            entries(&self.folder()).flat_map(|entry| results_in(&entry.path())).collect();
        all.sort_by_key(|kept| std::cmp::Reverse(kept.kept_ms));
        Ok(ids::find(wanted, all.iter())?.cloned())
    }

    /// Returns the workspaces that only a sandbox or a checkpoint could still need.
    pub(crate) fn removable(&self) -> Vec<String> {
        let is_recent =
            |kept: Kept| units::now_ms().saturating_sub(kept.kept_ms) < units::millis(RESULT_RETENTION);
        let is_removable = |entry: &fs::DirEntry| {
            let age = entry
                .metadata()
                .and_then(|folder| folder.modified())
                .ok()
                .and_then(|time| time.elapsed().ok());
            let is_finished = entry.path().join("bases").exists() || age.is_some_and(|age| age > GRACE);
            is_finished && !results_in(&entry.path()).any(is_recent)
        };
        entries(&self.folder())
            .filter(is_removable)
            .filter_map(|entry| entry.file_name().into_string().ok())
            .collect()
    }

    /// Returns the bytes freed.
    pub(crate) fn remove(&self, id: &str) -> u64 {
        let folder = self.folder().join(id);
        let size = files::size_on_disk(&folder);
        files::discard(&folder);
        size
    }
}
