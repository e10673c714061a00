//! Real schedulers in a simulated group, whose members are killed and stopped at any step.
//!
//! Each member has a core with no memory behind it. Only one thread runs at a time, from one use of the
//! medium or the clock to the next, and a seed chooses which. So a failing seed fails again.

use std::collections::BTreeMap;
use std::sync::Arc;
use std::time::{Duration, Instant};

use fastrand::Rng;
use parking_lot::{Condvar, Mutex, MutexGuard};

use super::{Lease, Owner, Readiness, Residency, Terms};
use crate::base::clock::Clock;
use crate::base::error::{Error, Result};
use crate::base::policy::{BackupKind, Policy};
use crate::base::units::Bytes;
use crate::base::watch::Watcher;
use crate::driver::{DeviceId, Devices, NullBackend, Stream};
use crate::group::{Group, Medium, MemberId, Record, Sighting, Stamp};
use crate::runtime::core::{Core, Host, Switch};

const DEVICE: DeviceId = DeviceId::Cpu;
const BLOCK: Bytes = Bytes::mib(16);
const BUDGET: Bytes = Bytes(4 * BLOCK.0);
const TAGS: [&str; 3] = ["a", "b", "c"];

/// What the members can see of each other, and whose turn it is.
struct World {
    now: Instant,
    running: Option<MemberId>,
    members: BTreeMap<MemberId, Entry>,
}

struct Entry {
    record: Record,
    owed_since: Option<Stamp>,
    watcher: Arc<Watcher>,
}

impl World {
    fn shared() -> Arc<(Mutex<Self>, Condvar)> {
        let world = Self { now: Instant::now(), running: None, members: BTreeMap::new() };
        Arc::new((Mutex::new(world), Condvar::new()))
    }
}

/// One member's way to the world. Once the member has no entry, it is dead and has no effect.
#[derive(Clone)]
struct Link {
    id: MemberId,
    world: Arc<(Mutex<World>, Condvar)>,
}

impl Link {
    /// Lets others run, until it is this member's turn again.
    fn next_turn(&self) -> MutexGuard<'_, World> {
        let (mut world, changed) = (self.world.0.lock(), &self.world.1);
        world.running.take_if(|id| *id == self.id);
        changed.notify_all();
        changed.wait_while(&mut world, |world| {
            world.running.as_ref() != Some(&self.id) && world.members.contains_key(&self.id)
        });
        world
    }

    /// Runs the member up to its next use of the world.
    fn run(&self, start: impl FnOnce()) {
        self.world.0.lock().running = Some(self.id.clone());
        start();
        self.world.1.notify_all();
        let (mut world, limit) = (self.world.0.lock(), Duration::from_secs(30));
        let waited =
            self.world.1.wait_while_for(&mut world, |world| world.running.is_some(), limit);
        assert!(!waited.timed_out(), "a scheduler is stuck");
    }

    fn is_alive(&self) -> bool {
        self.world.0.lock().members.contains_key(&self.id)
    }
}

fn sighting((id, entry): (&MemberId, &Entry)) -> Sighting {
    Sighting { id: id.clone(), pid: 0, record: entry.record.clone(), owed_since: entry.owed_since }
}

impl Medium for Link {
    fn own_id(&self) -> MemberId {
        self.id.clone()
    }

    fn publish(&self, record: &Record) -> Result<()> {
        self.next_turn()
            .members
            .entry(self.id.clone())
            .and_modify(|own| own.record = record.clone());
        Ok(())
    }

    fn read_all(&self) -> Result<Vec<Sighting>> {
        Ok(self
            .next_turn()
            .members
            .iter()
            .filter(|(id, _)| **id != self.id)
            .map(sighting)
            .collect())
    }

    fn read(&self, member: &str) -> Option<Sighting> {
        self.next_turn().members.get_key_value(member).map(sighting)
    }

    fn ring(&self, member: &str) {
        let World { now, members, .. } = &mut *self.next_turn();
        if members.contains_key(&self.id)
            && let Some(entry) = members.get_mut(member)
        {
            entry.owed_since.get_or_insert((*now).into());
            entry.watcher.wake();
        }
    }

    fn acknowledge(&self, polls: bool) -> Option<Stamp> {
        let World { now, members, .. } = &mut *self.next_turn();
        std::mem::replace(&mut members.get_mut(&self.id)?.owed_since, polls.then(|| (*now).into()))
    }

    fn leave(&self) {}
}

impl Clock for Link {
    fn now(&self) -> Instant {
        self.world.0.lock().now
    }

    fn sleep(&self, watcher: &Watcher, timeout: Duration) -> bool {
        let start = self.now();
        loop {
            let slept = self.next_turn().now - start;
            let is_woken = watcher.wait(Duration::ZERO);
            if is_woken || slept >= timeout || !self.is_alive() {
                return is_woken;
            }
        }
    }
}

impl Host for Link {
    /// This comes between a claim and its switch.
    fn settle(&self) {
        drop(self.next_turn());
    }
}

struct Member {
    link: Link,
    core: Arc<Core>,
    residency: Residency,
    requests: Vec<(&'static str, Lease)>,
    stopped_until: Instant,
}

/// A core whose tags are paused, and have from one to `most_blocks` blocks.
fn paused_core(most_blocks: usize, rng: &mut Rng) -> Arc<Core> {
    let core = Arc::new(Core::with_backends(|_| Ok(Arc::new(NullBackend))));
    for tag in TAGS {
        let route =
            core.route(tag, Policy { backup: BackupKind::Host, retain: Some(false) }).unwrap();
        for _ in 0..rng.usize(1..=most_blocks) {
            core.allocate(&route, DEVICE, Stream::default(), BLOCK).unwrap();
        }
    }
    core.switch(Switch::pause(&[])).unwrap();
    core
}

impl Member {
    fn join(link: Link, core: Arc<Core>, is_partial: bool) -> Self {
        let (watcher, clock) = (Arc::<Watcher>::default(), Arc::new(link.clone()));
        let entry = Entry { record: Record::default(), owed_since: None, watcher: watcher.clone() };
        link.world.0.lock().members.insert(link.id.clone(), entry);
        let devices = Devices::One(DEVICE);
        let terms =
            Terms { budget: BUDGET, devices, idle_timeout: None, host_budget: None, is_partial };
        let (mut group, mut started) = (Group::over(link.clone(), clock.clone()), None);
        group.key = Some(Default::default());
        let group = Some(group);
        link.run(|| started = Residency::start(core.clone(), terms, watcher, clock, group).ok());
        Self {
            stopped_until: link.now(),
            link,
            core,
            residency: started.unwrap(),
            requests: Vec::new(),
        }
    }

    /// Ends the requests that have failed, and with `releases` those that are held. Returns how many were held.
    fn reap(&mut self, releases: bool, may_time_out: bool) -> usize {
        let mut served = 0;
        self.requests.retain(|(tag, lease)| match lease.wait(Duration::ZERO) {
            Ok(is_held) => {
                assert!(!is_held || !self.core.is_paused(tag).unwrap(), "a leased tag is paused");
                served += usize::from(is_held && releases);
                !(is_held && releases)
            }
            Err(error) if may_time_out && matches!(error.cause(), Error::Unresponsive { .. }) => {
                false
            }
            Err(error) => panic!("{error}"),
        });
        served
    }
}

impl Drop for Member {
    /// As with a process that is killed, its record and its memory go, and no one is told.
    fn drop(&mut self) {
        self.link.world.0.lock().members.remove(&self.link.id);
        self.link.world.1.notify_all();
    }
}

/// Returns how many requests were served.
fn simulate(seed: u64) -> usize {
    const STEPS_WITH_FAULTS: usize = 2500;
    let mut rng = Rng::with_seed(seed);
    let (world, is_partial) = (World::shared(), rng.bool());
    let join = |rng: &mut Rng| {
        let link = Link { id: rng.u64(..).to_string().into(), world: world.clone() };
        let core = paused_core(3, rng);
        core.set_host(link.clone());
        Member::join(link, core, is_partial)
    };
    let mut members: Vec<_> = (0..rng.usize(2..=5)).map(|_| join(&mut rng)).collect();
    let longest_step = rng.choice([1_000, 5_000, 20_000]).unwrap();
    let (mut served, mut may_time_out, mut calm_since) = (0, false, world.0.lock().now);

    for step in 0.. {
        world.0.lock().now += Duration::from_micros(rng.u64(1..longest_step));
        let (now, index) = (world.0.lock().now, rng.usize(..members.len()));
        let (member, tag) = (&mut members[index], rng.choice(TAGS).unwrap());
        if step < STEPS_WITH_FAULTS {
            calm_since = now;
        } else {
            member.stopped_until = now;
        }
        match if step < STEPS_WITH_FAULTS { rng.u32(..1000) } else { 999 - rng.u32(..2) } {
            0..2 => members[index] = join(&mut rng),
            2..5 => {
                let stop = Duration::from_millis(rng.choice([50, 300, 1500, 12_000]).unwrap());
                member.stopped_until = member.stopped_until.max(now) + stop;
                may_time_out |= member.stopped_until - now > Duration::from_secs(1);
            }
            _ if member.stopped_until > now => {}
            5..10 => member.residency.prefetch(&[tag]).unwrap(),
            10..50 if member.requests.len() < 3 => {
                let lease =
                    member.residency.request(&[tag], Owner::Task(step as u64), Readiness::Resident);
                member.requests.push((tag, lease.unwrap()));
            }
            50..100 | 999 => served += member.reap(true, may_time_out),
            _ => member.link.run(|| ()),
        }

        let held: Bytes = members.iter().map(|member| member.core.held_on(DEVICE)).sum();
        assert!(held <= BUDGET, "the group has {held}");
        members[index].reap(false, may_time_out);
        if step > STEPS_WITH_FAULTS && members.iter().all(|member| member.requests.is_empty()) {
            break;
        }
        let patience = Duration::from_secs(5) + Duration::from_micros(longest_step) * 5000;
        assert!(now - calm_since < patience, "a request starves");
    }
    served
}

#[test]
fn a_group_keeps_its_budget_and_serves_everyone_whoever_is_killed_or_stopped() {
    let seeds = std::env::var("SEEDS").map_or(60, |count| count.parse().unwrap());
    let run = |seed| {
        std::panic::catch_unwind(|| simulate(seed)).unwrap_or_else(|_| panic!("seed {seed} fails"))
    };
    let served: Vec<_> = (0..seeds).map(run).collect();
    assert!(served.iter().sum::<usize>() > 10 * served.len());
    assert_eq!([0, 1, 2].map(run), served[..3], "a seed does not decide its run");
}

#[test]
fn tags_that_pass_between_two_members_of_one_process_are_not_evicted() {
    for seed in 0..20 {
        let (mut rng, world) = (Rng::with_seed(seed), World::shared());
        let core = paused_core(1, &mut rng);
        let join = |id: &str| {
            Member::join(Link { id: id.into(), world: world.clone() }, core.clone(), seed % 2 == 0)
        };
        let members = ["first", "second"].map(join);
        let step = |rng: &mut Rng| {
            world.0.lock().now += Duration::from_micros(rng.u64(1..1000));
            members[rng.usize(..2)].link.run(|| ());
        };
        for _ in 0..10 {
            // The budget has room for the three tags, unless more than one counts twice.
            let residency = &members[rng.usize(..2)].residency;
            let lease = residency.request(&TAGS, Owner::Task(0), Readiness::Resident).unwrap();
            let is_served = (0..1000).any(|_| {
                step(&mut rng);
                lease.wait(Duration::ZERO).unwrap()
            });
            assert!(is_served, "a request starves with seed {seed}");
            drop(lease);
            (0..rng.usize(..8)).for_each(|_| step(&mut rng));
        }
        let evictions = members.each_ref().map(|member| member.residency.occupancy().evictions);
        assert_eq!(evictions, [0, 0], "with seed {seed}");
    }
}
