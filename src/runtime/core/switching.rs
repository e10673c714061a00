//! Pausing, resuming and swapping by name.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::time::Instant;

use super::access::Closing;
use super::{Change, Core};
use crate::base::error::{Error, MISUSE, Result, contain_panic};
use crate::base::policy::BackupKind;
use crate::base::settings;
use crate::base::system::parallel;
use crate::base::units::{Bytes, Span};
use crate::driver::DeviceId;
use crate::heap::{Amount, Heap};
use crate::runtime::tag::{Mistake, Tag};
use crate::runtime::turns::{Intent, Turn};
use crate::switching::{Outcome, Pending, Plan, Report};
use crate::transfer::{Options, Progress};

/// The tags on one side of a switch.
#[derive(Clone, Copy)]
pub enum Side<'a> {
    /// Every tag that there is.
    All,
    /// These tags, which may be none.
    Named(&'a [&'a str]),
}

/// A pause, a resume or a swap. In a swap, the memory of the one side goes to the other.
#[derive(Clone)]
pub struct Switch<'a> {
    /// The tags to back up and unmap, once queued work has finished.
    pub pause: Side<'a>,
    /// How much of them is to go. It is taken from the first tag on, and within a tag from what is
    /// expected to be used last.
    pub amount: Amount,
    /// The blocks that start within these addresses are not saved, because the caller will rewrite them.
    pub discarded: &'a [Span],
    /// The tags to map and restore.
    pub resume: Side<'a>,
}

impl<'a> Switch<'a> {
    /// A pause of `tags`. No tags means all.
    pub fn pause(tags: &'a [&'a str]) -> Self {
        Self { pause: Side::named_or_all(tags), ..Self::swap(&[], &[]) }
    }

    /// A resume of `tags`. No tags means all.
    pub fn resume(tags: &'a [&'a str]) -> Self {
        Self { resume: Side::named_or_all(tags), ..Self::swap(&[], &[]) }
    }

    /// A swap of whole tags.
    pub fn swap(pause: &'a [&'a str], resume: &'a [&'a str]) -> Self {
        Self {
            pause: Side::Named(pause),
            amount: Amount::All,
            discarded: &[],
            resume: Side::Named(resume),
        }
    }
}

impl<'a> Side<'a> {
    pub(super) fn named_or_all(tags: &'a [&'a str]) -> Self {
        if tags.is_empty() { Self::All } else { Self::Named(tags) }
    }
}

/// A switch that has its place in the queue.
struct Request {
    pause: Vec<Arc<Tag>>,
    amount: Amount,
    resume: Vec<Arc<Tag>>,
    options: Options,
    is_in_background: bool,
    pending: Arc<Pending>,
    closing: Closing,
    _arrival: Option<Arc<()>>,
    turn: Turn,
}

impl Core {
    /// Runs `switch`, after the earlier switches of its tags.
    pub fn switch(self: &Arc<Self>, switch: Switch<'_>) -> Result<Report> {
        self.switch_and_tell(switch, &|| ())
    }

    /// The same on a thread of its own. Later switches of its tags come after it.
    pub fn switch_async(self: &Arc<Self>, switch: Switch<'_>) -> Result<Arc<Pending>> {
        self.start(Request { is_in_background: true, ..self.request(switch)? })
    }

    /// The same as [`Self::switch`], and `on_start` is called once the switch is known to fit.
    pub(crate) fn switch_and_tell(
        self: &Arc<Self>,
        switch: Switch<'_>,
        on_start: &dyn Fn(),
    ) -> Result<Report> {
        self.run_here(self.request(switch)?, on_start)
    }

    /// Does part of the work of `tag`'s next resume, in at most `room` of `device`. The tag stays paused.
    pub fn preload(&self, tag: &str, device: DeviceId, mut room: Bytes) -> Result<()> {
        let (tags, options) = (self.find(&[tag])?, self.options()?);
        let _turn = self.take_turn(&tags[0]);
        for heap in heaps_of(&tags).filter(|heap| heap.device.id == device) {
            let loaded = self.with_room(true, || heap.check_out().preload(room, &options));
            room -=
                loaded.map_err(|error| error.during(format!("resume a part of tag {tag:?}")))?;
        }
        Ok(())
    }

    /// Frees the RAM of `tag`'s backups, by moving to disk what is paused.
    pub fn spill(&self, tag: &str) -> Result<()> {
        let tag = &self.find(&[tag])?[0];
        let (options, _turn) = (self.options()?, self.take_turn(tag));
        let spilled = tag.heaps().iter().try_for_each(|heap| heap.check_out().spill(&options));
        spilled.map_err(|error| error.during(format!("move tag {:?} to disk", tag.name)))
    }

    /// Runs `work` on a thread of its own, when it is the turn of `tag`.
    pub(crate) fn work_on(
        self: &Arc<Self>,
        tag: Arc<Tag>,
        work: impl FnOnce(&Self, &Arc<Tag>, &Progress) -> Result<()> + Send + 'static,
    ) -> Result<Arc<Pending>> {
        self.require_unheld(&tag)?;
        let turn = self.turns.join([(tag.name.clone(), Intent::Other)]);
        let (core, handle) = (self.clone(), Arc::new(Pending::default()));
        let pending = handle.clone();
        let run = move || {
            turn.wait();
            let result = contain_panic(|| work(&core, &tag, &pending.progress));
            pending.end(result.map(|()| Report::default()).map_err(Arc::new));
        };
        parallel::named().spawn(run).map_err(Error::system("pthread_create"))?;
        Ok(handle)
    }

    /// Waits for the switches of `tag`, and holds later ones back. A thread that holds the tag has done so.
    pub(crate) fn take_turn(&self, tag: &Tag) -> Turn {
        let is_needed = !self.turns.is_held_here(&tag.name);
        let turn = self.turns.join(is_needed.then(|| (tag.name.clone(), Intent::Other)));
        turn.wait();
        turn
    }

    /// A callback can run in the middle of a call that holds `tag`, and must not wait for that call.
    pub(super) fn require_unheld(&self, tag: &Tag) -> Result<()> {
        if self.turns.is_held_here(&tag.name) {
            let problem =
                format!("tag {:?} is in use by a call that this thread is inside", tag.name);
            return Err(Error::InvalidState(problem));
        }
        Ok(())
    }

    pub(crate) fn options(&self) -> Result<Options> {
        let settings = self.settings();
        Ok(Options {
            is_guarded: self.guards.load(Relaxed) > 0 || settings::guard_requested()?,
            retains_host_backups: settings.retains_host_backups()?,
            settings,
            files: self.files.clone(),
            discarded: Arc::default(),
            may_stage: true,
            must_spill: false,
            host_ram: self.ram_gauge.lock().clone(),
        })
    }

    /// Checks `switch`, and gives it its place in the queue.
    fn request(&self, switch: Switch<'_>) -> Result<Request> {
        let (pause, resume) = (self.select(switch.pause)?, self.select(switch.resume)?);
        let names: Vec<_> = resume.iter().map(|tag| tag.name.clone()).collect();
        if let Some(tag) = pause.iter().find(|tag| names.contains(&tag.name)) {
            let problem = format!("tag {:?} is on both sides of the swap", tag.name);
            return Err(Error::InvalidArgument(problem));
        }
        if matches!(switch.pause, Side::Named(_)) {
            warn_if_unused(&pause);
        }
        pause.iter().chain(&resume).try_for_each(|tag| self.require_unheld(tag))?;
        let discarded = Arc::new(switch.discarded.iter().copied().collect());
        let (options, amount) = (Options { discarded, ..self.options()? }, switch.amount);
        let pending = Arc::new(Pending::new(names));
        let arrival = (!resume.is_empty()).then(|| self.expect_arrival());
        let leaving = pause.iter().map(|tag| (tag.name.clone(), Intent::Pause));
        let arriving = resume.iter().map(|tag| (tag.name.clone(), Intent::Resume(pending.clone())));
        let turn = self.turns.join(leaving.chain(arriving));
        Ok(Request {
            pause,
            amount,
            resume,
            options,
            is_in_background: false,
            pending,
            closing: Closing::default(),
            _arrival: arrival,
            turn,
        })
    }

    /// Runs `request` on a new thread.
    ///
    /// A mapped heap on a GPU is the exception. The caller may go on using such a heap while it is
    /// paused, and its addresses have no memory for a moment as it moves. So it moves before this
    /// returns. In a swap, the rest has to move with it, because it may need the other side's memory.
    fn start(self: &Arc<Self>, request: Request) -> Result<Arc<Pending>> {
        let (pending, mut outcome) = (request.pending.clone(), Outcome::default());
        let is_mapped =
            |heap: &Arc<Heap>| heap.kind.stays_mapped() && heap.device.traits.heap.has_twins;
        let all = heaps_of(&request.pause).chain(heaps_of(&request.resume));
        let mapped: Vec<_> = all.filter(is_mapped).collect();
        if !mapped.is_empty() {
            request.turn.wait();
            let progress = Progress::default();
            if !request.pause.is_empty() {
                log_failure(self.run_here(request, &|| ()));
                return Ok(pending);
            } else if let Err(error) = self.with_room(true, || {
                Plan { resume: mapped.clone(), ..request.plan(&progress, &|| ()) }.run(&mut outcome)
            }) {
                log_failure(self.end(request, Err(error)));
                return Ok(pending);
            }
        }
        let (send, receive) = mpsc::sync_channel::<Request>(1);
        let core = self.clone();
        let work = move || {
            let Ok(request) = receive.recv() else { return };
            let result = contain_panic(|| core.run(&request, outcome, &|| ()));
            // The caller may never ask for the result, and may look at the log as soon as it is set.
            result
                .as_ref()
                .err()
                .filter(|error| !matches!(error.cause(), Error::Cancelled))
                .inspect(|error| {
                    tracing::warn!("in the background, cannot {}: {error}", request.describe());
                });
            let _ = core.end(request, result);
        };
        parallel::named().spawn(work).map_err(Error::system("pthread_create"))?;
        // The caller's next op must not race with the pause. A leased tag makes the pause fail.
        let unleased: Vec<_> =
            request.pause.iter().filter(|tag| !tag.is_leased()).cloned().collect();
        self.set_closing(&request.closing, &unleased);
        let _ = send.send(request);
        Ok(pending)
    }

    fn run_here(self: &Arc<Self>, request: Request, on_start: &dyn Fn()) -> Result<Report> {
        let result = contain_panic(|| self.run(&request, Outcome::default(), on_start));
        self.end(request, result)
    }

    /// Tells the waiters how the switch has ended, and then lets the next switch begin.
    fn end(self: &Arc<Self>, request: Request, result: Result<Report>) -> Result<Report> {
        self.set_closing(&request.closing, &[]);
        let result = result.map_err(|error| Arc::new(error.during(request.describe())));
        for tag in &request.resume {
            *tag.failed_resume.lock() = result.clone().err();
        }
        self.watch_pressure(heaps_of(&request.pause).chain(heaps_of(&request.resume)));
        request.pending.end(result.clone());
        drop(request);
        result.map_err(Error::Shared)
    }

    fn run(&self, request: &Request, mut outcome: Outcome, on_start: &dyn Fn()) -> Result<Report> {
        let start = Instant::now();
        let Request { pause, amount, resume, pending, turn, .. } = request;
        turn.wait();
        let _leaving = pause.iter().map(Tag::leave).collect::<Result<Vec<_>>>()?;
        self.catch_up();
        self.readers.clear();
        let resident = || pause.iter().map(|tag| tag.stats().usage.resident).sum::<Bytes>();
        let before = resident();
        self.make_host_room(&heaps_of(pause).collect::<Vec<_>>(), &request.options);
        // By then the pause has chosen its blocks, and has unmapped none.
        let on_start = &|| {
            self.set_closing(&request.closing, &[]);
            on_start();
        };
        let mut attempt = |must_spill| {
            self.with_room(true, || {
                let mut plan = request.plan(&pending.progress, on_start);
                plan.options.must_spill = must_spill;
                if outcome.has_paused {
                    // An earlier attempt has done the pause.
                    plan.pause.clear();
                } else {
                    self.set_closing(&request.closing, pause);
                }
                plan.run(&mut outcome)
            })
        };
        let can_spill = || heaps_of(pause).any(|heap| heap.kind.policy.backup == BackupKind::Auto);
        let result = attempt(false).or_else(|error| match error.cause() {
            Error::OutOfHostMemory { .. } if can_spill() => attempt(true),
            _ => Err(error),
        });
        // A lease is granted once its tag is neither paused nor leaving, and must find no seal.
        self.set_closing(&request.closing, &[]);
        for tag in resume.iter().chain(pause.iter().filter(|_| result.is_err())) {
            self.host().reseal(&tag.name);
        }

        let is_whole = matches!(amount, Amount::All) && outcome.has_paused;
        let has_left = |tag: &Tag| is_whole || outcome.shrunk.contains(&tag.name);
        let paused = pause.iter().filter(|tag| has_left(tag)).map(|tag| (tag, Change::Pause));
        let resumed = resume.iter().filter(|_| result.is_ok()).map(|tag| (tag, Change::Resume));
        for (tag, change) in paused.chain(resumed) {
            tag.set_paused(change == Change::Pause);
            self.trace(change, &tag.account);
        }
        let report = result.map(|()| Report { duration: start.elapsed(), ..outcome.report })?;
        if let (&Amount::Live(len), freed) = (amount, before.saturating_sub(resident()))
            && freed < len
        {
            tracing::warn!(target: MISUSE, "a pause was to free {len}, but the tags had only {freed} to give");
        }
        tracing::info!(
            "{}: copied {} in {:.1?}",
            request.describe(),
            report.copied,
            report.duration
        );
        Ok(report)
    }
}

pub(crate) fn heaps_of(tags: &[Arc<Tag>]) -> impl Iterator<Item = Arc<Heap>> {
    tags.iter().flat_map(|tag| {
        let mut heaps = tag.heaps();
        // A partial pause takes from the front: first what it need not copy, and small blocks last.
        heaps.sort_by_key(|heap| {
            (heap.device.traits.is_host, !heap.kind.discards(), std::cmp::Reverse(heap.kind.class))
        });
        heaps
    })
}

fn log_failure(result: Result<Report>) {
    result.err().inspect(|error| tracing::warn!("{error}"));
}

fn warn_if_unused(tags: &[Arc<Tag>]) {
    let is_unused = |tag: &Tag| tag.stats().activity.allocations == 0;
    for tag in tags.iter().filter(|tag| is_unused(tag) && tag.is_new(Mistake::PausedUnused)) {
        tracing::warn!(
            target: MISUSE,
            "tag {:?} has never held a tensor, so pausing it frees nothing. Tensors that are made \
             on another thread or device, or mapped from a file, do not join a region; \
             move them into the tag with adopt",
            tag.name
        );
    }
}

impl Request {
    fn plan<'a>(&self, progress: &'a Progress, on_start: &'a dyn Fn()) -> Plan<'a> {
        let (pause, resume) = (heaps_of(&self.pause).collect(), heaps_of(&self.resume).collect());
        Plan {
            pause,
            amount: self.amount.clone(),
            resume,
            options: self.options.clone(),
            progress,
            is_in_background: self.is_in_background,
            on_start,
        }
    }

    fn describe(&self) -> String {
        let sides = [("pause", &self.pause), ("resume", &self.resume)];
        let describe = |(verb, tags): (&str, &Vec<Arc<Tag>>)| {
            let live: Bytes = tags.iter().map(|tag| tag.stats().usage.live).sum();
            let names: Vec<_> = tags.iter().map(|tag| format!("{:?}", tag.name)).collect();
            (!tags.is_empty()).then(|| format!("{verb} {} ({live})", names.join(", ")))
        };
        sides.into_iter().filter_map(describe).collect::<Vec<_>>().join(" and ")
    }
}
