//! Charges each image to the owners who built it, until it is gone.
//!
//! A rebuild or a removal leaves an image that no template names. It still counts, and is evicted when its owner
//! needs the room and no record refers to it. Work that will write such a record pins the image until it has.

use std::collections::{HashMap, HashSet};
use std::fs;
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::{Arc, Mutex};

use airlock_common::error::Result;
use airlock_common::home::{Folder, Home};
use airlock_common::locks::lock;
use airlock_common::{OPERATOR, files};
use tokio::task::block_in_place;

use super::cache::{self, IMAGE_MARKER, cache_folder};
use super::kernel::debian_images;
use crate::account::{Meter, Resource};
use crate::image;
use crate::records::{SandboxRecord, SnapshotRecord, TemplateRecord};
use crate::store::Store;

pub struct Images {
    home: Home,
    store: Arc<Store>,
    state: Mutex<State>,
    /// Evictions take turns. Nothing else waits for one.
    evicting: Mutex<()>,
}

#[derive(Default)]
struct State {
    /// The size of each image, by owner and id.
    charged: HashMap<String, HashMap<String, u64>>,
    /// The images that each owner's templates name, which every node of a cluster counts.
    named: HashMap<String, HashSet<String>>,
    pins: HashMap<String, usize>,
    /// The images that nothing has pinned since the current eviction began.
    candidates: HashSet<String>,
}

impl State {
    /// Returns the owner's images that neither a pin nor one of its templates keeps, with their sizes.
    fn idle<'a>(&'a self, owner: &'a str) -> impl Iterator<Item = (&'a String, &'a u64)> {
        let own = self.charged.get(owner).into_iter().flatten();
        own.filter(move |(id, _)| !self.pins.contains_key(*id) && !self.is_named(owner, id))
    }

    fn is_named(&self, owner: &str, id: &str) -> bool {
        self.named.get(owner).is_some_and(|named| named.contains(id))
    }
}

/// Keeps images from being evicted, until it is dropped.
pub struct PinnedImages {
    images: Arc<Images>,
    ids: Mutex<Vec<String>>,
}

impl PinnedImages {
    pub fn new(images: &Arc<Images>) -> Self {
        Self { images: images.clone(), ids: Mutex::default() }
    }

    pub fn add(&self, id: &str) {
        lock(&self.ids).push(id.into());
        let mut state = lock(&self.images.state);
        state.candidates.remove(id);
        *state.pins.entry(id.into()).or_default() += 1;
    }
}

impl Drop for PinnedImages {
    fn drop(&mut self) {
        let pins = &mut lock(&self.images.state).pins;
        for id in lock(&self.ids).drain(..) {
            if let Some(others @ 1..) = pins.remove(&id).map(|count| count - 1) {
                pins.insert(id, others);
            }
        }
    }
}

impl Images {
    pub fn load(home: &Home, store: Arc<Store>) -> Arc<Self> {
        let images = Self { home: home.clone(), store, state: Mutex::default(), evicting: Mutex::default() };
        for owner in cache::owners(home) {
            let names: Vec<_> = cache::names(&cache_folder(home, &owner)).collect();
            for id in names.iter().filter_map(|name| name.strip_prefix(IMAGE_MARKER)) {
                images.charge(&owner, id, images.size(id).unwrap_or(0));
            }
        }
        Arc::new(images)
    }

    /// Returns `None` unless the image is on this host. Its kernel is a link to one that all share.
    pub fn size(&self, id: &str) -> Option<u64> {
        image::root(&self.home, id).metadata().ok().map(|root| root.blocks() * 512)
    }

    pub fn is_charged(&self, owner: &str, id: &str) -> bool {
        lock(&self.state).charged.get(owner).is_some_and(|images| images.contains_key(id))
    }

    pub fn charge(&self, owner: &str, id: &str, bytes: u64) {
        self.charge_in(&mut lock(&self.state), owner, id, bytes);
    }

    fn charge_in(&self, state: &mut State, owner: &str, id: &str, bytes: u64) {
        if owner != OPERATOR
            && state.charged.entry(owner.into()).or_default().insert(id.into(), bytes).is_none()
        {
            // Without its marker, an image still counts until a restart, and after that if a template names it.
            let _ = fs::create_dir_all(cache_folder(&self.home, owner))
                .and_then(|()| fs::write(self.marker(owner, id), ""));
        }
    }

    fn release(&self, state: &mut State, owner: &str, id: &str) {
        state.charged.get_mut(owner).and_then(|images| images.remove(id));
        let _ = fs::remove_file(self.marker(owner, id));
    }

    fn marker(&self, owner: &str, id: &str) -> PathBuf {
        cache_folder(&self.home, owner).join(format!("{IMAGE_MARKER}{id}"))
    }

    /// Charges the images of all of these, wherever they were built, and forgets the others that aren't here.
    pub fn sync_with(&self, templates: &[TemplateRecord]) {
        let mut named = HashMap::<_, HashSet<_>>::new();
        let is_first = |template: &&TemplateRecord| {
            named.entry(template.owner.clone()).or_default().insert(template.image.clone())
        };
        let distinct: Vec<_> = templates.iter().filter(is_first).collect();
        let state = &mut *lock(&self.state);
        state.named = named;
        for TemplateRecord { owner, image, image_bytes, .. } in distinct {
            let known = state.charged.get(owner).and_then(|images| images.get(image));
            if owner != OPERATOR && known.is_none_or(|&bytes| bytes == 0) {
                self.charge_in(state, owner, image, image_bytes.or_else(|| self.size(image)).unwrap_or(0));
            }
        }
        let charged =
            state.charged.iter().flat_map(|(owner, images)| images.keys().map(move |id| (owner, id)));
        let gone = charged.filter(|&(owner, id)| !state.is_named(owner, id) && self.size(id).is_none());
        for (owner, id) in gone.map(|(owner, id)| (owner.clone(), id.clone())).collect::<Vec<_>>() {
            self.release(state, &owner, &id);
        }
    }

    /// Releases the images that none of the owner's records refers to. One that another owner uses becomes theirs.
    fn evict_unused(&self, owner: &str) -> Result<()> {
        let _evicting = lock(&self.evicting);
        let mut unused: HashSet<String> = {
            let state = &mut *lock(&self.state);
            state.candidates = state.idle(owner).map(|(id, _)| id.clone()).collect();
            state.candidates.clone()
        };
        // Sandboxes come first: one that is checkpointed and removed meanwhile is then seen in its checkpoint.
        let sandboxes = self.store.all::<SandboxRecord>()?.into_iter();
        let mut users: Vec<_> = sandboxes.map(|it| (it.owner, it.setup.image)).collect();
        users.extend(self.store.all::<SnapshotRecord>()?.into_iter().map(|it| (it.owner, it.setup.image)));
        for (_, id) in users.iter().filter(|(user, _)| user == owner) {
            unused.remove(id);
        }
        if unused.is_empty() {
            return Ok(());
        }
        users.extend(debian_images(&self.home).map(|id| (OPERATOR.into(), id)));

        let trash = self.home.scratch()?;
        let mut state = lock(&self.state);
        for id in unused {
            if !state.candidates.remove(&id) || state.is_named(owner, &id) {
                continue;
            }
            let bytes = self.size(&id).unwrap_or(0);
            self.release(&mut state, owner, &id);
            let mut is_needed = state.charged.values().any(|images| images.contains_key(&id))
                || state.is_named(OPERATOR, &id);
            for (user, _) in users.iter().filter(|(_, used)| *used == id) {
                is_needed = true;
                self.charge_in(&mut state, user, &id, bytes);
            }
            if !is_needed {
                let _ = fs::rename(self.home.entry(Folder::Images, &id), trash.path().join(&id));
            }
        }
        drop(state);
        files::discard(trash.path());
        Ok(())
    }
}

impl Meter for Images {
    fn measure(&self, owner: &str, resource: Resource) -> u64 {
        match resource {
            Resource::Storage => {
                lock(&self.state).charged.get(owner).map_or(0, |images| images.values().sum())
            }
            _ => 0,
        }
    }

    fn measure_on_node(&self, owner: &str, resource: Resource) -> u64 {
        let state = lock(&self.state);
        let own = state.charged.get(owner).filter(|_| resource == Resource::Storage).into_iter().flatten();
        own.filter(|(id, _)| !state.is_named(owner, id)).map(|(_, bytes)| bytes).sum()
    }

    /// Only an eviction finds out which of these a sandbox or a snapshot keeps.
    fn evictable(&self, owner: &str, resource: Resource) -> u64 {
        lock(&self.state).idle(owner).filter(|_| resource == Resource::Storage).map(|(_, bytes)| bytes).sum()
    }

    fn evict(&self, owner: &str, resource: Resource, _: u64) {
        if resource == Resource::Storage
            && let Err(error) = block_in_place(|| self.evict_unused(owner))
        {
            tracing::warn!(owner, "evicting unused images: {error}");
        }
    }
}

#[tokio::test(flavor = "multi_thread")]
async fn an_image_counts_until_it_is_gone_and_goes_only_when_nothing_needs_it() {
    const BYTES: u64 = 64 << 10;
    let folder = tempfile::tempdir().unwrap();
    let home = Home::at(folder.path()).unwrap();
    home.prepare().unwrap();
    let store = Arc::new(Store::open(&home).unwrap());
    let built = Images::load(&home, store.clone());
    let ids = ["named", "pinned", "borrowed", "unused"];
    for id in ids {
        fs::create_dir(home.entry(Folder::Images, id)).unwrap();
        fs::write(image::root(&home, id), [1; BYTES as usize]).unwrap();
        built.charge("a", id, BYTES);
    }
    let template = |id: &str, image_bytes| TemplateRecord {
        id: id.into(),
        owner: "a".into(),
        image: id.into(),
        image_bytes,
        ..TemplateRecord::default()
    };
    let templates = [template("named", None), template("on another node", Some(10 * BYTES))];
    store.put_all(&Vec::from_iter(&templates)).await.unwrap();
    let mut sandbox = SandboxRecord { owner: "b".into(), ..crate::fixtures::record("sandbox") };
    sandbox.setup.image = "borrowed".into();
    store.put(&sandbox).await.unwrap();

    let images = Images::load(&home, store.clone());
    let used = || ["a", "b"].map(|owner| images.measure(owner, Resource::Storage) / BYTES);
    let present = || ids.map(|id| images.size(id).is_some());
    images.sync_with(&templates);
    assert_eq!((used(), images.measure_on_node("a", Resource::Storage)), ([14, 0], 3 * BYTES));
    let pinned = PinnedImages::new(&images);
    pinned.add("pinned");
    images.evict("a", Resource::Storage, 1);
    assert_eq!((used(), present()), ([12, 1], [true, true, true, false]));

    drop(pinned);
    store.delete(&sandbox).await.unwrap();
    images.sync_with(&templates[..1]);
    ["a", "b"].into_iter().for_each(|owner| images.evict(owner, Resource::Storage, 1));
    assert_eq!((used(), present()), ([1, 0], [true, false, false, false]));
}
