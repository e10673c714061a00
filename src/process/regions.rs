//! Which route each thread's new blocks take.
//!
//! Each thread has a stack of regions. Other threads may join a region, and any thread may close it,
//! so a stack may hold closed entries until its own thread next changes it.

use std::cell::RefCell;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU64, AtomicUsize, Ordering::Relaxed};

use rustc_hash::FxHashMap;

use crate::base::error::{Error, Result};
use crate::base::policy::Policy;
use crate::base::settings::Launch;
use crate::driver::{DeviceId, Devices};
use crate::runtime::core::{Core, Route};
use crate::runtime::tag::OpenRegion;

#[derive(Clone)]
pub(crate) struct Region {
    pub route: Route,
    pub devices: Devices,
}

/// A thread's innermost region as separate settings, for callers that change one at a time.
#[derive(Clone, PartialEq)]
pub(crate) struct RegionSettings {
    pub is_on: bool,
    pub tag: String,
    pub policy: Policy,
    pub devices: Devices,
}

impl RegionSettings {
    fn of(Region { route, devices }: &Region) -> Self {
        Self { is_on: true, tag: route.tag().into(), policy: route.policy(), devices: *devices }
    }

    /// What a process starts with.
    pub fn initial(launch: Launch) -> Self {
        let policy = launch.policy;
        Self { is_on: false, tag: "default".into(), policy, devices: Devices::EveryCuda }
    }

    pub fn region(&self, core: &Core) -> Result<Region> {
        Ok(Region { route: core.route(&self.tag, self.policy)?, devices: self.devices })
    }
}

#[derive(Clone)]
enum Target {
    In(Region),
    /// Opts out of every region beneath, and keeps any settings that were changed meanwhile.
    Outside(Option<Box<RegionSettings>>),
}

/// What the threads in one region have in common.
struct Scope {
    id: u64,
    is_open: AtomicBool,
}

impl Scope {
    fn open() -> Arc<Self> {
        static NEXT_ID: AtomicU64 = AtomicU64::new(1);
        OPEN.fetch_add(1, Relaxed);
        Arc::new(Self { id: NEXT_ID.fetch_add(1, Relaxed), is_open: AtomicBool::new(true) })
    }

    fn close(&self) {
        if self.is_open.swap(false, Relaxed) {
            OPEN.fetch_sub(1, Relaxed);
        }
    }
}

#[derive(Clone, Copy, PartialEq, Eq)]
enum Origin {
    Entered,
    /// Another thread entered the region.
    Joined,
    /// The entry was made by changing settings outside any region, and cannot be exited.
    Floor,
}

#[derive(Clone)]
struct Entry {
    scope: Arc<Scope>,
    target: Target,
    origin: Origin,
    /// The coroutine or generator that entered the region is not running.
    is_suspended: bool,
}

impl Entry {
    fn applies(&self) -> bool {
        !self.is_suspended && self.scope.is_open.load(Relaxed)
    }
}

/// The process's open regions, by id.
#[derive(Default)]
pub(super) struct Registry(FxHashMap<u64, (Entry, Option<OpenRegion>)>);

/// Innermost last.
struct Stack(Vec<Entry>);

impl Drop for Stack {
    fn drop(&mut self) {
        self.0
            .iter()
            .filter(|entry| entry.origin != Origin::Joined)
            .for_each(|entry| end(&entry.scope));
    }
}

thread_local! {
    static STACK: RefCell<Stack> = const { RefCell::new(Stack(Vec::new())) };
}

static OPEN: AtomicUsize = AtomicUsize::new(0);
static IS_EVERYWHERE: AtomicBool = AtomicBool::new(false);

/// False when no thread is in any region. This check is all that a program pays outside them.
pub(crate) fn are_any_open() -> bool {
    OPEN.load(Relaxed) > 0 || IS_EVERYWHERE.load(Relaxed)
}

/// Gives the default once the thread's stack has been destroyed.
fn with_stack<T: Default>(change: impl FnOnce(&mut Vec<Entry>) -> T) -> T {
    let result = STACK.try_with(|stack| {
        let entries = &mut stack.borrow_mut().0;
        entries.retain(|entry| entry.scope.is_open.load(Relaxed));
        change(entries)
    });
    result.unwrap_or_default()
}

/// Returns the region's id. `None` opts out of all regions.
pub(crate) fn enter(region: Option<Region>) -> u64 {
    let hold = region.as_ref().map(|region| region.route.tag.open_region());
    let target = region.map_or(Target::Outside(None), Target::In);
    let entry =
        Entry { scope: Scope::open(), target, origin: Origin::Entered, is_suspended: false };
    let id = entry.scope.id;
    super::current().regions.lock().0.insert(id, (entry.clone(), hold));
    with_stack(|entries| entries.push(entry));
    id
}

/// Closes the innermost region that this thread has entered.
pub(crate) fn exit() -> Result<()> {
    let is_own = |entry: &&Entry| entry.origin == Origin::Entered && entry.applies();
    let innermost = with_stack(|entries| entries.iter().rfind(is_own).map(|entry| entry.scope.id));
    innermost.map(close).ok_or_else(|| {
        Error::InvalidState("cannot exit a region: this thread has not entered one".into())
    })
}

/// Ends a region for every thread that is in it.
pub(crate) fn close(id: u64) {
    let registered = super::current().regions.lock().0.remove(&id);
    registered.inspect(|(entry, _)| entry.scope.close());
    // A forked child has entries that are not in its registry.
    with_stack(|entries| {
        entries.extract_if(.., |entry| entry.scope.id == id).for_each(|entry| entry.scope.close());
    });
}

fn end(scope: &Scope) {
    let _registered = super::current().regions.lock().0.remove(&scope.id);
    scope.close();
}

/// Puts this thread in a region until that region is closed, if it is still open.
pub(crate) fn join(id: u64) {
    let entry = super::current().regions.lock().0.get(&id).map(|(entry, _)| entry.clone());
    with_stack(|entries| {
        entries.extend(entry.map(|entry| Entry { origin: Origin::Joined, ..entry }));
    });
}

/// The ids of the regions that apply to this thread now, innermost last. The first may be one that
/// opts out of those beneath it.
pub(crate) fn current() -> Vec<u64> {
    with_stack(|entries| {
        let applying: Vec<_> = entries.iter().filter(|entry| entry.applies()).collect();
        let first = applying.iter().rposition(|entry| matches!(entry.target, Target::Outside(_)));
        applying[first.unwrap_or(0)..].iter().map(|entry| entry.scope.id).collect()
    })
}

pub(crate) fn is_open(id: u64) -> bool {
    super::current().regions.lock().0.contains_key(&id)
}

/// One of this thread's regions that is resumed becomes the innermost.
pub(crate) fn set_suspended(id: u64, is_suspended: bool) {
    with_stack(|entries| {
        let Some(index) = entries.iter().rposition(|entry| entry.scope.id == id) else { return };
        entries[index].is_suspended = is_suspended;
        if !is_suspended {
            entries[index..].rotate_left(1);
        }
    });
}

pub(crate) fn set_everywhere(region: Option<Region>) {
    let mut everywhere = super::current().everywhere.write();
    IS_EVERYWHERE.store(region.is_some(), Relaxed);
    *everywhere = region;
}

/// Says that a process is starting, or will start, with a region everywhere.
pub(super) fn expect_everywhere(is_expected: bool) {
    IS_EVERYWHERE.store(is_expected, Relaxed);
}

/// Calls `take` with the route of the innermost region that covers `device`.
pub(crate) fn route<T>(device: DeviceId, take: impl Fn(&Route) -> T) -> Option<T> {
    let take = |region: &Region| region.devices.cover(device).then(|| take(&region.route));
    let own = STACK.try_with(|stack| {
        stack.borrow().0.iter().rev().filter(|entry| entry.applies()).find_map(|entry| match &entry
            .target
        {
            Target::In(region) => take(region).map(Some),
            Target::Outside(_) => Some(None),
        })
    });
    own.ok().flatten().unwrap_or_else(|| {
        let everywhere = IS_EVERYWHERE.load(Relaxed).then(|| super::current().everywhere.read())?;
        everywhere.as_ref().and_then(take)
    })
}

pub(crate) fn settings() -> RegionSettings {
    with_stack(|entries| Some(settings_of(entries))).unwrap_or_else(|| settings_of(&[]))
}

fn settings_of(entries: &[Entry]) -> RegionSettings {
    let Some(index) = entries.iter().rposition(Entry::applies) else {
        let initial = || RegionSettings::initial(super::launch().unwrap_or_default());
        return super::current()
            .everywhere
            .read()
            .as_ref()
            .map_or_else(initial, RegionSettings::of);
    };
    match &entries[index].target {
        Target::In(region) => RegionSettings::of(region),
        Target::Outside(Some(settings)) => RegionSettings::clone(settings),
        Target::Outside(None) => RegionSettings { is_on: false, ..settings_of(&entries[..index]) },
    }
}

/// Changes this thread's innermost region, until it is exited.
pub(crate) fn change_settings(change: impl FnOnce(&mut RegionSettings)) -> Result<()> {
    let mut settings = settings();
    change(&mut settings);
    let is_as_elsewhere = settings == settings_of(&[]);
    let target = if settings.is_on {
        Target::In(settings.region(super::core())?)
    } else {
        Target::Outside(Some(settings.into()))
    };
    with_stack(|entries| match entries.iter_mut().rfind(|entry| entry.applies()) {
        Some(entry) if entry.origin == Origin::Floor && is_as_elsewhere => entry.scope.close(),
        Some(entry) => entry.target = target,
        None if is_as_elsewhere => {}
        None => {
            let scope = Scope::open();
            entries.insert(0, Entry { scope, target, origin: Origin::Floor, is_suspended: false });
        }
    });
    Ok(())
}

/// In a forked child: the regions stay open, so that they can be exited, but lead nowhere.
pub(super) fn disown() {
    let _ = STACK.try_with(|stack| {
        for entry in &mut stack.borrow_mut().0 {
            std::mem::forget(std::mem::replace(&mut entry.target, Target::Outside(None)));
        }
    });
}
