//! Pausing, resuming and swapping by name.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Instant;

use super::Core;
use crate::backend::{DeviceId, Stream};
use crate::error::{Error, MISUSE, Result, contain_panic};
use crate::settings;
use crate::switch::{self, Options, Pending, Queued, Report, Turn};
use crate::system::parallel;
use crate::tag::{Mistake, Tag};
use crate::trace::Event;
use crate::units::Bytes;

/// A switch that has its place in the line.
struct Request {
    pause: Vec<Arc<Tag>>,
    resume: Vec<Arc<Tag>>,
    options: Options,
    turn: Turn,
}

impl Core {
    /// Waits for queued work, backs `tags` up and gives their memory back. No tags means all.
    pub fn pause(&self, tags: &[&str]) -> Result<Report> {
        let selected = self.select(tags)?;
        if !tags.is_empty() {
            warn_if_unused(&selected);
        }
        self.run(&self.request(selected, Vec::new())?, None)
    }

    /// Maps `tags` again and restores their contents. No tags means all.
    pub fn resume(&self, tags: &[&str]) -> Result<Report> {
        self.run(&self.request(Vec::new(), self.select(tags)?)?, None)
    }

    /// Pauses and resumes at once, handing the memory of the one side to the other.
    pub fn swap(&self, pause: &[&str], resume: &[&str]) -> Result<Report> {
        if let Some(tag) = pause.iter().find(|tag| resume.contains(tag)) {
            return Err(Error::InvalidArgument(format!(
                "tag {tag:?} is on both sides of the swap"
            )));
        }
        let (pause, resume) = (self.find(pause)?, self.find(resume)?);
        warn_if_unused(&pause);
        self.run(&self.request(pause, resume)?, None)
    }

    /// [`Self::resume`] on a thread of its own. Later switches of these tags come after it.
    pub fn resume_async(self: &Arc<Self>, tags: &[&str]) -> Result<Arc<Pending>> {
        let request = self.request(Vec::new(), self.select(tags)?)?;
        let pending = Arc::new(Pending::default());
        let (core, handle) = (self.clone(), pending.clone());
        let work = move || {
            let queued = |markers| pending.set_queued(markers);
            let result = contain_panic(|| core.run(&request, Some(&queued)));
            // The caller may never ask for the result.
            pending
                .set_done(result.inspect_err(|error| tracing::warn!("in the background: {error}")));
        };
        parallel::named().spawn(work).map_err(Error::system("pthread_create"))?;
        Ok(handle)
    }

    /// Holds later work on `stream` until `pending` has finished. The caller waits only for the
    /// host's part, which for a retained host backup is the mapping.
    pub fn hold_stream(&self, pending: &Pending, device: DeviceId, stream: Stream) -> Result<()> {
        pending.hold(&*self.device(device)?.backend, stream)
    }

    /// Frees the RAM of `tag`'s backups, by moving to disk what is paused.
    pub(crate) fn spill(&self, tag: &Tag) -> Result<()> {
        let (settings, turn) = (self.settings(), self.turns.join(vec![tag.name.clone()]));
        turn.wait();
        let spilled = tag.heaps().iter().try_for_each(|heap| heap.lock().spill(&settings));
        spilled.map_err(|error| error.during(format!("move tag {:?} to disk", tag.name)))
    }

    /// Waits until no switch is running.
    pub fn wait_for_switches(&self) {
        self.turns.wait_until_empty();
    }

    fn request(&self, pause: Vec<Arc<Tag>>, resume: Vec<Arc<Tag>>) -> Result<Request> {
        let is_guarded = self.guards.load(Relaxed) > 0 || settings::guard_requested()?;
        let settings = self.settings();
        let retains_host_backups = settings.retains_host_backups()?;
        let turn =
            self.turns.join(pause.iter().chain(&resume).map(|tag| tag.name.clone()).collect());
        Ok(Request {
            pause,
            resume,
            options: Options { settings, is_guarded, retains_host_backups, may_stage: true },
            turn,
        })
    }

    fn run(&self, request: &Request, queued: Option<Queued<'_>>) -> Result<Report> {
        let start = Instant::now();
        let Request { pause, resume, options, turn } = request;
        turn.wait();
        let leaving = pause.iter().map(|tag| tag.leave()).collect::<Result<Vec<_>>>();
        let _leaving = leaving.map_err(|error| error.during(request.describe()))?;
        self.ipc.catch_up();
        self.free_read_staging();
        let mut report = Report::default();
        let result = self
            .with_room(true, || switch::run(pause, resume, options.clone(), queued, &mut report));
        for (event, tags) in [(Event::Pause, pause), (Event::Resume, resume)] {
            for tag in tags.iter().filter(|tag| tag.is_paused() == (event == Event::Pause)) {
                self.recorder.record(event, &tag.account);
            }
        }
        result.map_err(|error| error.during(request.describe()))?;
        report.duration = start.elapsed();
        tracing::info!(
            "{}: copied {} in {:.1?}",
            request.describe(),
            report.copied,
            report.duration
        );
        Ok(report)
    }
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
